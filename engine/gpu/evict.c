/* Moving rows into the GPU's slots and out of them: admitting misses, writing dirty rows back to
 * the host, dropping rows, and listing the hot keys. All of this file needs the locks of G4. */
#include "engine/gpu/call.h"

/* The slots that a flush looks through at a time. */
enum { FLUSH_SLOTS = 1 << 20 };

/* Dirty slots of one table, as list_dirty lists them on the device. */
struct dirty_list {
    embtier_table *table;
    const uint32_t *slots;
    uint32_t count;
    /* How many of them are in the staging buffer, and from which byte of it. */
    uint32_t staged;
    size_t offset;
};

/* The memory through which rows go back: each table's heads, and then its rows. */
struct staging {
    char *on_device, *on_host;
    size_t bytes;
};

static size_t staged_bytes(const struct dirty_list *list, size_t rows)
{
    return rows * (sizeof(struct gpu_head) + list->table->gpu_stage.cache.row_bytes);
}

static struct gpu_rows staged_rows(const struct dirty_list *list, char *buffer)
{
    struct gpu_head *heads = (struct gpu_head *)(buffer + list->offset);
    return (struct gpu_rows){heads, (char *)(heads + list->staged)};
}

static struct slots_job job_of(const struct dirty_list *list, const struct staging *staging)
{
    return (struct slots_job){.cache = list->table->gpu_stage.cache,
                              .places = list->slots,
                              .rows_out = staged_rows(list, staging->on_device)};
}

/* Upserts a table's downloaded rows into the host's tiers. */
static embtier_status put_on_host(const struct dirty_list *list, struct gpu_rows rows, bool leaving)
{
    embtier_table *table = list->table;
    struct scratch *scratch = scratch_borrow(&table->store->scratch);
    int64_t *keys = scratch_alloc(scratch, list->staged * sizeof *keys);
    struct ssd_record *records = scratch_alloc(scratch, list->staged * sizeof *records);
    for (size_t i = 0; keys && records && i < list->staged; i++) {
        const struct gpu_head *head = &rows.heads[i];
        char *row = rows.rows + i * table->gpu_stage.cache.row_bytes;
        keys[i] = head->key;
        records[i] = (struct ssd_record){.head = {head->key, head->timestamp, head->count, 0},
                                         .weights = row,
                                         .state = row + table->layout.weight_bytes};
    }
    embtier_status status = keys && records
                                ? table_put_records(table, keys, records, list->staged, leaving)
                                : fail_memory();
    scratch_return(&table->store->scratch, scratch);
    return status;
}

/* Writes back the lists' rows, with one wait for each full buffer. They are marked clean only once
 * the host has taken them (G3). If they are leaving the GPU, they may displace other rows in DRAM.
 * A failure of the host's tiers is returned, but does not fail the GPU's call. */
static embtier_status write_back(struct gpu *gpu, struct dirty_list *lists, size_t count,
                                 bool leaving)
{
    struct dirty_list *end = lists + count;
    size_t left = 0;
    for (const struct dirty_list *list = lists; list < end; list++)
        left += staged_bytes(list, list->count);
    if (left == 0) return gpu->status;
    struct staging staging = {.bytes = min_u64(left, gpu_staging_bytes(gpu))};
    staging.on_device = gpu_alloc(gpu, staging.bytes);
    staging.on_host = gpu_alloc_pinned(gpu, staging.bytes);
    embtier_status status = gpu->status;
    for (size_t used = 0; left && status == EMBTIER_OK; left -= used) {
        used = 0;
        for (struct dirty_list *list = lists; list < end; list++) {
            list->offset = used;
            list->staged =
                (uint32_t)min_u64(list->count, (staging.bytes - used) / staged_bytes(list, 1));
            struct slots_job job = job_of(list, &staging);
            gpu_queue_pack(gpu, &job, list->staged);
            used += staged_bytes(list, list->staged);
        }
        gpu_copy(gpu, gpu_bytes(staging.on_host, staging.on_device, used));
        status = gpu_wait(gpu);
        for (struct dirty_list *list = lists; list < end && status == EMBTIER_OK; list++) {
            if (list->staged == 0) continue;
            status = put_on_host(list, staged_rows(list, staging.on_host), leaving);
            struct slots_job job = job_of(list, &staging);
            if (status == EMBTIER_OK) gpu_queue_mark_clean(gpu, &job, list->staged);
            list->slots += list->staged;
            list->count -= list->staged;
        }
    }
    return status;
}

/* Queues the listing of the dirty slots among a job's. The list's count is then the tally's. */
static struct dirty_list queue_listing(struct gpu *gpu, embtier_table *table, struct slots_job job)
{
    job.cache = table->gpu_stage.cache;
    job.dirty_out = gpu_alloc(gpu, job.count * sizeof *job.dirty_out);
    if (table->gpu_stage.has_dirty_rows) gpu_queue_list_dirty(gpu, &job, round_up(job.count, 32));
    return (struct dirty_list){.table = table, .slots = job.dirty_out};
}

void gpu_call_admit(struct gpu_call *call)
{
    struct gpu *gpu = call->gpu;
    size_t tables = call->table_count, admitted = 0;
    if (call->fetched_bytes == 0) return;
    struct admit_job *jobs = scratch_alloc(call->scratch, tables * sizeof *jobs);
    struct dirty_list *lists = scratch_alloc(call->scratch, tables * sizeof *lists);
    if (!jobs || !lists) return;
    bool dirty = false;
    for (size_t t = 0; t < tables; t++) {
        const struct gpu_table_batch *table_batch = &call->tables[t];
        uint32_t count = table_batch->cache.sets ? table_batch->tally.distinct : 0;
        jobs[t] = (struct admit_job){.cache = table_batch->cache,
                                     .use = table_batch->use,
                                     .policy = call->store->options.policy,
                                     .step = table_batch->table->step,
                                     .slots = gpu_alloc(gpu, count * sizeof(uint32_t)),
                                     .tally = table_batch->device_tally};
        gpu_queue_claim(gpu, &jobs[t], count);
        lists[t] = queue_listing(
            gpu, table_batch->table,
            (struct slots_job){.places = jobs[t].slots, .count = count, .tally = jobs[t].tally});
        dirty |= count && table_batch->table->gpu_stage.has_dirty_rows;
        admitted += count;
    }
    if (admitted == 0 || (dirty && !gpu_call_read_tallies(call))) return;
    for (size_t t = 0; t < tables; t++) lists[t].count = call->tables[t].tally.listed;
    if (write_back(gpu, lists, tables, true) != EMBTIER_OK) return;
    for (size_t t = 0; t < tables; t++)
        if (jobs[t].cache.sets) gpu_queue_install(gpu, &jobs[t], call->tables[t].tally.distinct);
    if (!gpu_call_read_tallies(call)) return;
    struct gpu_stage *gpu_stage = call->store->gpu_stage;
    FOR_TABLES (table_batch, call) {
        table_batch->table->gpu_stage.rows += table_batch->tally.filled;
        gpu_stage->rows += table_batch->tally.filled;
        gpu_stage->admissions += table_batch->tally.filled + table_batch->tally.evicted;
        gpu_stage->demotions += table_batch->tally.evicted;
    }
}

/* Writes back the dirty rows among a job's slots. A failure fails the GPU's call. */
static void flush_slots(embtier_table *table, struct slots_job job)
{
    struct gpu *gpu = &table->store->gpu_stage->gpu;
    if (!table->gpu_stage.has_dirty_rows) return;
    struct dirty_list list = queue_listing(gpu, table, job);
    const struct gpu_tally *tally = gpu_download(gpu, job.tally, sizeof *tally);
    if (gpu_wait(gpu) != EMBTIER_OK) return;
    list.count = tally->listed;
    embtier_status status = write_back(gpu, &list, 1, false);
    /* The rows that did go back are marked clean, even if others could not. */
    gpu_launch(gpu);
    gpu_keep(gpu, status);
}

static embtier_status flush_table(embtier_table *table)
{
    struct gpu *gpu = &table->store->gpu_stage->gpu;
    uint32_t slots = cache_slots(&table->gpu_stage.cache);
    embtier_status status = EMBTIER_OK;
    for (uint32_t first = 0; first < slots && status == EMBTIER_OK; first += FLUSH_SLOTS) {
        gpu_begin(gpu, gpu->own_stream);
        flush_slots(
            table, (struct slots_job){.first = first,
                                      .count = (uint32_t)min_u64(FLUSH_SLOTS, slots - first),
                                      .tally = gpu_alloc_filled(gpu, 0, sizeof(struct gpu_tally))});
        status = gpu_end(gpu);
    }
    if (status == EMBTIER_OK) table->gpu_stage.has_dirty_rows = false;
    return status;
}

embtier_status gpu_stage_flush(embtier_store *store, embtier_table *table)
{
    if (!store->gpu_stage) return EMBTIER_OK;
    assert_may_use_gpu();
    embtier_status status = failure_raise(&store->gpu_stage->gpu.failure);
    for (size_t t = 0; t < store->table_count && status == EMBTIER_OK; t++)
        if ((!table || store->tables[t] == table) && store->tables[t]->gpu_stage.has_dirty_rows)
            status = flush_table(store->tables[t]);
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
    struct slots_job job = {.cache = probe.cache,
                            .places = probe.places_out,
                            .count = (uint32_t)count,
                            .tally = probe.tally};
    struct gpu_tally *tally = gpu_alloc_pinned(gpu, sizeof *tally);
    gpu_queue_probe(gpu, &probe, count);
    flush_slots(table, job);
    gpu_queue_forget(gpu, &job, count);
    gpu_copy(gpu, gpu_bytes(tally, probe.tally, sizeof *tally));
    if (gpu_wait(gpu) == EMBTIER_OK) {
        table->gpu_stage.rows -= tally->evicted;
        gpu_stage->rows -= tally->evicted;
    }
    return gpu_end(gpu);
}

static void forget_rows(embtier_table *table)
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
    forget_rows(table);
}

void gpu_stage_free(embtier_table *table)
{
    if (table->gpu_stage.cache.sets == 0) return;
    gpu_cache_free(&table->store->gpu_stage->gpu, &table->gpu_stage.cache);
    forget_rows(table);
}

embtier_status gpu_stage_list(const embtier_table *table, gpu_stage_lister *take, void *context)
{
    enum { SETS = GPU_STAGE_LIST_KEYS / GPU_WAYS };
    const struct gpu_cache *cache = &table->gpu_stage.cache;
    size_t set_bytes = gpu_set_bytes(cache->row_bytes), width = GPU_WAYS * sizeof(struct gpu_head);
    embtier_status status = EMBTIER_OK;
    for (size_t first = 0; table->gpu_stage.rows && first < cache->sets && status == EMBTIER_OK;
         first += SETS) {
        struct gpu *gpu = &table->store->gpu_stage->gpu;
        size_t sets = min_u64(SETS, cache->sets - first), count = 0;
        int64_t keys[GPU_STAGE_LIST_KEYS];
        gpu_begin(gpu, gpu->own_stream);
        struct gpu_head *heads = gpu_alloc_pinned(gpu, sets * width);
        gpu_copy(gpu, (struct gpu_copy){heads, cache->memory + first * set_bytes + GPU_WAYS, width,
                                        sets, width, set_bytes});
        if (gpu_wait(gpu) != EMBTIER_OK) sets = 0;
        for (size_t i = 0; i < sets * GPU_WAYS; i++)
            if (heads[i].state != GPU_ABSENT && heads[i].uses > 1) keys[count++] = heads[i].key;
        status = gpu_end(gpu);
        take(context, table, keys, count);
    }
    return status;
}
