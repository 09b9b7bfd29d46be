/* Opening a store for a repair. engine.h has the ordinary open. */
#ifndef ENGINE_OPEN_H
#define ENGINE_OPEN_H

#include "engine/engine.h"

/* Opens as a writer that tolerates unreadable sectors: at the newest commit, or at to_commit. */
embtier_status store_open_for_repair(const char *path, uint64_t to_commit,
                                     embtier_store **store_out);

#endif
