/* The prefetcher: a queue of lookups that return nothing, and the thread that runs them. */
#ifndef ENGINE_ACCESS_PREFETCH_H
#define ENGINE_ACCESS_PREFETCH_H

#include "engine/core/table.h"

/* The prefetcher's thread calls this, with no lock held, once it has read the rows into DRAM. */
typedef void prefetch_done(embtier_store *store, const struct feature *features, size_t count);

/* Sets store->prefetcher. The thread starts at the first prefetch. done may be NULL. */
embtier_status prefetcher_create(embtier_store *store, prefetch_done *done);
/* Stops the thread, and drops the queue. No call may be under way. */
void prefetcher_free(embtier_store *store);

/* Needs CATALOG_LOCK. Queues a copy of the keys, or drops them if the queue is full. A store with
 * no background threads reads the rows at once. */
embtier_status store_prefetch(embtier_store *store, const struct feature *features, size_t count);
/* Work that must come before a prefetch, such as waiting for its keys. run is called once, with no
 * lock held: by the prefetcher's thread, or as cancelled when that stops. */
struct prefetch_task {
    struct prefetch_task *next;
    void (*run)(embtier_store *store, struct prefetch_task *task, bool cancelled);
};

/* Queues a task, unless it fails. The store must have background threads. */
embtier_status prefetch_defer(embtier_store *store, struct prefetch_task *task);
/* Needs CATALOG_LOCK. If a lookup's misses look like the keys of an unfinished prefetch, runs that
 * or waits for it, so that the rows are not read twice. Miss i is keys[positions[i]], or with NULL
 * positions keys[i]. */
void prefetch_await(embtier_table *table, const int64_t *keys, const uint32_t *positions,
                    size_t count);

#endif
