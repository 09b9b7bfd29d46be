/* The host cache: a write-back cache of rows in DRAM and PMEM. This module owns the cache's memory
 * layout, its hash index and the choice of victims. It does no I/O and takes no lock; the engine
 * decides when rows enter and leave, and writes dirty ones to the log.
 *
 * Each stripe has an arena: memory cut into equal pages, which the tables trade. A table's share of
 * an arena is its table_cache: slabs of row slots, and the pages of a hash index over them. A slab
 * is one page, or a run of several for wide rows. An arena's first pages are DRAM and the rest are
 * PMEM. One index covers both, so a lookup need not know which tier holds a row.
 *
 * types.h has the data structures and probe.h the inline hit path. Below, "shared" and "exclusive"
 * say how the caller must hold the stripe's lock. While a store opens or closes, no other thread
 * can reach it and no lock is needed.
 *
 *   K1  A table's index has room for every slot of its slabs, so an insert cannot fail.
 *   K2  A pinned row is neither picked as a victim nor moved.
 *   K3  A bucket's entries fill its first lanes, and every bucket between an entry and its home is
 *       full. So a probe stops at the first bucket that is not full.
 *   K4  A slab lies in one tier, and starts at a multiple of its length from that tier's start. */
#ifndef TIERS_DRAM_CACHE_H
#define TIERS_DRAM_CACHE_H

#include "base/error.h"
#include "tiers/dram/probe.h"

/* Returns where a row's checksum is kept, which exists only if the geometry is persistent. The
 * checksum moves with its row. Needs the lock shared to read it, and exclusive to write it. */
static inline uint64_t *cache_checksum(const struct table_cache *cache, uint32_t slot)
{
    return (uint64_t *)(cache_head(cache, slot) + 1);
}

/* Marks a row as newer than the log, or as clean, and keeps the counts. Needs the lock
 * exclusive. */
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

/* Pins the rows of a write in progress (K2). Few writes meet an eviction, so this only records the
 * array; the rows' heads are marked when something is about to pick or move rows. slots must last
 * until cache_pin(cache, NULL, 0), after which the writer clears each head's pinned bit.
 *
 * Needs the lock shared, which is enough because a table has one writer at a time. */
static inline void cache_pin(struct table_cache *cache, const uint32_t *slots, uint32_t count)
{
    cache->pinned_slots = slots;
    cache->pinned_count = count;
}

/* ---- The arena (arena.c) ---- */

/* The arena borrows memory, which must outlive it. Neither call needs the lock. */
embtier_status arena_init(struct arena *arena, const struct cache_geometry *geometry,
                          struct arena_memory memory);
void arena_free(struct arena *arena);

/* Returns whether DRAM has a free run of that many pages. Needs the lock exclusive. */
bool arena_has_dram(struct arena *arena, uint32_t pages);

/* Stops allocating DRAM pages, so that rows move to PMEM at a close. Needs the lock exclusive. */
void arena_retire_dram(struct arena *arena);

/* Returns the start of the run of that many pages that is cheapest to clear, or NO_PAGE if the
 * arena is too small for one. Needs the lock shared. */
uint32_t arena_emptiest_run(const struct arena *arena, uint32_t pages);
/* Frees a run by moving its rows and index pages elsewhere, and returns whether it succeeded. If it
 * fails because an unpinned slab has nowhere to go, blocker_out is that slab's first page;
 * otherwise it is NO_PAGE. Needs the lock exclusive. */
bool arena_clear_run(struct arena *arena, uint32_t start, uint32_t pages, uint32_t *blocker_out);

/* ---- Slabs (slabs.c) ---- */

/* Returns the layout of a slab for rows of that size. Needs no lock. */
struct slab_shape slab_shape(uint32_t row_bytes, const struct cache_geometry *geometry);
/* Makes an empty cache, which holds no page yet. Needs no lock. */
void cache_init(struct table_cache *cache, struct arena *arena, uint32_t row_bytes, void *owner,
                uint64_t tag);
/* Drops every row, even a dirty one, and frees all pages. Needs the lock exclusive. */
void cache_clear(struct table_cache *cache);

/* Returns the free pages that cache_grow needs, for a slab and the index. Needs the lock shared. */
uint32_t cache_growth_pages(const struct table_cache *cache);
/* Adds a slab, and grows the index to cover it (K1). Returns EMBTIER_FULL, with no message, if the
 * free pages are too few or too scattered. Needs the lock exclusive. */
embtier_status cache_grow(struct table_cache *cache);

/* The size of a cache that has grown, alone in its arena, until it can hold the given number of
 * rows or the arena is full. cache_filling only calculates it, and needs no lock. */
struct filling {
    uint64_t rows, dram_rows;
    uint32_t pages;
};
struct filling cache_filling(const struct cache_geometry *geometry, uint32_t row_bytes,
                             uint64_t rows);

/* cache_alloc_slot returns a slot that is pinned and not yet in the index; cache->free_slots must
 * not be 0. The caller passes it to cache_insert or cache_free_slot. A slab whose last slot is
 * freed goes back to the arena. Both need the lock exclusive. */
uint32_t cache_alloc_slot(struct table_cache *cache);
void cache_free_slot(struct table_cache *cache, uint32_t slot);
/* Indexes an allocated slot under a hash that is not cached. The row starts clean and unpinned,
 * with the uses of its ghost entry, if it has one. Needs the lock exclusive. */
void cache_insert(struct table_cache *cache, uint32_t slot, uint64_t hash, struct touch touch);
/* Drops a row, even a dirty one, and frees its slot. Needs the lock exclusive. */
void cache_erase(struct table_cache *cache, uint32_t slot);
/* Erases a victim that has been written back, counts the eviction, and leaves a ghost entry if the
 * policy uses them. Needs the lock exclusive. */
void cache_evict(struct table_cache *cache, uint32_t slot, const struct policy *policy);

/* Returns the first slot at or after the given one that holds a row, or NO_SLOT. Rows may be erased
 * between calls. Needs the lock shared. */
uint32_t cache_next_row(const struct table_cache *cache, uint32_t slot);

/* Frees a slab by moving its rows to the table's other slabs. Returns false, and moves nothing, if
 * those have too few free slots or a row is pinned. Needs the lock exclusive. */
bool cache_vacate(struct table_cache *cache, uint32_t page);
/* Moves a slab's rows to the arena's first free run, which is in DRAM if any is. Returns false if
 * there is no free run or a row is pinned. Needs the lock exclusive. */
bool cache_move_slab(struct table_cache *cache, uint32_t page);
/* Returns one of the table's slabs in a tier, chosen by salt, or NO_PAGE. Needs the lock shared. */
uint32_t cache_some_slab(const struct table_cache *cache, bool in_pmem, uint64_t salt);

/* Restoring the rows that an earlier open left in persistent PMEM takes three steps, each of which
 * needs the lock exclusive. First, claim each slab. A claim is ignored if the pages are taken, or
 * if no slab could start there (K4). */
void cache_claim_slab(struct table_cache *cache, uint32_t page);
/* Second, allocate an empty index. If the arena is too full for it, some claimed slabs are
 * freed. */
void cache_index_claims(struct table_cache *cache);
/* Third, visit every slot of the claimed slabs in order: a valid row is indexed, and any other slot
 * is freed. */
void cache_restore(struct table_cache *cache, uint32_t slot, bool valid);

/* Lists up to capacity dirty rows of the slab at that page, and returns their count. The caller
 * must clean them, or the next call lists them again. Needs the lock exclusive. */
size_t arena_dirty_rows(struct arena *arena, uint32_t page, uint32_t *slots_out, size_t capacity);

/* ---- The index (index.c) ---- */

/* Sizing, with the index at a load in percent: pages_hold returns the rows that fit in so many
 * pages, and pages_needed the pages that so many rows take. Neither needs a lock. */
uint64_t pages_hold(struct slab_shape shape, uint32_t page_shift, uint32_t pages, uint32_t load);
uint64_t pages_needed(struct slab_shape shape, uint32_t page_shift, uint64_t rows, uint32_t load);
/* Loads of the index, in percent of its entries: the one that it keeps while pages are plentiful,
 * the one that it is sized for in a full arena, and the highest allowed. */
enum { LOAD_ROOMY = 50, LOAD_FULL = 70, LOAD_LIMIT = 80 };

/* Rebuilds the index on that many pages. The arena must have the added pages free. Only growing can
 * fail. Needs the lock exclusive. */
embtier_status index_resize(struct table_cache *cache, uint32_t index_pages);
/* Shrinks an index that is too large for its slabs, and returns whether it did. Needs the lock
 * exclusive. */
bool index_trim(struct table_cache *cache);
/* Copies each row's score from the index to its head. Needs the lock exclusive. */
void index_save_scores(struct table_cache *cache);

/* Returns a page of this index that is in PMEM although indexes have less than their half of DRAM,
 * or NO_PAGE. Needs the lock shared. */
uint32_t index_page_to_promote(const struct table_cache *cache);
/* Moves a page of the index to a free page, which must exist. Needs the lock exclusive. */
void index_move_page(struct table_cache *cache, uint32_t from_page);

/* ---- Ghosts (ghosts.c) ---- */

/* Halves the uses in every ghost entry. Needs the lock exclusive. */
void ghosts_age(struct arena *arena);

/* ---- Victims (victims.c) ---- */

/* How to rank one table's rows, and which of them may not be evicted. */
struct victim_rules {
    const struct policy *policy;
    uint64_t tick, step;      /* The engine's clock, and the table's training step. */
    uint64_t protected_ticks; /* Rows idle for fewer ticks than this are protected. */
    uint32_t cacheful_ticks;  /* See struct usage. */
    bool clean_only; /* Dirty rows are protected, because they cannot be written back now. */
};

/* The rank of a row that may not be evicted. */
#define PROTECTED UINT64_MAX

/* Picks up to count victims, pins them, and returns how many. Fewer than count means that no other
 * row may be evicted. The caller evicts or unpins each. Needs the lock exclusive. */
size_t cache_pick_victims(struct table_cache *cache, const struct victim_rules *rules,
                          uint32_t *slots_out, size_t count);
/* Estimates from a sample the highest rank among the count coldest rows, or returns PROTECTED. The
 * result is for comparing tables, whose steps are unrelated, so it ignores steps. Needs the lock
 * exclusive. */
uint64_t cache_rank_of_coldest(struct table_cache *cache, const struct victim_rules *rules,
                               uint32_t count);

/* ---- Aging (aging.c). Each call needs the lock exclusive. ---- */

/* Halves every row's uses. */
void cache_age(struct table_cache *cache);
/* Estimates from a sample whether most of the often used rows have gone idle while others are being
 * reused, as happens when the hot set moves. */
bool cache_hot_rows_are_overdue(const struct table_cache *cache, const struct victim_rules *rules);
/* Leaves every row at most one use, so that old and new hot rows compete from a level start. */
void cache_forget_uses(struct table_cache *cache);

/* ---- Promotion (promotion.c) ---- */

/* Scans the next window of the index, and swaps its hottest PMEM rows with its coldest DRAM rows.
 * Returns the work done, in rows scanned. Needs the lock exclusive. */
uint32_t cache_promote(struct table_cache *cache, const struct victim_rules *rules);
/* Estimates the rank at which a table would gain or lose a slab of DRAM, for comparing tables. With
 * in_pmem, that is the lowest rank among a slab's worth of its hottest PMEM rows; without, the
 * highest among a slab's worth of its coldest DRAM rows. Returns 0 if the sample has no row of that
 * tier. Needs the lock shared. */
uint64_t cache_border_rank(const struct table_cache *cache, const struct victim_rules *rules,
                           bool in_pmem);

#endif
