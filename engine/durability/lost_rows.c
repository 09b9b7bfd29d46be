/* Rows whose records cannot be read. The key index still knows their keys. */
#include <stdatomic.h>
#include <stdlib.h>

#include "engine/core/store.h"

struct found_key {
    uint64_t hash, address;
};

embtier_status table_find_keys(embtier_table *table, const struct record_set *set, key_visit *visit,
                               void *context)
{
    enum { AT_ONCE = 256 };
    uint64_t hashes[AT_ONCE], addresses[AT_ONCE];
    embtier_status status = EMBTIER_OK;
    for (uint32_t number = 0; number < KEY_TABLES && status == EMBTIER_OK; number++) {
        pthread_rwlock_t *lock =
            stripe_lock_of(table->store, (uint64_t)number << (64 - KEY_TABLE_BITS));
        struct found_key *found = NULL;
        size_t found_count = 0;
        uint64_t place = 0;
        pthread_rwlock_rdlock(lock);
        for (size_t count;
             status == EMBTIER_OK && (count = key_index_list(&table->log.index, number, &place,
                                                             hashes, addresses, AT_ONCE));) {
            for (size_t i = 0; i < count && status == EMBTIER_OK; i++) {
                if (!record_set_has(set, addresses[i])) continue;
                if (ARRAY_ADD(found, found_count))
                    found[found_count - 1] = (struct found_key){hashes[i], addresses[i]};
                else
                    status = fail_memory();
            }
        }
        pthread_rwlock_unlock(lock);
        for (size_t i = 0; i < found_count && status == EMBTIER_OK; i++)
            status = visit(context, found[i].hash, found[i].address);
        free(found);
    }
    return status;
}

struct replacement {
    embtier_table *table;
    const uint64_t *damaged; /* The records that may be marked as lost. NULL for none. */
    uint64_t marked, unread;
};

/* The mark is as new and as often used as a row can be, so that pruning does not hide the loss. */
static embtier_status mark_as_lost(embtier_table *table, uint64_t hash)
{
    struct ssd_record mark = {
        .head = {table_key(table, hash), table->step | RECORD_LOST, UINT32_MAX, 0},
        .weights = table->zero_row,
        .state = table->fresh_state};
    embtier_status status = log_append(&table->log, STREAM_FRESH, &mark, 1);
    if (status != EMBTIER_OK) return status;
    log_note_lost(table->log.log, mark.address, true);
    mark.address = key_index_put(&table->log.index, hash, mark.address);
    log_discard(table->log.log, &mark, 1);
    return EMBTIER_OK;
}

/* Needs the stripe exclusive. */
static embtier_status replace_locked(struct replacement *replacement, uint64_t hash,
                                     uint64_t address)
{
    embtier_table *table = replacement->table;
    struct table_cache *cache = cache_of(table, hash);
    if (key_index_get(&table->log.index, hash) != address) return EMBTIER_OK;
    uint32_t slot = cache_find(cache, hash).slot;
    if (slot != NO_SLOT) {
        bool was_dirty = cache_head(cache, slot)->dirty;
        cache_set_dirty(cache, slot, true);
        embtier_status status = cache_write_back(cache, &slot, 1);
        if (status != EMBTIER_OK) cache_set_dirty(cache, slot, was_dirty);
        table->store->compacted = true;
        return status;
    }
    if (!replacement->damaged || !bit_get(replacement->damaged, address_record(address))) {
        replacement->unread++;
        return EMBTIER_OK;
    }
    replacement->marked++;
    table->store->compacted = true;
    return mark_as_lost(table, hash);
}

static embtier_status replace(void *context, uint64_t hash, uint64_t address)
{
    struct replacement *replacement = context;
    embtier_store *store = replacement->table->store;
    pthread_mutex_lock(&store->move_lock);
    pthread_rwlock_wrlock(stripe_lock_of(store, hash));
    embtier_status status = replace_locked(replacement, hash, address);
    pthread_rwlock_unlock(stripe_lock_of(store, hash));
    pthread_mutex_unlock(&store->move_lock);
    return status == EMBTIER_OK ? log_throttle(store->log) : status;
}

embtier_status lost_rows_replace(embtier_table *table, struct segment *segment,
                                 const uint64_t *damaged, uint64_t *marked_out,
                                 uint64_t *unread_out)
{
    struct replacement replacement = {.table = table, .damaged = damaged};
    struct record_set set = {.table = &table->log};
    embtier_status status = table_enter(table);
    if (status != EMBTIER_OK) return status;
    status = record_set_add_live(&set, segment);
    if (status == EMBTIER_OK) status = table_find_keys(table, &set, replace, &replacement);
    record_set_free(&set);
    table_leave(table);
    *marked_out = replacement.marked;
    *unread_out = replacement.unread;
    return status;
}

embtier_status lost_rows_rescue(embtier_store *store)
{
    if (!atomic_exchange(&store->log->has_new_loss, false)) return EMBTIER_OK;
    embtier_status status = EMBTIER_OK;
    pthread_mutex_lock(&store->compact_lock);
    pthread_rwlock_rdlock(&store->catalog_lock);
    for (size_t t = 0; t < store->table_count && status == EMBTIER_OK; t++) {
        struct replacement replacement = {.table = store->tables[t]};
        struct record_set set = {.table = &replacement.table->log};
        status = record_set_add_lost(&set);
        if (status == EMBTIER_OK && set.segments)
            status = table_find_keys(replacement.table, &set, replace, &replacement);
        record_set_free(&set);
    }
    pthread_rwlock_unlock(&store->catalog_lock);
    pthread_mutex_unlock(&store->compact_lock);
    if (status != EMBTIER_OK) store->log->has_new_loss = true;
    return status;
}
