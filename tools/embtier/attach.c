/* embtier attach: makes a table of a tensor in a model's files, with no copy. A new store is staged
 * beside its path, and renamed into place. */
#include "commands.h"
#include "tools/common/description.h"

#include <limits.h>

static int report(const char *store, const embtier_table_info *table)
{
    const char *encoding = embtier_names(EMBTIER_LIST_ENCODINGS)[table->encoding];
    if (cli_json) {
        const struct cli_field fields[] = {
            {"store", cli_json_text(store)},
            {"table", cli_json_text(table->name)},
            {"file", cli_json_text(table->attached_path)},
            {"rows", cli_json_count(table->attached_rows)},
            {"dim", cli_json_count(table->dim)},
            {"encoding", json_string(encoding)},
            {"optimizer", json_string(cli_optimizer_name(table->optimizer->kind))},
            {0}};
        return cli_print_json(cli_json_object(fields));
    }
    cli_progress_end();
    printf("Attached %s row%s of %u %s from ", cli_count(table->attached_rows).text,
           table->attached_rows == 1 ? "" : "s", table->dim, encoding);
    cli_print_text(stdout, table->attached_path);
    putchar('\n');
    return CLI_OK;
}

static int run(const char *path, const char *name, const char *file,
               const embtier_attach_options *attach_options)
{
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.max_batch = 0; /* This command does not train. */
    bool is_new = cli_is_absent_or_empty(path);
    options.path = is_new ? cli_stage(path) : path;
    embtier_store *store;
    if (!options.path || !cli_engine_ok(embtier_open(&options, &store))) return CLI_FAILED;

    embtier_table *table;
    embtier_table_info info;
    if (!cli_engine_ok(embtier_attach(store, name, file, attach_options, &table)) ||
        !cli_engine_ok(embtier_get_table_info(table, &info, sizeof info))) {
        embtier_abandon(store);
        return CLI_FAILED;
    }
    /* The report must outlive the store, which owns what the info points to. */
    char first_file[PATH_MAX];
    snprintf(first_file, sizeof first_file, "%s", info.attached_path);
    embtier_optimizer optimizer = {.kind = info.optimizer->kind};
    info.name = name, info.attached_path = first_file, info.optimizer = &optimizer;
    if (!cli_engine_ok(embtier_close(store)) || (is_new && !cli_publish(/*replaces=*/false, NULL)))
        return CLI_FAILED;
    return report(path, &info);
}

int attach_main(int argc, char **argv)
{
    embtier_attach_options options;
    embtier_attach_options_init(&options, sizeof options);
    const char *optimizer = NULL;
    const struct cli_flag flags[] = {
        {"tensor", "NAME",
         "the tensor, with a * for the number of each part if it is\n"
         "split (default: the only matrix, or the token embeddings)",
         .text = &options.tensor},
        {"scales", "NAME", "a float8 tensor's scales, or none (default: as found)",
         .text = &options.scales},
        {"block-rows", "N", "the rows that share a scale (default: as found)",
         .count = &options.block_rows, .min = 1},
        {"block-columns", "N", "the columns that share a scale", .count = &options.block_columns,
         .min = 1},
        {"optimizer", "O", "{list}, with any options: adam,lr=0.01", .text = &optimizer,
         .listed = embtier_names(EMBTIER_LIST_OPTIMIZERS), .listed_default = "sgd"},
        {"moved", NULL, "the table exists, and PATH is its files, or a copy", .on = &options.moved},
        {0}};
    const struct cli_usage usage = {
        .synopsis = "STORE TABLE PATH [--tensor NAME]",
        .about = "Makes a table of a tensor, whose row i is key i. The rows stay in their files,\n"
                 "which are never written. PATH is a .safetensors, .npy or .gguf file, or a\n"
                 "model's folder or index. STORE is made if it is absent.",
        .examples =
            "  embtier attach /data/model tokens vectors.npy\n"
            "  embtier attach /data/model ngrams /models/qwen --tensor ngram_embedding\n"
            "  embtier attach /data/model layers gemma.gguf --tensor per_layer_token_embd\n",
        .flags = flags,
        .operand_count = 3,
        .list_columns = 56};
    char **operands = cli_parse(&usage, argc, argv);
    if (options.moved && optimizer)
        cli_usage_error("a table whose files moved keeps its optimizer");

    struct description description = description_default();
    if (optimizer) description_set_optimizer(&description, optimizer);
    if (options.moved) {
        embtier_store *store = open_reader(operands[0], NULL);
        embtier_table *table;
        embtier_table_info info;
        bool ok = store && cli_engine_ok(embtier_table_open(store, operands[1], &table)) &&
                  cli_engine_ok(embtier_get_table_info(table, &info, sizeof info));
        if (ok) description = description_of(&info);
        embtier_abandon(store);
        if (!ok) return CLI_FAILED;
    }
    embtier_table_options table_options = description_options(&description);
    options.table = &table_options;
    return run(operands[0], operands[1], operands[2], &options);
}
