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
static void make_checksums(const struct table_cache *cache, const uint32_t *slots, size_t count,
                           uint64_t *checksums_out)
{
    embtier_table *table = cache->owner;
    for (size_t i = 0; i < count; i++)
        key_index_prefetch(&table->log.index, cache_head(cache, slots[i])->hash);
    for (size_t i = 0; i < count; i++)
        checksums_out[i] = table_address(table, cache_head(cache, slots[i])->hash);
    log_identify(table->log.log, checksums_out, count);
    for (size_t i = 0; i < count; i++) {
        if (checksums_out[i] == 0) continue;
        const struct row_head *head = cache_head(cache, slots[i]);
        uint64_t seed =
            mix(mix(mix(checksums_out[i] ^ head->hash) + head->timestamp) + head->count);
        checksums_out[i] = XXH3_64bits_withSeed(cache_row(cache, slots[i]), cache->row_bytes, seed);
    }
}

void pmem_checksum_rows(struct table_cache *cache, const uint32_t *slots, size_t count)
{
    uint64_t checksums[CHECKSUM_ROWS];
    if (!cache->arena->geometry.persistent || count == 0) return;
    make_checksums(cache, slots, count, checksums);
    for (size_t i = 0; i < count; i++) *cache_checksum(cache, slots[i]) = checksums[i];
}

void pmem_checksum_moved_row(struct table_cache *cache, uint64_t hash)
{
    if (!cache->arena->geometry.persistent) return;
    uint32_t slot = cache_find(cache, hash).slot;
    if (slot != NO_SLOT && !cache_head(cache, slot)->dirty) pmem_checksum_rows(cache, &slot, 1);
}

/* ---- Opening ---- */

static void restore_slab(struct table_cache *cache, uint32_t stripe, uint32_t page)
{
    const embtier_store *store = ((embtier_table *)cache->owner)->store;
    for (uint32_t first = 0; first < cache->shape.rows; first += CHECKSUM_ROWS) {
        uint32_t slots[CHECKSUM_ROWS],
            count = (uint32_t)min_u64(cache->shape.rows - first, CHECKSUM_ROWS);
        uint64_t checksums[CHECKSUM_ROWS];
        for (uint32_t i = 0; i < count; i++) {
            slots[i] = page << 16 | (first + i);
            cache_prefetch(cache, cache_head(cache, slots[i])->hash);
        }
        make_checksums(cache, slots, count, checksums);
        for (uint32_t i = 0; i < count; i++) {
            const struct row_head *head = cache_head(cache, slots[i]);
            struct ssd_record record = cached_record(cache, slots[i]);
            bool kept = head->indexed && checksums[i] != 0 &&
                        checksums[i] == *cache_checksum(cache, slots[i]) &&
                        stripe_of(head->hash, store->stripe_count) == stripe;
            if (kept && table_row_is_extreme(cache->owner, &record)) cache->had_extreme_row = true;
            cache_restore(cache, slots[i], kept);
        }
    }
}

static embtier_status restore_stripe(void *context, size_t stripe)
{
    embtier_store *store = context;
    struct arena *arena = &store->stripes[stripe].arena;
    embtier_table *table = NULL;
    for (uint32_t i = 0; i < arena->geometry.pmem_pages; i++) {
        uint64_t tag = arena->memory.tags[i];
        if (tag && (!table || table->definition.id != tag)) table = table_with_id(store, tag);
        if (tag && table) cache_claim_slab(&table->caches[stripe], arena->geometry.dram_pages + i);
    }
    for (size_t t = 0; t < store->table_count; t++)
        cache_index_claims(&store->tables[t]->caches[stripe]);
    for (uint32_t page = arena->geometry.dram_pages; page < arena->page_count; page++)
        if (arena->pages[page].use == PAGE_SLAB)
            restore_slab(arena->pages[page].owner, (uint32_t)stripe, page);
    return EMBTIER_OK;
}

void pmem_restore(embtier_store *store)
{
    if (store->geometry.persistent)
        pool_run(store->pool, store->stripe_count, restore_stripe, store);
}

/* ---- Closing ---- */

/* The hottest rows are in DRAM, so they move down in place of the coldest. */
static embtier_status demote_stripe(void *context, size_t stripe)
{
    embtier_store *store = context;
    struct arena *arena = &store->stripes[stripe].arena;
    arena_retire_dram(arena);
    for (uint32_t page = 0; page < arena->geometry.dram_pages; page++) {
        if (arena->pages[page].use != PAGE_SLAB) continue;
        struct table_cache *cache = arena->pages[page].owner;
        size_t room = 0;
        cache->turnover = cache->shape.rows; /* It bids before it evicts its own rows. */
        cache_reserve(cache->owner, (uint32_t)stripe, cache->shape.rows, true, &room);
        if (arena->pages[page].use == PAGE_SLAB) cache_vacate(cache, page);
    }
    for (size_t t = 0; t < store->table_count; t++)
        index_save_scores(&store->tables[t]->caches[stripe]);
    return EMBTIER_OK;
}

embtier_status pmem_save(embtier_store *store)
{
    if (!store->geometry.persistent) return EMBTIER_OK;
    for (size_t t = 0; t < store->table_count; t++)
        store->tables[t]->protected_keys = store->tables[t]->prefetched_keys = 0;
    pool_run(store->pool, store->stripe_count, demote_stripe, store);
    return libpmem_source_flush(&store->pmem);
}
