/* Fills the probe's tables, and times batches on them. */
#include "probe_rig.h"

#include "tools/common/cli.h"
#include "tools/workload/workload.h"

#include <math.h>
#include <stdlib.h>
#include <sys/resource.h>

enum { MIN_BATCHES = 2 };

/* Returns this thread's CPU time, or without user the system time of all threads. */
static double cpu_seconds(bool user)
{
    struct rusage usage;
    getrusage(user ? RUSAGE_THREAD : RUSAGE_SELF, &usage);
    return (double)(usage.ru_stime.tv_sec + user * usage.ru_utime.tv_sec) +
           (double)(usage.ru_stime.tv_usec + user * usage.ru_utime.tv_usec) * 1e-6;
}

bool rig_open(struct rig *rig)
{
    embtier_optimizer optimizer;
    embtier_table_options table;
    embtier_stats stats;
    embtier_optimizer_init(&optimizer, sizeof optimizer, rig->optimizer);
    embtier_table_options_init(&table, sizeof table);
    table.dim = rig->dim;
    table.optimizer = &optimizer;
    table.max_batch = 0;
    if (!cli_engine_ok(embtier_open(&rig->options, &rig->store)) ||
        !cli_engine_ok(embtier_table_create(rig->store, "probe", &table, &rig->table)))
        return false;
    double start_s = cli_seconds(), start_cpu_s = cpu_seconds(true);
    if (!workload_store_ranks(rig->table, rig->rows)) return false;
    if (!rig->options.path) return true;
    if (!cli_engine_ok(embtier_commit(rig->store, NULL, 0, NULL)) ||
        !cli_engine_ok(embtier_get_stats(rig->store, &stats, sizeof stats)))
        return false;
    rig->load_s = cli_seconds() - start_s;
    rig->load_cpu_s = cpu_seconds(true) - start_cpu_s;
    rig->loaded_bytes = (double)stats.ssd_bytes_written;
    embtier_abandon(rig->store);
    rig->store = NULL;
    return cli_engine_ok(embtier_open(&rig->options, &rig->store)) &&
           cli_engine_ok(embtier_table_open(rig->store, "probe", &rig->table));
}

void rig_close(struct rig *rig)
{
    embtier_abandon(rig->store);
    rig->store = NULL;
    if (rig->options.path) cli_remove_tree(rig->options.path);
}

/* Returns the store's cumulative counters. */
static struct timing read_counters(const struct rig *rig)
{
    embtier_stats stats = {0};
    embtier_tier_stats ssd = {0};
    embtier_get_stats(rig->store, &stats, sizeof stats);
    embtier_get_tier_stats(rig->store, EMBTIER_TIER_SSD, &ssd, sizeof ssd);
    return (struct timing){.system_seconds = cpu_seconds(false),
                           .ssd_seconds = ssd.seconds,
                           .misses = (double)stats.misses,
                           .waits = (double)stats.ssd_waits,
                           .requests = (double)stats.ssd_reads,
                           .bytes_read = (double)stats.ssd_bytes_read};
}

bool rig_time(struct rig *rig, uint64_t key_count, size_t batch_ids, bool applies,
              struct timing *timing_out)
{
    struct zipf zipf;
    int64_t *keys = cli_allocate(batch_ids, sizeof *keys);
    float *rows = cli_allocate(batch_ids * rig->dim, sizeof *rows);
    bool ok = true;
    workload_fill_floats(rows, batch_ids * rig->dim);
    zipf_init(&zipf, key_count, 0, key_count + batch_ids);
    struct timing before = {0};
    double seconds = 0, end_s = 0;
    /* The first batch takes the page faults of the scratch memory, so it is not counted. */
    int batches = -1;
    for (; ok && (batches < MIN_BATCHES || cli_seconds() < end_s); batches++) {
        if (batches == 0) {
            before = read_counters(rig);
            seconds = 0;
            end_s = cli_seconds() + rig->seconds;
        }
        zipf_fill(&zipf, keys, batch_ids);
        seconds -= cli_seconds();
        ok = cli_engine_ok(applies ? embtier_apply(rig->table, keys, batch_ids, rows, NULL)
                                   : embtier_lookup(rig->table, keys, batch_ids, rows, NULL));
        seconds += cli_seconds();
    }
    free(rows);
    free(keys);
    struct timing after = read_counters(rig);
    double keys_drawn_from = (double)key_count;
    *timing_out = (struct timing){
        .seconds = seconds / batches,
        .system_seconds = (after.system_seconds - before.system_seconds) / batches,
        .ssd_seconds = (after.ssd_seconds - before.ssd_seconds) / batches,
        .distinct_ids = keys_drawn_from * (1 - exp(-(double)batch_ids / keys_drawn_from)),
        .misses = (after.misses - before.misses) / batches,
        .waits = (after.waits - before.waits) / batches,
        .requests = (after.requests - before.requests) / batches,
        .bytes_read = (after.bytes_read - before.bytes_read) / batches};
    return ok;
}
