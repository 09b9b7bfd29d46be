/* The steps of a match. */
#include "match.h"

#include "ours.h"
#include "tools/common/cli.h"

#include <inttypes.h>
#include <string.h>

static const char NO_MEMORY[] = "out of memory for the workload";

/* Keys fall unevenly on the shards, so holding them all takes room to spare. */
uint64_t match_room_for_all(struct work_shape shape)
{
    return shape.keys + shape.keys / 8 + shape.batch;
}

void match_init(struct match *match, const char *name, struct work_shape shape, enum side_work work,
                const char *scratch)
{
    *match = (struct match){
        .name = name, .scratch = scratch, .ours = {.name = "embtier", .ops = &ours_ops}};
    uint64_t cache_rows = scratch ? shape.keys / 10 + 1 : match_room_for_all(shape);
    match->options = (struct side_options){.work = work,
                                           .keys = shape.keys,
                                           .dim = (uint32_t)shape.dim,
                                           .batch = (uint32_t)shape.batch,
                                           .cache_rows = cache_rows};
    if (!work_init(&match->work, shape)) match_ok(match, NULL, NO_MEMORY);
    match->ours.rows = match->work.out[0];
    match->peer.rows = match->work.out[1];
}

void match_free(struct match *match)
{
    match_close(&match->ours);
    match_close(&match->peer);
    work_free(&match->work);
    cli_progress_end();
}

bool match_ok(struct match *match, const struct side *side, const char *error)
{
    if (error && !match->failed) {
        cli_fail("%s: %s%s%s", match->name, side ? side->name : "", side ? ": " : "", error);
        match->failed = true;
    }
    return !match->failed;
}

void match_progress(const struct match *match, const char *stage, uint64_t done, uint64_t total)
{
    char label[64];
    snprintf(label, sizeof label, "%s: %s", match->name, stage);
    cli_progress(label, done, total);
}

static bool active(const struct match *match, const struct side *side)
{
    return !match->failed && side->self;
}

void match_open(struct match *match, struct side *side, uint32_t threads)
{
    if (match->failed || !side->ops) return;
    struct side_options options = match->options;
    options.threads = threads;
    if (match->scratch) {
        snprintf(side->dir, sizeof side->dir, "%s/%s", match->scratch, side->name);
        options.dir = side->dir;
    }
    match_ok(match, side, side->ops->open(&options, &side->self));
}

void match_reopen(struct match *match, struct side *side, uint32_t threads)
{
    if (active(match, side) && side->ops->reopen)
        match_ok(match, side, side->ops->reopen(side->self, threads));
}

void match_flush(struct match *match, struct side *side)
{
    if (active(match, side) && match->scratch && side->ops->flush)
        match_ok(match, side, side->ops->flush(side->self));
}

void match_close(struct side *side)
{
    if (side->self) side->ops->close(side->self);
    side->self = NULL;
    if (side->dir[0]) cli_remove_tree(side->dir);
}

struct side_counters match_count(const struct match *match, const struct side *side)
{
    struct side_counters counters = {0};
    if (active(match, side) && side->ops->count) side->ops->count(side->self, &counters);
    return counters;
}

double match_settle(struct match *match, struct side *side)
{
    double idle_s = 0;
    if (active(match, side) && match->scratch && side->ops->settle)
        match_ok(match, side, side->ops->settle(side->self, &idle_s));
    return cli_seconds() - idle_s;
}

double match_load(struct match *match, struct side *side)
{
    struct work *work = &match->work;
    if (!active(match, side) || !match_ok(match, NULL, work_list(work) ? NULL : NO_MEMORY))
        return 0;
    double start_s = cli_seconds();
    for (size_t i = 0; i < work_batch_count(work) && !match->failed; i++) {
        struct side_batch batch = work_batch(work, i);
        match_ok(match, side, side->ops->put(side->self, &batch, work_listed_rows(work, i)));
        match_progress(match, side->name, i, work_batch_count(work));
    }
    match_flush(match, side);
    return match_settle(match, side) - start_s;
}

void match_draw(struct match *match, size_t id_count, double exponent)
{
    if (!match->failed && !work_draw(&match->work, id_count, exponent))
        match_ok(match, NULL, NO_MEMORY);
}

void match_overwrite(struct match *match, struct side *side, size_t id_count, double exponent)
{
    match_draw(match, id_count, exponent);
    for (size_t i = 0; i < work_batch_count(&match->work) && active(match, side); i++) {
        struct side_batch batch = work_batch(&match->work, i);
        match_ok(match, side, side->ops->put(side->self, &batch, work_rows(&match->work, &batch)));
    }
}

static void step(struct match *match, struct side *side, size_t index, const float *gradients)
{
    if (!active(match, side)) return;
    struct side_batch batch = work_batch(&match->work, index);
    match_ok(match, side,
             gradients ? side->ops->train(side->self, &batch, gradients, side->rows)
                       : side->ops->lookup(side->self, &batch, side->rows));
}

/* Out of line, so that a profile tells the timed work from the setup. */
__attribute__((noinline)) double match_run(struct match *match, struct side *side,
                                           const float *gradients)
{
    match->trained |= gradients == match->work.gradients;
    double start_s = cli_seconds();
    for (size_t i = 0; i < work_batch_count(&match->work); i++) step(match, side, i, gradients);
    return cli_seconds() - start_s;
}

static void expect_rows(struct match *match, const struct side *side,
                        const struct side_batch *batch, const float *expected, const char *source)
{
    size_t dim = match->options.dim;
    for (size_t i = 0; i < batch->count && active(match, side); i++) {
        if (memcmp(side->rows + i * dim, expected + i * dim, dim * sizeof(float)) == 0) continue;
        char error[128];
        snprintf(error, sizeof error, "the row of key %" PRId64 " differs from %s", batch->keys[i],
                 source);
        match_ok(match, side, error);
    }
}

void match_check(struct match *match, size_t batch_index)
{
    if (match->failed) return;
    struct side_batch batch = work_batch(&match->work, batch_index);
    if (!match->trained) {
        const float *loaded = work_rows(&match->work, &batch);
        expect_rows(match, &match->ours, &batch, loaded, "the one loaded");
        expect_rows(match, &match->peer, &batch, loaded, "the one loaded");
    } else if (match->ours.self) {
        expect_rows(match, &match->peer, &batch, match->ours.rows, "embtier's");
    }
}

void match_audit(struct match *match, size_t batch_count, const float *gradients)
{
    for (size_t i = 0; i < batch_count && i < work_batch_count(&match->work); i++) {
        step(match, &match->ours, i, gradients);
        step(match, &match->peer, i, gradients);
        match_check(match, i);
    }
}

static const float *idle_gradients(const struct match *match)
{
    return match->options.work == SIDE_TRAIN ? match->work.zeros : NULL;
}

void match_warm(struct match *match)
{
    enum { BATCHES = 8 };
    const struct work_shape *shape = &match->work.shape;
    uint64_t cached = match->options.cache_rows;
    uint64_t wanted = cached < shape->keys ? cached * 3 / 2 : 0, read = 0, ids = 0;
    uint64_t read_before = match_count(match, &match->ours).rows_read;
    /* A steep enough Zipf never fills the cache. */
    do {
        match_progress(match, "warming", read, wanted);
        match_draw(match, BATCHES * shape->batch, shape->zipf);
        match_audit(match, BATCHES, idle_gradients(match));
        ids += BATCHES * shape->batch;
        read = match_count(match, &match->ours).rows_read - read_before;
    } while (!match->failed && read < wanted && ids < 2 * shape->keys);
    match_settle(match, &match->ours);
    match_settle(match, &match->peer);
}

void match_age(struct match *match, struct side *side)
{
    enum { STEPS_A_TABLE = 8, MAX_TABLES = 100 };
    uint64_t before = match_count(match, side).compactions;
    /* Stop after a quarter more than the first compaction took to come. */
    for (uint64_t steps = 1, last = UINT64_MAX; steps <= last && active(match, side); steps++) {
        match_progress(match, "making dead rows", steps, 0);
        match_overwrite(match, side, match->options.keys / STEPS_A_TABLE + 1, 0);
        if (side == &match->ours) match_flush(match, side);
        match_settle(match, side);
        if (last != UINT64_MAX) continue;
        if (match_count(match, side).compactions > before) last = steps + steps / 4;
        if (steps == (uint64_t)STEPS_A_TABLE * MAX_TABLES)
            match_ok(match, side, "overwrites never led to a compaction; raise --keys");
    }
}

const char *match_tune(struct match *match, size_t batch_count)
{
    enum { MAX_SETTINGS = 16, TRIES = 3 };
    struct side *peer = &match->peer;
    if (!active(match, peer) || !peer->ops->choose) return NULL;
    double seconds[MAX_SETTINGS][TRIES];
    unsigned count = 0, best = 0;
    for (unsigned attempt = 0; attempt < TRIES; attempt++) {
        match_progress(match, "tuning the peer", attempt, TRIES);
        for (count = 0; count < MAX_SETTINGS && peer->ops->choose(peer->self, count); count++) {
            match_draw(match, batch_count * match->options.batch, match->work.shape.zipf);
            seconds[count][attempt] = match_run(match, peer, idle_gradients(match));
            match_settle(match, peer);
        }
    }
    for (unsigned i = 1; i < count; i++)
        if (quantile(seconds[i], TRIES, 0.5) < quantile(seconds[best], TRIES, 0.5)) best = i;
    return peer->ops->choose(peer->self, best);
}
