/* Rows in persistent PMEM, from one open to the next.
 *
 * A row gets a seal whenever it is known to equal a record of the log: a hash of its contents and
 * of that record's identity. An open believes a row only if its seal is the one that it would get
 * now, against the commit just opened. So a row that is torn, was changed and never committed, was
 * replaced while this tier was away, or belongs to another store fails one and the same test, and
 * nothing here needs an order of writes or a flush. */
#include <xxhash.h>

#include "engine/core/store.h"

/* 0 for a row whose key the log lacks. */
static void make_seals(const struct part *part, const uint32_t *slots, size_t count,
                       uint64_t *seals_out)
{
    embtier_table *table = part->owner;
    for (size_t i = 0; i < count; i++)
        key_index_prefetch(&table->log.index, part_head(part, slots[i])->hash);
    for (size_t i = 0; i < count; i++)
        seals_out[i] = table_address(table, part_head(part, slots[i])->hash);
    log_identify(table->log.log, seals_out, count);
    for (size_t i = 0; i < count; i++) {
        if (seals_out[i] == 0) continue;
        const struct row_head *head = part_head(part, slots[i]);
        uint64_t seed = mix(mix(mix(seals_out[i] ^ head->hash) + head->timestamp) + head->count);
        seals_out[i] = XXH3_64bits_withSeed(part_row(part, slots[i]), part->row_bytes, seed);
    }
}

void persist_seal(struct part *part, const uint32_t *slots, size_t count)
{
    uint64_t seals[SEAL_ROWS];
    if (!part->cache->plan.sealed || count == 0) return;
    make_seals(part, slots, count, seals);
    for (size_t i = 0; i < count; i++) *part_seal(part, slots[i]) = seals[i];
}

void persist_reseal(struct part *part, uint64_t hash)
{
    if (!part->cache->plan.sealed) return;
    uint32_t slot = part_find(part, hash).slot;
    if (slot != NO_SLOT && !part_head(part, slot)->dirty) persist_seal(part, &slot, 1);
}

/* ---- Opening ---- */

static void restore_slab(struct part *part, uint32_t shard, uint32_t unit)
{
    const embtier_store *store = ((embtier_table *)part->owner)->store;
    for (uint32_t first = 0; first < part->shape.rows; first += SEAL_ROWS) {
        uint32_t slots[SEAL_ROWS], count = (uint32_t)least(part->shape.rows - first, SEAL_ROWS);
        uint64_t seals[SEAL_ROWS];
        for (uint32_t i = 0; i < count; i++) {
            slots[i] = unit << 16 | (first + i);
            part_prefetch(part, part_head(part, slots[i])->hash);
        }
        make_seals(part, slots, count, seals);
        for (uint32_t i = 0; i < count; i++) {
            const struct row_head *head = part_head(part, slots[i]);
            struct log_record record = part_record(part, slots[i]);
            bool kept = head->indexed && seals[i] != 0 && seals[i] == *part_seal(part, slots[i]) &&
                        shard_of(head->hash, store->shard_count) == shard;
            if (kept && table_row_is_extreme(part->owner, &record)) part->had_extreme_row = true;
            part_restore(part, slots[i], kept);
        }
    }
}

static embtier_status restore_shard(void *context, size_t shard)
{
    embtier_store *store = context;
    struct cache *cache = &store->shards[shard].cache;
    embtier_table *table = NULL;
    for (uint32_t i = 0; i < cache->plan.pmem_units; i++) {
        uint64_t tag = cache->memory.tags[i];
        if (tag && (!table || table->definition.id != tag)) table = table_with_id(store, tag);
        if (tag && table) part_claim_slab(&table->parts[shard], cache->plan.dram_units + i);
    }
    for (size_t t = 0; t < store->table_count; t++)
        part_index_claims(&store->tables[t]->parts[shard]);
    for (uint32_t unit = cache->plan.dram_units; unit < cache->unit_count; unit++)
        if (cache->units[unit].use == UNIT_SLAB)
            restore_slab(cache->units[unit].owner, (uint32_t)shard, unit);
    return EMBTIER_OK;
}

void persist_restore(embtier_store *store)
{
    if (store->plan.sealed) pool_run(store->pool, store->shard_count, restore_shard, store);
}

/* ---- Closing ---- */

/* The hottest rows are in DRAM, so they move down in place of the coldest. */
static embtier_status demote_shard(void *context, size_t shard)
{
    embtier_store *store = context;
    struct cache *cache = &store->shards[shard].cache;
    cache_retire_dram(cache);
    for (uint32_t unit = 0; unit < cache->plan.dram_units; unit++) {
        if (cache->units[unit].use != UNIT_SLAB) continue;
        struct part *part = cache->units[unit].owner;
        size_t room = 0;
        part->turnover = part->shape.rows; /* It bids before it evicts its own rows. */
        room_make(part->owner, (uint32_t)shard, part->shape.rows, true, &room);
        if (cache->units[unit].use == UNIT_SLAB) part_vacate(part, unit);
    }
    for (size_t t = 0; t < store->table_count; t++)
        index_save_scores(&store->tables[t]->parts[shard]);
    return EMBTIER_OK;
}

embtier_status persist_close(embtier_store *store)
{
    if (!store->plan.sealed) return EMBTIER_OK;
    for (size_t t = 0; t < store->table_count; t++)
        store->tables[t]->spared_keys = store->tables[t]->early_keys = 0;
    pool_run(store->pool, store->shard_count, demote_shard, store);
    return libpmem_source_flush(&store->pmem);
}
