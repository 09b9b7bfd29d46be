/* What the files of the host cache share. */
#ifndef TIERS_DRAM_INTERNAL_H
#define TIERS_DRAM_INTERNAL_H

#include "tiers/dram/cache.h"

/* ---- The arena (arena.c) ---- */

/* K4: the first free run from that page on, or NO_PAGE. */
uint32_t arena_find_free_run(struct arena *arena, uint32_t from, uint32_t pages);
void arena_occupy(struct arena *arena, uint32_t page, struct table_cache *owner, enum page_use use);
/* For a page of index. One must be free. */
uint32_t arena_alloc_index_page(struct arena *arena, struct table_cache *owner);
void arena_release_page(struct arena *arena, uint32_t page);
/* Whether indexes have less than their half of DRAM. Past that, pages go to PMEM. */
bool arena_wants_index_in_dram(const struct arena *arena);

/* ---- Slabs (slabs.c) ---- */

static inline void cache_mark_pins(struct table_cache *cache)
{
    for (uint32_t i = 0; i < cache->pinned_count; i++)
        cache_head(cache, cache->pinned_slots[i])->pinned = true;
    cache->pinned_count = 0;
}

bool cache_has_pins(struct table_cache *cache, uint32_t page);
/* Move a row to a free slot, or exchange it with one in the other tier. */
void cache_move(struct table_cache *cache, uint32_t slot);
void cache_swap(struct table_cache *cache, uint32_t slot, uint32_t other);

/* ---- The index (index.c) ---- */

/* The pages that the index should have before the part adds a slab. */
uint32_t index_wanted_pages(const struct table_cache *cache);
/* The row's head must say that it is indexed. The index may be rebuilt, so no entry stays valid. */
void index_insert(struct table_cache *cache, uint64_t hash, uint32_t slot, uint32_t score);
void index_erase(struct table_cache *cache, struct entry entry);

/* An empty index for the claimed slabs. False if there is no room for it. */
bool index_build(struct table_cache *cache);

/* ---- Ghosts (ghosts.c) ---- */

void ghost_add(struct arena *arena, uint64_t hash, uint32_t uses);
/* Forget a hash, and give its uses or 0. */
uint32_t ghost_remove(struct arena *arena, uint64_t hash);

/* ---- Ranks, for victims.c and promotion.c ---- */

static inline uint64_t lane_rank(const struct table_cache *cache, const struct victim_rules *rules,
                                 const struct bucket *bucket, unsigned lane, bool with_steps)
{
    uint32_t score = atomic_load_explicit(&bucket->scores[lane], memory_order_relaxed);
    struct usage usage = {.uses = score & MAX_USES,
                          .idle_ticks = ((uint32_t)rules->tick - (score >> 8)) & POLICY_MAX_IDLE,
                          .cacheful_ticks = rules->cacheful_ticks};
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
