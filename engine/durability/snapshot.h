/* Snapshots and restores: a commit's files, linked or copied into a store of their own. These calls
 * take their own locks. */
#ifndef ENGINE_DURABILITY_SNAPSHOT_H
#define ENGINE_DURABILITY_SNAPSHOT_H

#include "engine/core/store.h"

embtier_status store_snapshot(embtier_store *store, const char *path);
embtier_status store_restore(const char *snapshot_path, const char *path);

/* Checks that a new store can be renamed to this path, and returns the absolute path. An empty
 * directory there is replaced by a new one, as a trial. */
embtier_status store_check_target(const char *path, struct path *target_out);

#endif
