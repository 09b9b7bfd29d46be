/* What a snapshot shares with other makers of new stores. */
#ifndef ENGINE_DURABILITY_SNAPSHOT_H
#define ENGINE_DURABILITY_SNAPSHOT_H

#include "engine/core/store.h"

/* Check that a new store can be renamed to this path, and give the path in full. */
embtier_status store_check_target(const char *path, struct path *target_out);

#endif
