/* The caches over keys alone. A sample of one in N keys meets a store that is N times smaller in
 * rows, batches and time, so the engine's own code picks its victims as the whole store would. */
#ifndef ENGINE_SIMULATION_SIMULATION_H
#define ENGINE_SIMULATION_SIMULATION_H

#include "engine/placement/placement.h"
#include "tiers/gpu/gpu.h"

enum { MAX_SIMULATED_ROWS = 1 << 22 };

/* DRAM and PMEM: a placement of one stripe and one table. */
struct host_simulation {
    struct placement placement;
    struct table_placement table;
    struct table_cache cache;
    _Atomic uint64_t step, evictions;
    uint8_t *memory;
    size_t memory_bytes;
    bool changed; /* From the first write on, every row is taken to be dirty. */
};

struct gpu_simulation {
    struct gpu_head *heads;
    uint32_t sets;
    uint64_t real_slots, step;
    struct gpu_clock clock;
};

struct embtier_simulation {
    struct host_simulation host;
    struct gpu_simulation gpu;
    embtier_policy policy;
    uint64_t one_in;
    uint64_t
        remainder_keys; /* Those of earlier calls that made no whole key of the sample's clock. */
    uint64_t *hashes;   /* Room for a call: its hashes, then as many again. */
    size_t hash_capacity;
};

/* ---- host.c and gpu.c ----  A call adds to counts, and may reorder or overwrite its hashes. */

/* Its budgets and batch are the sample's, and the rows those that each tier is to hold. */
embtier_status host_simulation_open(struct host_simulation *host,
                                    const embtier_store_options *options, uint64_t dram_rows,
                                    uint64_t pmem_rows, uint64_t ghost_buckets,
                                    uint32_t record_bytes);
void host_simulation_close(struct host_simulation *host);
/* ticking_keys is how far the call moves the clock. */
embtier_status host_simulate(struct host_simulation *host, uint64_t *hashes, size_t count,
                             size_t clock_keys, enum call_kind kind, embtier_simulated *counts);

/* These leave the misses at the front of hashes, and give how many they are. A lookup also lists
 * the dirty rows that it evicted, at most one for each miss. */
size_t gpu_simulate_lookup(struct gpu_simulation *gpu, embtier_policy policy, uint64_t *hashes,
                           size_t count, size_t call_keys, uint64_t *evicted_out,
                           size_t *evicted_count_out);
size_t gpu_simulate_apply(struct gpu_simulation *gpu, uint64_t *hashes, size_t count);

#endif
