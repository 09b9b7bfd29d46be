/* The host cache's hit path: from a hash to its bucket, its slot and its row. It is inline because
 * a lookup runs it for every key.
 *
 * Every function that takes a cache or an arena needs the stripe's lock at least shared, and what
 * it returns is valid only while that lock is held or the row is pinned. */
#ifndef TIERS_DRAM_PROBE_H
#define TIERS_DRAM_PROBE_H

#include "base/memory.h"
#include "tiers/dram/types.h"

static inline struct bucket *cache_bucket(const struct table_cache *cache, uint32_t number)
{
    uint64_t offset = (uint64_t)number * sizeof(struct bucket);
    return (struct bucket *)(cache->index_pages[offset >> cache->page_shift] +
                             (offset & cache->bucket_offset_mask));
}

/* The top bits of a hash have already picked the stripe. In the hash's product with the multiplier,
 * the low 32 bits pick the index page, and the bits above them the bucket in it. The product has
 * its own function because GCC multiplies twice if it is written inside the cast. */
static inline uint64_t home_bits(const struct table_cache *cache, uint64_t hash)
{
    return hash * cache->multiplier;
}

static inline uint64_t home_page(const struct table_cache *cache, uint64_t hash)
{
    return (uint64_t)(uint32_t)home_bits(cache, hash) * cache->index_page_count >> 32;
}

static inline uint64_t home_offset(const struct table_cache *cache, uint64_t hash)
{
    return home_bits(cache, hash) >> 26 & cache->bucket_offset_mask;
}

/* Returns the bucket at which a probe for the hash starts. */
static inline struct bucket *cache_home_bucket(const struct table_cache *cache, uint64_t hash)
{
    return (struct bucket *)(cache->index_pages[home_page(cache, hash)] + home_offset(cache, hash));
}

/* Returns the number of the bucket at which a probe for the hash starts. */
static inline uint32_t cache_home(const struct table_cache *cache, uint64_t hash)
{
    return (uint32_t)(((home_page(cache, hash) << cache->page_shift) + home_offset(cache, hash)) /
                      sizeof(struct bucket));
}

static inline uint32_t cache_next(const struct table_cache *cache, uint32_t number)
{
    return number + 1 == cache->bucket_count ? 0 : number + 1;
}

static inline bool slot_in_pmem(const struct table_cache *cache, uint32_t slot)
{
    return slot >> 16 >= cache->dram_pages;
}

/* Returns the start of a slot, which is the row if the slot is even and the head if it is odd. */
static inline uint8_t *cache_slot(const struct table_cache *cache, uint32_t slot)
{
    return (uint8_t *)(cache->origins[slot_in_pmem(cache, slot)] +
                       ((size_t)(slot >> 16) << cache->page_shift) +
                       (size_t)(slot & 0xFFFF) * cache->shape.slot_bytes);
}

static inline void *cache_row(const struct table_cache *cache, uint32_t slot)
{
    return cache_slot(cache, slot) + (size_t)(slot & 1) * cache->shape.head_bytes;
}

static inline struct row_head *cache_head(const struct table_cache *cache, uint32_t slot)
{
    return (struct row_head *)(cache_slot(cache, slot) +
                               (size_t)(~slot & 1) *
                                   (cache->shape.slot_bytes - cache->shape.head_bytes));
}

/* Returns the first lane that holds the hash, or LANES. An empty lane's stale hash may match too,
 * but by K3 only if the hash is absent. There is no branch, because the matching lane cannot be
 * predicted. */
static inline unsigned bucket_match(const struct bucket *bucket, uint64_t hash)
{
    unsigned matches = 1U << LANES;
    for (unsigned lane = 0; lane < LANES; lane++)
        matches |= (unsigned)(bucket->hashes[lane] == hash) << lane;
    return (unsigned)__builtin_ctz(matches);
}

/* Where a probe found a hash. Any insertion or erasure invalidates it. */
struct entry {
    struct bucket *bucket;
    uint32_t number, lane;
    uint32_t slot; /* NO_SLOT if the hash is not cached. */
};

static inline struct entry cache_find(const struct table_cache *cache, uint64_t hash)
{
    for (uint32_t number = cache_home(cache, hash);; number = cache_next(cache, number)) {
        struct bucket *bucket = cache_bucket(cache, number);
        unsigned lane = bucket_match(bucket, hash);
        if (__builtin_expect(lane < LANES, 1))
            return (struct entry){bucket, number, lane, bucket->slots[lane]};
        if (bucket->slots[LANES - 1] == NO_SLOT) return (struct entry){.slot = NO_SLOT};
    }
}

static inline void cache_prefetch(const struct table_cache *cache, uint64_t hash)
{
    prefetch(cache_home_bucket(cache, hash));
}

static inline uint32_t score_make(uint64_t tick, uint32_t uses)
{
    return (uint32_t)tick << 8 | uses;
}

/* How a call updates the scores of the rows that it finds: their new tick, and the uses to add. A
 * training step counts as one use, so a prefetch adds none, nor does an apply after a lookup. */
struct touch {
    uint64_t tick;
    uint32_t uses;
};
#define NO_TICK UINT64_MAX /* The store has nothing to evict or promote, so it keeps no scores. */

/* Records a use of a row, at most once in a tick. Lookups race here under a shared lock, and a lost
 * count is harmless. A repeat within the tick is stored to sink instead, so that a hot key's cache
 * line does not bounce between cores. */
static inline void score_touch(_Atomic uint32_t *score, struct touch touch, _Atomic uint32_t *sink)
{
    uint32_t old = atomic_load_explicit(score, memory_order_relaxed);
    uint32_t uses = old & MAX_USES;
    uintptr_t repeat = -(uintptr_t)(old == score_make(touch.tick, uses));
    _Atomic uint32_t *target =
        (_Atomic uint32_t *)(((uintptr_t)sink & repeat) | ((uintptr_t)score & ~repeat));
    atomic_store_explicit(target,
                          score_make(touch.tick, (uint32_t)min_u64(uses + touch.uses, MAX_USES)),
                          memory_order_relaxed);
}

/* A cache in which every probe misses. */
extern const struct table_cache empty_cache;

/* Returns the bucket in which ghosts.c remembers a hash's uses after its row is evicted. */
static inline uint64_t *ghost_bucket(const struct arena *arena, uint64_t hash)
{
    return &arena->memory.ghosts[(uint64_t)(uint32_t)hash * arena->ghost_buckets >> 32];
}

static inline void ghost_prefetch(const struct arena *arena, uint64_t hash)
{
    if (arena->ghost_buckets) prefetch(ghost_bucket(arena, hash));
}

#endif
