/* What the files of placement call in one another. Every call needs its stripe exclusively. */
#ifndef ENGINE_PLACEMENT_INTERNAL_H
#define ENGINE_PLACEMENT_INTERNAL_H

#include "engine/placement/placement.h"

static inline struct table_placement *cache_table(const struct table_cache *cache)
{
    return cache->owner;
}

static inline uint32_t cache_stripe(const struct table_cache *cache)
{
    return (uint32_t)(cache - cache_table(cache)->caches);
}

static inline struct stripe_work *cache_work(const struct table_cache *cache)
{
    return &cache_table(cache)->work[cache_stripe(cache)];
}

/* ---- clock.c ---- */

/* Returns how the cache's rows rank now, and which of them may not be evicted. */
struct victim_rules victim_rules_for(const struct table_cache *cache);
/* Halves all use counts in the cache's stripe, once in each of the policy's half-lives, and forgets
 * this cache's if its hot set has moved. */
void placement_age_if_due(struct table_cache *cache);

/* ---- evict.c ---- */

/* One attempt to make room. The first failure is kept in status, and stops all further eviction. */
struct eviction {
    bool allowed;
    embtier_status status;
};

/* Evicts up to wanted of the cache's coldest rows. Returns whether any left. */
bool evict_rows(struct eviction *eviction, struct table_cache *cache, size_t wanted);
/* Evicts until the cache's rows fit one slab fewer, and frees that slab. Returns whether it did. */
bool release_slab(struct eviction *eviction, struct table_cache *cache);

/* ---- rebalance.c ---- */

/* Frees a run of that many pages of DRAM, where the donor has that slab. Returns whether it did. */
bool placement_clear_dram(struct table_cache *donor, uint32_t slab, uint32_t pages);

#endif
