/* The new stores of a reshard, which land together or not at all. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "base/interrupt.h"
#include "engine/reshard.h"

/* Put an empty directory at the path by the rename that will put the store there, so that whatever
 * stands in its way shows before any copying. */
static embtier_status claim(struct target *target)
{
    const char *path = target->path.text;
    int fd = fs->open(path, O_RDONLY | O_DIRECTORY);
    target->existed = fd >= 0;
    if (fd >= 0) fs->close(fd);
    embtier_status status = directory_make_parents(path);
    if (status != EMBTIER_OK) return status;
    target->partial = stored_path(path_parent(path).text, FILE_PARTIAL, fs->random());
    int result = fs->mkdir(target->partial.text);
    if (result < 0) return fail_io(result, "create", path);
    result = fs->rename(target->partial.text, path);
    if (result < 0) {
        fs->remove(target->partial.text);
        return fail(EMBTIER_EXISTS,
                    "'%s' exists and cannot be replaced (%s); name a new directory, or an empty "
                    "one that is not a link or a mount point",
                    path, strerror(-result));
    }
    target->state = TARGET_CLAIMED;
    target->fd = fs->open(path, O_RDONLY | O_DIRECTORY);
    return target->fd < 0 ? fail_io(target->fd, "open", path) : EMBTIER_OK;
}

static void note_any(void *context, const char *name)
{
    (void)name;
    *(bool *)context = true;
}

/* Once all are claimed. A later claim has replaced or filled the directory of one that it meets. */
static embtier_status check_alone(const struct target *target)
{
    bool occupied = false;
    fs->list(target->path.text, note_any, &occupied);
    if (!occupied && fs->is_at(target->fd, target->path.text)) return EMBTIER_OK;
    return fail(EMBTIER_EXISTS, "the target '%s' %s; give each shard a directory of its own",
                target->path.text, occupied ? "holds another" : "is named twice");
}

static embtier_status open_partial(struct target *target, uint32_t made)
{
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.path = target->partial.text;
    options.dram_bytes = clamp(256 * MIB / made, EMBTIER_MIN_DRAM_BYTES, 32 * MIB);
    options.threads = (uint32_t)most(options.threads / made, 1);
    return store_open(&options, &target->store);
}

embtier_status targets_begin(struct target *targets, const char *const *paths, uint32_t count)
{
    embtier_status status = EMBTIER_OK;
    uint32_t made = 0;
    for (uint32_t t = 0; t < count && status == EMBTIER_OK; t++) {
        if (!paths[t]) continue;
        made++;
        status = path_absolute(paths[t], &targets[t].path);
        if (status == EMBTIER_OK) status = claim(&targets[t]);
    }
    for (uint32_t t = 0; t < count && status == EMBTIER_OK; t++)
        if (paths[t]) status = check_alone(&targets[t]);
    for (uint32_t t = 0; t < count && status == EMBTIER_OK; t++)
        if (paths[t]) status = open_partial(&targets[t], made);
    return status;
}

static embtier_status land(struct target *target)
{
    int result = fs->rename(target->partial.text, target->path.text);
    if (result < 0) return fail_io(result, "move the new store to", target->path.text);
    target->state = TARGET_LANDED;
    return EMBTIER_OK;
}

static void undo(const struct target *target)
{
    const char *path = target->path.text, *partial = target->partial.text;
    if (target->state == TARGET_LANDED && fs->rename(path, partial) == 0) fs->mkdir(path);
    struct listing listing = {0};
    directory_list(partial, &listing);
    for (enum file_kind kind = 0; kind < FILE_KINDS; kind++)
        directory_remove_all(partial, &listing, kind);
    listing_free(&listing);
    fs->remove(partial);
    if (!target->existed) fs->remove(path);
}

embtier_status targets_end(struct target *targets, uint32_t count, const void *meta,
                           size_t meta_bytes, embtier_status status)
{
    const struct commit_request request = {.meta = meta, .meta_bytes = meta_bytes};
    for (struct target *target = targets; target < targets + count; target++) {
        if (target->state == TARGET_CLAIMED && target->fd >= 0) fs->close(target->fd);
        if (!target->store) continue;
        if (status == EMBTIER_OK) status = interrupt_poll();
        if (status == EMBTIER_OK) status = store_commit(target->store, &request, NULL);
        store_free(target->store);
        target->store = NULL;
    }
    /* Nothing comes between the renames, since a crash there leaves some stores without the rest.
     */
    for (uint32_t t = 0; t < count && status == EMBTIER_OK; t++)
        if (targets[t].state == TARGET_CLAIMED) status = land(&targets[t]);
    for (uint32_t t = 0; t < count && status == EMBTIER_OK; t++)
        if (targets[t].state == TARGET_LANDED)
            status = directory_sync(path_parent(targets[t].path.text).text);
    if (status == EMBTIER_OK) return status;

    struct failure failure = {0}; /* Undoing may replace the message. */
    failure_keep(&failure, status);
    for (uint32_t t = count; t-- > 0;)
        if (targets[t].state != TARGET_UNUSED) undo(&targets[t]);
    return failure_raise(&failure);
}
