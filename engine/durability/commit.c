/* Commits: commit.h has the invariants. */
#include "engine/durability/commit.h"

#include <stdlib.h>
#include <string.h>

#include "engine/core/locks.h"
#include "engine/durability/compact.h"
#include "engine/durability/files.h"
#include "engine/gpu/gpu_stage.h"
#include "engine/writeback/writeback.h"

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

/* Fold once the changes since the base outweigh a whole manifest. */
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
        stripe_unlock(store, s);
    }
    return rows > 0;
}
#endif

/* Writes back the last dirty rows, and copies the log's state into the manifest (C2). */
static embtier_status capture_state(embtier_store *store, const struct staged_delta *delta,
                                    struct manifest *next)
{
    assert_held_exclusively(WRITE_BARRIER);
    embtier_status status = gpu_stage_flush(store, NULL);
    if (status == EMBTIER_OK) status = store_flush(store, NULL, UNTIL_CLEAN);
    if (status != EMBTIER_OK) return status;
    size_t count = delta ? delta->head->table_count : store->table_count;
    next->tables = calloc(count + 1, sizeof *next->tables);
    if (!next->tables) return fail_memory();

    mutex_lock(&store->move_lock);
    assert(!has_dirty_rows(store) && "C2");
    log_seal(store->log, false);
    for (size_t t = 0; t < count && status == EMBTIER_OK; t = ++next->table_count) {
        embtier_table *table = delta ? delta->tables[t] : store->tables[t];
        next->tables[t].definition = table->definition;
        next->tables[t].step = delta ? delta->head->tables[t].step : table->step;
        status = log_capture_segments(table->ssd, &next->tables[t]);
    }
    if (status == EMBTIER_OK) {
        bool full = full_manifest_is_due(store, next);
        store->durability->needs_full_manifest = true;
        status = log_capture_liveness(store->log, next, full);
        store->durability->compacted = false;
        next->base = full ? next->number : store->manifest.base;
        next->chain_bytes =
            full ? 0 : store->manifest.chain_bytes + manifest_incremental_bytes(next);
    }
    mutex_unlock(&store->move_lock);
    return status;
}

static embtier_status flush_gpu(embtier_store *store)
{
    if (!store->gpu_stage) return EMBTIER_OK;
    embtier_status status = store_lock_tables(store, NULL, 0);
    if (status != EMBTIER_OK) return status;
    status = gpu_stage_flush(store, NULL);
    store_unlock_tables(store, NULL, 0);
    return status;
}

static bool has_same_meta(const struct manifest *one, const struct manifest *other)
{
    return one->meta_bytes == other->meta_bytes &&
           (one->meta_bytes == 0 || memcmp(one->meta, other->meta, one->meta_bytes) == 0);
}

static embtier_status make_durable(embtier_store *store, struct manifest *next)
{
    embtier_status status = log_sync(store->log, next); /* C1 */
    if (status == EMBTIER_OK) status = files_check_not_moved(store);
    if (status == EMBTIER_OK) status = manifest_write(next, store->directory.text);
    log_note_manifest(store->log, next);
    if (!next->published) return status;

    store->durability->full_manifest_bytes = manifest_full_bytes(next);
    store->admitted_bytes = 0;
    /* After a failed sync of the directory, nobody can tell whether the commit holds. */
    if (status != EMBTIER_OK) return log_refuse_writes(store->log, status);
    /* The commit holds, unless the directory is known to have moved meanwhile. */
    files_check_not_moved(store);
    return log_check_writable(store->log);
}

static embtier_status write_commit(embtier_store *store, const struct commit_request *request,
                                   bool compact_first, struct manifest *next)
{
    /* Most of the work is done before writes are held off. It also kills the old records of the
     * dirty rows, which compaction must see to leave the disk within its bound. */
    embtier_status status = log_resume(store->log);
    if (status == EMBTIER_OK && !request->barrier_held) status = flush_gpu(store);
    if (status == EMBTIER_OK) status = store_flush(store, NULL, ONE_PASS);
    if (status != EMBTIER_OK) return status;
    if (compact_first) compact_for_commit(store);

    if (!request->barrier_held) rwlock_lock_exclusive(&store->write_barrier);
    status = capture_state(store, request->delta, next);
    bool changed = atomic_exchange(&store->changed, false);
    if (!request->barrier_held) rwlock_unlock(&store->write_barrier);
    next->state_id = request->delta ? request->delta->head->state_id
                     : changed || !has_same_meta(next, &store->manifest) ? fs->random()
                                                                         : store->manifest.state_id;

    if (status == EMBTIER_OK) status = make_durable(store, next);
    if (status == EMBTIER_OK)
        store->durability->needs_full_manifest = false;
    else if (changed)
        store->changed = true;
    log_unpin_manifest(next);
    manifest_free_liveness(next);
    return status;
}

static void publish(embtier_store *store, const struct staged_delta *delta, struct manifest *next)
{
    if (delta) {
        delta->announce(delta);
        rwlock_lock_exclusive(&store->catalog_lock);
        delta->publish(delta);
    }
    store_swap_manifest(store, next);
    if (delta) rwlock_unlock(&store->catalog_lock);
}

static embtier_status run_commit(embtier_store *store, const struct commit_request *request,
                                 bool compact_first)
{
    assert_held(COMMIT_LOCK);
    struct manifest next = {0};
    struct listing listing = {0};
    embtier_status status = log_check_writable(store->log);
    /* Two manifests for each commit, since the chain grows by one. */
    if (status == EMBTIER_OK && store->log) status = files_check(store, 2, &listing);
    /* No commit can succeed among another store's files, though writes still do. */
    if (status == EMBTIER_CORRUPT) health_note(store, TASK_FILES, status);
    if (status == EMBTIER_OK) status = start_manifest(store, request, &next);
    if (status == EMBTIER_OK && store->log)
        status = write_commit(store, request, compact_first, &next);
    if (status == EMBTIER_OK) publish(store, request->delta, &next);
    if (status == EMBTIER_OK && store->log) files_after_commit(store, &next, &listing); /* C3 */
    manifest_free(&next);
    listing_free(&listing);
    return status;
}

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
    /* The free space that the disk reports knows of no quota, nor of what this commit took. */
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
    if (!store->options.readonly) {
        status = files_check_all(store, false);
        if (status == EMBTIER_OK)
            status = commit_locked(store, &(struct commit_request){.only_if_changed = true});
        if (status == EMBTIER_OK && seal) log_seal(store->log, true);
    }
    *number_out = store->manifest.number;
    if (status == EMBTIER_OK) status = directory_pin(store->directory.text, *number_out, lock);
    mutex_unlock(&store->commit_lock);
    return status;
}
