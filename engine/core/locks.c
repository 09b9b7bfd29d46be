/* The locks that a call on rows takes. */
#include <inttypes.h>

#include "engine/core/store.h"

static embtier_status enter(embtier_store *store, const struct feature *features, size_t count,
                            int (*lock)(pthread_rwlock_t *))
{
    embtier_status status = store_check_process(store);
    if (status != EMBTIER_OK) return status;
    if (lock(&store->catalog_lock) != 0) return WOULD_WAIT;
    for (size_t f = 0; f < count; f++) {
        if (!features[f].table->dropped) continue;
        store_leave(store);
        return fail(EMBTIER_NOT_FOUND, "table '%s' was dropped",
                    features[f].table->definition.name);
    }
    return EMBTIER_OK;
}

embtier_status store_enter(embtier_store *store, const struct feature *features, size_t count)
{
    return enter(store, features, count, pthread_rwlock_rdlock);
}

embtier_status store_try_enter(embtier_store *store, const struct feature *features, size_t count)
{
    return enter(store, features, count, pthread_rwlock_tryrdlock);
}

void store_leave(embtier_store *store)
{
    pthread_rwlock_unlock(&store->catalog_lock);
}

static void on_write_locks(embtier_store *store, const struct feature *features, size_t count,
                           int (*act)(pthread_mutex_t *))
{
    if (store->gpu_stage) act(&store->gpu_stage->lock);
    for (size_t f = 0; f < count && !store->gpu_stage; f++)
        if (f == 0 || features[f].table != features[f - 1].table)
            act(&features[f].table->write_lock);
}

embtier_status store_lock_tables(embtier_store *store, const struct feature *features, size_t count)
{
    pthread_rwlock_rdlock(&store->write_barrier);
    on_write_locks(store, features, count, pthread_mutex_lock);
    embtier_status status = store_enter(store, features, count);
    if (status == EMBTIER_OK) return status;
    on_write_locks(store, features, count, pthread_mutex_unlock);
    pthread_rwlock_unlock(&store->write_barrier);
    return status;
}

embtier_status table_check_named(const embtier_table *table)
{
    uint64_t rows = table->log.unnamed_count;
    if (rows == 0) return EMBTIER_OK;
    return fail(EMBTIER_CORRUPT,
                "table '%s' has lost %" PRIu64 " rows together with their keys, so it can neither "
                "tell an absent key nor take a write; put back the file that 'embtier verify' "
                "names and reopen the store, or give the rows up with 'embtier repair'",
                table->definition.name, rows);
}

embtier_status store_enter_writing(embtier_store *store, const struct feature *features,
                                   size_t count)
{
    embtier_status status = store_check_writable(store);
    if (status == EMBTIER_OK) status = store_lock_tables(store, features, count);
    if (status != EMBTIER_OK) return status;
    for (size_t f = 0; f < count && status == EMBTIER_OK; f++) {
        const embtier_table *table = features[f].table;
        status = table_check_named(table);
        if (status == EMBTIER_OK && table->counts) status = table_check_named(table->counts);
    }
    if (status != EMBTIER_OK) store_unlock_tables(store, features, count);
    return status;
}

void store_unlock_tables(embtier_store *store, const struct feature *features, size_t count)
{
    store_leave(store);
    on_write_locks(store, features, count, pthread_mutex_unlock);
    pthread_rwlock_unlock(&store->write_barrier);
}

embtier_status store_leave_writing(embtier_store *store, const struct feature *features,
                                   size_t count, embtier_status status)
{
    store_unlock_tables(store, features, count);
    /* After a failure that work could replace its message. */
    if (status == EMBTIER_OK) background_catch_up(store);
    return status;
}

embtier_status table_enter(embtier_table *table)
{
    return store_enter(table->store, &(struct feature){.table = table}, 1);
}

void table_leave(embtier_table *table)
{
    store_leave(table->store);
}

embtier_status table_enter_writing(embtier_table *table)
{
    return store_enter_writing(table->store, &(struct feature){.table = table}, 1);
}

embtier_status table_leave_writing(embtier_table *table, embtier_status status)
{
    return store_leave_writing(table->store, &(struct feature){.table = table}, 1, status);
}
