/* The planner's simulation of the caches, which tracks keys and holds no rows. A sample of one key
 * in N runs against a store that is N times smaller in rows, batches and time, so the engine's own
 * code picks the victims, and moves memory between tables, as it would in the full store.
 *
 * One thread uses a simulation at a time. The caller needs no lock. */
#ifndef ENGINE_SIMULATION_SIMULATION_H
#define ENGINE_SIMULATION_SIMULATION_H

#include "engine/engine.h"
#include "engine/gpu/gpu_stage.h"
#include "engine/placement/placement.h"
#include "tiers/gpu/gpu.h"

enum { MAX_SIMULATED_ROWS = 1 << 22 };

/* A table's part of a step of a call. */
struct simulated_keys {
    uint64_t *hashes;
    size_t count;
    size_t clock_keys; /* How far the step moves the host's clock. */
};

struct simulated_table {
    uint64_t max_rows; /* A cache of this many sampled rows behaves as any larger one. */
    _Atomic uint64_t step;
    embtier_simulated *counts; /* Its entry in those of the simulation. */

    struct table_placement placement;
    struct table_cache cache;
    bool changed; /* After the first write, every evicted row counts as dirty. */
    struct touch touch;
    uint64_t remainder_keys; /* Keys of earlier calls, fewer than one_in, not yet on the clock. */

    struct gpu_head *gpu_heads;
    uint32_t gpu_sets;
    uint64_t gpu_missed; /* Since the last review of its share, and scaled up to all keys. */
    struct gpu_clock gpu_clock;
    struct gpu_use gpu_use;

    /* The keys of this call that no tier has served yet, and the dirty rows that left the GPU. */
    struct simulated_keys keys, evicted;
};

struct embtier_simulation {
    embtier_policy policy;
    uint64_t one_in;
    struct simulated_table *tables;
    embtier_simulated *counts; /* For each table, the outcome of this call. */
    size_t table_count;
    uint64_t *hashes; /* A call's hashes, and as many entries for the GPU's victims. */
    size_t hash_capacity;

    /* DRAM and PMEM are a placement of one stripe. */
    struct placement placement;
    _Atomic uint64_t evictions;
    uint8_t *memory;
    size_t memory_bytes;

    uint64_t gpu_bytes;
    struct gpu_share *gpu_shares; /* Those of the full store, or NULL if it has no GPU. */
};

static inline uint64_t divide_nearest(uint64_t count, uint64_t one_in)
{
    return (count + one_in / 2) / one_in;
}

/* ---- host.c and gpu.c. Each is to be closed even if its open fails. ---- */

embtier_status host_simulation_open(embtier_simulation *simulation,
                                    const struct planned_store *store, bool batches_fit);
void host_simulation_close(embtier_simulation *simulation);
/* Simulates a call of each table's keys, and adds to its counts. It may reorder the hashes. */
embtier_status host_simulate(embtier_simulation *simulation, enum call_kind kind);
/* Stores the rows that left the GPU. */
embtier_status host_simulate_puts(embtier_simulation *simulation);

embtier_status gpu_simulation_open(embtier_simulation *simulation,
                                   const struct planned_store *store, bool batches_fit);
void gpu_simulation_close(embtier_simulation *simulation);
/* Reduces each table's keys to the misses, and lists the dirty rows that those evict. */
embtier_status gpu_simulate(embtier_simulation *simulation, const size_t *call_keys, bool applies);

#endif
