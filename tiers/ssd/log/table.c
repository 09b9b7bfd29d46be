/* A table's records by key: the calls of ssd.h that use the key index. */
#include <stdlib.h>

#include "ops/ops.h"
#include "tiers/ssd/log/internal.h"

/* Index entries are prefetched this many at a time, and then used: see prefetch_each. */
enum { PREFETCH_RUN = 512 };

struct ssd_table *ssd_table_create(struct log *log, const struct table_definition *definition,
                                   uint64_t hash_seed, void *owner)
{
    struct ssd_table *table =
        calloc(1, sizeof *table + definition_row_layout(definition).state_bytes);
    if (!table) return NULL;
    table->fresh_state = table + 1;
    optimizer_fresh_state(&definition->optimizer, definition->dim, table->fresh_state);
    pthread_mutex_init(&table->tensor.lock, NULL);
    table->log = log;
    table->owner = owner;
    table->hash_seed = hash_seed;
    table->layout = definition_row_layout(definition);
    return table;
}

bool ssd_table_has_segments(const struct ssd_table *table)
{
    return table && table->segment_count > 0;
}

void ssd_table_free(struct ssd_table *table)
{
    if (!table) return;
    assert(table->segment_count == 0 && "a table outlasts its segments");
    key_index_clear(&table->index);
    ssd_set_tensor(table, NULL);
    free(table->base); /* After log_free, its pins mean nothing. */
    free(table);
}

uint64_t ssd_live_records(const struct ssd_table *table)
{
    return table->live_count;
}

uint64_t ssd_unnamed_records(const struct ssd_table *table)
{
    return table->unnamed_count;
}

struct ssd_counts ssd_counts(const struct ssd_table *table)
{
    mutex_lock(&table->log->lock);
    struct ssd_counts counts = {table->live_count - table->packed_count, table->packed_count};
    mutex_unlock(&table->log->lock);
    return counts;
}

uint64_t ssd_logged_keys(const struct ssd_table *table, uint32_t partition)
{
    return table->index.tables[partition].count;
}

uint64_t ssd_hash_seed(const struct ssd_table *table)
{
    return table->hash_seed;
}

void ssd_set_hidden(struct ssd_table *table, bool hidden)
{
    mutex_lock(&table->log->lock);
    table->hidden = hidden;
    mutex_unlock(&table->log->lock);
}

void ssd_stamp_base(struct ssd_table *table)
{
    const struct base *base = table->base;
    mutex_lock(&table->log->lock);
    for (size_t e = 0; base && e < base->count; e++) {
        struct packed *packed = &base->entries[e].segment->packed;
        assert(packed->low[COLUMN_COMMIT] == packed->high[COLUMN_COMMIT]);
        packed->low[COLUMN_COMMIT] = packed->high[COLUMN_COMMIT] = table->log->commit;
    }
    mutex_unlock(&table->log->lock);
}

uint64_t ssd_index_bytes(const struct ssd_table *table)
{
    return table->index.bytes + table->base_index_bytes;
}

uint64_t ssd_usual_index_bytes(uint64_t keys)
{
    return key_index_usual_bytes(keys);
}

uint64_t ssd_logged_address(const struct ssd_table *table, int64_t key)
{
    return key_index_get(&table->index, hash_of(table, key));
}

static uint64_t find_key(const struct ssd_table *table, int64_t key, uint64_t known,
                         bool *unconfirmed_out)
{
    const struct index_overlay *overlay = table->overlay;
    const struct record_set *dead = NULL;
    uint64_t address = overlay ? overlay_address(overlay, hash_of(table, key), &dead)
                               : ssd_logged_address(table, key);
    return address ? address : base_address(table, key, known, dead, unconfirmed_out);
}

uint64_t ssd_address(const struct ssd_table *table, int64_t key)
{
    return find_key(table, key, 0, NULL);
}

bool ssd_is_current(const struct ssd_table *table, const struct ssd_record *record)
{
    return find_key(table, record->head.key, record->address, NULL) == record->address;
}

uint64_t ssd_index_changes(const struct ssd_table *table, uint32_t first_partition, uint32_t count)
{
    if (table->base || table->incoming) return 0;
    uint64_t changes = 1;
    for (uint32_t i = 0; i < count; i++)
        changes += table->index.tables[first_partition + i].changes;
    return changes;
}

/* Returns the address of a key's previous record, given the one that the key index had. If damage
 * hides a packed one, that stays live, under the key index's entry. */
static uint64_t previous_address(const struct ssd_table *table, const struct ssd_record *record,
                                 uint64_t logged)
{
    if (logged || record->is_new) return logged;
    uint64_t address = base_address(table, record->head.key, 0, NULL, NULL);
    return address_record(address) == UNKNOWN_RECORD ? 0 : address;
}

static inline void prefetch_entries(const struct ssd_table *table, const struct ssd_record *records,
                                    size_t count, bool to_change)
{
    for (size_t i = 0; table->log && i < count; i++)
        key_index_prefetch(&table->index, hash_of(table, records[i].head.key), to_change);
}

void ssd_prefetch(const struct ssd_table *table, const struct ssd_record *records, size_t count)
{
    prefetch_entries(table, records, count, false);
}

/* A loop over the records calls these with each i. They prefetch for the next few when that is due:
 * the first in the base, and the second in the key index too. */
static inline void prefetch_base(const struct ssd_table *table, const struct ssd_record *records,
                                 size_t i, size_t count)
{
    if (i % BASE_PREFETCH_KEYS == 0 && count > 1)
        base_prefetch(table, records + i, min_u64(count - i, BASE_PREFETCH_KEYS));
}

static inline void prefetch_run(const struct ssd_table *table, const struct ssd_record *records,
                                size_t i, size_t count, bool to_change)
{
    if (i % PREFETCH_RUN == 0)
        prefetch_entries(table, records + i, min_u64(count - i, PREFETCH_RUN), to_change);
    prefetch_base(table, records, i, count);
}

void ssd_locate(const struct ssd_table *table, struct ssd_record *records, size_t count)
{
    assert_held(STRIPE_LOCK);
    for (size_t i = 0; i < count; i++) {
        prefetch_run(table, records, i, count, false);
        records[i].unconfirmed = false;
        records[i].address = find_key(table, records[i].head.key, 0, &records[i].unconfirmed);
    }
}

embtier_status ssd_reserve_key(struct ssd_table *table, int64_t key)
{
    assert_held_exclusively(STRIPE_LOCK);
    return key_index_reserve(&table->index, hash_of(table, key));
}

void ssd_unreserve_key(struct ssd_table *table, int64_t key)
{
    assert_held_exclusively(STRIPE_LOCK);
    key_index_unreserve(&table->index, hash_of(table, key));
}

void ssd_link(struct ssd_table *table, struct ssd_record *records, size_t count)
{
    assert_held_exclusively(STRIPE_LOCK);
    for (size_t i = 0; i < count; i++) {
        if (count > 1) prefetch_run(table, records, i, count, true);
        records[i].address = previous_address(
            table, &records[i],
            key_index_put(&table->index, hash_of(table, records[i].head.key), records[i].address));
    }
}

void ssd_unlink(struct ssd_table *table, struct ssd_record *records, size_t count)
{
    assert_held_exclusively(STRIPE_LOCK);
    for (size_t i = 0; i < count; i++) {
        prefetch_run(table, records, i, count, true);
        records[i].address =
            previous_address(table, &records[i],
                             key_index_erase(&table->index, hash_of(table, records[i].head.key)));
    }
}

embtier_status ssd_put(struct ssd_table *table, struct ssd_record *records, size_t count)
{
    assert_held_exclusively(STRIPE_LOCK);
    embtier_status status = EMBTIER_OK;
    /* Reserve every key first, so that nothing can fail once the records are appended. */
    size_t reserved = 0;
    for (; reserved < count; reserved++) {
        uint64_t hash = hash_of(table, records[reserved].head.key);
        status = key_index_reserve(&table->index, hash);
        if (status != EMBTIER_OK) break;
        key_index_prefetch(&table->index, hash, true); /* It arrives while the rows are copied. */
    }
    if (status == EMBTIER_OK) status = ssd_append(table, STREAM_FRESH, records, count);
    for (size_t i = 0; i < reserved; i++) {
        uint64_t hash = hash_of(table, records[i].head.key);
        prefetch_base(table, records, i, reserved);
        if (status == EMBTIER_OK)
            records[i].address = previous_address(
                table, &records[i], key_index_put(&table->index, hash, records[i].address));
        key_index_unreserve(&table->index, hash);
    }
    /* key_index_put returned each key's previous address, so this discards the old records. */
    if (status == EMBTIER_OK) ssd_discard(table, records, count);
    return status;
}

embtier_status ssd_link_unseen(struct ssd_table *table, struct ssd_record *records, size_t count)
{
    enum { AHEAD = 16 };
    embtier_status status = EMBTIER_OK;
    prefetch_entries(table, records, min_u64(count, AHEAD), true);
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++) {
        if (i + AHEAD < count) prefetch_entries(table, &records[i + AHEAD], 1, true);
        status =
            key_index_add(&table->index, hash_of(table, records[i].head.key), &records[i].address);
    }
    return status;
}
