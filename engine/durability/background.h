/* The writer's background thread. It writes the log's full blocks, compacts, and tries again what
 * has failed. */
#ifndef ENGINE_DURABILITY_BACKGROUND_H
#define ENGINE_DURABILITY_BACKGROUND_H

#include "engine/core/store.h"

/* Does nothing if the store's options ask for no background threads. */
embtier_status background_start(embtier_store *store);
void background_stop(embtier_store *store);

/* Call after each write, with its status and with no lock held except COMMIT_LOCK. In a store with
 * no background thread, it does that thread's work. Returns status. */
embtier_status background_catch_up(embtier_store *store, embtier_status status);

#endif
