/* The flags of tierbench run. */
#include "cli.h"
#include "run.h"

#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MAX_BATCH_IDS = 1 << 24, MAX_BATCH_FLOATS = 1 << 29, LEAST_DEFAULT_BATCHES = 100 };

/* Each list is in the order of its enum. */
static const char *const policies[] = {"lfu", "lru", "timestamp", NULL};
static const char *const io_paths[] = {"auto", "io_uring", "pread", NULL};
static const char *const id_kinds[] = {"auto", "decimal", "hex", "text", NULL};
static const char *const pmem_kinds[] = {"memkind", "libpmem", "kmem", NULL};
enum { KIND_KMEM = 2 };
static const char *const modes[] = {"lookup", "train", NULL};

/* The values that run_options holds in another form, and which flags were given. */
struct given {
    const char *columns, *separator, *pmem_path;
    uint64_t dim, threads, dram_bytes, pmem_bytes, gpu_bytes;
    int policy, optimizer, io_path, ids, mode, pmem_kind;
    bool has_exponent, has_generator_flag, has_trace_flag, has_dram, has_pmem_flag;
};

static void read_flags(struct run_options *options, struct given *given, int argc, char **argv)
{
    const struct cli_flag flags[] = {
        {"trace", "FILE", "one id a line, CSV, TSV or .npy; may be gzip; - is standard input",
         .text = &options->trace.path},
        {"columns", "A,B", "the id columns: names, numbers from 1, or ranges such as 15-40",
         .text = &given->columns, .given = &given->has_trace_flag},
        {"separator", "S", "one character, ::, tab or space (default: as the first rows show)",
         .text = &given->separator, .given = &given->has_trace_flag},
        {"skip", "N", "lines to pass over first (default: a title and a header)",
         .count = &options->trace.skip_lines, .given = &options->trace.has_skip},
        {"ids", "KIND", "auto (default), decimal, hex or text", .choices = id_kinds,
         .choice = &given->ids, .given = &given->has_trace_flag},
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
        {"batch", "B", "ids in a call", .count = &options->batch_ids, .min = 1,
         .max = MAX_BATCH_IDS},
        {"dram", "SIZE", "the memory budget, such as 256MiB; with --pmem it may be 0",
         .bytes = &given->dram_bytes, .given = &given->has_dram},
        {"pmem", "SIZE", "a tier between DRAM and the SSD", .bytes = &given->pmem_bytes},
        {"pmem-path", "DIR", "where it is (default: emulated, beside the store)",
         .text = &given->pmem_path, .given = &given->has_pmem_flag},
        {"pmem-kind", "K", "memkind (default), libpmem, or kmem for a KMEM or CXL node",
         .choices = pmem_kinds, .choice = &given->pmem_kind, .given = &given->has_pmem_flag},
        {"gpu", "SIZE", "a tier in front of DRAM, on the first visible CUDA device",
         .bytes = &given->gpu_bytes},
        {"policy", "P", "lfu (default), lru or timestamp", .choices = policies,
         .choice = &given->policy},
        {"mode", "M", "lookup (default), or train: a lookup, then an apply", .choices = modes,
         .choice = &given->mode},
        {"optimizer", "O", "sgd (default), adagrad, rowwise_adagrad, adam, adamw, rmsprop or ftrl",
         .choices = cli_optimizers, .choice = &given->optimizer},
        {"threads", "T", "that work on one call (default: the CPUs, up to 8)",
         .count = &given->threads, .min = 1, .max = EMBTIER_MAX_THREADS},
        {"io", "PATH", "auto (default), io_uring or pread", .choices = io_paths,
         .choice = &given->io_path},
        {"dir", "DIR",
         "a new or empty DIR gets the store, and keeps it; in any other, or by\n"
         "default in the current one, a scratch directory is made and removed",
         .text = &options->directory},
        {0}};
    const struct cli_usage usage = {
        .synopsis = "(--trace FILE [--columns A,B] | --keys N --zipf S)\n"
                    "                     --dim D --batch B --dram SIZE [FLAGS]",
        .about = "Stores a row for every id of the workload, reopens the store with cold caches,\n"
                 "and times the engine's calls on those ids.",
        .examples = "  tierbench run --keys 10M --zipf 1.05 --dim 64 --batch 16384 --dram 256MiB\n"
                    "  tierbench run --trace clicks.csv --columns user,item --dim 32 --batch 4096 "
                    "--dram 64MiB\n"
                    "  tierbench run --trace day_0.gz --columns 15-40 --dim 16 --batch 4096 --dram "
                    "1GiB --mode train\n"
                    "  cut -f3 log.tsv | tierbench run --trace - --dim 64 --batch 1024 --dram "
                    "16MiB --json\n",
        .flags = flags};
    cli_parse(&usage, argc, argv);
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
    if (given->separator && !given->columns) cli_usage_error("--separator needs --columns");
    if (strcmp(options->trace.path, "-") == 0 && isatty(STDIN_FILENO))
        cli_usage_error("--trace - reads a pipe, but standard input is a terminal");
    if (given->columns) columns_parse(&options->columns, given->columns);
    options->trace.columns = &options->columns;
    options->trace.separator = separator_named(given->separator);
    options->trace.ids = (enum trace_ids)given->ids;
}

static void finish_generator(struct run_options *options, const struct given *given)
{
    if (options->key_count == 0 || !given->has_exponent)
        cli_usage_error("give a workload: --trace FILE, or both --keys N and --zipf S");
    if (given->has_trace_flag || options->trace.has_skip)
        cli_usage_error("--columns, --separator, --skip and --ids need --trace");
    if (options->batch_count > 0) return;
    options->batch_count = (options->key_count - 1) / options->batch_ids + 1;
    if (options->batch_count < LEAST_DEFAULT_BATCHES) options->batch_count = LEAST_DEFAULT_BATCHES;
}

static void finish_tiers(struct run_options *options, const struct given *given)
{
    if (given->dram_bytes < EMBTIER_MIN_DRAM_BYTES && (given->dram_bytes || !given->pmem_bytes))
        cli_usage_error("--dram is %s, but the least is 1.0 MiB, or 0 with --pmem",
                        cli_bytes(given->dram_bytes).text);
    if (given->pmem_bytes && given->pmem_bytes < EMBTIER_MIN_PMEM_BYTES)
        cli_usage_error("--pmem is %s, but the least is 1.0 MiB, or 0 for none",
                        cli_bytes(given->pmem_bytes).text);
    if (given->gpu_bytes && given->gpu_bytes < EMBTIER_MIN_GPU_BYTES)
        cli_usage_error("--gpu is %s, but the least is 1.0 MiB, or 0 for none",
                        cli_bytes(given->gpu_bytes).text);
    if (given->has_pmem_flag && !given->pmem_bytes)
        cli_usage_error("--pmem-path and --pmem-kind need --pmem SIZE");
    options->uses_kmem = given->pmem_kind == KIND_KMEM;
    if (options->uses_kmem && given->pmem_path)
        cli_usage_error("--pmem-kind kmem has no directory; leave out --pmem-path");
    options->store.dram_bytes = given->dram_bytes;
    options->store.gpu_bytes = given->gpu_bytes;
    options->store.pmem_bytes = given->pmem_bytes;
    options->store.pmem_path = given->pmem_path;
    if (!options->uses_kmem) options->store.pmem_kind = (embtier_pmem_kind)given->pmem_kind;
}

void run_parse_flags(struct run_options *options, int argc, char **argv)
{
    struct given given = {0};
    options->seed = 1;
    read_flags(options, &given, argc, argv);

    if (!given.dim || !options->batch_ids || !given.has_dram)
        cli_usage_error("missing:%s%s%s", given.dim ? "" : " --dim D",
                        options->batch_ids ? "" : " --batch B",
                        given.has_dram ? "" : " --dram SIZE");
    if (options->batch_ids * given.dim > MAX_BATCH_FLOATS)
        cli_usage_error("a batch's rows would take %s, and the limit is %s; lower --batch or --dim",
                        cli_bytes(options->batch_ids * given.dim * sizeof(float)).text,
                        cli_bytes(MAX_BATCH_FLOATS * sizeof(float)).text);
    if (options->trace.path)
        finish_trace(options, &given);
    else
        finish_generator(options, &given);

    options->dim = (uint32_t)given.dim;
    options->trains = given.mode == 1;
    options->optimizer = (embtier_optimizer_kind)given.optimizer;
    options->optimizer_name = cli_optimizers[given.optimizer];
    embtier_store_options_init(&options->store, sizeof options->store);
    finish_tiers(options, &given);
    options->store.policy = (embtier_policy)given.policy;
    options->store.io_path = (embtier_io_path)given.io_path;
    if (given.threads) options->store.threads = (uint32_t)given.threads;
}
