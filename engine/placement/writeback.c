/* Giving dirty rows to the log. */
#include "engine/core/store.h"

embtier_status cache_write_back(struct table_cache *cache, const uint32_t *slots, size_t count)
{
    embtier_table *table = cache->owner;
    struct key_index *index = &table->log.index;
    struct ssd_record records[WRITE_BACK_ROWS];
    uint32_t dirty_slots[WRITE_BACK_ROWS];
    size_t dirty = 0;
    embtier_status status = EMBTIER_OK;
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++) {
        const struct row_head *head = cache_head(cache, slots[i]);
        if (!head->dirty) continue;
        status = key_index_reserve(index, head->hash);
        if (status != EMBTIER_OK) break;
        key_index_prefetch(index, head->hash);
        dirty_slots[dirty] = slots[i];
        records[dirty++] = cached_record(cache, slots[i]);
    }
    if (status == EMBTIER_OK) status = log_append(&table->log, STREAM_FRESH, records, dirty);
    for (size_t i = 0; i < dirty; i++) {
        uint64_t hash = cache_head(cache, dirty_slots[i])->hash;
        key_index_unreserve(index, hash);
        if (status != EMBTIER_OK) continue;
        records[i].address = key_index_put(index, hash, records[i].address);
        cache_set_dirty(cache, dirty_slots[i], false);
    }
    log_discard(table->log.log, records, dirty);
    if (status == EMBTIER_OK) pmem_checksum_rows(cache, dirty_slots, dirty);
    return status;
}

static bool may_flush(const struct table_cache *cache, const struct table_cache *only)
{
    return cache && (!only || cache == only) && !((const embtier_table *)cache->owner)->pruning;
}

/* One pass over a stripe, a few rows at a time so that lookups slip in between. A lookup may move a
 * dirty row to a slab that the pass has left; gives whether any is still dirty. */
static embtier_status flush_stripe(embtier_store *store, struct stripe *stripe,
                                   const struct table_cache *only, uint64_t quota, bool *dirty_out)
{
    struct arena *arena = &stripe->arena;
    embtier_status status = EMBTIER_OK;
    for (uint32_t page = 0; page < arena->page_count && quota > 0 && status == EMBTIER_OK;) {
        uint32_t slots[WRITE_BACK_ROWS];
        size_t count = 0;
        pthread_rwlock_wrlock(&stripe->lock);
        /* Beside a running writer a slab may never come clean. */
        quota = min_u64(quota, only ? only->dirty_rows : arena->dirty_rows);
        while (quota > 0 && page < arena->page_count &&
               (!may_flush(arena->pages[page].owner, only) ||
                (count = arena_dirty_rows(arena, page, slots, WRITE_BACK_ROWS)) == 0))
            page++;
        if (count) status = cache_write_back(arena->pages[page].owner, slots, count);
        quota -= min_u64(count, quota);
        *dirty_out = (only ? only->dirty_rows : arena->dirty_rows) > 0;
        pthread_rwlock_unlock(&stripe->lock);
        if (status == EMBTIER_OK) status = log_throttle(store->log);
    }
    return status;
}

embtier_status store_flush(embtier_store *store, const embtier_table *table, uint64_t rows)
{
    embtier_status status = EMBTIER_OK;
    for (uint32_t s = 0; s < store->stripe_count && status == EMBTIER_OK; s++) {
        const struct table_cache *only = table ? &table->caches[s] : NULL;
        bool dirty = false;
        do
            status =
                flush_stripe(store, &store->stripes[s], only, rows / store->stripe_count, &dirty);
        while (status == EMBTIER_OK && dirty && rows == UNTIL_CLEAN);
    }
    return status;
}
