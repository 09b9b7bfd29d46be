/* Keeping the rows in persistent PMEM from one open to the next.
 *
 * A row gets a checksum whenever it is known to equal a record of the log. The checksum covers the
 * row's contents and that record's identity. An open keeps a row only if it would get the same
 * checksum now, against the commit just opened. So one test rejects a row that is torn, was changed
 * and never committed, was replaced by an open without this PMEM, or belongs to another store.
 * Correctness therefore needs no ordering or flushing of writes to PMEM. */
#include "engine/writeback/pmem_restore.h"

#include <xxhash.h>

#include "engine/core/locks.h"

/* Needs the stripe shared. Computes the rows' checksums. A row whose key has no record gets 0. */
static void make_checksums(const struct table_cache *cache, const uint32_t *slots, size_t count,
                           uint64_t *checksums_out)
{
    assert(count <= CHECKSUM_ROWS);
    const embtier_table *table = table_of_cache(cache);
    struct ssd_record records[CHECKSUM_ROWS];
    for (size_t i = 0; i < count; i++) records[i] = cached_record(cache, slots[i]);
    ssd_locate(table->ssd, records, count);
    ssd_identify(table->ssd, records, count, checksums_out);
    for (size_t i = 0; i < count; i++) {
        if (checksums_out[i] == 0) continue;
        const struct row_head *head = cache_head(cache, slots[i]);
        uint64_t seed =
            mix(mix(mix(checksums_out[i] ^ head->hash) + head->timestamp) + head->count);
        checksums_out[i] = XXH3_64bits_withSeed(records[i].weights, cache->row_bytes, seed);
    }
}

void pmem_checksum_rows(struct table_cache *cache, const uint32_t *slots, size_t count)
{
    uint64_t checksums[CHECKSUM_ROWS];
    if (!cache->arena->geometry.persistent || count == 0) return;
    make_checksums(cache, slots, count, checksums);
    for (size_t i = 0; i < count; i++) *cache_checksum(cache, slots[i]) = checksums[i];
}

void pmem_checksum_moved_row(embtier_table *table, int64_t key)
{
    if (!table->store->geometry.persistent) return;
    struct table_cache *cache = &table->caches[stripe_of_key(table, key)];
    uint32_t slot = cache_find(cache, table_hash(table, key)).slot;
    if (slot != NO_SLOT && !cache_head(cache, slot)->dirty) pmem_checksum_rows(cache, &slot, 1);
}

/* ---- Opening ---- */

/* Needs stripe s exclusively. Indexes the valid rows of a claimed slab, and frees its other
 * slots. */
static void restore_slab(struct table_cache *cache, uint32_t s, uint32_t page)
{
    embtier_table *table = table_of_cache(cache);
    for (uint32_t first = 0; first < cache->shape.rows; first += CHECKSUM_ROWS) {
        uint32_t slots[CHECKSUM_ROWS];
        uint32_t count = (uint32_t)min_u64(cache->shape.rows - first, CHECKSUM_ROWS);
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
                        stripe_of(head->hash, table->store->stripe_count) == s;
            if (kept && table_row_is_extreme(table, &record)) table->had_extreme_row[s] = true;
            cache_restore(cache, slots[i], kept);
        }
    }
}

/* Restores one stripe, under its lock. A page's tag is the id of the table whose slab began
 * there. */
static embtier_status restore_stripe(void *context, size_t index)
{
    embtier_store *store = context;
    uint32_t s = (uint32_t)index;
    struct arena *arena = &store->placement.stripes[s].arena;
    embtier_table *table = NULL;
    stripe_lock_exclusive(store, s);
    for (uint32_t i = 0; i < arena->geometry.pmem_pages; i++) {
        uint64_t tag = arena->memory.tags[i];
        if (tag && (!table || table->definition.id != tag)) table = table_with_id(store, tag);
        if (tag && table) cache_claim_slab(&table->caches[s], arena->geometry.dram_pages + i);
    }
    for (size_t t = 0; t < store->table_count; t++)
        cache_index_claims(&store->tables[t]->caches[s]);
    for (uint32_t page = arena->geometry.dram_pages; page < arena->page_count; page++)
        if (arena->pages[page].use == PAGE_SLAB) restore_slab(arena->pages[page].owner, s, page);
    stripe_unlock(store, s);
    return EMBTIER_OK;
}

void pmem_restore(embtier_store *store)
{
    if (store->geometry.persistent)
        pool_run(store->pool, store->stripe_count, restore_stripe, store);
}

/* ---- Closing ---- */

/* Moves a stripe's rows from DRAM, which is about to be unmapped, to PMEM. They are the hottest, so
 * they displace the coldest there. It takes the stripe's lock. */
static embtier_status demote_stripe(void *context, size_t index)
{
    embtier_store *store = context;
    uint32_t s = (uint32_t)index;
    struct arena *arena = &store->placement.stripes[s].arena;
    stripe_lock_exclusive(store, s);
    arena_retire_dram(arena);
    for (uint32_t page = 0; page < arena->geometry.dram_pages; page++) {
        if (arena->pages[page].use != PAGE_SLAB) continue;
        struct table_cache *cache = arena->pages[page].owner;
        /* With a slab's worth of evictions to its name, the table asks colder tables for pages
         * before it evicts its own rows. */
        table_of_cache(cache)->placement.work[s].evictions = cache->shape.rows;
        cache_reserve(cache, cache->shape.rows, true, &(size_t){0});
        if (arena->pages[page].use == PAGE_SLAB) cache_vacate(cache, page);
    }
    for (size_t t = 0; t < store->table_count; t++) index_save_scores(&store->tables[t]->caches[s]);
    stripe_unlock(store, s);
    return EMBTIER_OK;
}

embtier_status pmem_save(embtier_store *store)
{
    if (!store->geometry.persistent) return EMBTIER_OK;
    for (size_t t = 0; t < store->table_count; t++) {
        struct table_placement *placement = &store->tables[t]->placement;
        placement->protected_keys = placement->prefetched_keys = 0;
    }
    pool_run(store->pool, store->stripe_count, demote_stripe, store);
    return libpmem_source_flush(&store->pmem);
}
