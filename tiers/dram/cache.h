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

#include "base/error.h"
#include "tiers/dram/probe.h"

/* Only if the geometry is persistent. It moves with its row. */
static inline uint64_t *cache_checksum(const struct table_cache *cache, uint32_t slot)
{
    return (uint64_t *)(cache_head(cache, slot) + 1);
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

/* ---- Pages (pages.c) ---- */

embtier_status arena_init(struct arena *arena, const struct cache_geometry *geometry,
                          struct arena_memory memory);
void arena_free(struct arena *arena);

bool arena_has_dram(struct arena *arena, uint32_t pages);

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

/* Give up a slab by moving its rows to the part's other slabs. False if they lack the room or one
 * is pinned. */
bool cache_vacate(struct table_cache *cache, uint32_t page);
/* The same, into the first free run. */
bool cache_move_slab(struct table_cache *cache, uint32_t page);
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

/* The pages must be free. Only growing can fail. */
embtier_status index_resize(struct table_cache *cache, uint32_t index_pages);
/* Shrink an index that has room to spare. Gives whether it did. */
bool index_trim(struct table_cache *cache);
/* Copy each score to its row's head. */
void index_save_scores(struct table_cache *cache);

/* The page of a page that is in PMEM and should not be, or NO_PAGE. */
uint32_t index_page_to_promote(const struct table_cache *cache);
void index_move_page(struct table_cache *cache, uint32_t from_page);

/* ---- Ghosts (ghosts.c) ---- */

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
