/* Skewed traffic, for the tests of hit rates. */
#include "skew.h"

#include <math.h>
#include <stdlib.h>

void skew_fill(const char *name, uint32_t dim, size_t keys)
{
    rig_create(name, dim, EMBTIER_SGD);
    for (size_t end = keys, count; end > 0; end -= count) {
        count = end < SKEW_BATCH ? end : SKEW_BATCH;
        rig_upsert(name, keys_run(end - count, count));
    }
}

void skew_look_up(embtier_store *store, const char *name, struct keys keys)
{
    embtier_table *table;
    OK(embtier_table_open(store, name, &table));
    float *rows = malloc(keys.count * model_find(rig.live, name)->width * sizeof *rows);
    OK(embtier_lookup(table, keys.at, keys.count, rows, NULL));
    free(rows);
}

double skew_run(embtier_store *store, const char *name, size_t keys, int batches)
{
    static struct rng rng = {7};
    int64_t ids[SKEW_BATCH];
    uint64_t before = stats_of(store).misses;
    for (int batch = 0; batch < batches; batch++) {
        /* A rank whose logarithm is uniform has odds of 1 / rank. */
        for (size_t i = 0; i < SKEW_BATCH; i++)
            ids[i] = driver_key(
                (size_t)pow((double)keys, 0x1p-30 * (double)rng_below(&rng, 1 << 30)) - 1);
        skew_look_up(store, name, (struct keys){ids, SKEW_BATCH});
    }
    return 1 - (double)(stats_of(store).misses - before) / (SKEW_BATCH * batches);
}

uint64_t cached_rows(embtier_store *store)
{
    embtier_tier_stats dram = {0}, pmem = {0};
    embtier_get_tier_stats(store, EMBTIER_TIER_DRAM, &dram, sizeof dram);
    embtier_get_tier_stats(store, EMBTIER_TIER_PMEM, &pmem, sizeof pmem);
    return dram.rows + pmem.rows;
}
