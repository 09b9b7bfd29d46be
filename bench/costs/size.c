/* Measures how costs scale with a table's size: memory as it grows, and the time to open and to
 * commit at ten times the keys. */
#include "bench/compare/ours.h"
#include "cases.h"
#include "tools/common/cli.h"

/* Returns the resident size, without freed memory that a store could reuse unmeasured. */
static double resident_baseline(void)
{
    cli_reset_peak();
    return (double)cli_process_bytes(0, "VmRSS:");
}

struct index_peak {
    double bytes_per_key, keys;
};

/* Tracks the index's peak bytes per key. It skips the first keys, where the index's fixed overhead
 * dominates. */
static void watch_index(struct harness *harness, struct index_peak *peak)
{
    embtier_tier_stats ssd = {0};
    if (harness->failed) return;
    embtier_get_tier_stats(ours_store(harness->ours.self), EMBTIER_TIER_SSD, &ssd, sizeof ssd);
    if (ssd.rows < 100000 && ssd.rows < harness->options.keys / 2) return;
    double bytes_per_key =
        (double)ours_stats(harness->ours.self).ssd_index_bytes / (double)ssd.rows;
    if (bytes_per_key > peak->bytes_per_key)
        *peak = (struct index_peak){bytes_per_key, (double)ssd.rows};
}

bool costs_memory(struct costs *costs)
{
    struct harness harness;
    uint64_t keys = costs->shape.keys;
    costs_begin(costs, &harness, keys);
    struct side *ours = &harness.ours;
    struct work *work = &harness.work;
    if (!harness.failed && !work_list(work))
        harness_ok(&harness, NULL, "out of memory for the keys");
    double baseline = resident_baseline();
    harness_open(&harness, ours, (uint32_t)costs->threads);

    struct index_peak peak = {0};
    for (size_t i = 0; i < work_batch_count(work) && !harness.failed; i++) {
        harness_progress(&harness, "growing", i, work_batch_count(work));
        struct side_batch batch = work_batch(work, i);
        harness_ok(&harness, ours, ours->ops->put(ours->self, &batch, work_listed_rows(work, i)));
        watch_index(&harness, &peak);
    }
    /* The peak must also cover a commit, an open, dead rows, compaction and a full cache. */
    harness_flush(&harness, ours);
    watch_index(&harness, &peak);
    harness_reopen(&harness, ours, (uint32_t)costs->threads);
    watch_index(&harness, &peak);
    harness_overwrite_until_compacting(&harness, ours);
    watch_index(&harness, &peak);
    harness_warm(&harness);
    double resident = (double)cli_process_bytes(0, "VmHWM:") - baseline;
    embtier_stats stats = ours_stats(ours->self);
    if (!costs_end(&harness)) return false;

    /* A table of this many keys has packed enough of them to take less RAM for each. */
    enum { LARGE_KEYS = 16000000 };
    double budget = (double)stats.dram_budget_bytes, key_bytes = keys < LARGE_KEYS ? 20 : 8;
    double fixed_bytes = (keys < LARGE_KEYS ? 64 : 128) * (double)MIB;
    costs_figure(costs, "index_bytes_per_key_last", (double)stats.ssd_index_bytes / (double)keys,
                 key_bytes);
    costs_figure(costs, "index_bytes_per_key_worst", peak.bytes_per_key, 20);
    costs_figure(costs, "keys_at_worst", peak.keys, 0);
    costs_figure(costs, "dram_bytes", budget, 0);
    costs_figure(costs, "peak_resident_bytes", resident,
                 budget + key_bytes * (double)keys + fixed_bytes);
    return true;
}

struct size_costs {
    double open_ms, resident_bytes, commit_ms;
};

static bool measure_size(struct costs *costs, uint64_t keys, struct size_costs *size_out)
{
    enum { COMMIT_ROWS = 10000, COMMITS_A_ROUND = 4 };
    double open_ms[COSTS_MAX_ROUNDS], commit_ms[COSTS_MAX_ROUNDS * COMMITS_A_ROUND];
    struct harness harness;
    costs_begin(costs, &harness, keys);
    struct side *ours = &harness.ours;
    /* Both sizes use the same cache, which is large enough to hold the rows of a commit. */
    harness.options.cache_rows = costs->shape.keys / 10 + 2 * (uint64_t)COMMIT_ROWS;
    harness_open(&harness, ours, (uint32_t)costs->threads);
    harness_load(&harness, ours);

    for (size_t round = 0; round < costs->rounds && !harness.failed; round++) {
        harness_ok(&harness, ours, ours_close_store(ours->self));
        double baseline = resident_baseline(), start_s = cli_seconds();
        harness_reopen(&harness, ours, (uint32_t)costs->threads);
        open_ms[round] = 1000 * (cli_seconds() - start_s);
        size_out->resident_bytes = (double)cli_process_bytes(0, "VmRSS:") - baseline;
    }
    size_t commits = costs->rounds * COMMITS_A_ROUND;
    for (size_t i = 0; i < commits; i++) {
        harness_overwrite(&harness, ours, COMMIT_ROWS, 0);
        double start_s = cli_seconds();
        harness_flush(&harness, ours);
        commit_ms[i] = 1000 * (cli_seconds() - start_s);
    }
    if (!costs_end(&harness)) return false;
    size_out->open_ms = quantile(open_ms, costs->rounds, 0.5);
    size_out->commit_ms = quantile(commit_ms, commits, 0.5);
    return true;
}

bool costs_scale(struct costs *costs)
{
    struct size_costs small = {0}, large = {0};
    if (!measure_size(costs, costs->shape.keys, &small) ||
        !measure_size(costs, 10 * costs->shape.keys, &large))
        return false;
    costs_figure(costs, "open_ms", small.open_ms, 0);
    costs_figure(costs, "open_ms_10x", large.open_ms, 0);
    costs_figure(costs, "open_ratio", large.open_ms / small.open_ms, 10);
    costs_figure(costs, "resident_bytes", small.resident_bytes, 0);
    costs_figure(costs, "resident_bytes_10x", large.resident_bytes, 0);
    costs_figure(costs, "resident_ratio", large.resident_bytes / small.resident_bytes, 10);
    costs_figure(costs, "commit_ms", small.commit_ms, 0);
    costs_figure(costs, "commit_ms_10x", large.commit_ms, 0);
    costs_figure(costs, "commit_ratio", large.commit_ms / small.commit_ms, 2);
    return true;
}
