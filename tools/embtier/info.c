/* embtier info: a store's last commit, tables and size. */
#include "commands.h"
#include "tools/common/description.h"

#include <inttypes.h>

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

static int print_json(const struct summary *summary)
{
    json_t *tables = json_array();
    for (size_t i = 0; i < summary->table_count; i++) {
        if (json_array_append_new(tables, table_info_json(&summary->tables[i])) == 0) continue;
        json_decref(tables);
        return cli_print_json(NULL);
    }
    const struct cli_field fields[] = {
        {"store", cli_json_text(summary->path)},
        {"format_version", cli_json_count(summary->stats.format_version)},
        {"store_id", json_sprintf("%016" PRIx64, summary->stats.store_id)},
        {"damaged_files", cli_json_count(summary->stats.damaged_files)},
        {"damaged_rows", cli_json_count(summary->stats.damaged_rows)},
        {"commit", cli_json_count(summary->stats.commit)},
        {"meta_bytes", cli_json_count(summary->meta_bytes)},
        {"rows", cli_json_count(summary->stats.rows)},
        {"packed_rows", cli_json_count(summary->stats.packed_rows)},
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
    printf(" (format %u", stats->format_version);
    if (stats->store_id) printf(", id %016" PRIx64, stats->store_id);
    printf(")\n");
    printf("Commit  %s, with %s of meta\n", cli_count(stats->commit).text,
           cli_bytes(summary->meta_bytes).text);
    printf("Rows    %s, of which %s are packed: %s of weights and slots\n",
           cli_count(stats->rows).text, cli_count(stats->packed_rows).text,
           cli_bytes(stats->live_bytes).text);
    printf("Disk    %s in %s file%s; its index takes %s of RAM\n",
           cli_bytes(summary->ssd.bytes).text, cli_count(stats->segments).text,
           stats->segments == 1 ? "" : "s", cli_bytes(stats->ssd_index_bytes).text);
    if (summary->table_count == 0) {
        printf("\nIt has no tables.\n");
        return CLI_OK;
    }

    /* The name comes last, because its width on a terminal is unknown. */
    printf("\n%15s%7s%13s  %-10s%-17s%s\n", "Rows", "Dim", "Step", "Type", "Optimizer", "Table");
    for (size_t i = 0; i < summary->table_count; i++) {
        const embtier_table_info *table = &summary->tables[i];
        printf("%15s%7u%13s  %-10s%-17s", cli_count(table->rows).text, table->dim,
               cli_count(table->step).text, cli_row_type_name(table->row_type),
               cli_optimizer_name(table->optimizer->kind));
        cli_print_text(stdout, table->name);
        if (table->key_type != EMBTIER_KEY_INT64)
            printf("  (%s keys)", cli_key_type_name(table->key_type));
        if (table->max_rows) printf("  (at most %s rows)", cli_count(table->max_rows).text);
        if (table->expire_after)
            printf("  (rows expire after %s steps)", cli_count(table->expire_after).text);
        if (table->encoding != EMBTIER_ENCODING_NONE) {
            printf("  (attached: %s rows of %s, from ", cli_count(table->attached_rows).text,
                   embtier_names(EMBTIER_LIST_ENCODINGS)[table->encoding]);
            cli_print_text(stdout, table->attached_path);
            putchar(')');
        }
        putchar('\n');
    }
    return CLI_OK;
}

int info_main(int argc, char **argv)
{
    const char *version = NULL;
    const struct cli_flag flags[] = {VERSION_FLAG(&version), {0}};
    const struct cli_usage usage = {
        .synopsis = "STORE",
        .about = "Shows a store's last commit, tables and size. It changes nothing, and may run\n"
                 "beside the writer.",
        .examples = "  embtier info /data/model\n"
                    "  embtier info /data/model --json | jq '.tables[].rows'\n",
        .flags = flags,
        .operand_count = 1};
    static struct summary summary;
    summary.path = cli_parse(&usage, argc, argv)[0];
    embtier_store *store = open_reader(summary.path, version);
    if (!store) return CLI_FAILED;

    int status = summarize(store, &summary) == EMBTIER_OK ? CLI_OK : cli_fail_engine();
    if (status == CLI_OK) status = cli_json ? print_json(&summary) : print_text(&summary);
    if (status == CLI_OK && embtier_check_health(store) != EMBTIER_OK)
        cli_note("%s", embtier_last_error());
    embtier_abandon(store);
    return status;
}
