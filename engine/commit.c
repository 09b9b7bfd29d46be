/* Commits.
 *
 *   C1  A manifest names only segment bytes and files that are already durable.
 *   C2  It is captured while no write is under way, no row is dirty and no record is moving.
 *   C3  Nothing that the last commit needs is removed until the next is durable.
 *   C4  A writer publishes and removes files only in the directory that it locked. */
#include <stdlib.h>
#include <string.h>

#include "engine/store.h"

static embtier_status describe(const embtier_store *store, const struct commit_request *request,
                               struct manifest *next)
{
    const struct manifest *last = &store->manifest;
    if (last->number + 2 >= UINT32_MAX)
        return fail(EMBTIER_FULL,
                    "the store has used up its commit numbers; copy its rows to a new one");
    next->number = last->number + 1;
    next->meta_bytes = request->meta ? request->meta_bytes : last->meta_bytes;
    next->meta = malloc(next->meta_bytes + 1);
    next->runs = malloc((last->run_count + 1) * sizeof *next->runs);
    if (!next->meta || !next->runs) return fail_memory();
    if (next->meta_bytes)
        memcpy(next->meta, request->meta ? request->meta : last->meta, next->meta_bytes);

    size_t earlier =
        last->run_count - (last->run_count && last->runs[last->run_count - 1].id == store->run_id);
    next->run_count = least(earlier, MAX_RUNS - 1);
    if (next->run_count)
        memcpy(next->runs, last->runs + earlier - next->run_count,
               next->run_count * sizeof *next->runs);
    next->runs[next->run_count++] = (struct run){store->run_id, next->number};
    return EMBTIER_OK;
}

/* Fold once the changes since the base outweigh a whole manifest. */
static bool fold_is_due(const embtier_store *store, const struct manifest *next)
{
    uint64_t whole_bytes = manifest_weight(next);
    for (size_t t = 0; t < next->table_count; t++)
        for (size_t s = 0; s < next->tables[t].segment_count; s++)
            whole_bytes += next->tables[t].segments[s].live_words * sizeof(struct live_word);
    return store->must_fold || store->manifest.chain_bytes >= whole_bytes ||
           next->number - store->manifest.base > MAX_CHAIN;
}

/* C2 */
static embtier_status capture(embtier_store *store, struct manifest *next)
{
    embtier_status status = front_flush(store, NULL);
    if (status == EMBTIER_OK) status = store_flush(store, NULL, UNTIL_CLEAN);
    if (status != EMBTIER_OK) return status;
    next->tables = calloc(store->table_count + 1, sizeof *next->tables);
    if (!next->tables) return fail_memory();

    pthread_mutex_lock(&store->move_lock);
    log_seal(store->log, false);
    for (; next->table_count < store->table_count && status == EMBTIER_OK; next->table_count++) {
        embtier_table *table = store->tables[next->table_count];
        struct manifest_table *stored = &next->tables[next->table_count];
        stored->definition = table->definition;
        stored->step = table->step;
        status = log_capture_segments(&table->log, stored);
    }
    if (status == EMBTIER_OK) {
        bool fold = fold_is_due(store, next);
        store->must_fold = true;
        status = log_capture_liveness(store->log, next, fold);
        store->compacted = false;
        next->base = fold ? next->number : store->manifest.base;
        next->chain_bytes = fold ? 0 : store->manifest.chain_bytes + manifest_weight(next);
    }
    pthread_mutex_unlock(&store->move_lock);
    return status;
}

/* C4. Files are reached by path, and the lock does not keep that path from being given away. */
static embtier_status check_directory(const embtier_store *store)
{
    if (fs->is_at(store->locks[0].fd, store->directory.text)) return EMBTIER_OK;
    return fail(EMBTIER_IO,
                "'%s' was moved, removed or replaced while this writer had it open, or cannot be "
                "reached; abandon the store, and open it where it is now",
                store->directory.text);
}

static embtier_status flush_gpu(embtier_store *store)
{
    if (!store->front) return EMBTIER_OK;
    embtier_status status = store_enter_alone(store, NULL, 0);
    if (status != EMBTIER_OK) return status;
    status = front_flush(store, NULL);
    store_leave_alone(store, NULL, 0);
    return status;
}

static embtier_status write_commit(embtier_store *store, const struct commit_request *request,
                                   struct manifest *next)
{
    /* Most of the work is done before writes are held off. It also kills the old records of the
     * dirty rows, which compaction must see to leave the disk within its bound. */
    embtier_status status = request->writes_held ? EMBTIER_OK : flush_gpu(store);
    if (status == EMBTIER_OK) status = store_flush(store, NULL, ONE_PASS);
    if (status != EMBTIER_OK) return status;
    compact_for_commit(store);

    if (!request->writes_held) pthread_rwlock_wrlock(&store->writes);
    status = capture(store, next);
    bool changed = atomic_exchange(&store->changed, false);
    if (!request->writes_held) pthread_rwlock_unlock(&store->writes);
    next->state_id = request->state_id ? *request->state_id
                     : changed         ? fs->random()
                                       : store->manifest.state_id;

    uint64_t written_bytes = 0;
    if (status == EMBTIER_OK) status = log_sync(store->log, next); /* C1 */
    if (status == EMBTIER_OK) status = check_directory(store);
    if (status == EMBTIER_OK) status = manifest_write(next, store->directory.text, &written_bytes);
    if (status == EMBTIER_OK) status = check_directory(store);
    store->log->bytes_written += written_bytes;
    if (status == EMBTIER_IO) log_refuse_writes(store->log, status);
    if (status == EMBTIER_OK)
        store->must_fold = false;
    else if (changed)
        store->changed = true;
    log_release_manifest(next);
    manifest_free_liveness(next);
    return status;
}

embtier_status commit_locked(embtier_store *store, const struct commit_request *request)
{
    embtier_status status = log_check_writable(store->log);
    bool changed = store->changed || store->compacted || store->must_fold;
    if (status != EMBTIER_OK || (request->only_if_changed && !changed)) return status;
    struct manifest next = {0};
    status = describe(store, request, &next);
    if (status == EMBTIER_OK && store->log) status = write_commit(store, request, &next);
    if (status == EMBTIER_OK) store_swap_manifest(store, &next);
    manifest_free(&next);
    if (status == EMBTIER_OK && store->log) log_tidy(store->log, &store->manifest, false); /* C3 */
    return status;
}

void store_swap_manifest(embtier_store *store, struct manifest *manifest)
{
    pthread_mutex_lock(&store->state_lock);
    struct manifest last = store->manifest;
    store->manifest = *manifest;
    *manifest = last;
    pthread_mutex_unlock(&store->state_lock);
}

embtier_status store_commit(embtier_store *store, const struct commit_request *request,
                            uint64_t *number_out)
{
    embtier_status status = store_check_writable(store);
    if (status != EMBTIER_OK) return status;
    pthread_mutex_lock(&store->commit_lock);
    status = commit_locked(store, request);
    if (status == EMBTIER_OK && number_out) *number_out = store->manifest.number;
    pthread_mutex_unlock(&store->commit_lock);
    return status;
}

embtier_status store_get_meta(embtier_store *store, void *meta_out, size_t capacity,
                              size_t *meta_bytes_out)
{
    embtier_status status = store_check_process(store);
    if (status != EMBTIER_OK) return status;
    pthread_mutex_lock(&store->state_lock);
    *meta_bytes_out = store->manifest.meta_bytes;
    if (capacity && *meta_bytes_out)
        memcpy(meta_out, store->manifest.meta, least(capacity, *meta_bytes_out));
    pthread_mutex_unlock(&store->state_lock);
    return EMBTIER_OK;
}

embtier_status store_pin_commit(embtier_store *store, bool seal, struct file_lock *lock,
                                uint64_t *number_out)
{
    embtier_status status = EMBTIER_OK;
    pthread_mutex_lock(&store->commit_lock);
    if (!store->options.readonly) {
        status = commit_locked(store, &(struct commit_request){.only_if_changed = true});
        if (status == EMBTIER_OK && seal) log_seal(store->log, true);
    }
    *number_out = store->manifest.number;
    if (status == EMBTIER_OK) status = directory_pin(store->directory.text, *number_out, lock);
    pthread_mutex_unlock(&store->commit_lock);
    return status;
}
