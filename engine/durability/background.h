/* The writer's background thread. It writes the log's full blocks, packs, compacts, and tries again
 * what has failed. */
#ifndef ENGINE_DURABILITY_BACKGROUND_H
#define ENGINE_DURABILITY_BACKGROUND_H

#include "engine/core/store.h"

/* Does nothing if the store's options ask for no background threads. */
embtier_status background_start(embtier_store *store);
void background_stop(embtier_store *store);

/* Call after each write, with its status and with no lock held except COMMIT_LOCK. It packs the
 * table if the background thread is far behind. In a store with no such thread, it does all that
 * thread's work. Returns status. */
embtier_status background_catch_up(embtier_table *table, embtier_status status);

#endif
