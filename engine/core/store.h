/* The store: the data that the engine's modules share. It declares no behaviour. What only one
 * module needs is behind a pointer to a struct of that module's own.
 *
 * A row is looked for in the GPU's cache, then in the host's cache (DRAM and PMEM), then in the log
 * on the SSD. A "record" is a copy of a row in the log, and the "key index" maps each key to its
 * current record. A cached row is "dirty" if the log lacks its content, and otherwise "clean". Keys
 * are divided by hash into "stripes", each with one lock for its part of the host's cache and of
 * the key indexes.
 *
 *   S1  A row in the host's cache is never older than its record. If it is clean, its record has
 *       the same content. If it is not marked as new, it has a record, which ssd_address finds
 *       exactly (B1).
 *   S2  A dirty row leaves the cache only as it enters the log, and its stripe stays locked
 *       throughout. */
#ifndef ENGINE_CORE_STORE_H
#define ENGINE_CORE_STORE_H

#include "engine/core/handle.h"
#include "engine/placement/placement.h"
#include "ops/ops.h"
#include "tiers/dram/dram.h"
#include "tiers/gpu/gpu.h"
#include "tiers/pmem/pmem.h"
#include "tiers/ssd/log.h"

_Static_assert((int)MAX_STRIPE_BITS <= (int)SSD_PARTITION_BITS, "a partition lies in one stripe");

struct counters {
#define COUNTER(name, help) _Atomic uint64_t name;
#define INTERNAL_COUNTER COUNTER
#include "engine/core/counters.def"
};

/* The GPU's cache, which engine/gpu runs in front of the host's tiers. */
struct gpu_stage {
    struct mutex lock; /* The TABLE_WRITE_LOCK of every table. */
    struct gpu gpu;
    struct gpu_prefetch *_Atomic prefetches; /* A list of buffers, which only grows. */
    _Atomic uint64_t prefetch_keys;          /* The keys in those that are in use. */
    _Atomic uint64_t rows, hits, admissions, demotions, ns;
};

struct embtier_store {
    /* These are fixed once the store is open. */
    embtier_store_options options;
    struct path directory;
    uint32_t fork_generation;
    bool opened;
    uint64_t version_id; /* The version that a reader has opened, or 0. */
    const struct policy *policy;
    const struct kernels *kernels; /* The row arithmetic for this CPU. */
    struct pool *pool;             /* The threads that share a large call. */
    struct cache_geometry geometry;
    uint32_t stripe_count;
    struct dram dram;
    struct pmem pmem;
    struct gpu_stage *gpu_stage; /* NULL with no GPU. */
    struct io *io;
    struct log *log; /* NULL with no directory. */
    struct prefetcher *prefetcher;
    struct durability *durability;
    struct hot_set *hot_set; /* NULL with no hot_set_path. */

    struct scratch_pool scratch;

    /* base/lock.h says what each lock is for, and gives their order. */
    struct mutex commit_lock, pack_lock, compact_lock, move_lock, state_lock;
    struct rwlock write_barrier, catalog_lock;

    /* The "listed" tables: those that are fully made and not dropped. Changing them needs
     * commit_lock and catalog_lock exclusively, so either lock is enough to read them. */
    embtier_table **tables;
    size_t table_count;
    /* Every table that is not yet freed, listed or not, newest first. Under commit_lock. */
    embtier_table *made;
    struct handles handles;

    /* The last commit. Only a readonly store keeps the manifest's bitmaps of live records. Changing
     * it needs commit_lock and state_lock. */
    struct manifest manifest;
    embtier_scan *scans;            /* The open ones. Under state_lock. */
    _Atomic bool changed;           /* A row, table or step has changed since the last commit. */
    _Atomic uint64_t export_epoch;  /* Counts the exports of a delta that have begun. */
    _Atomic uint64_t reserve_bytes; /* The disk space that is held back for a full disk. */
    _Atomic int64_t admitted_bytes; /* What writes may add before the disk is looked at again. */

    struct placement placement;
    struct counters counters;
};

#endif
