/* Moving a store to a stored commit: from nothing at an open, or from a reader's last commit. */
#ifndef ENGINE_DURABILITY_RECOVER_H
#define ENGINE_DURABILITY_RECOVER_H

#include "engine/core/store.h"

/* Loads the commit of that number. Needs COMMIT_LOCK, and the caller must keep the commit's files
 * from being deleted. A failure leaves the store as it was. */
embtier_status store_load(embtier_store *store, uint64_t number);
/* Moves a reader to the newest commit: with reopens, even if that is in another directory which has
 * taken the path. It takes its own locks. */
embtier_status store_refresh(embtier_store *store, bool reopens);

#endif
