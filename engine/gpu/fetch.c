/* Reading the GPU's misses, with their optimizer state, from the host's tiers into the scratch
 * area. It needs the locks of G4, and takes the stripe locks itself. */
#include <string.h>

#include "base/interrupt.h"
#include "engine/access/batch.h"
#include "engine/access/prefetch.h"
#include "engine/gpu/call.h"
#include "engine/writeback/writeback.h"

/* The context of one table's table_batch. */
struct fetch {
    const struct gpu_table_batch *on_gpu;
    bool counts_hits; /* Only a lookup's keys count as hits and misses. */
    struct counters *counts;
};

/* Copies a unique's head and row to its entry in fetched. Returns how many of the caller's keys
 * that serves, for the counters. */
static uint32_t copy_row(const struct stripe_batch *stripe, uint32_t unique,
                         const struct ssd_record *record, enum gpu_state state)
{
    const struct fetch *fetch = stripe->table_batch->context;
    const struct gpu_table_batch *on_gpu = fetch->on_gpu;
    const embtier_table *table = on_gpu->table;
    size_t i = stripe->positions[stripe->starts[unique]];
    on_gpu->fetched.heads[i] = (struct gpu_head){.key = record->head.key, .state = state};
    if (state != GPU_ABSENT) {
        char *row = on_gpu->fetched.rows + i * on_gpu->cache.row_bytes;
        on_gpu->fetched.heads[i].timestamp = record->head.timestamp;
        on_gpu->fetched.heads[i].extreme = table_row_is_extreme(table, record);
        on_gpu->fetched.heads[i].count = record->head.count;
        memcpy(row, record->weights, table->layout.weight_bytes);
        memcpy(row + table->layout.weight_bytes, record->state, table->layout.state_bytes);
    }
    return fetch->counts_hits ? on_gpu->repeats[i] : 0;
}

/* Locates a stripe's keys, and copies the rows that the host has cached. */
static embtier_status copy_hits(struct stripe_batch *stripe)
{
    enum { AHEAD = 16 };
    const struct fetch *fetch = stripe->table_batch->context;
    const struct table_cache *cache = stripe->cache;
    /* served counts the caller's keys: those in DRAM, and then those in PMEM. */
    uint64_t served[2] = {0};
    stripe_batch_dedup(stripe);
    stripe_batch_lock_shared(stripe);
    stripe_batch_locate(stripe);
    for (uint32_t hit = 0; hit < stripe->hit_count; hit++) {
        if (hit + AHEAD < stripe->hit_count)
            prefetch_bytes(cache_row(cache, stripe->hit_slots[hit + AHEAD]), cache->row_bytes);
        struct ssd_record record = cached_record(cache, stripe->hit_slots[hit]);
        served[slot_in_pmem(cache, stripe->hit_slots[hit])] +=
            copy_row(stripe, stripe->hit_uniques[hit], &record, GPU_CLEAN);
    }
    stripe_batch_unlock(stripe);
    fetch->counts->cache_hits += served[false] + served[true];
    fetch->counts->pmem_hits += served[true];
    return EMBTIER_OK;
}

/* Copies the rows that were read from the SSD, marks the absent keys, and admits the rows to the
 * host's cache. */
static embtier_status copy_misses(struct stripe_batch *stripe)
{
    const struct fetch *fetch = stripe->table_batch->context;
    uint64_t served[2] = {0}, rows_read = 0;
    for (uint32_t miss = 0; miss < stripe->miss_count; miss++) {
        const struct ssd_record *record = &stripe->records[miss];
        bool present = record->address != 0;
        for (size_t f = 0; !present && fetch->counts_hits && f < fetch->on_gpu->feature_count; f++)
            if (!feature_accepts_absent(fetch->on_gpu->features[f].source))
                return table_fail_absent(stripe->table, record->head.key);
        served[present] +=
            copy_row(stripe, stripe->miss_uniques[miss], record, present ? GPU_CLEAN : GPU_ABSENT);
        rows_read += present;
    }
    fetch->counts->absent += served[false];
    fetch->counts->ssd_hits += served[true];
    uint64_t misses = fetch->counts_hits ? stripe->miss_count : rows_read;
    fetch->counts->misses += misses;
    stripe->table->misses += misses;
    if (rows_read) stripe_batch_admit(stripe, rows_read, false);
    return EMBTIER_OK;
}

static embtier_status add_table(struct batch *batch, struct gpu_call *call,
                                const struct gpu_table_batch *on_gpu)
{
    struct fetch *fetch = scratch_alloc(batch->scratch, sizeof *fetch);
    if (!fetch) return fail_memory();
    size_t count = on_gpu->tally.distinct;
    *fetch = (struct fetch){on_gpu, call->purpose == FOR_LOOKUP, &call->counts};
    if (call->purpose == FOR_LOOKUP)
        prefetch_await(on_gpu->table, on_gpu->missed_keys, NULL, count);
    return batch_add_table(
        batch, (struct table_batch){
                   .table = on_gpu->table,
                   .context = fetch,
                   .keys = on_gpu->missed_keys,
                   .count = count,
                   .touch = placement_begin_call(&on_gpu->table->placement, count, CALL_LOOKUP)});
}

/* Fills each table's fetched rows. */
static embtier_status read_from_host(struct gpu_call *call)
{
    embtier_store *store = call->store;
    size_t key_count = 0;
    FOR_TABLES (on_gpu, call) key_count += on_gpu->tally.distinct;
    struct batch batch;
    embtier_status status = batch_begin(&batch, store, scratch_borrow(&store->scratch),
                                        call->table_count, key_count, true);
    FOR_TABLES (on_gpu, call)
        if (status == EMBTIER_OK && on_gpu->tally.distinct)
            status = add_table(&batch, call, on_gpu);
    uint64_t rows_read = 0;
    if (status == EMBTIER_OK) {
        batch_sort(&batch, 0);
        batch_run(&batch, 0, copy_hits);
        status = batch_read_misses(&batch, &rows_read);
    }
    if (status == EMBTIER_OK) status = batch_run(&batch, 0, copy_misses);
    batch_end(&batch);
    if (call->purpose == FOR_PREFETCH) call->counts.prefetched_rows += rows_read;
    FOR_TABLES (on_gpu, call) table_promote(on_gpu->table);
    return status;
}

/* Returns the next table's part of memory that holds all tables' heads, and then all their rows.
 * next starts at the first head and the first row. */
static struct gpu_rows take_rows(struct gpu_rows *next, const struct gpu_table_batch *on_gpu)
{
    struct gpu_rows own = *next;
    next->heads += on_gpu->tally.distinct;
    next->rows += (size_t)on_gpu->tally.distinct * on_gpu->cache.row_bytes;
    return own;
}

static void queue_initial_values(struct gpu_call *call, const struct gpu_table_batch *on_gpu)
{
    const embtier_table *table = on_gpu->table;
    struct initialize_job job = {.cache = on_gpu->cache,
                                 .format = table->format,
                                 .initializer = table->definition.initializer,
                                 .seed = table->definition.seed};
    if (call->purpose == FOR_APPLY) job.state_floats = table->state_layout.floats;
    if (job.state_floats) memcpy(&job.first_state, table->fresh_state, sizeof job.first_state);
    gpu_queue_initialize(call->gpu, &job, on_gpu->tally.distinct);
}

bool gpu_call_fetch(struct gpu_call *call)
{
    struct gpu *gpu = call->gpu;
    FOR_TABLES (on_gpu, call) {
        size_t count = on_gpu->tally.distinct;
        on_gpu->table->gpu_stage.missed += count;
        call->head_bytes += count * sizeof(struct gpu_head);
        call->fetched_bytes += count * (sizeof(struct gpu_head) + on_gpu->cache.row_bytes);
    }
    if (call->fetched_bytes == 0) return true;
    call->fetched = gpu_alloc_pinned(gpu, call->fetched_bytes);
    if (!call->fetched) return false;
    struct gpu_rows next = {(struct gpu_head *)call->fetched, call->fetched + call->head_bytes};
    FOR_TABLES (on_gpu, call) on_gpu->fetched = take_rows(&next, on_gpu);
    int64_t start_ns = now_ns();
    gpu_keep(gpu, read_from_host(call));
    call->host_ns += now_ns() - start_ns;

    call->on_device = gpu_upload(gpu, call->fetched, call->fetched_bytes);
    if (gpu->status != EMBTIER_OK) return false;
    next =
        (struct gpu_rows){(struct gpu_head *)call->on_device, call->on_device + call->head_bytes};
    FOR_TABLES (on_gpu, call) {
        on_gpu->cache.scratch = take_rows(&next, on_gpu);
        if (call->purpose != FOR_PREFETCH) queue_initial_values(call, on_gpu);
    }
    return gpu->status == EMBTIER_OK;
}
