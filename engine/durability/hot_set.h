/* The hot set file, which lets the cache start warm. If the store has no hot_set_path, these calls
 * do nothing. */
#ifndef ENGINE_DURABILITY_HOT_SET_H
#define ENGINE_DURABILITY_HOT_SET_H

#include "engine/core/store.h"

/* Checks that the file is absent or is a hot set, and sets store->hot_set. */
embtier_status hot_set_open(embtier_store *store);
/* Starts to read the file's rows into the cache. It does so on a thread of its own if the store has
 * background threads. */
embtier_status hot_set_reload(embtier_store *store);
bool hot_set_is_reloading(const embtier_store *store);
void hot_set_stop(embtier_store *store);
/* Writes the cached keys to the file. No other thread may be using the store. */
embtier_status hot_set_save(embtier_store *store);
void hot_set_free(embtier_store *store);

#endif
