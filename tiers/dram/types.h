/* The host cache's data structures. */
#ifndef TIERS_DRAM_TYPES_H
#define TIERS_DRAM_TYPES_H

#include <stdatomic.h>

#include "base/bits.h"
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

#endif
