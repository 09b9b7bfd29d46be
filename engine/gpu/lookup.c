/* Lookups through the GPU. A missed row is served from the call's scratch area, and only then
 * offered a slot, so no result depends on its getting one. All of this file needs the locks of G4.
 */
#include <math.h>

#include "engine/gpu/call.h"

/* Queues the kernels that write one feature's output. Returns their job. */
static struct read_job queue_output(struct gpu *gpu, const struct gpu_table_batch *table_batch,
                                    const struct gpu_feature *gpu_feature, const char *zero_row)
{
    const struct feature *feature = gpu_feature->source;
    const embtier_call_options *options = &feature->options;
    struct row_format format = table_batch->table->format;
    size_t count = feature->count, stride = options->row_stride * (format.value_bytes / 4);
    /* Plain rows are only copied, so the float32 kernel serves for any type. */
    if (row_type_is_plain(format.type))
        format = row_format(EMBTIER_FLOAT32, format.stored_bytes / 4);
    size_t rows = feature->offsets ? feature->bag_count : count;
    size_t floats = feature->gradients ? count : rows * format.dim;
    bool in_place = feature_is_on_gpu(feature);
    struct read_job job = {.cache = table_batch->cache,
                           .format = format,
                           .bags = gpu_feature->bags,
                           .absent_as_zeros = options->missing == EMBTIER_MISSING_ZEROS,
                           .max_norm = (float)options->max_norm,
                           .lane_bits = lane_bits_for(format.dim),
                           .stride = feature->gradients ? gpu_feature->gradient_stride
                                     : in_place         ? stride
                                                        : format.dim,
                           .zero_row = zero_row,
                           .places = table_batch->places + gpu_feature->first_position,
                           .rows = gpu_alloc(gpu, count * sizeof(void *)),
                           .gradients = gpu_feature->gradients,
                           .out = in_place ? feature->out : gpu_alloc(gpu, floats * sizeof(float)),
                           .found_out = in_place || !options->found ? options->found
                                                                    : gpu_alloc(gpu, count)};
    gpu_queue_point(gpu, &job, count);
    if (job.max_norm < INFINITY) {
        job.norm_factors = gpu_alloc(gpu, count * sizeof *job.norm_factors);
        gpu_queue_find_norm_factors(gpu, &job, count);
    }
    if (feature->gradients) {
        gpu_queue_find_dots(gpu, &job, count);
        gpu_queue_finish_dots(gpu, &job, rows);
    } else if (feature->offsets) {
        job.divisors = gpu_alloc(gpu, rows * sizeof *job.divisors);
        gpu_queue_find_divisors(gpu, &job, rows);
        gpu_queue_pool(gpu, &job, rows << job.lane_bits);
    } else {
        gpu_queue_gather(gpu, &job, rows << job.lane_bits);
    }
    return job;
}

/* Queues the copy of a job's output to a feature whose arrays are on the host. */
static void download_output(struct gpu *gpu, const struct feature *feature,
                            const struct read_job *job)
{
    size_t count = feature->count, rows = feature->offsets ? feature->bag_count : count;
    size_t width = job->format.dim * sizeof(float);
    size_t pitch = feature->options.row_stride * feature->table->format.value_bytes;
    gpu_copy(gpu, feature->gradients
                      ? gpu_bytes(feature->out, job->out, count * sizeof(float))
                      : (struct gpu_copy){feature->out, job->out, width, rows, pitch, width});
    if (feature->options.found)
        gpu_copy(gpu, gpu_bytes(feature->options.found, job->found_out, count));
}

static void write_outputs(struct gpu_call *call, const struct feature *features, size_t count)
{
    struct gpu *gpu = call->gpu;
    size_t zero_bytes = 0, listed = 0;
    FOR_TABLES (table_batch, call) {
        const struct gpu_tally *tally = &table_batch->tally;
        if (tally->missed || tally->padded)
            zero_bytes = max_u64(zero_bytes, table_batch->cache.row_bytes);
        call->counts.lookups += table_batch->key_count - tally->padded;
        call->gpu_hits += table_batch->key_count - tally->padded - tally->missed;
    }
    const char *zero_row = gpu_alloc_filled(gpu, 0, zero_bytes);
    struct read_job *jobs = scratch_alloc(call->scratch, count * sizeof *jobs);
    if (!jobs) {
        gpu_keep(gpu, fail_memory());
        return;
    }
    FOR_TABLES (table_batch, call)
        for (size_t f = 0; f < table_batch->feature_count; f++)
            jobs[listed++] = queue_output(gpu, table_batch, &table_batch->features[f], zero_row);
    for (size_t f = 0; f < listed; f++)
        if (!feature_is_on_gpu(&features[f])) download_output(gpu, &features[f], &jobs[f]);
}

embtier_status gpu_stage_lookup(embtier_store *store, const struct feature *features, size_t count,
                                bool prefetches)
{
    struct gpu_call call;
    if (gpu_call_begin(&call, store, features, count, prefetches ? FOR_PREFETCH : FOR_LOOKUP) &&
        gpu_call_find_misses(&call) && gpu_call_fetch(&call)) {
        if (!prefetches) write_outputs(&call, features, count);
        gpu_call_admit(&call);
    }
    return gpu_call_end(&call);
}
