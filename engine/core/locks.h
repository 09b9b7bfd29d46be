/* The checks and locks that begin a call on a store. base/lock.h lists the locks in their order.
 *
 * A call that reads rows holds CATALOG_LOCK shared, so reads run beside one another, and beside
 * writes and commits. A call that writes holds WRITE_BARRIER shared, its tables' TABLE_WRITE_LOCK,
 * and CATALOG_LOCK shared. Both kinds then take each stripe's lock only while they work in it. */
#ifndef ENGINE_CORE_LOCKS_H
#define ENGINE_CORE_LOCKS_H

#include "engine/core/table.h"

/* Returns EMBTIER_FORKED in a child of the process that opened the store. */
embtier_status store_check_process(const embtier_store *store);
/* Checks the process, and that the store has a directory. what names the call that needs one. */
embtier_status store_check_stored(const embtier_store *store, const char *what);
/* Checks the process, that the store is the writer, and that neither a sync nor the GPU has failed.
 */
embtier_status store_check_writable(embtier_store *store);
/* Returns EMBTIER_CORRUPT if the table has lost rows together with their keys. It then cannot say
 * that a key is absent, nor take a write, which might give a key a second record. */
embtier_status table_check_named(const embtier_table *table);

/* Each of the locking calls below returns EMBTIER_NOT_FOUND if a feature's table has been dropped.
 * After any failure, no lock is held. */

embtier_status store_lock_reading(embtier_store *store, const struct feature *features,
                                  size_t count);
/* Returns WOULD_WAIT if CATALOG_LOCK is held exclusively, or someone waits for that: the calls
 * ahead of them may be reading the SSD. */
embtier_status store_try_lock_reading(embtier_store *store, const struct feature *features,
                                      size_t count);
void store_unlock_reading(embtier_store *store);

/* Takes the locks of a write, even in a readonly store. A lookup through the GPU needs them too. */
embtier_status store_lock_tables(embtier_store *store, const struct feature *features,
                                 size_t count);
/* Takes the same locks, and checks that the store and the tables accept writes. */
embtier_status store_lock_writing(embtier_store *store, const struct feature *features,
                                  size_t count);
/* Undoes store_lock_tables or store_lock_writing. */
void store_unlock_tables(embtier_store *store, const struct feature *features, size_t count);

/* Shorthands for a call on one table. */
embtier_status table_lock_reading(embtier_table *table);
void table_unlock_reading(embtier_table *table);
embtier_status table_lock_writing(embtier_table *table);
void table_unlock_writing(embtier_table *table);

/* Takes only TABLE_WRITE_LOCK and CATALOG_LOCK, to move records while the table's writes wait. It
 * changes no row, so it does not wait for a commit. */
embtier_status table_lock_moving(embtier_table *table);
void table_unlock_moving(embtier_table *table);

/* A thread waits for one stripe at a time, and does no I/O while it holds one. */

static inline void stripe_lock_shared(embtier_store *store, uint32_t stripe)
{
    rwlock_lock_shared(&store->placement.stripes[stripe].lock);
}

static inline bool stripe_try_lock_shared(embtier_store *store, uint32_t stripe)
{
    return rwlock_try_lock_shared(&store->placement.stripes[stripe].lock);
}

static inline void stripe_lock_exclusive(embtier_store *store, uint32_t stripe)
{
    rwlock_lock_exclusive(&store->placement.stripes[stripe].lock);
}

static inline void stripe_unlock(embtier_store *store, uint32_t stripe)
{
    rwlock_unlock(&store->placement.stripes[stripe].lock);
}

/* Returns once every thread that holds a stripe now has let go of it. */
void stripes_wait_for_holders(embtier_store *store);

#endif
