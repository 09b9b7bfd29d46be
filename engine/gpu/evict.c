/* What goes from the GPU's cache to the host: dirty rows, and the keys of hot ones; and dropping
 * rows. */
#include "engine/gpu/call.h"

/* One chunk's room, on the device and on the host. */
struct carriage {
    struct slots_job job;
    struct gpu_rows host;
    struct gpu_tally *tally;
    int64_t *keys;
    struct log_record *records;
};

/* Gives the rows that it holds: at least one of the widest. */
static size_t lay_out(struct gpu *gpu, const struct gpu_cache *cache, struct carriage *out)
{
    size_t bytes = clamp(gpu->budget_bytes / 4, MIB / 2, 16 * MIB);
    size_t rows = (bytes - sizeof *out->tally) / (cache->row_bytes + sizeof(struct gpu_head) +
                                                  sizeof *out->keys + sizeof *out->records);
    if (!gpu->carriage) gpu->carriage = gpu_take(gpu, bytes);
    if (!gpu->pinned_carriage) gpu->pinned_carriage = gpu_take_pinned(gpu, bytes);
    if (gpu->status != EMBTIER_OK) return 0;
    out->job = (struct slots_job){
        .cache = *cache,
        .rows_out = {(struct gpu_head *)(gpu->carriage + rows * cache->row_bytes), gpu->carriage}};
    out->job.tally = (struct gpu_tally *)(out->job.rows_out.heads + rows);
    out->job.dirty_out = (uint32_t *)(out->job.tally + 1);
    out->host = (struct gpu_rows){
        (struct gpu_head *)(gpu->pinned_carriage + rows * cache->row_bytes), gpu->pinned_carriage};
    out->tally = (struct gpu_tally *)(out->host.heads + rows);
    out->keys = (int64_t *)(out->tally + 1);
    out->records = (struct log_record *)(out->keys + rows);
    return rows;
}

static embtier_status hand_over(embtier_table *table, const struct carriage *carriage, size_t count,
                                bool leaving)
{
    for (size_t i = 0; i < count; i++) {
        const struct gpu_head *head = &carriage->host.heads[i];
        char *row = carriage->host.rows + i * table->front.cache.row_bytes;
        carriage->keys[i] = head->key;
        carriage->records[i] =
            (struct log_record){.head = {head->key, head->timestamp, head->count, 0},
                                .weights = row,
                                .slots = row + table->weight_bytes};
    }
    return table_put_records(table, carriage->keys, carriage->records, count, leaving);
}

/* G3 */
static embtier_status write_chunk(embtier_table *table, const struct carriage *carriage,
                                  bool leaving)
{
    struct gpu *gpu = &table->store->front->gpu;
    struct slots_job job = carriage->job;
    gpu_do(gpu, fill, job.tally, 0, sizeof *job.tally);
    gpu_do(gpu, list_dirty, &job, round_up(job.count, 32));
    gpu_copy(gpu,
             (struct gpu_copy){GPU_TO_HOST, carriage->tally, job.tally, sizeof *job.tally, 1, 0});
    if (gpu_wait(gpu) != EMBTIER_OK || carriage->tally->listed == 0) return gpu->status;

    size_t count = carriage->tally->listed;
    job.places = job.dirty_out;
    gpu_do(gpu, pack, &job, count);
    gpu_copy(gpu, (struct gpu_copy){GPU_TO_HOST, carriage->host.heads, job.rows_out.heads,
                                    count * sizeof(struct gpu_head), 1, 0});
    gpu_copy(gpu, (struct gpu_copy){GPU_TO_HOST, carriage->host.rows, job.rows_out.rows,
                                    count * job.cache.row_bytes, 1, 0});
    embtier_status status = gpu_wait(gpu);
    if (status == EMBTIER_OK) status = hand_over(table, carriage, count, leaving);
    if (status == EMBTIER_OK) gpu_do(gpu, mark_clean, &job, count);
    return status;
}

embtier_status write_back(embtier_table *table, const uint32_t *places, uint32_t count,
                          bool leaving)
{
    struct gpu *gpu = &table->store->front->gpu;
    const struct gpu_cache *cache = &table->front.cache;
    if (!places) count = cache_slots(cache);
    if (!table->front.has_dirty_rows || count == 0) return gpu->status;
    struct carriage carriage;
    size_t rows = lay_out(gpu, cache, &carriage);
    embtier_status status = gpu->status;
    for (uint32_t first = 0; first < count && status == EMBTIER_OK; first += rows) {
        carriage.job.places = places ? places + first : NULL;
        carriage.job.first = first;
        carriage.job.count = (uint32_t)least(rows, count - first);
        status = write_chunk(table, &carriage, leaving);
    }
    if (status == EMBTIER_OK && !places) table->front.has_dirty_rows = false;
    return status;
}

embtier_status front_flush(embtier_store *store, embtier_table *table)
{
    if (!store->front) return EMBTIER_OK;
    struct gpu *gpu = &store->front->gpu;
    embtier_status status = failure_raise(&gpu->failure);
    for (size_t t = 0; t < store->table_count && status == EMBTIER_OK; t++) {
        if ((table && store->tables[t] != table) || !store->tables[t]->front.has_dirty_rows)
            continue;
        gpu_begin(gpu, gpu->own_stream);
        gpu_keep(gpu, write_back(store->tables[t], NULL, 0, false));
        status = gpu_end(gpu);
    }
    return status;
}

embtier_status front_evict(embtier_table *table, const int64_t *keys, size_t count)
{
    struct front *front = table->store->front;
    if (!front) return EMBTIER_OK;
    struct gpu *gpu = &front->gpu;
    if (table->front.rows == 0 || count == 0) return failure_raise(&gpu->failure);
    gpu_begin(gpu, gpu->own_stream);
    struct probe_job probe = {.cache = table->front.cache,
                              .keys = gpu_upload(gpu, keys, count * sizeof *keys),
                              .missed_keys_out = gpu_take(gpu, count * sizeof *keys),
                              .places_out = gpu_take(gpu, count * sizeof(uint32_t)),
                              .tally = gpu_take_filled(gpu, 0, sizeof(struct gpu_tally))};
    struct gpu_tally *tally = gpu_take_pinned(gpu, sizeof *tally);
    gpu_do(gpu, probe, &probe, count);
    gpu_keep(gpu, write_back(table, probe.places_out, (uint32_t)count, false));
    gpu_do(
        gpu, forget,
        &(struct slots_job){.cache = probe.cache, .places = probe.places_out, .tally = probe.tally},
        count);
    gpu_copy(gpu, (struct gpu_copy){GPU_TO_HOST, tally, probe.tally, sizeof *tally, 1, 0});
    if (gpu_wait(gpu) == EMBTIER_OK) {
        table->front.rows -= tally->evicted;
        front->rows -= tally->evicted;
    }
    return gpu_end(gpu);
}

void forget_rows(embtier_table *table)
{
    table->store->front->rows -= table->front.rows;
    table->front.rows = 0;
    table->front.has_dirty_rows = false;
}

/* If the device fails here, it serves nothing afterwards. */
void front_clear(embtier_table *table)
{
    if (table->front.rows == 0) return;
    struct gpu *gpu = &table->store->front->gpu;
    gpu_begin(gpu, gpu->own_stream);
    gpu_cache_empty(gpu, &table->front.cache);
    gpu_end(gpu);
    forget_rows(table);
}

void front_free(embtier_table *table, bool keeps_budget)
{
    if (table->front.cache.sets == 0) return;
    struct gpu *gpu = &table->store->front->gpu;
    gpu_begin(gpu, gpu->own_stream);
    gpu_cache_free(gpu, &table->front.cache);
    if (keeps_budget) gpu_hold_ballast(gpu);
    gpu_end(gpu);
    forget_rows(table);
}

embtier_status front_list(const embtier_table *table, front_lister *take, void *context)
{
    const struct gpu_cache *cache = &table->front.cache;
    embtier_status status = EMBTIER_OK;
    for (size_t first = 0; table->front.rows && first < cache_slots(cache) && status == EMBTIER_OK;
         first += FRONT_LIST_KEYS) {
        struct gpu *gpu = &table->store->front->gpu;
        size_t slots = least(FRONT_LIST_KEYS, cache_slots(cache) - first), count = 0;
        int64_t keys[FRONT_LIST_KEYS];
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
