/* What compaction and a commit cost the lookups that run beside them. */
#include "bench/compare/ours.h"
#include "cases.h"
#include "tools/common/cli.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { QUIET_LOOKUPS = 200, MAX_BUSY_LOOKUPS = 10000 }; /* In a round. */

struct samples {
    double *ms;
    size_t count;
};

struct upkeep {
    embtier_store *store;
    atomic_bool done;
    char error[512];
};

static void *commit_and_compact(void *argument)
{
    struct upkeep *upkeep = argument;
    if (embtier_commit(upkeep->store, NULL, 0, NULL) || embtier_compact(upkeep->store))
        snprintf(upkeep->error, sizeof upkeep->error, "%s", embtier_last_error());
    upkeep->done = true;
    return NULL;
}

static void time_lookup(struct match *match, struct samples *samples)
{
    match_draw(match, match->options.batch, match->work.shape.zipf);
    samples->ms[samples->count++] = 1000 * match_run(match, &match->ours, NULL);
    match_check(match, 0);
}

static void time_busy_lookups(struct match *match, struct samples *samples)
{
    struct upkeep upkeep = {.store = ours_store(match->ours.self)};
    pthread_t thread;
    if (pthread_create(&thread, NULL, commit_and_compact, &upkeep) != 0) {
        match_ok(match, NULL, "cannot start a thread");
        return;
    }
    size_t end = samples->count + MAX_BUSY_LOOKUPS;
    do time_lookup(match, samples);
    while (!upkeep.done && samples->count < end);
    pthread_join(thread, NULL);
    if (upkeep.error[0]) match_ok(match, &match->ours, upkeep.error);
}

static void play_round(struct match *match, struct samples *quiet, struct samples *busy)
{
    struct side *ours = &match->ours;
    /* Dead rows in every file, for the compaction. */
    match_overwrite(match, ours, match->options.keys / 4, 0);
    match_flush(match, ours);
    match_warm(match);
    for (size_t i = 0; i < QUIET_LOOKUPS; i++) time_lookup(match, quiet);
    /* Dirty rows for the commit. They follow the workload, so the cache stays as warm as it was. */
    match_overwrite(match, ours, match->options.cache_rows, match->work.shape.zipf);
    if (!match->failed) time_busy_lookups(match, busy);
}

bool costs_latency(struct costs *costs)
{
    struct match match;
    costs_begin(costs, &match, costs->shape.keys);
    struct samples quiet = {.ms = cli_allocate(costs->rounds * QUIET_LOOKUPS, sizeof(double))};
    struct samples busy = {.ms = cli_allocate(costs->rounds * MAX_BUSY_LOOKUPS, sizeof(double))};
    match_open(&match, &match.ours, (uint32_t)costs->threads);
    match_load(&match, &match.ours);
    for (size_t round = 0; round < costs->rounds && !match.failed; round++)
        play_round(&match, &quiet, &busy);
    embtier_stats stats = ours_stats(match.ours.self);

    bool ok = costs_end(&match);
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
    }
    free(quiet.ms);
    free(busy.ms);
    return ok;
}
