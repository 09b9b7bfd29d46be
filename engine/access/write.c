/* The stages that applies and upserts share. */
#include "engine/access/write.h"

#include <inttypes.h>

#include "base/interrupt.h"

enum { SPILL_ROWS = 256 };

embtier_status write_add(struct batch *batch, struct write *write, embtier_table *table,
                         const int64_t *keys, size_t count)
{
    write->slots = scratch_alloc(batch->scratch, count * sizeof *write->slots);
    write->reserved = scratch_alloc(batch->scratch, count * sizeof *write->reserved);
    return batch_add_table(
        batch, (struct table_batch){.table = table,
                                    .context = write,
                                    .keys = keys,
                                    .count = count,
                                    .touch = placement_begin_call(table, count, CALL_WRITE)});
}

static embtier_status fail_full(const embtier_table *table)
{
    const embtier_store_options *options = &table->store->options;
    const char *budget = options->pmem_bytes ? "dram + pmem" : "dram";
    return fail(EMBTIER_FULL,
                "table '%s': %s = %s is full at %" PRIu64
                " rows of %u B, and a store with no path cannot spill, "
                "so no row changed; raise %s, or give the store a path",
                table->definition.name, budget,
                size_text(options->dram_bytes + options->pmem_bytes).text, (uint64_t)table->rows,
                table->log.row_bytes, budget);
}

/* Needs the stripe exclusive. */
static embtier_status place(const struct stripe_batch *stripe_batch)
{
    struct write *write = stripe_batch->table_batch->context;
    embtier_table *table = stripe_batch->table_batch->table;
    struct placement *placement = &write->placements[stripe_batch->stripe];
    size_t room = 0;
    embtier_status status =
        cache_reserve(table, stripe_batch->stripe, write->blind ? 0 : stripe_batch->miss_count,
                      write->used || table->store->policy->admits_upserts, &room);
    if (status != EMBTIER_OK) return status;
    if (room < stripe_batch->miss_count && !table->store->log) return fail_full(table);
    for (; placement->slot_count < room; placement->slot_count++)
        write->slots[stripe_batch->offset + placement->slot_count] =
            cache_alloc_slot(stripe_batch_cache(stripe_batch));
    /* A key that the index has keeps its entry: only this call could remove it. */
    for (placement->reserved_end = placement->slot_count;
         placement->reserved_end < stripe_batch->miss_count; placement->reserved_end++) {
        if (!write->reserved[stripe_batch->offset + placement->reserved_end]) continue;
        status = key_index_reserve(
            &table->log.index,
            stripe_batch->hashes[stripe_batch->miss_uniques[placement->reserved_end]]);
        if (status != EMBTIER_OK) break;
    }
    return status;
}

static embtier_status prepare(struct stripe_batch *stripe_batch)
{
    struct write *write = stripe_batch->table_batch->context;
    embtier_table *table = stripe_batch->table_batch->table;
    if (stripe_batch->miss_count == 0) return EMBTIER_OK;
    embtier_status status = write->fill_misses(stripe_batch);
    if (status != EMBTIER_OK) return status;
    uint64_t new_keys = 0;
    for (uint32_t miss = 0; miss < stripe_batch->miss_count; miss++) {
        new_keys += write->reserved[stripe_batch->offset + miss] =
            stripe_batch->records[miss].address == 0;
        stripe_batch->records[miss].address = 0;
    }
    write->placements[stripe_batch->stripe].prepared = true;
    if (!write->blind) write->new_keys += new_keys;

    pthread_rwlock_wrlock(stripe_batch_lock(stripe_batch));
    status = place(stripe_batch);
    pthread_rwlock_unlock(stripe_batch_lock(stripe_batch));
    if (status == EMBTIER_OK) status = log_throttle(table->log.log);
    for (size_t miss = write->placements[stripe_batch->stripe].slot_count;
         miss < stripe_batch->miss_count && status == EMBTIER_OK; miss += SPILL_ROWS) {
        status = log_append(&table->log, STREAM_FRESH, stripe_batch->records + miss,
                            min_u64(stripe_batch->miss_count - miss, SPILL_ROWS));
        if (status == EMBTIER_OK) status = log_throttle(table->log.log);
    }
    return status;
}

static void unreserve(const struct stripe_batch *stripe_batch)
{
    const struct write *write = stripe_batch->table_batch->context;
    const struct placement *placement = &write->placements[stripe_batch->stripe];
    for (uint32_t miss = placement->slot_count; miss < placement->reserved_end; miss++)
        if (write->reserved[stripe_batch->offset + miss])
            key_index_unreserve(&stripe_batch->table_batch->table->log.index,
                                stripe_batch->hashes[stripe_batch->miss_uniques[miss]]);
}

/* After a blind write's records have displaced the old: drop the cached rows that they replace, and
 * count the keys that had none anywhere. By S1, a row with no record is dirty. */
static uint32_t forget_replaced(const struct stripe_batch *stripe_batch)
{
    struct table_cache *cache = stripe_batch_cache(stripe_batch);
    uint32_t new_keys = 0;
    for (uint32_t miss = 0; miss < stripe_batch->miss_count; miss++) {
        bool stored = stripe_batch->records[miss].address != 0;
        bool cached =
            (stored || cache->dirty_rows) && cache_forget(cache, stripe_batch->hashes[miss]);
        new_keys += !stored && !cached;
    }
    return new_keys;
}

static void publish_misses(const struct stripe_batch *stripe_batch)
{
    struct write *write = stripe_batch->table_batch->context;
    embtier_table *table = stripe_batch->table_batch->table;
    struct table_cache *cache = stripe_batch_cache(stripe_batch);
    uint32_t slot_count = write->placements[stripe_batch->stripe].slot_count;
    /* A lookup may have cached an old row since the survey. */
    bool overtaken = !write->blind && cache->insertions != stripe_batch->insertions;
    for (uint32_t miss = 0; overtaken && miss < stripe_batch->miss_count; miss++)
        cache_forget(cache, stripe_batch->hashes[stripe_batch->miss_uniques[miss]]);
    for (uint32_t miss = 0; miss < stripe_batch->miss_count; miss++) {
        struct ssd_record *record = &stripe_batch->records[miss];
        uint64_t hash = stripe_batch->hashes[stripe_batch->miss_uniques[miss]];
        stripe_batch_prefetch_misses(stripe_batch, miss < slot_count ? cache : NULL,
                                     miss + PREFETCH_KEYS > slot_count ? &table->log.index : NULL,
                                     miss);
        if (miss < slot_count) {
            uint32_t slot = write->slots[stripe_batch->offset + miss];
            cache_insert(cache, slot, hash,
                         (struct touch){stripe_batch->table_batch->touch.tick, write->used});
            cache->arena->admissions +=
                write->used && !write->reserved[stripe_batch->offset + miss];
            cache_write(cache, slot, record);
            cache_set_dirty(cache, slot, true);
        } else {
            record->address = key_index_put(&table->log.index, hash, record->address);
        }
    }
    if (write->blind) write->new_keys += forget_replaced(stripe_batch);
    unreserve(stripe_batch);
    log_discard(table->log.log, stripe_batch->records + slot_count,
                stripe_batch->miss_count - slot_count);
}

static embtier_status publish(struct stripe_batch *stripe_batch)
{
    const struct write *write = stripe_batch->table_batch->context;
    pthread_rwlock_wrlock(stripe_batch_lock(stripe_batch));
    cache_pin(stripe_batch_cache(stripe_batch), NULL, 0);
    write->change_hits(stripe_batch);
    publish_misses(stripe_batch);
    pthread_rwlock_unlock(stripe_batch_lock(stripe_batch));
    return EMBTIER_OK;
}

static embtier_status undo(struct stripe_batch *stripe_batch)
{
    const struct write *write = stripe_batch->table_batch->context;
    const struct placement *placement = &write->placements[stripe_batch->stripe];
    struct table_cache *cache = stripe_batch_cache(stripe_batch);
    pthread_rwlock_wrlock(stripe_batch_lock(stripe_batch));
    cache_pin(cache, NULL, 0);
    for (uint32_t hit = 0; hit < stripe_batch->hit_count; hit++)
        cache_head(cache, stripe_batch->hit_slots[hit])->pinned = false;
    for (uint32_t miss = 0; miss < placement->slot_count; miss++)
        cache_free_slot(cache, write->slots[stripe_batch->offset + miss]);
    unreserve(stripe_batch);
    pthread_rwlock_unlock(stripe_batch_lock(stripe_batch));
    if (placement->prepared)
        log_discard(stripe_batch->table_batch->table->log.log, stripe_batch->records,
                    stripe_batch->miss_count);
    return EMBTIER_OK;
}

static void count_keys(const struct table_batch *table_batch)
{
    const struct write *write = table_batch->context;
    bool loads = 16 * write->new_keys >= 15 * table_batch->count;
    for (uint32_t s = 0; s < table_batch->batch->store->stripe_count; s++)
        loads &= write->placements[s].slot_count == 0;
    table_batch->table->rows += write->new_keys;
    table_batch->table->loaded_keys = loads ? table_batch->table->loaded_keys + write->new_keys : 0;
}

embtier_status write_finish(struct batch *batch, embtier_status status)
{
    if (status == EMBTIER_OK && batch_misses(batch) > 0) status = batch_run(batch, 0, prepare);
    int64_t start_ns = now_ns();
    batch_run(batch, 0, status == EMBTIER_OK ? publish : undo);
    batch->store->counters.cache_ns += (uint64_t)(now_ns() - start_ns);
    for (size_t b = 0; b < batch->table_count && status == EMBTIER_OK; b++)
        count_keys(&batch->tables[b]);
    return status;
}
