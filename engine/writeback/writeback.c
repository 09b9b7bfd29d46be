/* Moving dirty rows from the host's cache to the log. */
#include "engine/writeback/writeback.h"

#include "engine/core/locks.h"
#include "engine/writeback/pmem_restore.h"

embtier_status cache_write_back(struct table_cache *cache, const uint32_t *slots, size_t count)
{
    assert(count <= WRITE_BACK_ROWS);
    embtier_table *table = table_of_cache(cache);
    struct ssd_record records[WRITE_BACK_ROWS];
    uint32_t dirty_slots[WRITE_BACK_ROWS];
    size_t dirty = 0;
    for (size_t i = 0; i < count; i++) {
        const struct row_head *head = cache_head(cache, slots[i]);
        assert((head->dirty || table->pruning ||
                ssd_address(table->ssd, table_key(table, head->hash))) &&
               "S1");
        if (!head->dirty) continue;
        dirty_slots[dirty] = slots[i];
        records[dirty++] = cached_record(cache, slots[i]);
    }
    embtier_status status = ssd_put(table->ssd, records, dirty);
    if (status != EMBTIER_OK) return status;
    for (size_t i = 0; i < dirty; i++) {
        cache_set_dirty(cache, dirty_slots[i], false);
        cache_head(cache, dirty_slots[i])->is_new = false;
    }
    pmem_checksum_rows(cache, dirty_slots, dirty);
    return EMBTIER_OK;
}

bool table_can_write_back(const struct table_placement *placement)
{
    const embtier_table *table = table_of_placement(placement);
    const struct log *log = table->store->log;
    return !table->pruning && !table->leaving && !log_is_paused(log) && !log_has_failed(log);
}

/* Returns whether to write back the rows in a page that belongs to cache, which is NULL if the page
 * has no owner. If only is not NULL, no other cache qualifies. */
static bool may_flush(const struct table_cache *cache, const struct table_cache *only)
{
    return cache && (!only || cache == only) && !table_of_cache(cache)->pruning &&
           !table_of_cache(cache)->leaving;
}

/* Writes back about quota rows in one pass over a stripe. It takes the stripe's lock for a few rows
 * at a time, so that lookups get in between. A lookup may move a dirty row to a slab that the pass
 * has left, so dirty_out gets whether any remains. */
static embtier_status flush_stripe(embtier_store *store, uint32_t s, const struct table_cache *only,
                                   uint64_t quota, bool *dirty_out)
{
    struct arena *arena = &store->placement.stripes[s].arena;
    embtier_status status = EMBTIER_OK;
    for (uint32_t page = 0; page < arena->page_count && quota > 0 && status == EMBTIER_OK;) {
        uint32_t slots[WRITE_BACK_ROWS];
        size_t count = 0;
        stripe_lock_exclusive(store, s);
        /* A concurrent writer could keep a slab dirty forever, so the quota never exceeds the
         * lowest count of dirty rows that the pass has seen. */
        quota = min_u64(quota, only ? only->dirty_rows : arena->dirty_rows);
        while (quota > 0 && page < arena->page_count &&
               (!may_flush(arena->pages[page].owner, only) ||
                (count = arena_dirty_rows(arena, page, slots, WRITE_BACK_ROWS)) == 0))
            page++;
        if (count) status = cache_write_back(arena->pages[page].owner, slots, count);
        quota -= min_u64(count, quota);
        *dirty_out = (only ? only->dirty_rows : arena->dirty_rows) > 0;
        stripe_unlock(store, s);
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
        do status = flush_stripe(store, s, only, rows / store->stripe_count, &dirty);
        while (status == EMBTIER_OK && dirty && rows == UNTIL_CLEAN);
    }
    return status;
}

void table_promote(embtier_table *table)
{
    uint64_t spent_ns = placement_promote(&table->placement);
    if (spent_ns == 0) return;
    table->store->counters.promotion_ns += spent_ns;
    log_throttle(table->store->log);
}
