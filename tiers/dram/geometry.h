/* How a store's DRAM and PMEM budgets are divided: into the log's buffers, and into stripes of
 * pages and ghost entries. The geometry is fixed at open, so reading it needs no lock. */
#ifndef TIERS_DRAM_GEOMETRY_H
#define TIERS_DRAM_GEOMETRY_H

#include "policy/policy.h"

enum { MAX_STRIPE_BITS = 6, MAX_STRIPES = 1 << MAX_STRIPE_BITS };
#define MAX_CACHE_BYTES (UINT64_C(4000) << 30)

struct cache_geometry {
    uint32_t stripe_bits;
    uint32_t page_shift; /* A page has 1 << page_shift bytes. */
    /* The next six fields describe one stripe. */
    uint32_t dram_pages, pmem_pages;
    uint32_t widest_slab;              /* The most pages in a slab, unless one row needs more. */
    uint32_t dram_ghosts, pmem_ghosts; /* Ghost buckets, which only the larger tier has. */
    uint64_t pmem_stripe_bytes;
    uint64_t buffer_bytes; /* The DRAM set aside for the log's buffers. */
    bool persistent;       /* PMEM outlasts the process, so each slot has room for a checksum. */
};

/* PMEM's layout depends on its size alone, provided that dram is 0 or between a 16th of that size
 * and all of it. So a persistent tier stays warm when it is reopened with another dram. */
struct cache_geometry geometry_make(const embtier_store_options *options);

/* The memory that dram_share and pmem_share lend to one stripe's arena. */
struct arena_memory {
    uint8_t *dram, *pmem;
    /* For each page of persistent PMEM, the tag of the table whose slab starts there, or 0. */
    uint64_t *tags;
    uint64_t *ghosts;
};

#endif
