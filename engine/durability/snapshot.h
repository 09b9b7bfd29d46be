/* Snapshots and restores: a commit's files, linked or copied into a store of their own. These calls
 * take their own locks. */
#ifndef ENGINE_DURABILITY_SNAPSHOT_H
#define ENGINE_DURABILITY_SNAPSHOT_H

#include "engine/core/store.h"

embtier_status store_snapshot(embtier_store *store, const char *path);
embtier_status store_restore(const char *snapshot_path, const char *path);

/* Makes a directory, and in it a store with the commit that manifest describes in source. It turns
 * manifest into that store's. After a failure, the caller removes what is there. */
embtier_status snapshot_fill(const char *source, struct manifest *manifest, const char *directory);
/* Gives the store in target each segment that manifest lists in source. No segment may be open for
 * appends there. The new names are not yet durable. */
embtier_status snapshot_add_segments(const char *source, const struct manifest *manifest,
                                     const char *target);

/* Checks that a new store can be renamed to this path, and returns the absolute path. An empty
 * directory there is replaced by a new one, as a trial. */
embtier_status store_check_target(const char *path, struct path *target_out);

#endif
