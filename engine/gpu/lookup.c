/* Lookups and prefetches through the GPU. A missed row is served from the call's scratch area, and
 * only then offered a slot, so no result depends on its getting one. All functions but
 * gpu_stage_finish_prefetch need the locks of G4. */
#include <math.h>

#include "base/interrupt.h"
#include "engine/access/prefetch.h"
#include "engine/gpu/call.h"

/* Reads the misses from the host's tiers, and uploads them to the scratch area. In a lookup, the
 * device then fills absent rows with their initial values. Returns false if the call has failed. */
static bool fetch_misses(struct gpu_call *call)
{
    struct gpu *gpu = call->gpu;
    bool misses = false;
    FOR_TABLES (table_batch, call) {
        size_t count = table_batch->tally.distinct;
        if (count == 0) continue;
        misses = true;
        table_batch->table->gpu_stage.missed += count;
        table_batch->fetched =
            (struct gpu_rows){gpu_alloc_pinned(gpu, count * sizeof(struct gpu_head)),
                              gpu_alloc_pinned(gpu, count * table_batch->cache.row_bytes)};
    }
    if (!misses || gpu->status != EMBTIER_OK) return gpu->status == EMBTIER_OK;
    int64_t start_ns = now_ns();
    gpu_keep(gpu, gpu_call_fetch(call));
    call->host_ns += now_ns() - start_ns;
    FOR_TABLES (table_batch, call) {
        size_t count = table_batch->tally.distinct;
        const embtier_table *table = table_batch->table;
        if (count == 0) continue;
        table_batch->cache.scratch = (struct gpu_rows){
            gpu_upload(gpu, table_batch->fetched.heads, count * sizeof(struct gpu_head)),
            gpu_upload(gpu, table_batch->fetched.rows, count * table_batch->cache.row_bytes)};
        struct initialize_job job = {table_batch->cache, table->format,
                                     table->definition.initializer, table->definition.seed};
        if (call->purpose == FOR_LOOKUP) gpu_do(gpu, initialize, &job, count);
    }
    return gpu->status == EMBTIER_OK;
}

/* ---- Writing the output ---- */

/* Returns the log2 of the threads that share a row: one for each column, rounded up to a power of
 * two, and at most 128. */
static uint32_t lane_bits_for(uint32_t columns)
{
    return (uint32_t)min_u64(log2_of(2 * (uint64_t)columns - 1), 7);
}

/* Queues the kernel that gathers or pools the rows. Aligned float32 rows are copied as quads, four
 * floats at a time. */
static void write_rows(struct gpu *gpu, struct read_job *job)
{
    const struct gpu_bags *bags = &job->bags;
    bool quads = !bags->offsets && job->format.type == EMBTIER_FLOAT32 && !job->norm_factors &&
                 (job->format.dim | job->stride) % 4 == 0 && (uintptr_t)job->out % 16 == 0;
    job->lane_bits = lane_bits_for(quads ? job->format.dim / 4 : job->format.dim);
    if (quads) {
        gpu_do(gpu, gather_quads, job, (uint64_t)bags->key_count << job->lane_bits);
    } else if (!bags->offsets) {
        gpu_do(gpu, gather, job, (uint64_t)bags->key_count << job->lane_bits);
    } else {
        job->divisors = gpu_alloc(gpu, bags->count * sizeof *job->divisors);
        gpu_do(gpu, find_divisors, job, bags->count);
        gpu_do(gpu, pool, job, (uint64_t)bags->count << job->lane_bits);
    }
}

/* Queues the writing of one feature's output, and its download if the caller's arrays are on the
 * host. */
static void emit(struct gpu *gpu, const struct gpu_table_batch *table_batch,
                 const struct gpu_feature *gpu_feature, const char *zero_row)
{
    const struct feature *feature = gpu_feature->source;
    const embtier_call_options *options = &feature->options;
    struct row_format format = table_batch->table->format;
    size_t count = feature->count, stride = options->row_stride * (format.value_bytes / 4);
    /* Plain rows are only copied, so the float32 kernel serves for any type. */
    if (row_type_is_plain(format.type))
        format = row_format(EMBTIER_FLOAT32, format.stored_bytes / 4);
    size_t rows = feature->gradients ? 1 : feature->offsets ? feature->bag_count : count;
    size_t width = (feature->gradients ? count : format.dim) * sizeof(float);
    bool in_place = feature_is_on_gpu(feature);
    struct read_job job = {.cache = table_batch->cache,
                           .format = format,
                           .bags = gpu_feature->bags,
                           .absent_as_zeros = options->missing == EMBTIER_MISSING_ZEROS,
                           .max_norm = (float)options->max_norm,
                           .stride = feature->gradients ? gpu_feature->gradient_stride
                                     : in_place         ? stride
                                                        : format.dim,
                           .zero_row = zero_row,
                           .places = table_batch->places + gpu_feature->first_position,
                           .rows = gpu_alloc(gpu, count * sizeof(void *)),
                           .gradients = gpu_feature->gradients,
                           .out = in_place ? feature->out : gpu_alloc(gpu, rows * width),
                           .found_out = in_place || !options->found ? options->found
                                                                    : gpu_alloc(gpu, count)};
    gpu_do(gpu, point, &job, count);
    if (job.max_norm < INFINITY) {
        job.norm_factors = gpu_alloc(gpu, count * sizeof *job.norm_factors);
        gpu_do(gpu, find_norm_factors, &job, count);
    }
    if (feature->gradients) {
        gpu_do(gpu, find_dots, &job, count);
        gpu_do(gpu, finish_dots, &job, feature->bag_count);
    } else {
        write_rows(gpu, &job);
    }
    if (in_place) return;
    gpu_copy(gpu, (struct gpu_copy){GPU_TO_HOST, feature->out, job.out, width, rows,
                                    stride * sizeof(float)});
    if (options->found)
        gpu_copy(gpu,
                 (struct gpu_copy){GPU_TO_HOST, options->found, job.found_out, count, 1, count});
}

static void emit_table(struct gpu_call *call, const struct gpu_table_batch *table_batch)
{
    const struct gpu_tally *tally = &table_batch->tally;
    const char *zero_row =
        tally->missed || tally->padded
            ? gpu_alloc_filled(call->gpu, 0, table_batch->table->layout.weight_bytes)
            : NULL;
    for (size_t f = 0; f < table_batch->feature_count; f++)
        emit(call->gpu, table_batch, &table_batch->features[f], zero_row);
    call->counts.lookups += table_batch->key_count - tally->padded;
    call->gpu_hits += table_batch->key_count - tally->padded - tally->missed;
}

/* ---- Caching the misses ---- */

/* Queues the move of a table's misses into slots, and returns whether it did. If the host cannot
 * take the dirty victims, they stay and nothing is admitted. The lookup still succeeds. */
static bool admit(const struct gpu_call *call, const struct gpu_table_batch *table_batch)
{
    struct gpu *gpu = call->gpu;
    uint32_t count = table_batch->tally.distinct;
    if (count == 0 || table_batch->cache.sets == 0) return false;
    struct admit_job job = {.cache = table_batch->cache,
                            .use = table_batch->use,
                            .policy = call->store->options.policy,
                            .step = table_batch->table->step,
                            .slots = gpu_alloc(gpu, count * sizeof(uint32_t)),
                            .tally = table_batch->device_tally};
    gpu_do(gpu, claim, &job, count);
    if (gpu_write_back(table_batch->table, job.slots, count, true) != EMBTIER_OK) return false;
    gpu_do(gpu, install, &job, count);
    return true;
}

static void serve(struct gpu_call *call)
{
    struct gpu_stage *gpu_stage = call->store->gpu_stage;
    if (!fetch_misses(call)) return;
    bool admitted = false;
    FOR_TABLES (table_batch, call)
        if (call->purpose == FOR_LOOKUP) emit_table(call, table_batch);
    FOR_TABLES (table_batch, call) admitted |= admit(call, table_batch);
    if (!admitted || !gpu_call_read_tallies(call)) return;
    FOR_TABLES (table_batch, call) {
        table_batch->table->gpu_stage.rows += table_batch->tally.filled;
        gpu_stage->rows += table_batch->tally.filled;
        gpu_stage->admissions += table_batch->tally.filled + table_batch->tally.evicted;
        gpu_stage->demotions += table_batch->tally.evicted;
    }
}

embtier_status gpu_stage_lookup(embtier_store *store, const struct feature *features, size_t count,
                                bool prefetches)
{
    struct gpu_call call;
    if (gpu_call_begin(&call, store, features, count, prefetches ? FOR_PREFETCH : FOR_LOOKUP))
        serve(&call);
    return gpu_call_end(&call);
}

/* The rows are in DRAM by now, so the calls that wait for these locks wait for no SSD. */
void gpu_stage_finish_prefetch(embtier_store *store, const struct feature *features, size_t count)
{
    if (store_lock_tables(store, features, count) != EMBTIER_OK) return;
    gpu_stage_lookup(store, features, count, true);
    store_unlock_tables(store, features, count);
}

/* With background threads, only the probe runs here. The prefetcher reads the misses into DRAM, and
 * then calls gpu_stage_finish_prefetch. */
embtier_status gpu_stage_prefetch(embtier_store *store, const struct feature *features,
                                  size_t count)
{
    if (!store->options.background) return gpu_stage_lookup(store, features, count, true);
    struct gpu_call call;
    if (gpu_call_begin(&call, store, features, count, FOR_PREFETCH)) {
        struct feature *misses = scratch_alloc(call.scratch, call.table_count * sizeof *misses);
        size_t tables = 0;
        FOR_TABLES (table_batch, &call)
            if (misses && table_batch->tally.distinct)
                misses[tables++] = (struct feature){.table = table_batch->table,
                                                    .keys = table_batch->missed_keys,
                                                    .count = table_batch->tally.distinct};
        gpu_keep(call.gpu, misses ? store_prefetch(store, misses, tables) : fail_memory());
    }
    return gpu_call_end(&call);
}
