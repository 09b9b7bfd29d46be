/* How tables share the GPU's budget. Each gets room for its max_batch. Small tables get room for
 * all their rows, and the others split the rest in proportion to their traffic.
 *
 * A cache that is resized starts empty, so it is resized seldom, and by large steps. Only the
 * gpu_stage_ functions here may be called without the locks of G4. */
#include "engine/gpu/call.h"

enum {
    SLOTS_PER_ROW = 3,   /* At that load, three sets in a hundred million overflow. */
    TRAFFIC_BUDGETS = 32 /* Traffic is halved once its rows total this many budgets. */
};

/* The load that a batch may put on a cache. In a fuller one, many of its rows would fall in sets
 * that overflow. */
#define BATCH_LOAD 0.8

static uint64_t set_bytes(const embtier_table *table)
{
    return gpu_set_bytes(table->layout.row_bytes);
}

static uint64_t bytes_now(const embtier_table *table)
{
    return table->gpu_stage.cache.sets * set_bytes(table);
}

uint64_t gpu_stage_bytes_for_batch(uint32_t row_bytes, uint64_t max_batch)
{
    return max_u64(divide_up((uint64_t)((double)max_batch / BATCH_LOAD), GPU_WAYS), 1) *
           gpu_set_bytes(row_bytes);
}

uint64_t gpu_stage_min_bytes(const embtier_table *table)
{
    if (definition_is_hidden(&table->definition)) return 0;
    return gpu_stage_bytes_for_batch(table->layout.row_bytes, table->max_batch);
}

uint64_t gpu_stage_batch_that_fits(const embtier_table *table, uint64_t bytes)
{
    uint64_t slots = bytes / set_bytes(table) * GPU_WAYS;
    return (uint64_t)((double)slots * BATCH_LOAD);
}

/* One table's claim on the budget. */
struct share {
    double weight; /* Its traffic in bytes, or 0 once its share is fixed. */
    /* What its max_batch needs, what all its rows need, and what it gets. */
    uint64_t min_bytes, wanted_bytes, bytes;
};

/* Divides the bytes beyond the tables' minimums by weight. A table that wants at most half of its
 * share is fixed at what it wants, and the rest is divided again. A table that wants more takes its
 * whole share, which spares it a later resize. */
static void divide_budget(struct share *shares, size_t count, uint64_t spare_bytes)
{
    for (bool settled = true; settled;) {
        double total = 0, pool = (double)spare_bytes;
        for (size_t t = 0; t < count; t++) total += shares[t].weight;
        settled = false;
        for (struct share *share = shares; share < shares + count; share++) {
            if (share->weight == 0) continue;
            share->bytes = share->min_bytes + (uint64_t)(pool * share->weight / total);
            if (2 * share->wanted_bytes > share->bytes) continue;
            share->bytes = max_u64(share->wanted_bytes, share->min_bytes);
            spare_bytes -= min_u64(share->bytes - share->min_bytes, spare_bytes);
            share->weight = 0;
            settled = true;
        }
    }
}

/* Computes every table's share, and decays the traffic counts. */
static void find_shares(const embtier_store *store, struct share *shares)
{
    uint64_t budget = store->gpu_stage->gpu.budget_bytes, min_total = 0;
    double total = 0;
    for (size_t t = 0; t < store->table_count; t++) {
        const embtier_table *table = store->tables[t];
        uint64_t min_bytes = gpu_stage_min_bytes(table);
        uint64_t sets = min_u64(divide_up(SLOTS_PER_ROW * table->rows, GPU_WAYS), GPU_MAX_SETS);
        shares[t] =
            (struct share){(double)table->gpu_stage.traffic * (double)set_bytes(table) / GPU_WAYS,
                           min_bytes, sets * set_bytes(table), min_bytes};
        min_total += min_bytes;
        total += shares[t].weight;
    }
    /* A readonly store never checked that the batches fit its budget. If they do not, no table has
     * a minimum. */
    for (size_t t = 0; t < store->table_count && min_total > budget; t++)
        shares[t].min_bytes = shares[t].bytes = 0;
    divide_budget(shares, store->table_count, min_total > budget ? budget : budget - min_total);
    for (size_t t = 0; t < store->table_count && total > TRAFFIC_BUDGETS * (double)budget; t++)
        store->tables[t]->gpu_stage.traffic /= 2;
}

static uint32_t sets_in(const embtier_table *table, uint64_t bytes)
{
    return (uint32_t)min_u64(bytes / set_bytes(table), GPU_MAX_SETS);
}

/* Replaces the table's cache with an empty one of that size. Returns false if its dirty rows could
 * not be written back. */
static bool resize(embtier_table *table, uint64_t bytes)
{
    struct gpu_stage *gpu_stage = table->store->gpu_stage;
    if (gpu_write_back(table, NULL, 0, false) != EMBTIER_OK ||
        gpu_wait(&gpu_stage->gpu) != EMBTIER_OK)
        return false;
    gpu_stage->demotions += table->gpu_stage.rows;
    gpu_forget_rows(table);
    gpu_cache_free(&gpu_stage->gpu, &table->gpu_stage.cache);
    gpu_cache_make(&gpu_stage->gpu, &table->gpu_stage.cache, sets_in(table, bytes));
    return true;
}

/* Shrinks the tables that are furthest above their shares, until the requester can grow to that
 * many bytes. Returns whether it can. */
static bool shrink_others(const embtier_table *requester, uint64_t bytes,
                          const struct share *shares)
{
    const embtier_store *store = requester->store;
    const struct gpu *gpu = &store->gpu_stage->gpu;
    while (gpu->cache_bytes - bytes_now(requester) + bytes > gpu->budget_bytes) {
        uint64_t max_excess = 0;
        size_t donor = 0;
        for (size_t t = 0; t < store->table_count; t++) {
            uint64_t now = bytes_now(store->tables[t]),
                     excess = now - min_u64(shares[t].bytes, now);
            if (excess <= max_excess) continue;
            max_excess = excess;
            donor = t;
        }
        if (max_excess == 0 || !resize(store->tables[donor], shares[donor].bytes)) return false;
    }
    return true;
}

void gpu_review_share(embtier_table *table)
{
    embtier_store *store = table->store;
    struct gpu *gpu = &store->gpu_stage->gpu;
    /* A review is due each time that the misses reach a quarter of the cache. */
    if (table->gpu_stage.missed < cache_slots(&table->gpu_stage.cache) / 4) return;
    table->gpu_stage.missed = 0;
    struct scratch *scratch = scratch_borrow(&store->scratch);
    struct share *shares = scratch_alloc(scratch, store->table_count * sizeof *shares);
    if (shares && gpu->status == EMBTIER_OK) {
        find_shares(store, shares);
        size_t own = 0;
        while (store->tables[own] != table) own++;
        uint64_t bytes = sets_in(table, shares[own].bytes) * set_bytes(table),
                 now = bytes_now(table);
        /* A table that gets all it wants will want more as it grows, so it waits for a larger
         * step. */
        bool due = shares[own].weight == 0 ? bytes > 2 * now : bytes > now + now / 4;
        if (due && shrink_others(table, bytes, shares)) resize(table, bytes);
        if (due) gpu_reserve_memory(gpu);
    }
    scratch_return(&store->scratch, scratch);
}
