/* How a store's budgets are cut into the log's buffers and each shard's cache. */
#ifndef TIERS_CACHE_PLAN_H
#define TIERS_CACHE_PLAN_H

#include "policy/policy.h"

enum { MAX_SHARD_BITS = 6, MAX_SHARDS = 1 << MAX_SHARD_BITS };
#define MAX_CACHE_BYTES (UINT64_C(4000) << 30)

struct plan {
    uint32_t shard_bits;
    uint32_t unit_shift; /* A cache trades units of 1 << unit_shift bytes. */
    /* In each shard: */
    uint32_t dram_units, pmem_units;
    uint32_t widest_slab;              /* In units, unless one row needs more. */
    uint32_t dram_ghosts, pmem_ghosts; /* Buckets. Only the larger tier has any. */
    uint64_t pmem_shard_bytes;
    uint64_t buffer_bytes;
    bool sealed; /* Each row has room for a seal, since PMEM outlasts the process. */
};

/* So that a persistent tier stays warm, PMEM's layout follows from its size alone, as long as dram
 * is 0 or from a 16th of that size up to it. */
struct plan plan_make(const embtier_store_options *options);

/* What a shard's cache is given. */
struct cache_memory {
    uint8_t *dram, *pmem;
    uint64_t *tags; /* For each unit of PMEM: the table whose slab begins there, or 0. */
    uint64_t *ghosts;
};

#endif
