/* The writes that never read the old row: upsert, insert and remove. */
#include <inttypes.h>
#include <string.h>

#include "engine/access/write.h"

struct upsert {
    struct write write;
    const embtier_call_options *options;
    const uint8_t *rows;              /* As they are stored. */
    const struct log_record *records; /* If not NULL, they stand for the rows and options. */
    bool only_absent;
};

/* Point a record at what the call gives for an item. */
static void take(const struct group *group, uint32_t item, struct log_record *record)
{
    const struct upsert *upsert = group->batch->context;
    const embtier_table *table = group->batch->table;
    const embtier_call_options *options = upsert->options;
    size_t position =
        group->positions[upsert->only_absent ? group->starts[item] : group->starts[item + 1] - 1];
    if (upsert->records) {
        record->head = upsert->records[position].head;
        record->weights = upsert->records[position].weights;
        record->slots = upsert->records[position].slots;
        return;
    }
    record->weights = (void *)(upsert->rows + position * table->weight_bytes);
    record->slots = options->slots ? (uint8_t *)options->slots + position * table->slot_bytes
                                   : table->fresh_slots;
    record->head.count = options->counts ? options->counts[position] : 0;
    record->head.timestamp = options->timestamps ? options->timestamps[position] : table->step;
}

static embtier_status fill_misses(const struct group *group)
{
    for (uint32_t miss = 0; miss < group->miss_count; miss++)
        take(group, group->miss_items[miss], &group->records[miss]);
    return EMBTIER_OK;
}

static void change_hits(const struct group *group)
{
    for (uint32_t hit = 0; hit < group->hit_count; hit++) {
        struct log_record record;
        take(group, group->hit_items[hit], &record);
        write_hit(group, group_part(group), hit);
        part_write(group_part(group), group->hit_slots[hit], &record);
    }
}

static void keep_absent(struct group *group, uint8_t *found)
{
    uint32_t kept = 0;
    for (uint32_t miss = 0; miss < group->miss_count; miss++) {
        if (group->records[miss].address) continue;
        uint32_t item = group->miss_items[kept] = group->miss_items[miss];
        group->records[kept++] = group->records[miss];
        for (uint32_t i = group->starts[item]; found && i < group->starts[item + 1]; i++)
            found[group->positions[i]] = 0;
    }
    group->miss_count = kept;
    group->hit_count = 0;
}

static embtier_status survey(struct group *group)
{
    const struct upsert *upsert = group->batch->context;
    group_find_items(group);
    pthread_rwlock_rdlock(group_lock(group));
    group_locate(group);
    if (upsert->only_absent) keep_absent(group, upsert->options->found);
    write_pin(group);
    pthread_rwlock_unlock(group_lock(group));
    return EMBTIER_OK;
}

/* In a bulk load, finding that each key is new would take a third of the time. So after a long run
 * of new keys the next are taken to be new, and each call cleans some of the cache, which then need
 * not be searched either. A call must be large enough to pay for locking every shard, and small
 * beside the table, since the index grows to make room for all its keys. */
static bool is_bulk_load(const struct upsert *upsert, const embtier_table *table, size_t count)
{
    const embtier_store *store = table->store;
    return store->log && !upsert->only_absent && !upsert->records &&
           !store->policy->admits_upserts && count / 16 >= store->shard_count &&
           count <= table->rows / 32 &&
           table->loaded_keys * table->log.record_bytes >
               (store->options.dram_bytes + store->options.pmem_bytes) / 4;
}

static embtier_status survey_blindly(struct group *group)
{
    group_find_items(group);
    for (uint32_t item = 0; item < group->item_count; item++) {
        group->miss_items[item] = item;
        group->records[item] =
            (struct log_record){.head.key = table_key(group->batch->table, group->hashes[item])};
    }
    group->miss_count = group->item_count;
    return EMBTIER_OK;
}

static embtier_status narrow(struct upsert *upsert, const embtier_table *table, const int64_t *keys,
                             size_t count, struct scratch *scratch)
{
    if (!row_type_is_narrow(table->format.type) || upsert->options->stored_rows) return EMBTIER_OK;
    uint8_t *stored = scratch_take(scratch, count * table->weight_bytes);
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

    struct round round;
    embtier_status status =
        round_begin(&round, table->store, scratch_borrow(&table->store->scratch), 1, count, false);
    if (status == EMBTIER_OK) status = narrow(upsert, table, keys, count, round.scratch);
    /* Rows that come down from the GPU are no new change, so a pause does not refuse them. */
    if (status == EMBTIER_OK && !upsert->records) status = full_disk_admit(table, count);
    if (status == EMBTIER_OK && blind) status = store_flush(table->store, table, 4 * count);
    if (status == EMBTIER_OK) status = write_add(&round, &upsert->write, table, keys, count);
    if (status == EMBTIER_OK) {
        round_sort(&round, 0);
        status = write_finish(&round, round_run(&round, 0, blind ? survey_blindly : survey));
    }
    round_end(&round);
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
                                 const struct log_record *records, size_t count, bool used)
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

static size_t remove_in_shard(embtier_table *table, uint32_t shard, const uint64_t *hashes,
                              size_t count)
{
    uint64_t chosen[REMOVE_KEYS];
    struct log_record records[REMOVE_KEYS];
    size_t chosen_count = 0, removed = 0;
    for (size_t i = 0; i < count; i++) {
        chosen[chosen_count] = hashes[i];
        chosen_count += shard_of(hashes[i], table->store->shard_count) == shard;
    }
    if (chosen_count == 0) return 0;
    pthread_rwlock_wrlock(&table->store->shards[shard].lock);
    for (size_t i = 0; i < chosen_count; i++) {
        part_prefetch(&table->parts[shard], chosen[i]);
        key_index_prefetch(&table->log.index, chosen[i]);
    }
    for (size_t i = 0; i < chosen_count; i++) {
        records[i].address = key_index_erase(&table->log.index, chosen[i]);
        removed += part_forget(&table->parts[shard], chosen[i]) || records[i].address;
    }
    log_discard(table->log.log, records, chosen_count);
    pthread_rwlock_unlock(&table->store->shards[shard].lock);
    return removed;
}

static size_t remove_keys(embtier_table *table, const int64_t *keys, size_t count)
{
    size_t removed = 0;
    for (size_t done = 0; done < count && removed < table->rows; done += REMOVE_KEYS) {
        uint64_t hashes[REMOVE_KEYS];
        size_t some = least(count - done, REMOVE_KEYS);
        for (size_t i = 0; i < some; i++) hashes[i] = table_hash(table, keys[done + i]);
        for (uint32_t s = 0; s < table->store->shard_count; s++)
            removed += remove_in_shard(table, s, hashes, some);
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
