/* embtier info: a store's last commit, tables and size. */
#include "commands.h"

#include <inttypes.h>

static const char *const row_types[] = {"float32", "float16", "bfloat16", "int8",
                                        "int32",   "int64",   "float64"};
static const char *const initializer_names[] = {"constant", "uniform", "normal",
                                                "truncated_normal"};

struct summary {
    const char *path;
    embtier_stats stats;
    embtier_tier_stats ssd;
    size_t meta_bytes;
    size_t table_count;
    embtier_table_info tables[EMBTIER_MAX_TABLES];
};

static embtier_status summarize(embtier_store *store, struct summary *summary)
{
    embtier_table *tables[EMBTIER_MAX_TABLES];
    embtier_status status = embtier_get_stats(store, &summary->stats, sizeof summary->stats);
    if (status == EMBTIER_OK)
        status =
            embtier_get_tier_stats(store, EMBTIER_TIER_SSD, &summary->ssd, sizeof summary->ssd);
    if (status == EMBTIER_OK) status = embtier_get_meta(store, NULL, 0, &summary->meta_bytes);
    if (status == EMBTIER_OK)
        status = embtier_table_list(store, tables, EMBTIER_MAX_TABLES, &summary->table_count);
    for (size_t i = 0; status == EMBTIER_OK && i < summary->table_count; i++)
        status = embtier_get_table_info(tables[i], &summary->tables[i], sizeof summary->tables[i]);
    return status;
}

/* A field that the kind does not use is 0, so zeros are left out. */
static json_t *optimizer_json(const embtier_optimizer *optimizer)
{
#define NAMED(field)                                                                               \
    {                                                                                              \
#field, optimizer->field                                                                   \
    }
    const struct {
        const char *name;
        double value;
    } numbers[] = {NAMED(eps),          NAMED(initial_accumulator),
                   NAMED(weight_decay), NAMED(momentum),
                   NAMED(lr_decay),     NAMED(beta1),
                   NAMED(beta2),        NAMED(alpha),
                   NAMED(lr_power),     NAMED(l1),
                   NAMED(l2),           NAMED(l2_shrinkage),
                   NAMED(beta)},
      flags[] = {NAMED(nesterov), NAMED(amsgrad), NAMED(centered)};
    json_t *json =
        json_pack("{s:s,s:f}", "kind", cli_optimizers[optimizer->kind], "lr", optimizer->lr);
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        if (numbers[i].value != 0)
            json_object_set_new(json, numbers[i].name, json_real(numbers[i].value));
    for (size_t i = 0; i < sizeof flags / sizeof *flags; i++)
        if (flags[i].value != 0) json_object_set_new(json, flags[i].name, json_true());
    return json;
}

static json_t *initializer_json(const embtier_initializer *initializer)
{
    const char *kind = initializer_names[initializer->kind];
    if (initializer->kind == EMBTIER_CONSTANT)
        return json_pack("{s:s,s:f}", "kind", kind, "value", initializer->value);
    if (initializer->kind == EMBTIER_UNIFORM)
        return json_pack("{s:s,s:f,s:f}", "kind", kind, "low", initializer->low, "high",
                         initializer->high);
    return json_pack("{s:s,s:f,s:f}", "kind", kind, "mean", initializer->mean, "std",
                     initializer->std);
}

static json_t *table_json(const embtier_table_info *table)
{
    const struct cli_field fields[] = {
        {"name", cli_json_text(table->name)},
        {"rows", cli_json_count(table->rows)},
        {"dim", cli_json_count(table->dim)},
        {"row_type", json_string(row_types[table->row_type])},
        {"admit_after", cli_json_count(table->admit_after)},
        {"waiting_keys", cli_json_count(table->waiting_keys)},
        {"step", cli_json_count(table->step)},
        {"max_batch", cli_json_count(table->max_batch)},
        /* Text, for many JSON readers cannot hold an unsigned 64-bit number. */
        {"seed", json_sprintf("%" PRIu64, table->seed)},
        {"optimizer", optimizer_json(table->optimizer)},
        {"initializer", initializer_json(table->initializer)},
        {0}};
    return cli_json_object(fields);
}

static int print_json(const struct summary *summary)
{
    json_t *tables = json_array();
    for (size_t i = 0; i < summary->table_count; i++) {
        if (json_array_append_new(tables, table_json(&summary->tables[i])) == 0) continue;
        json_decref(tables);
        return cli_print_json(NULL);
    }
    const struct cli_field fields[] = {
        {"store", cli_json_text(summary->path)},
        {"format_version", cli_json_count(summary->stats.format_version)},
        {"commit", cli_json_count(summary->stats.commit)},
        {"meta_bytes", cli_json_count(summary->meta_bytes)},
        {"rows", cli_json_count(summary->stats.rows)},
        {"live_bytes", cli_json_count(summary->stats.live_bytes)},
        {"log_bytes", cli_json_count(summary->ssd.bytes)},
        {"segments", cli_json_count(summary->stats.segments)},
        {"ssd_index_bytes", cli_json_count(summary->stats.ssd_index_bytes)},
        {"tables", tables},
        {0}};
    return cli_print_json(cli_json_object(fields));
}

static int print_text(const struct summary *summary)
{
    const embtier_stats *stats = &summary->stats;
    printf("Store   ");
    cli_print_text(stdout, summary->path);
    printf(" (format %u)\n", stats->format_version);
    printf("Commit  %s, with %s of meta\n", cli_count(stats->commit).text,
           cli_bytes(summary->meta_bytes).text);
    printf("Rows    %s: %s of weights and slots\n", cli_count(stats->rows).text,
           cli_bytes(stats->live_bytes).text);
    printf("Log     %s in %s file%s; its index takes %s of RAM\n",
           cli_bytes(summary->ssd.bytes).text, cli_count(stats->segments).text,
           stats->segments == 1 ? "" : "s", cli_bytes(stats->ssd_index_bytes).text);
    if (summary->table_count == 0) {
        printf("\nIt has no tables.\n");
        return CLI_OK;
    }

    /* The name comes last, for its width on a terminal is not known. */
    printf("\n%15s%7s%13s  %-10s%-17s%s\n", "Rows", "Dim", "Step", "Type", "Optimizer", "Table");
    for (size_t i = 0; i < summary->table_count; i++) {
        const embtier_table_info *table = &summary->tables[i];
        printf("%15s%7u%13s  %-10s%-17s", cli_count(table->rows).text, table->dim,
               cli_count(table->step).text, row_types[table->row_type],
               cli_optimizers[table->optimizer->kind]);
        cli_print_text(stdout, table->name);
        putchar('\n');
    }
    return CLI_OK;
}

int info_main(int argc, char **argv)
{
    static const struct cli_usage usage = {
        .synopsis = "STORE",
        .about = "Shows a store's last commit, tables and size. It changes nothing, and may run\n"
                 "beside the writer.",
        .examples = "  embtier info /data/model\n"
                    "  embtier info /data/model --json | jq '.tables[].rows'\n",
        .operand_count = 1};
    static struct summary summary;
    summary.path = cli_parse(&usage, argc, argv)[0];
    embtier_store *store = open_existing(summary.path, /*readonly=*/true);
    if (!store) return CLI_FAILED;

    int status = summarize(store, &summary) == EMBTIER_OK ? CLI_OK : cli_fail_engine();
    if (status == CLI_OK) status = cli_json ? print_json(&summary) : print_text(&summary);
    embtier_abandon(store);
    return status;
}
