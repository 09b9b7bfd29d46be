/* The checks and locks that begin a call on a store. */
#include "engine/core/locks.h"

#include <inttypes.h>

embtier_status store_check_process(const embtier_store *store)
{
    if (store->fork_generation == fork_generation()) return EMBTIER_OK;
    return fail(EMBTIER_FORKED,
                "this store was opened before a fork, and belongs to the parent process; "
                "open it again in the child, readonly");
}

embtier_status store_check_stored(const embtier_store *store, const char *what)
{
    if (store->log) return store_check_process(store);
    return fail(EMBTIER_INVALID, "%s needs a store with a directory; open the store with a path",
                what);
}

embtier_status store_check_writable(embtier_store *store)
{
    embtier_status status = store_check_process(store);
    if (status != EMBTIER_OK) return status;
    if (store->options.readonly)
        return fail(EMBTIER_READ_ONLY, "'%s' is open readonly; open it as the writer to change it",
                    store->directory.text);
    status = store->gpu_stage ? failure_raise(&store->gpu_stage->gpu.failure) : EMBTIER_OK;
    return status == EMBTIER_OK ? log_check_writable(store->log) : status;
}

embtier_status table_check_named(const embtier_table *table)
{
    uint64_t rows = ssd_unnamed_records(table->ssd);
    if (rows == 0) return EMBTIER_OK;
    return fail(EMBTIER_CORRUPT,
                "table '%s' has lost %" PRIu64 " rows together with their keys, so it can neither "
                "tell an absent key nor take a write; put back the file that 'embtier verify' "
                "names and reopen the store, or give the rows up with 'embtier repair'",
                table->definition.name, rows);
}

/* Needs CATALOG_LOCK, and lets go of it if it fails. */
static embtier_status check_not_dropped(embtier_store *store, const struct feature *features,
                                        size_t count)
{
    for (size_t f = 0; f < count; f++) {
        if (!features[f].table->dropped) continue;
        store_unlock_reading(store);
        return fail(EMBTIER_NOT_FOUND, "table '%s' was dropped",
                    features[f].table->definition.name);
    }
    return EMBTIER_OK;
}

embtier_status store_lock_reading(embtier_store *store, const struct feature *features,
                                  size_t count)
{
    embtier_status status = store_check_process(store);
    if (status != EMBTIER_OK) return status;
    rwlock_lock_shared(&store->catalog_lock);
    return check_not_dropped(store, features, count);
}

embtier_status store_try_lock_reading(embtier_store *store, const struct feature *features,
                                      size_t count)
{
    embtier_status status = store_check_process(store);
    if (status != EMBTIER_OK) return status;
    if (!rwlock_try_lock_shared(&store->catalog_lock)) return WOULD_WAIT;
    return check_not_dropped(store, features, count);
}

void store_unlock_reading(embtier_store *store)
{
    rwlock_unlock(&store->catalog_lock);
}

static void for_each_write_lock(embtier_store *store, const struct feature *features, size_t count,
                                void (*act)(struct mutex *))
{
    if (store->gpu_stage) act(&store->gpu_stage->lock);
    for (size_t f = 0; f < count && !store->gpu_stage; f++) {
        if (f > 0 && features[f].table == features[f - 1].table) continue;
        assert((f == 0 || features[f].table->serial > features[f - 1].table->serial) &&
               "tables are locked in the order of their serials");
        embtier_table *table = features[f].table;
        act(&(table->owner ? table->owner : table)->write_lock);
    }
}

embtier_status store_lock_tables(embtier_store *store, const struct feature *features, size_t count)
{
    rwlock_lock_shared(&store->write_barrier);
    for_each_write_lock(store, features, count, mutex_lock);
    embtier_status status = store_lock_reading(store, features, count);
    if (status == EMBTIER_OK) return status;
    for_each_write_lock(store, features, count, mutex_unlock);
    rwlock_unlock(&store->write_barrier);
    return status;
}

/* Takes the locks of store_lock_tables, once the tables' caches hold whole rows. An attached table
 * that caches rows as stored changes over here, with those locks released. */
static embtier_status lock_with_whole_rows(embtier_store *store, const struct feature *features,
                                           size_t count)
{
    for (;;) {
        embtier_status status = store_lock_tables(store, features, count);
        size_t f = 0;
        while (status == EMBTIER_OK && f < count && !features[f].table->caches_as_stored) f++;
        if (status != EMBTIER_OK || f == count) return status;
        store_unlock_tables(store, features, count);
        rwlock_lock_exclusive(&store->catalog_lock);
        if (!features[f].table->dropped) table_cache_as_stored(features[f].table, false);
        rwlock_unlock(&store->catalog_lock);
    }
}

embtier_status store_lock_writing(embtier_store *store, const struct feature *features,
                                  size_t count)
{
    embtier_status status = store_check_writable(store);
    if (status == EMBTIER_OK) status = lock_with_whole_rows(store, features, count);
    if (status != EMBTIER_OK) return status;
    for (size_t f = 0; f < count && status == EMBTIER_OK; f++) {
        const embtier_table *table = features[f].table;
        status = table_check_named(table);
        if (status == EMBTIER_OK && table->counts) status = table_check_named(table->counts);
        if (status == EMBTIER_OK && table->texts) status = table_check_named(table->texts);
    }
    if (status != EMBTIER_OK) store_unlock_tables(store, features, count);
    return status;
}

void store_unlock_tables(embtier_store *store, const struct feature *features, size_t count)
{
    store_unlock_reading(store);
    for_each_write_lock(store, features, count, mutex_unlock);
    rwlock_unlock(&store->write_barrier);
}

embtier_status table_lock_reading(embtier_table *table)
{
    return store_lock_reading(table->store, &(struct feature){.table = table}, 1);
}

void table_unlock_reading(embtier_table *table)
{
    store_unlock_reading(table->store);
}

embtier_status table_lock_writing(embtier_table *table)
{
    return store_lock_writing(table->store, &(struct feature){.table = table}, 1);
}

void table_unlock_writing(embtier_table *table)
{
    store_unlock_tables(table->store, &(struct feature){.table = table}, 1);
}

embtier_status table_lock_moving(embtier_table *table)
{
    const struct feature feature = {.table = table};
    for_each_write_lock(table->store, &feature, 1, mutex_lock);
    embtier_status status = table_lock_reading(table);
    if (status != EMBTIER_OK) for_each_write_lock(table->store, &feature, 1, mutex_unlock);
    return status;
}

void table_unlock_moving(embtier_table *table)
{
    table_unlock_reading(table);
    for_each_write_lock(table->store, &(struct feature){.table = table}, 1, mutex_unlock);
}

void stripes_wait_for_holders(embtier_store *store)
{
    for (uint32_t s = 0; s < store->stripe_count; s++) {
        stripe_lock_exclusive(store, s);
        stripe_unlock(store, s);
    }
}
