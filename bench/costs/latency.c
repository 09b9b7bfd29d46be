/* Measures the latency of lookups that run concurrently with a commit and a compaction. */
#include "bench/compare/ours.h"
#include "cases.h"
#include "tools/common/cli.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { QUIET_LOOKUPS = 200, MAX_BUSY_LOOKUPS = 10000 }; /* Both are per round. */

struct samples {
    double *ms;
    size_t count;
};

struct maintenance {
    embtier_store *store;
    atomic_bool done;
    char error[512];
};

static void *commit_and_compact(void *argument)
{
    struct maintenance *maintenance = argument;
    if (embtier_commit(maintenance->store, NULL, 0, NULL) || embtier_compact(maintenance->store))
        snprintf(maintenance->error, sizeof maintenance->error, "%s", embtier_last_error());
    maintenance->done = true;
    return NULL;
}

static void time_lookup(struct harness *harness, struct samples *samples)
{
    harness_draw(harness, harness->options.batch, harness->work.shape.zipf);
    samples->ms[samples->count++] = 1000 * harness_run(harness, &harness->ours, NULL);
    harness_check(harness, 0);
}

static void time_busy_lookups(struct harness *harness, struct samples *samples)
{
    struct maintenance maintenance = {.store = ours_store(harness->ours.self)};
    pthread_t thread;
    if (pthread_create(&thread, NULL, commit_and_compact, &maintenance) != 0) {
        harness_ok(harness, NULL, "cannot start a thread");
        return;
    }
    size_t end = samples->count + MAX_BUSY_LOOKUPS;
    do time_lookup(harness, samples);
    while (!maintenance.done && samples->count < end);
    pthread_join(thread, NULL);
    if (maintenance.error[0]) harness_ok(harness, &harness->ours, maintenance.error);
}

static void run_round(struct harness *harness, struct samples *quiet, struct samples *busy)
{
    struct side *ours = &harness->ours;
    /* Leave dead rows in every segment, so that the compaction has work. */
    harness_overwrite(harness, ours, harness->options.keys / 4, 0);
    harness_flush(harness, ours);
    harness_warm(harness);
    for (size_t i = 0; i < QUIET_LOOKUPS; i++) time_lookup(harness, quiet);
    /* Dirty some rows for the commit. They follow the workload's distribution, so the cache stays
     * warm. */
    harness_overwrite(harness, ours, harness->options.cache_rows, harness->work.shape.zipf);
    if (!harness->failed) time_busy_lookups(harness, busy);
}

bool costs_latency(struct costs *costs)
{
    struct harness harness;
    costs_begin(costs, &harness, costs->shape.keys);
    struct samples quiet = {.ms = cli_allocate(costs->rounds * QUIET_LOOKUPS, sizeof(double))};
    struct samples busy = {.ms = cli_allocate(costs->rounds * MAX_BUSY_LOOKUPS, sizeof(double))};
    harness_open(&harness, &harness.ours, (uint32_t)costs->threads);
    harness_load(&harness, &harness.ours);
    for (size_t round = 0; round < costs->rounds && !harness.failed; round++)
        run_round(&harness, &quiet, &busy);
    embtier_stats stats = ours_stats(harness.ours.self);

    bool ok = costs_end(&harness);
    if (ok) {
        double quiet_p99 = quantile(quiet.ms, quiet.count, 0.99);
        double busy_p99 = quantile(busy.ms, busy.count, 0.99);
        costs_figure(costs, "compacted_segments", (double)stats.compacted_segments, 0);
        costs_figure(costs, "quiet_lookups", (double)quiet.count, 0);
        costs_figure(costs, "quiet_p50_ms", quantile(quiet.ms, quiet.count, 0.5), 0);
        costs_figure(costs, "quiet_p99_ms", quiet_p99, 0);
        costs_figure(costs, "busy_lookups", (double)busy.count, 0);
        costs_figure(costs, "busy_p50_ms", quantile(busy.ms, busy.count, 0.5), 0);
        costs_figure(costs, "busy_p99_ms", busy_p99, 0);
        costs_figure(costs, "p99_ratio", busy_p99 / quiet_p99, 2);
        costs_figure(costs, "quiet_worst_ms", quantile(quiet.ms, quiet.count, 1), 0);
        costs_figure(costs, "busy_worst_ms", quantile(busy.ms, busy.count, 1), 0);
        costs_figure(costs, "worst_ratio", quantile(busy.ms, busy.count, 1) / quiet_p99, 4);
    }
    free(quiet.ms);
    free(busy.ms);
    return ok;
}
