/* Commits. A commit writes every dirty row to the log, syncs the log, and then publishes a manifest
 * that names the live records. An open finds the store as its newest manifest describes it.
 * In tiers/ssd/format, manifest.h explains chains of manifests, and reserve.h the reserve.
 *
 *   C1  A manifest names only segment bytes and files that are already durable.
 *   C2  It is captured while no write is under way, no row of its tables is dirty and no record is
 *       moving.
 *   C3  Nothing that the last commit needs is removed until the next is durable.
 *   C4  A writer publishes and removes files only in the directory that it locked. */
#ifndef ENGINE_DURABILITY_COMMIT_H
#define ENGINE_DURABILITY_COMMIT_H

#include "engine/durability/durability.h"
#include "engine/durability/table_update.h"

/* The tables as a delta or a rollback will leave them. Their records are in the log, but no lookup
 * sees them yet. The commit holds these tables in place of the store's, and once it is durable it
 * publishes the updates. The caller holds WRITE_BARRIER exclusively and COMPACT_LOCK, and ends the
 * updates afterwards. */
struct staged_tables {
    /* It gives the state id, any origin, and each table's id and step. */
    const struct manifest *head;
    struct table_update *updates; /* In the head's order. */
};

struct commit_request {
    const void *meta; /* NULL keeps the last commit's meta. */
    size_t meta_bytes;
    bool only_if_changed;
    bool barrier_held; /* The caller holds WRITE_BARRIER exclusively. */
    const struct staged_tables *staged;
};

/* ---- These take COMMIT_LOCK. ---- */

embtier_status store_commit(embtier_store *store, const struct commit_request *request,
                            uint64_t *number_out);
/* Commits what has changed, if this is the writer, and then keeps that commit's files for as long
 * as lock is held. With seal, nothing more is appended to them, so that they can be hard-linked. */
embtier_status store_pin_commit(embtier_store *store, bool seal, struct file_lock *lock,
                                uint64_t *number_out);

/* ---- The rest need COMMIT_LOCK. ---- */

/* Compacts until the log is within its bound, and commits. On a full disk it uses the reserve. */
embtier_status commit_locked(embtier_store *store, const struct commit_request *request);
/* Commits, with no compaction and no use of the reserve. */
embtier_status commit_once(embtier_store *store, const struct commit_request *request);
/* Fills a zeroed manifest with the tables as they are now, with whole bitmaps, and makes its
 * segments durable, but commits nothing. The caller unpins and frees it, even after a failure. */
embtier_status commit_capture_only(embtier_store *store, struct manifest *manifest);
/* Exchanges *manifest with the store's last commit. It takes STATE_LOCK. */
void store_swap_manifest(embtier_store *store, struct manifest *manifest);

/* ---- Commits on a full disk (full_disk.c). These need COMMIT_LOCK too. ---- */

/* Returns the size that the reserve should have. */
uint64_t full_disk_reserve_goal(embtier_store *store);
/* Returns whether free space is so low that a commit should go through full_disk_commit. */
bool full_disk_is_near(embtier_store *store);
/* Commits with writes held off, and then compacts and commits again for as long as that frees
 * space. Only a failure of the first commit is returned. */
embtier_status full_disk_commit(embtier_store *store, const struct commit_request *request,
                                enum victim_kind victims);
/* Commits staged tables, which free freed_bytes of the disk. It uses the reserve if it must, but
 * does not compact. The caller then calls files_delete_obsolete, which refills the reserve. */
embtier_status full_disk_commit_staged(embtier_store *store, const struct commit_request *request,
                                       uint64_t freed_bytes);

#endif
