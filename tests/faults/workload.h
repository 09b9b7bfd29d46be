/* The run that every fault is tried on: a seeded script of calls on a simulated disk, beside a
 * model of what each file of that disk must hold. */
#ifndef FAULTS_WORKLOAD_H
#define FAULTS_WORKLOAD_H

#include "disk.h"
#include "model/mirror.h"
#include "pmem_file.h"

/* Each path has a parent of its own, so that no sync of a directory stands in for another. The
 * library has to make the directories named "new". */
#define STORE_PATH "/a/new/store"
#define SNAPSHOT_PATH "/b/new/snapshot"
#define DELTA_PATH "/c/delta"
#define REPLICA_PATH "/d/replica"
#define SHARD_PATH "/e/new/shard"

enum step {
    STEP_OPEN,
    STEP_CREATE,
    STEP_DROP,
    STEP_FILL, /* Upserts more rows than the cache holds. */
    STEP_UPSERT,
    STEP_APPLY,
    STEP_REMOVE,
    STEP_LOOKUP,
    /* The model's driver draws the arguments of the steps from here to STEP_WARM_START. */
    STEP_TRAIN, /* Many features at once, on all tables. */
    STEP_INSERT,
    STEP_RESTRICT,
    STEP_EXPIRE,
    STEP_REMOVE_SMALL,
    STEP_SET_STEP,
    STEP_LOAD_PACKED, /* embtier_load, on every table. */
    STEP_WARM_START,
    STEP_LOAD, /* A call of a bulk load: half of its keys are new. */
    STEP_SCAN,
    STEP_COMMIT,
    STEP_COMPACT,
    STEP_PACK,
    STEP_CLOSE,
    STEP_ABANDON,
    STEP_READ, /* Opens a reader, or refreshes it, and looks up every row. */
    STEP_VERIFY,
    STEP_SNAPSHOT,
    STEP_EXPORT,
    STEP_RESTORE,
    STEP_OPEN_REPLICA,
    STEP_APPLY_DELTA,
    STEP_RESHARD,    /* Reshards the snapshot into one store. */
    STEP_PUBLISH,    /* Publishes the snapshot: in a store that packs early, a packed copy of it. */
    STEP_TAG,        /* Commits, as the version "tagged". */
    STEP_TAG_BEFORE, /* Moves that name to the last commit, and commits. */
    STEP_TAG_PRESENT, /* A temporary version that is no commit: "present", or else "spare". */
    /* These act on "present". */
    STEP_KEEP,
    STEP_ROLL_BACK_ONE,
    STEP_ROLL_BACK,
    STEP_UNTAG,
    STEP_END
};

extern const enum step workload_script[], workload_versions_script[], workload_packing_script[];

/* A snapshot or a delta. */
struct artifact {
    struct model *state; /* What it must hold if it exists. NULL before the first attempt. */
    bool promised;       /* Its call returned, so it must exist. */
};

struct workload {
    struct disk *disk;
    struct rng rng;
    struct mirror store, replica;
    struct pmem_file pmem; /* The PMEM file of store. */
    struct artifact snapshot, delta;
    bool replica_promised, shard_promised;
    embtier_store *reader;
    struct model *reader_state;
    /* These show that the run exercised each mechanism. */
    uint64_t evictions, compacted_rows, pruned_rows, waiting_keys, packed_rows, gpu_hits;
    bool loaded;
};

/* The seed also picks the policy, the disk's alignment, and whether it has O_DIRECT and links. With
 * has_pmem, an odd seed leaves out DRAM. */
void workload_init(struct workload *workload, uint64_t seed, bool has_pmem);

/* Makes the tables of the workload's stores pack themselves. */
void workload_pack_early(struct workload *workload);

/* Starts a workload on a crashed copy of another's disk, with that workload's promises. No store is
 * open. */
void workload_inherit(struct workload *workload, const struct workload *from, struct disk *disk);

/* Abandons the workload's stores, checks that no descriptor is left, and frees the workload and its
 * disk. */
void workload_free(struct workload *workload);

/* Returns the status of the step's call. A wrong answer fails the test. */
embtier_status workload_step(struct workload *workload, enum step step);

/* Take the steps up to STEP_END, each of which must succeed. */
void workload_run(struct workload *workload, const enum step *steps);

/* Look up every key. Each row must be as in state, or as in other if that is not NULL. */
embtier_status look_up_all(embtier_store *store, const struct model *state,
                           const struct model *other);

#endif
