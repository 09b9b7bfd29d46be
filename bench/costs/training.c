/* Measures pooled lookups against plain ones, and how much read latency a prefetch hides. */
#include "bench/compare/ours.h"
#include "cases.h"
#include "tools/common/cli.h"

#include <stdlib.h>

enum { TURN_BATCHES = 64 };

static void check(struct harness *harness, embtier_status status)
{
    if (status != EMBTIER_OK) harness_ok(harness, &harness->ours, embtier_last_error());
}

/* Returns the seconds taken to look up newly drawn ids in bags of bag_keys, or unpooled if that is
 * 0. */
static double time_lookups(struct harness *harness, int64_t *offsets, size_t bag_keys)
{
    size_t batch = harness->options.batch, bags = bag_keys ? (batch + bag_keys - 1) / bag_keys : 0;
    for (size_t bag = 0; bag < bags; bag++) offsets[bag] = (int64_t)(bag * bag_keys);
    offsets[bags] = (int64_t)batch;
    harness_draw(harness, TURN_BATCHES * batch, harness->work.shape.zipf);
    if (bag_keys == 0) return harness_run(harness, &harness->ours, NULL);
    double start_s = cli_seconds();
    for (size_t i = 0; i < TURN_BATCHES && !harness->failed; i++)
        check(harness, embtier_lookup_pooled(ours_table(harness->ours.self),
                                             work_batch(&harness->work, i).keys, batch, offsets,
                                             bags, harness->ours.rows, NULL));
    double seconds = cli_seconds() - start_s;
    if (bag_keys == 1) harness_check(harness, TURN_BATCHES - 1);
    return seconds;
}

bool costs_pooled(struct costs *costs)
{
    enum { KINDS = 3, TURNS_A_ROUND = 8 };
    const size_t bag_keys[KINDS] = {0, 1, 20}, turns = costs->rounds * TURNS_A_ROUND;
    struct harness harness;
    harness_init(&harness, costs->name, costs->shape, SIDE_LOOKUP, NULL);
    int64_t *offsets = cli_allocate(costs->shape.batch + 1, sizeof *offsets);
    double *seconds = cli_allocate(KINDS * turns, sizeof *seconds), ns[KINDS] = {0};
    harness_open(&harness, &harness.ours, (uint32_t)costs->threads);
    harness_load(&harness, &harness.ours);
    for (size_t i = 0; i < KINDS * turns && !harness.failed; i++)
        seconds[i % KINDS * turns + i / KINDS] =
            time_lookups(&harness, offsets, bag_keys[i % KINDS]);
    for (size_t kind = 0; kind < KINDS && !harness.failed; kind++)
        ns[kind] = 1e9 * quantile(seconds + kind * turns, turns, 0.5) /
                   (double)(TURN_BATCHES * costs->shape.batch);
    free(offsets);
    free(seconds);
    if (!costs_end(&harness)) return false;
    costs_figure(costs, "plain_ns_per_id", ns[0], 0);
    costs_figure(costs, "bags_of_1_ratio", ns[1] / ns[0], 1);
    costs_figure(costs, "bags_of_20_ratio", ns[2] / ns[0], 1);
    return true;
}

/* Trains on newly drawn ids with compute_s of busy work in each step, and prefetches if compute_s
 * is positive. Returns the mean seconds per step, and per lookup in lookup_s_out. The gradients are
 * zero, so that the rows can be checked. */
static double time_steps(struct harness *harness, double compute_s, double *lookup_s_out)
{
    embtier_table *table = ours_table(harness->ours.self);
    size_t batch = harness->options.batch;
    double start_s = 0, lookup_s = 0;
    harness_draw(harness, (TURN_BATCHES + 2) * batch, harness->work.shape.zipf);
    /* Nothing was prefetched for step 0, so it is not timed. */
    for (size_t i = 0; i <= TURN_BATCHES && !harness->failed; i++) {
        const int64_t *keys = work_batch(&harness->work, i).keys;
        double begin_s = cli_seconds();
        if (i == 1) start_s = begin_s;
        check(harness, embtier_lookup(table, keys, batch, harness->ours.rows, NULL));
        if (i > 0) lookup_s += cli_seconds() - begin_s;
        if (compute_s > 0) check(harness, embtier_prefetch(table, keys + batch, batch, NULL));
        for (double end_s = cli_seconds() + compute_s; cli_seconds() < end_s;) continue;
        check(harness, embtier_apply(table, keys, batch, harness->work.zeros, NULL));
    }
    double seconds = cli_seconds() - start_s;
    harness_check(harness, TURN_BATCHES);
    harness_wait_idle(harness, &harness->ours);
    *lookup_s_out = lookup_s / TURN_BATCHES;
    return seconds / TURN_BATCHES;
}

bool costs_prefetch(struct costs *costs)
{
    static double reads_s[COSTS_MAX_ROUNDS], steps_s[COSTS_MAX_ROUNDS], ratios[COSTS_MAX_ROUNDS];
    struct harness harness;
    harness_init(&harness, costs->name, costs->shape, SIDE_TRAIN, costs->scratch);
    harness_open(&harness, &harness.ours, (uint32_t)costs->threads);
    harness_load(&harness, &harness.ours);
    harness_warm(&harness);
    for (size_t round = 0; round < costs->rounds && !harness.failed; round++) {
        time_steps(&harness, 0, &reads_s[round]);
        steps_s[round] = time_steps(&harness, reads_s[round], &(double){0});
        ratios[round] = steps_s[round] / reads_s[round];
    }
    if (!costs_end(&harness)) return false;
    costs_figure(costs, "reads_and_compute_each_ms", 1000 * quantile(reads_s, costs->rounds, 0.5),
                 0);
    costs_figure(costs, "step_ms", 1000 * quantile(steps_s, costs->rounds, 0.5), 0);
    costs_figure(costs, "step_ratio", quantile(ratios, costs->rounds, 0.5), 1.2);
    return true;
}
