/* The stages that applies and upserts share: prepare the misses, and then publish or undo. All of
 * them need the tables locked by store_lock_writing. */
#include "engine/access/write.h"

#include <inttypes.h>

#include "base/interrupt.h"

/* A spill appends this many rows to the log between calls of log_throttle. */
enum { SPILL_ROWS = 256 };

embtier_status write_add(struct batch *batch, struct write *write, embtier_table *table,
                         const int64_t *keys, size_t count)
{
    write->slots = scratch_alloc(batch->scratch, count * sizeof *write->slots);
    write->has_base = ssd_has_base(table->ssd);
    return batch_add_table(batch, (struct table_batch){.table = table,
                                                       .context = write,
                                                       .keys = keys,
                                                       .count = count,
                                                       .touch = placement_begin_call(
                                                           &table->placement, count, CALL_WRITE)});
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
                table->layout.row_bytes, budget);
}

/* Needs the stripe exclusively. Allocates cache slots for as many misses as it can. The others
 * spill to the log, so it reserves an entry in the key index for each of them that it may lack. */
static embtier_status reserve_space(const struct stripe_batch *stripe)
{
    struct write *write = stripe->table_batch->context;
    embtier_table *table = stripe->table;
    struct miss_plan *plan = &write->plans[stripe->index];
    size_t free_slots = 0;
    embtier_status status =
        cache_reserve(stripe->cache, write->bulk_load ? 0 : stripe->miss_count,
                      write->used || table->store->policy->admits_upserts, &free_slots);
    if (status != EMBTIER_OK) return status;
    if (free_slots < stripe->miss_count && !table->store->log) return fail_full(table);
    for (; plan->slot_count < free_slots; plan->slot_count++)
        write->slots[stripe->offset + plan->slot_count] = cache_alloc_slot(stripe->cache);
    /* A key that is in the index needs no reservation, because no other call can remove it during
     * this write. */
    for (plan->reserved_end = plan->slot_count; plan->reserved_end < stripe->miss_count;
         plan->reserved_end++) {
        if (!write->has_base && !stripe->records[plan->reserved_end].is_new) continue;
        status = ssd_reserve_key(table->ssd, stripe->records[plan->reserved_end].head.key);
        if (status != EMBTIER_OK) break;
    }
    return status;
}

/* Does the work on a stripe's misses that can fail: computes their new rows, finds them slots, and
 * appends those that get none to the log. No reader can see any of it yet. It takes the stripe's
 * lock. */
static embtier_status prepare(struct stripe_batch *stripe)
{
    struct write *write = stripe->table_batch->context;
    embtier_table *table = stripe->table;
    if (stripe->miss_count == 0) return EMBTIER_OK;
    embtier_status status = write->fill_misses(stripe);
    if (status != EMBTIER_OK) return status;
    /* From here on, a record's address is 0 or that of its spilled row, so that undo discards no
     * old record. */
    uint64_t new_keys = 0;
    for (uint32_t miss = 0; miss < stripe->miss_count; miss++) {
        new_keys += stripe->records[miss].is_new = stripe->records[miss].address == 0;
        stripe->records[miss].address = 0;
    }
    write->plans[stripe->index].prepared = true;
    if (!write->bulk_load) write->new_keys += new_keys;

    stripe_batch_lock_exclusive(stripe);
    status = reserve_space(stripe);
    stripe_batch_unlock(stripe);
    if (status == EMBTIER_OK) status = log_throttle(table->store->log);
    for (size_t miss = write->plans[stripe->index].slot_count;
         miss < stripe->miss_count && status == EMBTIER_OK; miss += SPILL_ROWS) {
        status = ssd_append(table->ssd, STREAM_FRESH, stripe->records + miss,
                            min_u64(stripe->miss_count - miss, SPILL_ROWS));
        if (status == EMBTIER_OK) status = log_throttle(table->store->log);
    }
    return status;
}

/* Needs the stripe exclusively. Gives up the reservations that reserve_space made. */
static void unreserve(const struct stripe_batch *stripe)
{
    const struct write *write = stripe->table_batch->context;
    const struct miss_plan *plan = &write->plans[stripe->index];
    for (uint32_t miss = plan->slot_count; miss < plan->reserved_end; miss++)
        if (write->has_base || stripe->records[miss].is_new)
            ssd_unreserve_key(stripe->table->ssd, stripe->records[miss].head.key);
}

/* Needs the stripe exclusively. After a bulk load has linked its records, drops the cached rows
 * that they replace, and returns how many keys were new. A cached row with no record is dirty (S1),
 * so a clean cache need not be searched for a key that had none. */
static uint32_t forget_replaced(const struct stripe_batch *stripe)
{
    struct table_cache *cache = stripe->cache;
    uint32_t new_keys = 0;
    for (uint32_t miss = 0; miss < stripe->miss_count; miss++) {
        bool stored = stripe->records[miss].address != 0;
        bool cached = (stored || cache->dirty_rows) && cache_forget(cache, stripe->hashes[miss]);
        new_keys += !stored && !cached;
    }
    return new_keys;
}

/* Needs the stripe exclusively. Caches the misses that have slots, and points the key index at
 * those that spilled. */
static void publish_misses(const struct stripe_batch *stripe)
{
    struct write *write = stripe->table_batch->context;
    embtier_table *table = stripe->table;
    struct table_cache *cache = stripe->cache;
    uint32_t slot_count = write->plans[stripe->index].slot_count;
    /* A lookup may have cached a miss's old row since the keys were located. */
    bool raced = !write->bulk_load && cache->insertions != stripe->insertions;
    for (uint32_t miss = 0; raced && miss < stripe->miss_count; miss++)
        cache_forget(cache, stripe->hashes[stripe->miss_uniques[miss]]);
    for (uint32_t miss = 0; miss < slot_count; miss++) {
        uint64_t hash = stripe->hashes[stripe->miss_uniques[miss]];
        uint32_t slot = write->slots[stripe->offset + miss];
        stripe_batch_prefetch_misses(stripe, miss);
        cache_insert(cache, slot, hash,
                     (struct touch){stripe->table_batch->touch.tick, write->used});
        cache->arena->admissions += write->used && !stripe->records[miss].is_new;
        cache_write(cache, slot, &stripe->records[miss]);
        cache_set_dirty(cache, slot, true);
        cache_head(cache, slot)->is_new = stripe->records[miss].is_new;
    }
    /* Linking leaves each key's old address in its record, to be discarded below. */
    ssd_link(table->ssd, stripe->records + slot_count, stripe->miss_count - slot_count);
    if (write->bulk_load) write->new_keys += forget_replaced(stripe);
    unreserve(stripe);
    ssd_discard(table->ssd, stripe->records + slot_count, stripe->miss_count - slot_count);
}

/* Makes a stripe's share of the write visible, under one hold of the stripe's lock. */
static embtier_status publish(struct stripe_batch *stripe)
{
    const struct write *write = stripe->table_batch->context;
    stripe_batch_lock_exclusive(stripe);
    cache_pin(stripe->cache, NULL, 0);
    write->change_hits(stripe);
    publish_misses(stripe);
    stripe_batch_unlock(stripe);
    return EMBTIER_OK;
}

/* Releases the pins, slots, reservations and spilled records of a failed write, however far it got.
 * It takes the stripe's lock. */
static embtier_status undo(struct stripe_batch *stripe)
{
    const struct write *write = stripe->table_batch->context;
    const struct miss_plan *plan = &write->plans[stripe->index];
    struct table_cache *cache = stripe->cache;
    stripe_batch_lock_exclusive(stripe);
    cache_pin(cache, NULL, 0);
    for (uint32_t hit = 0; hit < stripe->hit_count; hit++)
        cache_head(cache, stripe->hit_slots[hit])->pinned = false;
    for (uint32_t miss = 0; miss < plan->slot_count; miss++)
        cache_free_slot(cache, write->slots[stripe->offset + miss]);
    unreserve(stripe);
    stripe_batch_unlock(stripe);
    if (plan->prepared) ssd_discard(stripe->table->ssd, stripe->records, stripe->miss_count);
    return EMBTIER_OK;
}

/* Adds the new keys to the table's rows. A write whose keys all spilled, and were nearly all new,
 * also extends the run by which upsert.c detects a bulk load. */
static void count_new_keys(const struct table_batch *table_batch)
{
    const struct write *write = table_batch->context;
    bool is_load = 16 * write->new_keys >= 15 * table_batch->count;
    for (uint32_t s = 0; s < table_batch->batch->store->stripe_count; s++)
        is_load &= write->plans[s].slot_count == 0;
    table_batch->table->rows += write->new_keys;
    table_batch->table->loaded_keys =
        is_load ? table_batch->table->loaded_keys + write->new_keys : 0;
}

embtier_status write_finish(struct batch *batch, embtier_status status)
{
    if (status == EMBTIER_OK && batch_misses(batch) > 0) status = batch_run(batch, 0, prepare);
    int64_t start_ns = now_ns();
    batch_run(batch, 0, status == EMBTIER_OK ? publish : undo);
    batch->store->counters.cache_ns += (uint64_t)(now_ns() - start_ns);
    for (size_t b = 0; b < batch->table_count && status == EMBTIER_OK; b++)
        count_new_keys(&batch->tables[b]);
    return status;
}
