/* A commit, step by step. commit.h has the invariants, C1 to C4.
 *
 *   1. Check the files that the commit will build on, and start its manifest.
 *   2. While writes continue, write back most dirty rows, and compact.
 *   3. With writes held off, write back the rest, and capture which records are live.
 *   4. While writes continue, sync the segments and write the manifest. The commit is now durable.
 *   5. Make it the store's last commit, and delete the files that nothing needs any more.
 *
 * run_commit takes these steps. All of them need COMMIT_LOCK. */
#include "engine/durability/commit.h"

#include <stdlib.h>
#include <string.h>

#include "engine/catalog/catalog.h"
#include "engine/core/locks.h"
#include "engine/durability/compact.h"
#include "engine/durability/files.h"
#include "engine/gpu/gpu_stage.h"
#include "engine/writeback/writeback.h"

/* Step 1. Fills in the parts of the next manifest that do not depend on the rows: its number, meta
 * and ancestry. */
static embtier_status start_manifest(const embtier_store *store,
                                     const struct commit_request *request, struct manifest *next)
{
    const struct manifest *last = &store->manifest;
    next->number = max_u64(last->number, store->durability->abandoned_commit) + 1;
    if (next->number > MAX_COMMIT)
        return fail(EMBTIER_FULL,
                    "the store has used up its commit numbers; copy its rows to a new one");
    next->store_id = store->durability->store_id;
    next->floor = store->durability->next_floor;
    next->meta_bytes = request->meta ? request->meta_bytes : last->meta_bytes;
    next->meta = malloc(next->meta_bytes + 1);
    next->epochs = malloc((last->epoch_count + 1) * sizeof *next->epochs);
    if (!next->meta || !next->epochs) return fail_memory();
    if (next->meta_bytes)
        memcpy(next->meta, request->meta ? request->meta : last->meta, next->meta_bytes);

    /* The ancestry is the earlier writer epochs, as many of the newest as fit, and then this
     * writer's. If this writer has committed before, its old entry is replaced. */
    size_t earlier =
        last->epoch_count - (last->epoch_count && last->epochs[last->epoch_count - 1].id ==
                                                      store->durability->writer_epoch_id);
    next->epoch_count = min_u64(earlier, MAX_WRITER_EPOCHS - 1);
    if (next->epoch_count)
        memcpy(next->epochs, last->epochs + earlier - next->epoch_count,
               next->epoch_count * sizeof *next->epochs);
    next->epochs[next->epoch_count++] =
        (struct writer_epoch){store->durability->writer_epoch_id, next->number};
    return EMBTIER_OK;
}

/* A manifest normally holds only the bitmap words that changed. A full one starts a new chain. It
 * is due once the chain's changes are as large as a full manifest, or the chain is too long. */
static bool full_manifest_is_due(const embtier_store *store, const struct manifest *next)
{
    return store->durability->needs_full_manifest ||
           store->manifest.chain_bytes >= manifest_full_bytes(next) ||
           next->number - store->manifest.base > MAX_CHAIN;
}

#ifndef NDEBUG
static bool has_dirty_rows(embtier_store *store)
{
    uint64_t rows = 0;
    for (uint32_t s = 0; s < store->stripe_count; s++) {
        stripe_lock_shared(store, s);
        rows += store->placement.stripes[s].arena.dirty_rows;
        for (size_t t = 0; t < store->table_count; t++)
            if (store->tables[t]->leaving) rows -= store->tables[t]->caches[s].dirty_rows;
        stripe_unlock(store, s);
    }
    return rows > 0;
}
#endif

/* Copies the bitmap words that the next manifest of the chain must hold. */
static embtier_status copy_changed_words(embtier_store *store, struct manifest *next)
{
    bool full = full_manifest_is_due(store, next);
    /* The capture clears the log's record of which words changed. If this commit then fails, only a
     * full manifest can follow it. write_commit resets the flag on success. */
    store->durability->needs_full_manifest = true;
    embtier_status status = log_capture_liveness(store->log, next, full);
    store->durability->compacted = false;
    next->base = full ? next->number : store->manifest.base;
    next->chain_bytes = full ? 0 : store->manifest.chain_bytes + manifest_incremental_bytes(next);
    return status;
}

static embtier_status copy_all_words(embtier_store *store, struct manifest *manifest)
{
    (void)store;
    return log_copy_liveness(manifest);
}

/* Step 3. Writes back the last dirty rows, and copies the log's state into the manifest (C2), which
 * pins its segments. Needs WRITE_BARRIER exclusively. */
static embtier_status capture_state(embtier_store *store, const struct staged_tables *staged,
                                    embtier_status (*copy_bitmaps)(embtier_store *,
                                                                   struct manifest *),
                                    struct manifest *next)
{
    assert_held_exclusively(WRITE_BARRIER);
    embtier_status status = gpu_stage_flush(store, NULL);
    if (status == EMBTIER_OK && !staged) status = store_flush(store, NULL, UNTIL_CLEAN);
    for (size_t t = 0; staged && t < store->table_count && status == EMBTIER_OK; t++)
        if (!store->tables[t]->leaving) status = store_flush(store, store->tables[t], UNTIL_CLEAN);
    if (status != EMBTIER_OK) return status;
    size_t count = staged ? staged->head->table_count : store->table_count;
    next->tables = calloc(count + 1, sizeof *next->tables);
    if (!next->tables) return fail_memory();

    /* MOVE_LOCK pauses compaction at a point where each key has exactly one live record. */
    mutex_lock(&store->move_lock);
    assert(!has_dirty_rows(store) && "C2");
    log_seal(store->log, false);
    for (size_t t = 0; t < count && status == EMBTIER_OK; t = ++next->table_count) {
        const struct table_update *update = staged ? &staged->updates[t] : NULL;
        embtier_table *table = update ? update->table : store->tables[t];
        next->tables[t].definition = table->definition;
        next->tables[t].step = update ? staged->head->tables[t].step : table->step;
        next->tables[t].rolled_back = update ? update->rolled_back : table->rolled_back;
        if (atomic_exchange(&table->has_removal, false))
            table->last_removal = max_u64(next->number, store->manifest.number + 1);
        next->tables[t].last_removal = table->last_removal;
        status = log_capture_segments(update ? update->ssd : table->ssd, &next->tables[t]);
    }
    if (status == EMBTIER_OK) status = copy_bitmaps(store, next);
    mutex_unlock(&store->move_lock);
    return status;
}

/* Moves the GPU's dirty rows to the host. It takes WRITE_BARRIER shared, so the caller must not
 * hold it. */
static embtier_status flush_gpu(embtier_store *store)
{
    if (!store->gpu_stage) return EMBTIER_OK;
    embtier_status status = store_lock_tables(store, NULL, 0);
    if (status != EMBTIER_OK) return status;
    status = gpu_stage_flush(store, NULL);
    store_unlock_tables(store, NULL, 0);
    return status;
}

/* Step 2 does most of the writing before writes are held off. */
static embtier_status write_back_most(embtier_store *store, bool barrier_held)
{
    embtier_status status = log_resume(store->log);
    if (status == EMBTIER_OK && !barrier_held) status = flush_gpu(store);
    return status == EMBTIER_OK ? store_flush(store, NULL, ONE_PASS) : status;
}

embtier_status commit_capture_only(embtier_store *store, struct manifest *manifest)
{
    embtier_status status = write_back_most(store, false);
    if (status != EMBTIER_OK) return status;
    rwlock_lock_exclusive(&store->write_barrier);
    status = capture_state(store, NULL, copy_all_words, manifest);
    rwlock_unlock(&store->write_barrier);
    return status == EMBTIER_OK ? log_sync(store->log, manifest) : status;
}

static bool has_same_meta(const struct manifest *one, const struct manifest *other)
{
    return one->meta_bytes == other->meta_bytes &&
           (one->meta_bytes == 0 || memcmp(one->meta, other->meta, one->meta_bytes) == 0);
}

/* Contents that the last commit or a version has had keep their origin. */
static struct origin origin_of(const embtier_store *store, const struct staged_tables *staged,
                               const struct manifest *next)
{
    if (staged && staged->head->origin.commit) return staged->head->origin;
    if (next->state_id == store->manifest.state_id) return store->manifest.origin;
    return (struct origin){next->number, file_clock_ns()};
}

/* Step 4. Syncs the segments, and only then writes the manifest that names them (C1). The
 * manifest's rename, once the directory is synced, is the commit point. */
static embtier_status make_durable(embtier_store *store, struct manifest *next)
{
    embtier_status status = log_sync(store->log, next); /* C1 */
    if (status == EMBTIER_OK) status = files_check_not_moved(store);
    if (status == EMBTIER_OK) status = manifest_write(next, store->directory.text);
    log_note_manifest(store->log, next);
    if (!next->published) return status;

    store->durability->full_manifest_bytes = manifest_full_bytes(next);
    /* Make the next write measure the disk's free space again. */
    store->admitted_bytes = 0;
    /* The manifest has its name, but the directory's sync failed, so it is unknown whether the
     * commit would survive a crash. */
    if (status != EMBTIER_OK) return log_refuse_writes(store->log, status);
    /* The commit has succeeded, unless the directory is now found to have moved (C4). In that case
     * the check makes the log refuse writes; any other failure of it is ignored. */
    files_check_not_moved(store);
    return log_check_writable(store->log);
}

/* Steps 2 to 4. It takes WRITE_BARRIER exclusively for step 3, unless the caller holds it. */
static embtier_status write_commit(embtier_store *store, const struct commit_request *request,
                                   bool compact_first, struct manifest *next)
{
    /* Writing back discards the dirty rows' old records, which compaction must see as dead to bring
     * the log within its bound. */
    embtier_status status = write_back_most(store, request->barrier_held);
    if (status != EMBTIER_OK) return status;
    if (compact_first) compact_for_commit(store);

    if (!request->barrier_held) rwlock_lock_exclusive(&store->write_barrier);
    status = capture_state(store, request->staged, copy_changed_words, next);
    bool changed = atomic_exchange(&store->changed, false);
    if (!request->barrier_held) rwlock_unlock(&store->write_barrier);
    /* The state id names the store's contents, so that a delta can check its base. A replica takes
     * the id from the delta, and a commit that only compacted keeps the old one. */
    next->state_id = request->staged ? request->staged->head->state_id
                     : changed || !has_same_meta(next, &store->manifest) ? fs->random()
                                                                         : store->manifest.state_id;
    next->origin = origin_of(store, request->staged, next);

    if (status == EMBTIER_OK) status = make_durable(store, next);
    if (status == EMBTIER_OK)
        store->durability->needs_full_manifest = false;
    else if (changed)
        store->changed = true;
    log_unpin_manifest(next);
    manifest_free_liveness(next);
    return status;
}

/* Step 5. Makes next the store's last commit, and leaves the previous one in *next. Staged tables
 * become visible in the same step, under CATALOG_LOCK. This changes only memory: step 4 has already
 * published the file. */
static void publish(embtier_store *store, const struct staged_tables *staged, struct manifest *next)
{
    if (staged) {
        for (size_t t = 0; t < next->table_count; t++) table_update_announce(&staged->updates[t]);
        rwlock_lock_exclusive(&store->catalog_lock);
        store_drop_tables_except(store, next);
        for (size_t t = 0; t < next->table_count; t++)
            table_update_publish(&staged->updates[t], next->tables[t].step);
    }
    store_swap_manifest(store, next);
    if (staged) rwlock_unlock(&store->catalog_lock);
}

/* Makes one attempt at a commit. A store with no directory only takes the new number and meta. */
static embtier_status run_commit(embtier_store *store, const struct commit_request *request,
                                 bool compact_first)
{
    assert_held(COMMIT_LOCK);
    embtier_status status = log_check_writable(store->log);
    if (status != EMBTIER_OK) return status;
    struct manifest next = {0};
    struct listing listing = {0};

    /* Check two manifests of the chain. A commit adds only one, so in time all are checked. */
    if (store->log) status = files_check(store, 2, &listing);
    /* If another store's files are in the directory, writes still succeed but no commit can. So
     * the store's health reports it. */
    if (status == EMBTIER_CORRUPT) health_note(store, TASK_FILES, status);
    if (status != EMBTIER_OK) goto done;

    status = start_manifest(store, request, &next);
    if (status != EMBTIER_OK) goto done;

    if (store->log) status = write_commit(store, request, compact_first, &next);
    if (status != EMBTIER_OK) goto done;

    publish(store, request->staged, &next);
    /* Only now may the files of the previous commit, which next holds, be deleted (C3). */
    if (store->log) files_after_commit(store, &next, &listing);
done:
    manifest_free(&next);
    listing_free(&listing);
    return status;
}

/* Returns whether a conditional commit has nothing to record. */
static bool can_skip(embtier_store *store, const struct commit_request *request)
{
    return request->only_if_changed && !store->changed && !store->durability->compacted &&
           !store->durability->needs_full_manifest;
}

embtier_status commit_once(embtier_store *store, const struct commit_request *request)
{
    return can_skip(store, request) ? log_check_writable(store->log)
                                    : run_commit(store, request, false);
}

embtier_status commit_locked(embtier_store *store, const struct commit_request *request)
{
    if (!store->log || can_skip(store, request)) return commit_once(store, request);
    if (full_disk_is_near(store)) return full_disk_commit(store, request, VICTIMS_FOR_ROOM);
    embtier_status status = run_commit(store, request, true);
    /* The disk may be full after all: the free space that it reported ignores quotas, and this
     * commit has used some. So retry an I/O failure, unless the log now refuses writes. */
    return status == EMBTIER_IO && !log_has_failed(store->log)
               ? full_disk_commit(store, request, VICTIMS_FOR_ROOM)
               : status;
}

void store_swap_manifest(embtier_store *store, struct manifest *manifest)
{
    mutex_lock(&store->state_lock);
    struct manifest last = store->manifest;
    store->manifest = *manifest;
    *manifest = last;
    mutex_unlock(&store->state_lock);
}

embtier_status store_commit(embtier_store *store, const struct commit_request *request,
                            uint64_t *number_out)
{
    mutex_lock(&store->commit_lock);
    embtier_status status = commit_locked(store, request);
    if (status == EMBTIER_OK && number_out) *number_out = store->manifest.number;
    if (status == EMBTIER_IO && store->log && !log_has_failed(store->log))
        error_set("%s. Nothing is lost: commit again once that is mended", embtier_last_error());
    mutex_unlock(&store->commit_lock);
    return status;
}

embtier_status store_pin_commit(embtier_store *store, bool seal, struct file_lock *lock,
                                uint64_t *number_out)
{
    embtier_status status = EMBTIER_OK;
    mutex_lock(&store->commit_lock);
    if (!store->options.readonly) { /* Find any damage first, so that the pinned commit does not
                                       build on it. */
        status = files_check_all(store, false);
        if (status == EMBTIER_OK)
            status = commit_locked(store, &(struct commit_request){.only_if_changed = true});
        if (status == EMBTIER_OK && seal) log_seal(store->log, true);
    }
    *number_out = store->manifest.number;
    if (status == EMBTIER_OK) status = directory_pin(store->directory.text, *number_out, lock);
    /* The store that has taken a reader's path may have a commit of the same number. */
    const struct file_lock *own = store->durability->file_locks;
    if (status == EMBTIER_OK && store->options.readonly && !store->version_id &&
        !fs->is_at(own[!own[0].held].fd,
                   stored_path(store->directory.text, FILE_MANIFEST, *number_out).text))
        status =
            fail(EMBTIER_MISMATCH,
                 "'%s' is now another store than the one that this reader opened; reopen it first",
                 store->directory.text);
    mutex_unlock(&store->commit_lock);
    return status;
}
