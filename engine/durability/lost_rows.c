/* Rows whose records cannot be read. The key index still knows their keys. */
#include "engine/durability/lost_rows.h"

#include <stdlib.h>

#include "engine/core/locks.h"
#include "engine/durability/durability.h"
#include "engine/writeback/writeback.h"

struct key_search {
    key_visit *visit;
    void *context;
};

static embtier_status visit_named(void *context, struct ssd_record *records, size_t count)
{
    const struct key_search *search = context;
    embtier_status status = EMBTIER_OK;
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++)
        if (!records[i].lost || records[i].lost == LOST_NAMED)
            status = search->visit(search->context, records[i].head.key, records[i].address);
    return status;
}

embtier_status table_find_keys(embtier_table *table, const struct record_set *set, key_visit *visit,
                               void *context)
{
    embtier_status status =
        record_set_read_packed(set, &table->store->scratch, visit_named,
                               &(struct key_search){visit, context}, &(struct failure){0});
    if (record_set_count(set).logged == 0) return status;
    for (uint32_t partition = 0; partition < SSD_PARTITIONS && status == EMBTIER_OK; partition++) {
        uint32_t s = stripe_of_partition(table->store, partition);
        struct found_key *found = NULL;
        size_t count = 0;
        stripe_lock_shared(table->store, s);
        status = record_set_find_keys(set, partition, &found, &count);
        stripe_unlock(table->store, s);
        for (size_t i = 0; i < count && status == EMBTIER_OK; i++)
            status = visit(context, found[i].key, found[i].address);
        free(found);
    }
    return status;
}

struct replacement {
    embtier_table *table;
    const uint64_t *damaged; /* The records that may be marked as lost. NULL for none. */
    uint64_t marked, unread;
};

/* Replaces a key's record with a lost-row marker. The marker has the current step and the highest
 * count, so that pruning does not hide the loss. Needs the stripe exclusively. */
static embtier_status mark_as_lost(embtier_table *table, int64_t key)
{
    struct ssd_record mark = {.head = {key, table->step | RECORD_LOST, UINT32_MAX, 0},
                              .weights = table->zero_row,
                              .state = table->fresh_state};
    return ssd_put(table->ssd, &mark, 1);
}

/* Rewrites one row from the cache, or else marks it as lost if that is allowed. It skips a key that
 * has moved from address. Needs MOVE_LOCK, and the stripe exclusively. */
static embtier_status replace_locked(struct replacement *replacement, int64_t key, uint64_t address)
{
    embtier_table *table = replacement->table;
    struct table_cache *cache = &table->caches[stripe_of_key(table, key)];
    if (ssd_address(table->ssd, key) != address) return EMBTIER_OK;
    uint32_t slot = cache_find(cache, table_hash(table, key)).slot;
    if (slot != NO_SLOT) {
        bool was_dirty = cache_head(cache, slot)->dirty;
        cache_set_dirty(cache, slot, true);
        embtier_status status = cache_write_back(cache, &slot, 1);
        if (status != EMBTIER_OK) cache_set_dirty(cache, slot, was_dirty);
        table->store->durability->compacted = true;
        return status;
    }
    if (!replacement->damaged || !bit_get(replacement->damaged, address_record(address))) {
        replacement->unread++;
        return EMBTIER_OK;
    }
    replacement->marked++;
    table->store->durability->compacted = true;
    return mark_as_lost(table, key);
}

/* Needs CATALOG_LOCK shared. It takes MOVE_LOCK, so that no commit captures the log midway (C2). */
static embtier_status replace_row(void *context, int64_t key, uint64_t address)
{
    struct replacement *replacement = context;
    embtier_store *store = replacement->table->store;
    uint32_t s = stripe_of_key(replacement->table, key);
    mutex_lock(&store->move_lock);
    stripe_lock_exclusive(store, s);
    embtier_status status = replace_locked(replacement, key, address);
    stripe_unlock(store, s);
    mutex_unlock(&store->move_lock);
    return status == EMBTIER_OK ? log_throttle(store->log) : status;
}

embtier_status lost_rows_replace(embtier_table *table, struct segment *segment,
                                 const uint64_t *damaged, uint64_t *marked_out,
                                 uint64_t *unread_out)
{
    struct replacement replacement = {.table = table, .damaged = damaged};
    struct record_set set = {.table = table->ssd};
    embtier_status status = table_lock_reading(table);
    if (status != EMBTIER_OK) return status;
    /* The readable records of a hashed segment have not moved yet. */
    status =
        (segment_packing(segment)->kind == SEGMENT_HASHED ? record_set_add_lost
                                                          : record_set_add_live)(&set, segment);
    if (status == EMBTIER_OK) status = table_find_keys(table, &set, replace_row, &replacement);
    record_set_free(&set);
    table_unlock_reading(table);
    *marked_out = replacement.marked;
    *unread_out = replacement.unread;
    return status;
}

embtier_status lost_rows_rescue(embtier_store *store)
{
    if (!log_swap_new_loss(store->log, false)) return EMBTIER_OK;
    embtier_status status = EMBTIER_OK;
    mutex_lock(&store->compact_lock);
    rwlock_lock_shared(&store->catalog_lock);
    for (size_t t = 0; t < store->table_count && status == EMBTIER_OK; t++) {
        struct replacement replacement = {.table = store->tables[t]};
        struct record_set set = {.table = replacement.table->ssd};
        status = record_set_add_lost(&set, NULL);
        if (status == EMBTIER_OK && set.segments)
            status = table_find_keys(replacement.table, &set, replace_row, &replacement);
        record_set_free(&set);
    }
    rwlock_unlock(&store->catalog_lock);
    mutex_unlock(&store->compact_lock);
    if (status != EMBTIER_OK) log_swap_new_loss(store->log, true);
    return status;
}
