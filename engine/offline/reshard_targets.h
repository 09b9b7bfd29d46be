/* The new stores of a reshard. Each is built beside its path and then renamed, so that a failure
 * leaves none of them. */
#ifndef ENGINE_OFFLINE_RESHARD_TARGETS_H
#define ENGINE_OFFLINE_RESHARD_TARGETS_H

#include "engine/core/store.h"

struct target {
    embtier_store *store; /* NULL if it is left out, or once it is committed. */
    struct path path, partial;
    int fd; /* The empty directory at path, kept open to detect two paths that lead to one place. */
    enum { TARGET_UNUSED, TARGET_RESERVED, TARGET_PUBLISHED } state;
    bool existed;
};

/* Opens an empty store for each path that is not NULL. The targets start zeroed, and need
 * targets_end even if this fails. */
embtier_status targets_begin(struct target *targets, const char *const *paths, uint32_t count);

/* If status is EMBTIER_OK, commits all targets and then renames them into place. Otherwise, or if
 * that fails, it removes them. Returns the final status. */
embtier_status targets_end(struct target *targets, uint32_t count, const void *meta,
                           size_t meta_bytes, embtier_status status);

#endif
