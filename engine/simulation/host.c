/* DRAM and PMEM over keys alone: a real cache whose rows are 8 bytes that nobody reads. */
#include <stdlib.h>

#include "engine/simulation/simulation.h"

enum { ROW_BYTES = 8, UNIT_SHIFT = 12, LEAST_SLABS = 256, AHEAD = 16 };

embtier_status host_simulation_open(struct host_simulation *host,
                                    const embtier_store_options *options, uint64_t dram_rows,
                                    uint64_t pmem_rows, uint64_t ghost_buckets,
                                    uint32_t record_bytes)
{
    /* Slabs are left part empty where whole ones would round a tier's size too far. */
    struct plan plan = {.unit_shift = UNIT_SHIFT, .dram_ghosts = (uint32_t)ghost_buckets};
    struct slab_shape shape = slab_shape(ROW_BYTES, &plan);
    shape.rows = (uint32_t)clamp((dram_rows + pmem_rows) / LEAST_SLABS, 1, shape.rows);
    uint32_t slabs = (uint32_t)((dram_rows + pmem_rows + shape.rows / 2) / shape.rows);
    uint32_t dram_slabs = (uint32_t)((dram_rows + shape.rows / 2) / shape.rows);
    uint32_t units =
        (uint32_t)units_needed(shape, UNIT_SHIFT, (uint64_t)slabs * shape.rows, LOAD_FULL);
    plan.dram_units = pmem_rows ? dram_slabs + (uint32_t)least(units - slabs, dram_slabs) : units;
    plan.pmem_units = units - plan.dram_units;

    size_t unit_bytes = (size_t)units << UNIT_SHIFT;
    host->memory_bytes = unit_bytes + ghost_buckets * sizeof(uint64_t);
    host->memory = pages_map(host->memory_bytes);
    embtier_table *table = host->table = calloc(1, sizeof *table + sizeof *table->parts);
    if (!host->memory || !table) return fail_memory();
    host->store = (embtier_store){.options = *options,
                                  .policy = policy_of(options->policy),
                                  .plan = plan,
                                  .shards = &host->shard,
                                  .shard_count = 1,
                                  .spills = true,
                                  .tables = &host->table,
                                  .table_count = 1,
                                  .max_batch_total = options->max_batch,
                                  .clock_shift = room_clock_shift(options)};
    pthread_rwlock_init(&host->shard.lock, NULL);
    table->store = &host->store;
    table->max_batch = options->max_batch;
    table->log.record_bytes = record_bytes;
    embtier_status status = cache_init(
        &host->shard.cache, &plan,
        (struct cache_memory){.dram = host->memory,
                              .pmem = host->memory + ((size_t)plan.dram_units << UNIT_SHIFT),
                              .ghosts = (uint64_t *)(host->memory + unit_bytes)});
    if (status != EMBTIER_OK) return status;
    part_init(table->parts, &host->shard.cache, ROW_BYTES, table, 0);
    table->parts->shape = shape;
    /* An index that grew by itself could stop short, and leave its pages to more rows. */
    return index_resize(table->parts, units - slabs);
}

void host_simulation_close(struct host_simulation *host)
{
    if (host->table) free(host->table->parts->own_pages);
    free(host->table);
    cache_free(&host->shard.cache);
    pages_unmap(host->memory, host->memory_bytes);
}

/* Touch the rows that are cached, and move the other hashes to the front. Gives how many. */
static size_t find_hits(embtier_table *table, uint64_t *hashes, size_t count, struct touch touch,
                        bool writes, embtier_simulated *counts)
{
    const struct part *part = table->parts;
    bool stamps = writes && table->store->policy->reads_steps;
    size_t misses = 0, pmem_hits = 0;
    _Atomic uint32_t sink;
    for (size_t i = 0; i < count; i++) {
        if (i + AHEAD < count) part_prefetch(part, hashes[i + AHEAD]);
        struct entry entry = part_find(part, hashes[i]);
        if (entry.slot == NO_SLOT) {
            hashes[misses++] = hashes[i];
            continue;
        }
        score_touch(&entry.bucket->scores[entry.lane], touch, &sink);
        pmem_hits += slot_in_pmem(part, entry.slot);
        if (stamps) part_head(part, entry.slot)->timestamp = (table->step + 1) & MAX_TIMESTAMP;
    }
    table->pmem_hits += pmem_hits;
    counts->dram_hits += count - misses - pmem_hits;
    counts->pmem_hits += pmem_hits;
    counts->misses += misses;
    return misses;
}

embtier_status host_simulate(struct host_simulation *host, uint64_t *hashes, size_t count,
                             size_t ticking_keys, enum call_kind kind, embtier_simulated *counts)
{
    embtier_table *table = host->table;
    struct part *part = table->parts;
    bool writes = kind == CALL_WRITE;
    uint64_t evictions = host->store.counters.evictions, promotions = part->cache->promotions;
    struct touch touch = room_begin_call(table, ticking_keys, kind);
    size_t misses = find_hits(table, hashes, count, touch, writes, counts), room = 0;
    /* Sparing a write's rows does what pinning them would. */
    if (writes && !table->spared_keys) table->spared_tick = touch.tick;
    uint64_t spared_keys = atomic_fetch_add(&table->spared_keys, 1);
    embtier_status status = room_make(table, 0, misses, true, &room);
    table->spared_keys = spared_keys;
    if (writes) touch.uses = 1;
    for (size_t i = 0; i < room; i++) {
        if (i + AHEAD < room) ghost_prefetch(part->cache, hashes[i + AHEAD]);
        if (part_find(part, hashes[i]).slot != NO_SLOT) continue;
        uint32_t slot = part_take(part);
        part_insert(part, slot, hashes[i], touch);
        if (writes) part_head(part, slot)->timestamp = (table->step + 1) & MAX_TIMESTAMP;
    }
    table_promote(table);
    host->changed |= writes;
    if (host->changed) counts->rows_written += host->store.counters.evictions - evictions;
    if (writes) counts->rows_written += misses - room;
    counts->promotions += part->cache->promotions - promotions;
    return status;
}
