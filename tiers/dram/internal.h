/* What the host cache's files share with each other, and with no other module. Every function here
 * needs the stripe's lock exclusive. */
#ifndef TIERS_DRAM_INTERNAL_H
#define TIERS_DRAM_INTERNAL_H

#include <assert.h>

#include "tiers/dram/cache.h"

/* ---- The arena (arena.c) ---- */

/* Returns the start of the first free, aligned run (K4) at or after from, or NO_PAGE. */
uint32_t arena_find_free_run(struct arena *arena, uint32_t from, uint32_t pages);
void arena_occupy(struct arena *arena, uint32_t page, struct table_cache *owner, enum page_use use);
/* Allocates a page for an index, in the tier that indexes should use. Some page must be free. */
uint32_t arena_alloc_index_page(struct arena *arena, struct table_cache *owner);
void arena_release_page(struct arena *arena, uint32_t page);
/* Returns whether indexes hold less than half of DRAM. Beyond that, their pages go to PMEM. */
bool arena_wants_index_in_dram(const struct arena *arena);

/* ---- Slabs (slabs.c) ---- */

/* Copies the pins that cache_pin recorded to the rows' heads. Whatever picks or moves rows must
 * call this first (K2). */
static inline void cache_mark_pins(struct table_cache *cache)
{
    for (uint32_t i = 0; i < cache->pinned_count; i++)
        cache_head(cache, cache->pinned_slots[i])->pinned = true;
    cache->pinned_count = 0;
}

/* Returns whether the slab at that page has a pinned slot. */
bool cache_has_pins(struct table_cache *cache, uint32_t page);
/* Moves a row to a free slot of the first open slab. */
void cache_move(struct table_cache *cache, uint32_t slot);
/* Exchanges two rows' slots. */
void cache_swap(struct table_cache *cache, uint32_t slot, uint32_t other);

/* ---- The index (index.c) ---- */

/* Returns whether K1 holds: with a row in every slot, the index would be within its highest load.
 */
static inline bool index_covers_slabs(const struct table_cache *cache)
{
    return (uint64_t)cache->slab_count * cache->shape.rows * 100 <=
           (uint64_t)cache->bucket_count * LANES * LOAD_LIMIT;
}

/* Returns the pages that the index should have once the cache adds a slab. */
uint32_t index_wanted_pages(const struct table_cache *cache);
/* The row's head must already be marked indexed, because this call may rebuild the index. */
void index_insert(struct table_cache *cache, uint64_t hash, uint32_t slot, uint32_t score);
void index_erase(struct table_cache *cache, struct entry entry);

/* Allocates an empty index for the claimed slabs. Returns false if too few pages are free. */
bool index_build(struct table_cache *cache);

/* ---- Ghosts (ghosts.c) ---- */

void ghosts_clear(struct arena *arena);
void ghost_add(struct arena *arena, uint64_t hash, uint32_t uses);
/* Removes a hash's ghost entry and returns its uses, or 0 if it has none. */
uint32_t ghost_remove(struct arena *arena, uint64_t hash);

/* ---- Ranks, for victims.c, promotion.c and aging.c ---- */

/* Returns what the index knows about the row of one entry, which is all but its idle steps. */
static inline struct usage lane_usage(const struct victim_rules *rules, const struct bucket *bucket,
                                      unsigned lane)
{
    uint32_t score = atomic_load_explicit(&bucket->scores[lane], memory_order_relaxed);
    return (struct usage){.uses = score & MAX_USES,
                          .idle_ticks = ((uint32_t)rules->tick - (score >> 8)) & POLICY_MAX_IDLE,
                          .cacheful_ticks = rules->cacheful_ticks};
}

/* Returns the policy's rank for the row of one entry, or PROTECTED. It reads the row's head, which
 * costs a CPU cache miss, only for clean_only or with_steps. */
static inline uint64_t lane_rank(const struct table_cache *cache, const struct victim_rules *rules,
                                 const struct bucket *bucket, unsigned lane, bool with_steps)
{
    struct usage usage = lane_usage(rules, bucket, lane);
    if (usage.idle_ticks < rules->protected_ticks) return PROTECTED;
    if (rules->clean_only && cache_head(cache, bucket->slots[lane])->dirty) return PROTECTED;
    if (with_steps) {
        uint64_t timestamp = cache_head(cache, bucket->slots[lane])->timestamp;
        usage.idle_steps =
            (uint32_t)min_u64(rules->step - min_u64(timestamp, rules->step), POLICY_MAX_IDLE);
    }
    return rules->policy->rank(usage);
}

#endif
