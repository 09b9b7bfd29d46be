/* Giving dirty rows to the log. */
#include "engine/core/store.h"

embtier_status part_write_back(struct part *part, const uint32_t *slots, size_t count)
{
    embtier_table *table = part->owner;
    struct key_index *index = &table->log.index;
    struct log_record records[WRITE_BACK_ROWS];
    uint32_t dirty_slots[WRITE_BACK_ROWS];
    size_t dirty = 0;
    embtier_status status = EMBTIER_OK;
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++) {
        const struct row_head *head = part_head(part, slots[i]);
        if (!head->dirty) continue;
        status = key_index_reserve(index, head->hash);
        if (status != EMBTIER_OK) break;
        key_index_prefetch(index, head->hash);
        dirty_slots[dirty] = slots[i];
        records[dirty++] = part_record(part, slots[i]);
    }
    if (status == EMBTIER_OK) status = log_append(&table->log, STREAM_FRESH, records, dirty);
    for (size_t i = 0; i < dirty; i++) {
        uint64_t hash = part_head(part, dirty_slots[i])->hash;
        key_index_unreserve(index, hash);
        if (status != EMBTIER_OK) continue;
        records[i].address = key_index_put(index, hash, records[i].address);
        part_set_dirty(part, dirty_slots[i], false);
    }
    log_discard(table->log.log, records, dirty);
    if (status == EMBTIER_OK) persist_seal(part, dirty_slots, dirty);
    return status;
}

static bool may_flush(const struct part *part, const struct part *only)
{
    return part && (!only || part == only) && !((const embtier_table *)part->owner)->pruning;
}

/* One pass over a shard, a few rows at a time so that lookups slip in between. A lookup may move a
 * dirty row to a slab that the pass has left; gives whether any is still dirty. */
static embtier_status flush_shard(embtier_store *store, struct shard *shard,
                                  const struct part *only, uint64_t quota, bool *dirty_out)
{
    struct cache *cache = &shard->cache;
    embtier_status status = EMBTIER_OK;
    for (uint32_t unit = 0; unit < cache->unit_count && quota > 0 && status == EMBTIER_OK;) {
        uint32_t slots[WRITE_BACK_ROWS];
        size_t count = 0;
        pthread_rwlock_wrlock(&shard->lock);
        /* Beside a running writer a slab may never come clean. */
        quota = least(quota, only ? only->dirty_rows : cache->dirty_rows);
        while (quota > 0 && unit < cache->unit_count &&
               (!may_flush(cache->units[unit].owner, only) ||
                (count = cache_dirty_rows(cache, unit, slots, WRITE_BACK_ROWS)) == 0))
            unit++;
        if (count) status = part_write_back(cache->units[unit].owner, slots, count);
        quota -= least(count, quota);
        *dirty_out = (only ? only->dirty_rows : cache->dirty_rows) > 0;
        pthread_rwlock_unlock(&shard->lock);
        if (status == EMBTIER_OK) status = log_pace(store->log);
    }
    return status;
}

embtier_status store_flush(embtier_store *store, const embtier_table *table, uint64_t rows)
{
    embtier_status status = EMBTIER_OK;
    for (uint32_t s = 0; s < store->shard_count && status == EMBTIER_OK; s++) {
        const struct part *only = table ? &table->parts[s] : NULL;
        bool dirty = false;
        do status = flush_shard(store, &store->shards[s], only, rows / store->shard_count, &dirty);
        while (status == EMBTIER_OK && dirty && rows == UNTIL_CLEAN);
    }
    return status;
}
