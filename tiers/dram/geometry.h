/* How a store's budgets are cut into the log's buffers and each stripe's cache. */
#ifndef TIERS_DRAM_GEOMETRY_H
#define TIERS_DRAM_GEOMETRY_H

#include "policy/policy.h"

enum { MAX_STRIPE_BITS = 6, MAX_STRIPES = 1 << MAX_STRIPE_BITS };
#define MAX_CACHE_BYTES (UINT64_C(4000) << 30)

struct cache_geometry {
    uint32_t stripe_bits;
    uint32_t page_shift; /* A cache trades pages of 1 << page_shift bytes. */
    /* In each stripe: */
    uint32_t dram_pages, pmem_pages;
    uint32_t widest_slab;              /* In pages, unless one row needs more. */
    uint32_t dram_ghosts, pmem_ghosts; /* Buckets. Only the larger tier has any. */
    uint64_t pmem_stripe_bytes;
    uint64_t buffer_bytes;
    bool persistent; /* Each row has room for a seal, since PMEM outlasts the process. */
};

/* So that a persistent tier stays warm, PMEM's layout follows from its size alone, as long as dram
 * is 0 or from a 16th of that size up to it. */
struct cache_geometry geometry_make(const embtier_store_options *options);

/* What a stripe's cache is given. */
struct arena_memory {
    uint8_t *dram, *pmem;
    uint64_t *tags; /* For each page of PMEM: the table whose slab begins there, or 0. */
    uint64_t *ghosts;
};

#endif
