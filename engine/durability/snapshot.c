/* Snapshots and restores: a commit's files, linked or copied into a store of their own. */
#include "engine/durability/snapshot.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "base/interrupt.h"
#include "engine/durability/commit.h"
#include "engine/durability/verify.h"
#include "tiers/ssd/format/reserve.h"

/* Copies the first bytes of a file, and syncs the copy. */
static embtier_status copy_bytes(int from, int to, uint64_t bytes, const char *from_path,
                                 const char *to_path)
{
    uint8_t *buffer = malloc(MIB);
    embtier_status status = buffer ? EMBTIER_OK : fail_memory();
    for (uint64_t done = 0; done < bytes && status == EMBTIER_OK; done += MIB) {
        size_t piece = min_u64(bytes - done, MIB);
        int64_t result = file_read(from, buffer, piece, done);
        if (result < 0)
            status = fail_io(result, "read", from_path);
        else if ((size_t)result < piece)
            status = fail_damaged(from_path, "it is cut short");
        else if ((result = file_write(to, buffer, piece, done)) < 0)
            status = fail_io(result, "write", to_path);
        else
            status = interrupt_poll();
    }
    free(buffer);
    return status == EMBTIER_OK ? file_sync(to, to_path) : status;
}

/* Hard-links a segment into the target directory, as a file of that kind. Where that is impossible,
 * it copies the segment's committed bytes. */
static embtier_status link_or_copy(const char *source, const char *target, enum file_kind kind,
                                   const struct manifest_segment *segment)
{
    struct path from_path = stored_path(source, FILE_SEGMENT, segment->id);
    struct path to_path = stored_path(target, kind, segment->id);
    embtier_status status = interrupt_poll();
    if (status != EMBTIER_OK || manifest_segment_is_attached(segment)) return status;
    int result = fs->link(from_path.text, to_path.text);
    if (result == 0) return EMBTIER_OK;
    /* Fall back to a copy if the target is on another file system, links are unsupported, or the
     * file may not be linked. After ENOENT, the copy reports which side is missing. */
    if (result != -EXDEV && result != -EPERM && result != -EMLINK && result != -EOPNOTSUPP &&
        result != -ENOSYS && result != -ENOENT)
        return fail_io(result, "create", to_path.text);

    int from = fs->open(from_path.text, O_RDONLY);
    if (from == -ENOENT) return fail_damaged(from_path.text, "it is missing");
    if (from < 0) return fail_io(from, "open", from_path.text);
    int to = fs->open(to_path.text, O_RDWR | O_CREAT | O_EXCL);
    status = to < 0 ? fail_io(to, "create", to_path.text)
                    : copy_bytes(from, to, footer_block_end(segment->last_footer), from_path.text,
                                 to_path.text);
    if (to >= 0) fs->close(to);
    fs->close(from);
    return status;
}

/* If the target has a file of that id already, the shorter of the two is the start of the longer
 * (L2). A longer one stays, since a version may need its end. Any other gives way to the source's,
 * which has just been verified. */
static embtier_status add_segment(const char *source, const char *target,
                                  const struct manifest_segment *segment)
{
    if (manifest_segment_is_attached(segment)) return EMBTIER_OK;
    struct path path = stored_path(target, FILE_SEGMENT, segment->id);
    int fd = fs->open(path.text, O_RDONLY);
    if (fd < 0 && fd != -ENOENT) return fail_io(fd, "open", path.text);
    if (fd >= 0) {
        int64_t bytes = fs->size(fd);
        bool is_same = fs->is_at(fd, stored_path(source, FILE_SEGMENT, segment->id).text);
        fs->close(fd);
        if (bytes < 0) return fail_io(bytes, "measure", path.text);
        if (is_same || (uint64_t)bytes > footer_block_end(segment->last_footer)) return EMBTIER_OK;
    }
    struct path partial = stored_path(target, FILE_PARTIAL, segment->id);
    embtier_status status = link_or_copy(source, target, FILE_PARTIAL, segment);
    int result = status == EMBTIER_OK ? fs->rename(partial.text, path.text) : 0;
    if (result < 0) status = fail_io(result, "create", path.text);
    if (status != EMBTIER_OK) fs->remove(partial.text);
    return status;
}

embtier_status snapshot_add_segments(const char *source, const struct manifest *manifest,
                                     const char *target)
{
    embtier_status status = EMBTIER_OK;
    for (size_t t = 0; t < manifest->table_count; t++)
        for (size_t s = 0; s < manifest->tables[t].segment_count && status == EMBTIER_OK; s++)
            status = add_segment(source, target, &manifest->tables[t].segments[s]);
    return status;
}

static void note_not_empty(void *context, const char *name)
{
    (void)name;
    *(bool *)context = true;
}

/* Tests, before any copying, whether a rename can replace this empty directory. */
static embtier_status check_replaceable(const char *target)
{
    struct path trial = stored_path(path_parent(target).text, FILE_PARTIAL, fs->random());
    int result = fs->mkdir(trial.text);
    if (result == 0 && (result = fs->rename(trial.text, target)) < 0) fs->remove(trial.text);
    if (result == 0) return EMBTIER_OK;
    if (result == -ENOSPC || result == -EDQUOT || result == -EIO || result == -ENOMEM)
        return fail_io(result, "create", target);
    return fail(EMBTIER_EXISTS,
                "the empty directory '%s' cannot be replaced (%s), as happens with a link or a "
                "mount point; name a new directory inside it",
                target, strerror(-result));
}

embtier_status store_check_target(const char *path, struct path *target_out)
{
    embtier_status status = path_absolute(path, target_out);
    if (status != EMBTIER_OK) return status;
    bool occupied = false;
    int result = fs->list(target_out->text, note_not_empty, &occupied);
    if (occupied || result == -ENOTDIR)
        return fail(EMBTIER_EXISTS,
                    "'%s' exists and is not an empty directory; remove it, or name a new directory",
                    target_out->text);
    if (result == 0) return check_replaceable(target_out->text);
    return result == -ENOENT ? EMBTIER_OK : fail_io(result, "list", target_out->text);
}

static void remove_unfinished(const char *directory, const struct manifest *manifest)
{
    for (size_t t = 0; t < manifest->table_count; t++)
        for (size_t s = 0; s < manifest->tables[t].segment_count; s++)
            fs->remove(
                stored_path(directory, FILE_SEGMENT, manifest->tables[t].segments[s].id).text);
    fs->remove(stored_path(directory, FILE_MANIFEST, manifest->number).text);
    fs->remove(stored_path(directory, FILE_VERSION, 1).text);
    fs->remove(stored_path(directory, FILE_STORE, manifest->store_id).text);
    fs->remove(directory);
}

embtier_status snapshot_fill(const char *source, struct manifest *manifest, const char *directory)
{
    int result = fs->mkdir(directory);
    if (result < 0) return fail_io(result, "make a directory in", path_parent(directory).text);
    embtier_status status = EMBTIER_OK;
    for (size_t t = 0; t < manifest->table_count; t++)
        for (size_t s = 0; s < manifest->tables[t].segment_count && status == EMBTIER_OK; s++)
            status =
                link_or_copy(source, directory, FILE_SEGMENT, &manifest->tables[t].segments[s]);
    /* The copy is a store of its own, with one full manifest and a new id. */
    manifest->base = manifest->floor = manifest->number;
    manifest->store_id = fs->random();
    if (status == EMBTIER_OK) status = reserve_resize(directory, manifest->store_id, 0, NULL);
    manifest->awaits_commit = false;
    /* The copy of a version has that version too, so that a checkpoint loads from it by name. */
    if (status == EMBTIER_OK && manifest->name[0])
        status = manifest_write_at(manifest, stored_path(directory, FILE_VERSION, 1).text);
    manifest->name[0] = 0;
    manifest->time_ns = 0;
    return status == EMBTIER_OK ? manifest_write(manifest, directory) : status;
}

/* Builds the new store beside the target and renames it, so that it appears complete or not at
 * all. */
static embtier_status build_snapshot(const char *source, struct manifest *manifest,
                                     const char *target)
{
    struct path partial = stored_path(path_parent(target).text, FILE_PARTIAL, fs->random());
    embtier_status status = snapshot_fill(source, manifest, partial.text);
    bool renamed = false;
    if (status == EMBTIER_OK) status = file_publish(partial.text, target, &renamed);
    if (!renamed) remove_unfinished(partial.text, manifest);
    return status;
}

static embtier_status note_damaged(struct verify *verify, uint64_t table_id, uint64_t segment_id,
                                   const embtier_damage *damage)
{
    (void)table_id;
    (void)damage;
    log_note_damaged(verify->store->log, segment_id);
    return EMBTIER_OK;
}

/* Verifies every segment first, because a hard link would pass damage on unnoticed. If store is not
 * NULL, its log learns of the damage that is found. */
static embtier_status check_and_copy(embtier_store *store, struct commit_reader *reader,
                                     const char *target)
{
    struct verify verify = {.options = &(embtier_verify_options){0},
                            .on_segment = store ? note_damaged : NULL,
                            .store = store};
    embtier_status status = verify_segments(&verify, reader);
    if (status == EMBTIER_OK) status = verify_verdict(&verify);
    if (status == EMBTIER_OK) status = directory_make_parents(target);
    return status == EMBTIER_OK ? build_snapshot(reader->directory, &reader->manifest, target)
                                : status;
}

/* Records the commit at which the last delta ended, if the store has changed since. A delta from
 * this snapshot then includes the rows written since that commit. It cannot know which keys were
 * removed in the gap, so it includes all rows of each table that lost any. It takes CATALOG_LOCK
 * shared, and STATE_LOCK. */
static void set_bridge(embtier_store *store, struct manifest *manifest)
{
    rwlock_lock_shared(&store->catalog_lock);
    mutex_lock(&store->state_lock);
    struct bridge end = store->durability->last_export.end;
    bool has_gap = store->durability->last_export.epoch && end.commit < manifest->number &&
                   end.state_id != manifest->state_id;
    manifest->bridge = has_gap ? end : (struct bridge){0};
    for (size_t t = 0; t < manifest->table_count; t++) {
        const embtier_table *table = table_with_id(store, manifest->tables[t].definition.id);
        manifest->tables[t].whole =
            has_gap && table && table->removed_in_epoch >= store->durability->last_export.epoch;
    }
    mutex_unlock(&store->state_lock);
    rwlock_unlock(&store->catalog_lock);
}

static embtier_status take_snapshot(embtier_store *store, const char *target)
{
    struct commit_reader reader = {.version_id = store->version_id};
    uint64_t number = 0;
    embtier_status status =
        store->version_id ? EMBTIER_OK : store_pin_commit(store, true, &reader.lock, &number);
    if (status == EMBTIER_OK)
        status = commit_reader_open(&reader, store->directory.text, number, store->io);
    if (status == EMBTIER_OK) {
        set_bridge(store, &reader.manifest);
        status = check_and_copy(store, &reader, target);
    }
    commit_reader_close(&reader);
    return status;
}

embtier_status store_snapshot(embtier_store *store, const char *path)
{
    struct path target;
    embtier_status status = store_check_target(path, &target);
    if (status == EMBTIER_OK) status = take_snapshot(store, target.text);
    /* Try again: a writer's next commit rewrites the damaged files that were just found, if it
     * can. */
    if (status == EMBTIER_CORRUPT && !store->options.readonly)
        status = take_snapshot(store, target.text);
    return status;
}

embtier_status store_restore(const char *snapshot_path, const char *path)
{
    struct path source, target;
    struct commit_reader reader = {0};
    struct io *io = NULL;
    embtier_status status = path_absolute(snapshot_path, &source);
    if (status == EMBTIER_OK) status = io_create(EMBTIER_IO_AUTO, false, &io);
    if (status == EMBTIER_OK) status = commit_reader_open_newest(&reader, source.text, io);
    if (status == EMBTIER_OK) status = store_check_target(path, &target);
    if (status == EMBTIER_OK) status = check_and_copy(NULL, &reader, target.text);
    commit_reader_close(&reader);
    io_free(io);
    return status;
}
