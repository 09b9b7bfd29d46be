/* The statistics of a store, a tier and a table. Each call takes its own locks. */
#include "engine/core/locks.h"
#include "engine/durability/durability.h"
#include "engine/durability/hot_set.h"
#include "engine/engine.h"
#include "tiers/ssd/attached.h"

embtier_status engine_stats(embtier_store *store, embtier_stats *stats_out)
{
    embtier_status status = store_check_process(store);
    if (status != EMBTIER_OK) return status;
    const struct counters *counters = &store->counters;
    struct log *log = store->log;
    struct log_totals totals = log_totals(log);
    *stats_out = (embtier_stats){
        .io_path = log ? io_name(store->io) : "none",
        .simd_path = store->kernels->name,
        .policy = store->policy->name,
        .direct_io = totals.direct_io,
        .huge_pages = store->dram.huge,
        .refusing_writes = log_has_failed(log) ||
                           (store->gpu_stage && store->gpu_stage->gpu.failure.status != EMBTIER_OK),
        .uncommitted = store->changed,
        .threads = store->options.threads,
        .dram_budget_bytes = store->options.dram_bytes,
        .dirty_bytes = totals.fresh_bytes,
        .ssd_bytes_read = totals.bytes_read,
        .ssd_bytes_written = totals.bytes_written,
        .segments = totals.segments,
        .live_bytes = totals.live_bytes,
        .pmem_budget_bytes = store->options.pmem_bytes,
        .reloaded_rows = counters->reloaded_rows,
        .reloading = hot_set_is_reloading(store),
        .gpu_budget_bytes = store->options.gpu_bytes,
        .writes_paused = log_is_paused(log),
        .damaged_rows = totals.damaged_rows};
#define COUNTER(name, help) stats_out->name = counters->name;
#define INTERNAL_COUNTER(name, help)
#include "engine/core/counters.def"

    rwlock_lock_shared(&store->catalog_lock);
    for (size_t t = 0; t < store->table_count; t++) {
        stats_out->ssd_index_bytes += ssd_index_bytes(store->tables[t]->ssd);
        if (definition_is_hidden(&store->tables[t]->definition)) continue;
        if (log) stats_out->packed_rows += ssd_counts(store->tables[t]->ssd).packed;
        stats_out->tables++;
        stats_out->rows += store->tables[t]->rows;
    }
    mutex_lock(&store->state_lock);
    stats_out->commit = store->manifest.number;
    stats_out->origin_commit = store->manifest.origin.commit;
    stats_out->origin_time_ns = store->manifest.origin.time_ns;
    stats_out->format_version = log ? store->manifest.version : FORMAT_VERSION;
    stats_out->store_id = store->manifest.store_id;
    stats_out->damaged_files =
        totals.damaged_files + store->manifest.damaged_files + store->durability->damaged_versions;
    mutex_unlock(&store->state_lock);
    rwlock_unlock(&store->catalog_lock);
    store_check_tensors(store, &stats_out->damaged_files);
    return EMBTIER_OK;
}

/* Needs the stripe shared. Adds its share of a tier's rows, bytes and moves. A row that enters the
 * cache from the log counts as a promotion from the SSD. */
static void add_stripe(const struct arena *arena, embtier_tier tier, embtier_tier_stats *stats)
{
    const struct cache_geometry *geometry = &arena->geometry;
    if (tier == EMBTIER_TIER_SSD) {
        stats->promotions += arena->admissions;
        return;
    }
    bool pmem = tier == EMBTIER_TIER_PMEM;
    for (uint32_t page = pmem ? geometry->dram_pages : 0;
         page < (pmem ? arena->page_count : geometry->dram_pages); page++) {
        stats->rows += arena->pages[page].used;
        stats->bytes += (uint64_t)(arena->pages[page].use != PAGE_FREE) << geometry->page_shift;
    }
    if (pmem ? geometry->pmem_ghosts : geometry->dram_ghosts)
        stats->bytes += arena->ghost_buckets * sizeof(uint64_t);
    stats->promotions += pmem ? arena->promotions : 0;
    stats->demotions += pmem ? arena->pmem_evictions : arena->demotions + arena->dram_evictions;
}

embtier_status engine_tier_stats(embtier_store *store, embtier_tier tier,
                                 embtier_tier_stats *stats_out)
{
    embtier_status status = store_check_process(store);
    if (status != EMBTIER_OK) return status;
    const struct gpu_stage *gpu_stage = store->gpu_stage;
    if (tier == EMBTIER_TIER_GPU && gpu_stage) {
        *stats_out = (embtier_tier_stats){.name = "gpu",
                                          .rows = gpu_stage->rows,
                                          .bytes = gpu_stage->gpu.cache_bytes,
                                          .hits = gpu_stage->hits,
                                          .demotions = gpu_stage->demotions,
                                          .seconds = 1e-9 * (double)gpu_stage->ns};
        return EMBTIER_OK;
    }
    const struct counters *counters = &store->counters;
    struct log_totals totals = log_totals(store->log);
    /* pmem_hits is read first, so that a concurrent lookup cannot make it exceed cache_hits, which
     * includes it. */
    uint64_t pmem_hits = counters->pmem_hits;
    uint64_t cache_hits = counters->cache_hits;
    /* DRAM and PMEM are timed together, so the time is split by their hits. */
    double cache_s = 1e-9 * (double)counters->cache_ns;
    double pmem_share =
        store->options.dram_bytes ? (double)pmem_hits / (double)max_u64(cache_hits, 1) : 1;
    if (tier == EMBTIER_TIER_DRAM && store->options.dram_bytes)
        /* I/O buffers beyond their share of the budget count as fixed overhead, and not as this
         * tier's. */
        *stats_out = (embtier_tier_stats){
            .name = "dram",
            .bytes = min_u64(totals.buffer_bytes, store->geometry.buffer_bytes),
            .hits = cache_hits - pmem_hits,
            .promotions = gpu_stage ? gpu_stage->admissions : 0,
            .seconds = cache_s * (1 - pmem_share)};
    else if (tier == EMBTIER_TIER_PMEM && store->pmem.memory)
        *stats_out = (embtier_tier_stats){.name = "pmem",
                                          .hits = pmem_hits,
                                          .seconds = cache_s * pmem_share +
                                                     1e-9 * (double)counters->promotion_ns,
                                          .emulated = store->pmem.emulated};
    else if (tier == EMBTIER_TIER_SSD && store->log)
        *stats_out = (embtier_tier_stats){.name = "ssd",
                                          .rows = totals.live_records,
                                          .bytes = totals.disk_bytes,
                                          .hits = counters->ssd_hits,
                                          .seconds = 1e-9 * (double)counters->ssd_ns};
    else
        return fail(EMBTIER_NOT_FOUND, "the store has no tier %d", tier);
    rwlock_lock_shared(&store->catalog_lock);
    for (uint32_t s = 0; s < store->stripe_count; s++) {
        stripe_lock_shared(store, s);
        add_stripe(&store->placement.stripes[s].arena, tier, stats_out);
        stripe_unlock(store, s);
    }
    rwlock_unlock(&store->catalog_lock);
    return EMBTIER_OK;
}

embtier_status engine_table_info(embtier_table *table, embtier_table_info *info_out)
{
    embtier_status status = table_lock_reading(table);
    if (status != EMBTIER_OK) return status;
    const struct table_definition *definition = &table->definition;
    *info_out =
        (embtier_table_info){.name = definition->name,
                             .optimizer = &definition->optimizer,
                             .initializer = &definition->initializer,
                             .dim = definition->dim,
                             .slot_floats = table->layout.state_bytes / (uint32_t)sizeof(float),
                             .seed = definition->seed,
                             .max_batch = definition->max_batch,
                             .rows = table->rows,
                             .step = table->step,
                             .row_type = definition->row_type,
                             .stored_bytes = table->layout.weight_bytes,
                             .admit_after = definition->admit_after,
                             .max_rows = definition->max_rows,
                             .expire_after = definition->expire_after,
                             .key_type = definition->key_type,
                             .waiting_keys = table->counts ? table->counts->rows : 0};
    struct tensor_map *map = ssd_hold_tensor(table->ssd);
    table_unlock_reading(table);
    if (map) {
        info_out->encoding = map->encoding;
        info_out->attached_rows = map->rows;
        info_out->attached_path = handle_intern_path(table, map->files[0].path);
        if (!info_out->attached_path) status = fail_memory();
    }
    tensor_map_release(map);
    handle_intern_info(table, info_out);
    return status;
}

embtier_status engine_table_stats(embtier_table *table, embtier_table_stats *stats_out)
{
    embtier_status status = table_lock_reading(table);
    if (status != EMBTIER_OK) return status;
    *stats_out =
        (embtier_table_stats){.misses = table->misses,
                              .ssd_index_bytes = ssd_index_bytes(table->ssd),
                              .disk_bytes = log_table_bytes(table->store->log, table->ssd)};
    table_unlock_reading(table);
    return EMBTIER_OK;
}
