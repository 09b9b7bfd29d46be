/* Tables that share one budget get about the hits that one merged table would. */
#include "rig.h"

#include <math.h>
#include <stdio.h>

RIG_SUITE(sharing);

enum { MAX_TABLES = 26, STEPS = 120, WARM_UP_STEPS = 60 };

struct traffic {
    uint32_t dim;
    size_t rows, keys_per_step;
};

/* Draws a key of the table. Row i has odds of about 1 / (i + 1). */
static int64_t skewed_key(struct rng *rng, size_t table, size_t rows)
{
    double share = (double)(rng_next(rng) >> 11) * 0x1p-53;
    return (int64_t)(table << 32 | ((size_t)pow((double)rows + 1, share) - 1));
}

static void load(const struct traffic *tables, size_t count, bool merged)
{
    embtier_store_options options = rig_options();
    options.segment_bytes = 0;
    rig_start(&options);
    for (size_t t = 0; t < count; t++) {
        char name[32];
        (void)snprintf(name, sizeof name, "%zu", merged ? 0 : t);
        if (!merged || t == 0) rig_create(name, tables[t].dim, EMBTIER_SGD);
        int64_t *keys = rig_memory(tables[t].rows, sizeof *keys);
        for (size_t i = 0; i < tables[t].rows; i++) keys[i] = (int64_t)(t << 32 | i);
        OK(embtier_upsert(rig_table(name), keys, tables[t].rows,
                          rig_memory(tables[t].rows, tables[t].dim * sizeof(float)), NULL));
    }
}

/* Runs the traffic from a cold cache. Returns the overall hit rate, and puts each table's in
 * rates_out unless that is NULL. */
static double hit_rate(const struct traffic *tables, size_t count, embtier_policy policy,
                       uint64_t dram_bytes, double *rates_out)
{
    rig.options.policy = policy;
    rig.options.dram_bytes = dram_bytes;
    rig_reopen();
    int64_t *keys = rig_memory(4096, sizeof *keys);
    float *rows = rig_memory(4096, 128 * sizeof *rows);
    double misses[MAX_TABLES] = {0};
    struct rng rng = {1};
    for (int step = 0; step < STEPS; step++) {
        for (size_t t = 0; t < count; t++) {
            size_t key_count = tables[t].keys_per_step;
            for (size_t i = 0; i < key_count; i++) keys[i] = skewed_key(&rng, t, tables[t].rows);
            uint64_t before = stats_of(rig.store).misses;
            embtier_table *table =
                rig_table(rig.live->tables[t % rig.live->table_count]->spec.name);
            OK(embtier_lookup(table, keys, key_count, rows, NULL));
            if (step >= WARM_UP_STEPS) misses[t] += (double)(stats_of(rig.store).misses - before);
        }
    }
    COMPARE(stats_of(rig.store).evictions, >, 0);
    double all_keys = 0, all_misses = 0;
    for (size_t t = 0; t < count; t++) {
        double key_count = (double)tables[t].keys_per_step * (STEPS - WARM_UP_STEPS);
        if (rates_out) rates_out[t] = 1 - misses[t] / key_count;
        all_keys += key_count;
        all_misses += misses[t];
    }
    return 1 - all_misses / all_keys;
}

/* The tables have from 4 rows to 100,000 and, in another order, from 8 keys a step to 400. */
Test(sharing, twenty_six_unequal_tables_come_within_two_points_of_one_merged_table)
{
    struct traffic tables[MAX_TABLES];
    for (size_t t = 0; t < MAX_TABLES; t++)
        tables[t] = (struct traffic){16, (size_t)(4 * pow(1.5, (double)t)),
                                     (size_t)(8 * pow(1.17, (double)(t * 7 % MAX_TABLES)))};
    double rates[2][2];
    for (int merged = 0; merged < 2; merged++) {
        load(tables, MAX_TABLES, merged);
        for (int policy = 0; policy < 2; policy++)
            rates[policy][merged] =
                hit_rate(tables, MAX_TABLES, (embtier_policy)policy, 2 * MIB, NULL);
    }
    for (int policy = 0; policy < 2; policy++) {
        cr_log_info("policy %d: %.4f apart, %.4f merged", policy, rates[policy][0],
                    rates[policy][1]);
        COMPARE(rates[policy][0], >, rates[policy][1] - 0.02);
    }
}

/* Under the same traffic, a fair share is the same number of rows: that of a merged table whose
 * rows have the mean width. */
Test(sharing, neither_dim_1_nor_dim_128_starves_the_other)
{
    const struct traffic tables[] = {{1, 20000, 500}, {128, 20000, 500}};
    const struct traffic mean[] = {{64, 20000, 500}, {64, 20000, 500}};
    double fair[2], rates[2];
    load(mean, 2, true);
    for (int policy = 0; policy < 2; policy++)
        fair[policy] = hit_rate(mean, 2, (embtier_policy)policy, 2 * MIB, NULL);
    load(tables, 2, false);
    for (int policy = 0; policy < 2; policy++) {
        hit_rate(tables, 2, (embtier_policy)policy, 2 * MIB, rates);
        cr_log_info("policy %d: %.4f at dim 1, %.4f at dim 128, %.4f merged", policy, rates[0],
                    rates[1], fair[policy]);
        for (size_t t = 0; t < 2; t++) COMPARE(rates[t], >, fair[policy] - 0.03);
    }
}
