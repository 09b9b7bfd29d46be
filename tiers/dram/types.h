/* The host cache's data structures. cache.h explains how they fit together. The stripe's lock
 * guards all of them, except that lookups update scores while they hold it shared. */
#ifndef TIERS_DRAM_TYPES_H
#define TIERS_DRAM_TYPES_H

#include <stdatomic.h>

#include "base/bits.h"
#include "tiers/dram/geometry.h"

/* A slot number has its slab's first page in the high 16 bits, and its position within that slab in
 * the low 16. */
#define NO_SLOT UINT32_MAX
#define MAX_TIMESTAMP ((UINT64_C(1) << 56) - 1)
enum { NO_PAGE = UINT16_MAX, LANES = 4, MAX_USES = 255 };

/* One cache line of the index, with an entry in each of its lanes. An empty lane has NO_SLOT. A
 * score has the tick of the row's last use in its high 24 bits, and the row's uses in its low 8. */
struct bucket {
    uint64_t hashes[LANES];
    uint32_t slots[LANES];
    _Atomic uint32_t scores[LANES];
};

/* The metadata that is stored beside each row. The hash is invertible, so it stands for the key. */
struct row_head {
    uint64_t hash;
    /* A free slot is not indexed. A new row is a dirty one whose key has no record yet. */
    uint64_t timestamp : 56, indexed : 1, dirty : 1, pinned : 1, is_new : 1;
    uint32_t count;
    union {
        uint32_t next_free;   /* In a free slot: the next position in the slab's free list. */
        uint32_t saved_score; /* The row's score, while the index is rebuilt or the store closed. */
    };
};

/* A slab's first page is PAGE_SLAB, and its others are PAGE_SLAB_TAIL. A fenced page is unused but
 * may not be allocated, because its run is being cleared or DRAM is retired. */
enum page_use { PAGE_FREE, PAGE_SLAB, PAGE_SLAB_TAIL, PAGE_INDEX, PAGE_FENCED };

/* A page's descriptor. Only owner and use apply to a page that does not start a slab. */
struct page {
    struct table_cache *owner;
    uint64_t dirty_spans; /* A bit for each 64th of the slab that may hold a dirty row. */
    uint16_t used, fresh; /* The slots in use, and the first position that was never allocated. */
    uint16_t free_list;   /* The position of the slot freed last; see row_head.next_free. */
    uint16_t previous, next; /* Links in the owner's list of slabs that have a free slot. */
    uint8_t use;             /* An enum page_use. */
};

/* One stripe's pages, which the caches of all tables share. */
struct arena {
    struct cache_geometry geometry;
    struct arena_memory memory;
    uint32_t page_count, free_pages, first_free; /* No page before first_free is free. */
    uint32_t first_usable; /* 0, or the first PMEM page once DRAM is retired. */
    uint32_t dram_index_pages;
    uint32_t ghost_buckets; /* 0 until the first eviction. */
    struct page *pages;
    uint64_t rows, dirty_rows;
    /* It rises whenever a row leaves its slot, so slots that were found while it had some value
     * stay valid as long as it has. It may be read without the lock. */
    _Atomic uint64_t departures;
    uint64_t aged_at; /* When uses were last halved, by the engine's clock. */
    /* Counts of rows moved: from PMEM to DRAM, from DRAM to PMEM, from the log into the cache, and
     * out of each tier. */
    uint64_t promotions, demotions, admissions, dram_evictions, pmem_evictions;
};

/* A slab's slots are laid out in pairs: a row, its head, the next row's head, then that row. So a
 * write finds the head next to its row, while rows that are a whole number of cache lines stay
 * aligned, and a lookup loads no head. */
struct slab_shape {
    uint32_t slot_bytes, head_bytes;  /* slot_bytes includes head_bytes. */
    uint32_t pages, rows, span_shift; /* A bit of dirty_spans covers 1 << span_shift slots. */
};

/* One table's rows in one stripe. The fields that a lookup reads come first. */
struct table_cache {
    /* An index with no pages points at one shared empty bucket, so probes need no special case. */
    uint8_t *const *index_pages;
    uint32_t index_page_count;
    uint32_t bucket_offset_mask; /* Selects a bucket's byte offset within its page. */
    uint64_t multiplier;         /* An odd number that maps hashes to buckets. */
    /* For DRAM and PMEM, the address to which a page's number, times the page size, is added. */
    uintptr_t origins[2];
    uint32_t page_shift, dram_pages;
    struct slab_shape shape;
    uint32_t bucket_count;
    uint8_t **own_index_pages; /* The array behind index_pages, from malloc. */
    /* Rows that are pinned, though their heads do not say so yet: see cache_pin. */
    const uint32_t *pinned_slots;
    uint32_t pinned_count;
    struct arena *arena;
    void *owner;  /* The engine's struct for the table. */
    uint64_t tag; /* Marks this table's slabs in persistent PMEM, for a later open. */
    uint32_t row_bytes;
    uint32_t slab_count, dram_slabs;
    uint32_t rows, dirty_rows, free_slots;
    uint32_t expected_rows; /* If it is not 0, the index grows to hold that many in one step. */
    /* Rows inserted so far. A caller compares it to see whether any came while it held no lock. */
    uint64_t insertions;
    uint32_t hand; /* The bucket at which the search for victims resumes. */

    uint32_t promotion_hand; /* The bucket at which the next promotion window starts. */

    uint16_t open_slab; /* The first of the slabs that have a free slot, or NO_PAGE. */
};

#endif
