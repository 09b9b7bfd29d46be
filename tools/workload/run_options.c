/* The flags that tierbench run and plan share. */
#include "run_options.h"
#include "tools/common/cli.h"
#include "tools/workload/trace/number.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MAX_BATCH_IDS = 1 << 24, MIN_DEFAULT_BATCHES = 100 };
#define MAX_BATCH_BYTES (2 * GIB)

/* Each list is in the order of its enum. */
static const char *const id_kinds[] = {"auto", "decimal", "hex", "text", NULL};
const char *const run_pmem_kinds[] = {"memkind", "libpmem", "kmem", NULL};
static const char *const modes[] = {"lookup", "train", NULL};

/* Raw flag values that run_options holds in another form, and which flags were given. */
struct given {
    const char *separator, *padding;
    uint64_t dim, threads;
    int optimizer, io_path, ids, mode;
    bool has_exponent, has_generator_flag, has_trace_flag;
};

static void read_flags(struct run_options *options, struct given *given,
                       const struct cli_usage *usage, int argc, char **argv)
{
    const struct cli_flag shared[] = {
        {"trace", "FILE...",
         "files or folders: one id a line, CSV, TSV, JSON Lines, Parquet, .npy or\n"
         "Redis's MONITOR; may be gzip; - is standard input",
         .texts = &options->trace.paths, .takes_several = true},
        {"columns", "A,B",
         "the id columns: names, numbers from 1, or ranges such as 15-40;\n"
         "A+B are two columns of the same ids",
         .text = &options->column_list, .given = &given->has_trace_flag},
        {"tables", "PATH",
         "a JSON file or a store that describes several tables; a second one\n"
         "overrides the first, and --dim, --optimizer and --keys fill in the rest",
         .texts = &options->table_paths},
        {"separator", "S", "one character, ::, tab or space (default: as the first rows show)",
         .text = &given->separator, .given = &given->has_trace_flag},
        {"list-separator", "S",
         "between the ids in a cell: one character, space, tab or none; or\n"
         "COLUMN=S, which may be repeated (default: as the cells show)",
         .texts = &options->trace.list_separators, .given = &given->has_trace_flag},
        {"skip", "N", "lines to pass over first (default: a title and a header)",
         .count = &options->trace.skip_lines, .given = &options->trace.has_skip},
        {"ids", "KIND", "auto (default), decimal, hex or text", .choices = id_kinds,
         .choice = &given->ids, .given = &given->has_trace_flag},
        {"padding", "ID", "a number that stands for no id, such as -1, and is left out",
         .text = &given->padding, .given = &given->has_trace_flag},
        {"keys", "N", "store N rows, such as 10M, and draw ids from them",
         .count = &options->key_count, .min = 1, .max = 0x1p40,
         .given = &given->has_generator_flag},
        {"zipf", "S", "the skew of those ids: 0 is uniform, click logs are near 1",
         .real = &options->exponent, .given = &given->has_exponent},
        {"batches", "N", "how many to draw (default: as many ids as keys, and 100 at least)",
         .count = &options->batch_count, .min = 1, .max = 1e9, .given = &given->has_generator_flag},
        {"seed", "N", "for the draws (default 1)", .count = &options->seed,
         .given = &given->has_generator_flag},
        {"dim", "D", "weights in a row", .count = &given->dim, .min = 1, .max = EMBTIER_MAX_DIM},
        {"batch", "B", "ids in a call, for all tables together", .count = &options->batch_ids,
         .min = 1, .max = MAX_BATCH_IDS},
        {"mode", "M", "lookup (default), or train: a lookup, then an apply", .choices = modes,
         .choice = &given->mode},
        {"optimizer", "O", "{list}", .listed_default = "sgd",
         .choices = embtier_names(EMBTIER_LIST_OPTIMIZERS), .choice = &given->optimizer},
        {"pack-above-rows", "N", "train: a larger table packs itself (default: as in a store)",
         .count = &options->store.pack_above_rows},
        {"threads", "T", "that work on one call (default: the CPUs, up to 8)",
         .count = &given->threads, .min = 1, .max = EMBTIER_MAX_THREADS},
        {"io-path", "P", "{list}", .listed_default = "auto",
         .choices = embtier_names(EMBTIER_LIST_IO_PATHS), .choice = &given->io_path},
        {"pmem-path", "DIR", "where --pmem is (default: emulated, beside the store)",
         .text = &options->store.pmem_path, .given = &options->has_pmem_flag},
        {"pmem-kind", "K", "memkind (default), libpmem, or kmem for a KMEM or CXL node",
         .choices = run_pmem_kinds, .choice = &options->pmem_kind,
         .given = &options->has_pmem_flag}};
    struct cli_flag flags[CLI_MAX_FLAGS + 1] = {0};
    memcpy(flags, shared, sizeof shared);
    for (size_t i = 0; usage->flags[i].name; i++) flags[COUNT_OF(shared) + i] = usage->flags[i];
    struct cli_usage whole = *usage;
    whole.flags = flags;
    cli_parse(&whole, argc, argv);
}

static const char *separator_named(const char *name)
{
    if (!name) return NULL;
    if (strcasecmp(name, "tab") == 0 || strcmp(name, "\\t") == 0) return "\t";
    if (strcasecmp(name, "space") == 0) return " ";
    if ((strlen(name) != 1 && strcmp(name, "::") != 0) || strpbrk(name, "\"\r\n"))
        cli_usage_error("--separator takes one character, ::, tab or space; not '%s'", name);
    return name;
}

static void finish_trace(struct run_options *options, const struct given *given)
{
    if (given->has_generator_flag || given->has_exponent)
        cli_usage_error("--keys, --zipf, --batches and --seed generate ids; with --trace, leave "
                        "them out");
    if (given->separator && !options->column_list && !options->table_paths.count)
        cli_usage_error("--separator needs --columns");
    if (strcmp(options->trace.path, "-") == 0 && isatty(STDIN_FILENO))
        cli_usage_error("--trace - reads a pipe, but standard input is a terminal");
    if (options->column_list) columns_parse(&options->columns, options->column_list);
    options->trace.has_padding = given->padding != NULL;
    if (given->padding && !number_parse((struct text){given->padding, strchr(given->padding, 0)},
                                        &options->trace.padding))
        cli_usage_error("--padding takes a 64-bit number, such as -1; not '%s'", given->padding);
    options->trace.columns = &options->columns;
    options->trace.separator = separator_named(given->separator);
    options->trace.ids = (enum trace_ids)given->ids;
}

static void finish_generator(struct run_options *options, const struct given *given)
{
    if (!given->has_exponent || (options->key_count == 0 && !options->table_paths.count))
        cli_usage_error("give a workload: --trace FILE, or %s",
                        options->table_paths.count ? "--zipf S" : "both --keys N and --zipf S");
    options->key_count = 0;
    for (struct run_table *table = options->tables; table < options->tables + options->table_count;
         table++) {
        if (table->rows == 0)
            cli_usage_error("table '%s' has no rows to draw ids from; give it rows, or give "
                            "--keys for all such tables",
                            table->name);
        options->key_count += table->rows;
        table->description.max_batch = (options->batch_ids - 1) / options->table_count + 1;
    }
    if (given->has_trace_flag || options->trace.has_skip)
        cli_usage_error(
            "--columns, --separator, --list-separator, --skip, --ids and --padding need --trace");
    if (options->batch_count > 0) return;
    options->batch_count = (options->key_count - 1) / options->batch_ids + 1;
    if (options->batch_count < MIN_DEFAULT_BATCHES) options->batch_count = MIN_DEFAULT_BATCHES;
}

/* The flags describe the only table, or else are the defaults of those in --tables. */
static void finish_tables(struct run_options *options, const struct given *given)
{
    static struct run_table flagged = {.name = "tierbench"};
    struct description *description = &flagged.description;
    *description = description_default();
    description->dim = (uint32_t)given->dim;
    embtier_optimizer_init(&description->optimizer, sizeof description->optimizer,
                           given->optimizer);
    flagged.rows = options->key_count;
    options->tables = &flagged;
    options->table_count = 1;
    if (options->table_paths.count && options->column_list)
        cli_usage_error("with --tables, each table names its own \"columns\"; leave out --columns");
    if (options->table_paths.count)
        options->tables =
            tables_read(&options->table_paths, &flagged,
                        options->trace.path && !options->reads_spool ? &options->columns : NULL,
                        &options->table_count);
    if (options->table_count == 1) options->tables->description.max_batch = options->batch_ids;

    uint64_t row_bytes = 0;
    options->dim = options->tables->description.dim;
    options->optimizer_name = cli_optimizer_name(options->tables->description.optimizer.kind);
    for (const struct run_table *table = options->tables;
         table < options->tables + options->table_count; table++) {
        if (table->description.dim != options->dim) options->dim = 0;
        if (table->description.optimizer.kind != options->tables->description.optimizer.kind)
            options->optimizer_name = NULL;
        row_bytes += run_table_call_bytes(table);
    }
    uint64_t batch_bytes = options->batch_ids * row_bytes / options->table_count;
    if (batch_bytes > MAX_BATCH_BYTES)
        cli_usage_error("a batch's rows would take %s, and the limit is %s; lower --batch or --dim",
                        cli_bytes(batch_bytes).text, cli_bytes(MAX_BATCH_BYTES).text);
}

void run_check_tiers(uint64_t gpu_bytes, uint64_t dram_bytes, uint64_t pmem_bytes)
{
    if (dram_bytes < EMBTIER_MIN_DRAM_BYTES && (dram_bytes || !pmem_bytes))
        cli_usage_error("--dram is %s, but the least is 1.0 MiB, or 0 with --pmem",
                        cli_bytes(dram_bytes).text);
    if (pmem_bytes && pmem_bytes < EMBTIER_MIN_PMEM_BYTES)
        cli_usage_error("--pmem is %s, but the least is 1.0 MiB, or 0 for none",
                        cli_bytes(pmem_bytes).text);
    if (gpu_bytes && gpu_bytes < EMBTIER_MIN_GPU_BYTES)
        cli_usage_error("--gpu is %s, but the least is 1.0 MiB, or 0 for none",
                        cli_bytes(gpu_bytes).text);
}

void run_check_pmem(const struct run_options *options, bool has_pmem)
{
    if (options->has_pmem_flag && !has_pmem)
        cli_usage_error("--pmem-path and --pmem-kind need --pmem SIZE");
    if (options->pmem_kind == RUN_KMEM && options->store.pmem_path)
        cli_usage_error("--pmem-kind kmem has no directory; leave out --pmem-path");
}

void run_parse_flags(struct run_options *options, const struct cli_usage *usage,
                     const bool *has_dram, int argc, char **argv)
{
    struct given given = {0};
    options->seed = 1;
    embtier_store_options_init(&options->store, sizeof options->store);
    read_flags(options, &given, usage, argc, argv);

    bool has_dim = given.dim || options->table_paths.count;
    if (!has_dim || !options->batch_ids || !*has_dram)
        cli_usage_error("missing:%s%s%s", has_dim ? "" : " --dim D",
                        options->batch_ids ? "" : " --batch B", *has_dram ? "" : " --dram SIZE");
    if (options->trace.paths.count > 0) options->trace.path = options->trace.paths.items[0];
    finish_tables(options, &given);
    if (options->trace.path)
        finish_trace(options, &given);
    else
        finish_generator(options, &given);

    options->trains = given.mode == 1;
    if (options->pmem_kind != RUN_KMEM)
        options->store.pmem_kind = (embtier_pmem_kind)options->pmem_kind;
    options->store.io_path = (embtier_io_path)given.io_path;
    if (given.threads) options->store.threads = (uint32_t)given.threads;
}

struct planned_tables run_plan_tables(const struct run_options *options)
{
    size_t count = options->table_count;
    struct planned_tables planned = {cli_allocate(count, sizeof *planned.each),
                                     cli_allocate(count, sizeof(embtier_table_options *)),
                                     cli_allocate(count, sizeof *planned.rows)};
    for (size_t t = 0; t < count; t++) {
        planned.each[t] = description_options(&options->tables[t].description);
        planned.options[t] = &planned.each[t];
        planned.rows[t] = options->tables[t].rows;
    }
    return planned;
}

void run_free_planned(struct planned_tables *planned)
{
    free(planned->each);
    free(planned->options);
    free(planned->rows);
}
