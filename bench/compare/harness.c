/* The steps that benchmark cases are built from: open, load, warm, time and check. */
#include "harness.h"

#include "ours.h"
#include "tools/common/cli.h"

#include <inttypes.h>
#include <string.h>

static const char NO_MEMORY[] = "out of memory for the workload";

/* Keys hash unevenly over the cache's stripes, so caching all of them needs headroom. */
uint64_t harness_cache_rows_for_all(struct work_shape shape)
{
    return shape.keys + shape.keys / 8 + shape.batch;
}

void harness_init(struct harness *harness, const char *name, struct work_shape shape,
                  enum side_work work, const char *scratch)
{
    *harness = (struct harness){
        .name = name, .scratch = scratch, .ours = {.name = "embtier", .ops = &ours_ops}};
    uint64_t cache_rows = scratch ? shape.keys / 10 + 1 : harness_cache_rows_for_all(shape);
    harness->options = (struct side_options){.work = work,
                                             .keys = shape.keys,
                                             .dim = (uint32_t)shape.dim,
                                             .batch = (uint32_t)shape.batch,
                                             .cache_rows = cache_rows};
    if (!work_init(&harness->work, shape)) harness_ok(harness, NULL, NO_MEMORY);
    harness->ours.rows = harness->work.out[0];
    harness->peer.rows = harness->work.out[1];
}

void harness_free(struct harness *harness)
{
    harness_close(&harness->ours);
    harness_close(&harness->peer);
    work_free(&harness->work);
    cli_progress_end();
}

bool harness_ok(struct harness *harness, const struct side *side, const char *error)
{
    if (error && !harness->failed) {
        cli_fail("%s: %s%s%s", harness->name, side ? side->name : "", side ? ": " : "", error);
        harness->failed = true;
    }
    return !harness->failed;
}

void harness_progress(const struct harness *harness, const char *stage, uint64_t done,
                      uint64_t total)
{
    char label[64];
    snprintf(label, sizeof label, "%s: %s", harness->name, stage);
    cli_progress(label, done, total);
}

static bool active(const struct harness *harness, const struct side *side)
{
    return !harness->failed && side->self;
}

void harness_open(struct harness *harness, struct side *side, uint32_t threads)
{
    if (harness->failed || !side->ops) return;
    struct side_options options = harness->options;
    options.threads = threads;
    if (harness->scratch) {
        snprintf(side->dir, sizeof side->dir, "%s/%s", harness->scratch, side->name);
        options.dir = side->dir;
    }
    harness_ok(harness, side, side->ops->open(&options, &side->self));
}

void harness_reopen(struct harness *harness, struct side *side, uint32_t threads)
{
    if (active(harness, side) && side->ops->reopen)
        harness_ok(harness, side, side->ops->reopen(side->self, threads));
}

void harness_flush(struct harness *harness, struct side *side)
{
    if (active(harness, side) && harness->scratch && side->ops->flush)
        harness_ok(harness, side, side->ops->flush(side->self));
}

void harness_close(struct side *side)
{
    if (side->self) side->ops->close(side->self);
    side->self = NULL;
    if (side->dir[0]) cli_remove_tree(side->dir);
}

struct side_counters harness_count(const struct harness *harness, const struct side *side)
{
    struct side_counters counters = {0};
    if (active(harness, side) && side->ops->count) side->ops->count(side->self, &counters);
    return counters;
}

double harness_wait_idle(struct harness *harness, struct side *side)
{
    double idle_s = 0;
    if (active(harness, side) && harness->scratch && side->ops->wait_idle)
        harness_ok(harness, side, side->ops->wait_idle(side->self, &idle_s));
    return cli_seconds() - idle_s;
}

double harness_load(struct harness *harness, struct side *side)
{
    struct work *work = &harness->work;
    if (!active(harness, side) || !harness_ok(harness, NULL, work_list(work) ? NULL : NO_MEMORY))
        return 0;
    double start_s = cli_seconds();
    for (size_t i = 0; i < work_batch_count(work) && !harness->failed; i++) {
        struct side_batch batch = work_batch(work, i);
        harness_ok(harness, side, side->ops->put(side->self, &batch, work_listed_rows(work, i)));
        harness_progress(harness, side->name, i, work_batch_count(work));
    }
    harness_flush(harness, side);
    return harness_wait_idle(harness, side) - start_s;
}

void harness_draw(struct harness *harness, size_t id_count, double exponent)
{
    if (!harness->failed && !work_draw(&harness->work, id_count, exponent))
        harness_ok(harness, NULL, NO_MEMORY);
}

void harness_overwrite(struct harness *harness, struct side *side, size_t id_count, double exponent)
{
    harness_draw(harness, id_count, exponent);
    for (size_t i = 0; i < work_batch_count(&harness->work) && active(harness, side); i++) {
        struct side_batch batch = work_batch(&harness->work, i);
        harness_ok(harness, side,
                   side->ops->put(side->self, &batch, work_rows(&harness->work, &batch)));
    }
}

static void step(struct harness *harness, struct side *side, size_t index, const float *gradients)
{
    if (!active(harness, side)) return;
    struct side_batch batch = work_batch(&harness->work, index);
    harness_ok(harness, side,
               gradients ? side->ops->train(side->self, &batch, gradients, side->rows)
                         : side->ops->lookup(side->self, &batch, side->rows));
}

/* This function is never inlined, so that a profile separates the timed work from the setup. */
__attribute__((noinline)) double harness_run(struct harness *harness, struct side *side,
                                             const float *gradients)
{
    harness->trained |= gradients == harness->work.gradients;
    if (active(harness, side) && side->ops->drop_cache)
        harness_ok(harness, side, side->ops->drop_cache(side->self));
    double start_s = cli_seconds();
    for (size_t i = 0; i < work_batch_count(&harness->work); i++) step(harness, side, i, gradients);
    return cli_seconds() - start_s;
}

static void expect_rows(struct harness *harness, const struct side *side,
                        const struct side_batch *batch, const float *expected, const char *source)
{
    size_t dim = harness->options.dim;
    for (size_t i = 0; i < batch->count && active(harness, side); i++) {
        if (memcmp(side->rows + i * dim, expected + i * dim, dim * sizeof(float)) == 0) continue;
        char error[128];
        snprintf(error, sizeof error, "the row of key %" PRId64 " differs from %s", batch->keys[i],
                 source);
        harness_ok(harness, side, error);
    }
}

void harness_check(struct harness *harness, size_t batch_index)
{
    if (harness->failed) return;
    struct side_batch batch = work_batch(&harness->work, batch_index);
    if (!harness->trained) {
        const float *loaded = work_rows(&harness->work, &batch);
        expect_rows(harness, &harness->ours, &batch, loaded, "the one loaded");
        expect_rows(harness, &harness->peer, &batch, loaded, "the one loaded");
    } else if (harness->ours.self) {
        expect_rows(harness, &harness->peer, &batch, harness->ours.rows, "embtier's");
    }
}

void harness_run_checked(struct harness *harness, size_t batch_count, const float *gradients)
{
    for (size_t i = 0; i < batch_count && i < work_batch_count(&harness->work); i++) {
        step(harness, &harness->ours, i, gradients);
        step(harness, &harness->peer, i, gradients);
        harness_check(harness, i);
    }
}

static const float *idle_gradients(const struct harness *harness)
{
    return harness->options.work == SIDE_TRAIN ? harness->work.zeros : NULL;
}

void harness_warm(struct harness *harness)
{
    enum { BATCHES = 8 };
    const struct work_shape *shape = &harness->work.shape;
    uint64_t cached = harness->options.cache_rows;
    uint64_t wanted = cached < shape->keys ? cached * 3 / 2 : 0, read = 0, ids = 0;
    uint64_t read_before = harness_count(harness, &harness->ours).rows_read;
    /* The limit on ids ends the loop when the Zipf is too skewed ever to fill the cache. */
    do {
        harness_progress(harness, "warming", read, wanted);
        harness_draw(harness, BATCHES * shape->batch, shape->zipf);
        harness_run_checked(harness, BATCHES, idle_gradients(harness));
        ids += BATCHES * shape->batch;
        read = harness_count(harness, &harness->ours).rows_read - read_before;
    } while (!harness->failed && read < wanted && ids < 2 * shape->keys);
    harness_wait_idle(harness, &harness->ours);
    harness_wait_idle(harness, &harness->peer);
}

void harness_overwrite_until_compacting(struct harness *harness, struct side *side)
{
    enum { STEPS_A_TABLE = 8, MAX_TABLES = 100 };
    struct side_counters before = harness_count(harness, side);
    /* After the first compaction, continue for a quarter of the steps that it took to trigger. */
    for (uint64_t steps = 1, last = UINT64_MAX; steps <= last && active(harness, side); steps++) {
        harness_progress(harness, "making dead rows", steps, 0);
        harness_overwrite(harness, side, harness->options.keys / STEPS_A_TABLE + 1, 0);
        if (side == &harness->ours) harness_flush(harness, side);
        harness_wait_idle(harness, side);
        if (last != UINT64_MAX) continue;
        struct side_counters now = harness_count(harness, side);
        /* Packing also drops dead rows, but counts as no compaction: only the files shrink. */
        bool shrank = side == &harness->ours && now.disk_bytes < before.disk_bytes;
        if (now.compactions > before.compactions || shrank) last = steps + steps / 4;
        before = now;
        if (steps == (uint64_t)STEPS_A_TABLE * MAX_TABLES)
            harness_ok(harness, side, "overwrites never led to a compaction; raise --keys");
    }
}

const char *harness_tune(struct harness *harness, size_t batch_count)
{
    enum { MAX_SETTINGS = 16, TRIES = 3 };
    struct side *peer = &harness->peer;
    if (!active(harness, peer) || !peer->ops->choose) return NULL;
    double seconds[MAX_SETTINGS][TRIES];
    unsigned count = 0, best = 0;
    for (unsigned attempt = 0; attempt < TRIES; attempt++) {
        harness_progress(harness, "tuning the peer", attempt, TRIES);
        for (count = 0; count < MAX_SETTINGS && peer->ops->choose(peer->self, count); count++) {
            harness_draw(harness, batch_count * harness->options.batch, harness->work.shape.zipf);
            seconds[count][attempt] = harness_run(harness, peer, idle_gradients(harness));
            harness_wait_idle(harness, peer);
        }
    }
    for (unsigned i = 1; i < count; i++)
        if (quantile(seconds[i], TRIES, 0.5) < quantile(seconds[best], TRIES, 0.5)) best = i;
    return peer->ops->choose(peer->self, best);
}
