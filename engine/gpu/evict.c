/* Writing the GPU's dirty rows back to the host, dropping rows from the GPU, and listing its hot
 * keys. All of this file needs the locks of G4. */
#include "engine/gpu/call.h"

/* The memory through which one chunk of rows is written back. job points into device memory, and
 * the other fields into pinned host memory. */
struct staging_buffer {
    struct slots_job job;
    struct gpu_rows host;
    struct gpu_tally *tally;
    int64_t *keys;
    struct ssd_record *records;
};

/* Lays out the call's staging memory for this cache's rows, and allocates it on first use. Returns
 * how many rows it holds, which is at least one, or 0 if the call has failed. */
static size_t staging_buffer_init(struct gpu *gpu, const struct gpu_cache *cache,
                                  struct staging_buffer *out)
{
    size_t bytes = clamp(gpu->budget_bytes / 4, MIB / 2, 16 * MIB);
    size_t rows = (bytes - sizeof *out->tally) / (cache->row_bytes + sizeof(struct gpu_head) +
                                                  sizeof *out->keys + sizeof *out->records);
    if (!gpu->staging_buffer) gpu->staging_buffer = gpu_alloc(gpu, bytes);
    if (!gpu->pinned_staging_buffer) gpu->pinned_staging_buffer = gpu_alloc_pinned(gpu, bytes);
    if (gpu->status != EMBTIER_OK) return 0;
    out->job = (struct slots_job){
        .cache = *cache,
        .rows_out = {(struct gpu_head *)(gpu->staging_buffer + rows * cache->row_bytes),
                     gpu->staging_buffer}};
    out->job.tally = (struct gpu_tally *)(out->job.rows_out.heads + rows);
    out->job.dirty_out = (uint32_t *)(out->job.tally + 1);
    out->host =
        (struct gpu_rows){(struct gpu_head *)(gpu->pinned_staging_buffer + rows * cache->row_bytes),
                          gpu->pinned_staging_buffer};
    out->tally = (struct gpu_tally *)(out->host.heads + rows);
    out->keys = (int64_t *)(out->tally + 1);
    out->records = (struct ssd_record *)(out->keys + rows);
    return rows;
}

/* Upserts the downloaded rows into the host's tiers. */
static embtier_status put_on_host(embtier_table *table, const struct staging_buffer *staging_buffer,
                                  size_t count, bool leaving)
{
    for (size_t i = 0; i < count; i++) {
        const struct gpu_head *head = &staging_buffer->host.heads[i];
        char *row = staging_buffer->host.rows + i * table->gpu_stage.cache.row_bytes;
        staging_buffer->keys[i] = head->key;
        staging_buffer->records[i] =
            (struct ssd_record){.head = {head->key, head->timestamp, head->count, 0},
                                .weights = row,
                                .state = row + table->layout.weight_bytes};
    }
    return table_put_records(table, staging_buffer->keys, staging_buffer->records, count, leaving);
}

/* Writes back the dirty rows among one chunk of places. They are marked clean only once the host
 * has taken them (G3). */
static embtier_status write_chunk(embtier_table *table, const struct staging_buffer *staging_buffer,
                                  bool leaving)
{
    struct gpu *gpu = &table->store->gpu_stage->gpu;
    struct slots_job job = staging_buffer->job;
    gpu_do(gpu, fill, job.tally, 0, sizeof *job.tally);
    gpu_do(gpu, list_dirty, &job, round_up(job.count, 32));
    gpu_copy(gpu, (struct gpu_copy){GPU_TO_HOST, staging_buffer->tally, job.tally,
                                    sizeof *job.tally, 1, 0});
    if (gpu_wait(gpu) != EMBTIER_OK || staging_buffer->tally->listed == 0) return gpu->status;

    size_t count = staging_buffer->tally->listed;
    job.places = job.dirty_out;
    gpu_do(gpu, pack, &job, count);
    gpu_copy(gpu, (struct gpu_copy){GPU_TO_HOST, staging_buffer->host.heads, job.rows_out.heads,
                                    count * sizeof(struct gpu_head), 1, 0});
    gpu_copy(gpu, (struct gpu_copy){GPU_TO_HOST, staging_buffer->host.rows, job.rows_out.rows,
                                    count * job.cache.row_bytes, 1, 0});
    embtier_status status = gpu_wait(gpu);
    if (status == EMBTIER_OK) status = put_on_host(table, staging_buffer, count, leaving);
    if (status == EMBTIER_OK) gpu_do(gpu, mark_clean, &job, count);
    return status;
}

embtier_status gpu_write_back(embtier_table *table, const uint32_t *places, uint32_t count,
                              bool leaving)
{
    struct gpu *gpu = &table->store->gpu_stage->gpu;
    const struct gpu_cache *cache = &table->gpu_stage.cache;
    if (!places) count = cache_slots(cache);
    if (!table->gpu_stage.has_dirty_rows || count == 0) return gpu->status;
    struct staging_buffer staging_buffer;
    size_t rows = staging_buffer_init(gpu, cache, &staging_buffer);
    embtier_status status = gpu->status;
    for (uint32_t first = 0; first < count && status == EMBTIER_OK; first += rows) {
        staging_buffer.job.places = places ? places + first : NULL;
        staging_buffer.job.first = first;
        staging_buffer.job.count = (uint32_t)min_u64(rows, count - first);
        status = write_chunk(table, &staging_buffer, leaving);
    }
    if (status == EMBTIER_OK && !places) table->gpu_stage.has_dirty_rows = false;
    return status;
}

embtier_status gpu_stage_flush(embtier_store *store, embtier_table *table)
{
    if (!store->gpu_stage) return EMBTIER_OK;
    assert_may_use_gpu();
    struct gpu *gpu = &store->gpu_stage->gpu;
    embtier_status status = failure_raise(&gpu->failure);
    for (size_t t = 0; t < store->table_count && status == EMBTIER_OK; t++) {
        if ((table && store->tables[t] != table) || !store->tables[t]->gpu_stage.has_dirty_rows)
            continue;
        gpu_begin(gpu, gpu->own_stream);
        gpu_keep(gpu, gpu_write_back(store->tables[t], NULL, 0, false));
        status = gpu_end(gpu);
    }
    return status;
}

embtier_status gpu_stage_evict(embtier_table *table, const int64_t *keys, size_t count)
{
    struct gpu_stage *gpu_stage = table->store->gpu_stage;
    if (!gpu_stage) return EMBTIER_OK;
    assert_may_use_gpu();
    struct gpu *gpu = &gpu_stage->gpu;
    if (table->gpu_stage.rows == 0 || count == 0) return failure_raise(&gpu->failure);
    gpu_begin(gpu, gpu->own_stream);
    struct probe_job probe = {.cache = table->gpu_stage.cache,
                              .keys = gpu_upload(gpu, keys, count * sizeof *keys),
                              .missed_keys_out = gpu_alloc(gpu, count * sizeof *keys),
                              .places_out = gpu_alloc(gpu, count * sizeof(uint32_t)),
                              .tally = gpu_alloc_filled(gpu, 0, sizeof(struct gpu_tally))};
    struct gpu_tally *tally = gpu_alloc_pinned(gpu, sizeof *tally);
    gpu_do(gpu, probe, &probe, count);
    gpu_keep(gpu, gpu_write_back(table, probe.places_out, (uint32_t)count, false));
    gpu_do(
        gpu, forget,
        &(struct slots_job){.cache = probe.cache, .places = probe.places_out, .tally = probe.tally},
        count);
    gpu_copy(gpu, (struct gpu_copy){GPU_TO_HOST, tally, probe.tally, sizeof *tally, 1, 0});
    if (gpu_wait(gpu) == EMBTIER_OK) {
        table->gpu_stage.rows -= tally->evicted;
        gpu_stage->rows -= tally->evicted;
    }
    return gpu_end(gpu);
}

void gpu_forget_rows(embtier_table *table)
{
    table->store->gpu_stage->rows -= table->gpu_stage.rows;
    table->gpu_stage.rows = 0;
    table->gpu_stage.has_dirty_rows = false;
}

/* It need not report a failure of the device, since every later call then fails too. */
void gpu_stage_clear(embtier_table *table)
{
    if (table->gpu_stage.rows == 0) return;
    struct gpu *gpu = &table->store->gpu_stage->gpu;
    gpu_begin(gpu, gpu->own_stream);
    gpu_cache_empty(gpu, &table->gpu_stage.cache);
    gpu_end(gpu);
    gpu_forget_rows(table);
}

void gpu_stage_free(embtier_table *table, bool keeps_budget)
{
    if (table->gpu_stage.cache.sets == 0) return;
    struct gpu *gpu = &table->store->gpu_stage->gpu;
    gpu_begin(gpu, gpu->own_stream);
    gpu_cache_free(gpu, &table->gpu_stage.cache);
    if (keeps_budget) gpu_reserve_memory(gpu);
    gpu_end(gpu);
    gpu_forget_rows(table);
}

embtier_status gpu_stage_list(const embtier_table *table, gpu_stage_lister *take, void *context)
{
    const struct gpu_cache *cache = &table->gpu_stage.cache;
    embtier_status status = EMBTIER_OK;
    for (size_t first = 0;
         table->gpu_stage.rows && first < cache_slots(cache) && status == EMBTIER_OK;
         first += GPU_STAGE_LIST_KEYS) {
        struct gpu *gpu = &table->store->gpu_stage->gpu;
        size_t slots = min_u64(GPU_STAGE_LIST_KEYS, cache_slots(cache) - first), count = 0;
        int64_t keys[GPU_STAGE_LIST_KEYS];
        gpu_begin(gpu, gpu->own_stream);
        const struct gpu_head *heads =
            gpu_download(gpu, cache->slots.heads + first, slots * sizeof *heads);
        if (gpu_wait(gpu) != EMBTIER_OK) slots = 0;
        for (size_t i = 0; i < slots; i++)
            if (heads[i].state != GPU_ABSENT && heads[i].uses > 1) keys[count++] = heads[i].key;
        status = gpu_end(gpu);
        take(context, table, keys, count);
    }
    return status;
}
