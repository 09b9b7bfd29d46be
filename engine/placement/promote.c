/* Moving rows between DRAM and PMEM. Hits in PMEM pay for the work, so it follows the harm that
 * misplaced rows do, and stops when the hot ones are all in DRAM. */
#include "base/interrupt.h"
#include "engine/core/store.h"

enum {
    ROWS_SWEPT_PER_HIT = 4,
    LEAST_HITS_PER_STRIPE = 16,
    SHARED_HITS = 1024,
    ROWS_SWEPT_PER_REBALANCE = 1024,
    DONORS_PER_REBALANCE = 8
};

static struct victim_rules rules_for(const struct table_cache *cache)
{
    struct victim_rules rules = victim_rules_for(cache);
    rules.protected_ticks = 0;
    rules.clean_only = false;
    return rules;
}

/* The table whose worst slab's worth in DRAM ranks lowest, if that is below rank. */
static struct table_cache *find_donor(const embtier_store *store, uint32_t stripe,
                                      const struct table_cache *taker, uint64_t rank)
{
    struct table_cache *weakest = NULL;
    for (size_t i = 0, asked = 0; i < store->table_count && asked < DONORS_PER_REBALANCE; i++) {
        struct table_cache *cache =
            &store->tables[store->stripes[stripe].next_dram_donor++ % store->table_count]
                 ->caches[stripe];
        if (cache == taker || cache->dram_slabs == 0) continue;
        asked++;
        struct victim_rules rules = rules_for(cache);
        uint64_t its_rank = cache_border_rank(cache, &rules, false);
        if (its_rank >= rank) continue;
        weakest = cache;
        rank = its_rank;
    }
    return weakest;
}

/* Win DRAM for one page of the part's index, which every probe reads, or else for one slab. Gives
 * whether it did. */
static bool rebalance(struct table_cache *cache, uint32_t stripe, uint64_t salt)
{
    embtier_store *store = ((embtier_table *)cache->owner)->store;
    struct arena *arena = cache->arena;
    uint32_t index_page = index_page_to_promote(cache);
    uint32_t pages = index_page == NO_PAGE ? cache->shape.pages : 1;
    if ((index_page == NO_PAGE && cache->dram_slabs == cache->slab_count) ||
        pages > arena->geometry.dram_pages)
        return false;
    if (!arena_has_dram(arena, pages)) {
        if (cache->swept < max_u64(ROWS_SWEPT_PER_REBALANCE, cache->shape.rows)) return false;
        struct victim_rules rules = rules_for(cache);
        struct table_cache *donor =
            index_page == NO_PAGE
                ? find_donor(store, stripe, cache, cache_border_rank(cache, &rules, true))
                : find_donor(store, stripe, NULL, UINT64_MAX);
        if (!donor ||
            !placement_clear_dram(donor, stripe, cache_some_slab(donor, false, salt), pages)) {
            cache->swept = 0;
            return false;
        }
    }
    /* Making room may have evicted rows of this part, and rebuilt its index. */
    if (index_page == NO_PAGE) {
        uint32_t slab = cache_some_slab(cache, true, salt);
        return slab != NO_PAGE && cache_move_slab(cache, slab);
    }
    index_page = index_page_to_promote(cache);
    if (index_page != NO_PAGE) index_move_page(cache, index_page);
    return true;
}

struct promotion {
    embtier_table *table;
    uint64_t credit; /* For each stripe, in rows swept or moved. */
};

static embtier_status promote_stripe(void *context, size_t stripe)
{
    const struct promotion *promotion = context;
    embtier_store *store = promotion->table->store;
    struct table_cache *cache = &promotion->table->caches[stripe];
    pthread_rwlock_wrlock(&store->stripes[stripe].lock);
    placement_age_if_due(store, (uint32_t)stripe);
    cache->credit += (int64_t)promotion->credit;
    if (cache->credit > cache->rows) cache->credit = cache->rows;
    while (cache->credit > 0) {
        struct victim_rules rules = rules_for(cache);
        uint32_t swept = cache_promote(cache, &rules);
        cache->swept = (uint32_t)min_u64((uint64_t)cache->swept + swept, UINT32_MAX);
        cache->credit -= swept;
        if (rebalance(cache, (uint32_t)stripe, mix(rules.tick + (uint64_t)cache->credit)))
            cache->credit -= cache->shape.rows;
        /* Let lookups in. */
        pthread_rwlock_unlock(&store->stripes[stripe].lock);
        pthread_rwlock_wrlock(&store->stripes[stripe].lock);
    }
    pthread_rwlock_unlock(&store->stripes[stripe].lock);
    return EMBTIER_OK;
}

void table_promote(embtier_table *table)
{
    embtier_store *store = table->store;
    if (table->pmem_hits < (uint64_t)LEAST_HITS_PER_STRIPE * store->stripe_count ||
        store->geometry.dram_pages == 0)
        return;
    int64_t start_ns = now_ns();
    uint64_t hits = atomic_exchange(&table->pmem_hits, 0);
    struct promotion promotion = {table, hits * ROWS_SWEPT_PER_HIT / store->stripe_count};
    pool_run(hits >= SHARED_HITS ? store->pool : NULL, store->stripe_count, promote_stripe,
             &promotion);
    store->counters.promotion_ns += (uint64_t)(now_ns() - start_ns);
    log_throttle(store->log);
}
