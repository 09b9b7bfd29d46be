/* The writer's directory: checking the files that the next commit builds on, and deleting obsolete
 * ones. Everything here needs COMMIT_LOCK. */
#include "engine/durability/files.h"

#include <errno.h>
#include <fcntl.h>

#include "engine/durability/commit.h"
#include "engine/durability/lost_rows.h"
#include "engine/durability/versions.h"
#include "tiers/ssd/format/reserve.h"

/* Files are opened by path, and the directory's lock does not stop anyone from renaming or
 * replacing it. */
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

/* Returns whether every manifest that the last commit builds on is in the listing. */
static bool lists_chain(const struct manifest *last, const struct listing *listing)
{
    for (uint64_t link = last->base; link < last->number; link++)
        if (!listing_has(listing, FILE_HISTORY, link) && !listing_has(listing, FILE_MANIFEST, link))
            return false;
    return listing_has(listing, FILE_MANIFEST, last->number);
}

/* A manifest that cannot be read just now counts as damaged, because writing a full manifest is
 * safe in either case. */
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
    if (status == EMBTIER_OK && !store->durability->repair_goes_back)
        status = directory_check_unmixed(directory, listing_out, last);
    if (status != EMBTIER_OK) return status;
    log_note_missing(store->log, listing_out);
    store->durability->needs_full_manifest |= !lists_chain(last, listing_out);
    /* Successive calls go round the chain, each starting where the last one stopped. */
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
    /* Keep a conditional commit from being skipped, since its compaction rewrites those files. */
    if (log_totals(store->log).files_to_rewrite) store->durability->compacted = true;
    return status;
}

/* ---- Deleting obsolete files ---- */

/* Brings the reserve file to its goal size, or leaves it empty while it is lent to a commit. */
static embtier_status fill_reserve(embtier_store *store, const struct listing *listing)
{
    const char *directory = store->directory.text;
    /* A .store file with another id is left from a store that was emptied, or from a repair. */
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
    else if (!store->durability->repair_goes_back)
        delete_obsolete(store, &listing);
    listing_free(&listing);
}

/* Call after a sync of the directory that followed the listing. The renames before the listing are
 * then durable, so no crash can bring back a .manifest below the lowest that it has. */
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
    /* Keep the previous commit's chain, for a repair to roll back to. The floor of commit N is
     * normally N - 2, so it cannot reveal a stray copy of manifest N - 1 or N - 2. Keep their
     * .history files, which can (D3 in tiers/ssd/format/directory.h). */
    store->durability->first_history =
        min_u64(previous->base, previous->number - (previous->number > 0));
    delete_obsolete(store, listing);
}

/* Checks that files can be created. A full disk passes, because the writer may have been opened to
 * free space. */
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

/* Returns whether a version, or a commit that a reader pins, may reach past the newest commit's end
 * of a segment in a way that the log does not know. */
static bool may_need_tails(const embtier_store *store, const struct listing *listing)
{
    bool unknown = listing->counts[FILE_UNTAGGED] > 0;
    for (size_t v = 0; v < store->durability->versions.count; v++)
        unknown |= store->durability->versions.items[v].unreadable;
    for (size_t t = 0; t < store->table_count && listing->counts[FILE_MANIFEST] > 1; t++)
        unknown |= store->tables[t]->rolled_back > listing->numbers[FILE_MANIFEST][0];
    return unknown;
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
        store->manifest.damaged_files > 0 || store->durability->repair_goes_back;
    /* A version in a newer format must be refused before any file changes. */
    embtier_status status = versions_read(directory, &store->durability->versions);
    if (status == EMBTIER_OK) status = check_can_write(directory);
    if (status == EMBTIER_OK) status = directory_sync(directory);
    if (status == EMBTIER_OK) status = directory_sync(path_parent(directory).text);
    if (status != EMBTIER_OK) return status;

    status = versions_start(store);
    if (status == EMBTIER_OK) status = directory_list(directory, &listing);
    if (status != EMBTIER_OK) goto done;
    if (store->durability->repair_goes_back) {
        /* A rollback deletes nothing until its own commit is durable. */
        store->durability->abandoned_commit = listing_last_commit(&listing);
    } else {
        raise_floor(store, &listing);
        directory_remove_all(directory, &listing, FILE_PARTIAL);
        /* With no reserve, the only space to gain may be the uncommitted writes that filled the
         * disk. */
        if (full_disk_is_near(store) && !may_need_tails(store, &listing)) log_cut_tails(store->log);
        delete_obsolete(store, &listing);
    }
done:
    listing_free(&listing);
    return status;
}
