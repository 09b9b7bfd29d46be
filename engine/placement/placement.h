/* Placement: which rows stay in the host's cache, and in which of its tiers.
 *
 * It owns the stripes, the clock by which rows age, eviction, the trading of pages between tables,
 * and promotion from PMEM to DRAM. It knows nothing of stores or of the log: dirty rows leave
 * through a callback. So the planner's simulation runs this same code over keys alone.
 *
 * All calls on a placement need its list of tables to hold still. In a store, CATALOG_LOCK does
 * that. */
#ifndef ENGINE_PLACEMENT_PLACEMENT_H
#define ENGINE_PLACEMENT_PLACEMENT_H

#include "base/lock.h"
#include "base/pool.h"
#include "tiers/dram/cache.h"

/* The top bits of a key's hash pick its stripe. Each has a lock and an equal share of the budget,
 * so that threads seldom wait for one another. */
struct stripe {
    struct rwlock lock;
    char padding[LINE_BYTES]; /* Readers write to the lock, and must not evict what they read. */
    struct arena arena;
    /* The tables to ask next for pages, and for pages of DRAM. Both go round the list. */
    uint32_t next_donor, next_dram_donor;
};

static inline uint32_t stripe_of(uint64_t hash, uint32_t stripe_count)
{
    return (uint32_t)((hash >> 32) * stripe_count >> 32);
}

/* The most rows in one call of write_back. */
enum { WRITE_BACK_ROWS = 64 };

struct table_placement;

struct placement {
    /* The owner sets these, and zeroes the rest, before placement_init. */
    const struct policy *policy;
    uint64_t budget_bytes;       /* DRAM and PMEM together. */
    bool spills;                 /* Rows may be evicted: there is a log, or this is a simulation. */
    struct pool *pool;           /* The threads that share a promotion pass, or NULL. */
    _Atomic uint64_t *evictions; /* The counter of evicted rows. */
    /* Makes these rows clean, with their stripe held exclusively. It and can_write_back are NULL if
     * no row is ever dirty. */
    embtier_status (*write_back)(struct table_cache *cache, const uint32_t *slots, size_t count);
    /* While this returns false, only clean rows of the table are evicted. */
    bool (*can_write_back)(const struct table_placement *table);

    bool promotes; /* There is both DRAM and PMEM. */
    struct stripe *stripes;
    uint32_t stripe_count;
    struct table_placement **tables;
    size_t table_count;
    uint64_t max_batch_total;

    char padding[LINE_BYTES];
    /* The keys given to calls so far. A tick, the policies' unit of time, is the clock shifted
     * right by clock_shift, so that a cacheful of keys is about as many ticks at any budget. */
    _Atomic uint64_t clock;
    uint32_t clock_shift;
};

/* The work that one table has done, or may do, in one stripe. The stripe's lock guards it. */
struct stripe_work {
    uint32_t evictions; /* Since the table last asked other tables for pages. */
    uint32_t awaited;   /* The free slots that rows on their way from the SSD will fill. */
    uint32_t swept;     /* The rows that promotion swept since the table last failed to win DRAM. */
    int64_t credit;     /* The rows that promotion may still sweep or move. */
    /* When, by the clock, the table last looked for a moved hot set, and what it saw. */
    uint64_t looked_at;
    bool was_overdue;
};

/* One table's share of a placement. It is the owner of each of its caches. */
struct table_placement {
    /* The owner sets these, and zeroes the rest, before table_placement_init. */
    struct placement *placement;
    struct table_cache *caches; /* One for each stripe. */
    const _Atomic uint64_t *step;
    uint64_t max_batch;
    uint32_t record_bytes;

    /* Rows that were looked up are protected from eviction until the table's next apply, so that it
     * need not read them again. These are their number, and the tick of the first. */
    _Atomic uint64_t protected_keys, protected_tick;
    /* Prefetched rows are protected until they are looked up. These are their number, and the ticks
     * of the last two prefetches. */
    _Atomic uint64_t prefetched_keys, prefetch_ticks[2];
    /* PMEM hits since the last promotion pass; they set its work budget. */
    _Atomic uint64_t pmem_hits;
    struct stripe_work work[MAX_STRIPES];
};

/* ---- Setting up (placement.c) ---- */

/* The caller then gives each stripe's arena its memory, by arena_init. It needs placement_free even
 * if it fails. */
embtier_status placement_init(struct placement *placement, const struct cache_geometry *geometry);
void placement_free(struct placement *placement);

/* tag names the table in persistent PMEM. */
void table_placement_init(struct table_placement *table, uint32_t row_bytes, uint64_t tag);
void table_placement_free(struct table_placement *table);
/* Both need every other call held off. Removing empties the table's caches, even if it was never
 * added. */
void placement_add_table(struct table_placement *table);
void placement_remove_table(struct table_placement *table);

/* ---- The clock (clock.c) ---- */

enum call_kind { CALL_WRITE, CALL_LOOKUP, CALL_PREFETCH };

/* Advances the clock for a call on one table, and returns what the call does to the scores of its
 * rows. Where no row can ever move, no scores are kept, and the tick is NO_TICK. It needs no lock.
 */
struct touch placement_begin_call(struct table_placement *table, size_t key_count,
                                  enum call_kind kind);

/* ---- Making room (rebalance.c) ---- */

/* Needs the cache's stripe exclusively. Frees up to wanted slots, and gives their number in
 * slots_out. Without may_evict it uses only memory that holds no row. */
embtier_status cache_reserve(struct table_cache *cache, size_t wanted, bool may_evict,
                             size_t *slots_out);
/* Does that for rows that are still being read. Until the next cache_reserve, other tables do not
 * take the slots for unused memory. */
void cache_reserve_ahead(struct table_cache *cache, size_t wanted);

/* ---- Promotion (promote.c) ---- */

/* If the table has had enough PMEM hits, moves its hot rows to DRAM and its cold ones to PMEM.
 * Returns the nanoseconds that this took, or 0. Call it after a call, with no stripe held. */
uint64_t placement_promote(struct table_placement *table);

#endif
