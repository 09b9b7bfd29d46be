/* The writes that never read the old row: upsert, insert and remove. */
#include <inttypes.h>
#include <string.h>

#include "engine/access/write.h"

struct upsert {
    struct write write;
    const embtier_call_options *options;
    const uint8_t *rows;              /* As they are stored. */
    const struct ssd_record *records; /* If not NULL, they stand for the rows and options. */
    bool only_absent;
};

/* Point a record at what the call gives for an item. */
static void take(const struct stripe_batch *stripe_batch, uint32_t unique,
                 struct ssd_record *record)
{
    const struct upsert *upsert = stripe_batch->table_batch->context;
    const embtier_table *table = stripe_batch->table_batch->table;
    const embtier_call_options *options = upsert->options;
    size_t position =
        stripe_batch->positions[upsert->only_absent ? stripe_batch->starts[unique]
                                                    : stripe_batch->starts[unique + 1] - 1];
    if (upsert->records) {
        record->head = upsert->records[position].head;
        record->weights = upsert->records[position].weights;
        record->state = upsert->records[position].state;
        return;
    }
    record->weights = (void *)(upsert->rows + position * table->weight_bytes);
    record->state = options->slots ? (uint8_t *)options->slots + position * table->state_bytes
                                   : table->fresh_state;
    record->head.count = options->counts ? options->counts[position] : 0;
    record->head.timestamp = options->timestamps ? options->timestamps[position] : table->step;
}

static embtier_status fill_misses(const struct stripe_batch *stripe_batch)
{
    for (uint32_t miss = 0; miss < stripe_batch->miss_count; miss++)
        take(stripe_batch, stripe_batch->miss_uniques[miss], &stripe_batch->records[miss]);
    return EMBTIER_OK;
}

static void change_hits(const struct stripe_batch *stripe_batch)
{
    for (uint32_t hit = 0; hit < stripe_batch->hit_count; hit++) {
        struct ssd_record record;
        take(stripe_batch, stripe_batch->hit_uniques[hit], &record);
        write_hit(stripe_batch, stripe_batch_cache(stripe_batch), hit);
        cache_write(stripe_batch_cache(stripe_batch), stripe_batch->hit_slots[hit], &record);
    }
}

static void keep_absent(struct stripe_batch *stripe_batch, uint8_t *found)
{
    uint32_t kept = 0;
    for (uint32_t miss = 0; miss < stripe_batch->miss_count; miss++) {
        if (stripe_batch->records[miss].address) continue;
        uint32_t unique = stripe_batch->miss_uniques[kept] = stripe_batch->miss_uniques[miss];
        stripe_batch->records[kept++] = stripe_batch->records[miss];
        for (uint32_t i = stripe_batch->starts[unique];
             found && i < stripe_batch->starts[unique + 1]; i++)
            found[stripe_batch->positions[i]] = 0;
    }
    stripe_batch->miss_count = kept;
    stripe_batch->hit_count = 0;
}

static embtier_status locate_and_pin(struct stripe_batch *stripe_batch)
{
    const struct upsert *upsert = stripe_batch->table_batch->context;
    stripe_batch_dedup(stripe_batch);
    pthread_rwlock_rdlock(stripe_batch_lock(stripe_batch));
    stripe_batch_locate(stripe_batch);
    if (upsert->only_absent) keep_absent(stripe_batch, upsert->options->found);
    write_pin(stripe_batch);
    pthread_rwlock_unlock(stripe_batch_lock(stripe_batch));
    return EMBTIER_OK;
}

/* In a bulk load, finding that each key is new would take a third of the time. So after a long run
 * of new keys the next are taken to be new, and each call cleans some of the cache, which then need
 * not be searched either. A call must be large enough to pay for locking every stripe, and small
 * beside the table, since the index grows to make room for all its keys. */
static bool is_bulk_load(const struct upsert *upsert, const embtier_table *table, size_t count)
{
    const embtier_store *store = table->store;
    return store->log && !upsert->only_absent && !upsert->records &&
           !store->policy->admits_upserts && count / 16 >= store->stripe_count &&
           count <= table->rows / 32 &&
           table->loaded_keys * table->log.record_bytes >
               (store->options.dram_bytes + store->options.pmem_bytes) / 4;
}

static embtier_status assume_all_miss(struct stripe_batch *stripe_batch)
{
    stripe_batch_dedup(stripe_batch);
    for (uint32_t unique = 0; unique < stripe_batch->unique_count; unique++) {
        stripe_batch->miss_uniques[unique] = unique;
        stripe_batch->records[unique] = (struct ssd_record){
            .head.key = table_key(stripe_batch->table_batch->table, stripe_batch->hashes[unique])};
    }
    stripe_batch->miss_count = stripe_batch->unique_count;
    return EMBTIER_OK;
}

static embtier_status narrow(struct upsert *upsert, const embtier_table *table, const int64_t *keys,
                             size_t count, struct scratch *scratch)
{
    if (!row_type_is_narrow(table->format.type) || upsert->options->stored_rows) return EMBTIER_OK;
    uint8_t *stored = scratch_alloc(scratch, count * table->weight_bytes);
    if (!stored) return fail_memory();
    size_t bad =
        table->store->kernels->narrow(table->format, (const float *)upsert->rows, count, stored);
    upsert->rows = stored;
    if (bad == count) return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "table '%s': the row of key %" PRId64
                ", at position %zu, has a value that %s cannot hold, "
                "so no row changed; clip it, or use a wider row type",
                table->definition.name, keys[bad], bad, row_type_name(table->format.type));
}

static embtier_status write_rows(struct upsert *upsert, embtier_table *table, const int64_t *keys,
                                 size_t count)
{
    const uint64_t *timestamps = upsert->options->timestamps;
    for (size_t i = 0; timestamps && i < count; i++)
        if (timestamps[i] > MAX_TIMESTAMP)
            return fail(EMBTIER_INVALID,
                        "table '%s': timestamps[%zu] is %" PRIu64
                        ", but a timestamp is a step, below 2^56",
                        table->definition.name, i, timestamps[i]);
    if (count == 0) return EMBTIER_OK;
    upsert->write.fill_misses = fill_misses;
    upsert->write.change_hits = change_hits;
    bool blind = upsert->write.blind = is_bulk_load(upsert, table, count);

    struct batch batch;
    embtier_status status =
        batch_begin(&batch, table->store, scratch_borrow(&table->store->scratch), 1, count, false);
    if (status == EMBTIER_OK) status = narrow(upsert, table, keys, count, batch.scratch);
    /* Rows that come down from the GPU are no new change, so a pause does not refuse them. */
    if (status == EMBTIER_OK && !upsert->records) status = full_disk_admit(table, count);
    if (status == EMBTIER_OK && blind) status = store_flush(table->store, table, 4 * count);
    if (status == EMBTIER_OK) status = write_add(&batch, &upsert->write, table, keys, count);
    if (status == EMBTIER_OK) {
        batch_sort(&batch, 0);
        status =
            write_finish(&batch, batch_run(&batch, 0, blind ? assume_all_miss : locate_and_pin));
    }
    batch_end(&batch);
    if (status != EMBTIER_OK) return status;
    if (table->counts) table_remove(table->counts, keys, count);
    if (!upsert->only_absent || upsert->write.new_keys) table_mark_changed(table);
    return EMBTIER_OK;
}

embtier_status table_upsert(embtier_table *table, const int64_t *keys, size_t count,
                            const void *rows, const embtier_call_options *options)
{
    return write_rows(&(struct upsert){.options = options, .rows = rows}, table, keys, count);
}

embtier_status table_put_records(embtier_table *table, const int64_t *keys,
                                 const struct ssd_record *records, size_t count, bool used)
{
    const embtier_call_options options = {.stored_rows = true};
    return write_rows(&(struct upsert){.write.used = used, .options = &options, .records = records},
                      table, keys, count);
}

embtier_status table_insert(embtier_table *table, const int64_t *keys, size_t count,
                            const void *rows, const embtier_call_options *options,
                            size_t *inserted_out)
{
    struct upsert upsert = {.options = options, .rows = rows, .only_absent = true};
    if (options->found) memset(options->found, 1, count);
    embtier_status status = write_rows(&upsert, table, keys, count);
    if (status == EMBTIER_OK && inserted_out) *inserted_out = upsert.write.new_keys;
    return status;
}

enum { REMOVE_KEYS = 512 };

static size_t remove_in_stripe(embtier_table *table, uint32_t stripe, const uint64_t *hashes,
                               size_t count)
{
    uint64_t chosen[REMOVE_KEYS];
    struct ssd_record records[REMOVE_KEYS];
    size_t chosen_count = 0, removed = 0;
    for (size_t i = 0; i < count; i++) {
        chosen[chosen_count] = hashes[i];
        chosen_count += stripe_of(hashes[i], table->store->stripe_count) == stripe;
    }
    if (chosen_count == 0) return 0;
    pthread_rwlock_wrlock(&table->store->stripes[stripe].lock);
    for (size_t i = 0; i < chosen_count; i++) {
        cache_prefetch(&table->caches[stripe], chosen[i]);
        key_index_prefetch(&table->log.index, chosen[i]);
    }
    for (size_t i = 0; i < chosen_count; i++) {
        records[i].address = key_index_erase(&table->log.index, chosen[i]);
        removed += cache_forget(&table->caches[stripe], chosen[i]) || records[i].address;
    }
    log_discard(table->log.log, records, chosen_count);
    pthread_rwlock_unlock(&table->store->stripes[stripe].lock);
    return removed;
}

static size_t remove_keys(embtier_table *table, const int64_t *keys, size_t count)
{
    size_t removed = 0;
    for (size_t done = 0; done < count && removed < table->rows; done += REMOVE_KEYS) {
        uint64_t hashes[REMOVE_KEYS];
        size_t some = min_u64(count - done, REMOVE_KEYS);
        for (size_t i = 0; i < some; i++) hashes[i] = table_hash(table, keys[done + i]);
        for (uint32_t s = 0; s < table->store->stripe_count; s++)
            removed += remove_in_stripe(table, s, hashes, some);
    }
    table->rows -= removed;
    if (removed) {
        table_mark_changed(table);
        table_mark_removal(table);
    }
    return removed;
}

size_t table_remove(embtier_table *table, const int64_t *keys, size_t count)
{
    if (table->counts) remove_keys(table->counts, keys, count);
    return remove_keys(table, keys, count);
}
