/* How tables share the GPU's budget. Each gets room for its max_batch. Small tables get room for
 * all their rows, and the others split the rest in proportion to their traffic.
 *
 * A resize keeps the rows, but moves them all, so it comes seldom, and by large steps. Of the
 * functions here, only gpu_review_shares needs the locks of G4. */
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

/* Divides the bytes beyond the tables' minimums by weight. A table that wants at most half of its
 * share is fixed at what it wants, and the rest is divided again. A table that wants more takes its
 * whole share, which spares it a later resize. */
static void divide_budget(struct gpu_share *shares, size_t count, uint64_t spare_bytes)
{
    for (bool settled = true; settled;) {
        double total = 0, pool = (double)spare_bytes;
        for (size_t t = 0; t < count; t++) total += shares[t].weight;
        settled = false;
        for (struct gpu_share *share = shares; share < shares + count; share++) {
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
static uint64_t find_shares(struct gpu_share *shares, size_t count, uint64_t budget)
{
    uint64_t min_total = 0;
    double total = 0;
    for (struct gpu_share *share = shares; share < shares + count; share++) {
        uint64_t sets = min_u64(divide_up(SLOTS_PER_ROW * share->rows, GPU_WAYS), GPU_MAX_SETS);
        share->weight = (double)share->traffic * (double)share->set_bytes / GPU_WAYS;
        share->wanted_bytes = sets * share->set_bytes;
        share->bytes = share->min_bytes;
        share->next_bytes = share->sets * share->set_bytes;
        min_total += share->min_bytes;
        total += share->weight;
    }
    budget = gpu_bytes_for_caches(budget, min_total);
    /* A readonly store never checked that the batches fit its budget. If they do not, no table has
     * a minimum. */
    for (size_t t = 0; t < count && min_total > budget; t++)
        shares[t].min_bytes = shares[t].bytes = 0;
    divide_budget(shares, count, min_total > budget ? budget : budget - min_total);
    for (size_t t = 0; t < count && total > TRAFFIC_BUDGETS * (double)budget; t++)
        shares[t].traffic /= 2;
    return budget;
}

static uint32_t sets_in(const struct gpu_share *share, uint64_t bytes)
{
    return (uint32_t)min_u64(bytes / share->set_bytes, GPU_MAX_SETS);
}

/* Returns whether the table's share is enough above its size to be worth a resize. One that gets
 * all it wants will want more as it grows, so it waits for a larger step. */
static bool growth_is_due(const struct gpu_share *share)
{
    uint64_t sets = sets_in(share, share->bytes), now = share->sets;
    return share->weight == 0 ? sets > 2 * now : 4 * sets > 5 * now;
}

/* Shrinks the tables that are furthest above their shares, until all fit the budget. */
static void plan_shrinking(struct gpu_share *shares, size_t count, uint64_t budget)
{
    uint64_t total = 0;
    for (size_t t = 0; t < count; t++) total += shares[t].next_bytes;
    while (total > budget) {
        uint64_t max_excess = 0;
        struct gpu_share *donor = NULL;
        for (struct gpu_share *share = shares; share < shares + count; share++) {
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

bool gpu_plan_shares(struct gpu_share *shares, size_t count, uint64_t budget_bytes)
{
    uint64_t budget = find_shares(shares, count, budget_bytes);
    bool grows = false;
    for (struct gpu_share *share = shares; share < shares + count; share++) {
        if (!share->under_review || !growth_is_due(share)) continue;
        share->next_bytes = share->bytes;
        grows = true;
    }
    if (!grows) return false;
    plan_shrinking(shares, count, budget);
    for (size_t t = 0; t < count; t++) shares[t].sets = sets_in(&shares[t], shares[t].next_bytes);
    return true;
}

/* Gives each cache its next size. If a failure stops that, the caches stay usable. */
static void resize(embtier_store *store, const struct gpu_share *shares, struct gpu_resize *resizes)
{
    struct gpu_stage *gpu_stage = store->gpu_stage;
    uint64_t rows_before = 0, rows_after = 0;
    for (size_t t = 0; t < store->table_count; t++) {
        embtier_table *table = store->tables[t];
        resizes[t] =
            (struct gpu_resize){&table->gpu_stage.cache, shares[t].sets, &table->gpu_stage.rows};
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
    bool reviews = false;
    for (size_t f = 0; f < count; f++) {
        struct gpu_stage_table *own = &features[f].table->gpu_stage;
        own->traffic += features[f].count;
        own->under_review = gpu_review_is_due(own->missed, own->cache.sets);
        reviews |= own->under_review;
    }
    if (!reviews) return;
    struct scratch *scratch = scratch_borrow(&store->scratch);
    struct gpu_share *shares = scratch_alloc(scratch, store->table_count * sizeof *shares);
    struct gpu_resize *resizes = scratch_alloc(scratch, store->table_count * sizeof *resizes);
    if (shares && resizes) {
        for (size_t t = 0; t < store->table_count; t++) {
            embtier_table *table = store->tables[t];
            struct gpu_stage_table *own = &table->gpu_stage;
            shares[t] = (struct gpu_share){.set_bytes = set_bytes(table),
                                           .min_bytes = gpu_stage_min_bytes(table),
                                           .rows = table->rows,
                                           .under_review = own->under_review,
                                           .traffic = own->traffic,
                                           .sets = own->cache.sets};
            if (own->under_review) own->missed = 0;
            own->under_review = false;
        }
        bool grows =
            gpu_plan_shares(shares, store->table_count, store->gpu_stage->gpu.budget_bytes);
        for (size_t t = 0; t < store->table_count; t++)
            store->tables[t]->gpu_stage.traffic = shares[t].traffic;
        if (grows) resize(store, shares, resizes);
    }
    scratch_return(&store->scratch, scratch);
}
