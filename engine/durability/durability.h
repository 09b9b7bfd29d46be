/* The state that commits, compaction and the background thread share, and the store's health: the
 * failures of work that no call was waiting for. */
#ifndef ENGINE_DURABILITY_DURABILITY_H
#define ENGINE_DURABILITY_DURABILITY_H

#include "engine/core/table.h"

/* The kinds of background work. */
enum background_task {
    TASK_LOG,   /* Writing the log's blocks, and compaction. */
    TASK_PACK,  /* Packing large tables. */
    TASK_FILES, /* Removing obsolete files, and filling the reserve. */
    BACKGROUND_TASKS
};

struct durability {
    /* A writer locks the directory and, on NFS, its lock file. A reader locks its commit and,
     * during a refresh, the commit that it is moving to. */
    struct file_lock file_locks[2];

    /* These are the writer's, under COMMIT_LOCK. */
    uint64_t store_id;
    uint64_t writer_epoch_id; /* Random for each open: see struct writer_epoch. */
    /* The next manifest must be a full one, because the chain of manifests is damaged, or a failed
     * commit lost track of which bitmap words have changed. */
    bool needs_full_manifest;
    uint64_t full_manifest_bytes;   /* The approximate size of a full manifest. */
    uint64_t next_floor;            /* The floor of the next manifest. */
    uint64_t last_checked_manifest; /* The manifest of the chain that was last read back. */
    uint64_t first_history;         /* The oldest commit whose manifest is kept. */
    bool repair_goes_back;          /* A repair is returning to an older commit. */
    uint64_t abandoned_commit;      /* The highest commit that the repair abandons. */
    struct versions versions;
    bool reserve_in_use; /* The reserve is lent to a commit, and is not to be refilled. */

    _Atomic uint32_t damaged_versions; /* Those whose file was found damaged at the open. */
    _Atomic bool compacted;            /* Records have moved since the last commit. */
    uint32_t pauses;                   /* Of background compaction, under COMPACT_LOCK. */

    pthread_t background_thread;
    bool background_running;
    _Atomic bool stopping; /* The background thread is to end, even in the middle of a segment. */

    /* These are under STATE_LOCK. */
    struct failure failures[BACKGROUND_TASKS]; /* How each task's last attempt ended. */
    struct {
        struct bridge end; /* The commit at which the last exported delta ended. */
        uint64_t epoch;    /* The store's export_epoch at that export. */
    } last_export;
};

/* Records how an attempt at a task ended. A failure's message is taken from this thread. */
void health_note(embtier_store *store, enum background_task task, embtier_status status);
bool health_is_failing(embtier_store *store, enum background_task task);
/* Fails if an attached table's files are known to have changed, and adds the number of such tables
 * to *failing_out. It takes CATALOG_LOCK shared. */
embtier_status store_check_tensors(embtier_store *store, uint64_t *failing_out);
/* See embtier_check_health. */
embtier_status store_check_health(embtier_store *store);

#endif
