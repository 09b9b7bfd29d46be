/* The steps of tierbench run: get the ids, store their rows, reopen cold, and time the calls. */
#include "run.h"

#include "tools/common/cli.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

static int choose_directory(struct run_options *options, struct run_result *result)
{
    const char *given = options->directory;
    if (given && mkdir(given, 0777) != 0 && errno != EEXIST)
        return cli_fail("cannot make the directory '%s': %s", given, strerror(errno));
    result->store_is_kept = given && cli_is_absent_or_empty(given);
    options->store.path = result->store_is_kept ? given : cli_scratch(given);
    if (options->store.pmem_bytes && !options->store.pmem_path && options->pmem_kind != RUN_KMEM)
        options->store.pmem_path = options->store.path;
    return options->store.path ? CLI_OK : CLI_FAILED;
}

/* Fails early if the rows cannot fit on the disk. */
static int check_disk_space(const struct run_options *options)
{
    struct statvfs disk;
    struct planned_tables planned = run_plan_tables(options);
    uint64_t rows = 0;
    embtier_sizing sizing;
    embtier_status status = embtier_get_sizing_many(NULL, planned.options, planned.rows,
                                                    options->table_count, &sizing, sizeof sizing);
    run_free_planned(&planned);
    if (status != EMBTIER_OK) return cli_fail_engine();
    for (size_t t = 0; t < options->table_count; t++) rows += options->tables[t].rows;
    uint64_t min_bytes = rows * sizing.record_bytes;
    if (statvfs(options->store.path, &disk) != 0 || min_bytes <= disk.f_bavail * disk.f_frsize)
        return CLI_OK;
    return cli_fail("%s rows need over %s, but the disk of '%s' has %s free; lower %s, or name "
                    "another disk with --dir",
                    cli_count(rows).text, cli_bytes(min_bytes).text,
                    options->directory ? options->directory : ".",
                    cli_bytes(disk.f_bavail * disk.f_frsize).text,
                    options->table_paths.count ? "the tables' rows" : "--keys or --dim");
}

static int prepare_workload(const struct run_options *options, struct workload *workload)
{
    bool has_trace = options->trace.path != NULL;
    bool ok = check_disk_space(options) == CLI_OK &&
              workload_open(workload, options, has_trace ? options->store.path : NULL) &&
              (!has_trace || (workload_read_trace(workload) && workload_rewind(workload)));
    return ok ? CLI_OK : CLI_FAILED;
}

/* Creates all tables, or none. */
static embtier_status create_tables(embtier_store *store, const struct run_options *options,
                                    struct run_result *result)
{
    embtier_status status = EMBTIER_OK;
    size_t made = 0;
    for (; made < options->table_count && status == EMBTIER_OK; made += status == EMBTIER_OK) {
        embtier_table_options table = description_options(&options->tables[made].description);
        if (!result->batch_fits) table.max_batch = 0;
        status =
            embtier_table_create(store, options->tables[made].name, &table, &result->handles[made]);
    }
    while (status != EMBTIER_OK && made > 0)
        embtier_table_drop(store, options->tables[--made].name);
    return status;
}

/* If the tables' batches do not fit the first tier together, none of them declares a max_batch. */
static embtier_status create_tables_to_fit(embtier_store *store, const struct run_options *options,
                                           struct run_result *result)
{
    result->batch_fits = true;
    embtier_status status = create_tables(store, options, result);
    if (status != EMBTIER_FULL) return status;
    result->batch_fits = false;

    const char *effect = options->trains ? ", and a step may read a row twice" : "";
    uint64_t needed_bytes;
    if (options->store.gpu_bytes || options->table_count > 1) {
        cli_note("the run declares no max_batch%s: %s", effect, embtier_last_error());
    } else {
        embtier_table_options table = description_options(&options->tables->description);
        status = embtier_dram_for_rows(&options->store, &table, options->batch_ids, &needed_bytes);
        if (status != EMBTIER_OK) return status;
        cli_note("a batch of %s rows does not fit --dram %s (it needs %s), so the run declares no "
                 "max_batch%s",
                 cli_count(options->batch_ids).text, cli_bytes(options->store.dram_bytes).text,
                 cli_bytes(needed_bytes).text, effect);
    }
    return create_tables(store, options, result);
}

/* Unlinks libpmem's file right after the open, so that every open is cold and no file is left
 * behind. */
static int open_store(const struct run_options *options, embtier_store **store_out)
{
    char file[PATH_MAX] = "";
    if (options->store.pmem_kind == EMBTIER_PMEM_LIBPMEM)
        snprintf(file, sizeof file, "%s/embtier.pmem", options->store.pmem_path);
    if (access(file, F_OK) == 0)
        return cli_fail("'%s' holds a store's rows; name another --pmem-path", file);
    if (embtier_open(&options->store, store_out) != EMBTIER_OK) return cli_fail_engine();
    unlink(file);
    return CLI_OK;
}

/* A table that is only looked up is packed, as one that is served would be. */
static bool pack(embtier_store *store)
{
    cli_progress_wait("Packing");
    return cli_engine_ok(embtier_pack(store));
}

static int load(const struct run_options *options, struct workload *workload,
                struct run_result *result)
{
    embtier_store *store = NULL;
    double start_s = cli_seconds();
    if (open_store(options, &store) != CLI_OK) return CLI_FAILED;
    if (!cli_engine_ok(create_tables_to_fit(store, options, result)) ||
        !workload_store_rows(workload, result->handles, result->distinct_ids) ||
        (!options->trains && !pack(store))) {
        embtier_abandon(store);
        return CLI_FAILED;
    }
    cli_progress_wait("Committing");
    if (embtier_close(store) != EMBTIER_OK) return cli_fail_engine();
    result->load_s = cli_seconds() - start_s;
    return CLI_OK;
}

static int collect_stats(embtier_store *store, size_t table_count, struct run_result *result)
{
    embtier_status status = embtier_get_stats(store, &result->stats, sizeof result->stats);
    for (size_t t = 0; t < table_count && status == EMBTIER_OK; t++)
        status = embtier_get_table_stats(result->handles[t], &result->tables[t].stats,
                                         sizeof result->tables[t].stats);
    static const embtier_tier order[] = {EMBTIER_TIER_GPU, EMBTIER_TIER_DRAM, EMBTIER_TIER_PMEM,
                                         EMBTIER_TIER_SSD};
    for (size_t i = 0; i < COUNT_OF(order); i++)
        result->tier_count +=
            embtier_get_tier_stats(store, order[i], &result->tiers[result->tier_count],
                                   sizeof *result->tiers) == EMBTIER_OK;
    return status == EMBTIER_OK ? CLI_OK : cli_fail_engine();
}

static int measure(const struct run_options *options, struct workload *workload,
                   struct run_result *result)
{
    embtier_store *store = NULL;
    cli_reset_peak();
    cli_progress_wait("Reopening");
    double start_s = cli_seconds();
    if (open_store(options, &store) != CLI_OK) return CLI_FAILED;
    result->open_s = cli_seconds() - start_s;
    cli_progress_end();

    start_s = cli_seconds();
    int status = CLI_OK;
    for (size_t t = 0; t < options->table_count && status == CLI_OK; t++)
        if (embtier_table_open(store, options->tables[t].name, &result->handles[t]) != EMBTIER_OK)
            status = cli_fail_engine();
    if (status == CLI_OK) status = run_time_batches(workload, store, result);
    result->wall_s = cli_seconds() - start_s;

    /* Commit, so that the bytes written include the rows that are still dirty. */
    if (status == CLI_OK && options->trains) {
        cli_progress_wait("Committing");
        start_s = cli_seconds();
        if (embtier_commit(store, NULL, 0, NULL) != EMBTIER_OK) status = cli_fail_engine();
        result->commit_s = cli_seconds() - start_s;
    }
    if (status == CLI_OK) status = collect_stats(store, options->table_count, result);
    if (status == CLI_OK) status = run_report(options, result);
    embtier_abandon(store);
    return status;
}

static void parse_flags(struct run_options *options, int argc, char **argv)
{
    embtier_store_options *store = &options->store;
    bool has_dram = false;
    int policy = 0;
    const struct cli_flag flags[] = {
        {"dram", "SIZE", "the memory budget, such as 256MiB; with --pmem it may be 0",
         .bytes = &store->dram_bytes, .given = &has_dram},
        {"pmem", "SIZE", "a tier between DRAM and the SSD", .bytes = &store->pmem_bytes},
        {"gpu", "SIZE", "a tier in front of DRAM, on the first visible CUDA device",
         .bytes = &store->gpu_bytes},
        {"policy", "P", "{list}", .listed_default = "lfu",
         .choices = embtier_names(EMBTIER_LIST_POLICIES), .choice = &policy},
        {"dir", "DIR",
         "a new or empty DIR gets the store, and keeps it; in any other, or by\n"
         "default in the current one, a scratch directory is made and removed",
         .text = &options->directory},
        {"spool", NULL, "with --trace -: read the ids as 'plan --verify' sends them",
         .on = &options->reads_spool},
        {0}};
    const struct cli_usage usage = {
        .synopsis = "(--trace FILE [--columns A,B] | --keys N --zipf S)\n"
                    "                     --dim D --batch B --dram SIZE [FLAGS]",
        .about = "Stores a row for every id of the workload, reopens the store with cold caches,\n"
                 "and times the engine's calls on those ids.",
        .examples =
            "  tierbench run --keys 10M --zipf 1.05 --dim 64 --batch 16384 --dram 256MiB\n"
            "  tierbench run --trace clicks.csv --columns user,item --dim 32 --batch 4096 "
            "--dram 64MiB\n"
            "  tierbench run --trace day_0.gz --columns 15-40 --dim 16 --batch 4096 --dram "
            "1GiB --mode train\n"
            "  tierbench run --trace clicks.csv --tables model.json --batch 4096 --dram 1GiB\n"
            "  cut -f3 log.tsv | tierbench run --trace - --dim 64 --batch 1024 --dram "
            "16MiB --json\n",
        .flags = flags};
    run_parse_flags(options, &usage, &has_dram, argc, argv);
    run_check_tiers(store->gpu_bytes, store->dram_bytes, store->pmem_bytes);
    run_check_pmem(options, store->pmem_bytes);
    store->policy = (embtier_policy)policy;
}

int run_main(int argc, char **argv)
{
    static struct run_options options;
    struct run_result result = {0};
    struct workload workload = {0};
    parse_flags(&options, argc, argv);
    result.handles = cli_allocate(options.table_count, sizeof(embtier_table *));
    result.distinct_ids = cli_allocate(options.table_count, sizeof *result.distinct_ids);
    result.tables = cli_allocate(options.table_count, sizeof *result.tables);

    int status = choose_directory(&options, &result);
    if (status == CLI_OK) status = prepare_workload(&options, &workload);
    if (status == CLI_OK) status = load(&options, &workload, &result);
    if (status == CLI_OK) status = measure(&options, &workload, &result);
    workload_close(&workload);
    free(result.handles);
    free(result.distinct_ids);
    free(result.tables);
    return status;
}
