/* How each case of tierbench compare is set up and timed. */
#include "cases.h"

#include "bench/peers/fio.h"
#include "servers.h"
#include "tools/common/cli.h"

#include <sys/stat.h>

/* Time the drawn ids, with the background work that they leave behind: it must neither go unpaid
 * nor slow the other side's turn. */
static void take_turn(struct match *match, struct side *side, struct run *run, size_t round)
{
    if (!side->self) return;
    struct score *score = side == &match->ours ? &run->ours : &run->peer;
    bool training = match->options.work == SIDE_TRAIN;
    struct side_counters before = match_count(match, side);
    double seconds = match_run(match, side, training ? match->work.gradients : NULL);
    double done_s = cli_seconds();
    double background_s = training && match->scratch ? match_settle(match, side) - done_s : 0;
    struct side_counters after = match_count(match, side);

    score->rates[round] = (double)match->work.id_count / (seconds + background_s);
    score->seconds += seconds + background_s;
    score->background_s += background_s;
    score->ram_bytes = after.ram_bytes;
    score->compactions += after.compactions - before.compactions;
    if (side != &match->ours) return;
    run->ids += match->work.id_count;
    run->reads += after.reads - before.reads;
    run->rows_read += after.rows_read - before.rows_read;
}

static void play(struct match *match, const struct plan *plan, struct run *run)
{
    const struct work_shape *shape = &match->work.shape;
    for (size_t round = 0; round < plan->rounds && !match->failed; round++) {
        match_progress(match, "rounds", round, plan->rounds);
        match_draw(match, plan->batches * shape->batch, shape->zipf);
        take_turn(match, round % 2 ? &match->peer : &match->ours, run, round);
        take_turn(match, round % 2 ? &match->ours : &match->peer, run, round);
        match_check(match, plan->batches - 1);
    }
    /* Only now may ids be replayed: the rows that were just trained, then rows from anywhere. */
    match_audit(match, 8, NULL);
    match_draw(match, shape->batch, 0);
    match_audit(match, 1, NULL);
}

static void tune(struct match *match, const struct plan *plan, struct run *run)
{
    const char *setting = match_tune(match, plan->batches / 32 + 2);
    if (setting) snprintf(run->peer_setting, sizeof run->peer_setting, "%s", setting);
}

void case_hot(struct match *match, struct plan *plan)
{
    for (struct run *run = plan->runs; run < plan->runs + plan->run_count; run++) {
        match_open(match, &match->ours, run->threads);
        match_load(match, &match->ours);
        match_open(match, &match->peer, run->threads);
        match_load(match, &match->peer);
        match->trained = false;
        match_warm(match);
        tune(match, plan, run);
        play(match, plan, run);
        match_close(&match->ours);
        match_close(&match->peer);
    }
}

/* The scratch directory is there only because a served store needs one. */
void case_serve(struct match *match, struct plan *plan)
{
    match->ours.ops = &served_ops;
    match->options.cache_rows = match_room_for_all(match->work.shape);
    case_hot(match, plan);
}

static void load_cold(struct match *match, struct side *side, uint32_t threads)
{
    match_open(match, side, threads);
    match_load(match, side);
    match_reopen(match, side, threads);
    if (match->options.work == SIDE_TRAIN) match_age(match, side);
}

/* Both stores last through all the runs, and the peer keeps its cache and its best setting. */
void case_cold(struct match *match, struct plan *plan)
{
    struct run *first = plan->runs;
    load_cold(match, &match->ours, first->threads);
    match->options.ram_bytes = match_count(match, &match->ours).ram_bytes;
    load_cold(match, &match->peer, first->threads);
    match_warm(match);
    tune(match, plan, first);
    play(match, plan, first);

    for (struct run *run = first + 1; run < first + plan->run_count; run++) {
        snprintf(run->peer_setting, sizeof run->peer_setting, "%.63s", first->peer_setting);
        match_reopen(match, &match->ours, run->threads);
        match_reopen(match, &match->peer, run->threads);
        void *peer = match->peer.self;
        match->peer.self = NULL; /* It is still warm, and sits this out. */
        match_warm(match);
        match->peer.self = peer;
        play(match, plan, run);
    }
}

static double fio_rate(struct match *match, struct fio_setting setting, unsigned jobs,
                       double seconds)
{
    double rate = 0;
    if (!match->failed) match->failed = !fio_read(match->peer.dir, setting, jobs, seconds, &rate);
    return rate;
}

/* fio may read a whole page, or less if embtier's requests are smaller. */
static struct fio_setting tune_fio(struct match *match, struct run *run, uint64_t request_bytes,
                                   double seconds)
{
    unsigned small_bytes = 4096;
    while (small_bytes > 512 && small_bytes > request_bytes) small_bytes /= 2;
    const struct fio_setting settings[] = {{4096, 1},        {4096, 4},        {4096, 32},
                                           {small_bytes, 1}, {small_bytes, 4}, {small_bytes, 32}};
    size_t count = small_bytes == 4096 ? 3 : 6, best = 0;
    double best_rate = 0;
    for (size_t i = 0; i < count; i++) {
        match_progress(match, "tuning the peer", i, count);
        double rate = fio_rate(match, settings[i], run->threads, seconds);
        if (rate > best_rate) best = i, best_rate = rate;
    }
    snprintf(run->peer_setting, sizeof run->peer_setting, "%u B reads, submitted %u at a time",
             settings[best].block_bytes, settings[best].batch);
    return settings[best];
}

static void play_fio(struct match *match, const struct plan *plan, struct run *run)
{
    size_t id_count = plan->batches * match->options.batch;
    struct side_counters before = match_count(match, &match->ours);
    match_draw(match, id_count / 2 + 1, 0);
    double warm_s = match_run(match, &match->ours, NULL);
    struct side_counters after = match_count(match, &match->ours);
    uint64_t reads = after.reads - before.reads;
    if (match->failed || reads == 0) {
        match_ok(match, NULL, "all rows fit the cache; raise --keys");
        return;
    }
    uint64_t request_bytes = (after.bytes_read - before.bytes_read) / reads;
    struct fio_setting setting = {0};
    if (!plan->alone) setting = tune_fio(match, run, request_bytes, warm_s);

    for (size_t round = 0; round < plan->rounds && !match->failed; round++) {
        match_progress(match, "rounds", round, plan->rounds);
        match_draw(match, id_count, 0);
        uint64_t reads_before = run->reads;
        take_turn(match, &match->ours, run, round);
        match_check(match, plan->batches - 1);
        double seconds = (double)id_count / run->ours.rates[round];
        run->ours.rates[round] = (double)(run->reads - reads_before) / seconds;
        if (!plan->alone) run->peer.rates[round] = fio_rate(match, setting, run->threads, seconds);
    }
}

void case_cold_limit(struct match *match, struct plan *plan)
{
    match->options.cache_rows = match->options.batch;
    match_open(match, &match->ours, plan->runs[0].threads);
    match_load(match, &match->ours);
    if (!plan->alone && !match->failed) {
        snprintf(match->peer.dir, sizeof match->peer.dir, "%s/fio", match->scratch);
        mkdir(match->peer.dir, 0700); /* If this fails, so does fio. */
        match->failed = !fio_prepare(match->peer.dir, match_count(match, &match->ours).disk_bytes);
    }
    for (struct run *run = plan->runs; run < plan->runs + plan->run_count; run++) {
        match_reopen(match, &match->ours, run->threads);
        play_fio(match, plan, run);
    }
}

static void load_turn(struct match *match, struct side *side, uint32_t threads, struct score *score,
                      size_t round)
{
    /* A peer that has not compacted reads every file for each key, so the sample is small. */
    enum { CHECKED_ROWS = 512 };
    if (!side->ops) return;
    match_open(match, side, threads);
    double seconds = match_load(match, side);
    score->rates[round] = (double)match->options.keys / seconds;
    score->seconds += seconds;
    score->ram_bytes = match_count(match, side).ram_bytes;
    match_draw(match, CHECKED_ROWS, 0);
    match_audit(match, CHECKED_ROWS, NULL);
    match_close(side);
}

/* The peer uses every CPU whatever embtier's thread count, so one turn a round serves all runs. */
void case_load(struct match *match, struct plan *plan)
{
    struct run *first = plan->runs, *end = first + plan->run_count;
    for (size_t round = 0; round < plan->rounds && !match->failed; round++) {
        for (struct run *run = first; run < end; run++)
            load_turn(match, &match->ours, run->threads, &run->ours, round);
        match->options.ram_bytes = first->ours.ram_bytes;
        load_turn(match, &match->peer, first->threads, &first->peer, round);
    }
    for (struct run *run = first + 1; run < end; run++) run->peer = first->peer;
}
