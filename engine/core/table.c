/* Finding a table, and copying rows between records and its cache. */
#include "engine/core/table.h"

#include <inttypes.h>
#include <string.h>

#include "engine/core/locks.h"
#include "tiers/ssd/attached.h"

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

void table_cache_as_stored(embtier_table *table, bool as_stored)
{
    assert_held_exclusively(CATALOG_LOCK);
    struct tensor_map *map = ssd_hold_tensor(table->ssd);
    if (!map) return;
    struct row_format format = map->format;
    tensor_map_release(map);
    /* The GPU's cache trains the rows that it takes from the host's. */
    as_stored &= format.stored_bytes <= table->layout.weight_bytes && !table->store->gpu_stage;
    if (as_stored == table->caches_as_stored) return;
    table->caches_as_stored = as_stored;
    table->cached_format = as_stored ? format : table->format;
    row_format_zero(table->cached_format, table->cached_zero_row);
    /* A commit's write-back holds only the stripes. */
    for (uint32_t s = 0; s < table->store->stripe_count; s++) {
        struct table_cache *cache = &table->caches[s];
        stripe_lock_exclusive(table->store, s);
        cache_clear(cache);
        cache_init(cache, cache->arena, as_stored ? format.stored_bytes : table->layout.row_bytes,
                   cache->owner, cache->tag);
        stripe_unlock(table->store, s);
    }
}

embtier_status table_fail_absent(const embtier_table *table, int64_t key)
{
    struct tensor_map *map = ssd_hold_tensor(table->ssd);
    uint64_t rows = map ? map->rows : 0;
    tensor_map_release(map);
    if ((uint64_t)key < rows)
        return fail(EMBTIER_INVALID,
                    "table '%s': key %" PRId64 " was removed, and an attached table has no initial "
                    "values; upsert a row for it",
                    table->definition.name, key);
    return fail(EMBTIER_INVALID,
                "table '%s': key %" PRId64 " is outside the attached tensor, which has %" PRIu64
                " rows; pass keys from 0 up to that, or upsert a row for it",
                table->definition.name, key, rows);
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
    size_t weight_bytes = table->cached_format.stored_bytes;
    memcpy(row, record->weights, weight_bytes);
    memcpy(row + weight_bytes, record->state, cache->row_bytes - weight_bytes);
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
