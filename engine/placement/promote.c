/* Moving rows between DRAM and PMEM. Each hit in PMEM allows a little of this work. So the work
 * follows the harm that misplaced rows do, and stops when the hot ones are all in DRAM. */
#include "base/interrupt.h"
#include "engine/placement/internal.h"

enum {
    ROWS_SWEPT_PER_HIT = 4,
    MIN_HITS_PER_STRIPE = 16, /* Fewer are not worth taking every stripe's lock. */
    MIN_HITS_FOR_THREADS = 1024,
    ROWS_SWEPT_PER_REBALANCE = 1024,
    DONORS_PER_REBALANCE = 8
};

/* No row leaves the cache here, so protected and dirty rows are ranked like any other. */
static struct victim_rules rules_for(const struct table_cache *cache)
{
    struct victim_rules rules = victim_rules_for(cache);
    rules.protected_ticks = 0;
    rules.clean_only = false;
    return rules;
}

/* Returns the cache, other than the taker, whose coldest rows in DRAM rank lowest, if that is below
 * rank. */
static struct table_cache *find_donor(const struct placement *placement, uint32_t s,
                                      const struct table_cache *taker, uint64_t rank)
{
    struct table_cache *coldest = NULL;
    size_t tables = placement->table_count;
    for (size_t i = 0, asked = 0; i < tables && asked < DONORS_PER_REBALANCE; i++) {
        struct table_cache *cache =
            &placement->tables[placement->stripes[s].next_dram_donor++ % tables]->caches[s];
        if (cache == taker || cache->dram_slabs == 0) continue;
        asked++;
        struct victim_rules rules = rules_for(cache);
        uint64_t its_rank = cache_border_rank(cache, &rules, false);
        if (its_rank >= rank) continue;
        coldest = cache;
        rank = its_rank;
    }
    return coldest;
}

/* Moves to DRAM one page of the cache's index, which every probe reads, or else one slab. If no
 * DRAM is free, it takes some from a colder table. Returns whether it moved anything. */
static bool win_dram(struct table_cache *cache, uint64_t salt)
{
    const struct placement *placement = cache_table(cache)->placement;
    struct arena *arena = cache->arena;
    bool for_slab = index_page_to_promote(cache) == NO_PAGE;
    uint32_t pages = for_slab ? cache->shape.pages : 1, s = cache_stripe(cache);
    if ((for_slab && cache->dram_slabs == cache->slab_count) || pages > arena->geometry.dram_pages)
        return false;
    if (!arena_has_dram(arena, pages)) {
        if (cache_work(cache)->swept < max_u64(ROWS_SWEPT_PER_REBALANCE, cache->shape.rows))
            return false;
        struct victim_rules rules = rules_for(cache);
        struct table_cache *donor =
            for_slab ? find_donor(placement, s, cache, cache_border_rank(cache, &rules, true))
                     : find_donor(placement, s, NULL, UINT64_MAX);
        if (!donor || !placement_clear_dram(donor, cache_some_slab(donor, false, salt), pages)) {
            cache_work(cache)->swept = 0;
            return false;
        }
    }
    /* Making room may have evicted rows of this cache and rebuilt its index, so look again. */
    if (for_slab) {
        uint32_t slab = cache_some_slab(cache, true, salt);
        return slab != NO_PAGE && cache_move_slab(cache, slab);
    }
    uint32_t index_page = index_page_to_promote(cache);
    if (index_page != NO_PAGE) index_move_page(cache, index_page);
    return true;
}

struct promotion {
    struct table_placement *table;
    uint64_t credit; /* For each stripe, in rows swept or moved. */
};

static embtier_status promote_stripe(void *context, size_t s)
{
    const struct promotion *promotion = context;
    struct placement *placement = promotion->table->placement;
    struct table_cache *cache = &promotion->table->caches[s];
    struct stripe_work *work = &promotion->table->work[s];
    struct rwlock *lock = &placement->stripes[s].lock;
    rwlock_lock_exclusive(lock);
    placement_age_if_due(cache);
    work->credit += (int64_t)promotion->credit;
    if (work->credit > cache->rows) work->credit = cache->rows;
    while (work->credit > 0) {
        struct victim_rules rules = rules_for(cache);
        uint32_t swept = cache_promote(cache, &rules);
        work->swept = (uint32_t)min_u64((uint64_t)work->swept + swept, UINT32_MAX);
        work->credit -= swept;
        if (win_dram(cache, mix(rules.tick + (uint64_t)work->credit)))
            work->credit -= cache->shape.rows;
        rwlock_unlock(lock); /* Lets lookups in. */
        rwlock_lock_exclusive(lock);
    }
    rwlock_unlock(lock);
    return EMBTIER_OK;
}

uint64_t placement_promote(struct table_placement *table)
{
    const struct placement *placement = table->placement;
    if (!placement->promotes ||
        table->pmem_hits < (uint64_t)MIN_HITS_PER_STRIPE * placement->stripe_count)
        return 0;
    int64_t start_ns = now_ns();
    uint64_t hits = atomic_exchange(&table->pmem_hits, 0);
    struct promotion promotion = {table, hits * ROWS_SWEPT_PER_HIT / placement->stripe_count};
    pool_run(hits >= MIN_HITS_FOR_THREADS ? placement->pool : NULL, placement->stripe_count,
             promote_stripe, &promotion);
    return max_u64((uint64_t)(now_ns() - start_ns), 1);
}
