/* A table's records by key: the calls of ssd.h that use the key index. */
#include <stdlib.h>

#include "tiers/ssd/log/internal.h"

/* Index entries are prefetched this many at a time, and then used: see prefetch_each. */
enum { PREFETCH_RUN = 512 };

struct ssd_table *ssd_table_create(struct log *log, const struct table_definition *definition,
                                   uint64_t hash_seed, void *owner)
{
    struct ssd_table *table = calloc(1, sizeof *table);
    if (!table) return NULL;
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

uint64_t ssd_index_bytes(const struct ssd_table *table)
{
    return table->index.bytes;
}

uint64_t ssd_usual_index_bytes(uint64_t keys)
{
    return key_index_usual_bytes(keys);
}

uint64_t ssd_address(const struct ssd_table *table, int64_t key)
{
    const struct index_overlay *overlay = table->overlay;
    return overlay ? overlay_address(overlay, hash_of(table, key))
                   : key_index_get(&table->index, hash_of(table, key));
}

void ssd_prefetch(const struct ssd_table *table, const struct ssd_record *records, size_t count)
{
    for (size_t i = 0; table->log && i < count; i++)
        key_index_prefetch(&table->index, hash_of(table, records[i].head.key));
}

/* Prefetches the next PREFETCH_RUN entries when due. A loop over the records calls it with each
 * i. */
static inline void prefetch_run(const struct ssd_table *table, const struct ssd_record *records,
                                size_t i, size_t count)
{
    if (i % PREFETCH_RUN == 0) ssd_prefetch(table, records + i, min_u64(count - i, PREFETCH_RUN));
}

void ssd_locate(const struct ssd_table *table, struct ssd_record *records, size_t count)
{
    assert_held(STRIPE_LOCK);
    for (size_t i = 0; i < count; i++) {
        prefetch_run(table, records, i, count);
        records[i].address = ssd_address(table, records[i].head.key);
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
        if (count > 1) prefetch_run(table, records, i, count);
        records[i].address =
            key_index_put(&table->index, hash_of(table, records[i].head.key), records[i].address);
    }
}

void ssd_unlink(struct ssd_table *table, struct ssd_record *records, size_t count)
{
    assert_held_exclusively(STRIPE_LOCK);
    for (size_t i = 0; i < count; i++) {
        prefetch_run(table, records, i, count);
        records[i].address = key_index_erase(&table->index, hash_of(table, records[i].head.key));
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
        key_index_prefetch(&table->index, hash); /* It arrives while the rows are copied. */
    }
    if (status == EMBTIER_OK) status = ssd_append(table, STREAM_FRESH, records, count);
    for (size_t i = 0; i < reserved; i++) {
        uint64_t hash = hash_of(table, records[i].head.key);
        if (status == EMBTIER_OK)
            records[i].address = key_index_put(&table->index, hash, records[i].address);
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
    ssd_prefetch(table, records, min_u64(count, AHEAD));
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++) {
        if (i + AHEAD < count) ssd_prefetch(table, &records[i + AHEAD], 1);
        status =
            key_index_add(&table->index, hash_of(table, records[i].head.key), &records[i].address);
    }
    return status;
}
