/* Snapshots and restores: a commit's files, linked or copied into a store of their own. */
#include "engine/snapshot.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "base/interrupt.h"

static embtier_status copy_bytes(int from, int to, uint64_t bytes, const char *from_path,
                                 const char *to_path)
{
    uint8_t *buffer = malloc(MIB);
    embtier_status status = buffer ? EMBTIER_OK : fail_memory();
    for (uint64_t done = 0; done < bytes && status == EMBTIER_OK; done += MIB) {
        size_t piece = least(bytes - done, MIB);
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

static embtier_status link_or_copy(const char *source, const char *target,
                                   const struct manifest_segment *segment)
{
    struct path from_path = stored_path(source, FILE_SEGMENT, segment->id);
    struct path to_path = stored_path(target, FILE_SEGMENT, segment->id);
    embtier_status status = interrupt_poll();
    if (status != EMBTIER_OK) return status;
    int result = fs->link(from_path.text, to_path.text);
    if (result == 0) return EMBTIER_OK;
    /* Another file system, one without links, or a file that is not ours to link. For ENOENT, the
     * copy finds which side is missing. */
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

static void note_any(void *context, const char *name)
{
    (void)name;
    *(bool *)context = true;
}

/* Find out before any copying whether a rename can take the place of this empty directory. */
static embtier_status check_replaceable(const char *target)
{
    struct path trial = stored_path(path_parent(target).text, FILE_PARTIAL, fs->random());
    int result = fs->mkdir(trial.text);
    if (result == 0 && (result = fs->rename(trial.text, target)) < 0) fs->remove(trial.text);
    if (result == 0) return EMBTIER_OK;
    if (result == -ENOSPC || result == -EDQUOT || result == -EIO)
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
    int result = fs->list(target_out->text, note_any, &occupied);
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
    fs->remove(directory);
}

/* It is built beside the target and renamed, so it appears whole or not at all. */
static embtier_status build(const char *source, struct manifest *manifest, const char *target)
{
    struct path parent = path_parent(target),
                partial = stored_path(parent.text, FILE_PARTIAL, fs->random());
    int result = fs->mkdir(partial.text);
    if (result < 0) return fail_io(result, "create", target);
    embtier_status status = EMBTIER_OK;
    for (size_t t = 0; t < manifest->table_count; t++)
        for (size_t s = 0; s < manifest->tables[t].segment_count && status == EMBTIER_OK; s++)
            status = link_or_copy(source, partial.text, &manifest->tables[t].segments[s]);
    manifest->base = manifest->number;
    if (status == EMBTIER_OK) status = manifest_write(manifest, partial.text, NULL);
    if (status == EMBTIER_OK && (result = fs->rename(partial.text, target)) < 0)
        status = fail_io(result, "move the new store to", target);
    if (status == EMBTIER_OK) return directory_sync(parent.text);
    remove_unfinished(partial.text, manifest);
    return status;
}

/* The caller has pinned the commit. */
static embtier_status copy_commit(const char *source, uint64_t number, const char *target)
{
    struct manifest manifest = {0};
    embtier_status status = manifest_load(source, number, NULL, &manifest);
    if (status == EMBTIER_OK) status = directory_make_parents(target);
    if (status == EMBTIER_OK) status = build(source, &manifest, target);
    manifest_free(&manifest);
    return status;
}

embtier_status store_snapshot(embtier_store *store, const char *path)
{
    struct path target;
    struct file_lock lock = {0};
    uint64_t number = 0;
    embtier_status status = store_check_stored(store, "a snapshot");
    if (status == EMBTIER_OK) status = store_check_target(path, &target);
    if (status == EMBTIER_OK) status = store_pin_commit(store, true, &lock, &number);
    if (status == EMBTIER_OK) status = copy_commit(store->directory.text, number, target.text);
    file_lock_release(&lock);
    return status;
}

embtier_status store_restore(const char *snapshot_path, const char *path)
{
    struct path source, target;
    struct file_lock lock = {0};
    uint64_t number = 0;
    embtier_status status = path_absolute(snapshot_path, &source);
    if (status == EMBTIER_OK) status = directory_pin_newest(source.text, &lock, &number);
    if (status == EMBTIER_OK) status = store_check_target(path, &target);
    if (status == EMBTIER_OK) status = copy_commit(source.text, number, target.text);
    file_lock_release(&lock);
    return status;
}
