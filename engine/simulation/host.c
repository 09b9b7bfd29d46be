/* A model of DRAM and PMEM: the real cache and placement code, with rows of 8 bytes that nobody
 * reads. */
#include "engine/simulation/simulation.h"

enum { ROW_BYTES = 8, PAGE_SHIFT = 12, MIN_SLABS = 256, AHEAD = 16 };

embtier_status host_simulation_open(struct host_simulation *host,
                                    const embtier_store_options *options, uint64_t dram_rows,
                                    uint64_t pmem_rows, uint64_t ghost_buckets,
                                    uint32_t record_bytes)
{
    /* A small cache gets fewer rows in each slab, so that rounding to whole slabs barely changes a
     * tier's size. */
    struct cache_geometry geometry = {.page_shift = PAGE_SHIFT,
                                      .dram_ghosts = (uint32_t)ghost_buckets};
    struct slab_shape shape = slab_shape(ROW_BYTES, &geometry);
    shape.rows = (uint32_t)clamp((dram_rows + pmem_rows) / MIN_SLABS, 1, shape.rows);
    uint32_t slabs = (uint32_t)((dram_rows + pmem_rows + shape.rows / 2) / shape.rows);
    uint32_t dram_slabs = (uint32_t)((dram_rows + shape.rows / 2) / shape.rows);
    uint32_t pages =
        (uint32_t)pages_needed(shape, PAGE_SHIFT, (uint64_t)slabs * shape.rows, LOAD_FULL);
    geometry.dram_pages =
        pmem_rows ? dram_slabs + (uint32_t)min_u64(pages - slabs, dram_slabs) : pages;
    geometry.pmem_pages = pages - geometry.dram_pages;

    size_t page_bytes = (size_t)pages << PAGE_SHIFT;
    host->memory_bytes = page_bytes + ghost_buckets * sizeof(uint64_t);
    host->memory = pages_map(host->memory_bytes);
    if (!host->memory) return fail_memory();
    host->placement = (struct placement){.policy = policy_of(options->policy),
                                         .budget_bytes = options->dram_bytes + options->pmem_bytes,
                                         .spills = true,
                                         .evictions = &host->evictions};
    embtier_status status = placement_init(&host->placement, &geometry);
    if (status != EMBTIER_OK) return status;
    status = arena_init(
        &host->placement.stripes->arena, &geometry,
        (struct arena_memory){.dram = host->memory,
                              .pmem = host->memory + ((size_t)geometry.dram_pages << PAGE_SHIFT),
                              .ghosts = (uint64_t *)(host->memory + page_bytes)});
    if (status != EMBTIER_OK) return status;
    host->table = (struct table_placement){.placement = &host->placement,
                                           .caches = &host->cache,
                                           .step = &host->step,
                                           .max_batch = options->max_batch,
                                           .record_bytes = record_bytes};
    table_placement_init(&host->table, ROW_BYTES, 0);
    placement_add_table(&host->table);
    host->cache.shape = shape;
    /* The index gets its final size now. If it grew on demand, it could stop short, and rows would
     * take the pages meant for it. */
    return index_resize(&host->cache, pages - slabs);
}

void host_simulation_close(struct host_simulation *host)
{
    table_placement_free(&host->table);
    placement_free(&host->placement);
    pages_unmap(host->memory, host->memory_bytes);
}

/* Updates the scores of the cached rows, moves the other hashes to the front, and returns their
 * number. */
static size_t find_hits(struct table_placement *table, uint64_t *hashes, size_t count,
                        struct touch touch, bool writes, embtier_simulated *counts)
{
    const struct table_cache *cache = table->caches;
    bool sets_timestamps = writes && table->placement->policy->reads_steps;
    size_t misses = 0, pmem_hits = 0;
    _Atomic uint32_t sink;
    for (size_t i = 0; i < count; i++) {
        if (i + AHEAD < count) cache_prefetch(cache, hashes[i + AHEAD]);
        struct entry entry = cache_find(cache, hashes[i]);
        if (entry.slot == NO_SLOT) {
            hashes[misses++] = hashes[i];
            continue;
        }
        score_touch(&entry.bucket->scores[entry.lane], touch, &sink);
        pmem_hits += slot_in_pmem(cache, entry.slot);
        if (sets_timestamps)
            cache_head(cache, entry.slot)->timestamp = (*table->step + 1) & MAX_TIMESTAMP;
    }
    table->pmem_hits += pmem_hits;
    counts->dram_hits += count - misses - pmem_hits;
    counts->pmem_hits += pmem_hits;
    counts->misses += misses;
    return misses;
}

embtier_status host_simulate(struct host_simulation *host, uint64_t *hashes, size_t count,
                             size_t clock_keys, enum call_kind kind, embtier_simulated *counts)
{
    struct table_placement *table = &host->table;
    struct table_cache *cache = table->caches;
    bool writes = kind == CALL_WRITE;
    uint64_t evictions = host->evictions, promotions = cache->arena->promotions;
    struct touch touch = placement_begin_call(table, clock_keys, kind);
    size_t misses = find_hits(table, hashes, count, touch, writes, counts), free_slots = 0;
    /* A real write pins its hits. Here, protecting them while slots are freed has that effect. */
    if (writes && !table->protected_keys) table->protected_tick = touch.tick;
    uint64_t protected_keys = atomic_fetch_add(&table->protected_keys, 1);
    rwlock_lock_exclusive(&host->placement.stripes->lock);
    embtier_status status = cache_reserve(cache, misses, true, &free_slots);
    table->protected_keys = protected_keys;
    if (writes) touch.uses = 1;
    for (size_t i = 0; i < free_slots; i++) {
        if (i + AHEAD < free_slots) ghost_prefetch(cache->arena, hashes[i + AHEAD]);
        if (cache_find(cache, hashes[i]).slot != NO_SLOT) continue;
        uint32_t slot = cache_alloc_slot(cache);
        cache_insert(cache, slot, hashes[i], touch);
        if (writes) cache_head(cache, slot)->timestamp = (*table->step + 1) & MAX_TIMESTAMP;
    }
    rwlock_unlock(&host->placement.stripes->lock);
    placement_promote(table);
    host->changed |= writes;
    if (host->changed) counts->rows_written += host->evictions - evictions;
    if (writes) counts->rows_written += misses - free_slots;
    counts->promotions += cache->arena->promotions - promotions;
    return status;
}
