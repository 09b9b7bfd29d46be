/* Creating the new stores of a reshard, and publishing all of them or none. */
#include <errno.h>
#include <fcntl.h>

#include "base/interrupt.h"
#include "engine/durability/snapshot.h"
#include "engine/engine.h"
#include "engine/offline/reshard_targets.h"

/* Puts a new empty directory at the path. store_check_target replaces one that is already there. */
static embtier_status reserve_path(struct target *target, const char *given_path)
{
    const char *path = target->path.text;
    embtier_status status = store_check_target(given_path, &target->path);
    if (status == EMBTIER_OK) status = directory_make_parents(path);
    if (status != EMBTIER_OK) return status;
    int result = fs->mkdir(path);
    target->existed = result == -EEXIST;
    if (result < 0 && !target->existed) return fail_io(result, "create", path);
    target->partial = stored_path(path_parent(path).text, FILE_PARTIAL, fs->random());
    target->state = TARGET_RESERVED;
    target->fd = fs->open(path, O_RDONLY | O_DIRECTORY);
    return target->fd < 0 ? fail_io(target->fd, "open", path) : EMBTIER_OK;
}

/* Call once all paths are reserved. If a later target has the same path, it has replaced this one's
 * directory; if its path lies inside, that directory is no longer empty. */
static embtier_status check_no_overlap(const struct target *target)
{
    const char *path = target->path.text;
    bool is_duplicate = !fs->is_at(target->fd, path);
    embtier_status status =
        is_duplicate ? EMBTIER_EXISTS : store_check_target(path, &(struct path){0});
    if (status != EMBTIER_EXISTS) return status;
    return fail(status, "the target '%s' %s; give each shard a directory of its own", path,
                is_duplicate ? "is named twice" : "holds another");
}

/* Opens a target's store under its temporary name, with a share of the memory and threads. */
static embtier_status open_partial(struct target *target, uint32_t target_count)
{
    embtier_store_options options = engine_default_options();
    options.path = target->partial.text;
    options.dram_bytes = clamp(256 * MIB / target_count, EMBTIER_MIN_DRAM_BYTES, 32 * MIB);
    options.threads = fs->native ? (uint32_t)max_u64(options.threads / target_count, 1) : 1;
    options.background = fs->native;
    return engine_open(&options, &target->store);
}

embtier_status targets_begin(struct target *targets, const char *const *paths, uint32_t count)
{
    embtier_status status = EMBTIER_OK;
    uint32_t target_count = 0;
    for (uint32_t t = 0; t < count && status == EMBTIER_OK; t++) {
        if (!paths[t]) continue;
        target_count++;
        status = reserve_path(&targets[t], paths[t]);
    }
    for (uint32_t t = 0; t < count && status == EMBTIER_OK; t++)
        if (paths[t]) status = check_no_overlap(&targets[t]);
    for (uint32_t t = 0; t < count && status == EMBTIER_OK; t++)
        if (paths[t]) status = open_partial(&targets[t], target_count);
    return status;
}

static embtier_status publish(struct target *target)
{
    int result = fs->rename(target->partial.text, target->path.text);
    if (result < 0) return fail_io(result, "move the new store to", target->path.text);
    target->state = TARGET_PUBLISHED;
    return EMBTIER_OK;
}

/* Removes a target's store, and restores the empty directory if there was one before. */
static void undo(const struct target *target)
{
    const char *path = target->path.text, *partial = target->partial.text;
    if (target->state == TARGET_PUBLISHED && fs->rename(path, partial) == 0) fs->mkdir(path);
    directory_remove(partial);
    if (!target->existed) fs->remove(path);
}

embtier_status targets_end(struct target *targets, uint32_t count, const void *meta,
                           size_t meta_bytes, embtier_status status)
{
    for (struct target *target = targets; target < targets + count; target++) {
        if (target->state == TARGET_RESERVED && target->fd >= 0) fs->close(target->fd);
        if (!target->store) continue;
        if (status == EMBTIER_OK) status = interrupt_poll();
        if (status == EMBTIER_OK) status = engine_commit(target->store, meta, meta_bytes, NULL);
        engine_abandon(target->store);
        target->store = NULL;
    }
    /* Do the renames back to back, because a crash between them publishes only some stores. */
    for (uint32_t t = 0; t < count && status == EMBTIER_OK; t++)
        if (targets[t].state == TARGET_RESERVED) status = publish(&targets[t]);
    for (uint32_t t = 0; t < count && status == EMBTIER_OK; t++)
        if (targets[t].state == TARGET_PUBLISHED)
            status = directory_sync(path_parent(targets[t].path.text).text);
    if (status == EMBTIER_OK) return status;

    struct failure failure = {0}; /* Undoing may replace the message. */
    failure_keep(&failure, status);
    for (uint32_t t = count; t-- > 0;)
        if (targets[t].state != TARGET_UNUSED) undo(&targets[t]);
    return failure_raise(&failure);
}
