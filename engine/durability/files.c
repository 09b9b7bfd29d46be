/* The writer's directory: checking the files that the next commit builds on, and tidying up. */
#include "engine/durability/files.h"

#include <errno.h>
#include <fcntl.h>

#include "engine/durability/commit.h"
#include "engine/durability/lost_rows.h"
#include "tiers/ssd/format/reserve.h"

/* Files are reached by path, and the lock does not keep that path from being given away. */
embtier_status files_check_not_moved(embtier_store *store)
{
    const char *path = store->directory.text;
    if (fs->is_at(store->durability->file_locks[0].fd, path)) return EMBTIER_OK;
    int result = file_try_open(path);
    if (result < 0 && result != -ENOENT && result != -ENOTDIR)
        return fail_io(result, "reach", path);
    if (result == 0 && fs->is_at(store->durability->file_locks[0].fd, path)) return EMBTIER_OK;
    return log_refuse_writes(store->log,
                             fail(EMBTIER_IO,
                                  "'%s' was moved, removed or replaced while this writer had it "
                                  "open; abandon the store, and open it where it is now",
                                  path));
}

/* ---- Checking ---- */

static bool lists_chain(const struct manifest *last, const struct listing *listing)
{
    for (uint64_t link = last->base; link < last->number; link++)
        if (!listing_has(listing, FILE_HISTORY, link) && !listing_has(listing, FILE_MANIFEST, link))
            return false;
    return listing_has(listing, FILE_MANIFEST, last->number);
}

/* A manifest that cannot be read just now counts as damaged: a fold is right in either case. */
static bool manifest_is_intact(const embtier_store *store, uint64_t number)
{
    struct manifest link = {0};
    bool sound = manifest_read(store->directory.text, number, &link) == EMBTIER_OK &&
                 link.damaged_files == 0 && manifest_descends_from(&store->manifest, &link);
    manifest_free(&link);
    return sound;
}

embtier_status files_check(embtier_store *store, uint64_t manifests, struct listing *listing_out)
{
    const char *directory = store->directory.text;
    const struct manifest *last = &store->manifest;
    assert_held(COMMIT_LOCK);
    embtier_status status = files_check_not_moved(store);
    if (status == EMBTIER_OK) status = directory_list(directory, listing_out);
    if (status == EMBTIER_OK && !store->durability->rolling_back)
        status = directory_check_unmixed(directory, listing_out, last);
    if (status != EMBTIER_OK) return status;
    log_note_missing(store->log, listing_out);
    store->durability->needs_full_manifest |= !lists_chain(last, listing_out);
    for (uint64_t left = min_u64(manifests, last->number - last->base + 1);
         left > 0 && !store->durability->needs_full_manifest; left--) {
        if (++store->durability->last_checked_manifest < last->base ||
            store->durability->last_checked_manifest > last->number)
            store->durability->last_checked_manifest = last->base;
        store->durability->needs_full_manifest =
            !manifest_is_intact(store, store->durability->last_checked_manifest);
    }
    return EMBTIER_OK;
}

embtier_status files_check_all(embtier_store *store, bool footers)
{
    struct listing listing = {0};
    embtier_status status = files_check(store, UINT64_MAX, &listing);
    listing_free(&listing);
    for (size_t t = 0; footers && t < store->table_count && status == EMBTIER_OK; t++)
        status = log_check_footers(store->tables[t]->ssd, &store->scratch);
    if (status == EMBTIER_OK) status = lost_rows_rescue(store);
    if (log_totals(store->log).files_to_rewrite) store->durability->compacted = true;
    return status;
}

/* ---- Tidying ---- */

static embtier_status fill_reserve(embtier_store *store, const struct listing *listing)
{
    const char *directory = store->directory.text;
    /* That of another id is left from a store that was emptied, or from a repair. */
    for (size_t i = 0; i < listing->counts[FILE_STORE]; i++) {
        struct path path = stored_path(directory, FILE_STORE, listing->numbers[FILE_STORE][i]);
        int result = listing->numbers[FILE_STORE][i] == store->durability->store_id
                         ? 0
                         : fs->remove(path.text);
        if (result < 0 && result != -ENOENT) return fail_io(result, "remove", path.text);
    }
    uint64_t goal = store->durability->reserve_in_use ? 0 : full_disk_reserve_goal(store);
    if (listing_has(listing, FILE_STORE, store->durability->store_id) &&
        reserve_suffices(store->reserve_bytes, goal))
        return EMBTIER_OK;
    return reserve_resize(directory, store->durability->store_id, goal, &store->reserve_bytes);
}

static void delete_obsolete(embtier_store *store, const struct listing *listing)
{
    assert_held(COMMIT_LOCK);
    struct failure failure = {0};
    struct keep keep = {.newest = &store->manifest,
                        .first_history = store->durability->first_history};
    failure_keep(&failure, log_delete_obsolete(store->log, listing, keep));
    failure_keep(&failure, fill_reserve(store, listing));
    health_note(store, TASK_FILES, failure_raise(&failure));
}

void files_delete_obsolete(embtier_store *store)
{
    struct listing listing = {0};
    embtier_status status = log_check_writable(store->log);
    if (status == EMBTIER_OK) status = files_check(store, 0, &listing);
    if (status != EMBTIER_OK)
        health_note(store, TASK_FILES, status);
    else if (!store->durability->rolling_back)
        delete_obsolete(store, &listing);
    listing_free(&listing);
}

/* The renames before a listing are durable once the directory is synced. So from then on no crash
 * can bring back a .manifest below the listing's lowest. */
static void raise_floor(embtier_store *store, const struct listing *listing)
{
    if (listing->counts[FILE_MANIFEST])
        store->durability->next_floor =
            min_u64(listing->numbers[FILE_MANIFEST][0], store->manifest.number);
}

void files_after_commit(embtier_store *store, const struct manifest *previous,
                        const struct listing *listing)
{
    raise_floor(store, listing);
    /* The commit before stays for a repair to go back to. The floor lags by two commits, so the
     * history of both must stay to tell a copy of either. */
    store->durability->first_history =
        min_u64(previous->base, previous->number - (previous->number > 0));
    delete_obsolete(store, listing);
}

/* A full disk is no reason to refuse a writer, which may have come to free some of it. */
static embtier_status check_can_write(const char *directory)
{
    struct path path = stored_path(directory, FILE_PARTIAL, fs->random());
    int fd = fs->open(path.text, O_RDWR | O_CREAT | O_EXCL);
    if (fd >= 0) {
        fs->close(fd);
        fs->remove(path.text);
    }
    if (fd >= 0 || fd == -ENOSPC || fd == -EDQUOT) return EMBTIER_OK;
    error_set_io(fd, "write in", directory);
    if (fd != -EROFS && fd != -EACCES && fd != -EPERM) return EMBTIER_IO;
    return fail(EMBTIER_IO, "%s; open the store readonly, or copy it to where it can be written",
                embtier_last_error());
}

/* A writer that died may have published its commit, or the directory, without the last sync. Both
 * must be durable before anything is removed or built on them. */
embtier_status files_start(embtier_store *store)
{
    const char *directory = store->directory.text;
    struct listing listing = {0};
    store->durability->store_id =
        store->manifest.store_id ? store->manifest.store_id : fs->random();
    store->durability->needs_full_manifest =
        store->manifest.damaged_files > 0 || store->durability->rolling_back;
    embtier_status status = check_can_write(directory);
    if (status == EMBTIER_OK) status = directory_sync(directory);
    if (status == EMBTIER_OK) status = directory_sync(path_parent(directory).text);
    if (status == EMBTIER_OK) status = directory_list(directory, &listing);
    if (status == EMBTIER_OK && store->durability->rolling_back) {
        store->durability->abandoned_commit = listing_last_commit(&listing);
    } else if (status == EMBTIER_OK) {
        raise_floor(store, &listing);
        directory_remove_all(directory, &listing, FILE_PARTIAL);
        /* The write that filled the disk holds the only room that a store with no reserve has. */
        if (full_disk_is_near(store)) log_cut_tails(store->log);
        delete_obsolete(store, &listing);
    }
    listing_free(&listing);
    return status;
}
