/* How each case of tierbench compare is set up and timed. */
#include "cases.h"

#include "bench/peers/fio.h"
#include "servers.h"
#include "tools/common/cli.h"

#include <sys/stat.h>

/* Times one side on the drawn ids. The time includes the background work that the turn leaves
 * behind, which would otherwise go unmeasured and slow the other side's turn. */
static void time_turn(struct harness *harness, struct side *side, struct run *run, size_t round)
{
    if (!side->self) return;
    struct side_result *result = side == &harness->ours ? &run->ours : &run->peer;
    bool training = harness->options.work == SIDE_TRAIN;
    struct side_counters before = harness_count(harness, side);
    double seconds = harness_run(harness, side, training ? harness->work.gradients : NULL);
    double done_s = cli_seconds();
    double background_s =
        training && harness->scratch ? harness_wait_idle(harness, side) - done_s : 0;
    struct side_counters after = harness_count(harness, side);

    result->rates[round] = (double)harness->work.id_count / (seconds + background_s);
    result->seconds += seconds + background_s;
    result->background_s += background_s;
    result->ram_bytes = after.ram_bytes;
    result->compactions += after.compactions - before.compactions;
    if (side != &harness->ours) return;
    run->ids += harness->work.id_count;
    run->reads += after.reads - before.reads;
    run->rows_read += after.rows_read - before.rows_read;
}

static void run_rounds(struct harness *harness, const struct schedule *schedule, struct run *run)
{
    const struct work_shape *shape = &harness->work.shape;
    for (size_t round = 0; round < schedule->rounds && !harness->failed; round++) {
        harness_progress(harness, "rounds", round, schedule->rounds);
        harness_draw(harness, schedule->batches * shape->batch, shape->zipf);
        time_turn(harness, round % 2 ? &harness->peer : &harness->ours, run, round);
        time_turn(harness, round % 2 ? &harness->ours : &harness->peer, run, round);
        harness_check(harness, schedule->batches - 1);
    }
    /* Timing is over, so ids may now be repeated. Check the rows that were just trained, and then a
     * uniform sample of all rows. */
    harness_run_checked(harness, 8, NULL);
    harness_draw(harness, shape->batch, 0);
    harness_run_checked(harness, 1, NULL);
}

static void tune(struct harness *harness, const struct schedule *schedule, struct run *run)
{
    const char *setting = harness_tune(harness, schedule->batches / 32 + 2);
    if (setting) snprintf(run->peer_setting, sizeof run->peer_setting, "%s", setting);
}

void case_hot(struct harness *harness, struct schedule *schedule)
{
    for (struct run *run = schedule->runs; run < schedule->runs + schedule->run_count; run++) {
        harness_open(harness, &harness->ours, run->threads);
        harness_load(harness, &harness->ours);
        harness_open(harness, &harness->peer, run->threads);
        harness_load(harness, &harness->peer);
        harness->trained = false;
        harness_warm(harness);
        tune(harness, schedule, run);
        run_rounds(harness, schedule, run);
        harness_close(&harness->ours);
        harness_close(&harness->peer);
    }
}

/* A served store needs a directory, but its cache holds every row, so lookups never read the
 * SSD. */
void case_serve(struct harness *harness, struct schedule *schedule)
{
    harness->ours.ops = &served_ops;
    harness->options.cache_rows = harness_cache_rows_for_all(harness->work.shape);
    case_hot(harness, schedule);
}

static void load_cold(struct harness *harness, struct side *side, uint32_t threads)
{
    harness_open(harness, side, threads);
    harness_load(harness, side);
    harness_reopen(harness, side, threads);
    if (harness->options.work == SIDE_TRAIN) harness_overwrite_until_compacting(harness, side);
}

/* Both stores are loaded once for all thread counts. The peer keeps its cache and its best setting
 * between them. */
void case_cold(struct harness *harness, struct schedule *schedule)
{
    struct run *first = schedule->runs;
    load_cold(harness, &harness->ours, first->threads);
    harness->options.ram_bytes = harness_count(harness, &harness->ours).ram_bytes;
    load_cold(harness, &harness->peer, first->threads);
    harness_warm(harness);
    tune(harness, schedule, first);
    run_rounds(harness, schedule, first);

    for (struct run *run = first + 1; run < first + schedule->run_count; run++) {
        snprintf(run->peer_setting, sizeof run->peer_setting, "%.63s", first->peer_setting);
        harness_reopen(harness, &harness->ours, run->threads);
        harness_reopen(harness, &harness->peer, run->threads);
        void *peer = harness->peer.self;
        harness->peer.self = NULL; /* The peer is still warm, so skip it here. */
        harness_warm(harness);
        harness->peer.self = peer;
        run_rounds(harness, schedule, run);
    }
}

static double fio_rate(struct harness *harness, struct fio_setting setting, unsigned jobs,
                       double seconds)
{
    double rate = 0;
    if (!harness->failed)
        harness->failed = !fio_read(harness->peer.dir, setting, jobs, seconds, &rate);
    return rate;
}

/* Returns fio's fastest setting. Its reads are 4 KiB, or smaller if embtier's requests are
 * smaller. */
static struct fio_setting tune_fio(struct harness *harness, struct run *run, uint64_t request_bytes,
                                   double seconds)
{
    unsigned small_bytes = 4096;
    while (small_bytes > 512 && small_bytes > request_bytes) small_bytes /= 2;
    const struct fio_setting settings[] = {{4096, 1},        {4096, 4},        {4096, 32},
                                           {small_bytes, 1}, {small_bytes, 4}, {small_bytes, 32}};
    size_t count = small_bytes == 4096 ? 3 : 6, best = 0;
    double best_rate = 0;
    for (size_t i = 0; i < count; i++) {
        harness_progress(harness, "tuning the peer", i, count);
        double rate = fio_rate(harness, settings[i], run->threads, seconds);
        if (rate > best_rate) best = i, best_rate = rate;
    }
    snprintf(run->peer_setting, sizeof run->peer_setting, "%u B reads, submitted %u at a time",
             settings[best].block_bytes, settings[best].batch);
    return settings[best];
}

static void run_fio_rounds(struct harness *harness, const struct schedule *schedule,
                           struct run *run)
{
    size_t id_count = schedule->batches * harness->options.batch;
    struct side_counters before = harness_count(harness, &harness->ours);
    harness_draw(harness, id_count / 2 + 1, 0);
    double warm_s = harness_run(harness, &harness->ours, NULL);
    struct side_counters after = harness_count(harness, &harness->ours);
    uint64_t reads = after.reads - before.reads;
    if (harness->failed || reads == 0) {
        harness_ok(harness, NULL, "all rows fit the cache; raise --keys");
        return;
    }
    uint64_t request_bytes = (after.bytes_read - before.bytes_read) / reads;
    struct fio_setting setting = {0};
    if (!schedule->alone) setting = tune_fio(harness, run, request_bytes, warm_s);

    for (size_t round = 0; round < schedule->rounds && !harness->failed; round++) {
        harness_progress(harness, "rounds", round, schedule->rounds);
        harness_draw(harness, id_count, 0);
        uint64_t reads_before = run->reads;
        time_turn(harness, &harness->ours, run, round);
        harness_check(harness, schedule->batches - 1);
        double seconds = (double)id_count / run->ours.rates[round];
        run->ours.rates[round] = (double)(run->reads - reads_before) / seconds;
        if (!schedule->alone)
            run->peer.rates[round] = fio_rate(harness, setting, run->threads, seconds);
    }
}

void case_cold_limit(struct harness *harness, struct schedule *schedule)
{
    harness->options.cache_rows = harness->options.batch;
    harness_open(harness, &harness->ours, schedule->runs[0].threads);
    harness_load(harness, &harness->ours);
    if (!schedule->alone && !harness->failed) {
        snprintf(harness->peer.dir, sizeof harness->peer.dir, "%s/fio", harness->scratch);
        mkdir(harness->peer.dir, 0700); /* If this fails, fio reports the error. */
        harness->failed =
            !fio_prepare(harness->peer.dir, harness_count(harness, &harness->ours).disk_bytes);
    }
    for (struct run *run = schedule->runs; run < schedule->runs + schedule->run_count; run++) {
        harness_reopen(harness, &harness->ours, run->threads);
        run_fio_rounds(harness, schedule, run);
    }
}

/* Ids are uniform, embtier caches one batch, and the peer's pages are dropped before each turn. So
 * nearly every id is a miss on both sides. */
void case_cold_mmap(struct harness *harness, struct schedule *schedule)
{
    harness->work.shape.dense = true;
    harness->work.shape.zipf = 0;
    harness->options.cache_rows = harness->options.batch;
    load_cold(harness, &harness->ours, schedule->runs[0].threads);
    for (struct run *run = schedule->runs; run < schedule->runs + schedule->run_count; run++) {
        harness_reopen(harness, &harness->ours, run->threads);
        load_cold(harness, &harness->peer, run->threads);
        tune(harness, schedule, run);
        run_rounds(harness, schedule, run);
        harness_close(&harness->peer);
    }
}

static void load_turn(struct harness *harness, struct side *side, uint32_t threads,
                      struct side_result *result, size_t round)
{
    /* A peer that has not compacted reads every file for each key, so the sample is small. */
    enum { CHECKED_ROWS = 512 };
    if (!side->ops) return;
    harness_open(harness, side, threads);
    double seconds = harness_load(harness, side);
    result->rates[round] = (double)harness->options.keys / seconds;
    result->seconds += seconds;
    result->ram_bytes = harness_count(harness, side).ram_bytes;
    harness_draw(harness, CHECKED_ROWS, 0);
    harness_run_checked(harness, CHECKED_ROWS, NULL);
    harness_close(side);
}

/* The peer uses every CPU whatever embtier's thread count is, so it is timed once per round and
 * that result serves every run. */
void case_load(struct harness *harness, struct schedule *schedule)
{
    struct run *first = schedule->runs, *end = first + schedule->run_count;
    for (size_t round = 0; round < schedule->rounds && !harness->failed; round++) {
        for (struct run *run = first; run < end; run++)
            load_turn(harness, &harness->ours, run->threads, &run->ours, round);
        harness->options.ram_bytes = first->ours.ram_bytes;
        load_turn(harness, &harness->peer, first->threads, &first->peer, round);
    }
    for (struct run *run = first + 1; run < end; run++) run->peer = first->peer;
}
