/* How tables share the GPU's budget. Each gets room for its max_batch. Small tables get room for
 * all their rows, and the others split the rest in proportion to their traffic.
 *
 * A resize keeps the rows, but moves them all, so it comes seldom, and by large steps. Only the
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
    uint64_t next_bytes; /* What it is to have after this review. */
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

/* Computes every table's share, and decays the traffic counts. Returns the bytes that were shared.
 */
static uint64_t find_shares(const embtier_store *store, struct share *shares)
{
    uint64_t budget = store->gpu_stage->gpu.budget_bytes, min_total = 0;
    double total = 0;
    for (size_t t = 0; t < store->table_count; t++) {
        const embtier_table *table = store->tables[t];
        uint64_t min_bytes = gpu_stage_min_bytes(table);
        uint64_t sets = min_u64(divide_up(SLOTS_PER_ROW * table->rows, GPU_WAYS), GPU_MAX_SETS);
        shares[t] =
            (struct share){(double)table->gpu_stage.traffic * (double)set_bytes(table) / GPU_WAYS,
                           min_bytes, sets * set_bytes(table), min_bytes, bytes_now(table)};
        min_total += min_bytes;
        total += shares[t].weight;
    }
    budget = gpu_bytes_for_caches(budget, min_total);
    /* A readonly store never checked that the batches fit its budget. If they do not, no table has
     * a minimum. */
    for (size_t t = 0; t < store->table_count && min_total > budget; t++)
        shares[t].min_bytes = shares[t].bytes = 0;
    divide_budget(shares, store->table_count, min_total > budget ? budget : budget - min_total);
    for (size_t t = 0; t < store->table_count && total > TRAFFIC_BUDGETS * (double)budget; t++)
        store->tables[t]->gpu_stage.traffic /= 2;
    return budget;
}

static uint32_t sets_in(const embtier_table *table, uint64_t bytes)
{
    return (uint32_t)min_u64(bytes / set_bytes(table), GPU_MAX_SETS);
}

/* Returns whether the table's share is enough above its size to be worth a resize. One that gets
 * all it wants will want more as it grows, so it waits for a larger step. */
static bool growth_is_due(const embtier_table *table, const struct share *share)
{
    uint64_t bytes = sets_in(table, share->bytes) * set_bytes(table), now = bytes_now(table);
    return share->weight == 0 ? bytes > 2 * now : bytes > now + now / 4;
}

/* Shrinks the tables that are furthest above their shares, until all fit the budget. */
static void plan_shrinking(struct share *shares, size_t count, uint64_t budget)
{
    uint64_t total = 0;
    for (size_t t = 0; t < count; t++) total += shares[t].next_bytes;
    while (total > budget) {
        uint64_t max_excess = 0;
        struct share *donor = NULL;
        for (struct share *share = shares; share < shares + count; share++) {
            uint64_t excess = share->next_bytes - min_u64(share->bytes, share->next_bytes);
            if (excess <= max_excess) continue;
            max_excess = excess;
            donor = share;
        }
        if (!donor) return;
        donor->next_bytes = donor->bytes;
        total -= max_excess;
    }
}

/* Gives each cache its next size. If a failure stops that, the caches stay usable. */
static void resize(embtier_store *store, const struct share *shares, struct gpu_resize *resizes)
{
    struct gpu_stage *gpu_stage = store->gpu_stage;
    uint64_t rows_before = 0, rows_after = 0;
    for (size_t t = 0; t < store->table_count; t++) {
        embtier_table *table = store->tables[t];
        resizes[t] = (struct gpu_resize){
            &table->gpu_stage.cache, sets_in(table, shares[t].next_bytes), &table->gpu_stage.rows};
        if (resizes[t].sets != table->gpu_stage.cache.sets &&
            gpu_stage_flush(store, table) != EMBTIER_OK)
            return;
        rows_before += table->gpu_stage.rows;
    }
    gpu_resize_caches(&gpu_stage->gpu, resizes, store->table_count);
    for (size_t t = 0; t < store->table_count; t++) rows_after += store->tables[t]->gpu_stage.rows;
    gpu_stage->rows -= rows_before - rows_after;
    gpu_stage->demotions += rows_before - rows_after;
}

void gpu_review_shares(embtier_store *store, const struct feature *features, size_t count)
{
    bool reviews = false, grows = false;
    for (size_t f = 0; f < count; f++) {
        struct gpu_stage_table *own = &features[f].table->gpu_stage;
        own->traffic += features[f].count;
        /* A review is due each time that the misses reach a quarter of the cache. */
        own->under_review = own->missed >= cache_slots(&own->cache) / 4;
        reviews |= own->under_review;
    }
    if (!reviews) return;
    struct scratch *scratch = scratch_borrow(&store->scratch);
    struct share *shares = scratch_alloc(scratch, store->table_count * sizeof *shares);
    struct gpu_resize *resizes = scratch_alloc(scratch, store->table_count * sizeof *resizes);
    uint64_t budget = shares && resizes ? find_shares(store, shares) : 0;
    for (size_t t = 0; t < store->table_count; t++) {
        embtier_table *table = store->tables[t];
        if (!table->gpu_stage.under_review) continue;
        table->gpu_stage.under_review = false;
        table->gpu_stage.missed = 0;
        if (budget == 0 || !growth_is_due(table, &shares[t])) continue;
        shares[t].next_bytes = shares[t].bytes;
        grows = true;
    }
    if (grows) {
        plan_shrinking(shares, store->table_count, budget);
        resize(store, shares, resizes);
    }
    scratch_return(&store->scratch, scratch);
}
