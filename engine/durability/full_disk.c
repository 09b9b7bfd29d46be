/* Commits on a full disk. Everything here needs COMMIT_LOCK.
 *
 * Disk space is freed only by a commit, yet both a commit and the compaction before it need space.
 * So the store holds a reserve, which it lends to a commit only if that will free as much again.
 * Writes are held off meanwhile, for two reasons: they would use up the lent space, and the
 * follow-up commits carry the first one's meta, so they must hold the same rows. */

#include "engine/durability/commit.h"
#include "engine/durability/compact.h"
#include "engine/durability/files.h"
#include "engine/gpu/gpu_stage.h"
#include "engine/writeback/writeback.h"
#include "tiers/ssd/format/reserve.h"

/* Returns an upper bound on the size of a manifest's file: two copies, each padded to a page. */
static uint64_t manifest_bytes(const embtier_store *store, size_t new_meta_bytes)
{
    enum { TABLE_HEAD_BYTES = 256 };
    uint64_t bytes = store->durability->full_manifest_bytes + new_meta_bytes +
                     store->table_count * TABLE_HEAD_BYTES;
    return 2 * round_up(bytes, BLOCK_ALIGNMENT);
}

/* The reserve has room for a copy of any one segment, and for the manifest that frees the original.
 * A log of few segments gets less, since such a reserve would be most of the store. */
uint64_t full_disk_reserve_goal(embtier_store *store)
{
    struct log_totals totals = log_totals(store->log);
    uint64_t copy_bytes = min_u64(totals.largest_segment_bytes / 16 * 17, totals.disk_bytes / 6);
    return round_up(copy_bytes + manifest_bytes(store, 0) + 8 * KIB, 8 * KIB);
}

bool full_disk_is_near(embtier_store *store)
{
    return file_free_bytes(store->directory.text) < 2 * full_disk_reserve_goal(store) + MIB;
}

/* Empties the reserve file. files_delete_obsolete refills it once reserve_in_use is cleared. */
static void lend_reserve(embtier_store *store)
{
    store->durability->reserve_in_use = true;
    reserve_resize(store->directory.text, store->durability->store_id, 0, &store->reserve_bytes);
}

/* Returns whether the commit fits with the reserve's help, and will free as much as its rows take.
 * A commit with no rows to write qualifies, since it removes an older manifest for the one it
 * adds. */
static bool commit_repays_reserve(embtier_store *store, size_t new_meta_bytes, uint64_t freed_bytes)
{
    uint64_t rows_bytes = writeback_pending_bytes(store);
    if (rows_bytes == 0) return true;
    uint64_t needed = rows_bytes + 2 * manifest_bytes(store, new_meta_bytes);
    uint64_t room =
        min_u64(file_free_bytes(store->directory.text), INT64_MAX) + store->reserve_bytes;
    uint64_t released = log_released_bytes(store->log) + freed_bytes;
    return needed <= room &&
           rows_bytes <= released + log_reclaimable_bytes(store->log, room - needed + released);
}

/* Alternates compaction and commits, for as long as compaction runs out of space and each commit
 * makes progress. Needs WRITE_BARRIER exclusively. */
static void reclaim(embtier_store *store, enum victim_kind victims)
{
    const struct commit_request request = {.only_if_changed = true, .barrier_held = true};
    const struct compaction round = {.victims = victims, .margin_bytes = manifest_bytes(store, 0)};
    if (victims == VICTIMS_FOR_ROOM && log_reclaimable_bytes(store->log, UINT64_MAX) == 0 &&
        log_totals(store->log).files_to_rewrite == 0)
        return;
    lend_reserve(store);
    for (bool again = true; again;) {
        log_seal(store->log, true);
        struct log_totals before = log_totals(store->log);
        again = compact_automatically(store, round) == EMBTIER_FULL;
        again &= commit_once(store, &request) == EMBTIER_OK;
        struct log_totals after = log_totals(store->log);
        again &= after.disk_bytes < before.disk_bytes ||
                 after.files_to_rewrite < before.files_to_rewrite;
    }
}

embtier_status full_disk_commit_staged(embtier_store *store, const struct commit_request *request,
                                       uint64_t freed_bytes)
{
    if (!full_disk_is_near(store)) {
        embtier_status status = commit_once(store, request);
        if (status != EMBTIER_IO || log_has_failed(store->log)) return status;
    }
    files_delete_obsolete(store);
    if (commit_repays_reserve(store, request->meta_bytes, freed_bytes)) lend_reserve(store);
    embtier_status status = commit_once(store, request);
    store->durability->reserve_in_use = false;
    if (status != EMBTIER_IO || log_has_failed(store->log) || !full_disk_is_near(store) ||
        writeback_pending_bytes(store) == 0)
        return status;
    return fail(EMBTIER_IO,
                "%s (the other tables have %s of changes to commit), or first drop the tables that "
                "are to be rolled back",
                embtier_last_error(), size_text(writeback_pending_bytes(store)).text);
}

embtier_status full_disk_commit(embtier_store *store, const struct commit_request *request,
                                enum victim_kind victims)
{
    struct commit_request with_barrier = *request;
    with_barrier.barrier_held = true;
    struct failure failure = {0};
    if (!request->barrier_held) rwlock_lock_exclusive(&store->write_barrier);
    /* Start with the space that needs no commit: the files of commits that readers have released,
     * and dead records that no commit names. */
    files_delete_obsolete(store);
    if (log_resume(store->log) != EMBTIER_OK ||
        writeback_pending_bytes(store) > file_free_bytes(store->directory.text)) {
        log_seal(store->log, true);
        compact_automatically(store, (struct compaction){.victims = VICTIMS_IN_MEMORY});
    }
    /* The GPU's changed rows count too, so they must be on the host first. */
    failure_keep(&failure, gpu_stage_flush(store, NULL));
    size_t meta_bytes = request->meta ? request->meta_bytes : 0;
    if (failure.status == EMBTIER_OK && log_check_writable(store->log) == EMBTIER_OK &&
        commit_repays_reserve(store, meta_bytes - min_u64(meta_bytes, store->manifest.meta_bytes),
                              0))
        lend_reserve(store);
    if (failure.status == EMBTIER_OK) failure_keep(&failure, commit_once(store, &with_barrier));
    if (failure.status == EMBTIER_OK) reclaim(store, victims);
    if (store->durability->reserve_in_use) {
        store->durability->reserve_in_use = false;
        files_delete_obsolete(store);
    }
    uint64_t needed_bytes = writeback_pending_bytes(store) + manifest_bytes(store, meta_bytes);
    if (!request->barrier_held) rwlock_unlock(&store->write_barrier);

    if (failure.status != EMBTIER_IO || file_free_bytes(store->directory.text) >= needed_bytes)
        return failure_raise(&failure);
    return fail(EMBTIER_IO, "%s (the commit needs up to %s), or drop or prune more rows",
                failure.message, size_text(needed_bytes).text);
}
