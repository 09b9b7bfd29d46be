/* One stripe's host cache. Its memory is cut into equal pages, which tables trade. A table's share
 * is a part: slabs of rows, and the pages of an index over them. A slab is one page, or a run of
 * several for wide rows. The first pages are DRAM and the rest PMEM, under the one index, so only
 * promotion cares which tier a row is in.
 *
 * The caller holds the stripe's lock. Shared is enough to find, touch and read rows, and for the
 * table's one writer to pin them; all else needs it exclusive.
 *
 *   K1  A part's index has room for every slot of its slabs, so an insert cannot fail.
 *   K2  A pinned row is neither picked as a victim nor moved.
 *   K3  A bucket's entries stand at its front, and a probe stops at the first that is not full.
 *   K4  A slab lies in one tier, and starts at a multiple of its length from that tier's start. */
#ifndef TIERS_DRAM_CACHE_H
#define TIERS_DRAM_CACHE_H

#include <stdatomic.h>

#include "base/error.h"
#include "base/memory.h"
#include "tiers/dram/geometry.h"

/* A slot is a slab's first page in the high half, and the row's place in it in the low half. */
#define NO_SLOT UINT32_MAX
#define MAX_TIMESTAMP ((UINT64_C(1) << 56) - 1)
enum { NO_PAGE = UINT16_MAX, LANES = 4, MAX_USES = 255 };

/* One cache line. A score is the tick of the last use, above 8 bits of uses. */
struct bucket {
    uint64_t hashes[LANES];
    uint32_t slots[LANES];
    _Atomic uint32_t scores[LANES];
};

struct row_head {
    uint64_t hash;
    uint64_t timestamp : 56, indexed : 1, dirty : 1, pinned : 1;
    uint32_t count;
    union {
        uint32_t next_free;   /* In a free slot: the next position in the slab's free list. */
        uint32_t saved_score; /* The row's score, while the index is rebuilt or the store closed. */
    };
};

enum page_use { PAGE_FREE, PAGE_SLAB, PAGE_SLAB_TAIL, PAGE_INDEX, PAGE_FENCED };

struct page {
    struct table_cache *owner;
    uint64_t dirty_spans; /* A bit for each 64th of the slab that may hold a dirty row. */
    uint16_t used, fresh; /* Places in use; and the first that never was. */
    uint16_t free_list;
    uint16_t previous, next; /* Among the owner's slabs that have room. */
    uint8_t use;
};

struct arena {
    struct cache_geometry geometry;
    struct arena_memory memory;
    uint32_t page_count, free_pages, first_free;
    uint32_t first_usable; /* Past DRAM, once that is retired. */
    uint32_t dram_index_pages;
    uint32_t ghost_buckets; /* 0 until the first eviction. */
    struct page *pages;
    uint64_t rows, dirty_rows;
    uint64_t aged_at; /* By the engine's clock. */
    /* Rows that moved: to DRAM from PMEM, the reverse, in from the log, and out of each tier. */
    uint64_t promotions, demotions, admissions, dram_evictions, pmem_evictions;
};

/* A slab holds pairs: a row, its head, the next row's head, that row. So a write finds a head on
 * its row's page, while rows of whole cache lines still start on one, and a lookup reads no head.
 */
struct slab_shape {
    uint32_t slot_bytes, head_bytes; /* The first includes the second. */
    uint32_t pages, rows, span_shift;
};

struct table_cache {
    /* With no pages, page 0 is one empty bucket, so that a probe needs no test for that. */
    uint8_t *const *index_pages;
    uint32_t index_page_count;
    uint32_t bucket_offset_mask; /* Of a bucket's offset in its page. */
    uint64_t multiplier;         /* It is odd, and sets the order of the index. */
    /* Where page 0 would be, if it lay with the pages of DRAM and with those of PMEM. */
    uintptr_t origins[2];
    uint32_t page_shift, dram_pages;
    struct slab_shape shape;
    uint32_t bucket_count;
    uint8_t **own_index_pages;
    /* Rows that are pinned, though their heads do not say so yet: see cache_pin. */
    const uint32_t *pinned_slots;
    uint32_t pinned_count;
    struct arena *arena;
    void *owner;  /* For the engine to find the table. */
    uint64_t tag; /* For a later open to find it. */
    uint32_t row_bytes;
    uint32_t slab_count, dram_slabs;
    uint32_t rows, dirty_rows, free_slots;
    uint64_t insertions;
    uint32_t hand;     /* The bucket where sampling goes on. */
    uint32_t turnover; /* The engine's count of evictions since this part last bid for a slab. */
    uint32_t promotion_hand;
    uint32_t swept; /* The engine's count of rows swept since this part last lost a bid for DRAM. */
    int64_t credit; /* And of those that it may sweep or move now. */
    uint16_t open_slab;
    bool had_extreme_row; /* The engine sets this for O3. */
};

static inline struct bucket *cache_bucket(const struct table_cache *cache, uint32_t number)
{
    uint64_t offset = (uint64_t)number * sizeof(struct bucket);
    return (struct bucket *)(cache->index_pages[offset >> cache->page_shift] +
                             (offset & cache->bucket_offset_mask));
}

/* The top bits of a hash pick the stripe. Of its product with the multiplier, the low half picks
 * the page, and the bits above that the bucket. With the product inside the cast, GCC would
 * multiply twice. */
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

static inline struct bucket *cache_home_bucket(const struct table_cache *cache, uint64_t hash)
{
    return (struct bucket *)(cache->index_pages[home_page(cache, hash)] + home_offset(cache, hash));
}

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

/* Only if the geometry is persistent. It moves with its row. */
static inline uint64_t *cache_checksum(const struct table_cache *cache, uint32_t slot)
{
    return (uint64_t *)(cache_head(cache, slot) + 1);
}

/* The first lane that holds the hash, or LANES. An empty lane may match too, but by K3 only where
 * the hash is absent. It has no branch: which lane matches cannot be predicted. */
static inline unsigned bucket_match(const struct bucket *bucket, uint64_t hash)
{
    unsigned matches = 1U << LANES;
    for (unsigned lane = 0; lane < LANES; lane++)
        matches |= (unsigned)(bucket->hashes[lane] == hash) << lane;
    return (unsigned)__builtin_ctz(matches);
}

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

/* What a call does to the scores of the rows that it finds. A training step counts as one use, so a
 * prefetch, and an apply after a lookup, add none. */
struct touch {
    uint64_t tick;
    uint32_t uses;
};
#define NO_TICK UINT64_MAX

/* It counts once a tick. Lookups race here under a shared lock, and a lost count is harmless.
 * A repeat is stored to sink instead, so that a hot key's line does not bounce between cores. */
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

static inline void cache_set_dirty(struct table_cache *cache, uint32_t slot, bool dirty)
{
    struct row_head *head = cache_head(cache, slot);
    if (head->dirty == dirty) return;
    head->dirty = dirty;
    cache->dirty_rows += dirty ? 1 : UINT32_MAX;
    cache->arena->dirty_rows += dirty ? 1 : UINT64_MAX;
    if (dirty)
        bit_set(&cache->arena->pages[slot >> 16].dirty_spans,
                (slot & 0xFFFF) >> cache->shape.span_shift);
}

/* Pin the rows of a write under way. Few writes meet an eviction, so the heads are marked only when
 * someone is about to pick or move rows. slots must last until cache_pin(part, NULL, 0); then the
 * writer clears each head's mark. */
static inline void cache_pin(struct table_cache *cache, const uint32_t *slots, uint32_t count)
{
    cache->pinned_slots = slots;
    cache->pinned_count = count;
}

static inline void cache_mark_pins(struct table_cache *cache)
{
    for (uint32_t i = 0; i < cache->pinned_count; i++)
        cache_head(cache, cache->pinned_slots[i])->pinned = true;
    cache->pinned_count = 0;
}

/* ---- Pages (pages.c) ---- */

embtier_status arena_init(struct arena *arena, const struct cache_geometry *geometry,
                          struct arena_memory memory);
void arena_free(struct arena *arena);

/* K4: the first free run from that page on, or NO_PAGE. */
uint32_t arena_find_free_run(struct arena *arena, uint32_t from, uint32_t pages);

static inline bool arena_has_dram(struct arena *arena, uint32_t pages)
{
    return arena_find_free_run(arena, 0, pages) < arena->geometry.dram_pages;
}

void arena_occupy(struct arena *arena, uint32_t page, struct table_cache *owner, enum page_use use);
/* For a page of index. One must be free. */
uint32_t arena_alloc_index_page(struct arena *arena, struct table_cache *owner);
void arena_release_page(struct arena *arena, uint32_t page);
/* Whether indexes have less than their half of DRAM. Past that, pages go to PMEM. */
bool arena_wants_index_in_dram(const struct arena *arena);
/* From now on no page of DRAM is given out. */
void arena_retire_dram(struct arena *arena);

/* The run that is cheapest to clear, or NO_PAGE. */
uint32_t arena_emptiest_run(const struct arena *arena, uint32_t pages);
/* Move rows and index pages until that run is free. If a slab is in the way and has nowhere to go,
 * give false and its first page; else blocker_out is NO_PAGE. */
bool arena_clear_run(struct arena *arena, uint32_t start, uint32_t pages, uint32_t *blocker_out);

/* ---- Slabs (slabs.c) ---- */

struct slab_shape slab_shape(uint32_t row_bytes, const struct cache_geometry *geometry);
void cache_init(struct table_cache *cache, struct arena *arena, uint32_t row_bytes, void *owner,
                uint64_t tag);
/* Forget every row, and give back all pages. */
void cache_clear(struct table_cache *cache);

/* The free pages that cache_grow needs: a slab, and any more pages of index. */
uint32_t cache_growth_pages(const struct table_cache *cache);
/* Add a slab. Gives EMBTIER_FULL, with no message, if the free pages are too few or too scattered.
 */
embtier_status cache_grow(struct table_cache *cache);

/* Where one part stands when it has grown, alone in its cache, to hold that many rows or as many as
 * it can. */
struct filling {
    uint64_t rows, dram_rows;
    uint32_t pages;
};
struct filling cache_filling(const struct cache_geometry *geometry, uint32_t row_bytes,
                             uint64_t rows);

/* Take a free slot, pinned and not yet in the index. Then insert it or give it back. */
uint32_t cache_alloc_slot(struct table_cache *cache);
void cache_free_slot(struct table_cache *cache, uint32_t slot);
/* The row starts clean and unpinned, with any uses that the cache remembers. */
void cache_insert(struct table_cache *cache, uint32_t slot, uint64_t hash, struct touch touch);
void cache_erase(struct table_cache *cache, uint32_t slot);
/* Erase a row to make room. */
void cache_evict(struct table_cache *cache, uint32_t slot, const struct policy *policy);

/* The first slot from that one on which holds a row, or NO_SLOT. Rows may be erased between calls.
 */
uint32_t cache_next_row(const struct table_cache *cache, uint32_t slot);

bool cache_has_pins(struct table_cache *cache, uint32_t page);
/* Give up a slab by moving its rows to the part's other slabs. False if they lack the room or one
 * is pinned. */
bool cache_vacate(struct table_cache *cache, uint32_t page);
/* The same, into the first free run. */
bool cache_move_slab(struct table_cache *cache, uint32_t page);
/* Move a row to a free slot, or exchange it with one in the other tier. */
void cache_move(struct table_cache *cache, uint32_t slot);
void cache_swap(struct table_cache *cache, uint32_t slot, uint32_t other);
/* One of the part's slabs in that tier, chosen by salt; or NO_PAGE. */
uint32_t cache_some_slab(const struct table_cache *cache, bool in_pmem, uint64_t salt);

/* To take over what an earlier open left: claim its slabs, give them an index, then restore every
 * slot of those slabs in order. A claim is passed over if no slab could lie there. */
void cache_claim_slab(struct table_cache *cache, uint32_t page);
/* It gives up as many of them as the index needs. */
void cache_index_claims(struct table_cache *cache);
void cache_restore(struct table_cache *cache, uint32_t slot, bool valid);

/* Give up to capacity dirty rows of one slab, or 0 if it has none. They must be cleaned before the
 * next call. */
size_t arena_dirty_rows(struct arena *arena, uint32_t page, uint32_t *slots_out, size_t capacity);

/* ---- The index (index.c) ---- */

/* How many rows that many pages hold, with their index, at a load in percent; and the reverse. */
uint64_t pages_hold(struct slab_shape shape, uint32_t page_shift, uint32_t pages, uint32_t load);
uint64_t pages_needed(struct slab_shape shape, uint32_t page_shift, uint64_t rows, uint32_t load);
enum { LOAD_ROOMY = 50, LOAD_FULL = 70, LOAD_LIMIT = 80 };

/* A part with no rows. */
extern const struct table_cache empty_cache;

/* The pages that the index should have before the part adds a slab. */
uint32_t index_wanted_pages(const struct table_cache *cache);
/* The pages must be free. Only growing can fail. */
embtier_status index_resize(struct table_cache *cache, uint32_t index_pages);
/* Shrink an index that has room to spare. Gives whether it did. */
bool index_trim(struct table_cache *cache);
/* The row's head must say that it is indexed. The index may be rebuilt, so no entry stays valid. */
void index_insert(struct table_cache *cache, uint64_t hash, uint32_t slot, uint32_t score);
void index_erase(struct table_cache *cache, struct entry entry);

/* An empty index for the claimed slabs. False if there is no room for it. */
bool index_build(struct table_cache *cache);
/* Copy each score to its row's head. */
void index_save_scores(struct table_cache *cache);

/* The page of a page that is in PMEM and should not be, or NO_PAGE. */
uint32_t index_page_to_promote(const struct table_cache *cache);
void index_move_page(struct table_cache *cache, uint32_t from_page);

/* ---- Ghosts (ghosts.c) ---- */

static inline uint64_t *ghost_bucket(const struct arena *arena, uint64_t hash)
{
    return &arena->memory.ghosts[(uint64_t)(uint32_t)hash * arena->ghost_buckets >> 32];
}

static inline void ghost_prefetch(const struct arena *arena, uint64_t hash)
{
    if (arena->ghost_buckets) prefetch(ghost_bucket(arena, hash));
}

void ghost_add(struct arena *arena, uint64_t hash, uint32_t uses);
/* Forget a hash, and give its uses or 0. */
uint32_t ghost_remove(struct arena *arena, uint64_t hash);
void ghosts_age(struct arena *arena);

/* ---- Victims (victims.c) ---- */

struct victim_rules {
    const struct policy *policy;
    uint64_t tick, step;
    uint64_t protected_ticks; /* Rows idle for fewer ticks than this are spared. */
    uint32_t cacheful_ticks;
    bool clean_only;
};

#define PROTECTED UINT64_MAX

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

/* Pick up to count victims and pin them. Fewer means that no more rows may leave. */
size_t cache_pick_victims(struct table_cache *cache, const struct victim_rules *rules,
                          uint32_t *slots_out, size_t count);
/* An estimate of the rank of the warmest among the count coldest rows; or PROTECTED. It is
 * for comparing tables, so it leaves out their steps. */
uint64_t cache_rank_of_coldest(struct table_cache *cache, const struct victim_rules *rules,
                               uint32_t count);
/* Halve every row's uses. */
void cache_age(struct table_cache *cache);

/* ---- Promotion (promotion.c) ---- */

/* Put the next window of rows in the tiers that their ranks deserve. Gives the rows swept. */
uint32_t cache_promote(struct table_cache *cache, const struct victim_rules *rules);
/* An estimate of the rank of the worst among the best slab's worth in PMEM, or of the best among
 * the worst slab's worth in DRAM; 0 if it saw no such row. It is for comparing tables. */
uint64_t cache_border_rank(const struct table_cache *cache, const struct victim_rules *rules,
                           bool in_pmem);

#endif
