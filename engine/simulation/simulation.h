/* The planner's simulation of the caches, which tracks keys and holds no rows. A sample of one key
 * in N runs against a store that is N times smaller in rows, batches and time, so the engine's own
 * code picks the victims that it would in the full store.
 *
 * One thread uses a simulation at a time. The caller needs no lock. */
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
    bool changed; /* After the first write, every evicted row counts as dirty. */
};

struct gpu_simulation {
    struct gpu_head *heads;
    uint32_t sets;
    uint64_t real_slots, step; /* real_slots is the full store's, and sets the clock's rate. */
    struct gpu_clock clock;
};

struct embtier_simulation {
    struct host_simulation host;
    struct gpu_simulation gpu;
    embtier_policy policy;
    uint64_t one_in;
    uint64_t remainder_keys; /* Keys of earlier calls, fewer than one_in, not yet on the clock. */
    uint64_t *hashes;        /* A call's hashes, and then as many entries for the GPU's victims. */
    size_t hash_capacity;
};

/* ---- host.c and gpu.c. A call may reorder or overwrite its hashes. ---- */

/* The budgets and max_batch in options are already scaled to the sample. dram_rows and pmem_rows
 * are what each tier is to hold. Call host_simulation_close even if this fails. */
embtier_status host_simulation_open(struct host_simulation *host,
                                    const embtier_store_options *options, uint64_t dram_rows,
                                    uint64_t pmem_rows, uint64_t ghost_buckets,
                                    uint32_t record_bytes);
void host_simulation_close(struct host_simulation *host);
/* Simulates one call, and adds its results to counts. clock_keys is how far it moves the clock. */
embtier_status host_simulate(struct host_simulation *host, uint64_t *hashes, size_t count,
                             size_t clock_keys, enum call_kind kind, embtier_simulated *counts);

/* Both leave the misses at the front of hashes, and return their number. A lookup also appends the
 * dirty rows that it evicts to evicted_out, at most one for each miss. */
size_t gpu_simulate_lookup(struct gpu_simulation *gpu, embtier_policy policy, uint64_t *hashes,
                           size_t count, size_t call_keys, uint64_t *evicted_out,
                           size_t *evicted_count_out);
size_t gpu_simulate_apply(struct gpu_simulation *gpu, uint64_t *hashes, size_t count);

#endif
