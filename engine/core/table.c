/* Finding a table, and copying rows between records and its cache. */
#include "engine/core/table.h"

#include <string.h>

/* A table comes before its hidden tables, which have the same name. */
embtier_table *table_named(const embtier_store *store, const char *name)
{
    for (size_t t = 0; t < store->table_count; t++)
        if (strcmp(store->tables[t]->definition.name, name) == 0) return store->tables[t];
    return NULL;
}

embtier_table *table_with_id(const embtier_store *store, uint64_t id)
{
    for (size_t t = 0; t < store->table_count; t++)
        if (store->tables[t]->definition.id == id) return store->tables[t];
    return NULL;
}

void table_set_step(embtier_table *table, uint64_t step)
{
    table->step = step;
    if (table->counts) table->counts->step = step;
    table_mark_changed(table);
}

struct ssd_record cached_record(const struct table_cache *cache, uint32_t slot)
{
    const embtier_table *table = table_of_cache(cache);
    const struct row_head *head = cache_head(cache, slot);
    uint8_t *row = cache_row(cache, slot);
    return (struct ssd_record){
        .head = {table_key(table, head->hash), head->timestamp, head->count, 0},
        .weights = row,
        .state = row + table->layout.weight_bytes,
        .is_new = head->is_new};
}

uint64_t present_address(const struct table_cache *cache, int64_t key)
{
    const embtier_table *table = table_of_cache(cache);
    uint32_t slot = cache_find(cache, table_hash(table, key)).slot;
    return slot != NO_SLOT && cache_head(cache, slot)->is_new ? 0 : ssd_address(table->ssd, key);
}

void cache_write(struct table_cache *cache, uint32_t slot, const struct ssd_record *record)
{
    assert_held_exclusively(STRIPE_LOCK);
    embtier_table *table = table_of_cache(cache);
    uint8_t *row = cache_row(cache, slot);
    memcpy(row, record->weights, table->layout.weight_bytes);
    memcpy(row + table->layout.weight_bytes, record->state, table->layout.state_bytes);
    cache_head(cache, slot)->count = record->head.count;
    cache_head(cache, slot)->timestamp = record->head.timestamp & MAX_TIMESTAMP;
    if (table_row_is_extreme(table, record)) table->had_extreme_row[cache - table->caches] = true;
}

bool cache_forget(struct table_cache *cache, uint64_t hash)
{
    assert_held_exclusively(STRIPE_LOCK);
    uint32_t slot = cache_find(cache, hash).slot;
    if (slot != NO_SLOT) cache_erase(cache, slot);
    return slot != NO_SLOT;
}
