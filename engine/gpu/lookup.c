/* Lookups and prefetches through the GPU. A missed row is served from the scratch area, and only
 * then offered a slot, so no result depends on its getting one. */
#include <math.h>

#include "base/interrupt.h"
#include "engine/gpu/call.h"

static bool bring_misses(struct front_call *call)
{
    struct gpu *gpu = call->gpu;
    bool misses = false;
    FOR_PARTS (part, call) {
        size_t count = part->tally.distinct;
        if (count == 0) continue;
        misses = true;
        part->table->front.missed += count;
        part->fetched = (struct gpu_rows){gpu_take_pinned(gpu, count * sizeof(struct gpu_head)),
                                          gpu_take_pinned(gpu, count * part->cache.row_bytes)};
    }
    if (!misses || gpu->status != EMBTIER_OK) return gpu->status == EMBTIER_OK;
    int64_t start_ns = now_ns();
    gpu_keep(gpu, call_fetch(call));
    call->host_ns += now_ns() - start_ns;
    FOR_PARTS (part, call) {
        size_t count = part->tally.distinct;
        const embtier_table *table = part->table;
        if (count == 0) continue;
        part->cache.scratch =
            (struct gpu_rows){gpu_upload(gpu, part->fetched.heads, count * sizeof(struct gpu_head)),
                              gpu_upload(gpu, part->fetched.rows, count * part->cache.row_bytes)};
        struct initialize_job job = {part->cache, table->format, table->definition.initializer,
                                     table->definition.seed};
        if (call->purpose == FOR_LOOKUP) gpu_do(gpu, initialize, &job, count);
    }
    return gpu->status == EMBTIER_OK;
}

/* ---- Handing rows out ---- */

static uint32_t lane_bits_for(uint32_t columns)
{
    return (uint32_t)least(log2_of(2 * (uint64_t)columns - 1), 7);
}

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
        job->divisors = gpu_take(gpu, bags->count * sizeof *job->divisors);
        gpu_do(gpu, find_divisors, job, bags->count);
        gpu_do(gpu, pool, job, (uint64_t)bags->count << job->lane_bits);
    }
}

static void emit(struct gpu *gpu, const struct front_part *part, const struct front_feature *staged,
                 const char *zero_row)
{
    const struct feature *feature = staged->given;
    const embtier_call_options *options = &feature->options;
    struct row_format format = part->table->format;
    size_t count = feature->count, stride = options->row_stride * (format.value_bytes / 4);
    /* Plain values are copied as floats are. */
    if (row_type_is_plain(format.type))
        format = row_format(EMBTIER_FLOAT32, format.stored_bytes / 4);
    size_t rows = feature->gradients ? 1 : feature->offsets ? feature->bag_count : count;
    size_t width = (feature->gradients ? count : format.dim) * sizeof(float);
    bool in_place = feature_is_on_gpu(feature);
    struct read_job job = {.cache = part->cache,
                           .format = format,
                           .bags = staged->bags,
                           .absent_as_zeros = options->missing == EMBTIER_MISSING_ZEROS,
                           .max_norm = (float)options->max_norm,
                           .stride = feature->gradients ? staged->gradient_stride
                                     : in_place         ? stride
                                                        : format.dim,
                           .zero_row = zero_row,
                           .places = part->places + staged->first_position,
                           .rows = gpu_take(gpu, count * sizeof(void *)),
                           .gradients = staged->gradients,
                           .out = in_place ? feature->out : gpu_take(gpu, rows * width),
                           .found_out =
                               in_place || !options->found ? options->found : gpu_take(gpu, count)};
    gpu_do(gpu, point, &job, count);
    if (job.max_norm < INFINITY) {
        job.norm_factors = gpu_take(gpu, count * sizeof *job.norm_factors);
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

static void emit_part(struct front_call *call, const struct front_part *part)
{
    const struct gpu_tally *tally = &part->tally;
    const char *zero_row = tally->missed || tally->padded
                               ? gpu_take_filled(call->gpu, 0, part->table->weight_bytes)
                               : NULL;
    for (size_t f = 0; f < part->feature_count; f++)
        emit(call->gpu, part, &part->features[f], zero_row);
    call->counts.lookups += part->key_count - tally->padded;
    call->gpu_hits += part->key_count - tally->padded - tally->missed;
}

/* ---- Caching the misses ---- */

/* If the host cannot take the victims they stay, and the misses are served all the same. */
static bool admit(const struct front_call *call, const struct front_part *part)
{
    struct gpu *gpu = call->gpu;
    uint32_t count = part->tally.distinct;
    if (count == 0 || part->cache.sets == 0) return false;
    struct admit_job job = {.cache = part->cache,
                            .use = part->use,
                            .policy = call->store->options.policy,
                            .step = part->table->step,
                            .slots = gpu_take(gpu, count * sizeof(uint32_t)),
                            .tally = part->device_tally};
    gpu_do(gpu, claim, &job, count);
    if (write_back(part->table, job.slots, count, true) != EMBTIER_OK) return false;
    gpu_do(gpu, install, &job, count);
    return true;
}

static void serve(struct front_call *call)
{
    struct front *front = call->store->front;
    if (!bring_misses(call)) return;
    bool admitted = false;
    FOR_PARTS (part, call)
        if (call->purpose == FOR_LOOKUP) emit_part(call, part);
    FOR_PARTS (part, call) admitted |= admit(call, part);
    if (!admitted || !call_count(call)) return;
    FOR_PARTS (part, call) {
        part->table->front.rows += part->tally.filled;
        front->rows += part->tally.filled;
        front->admissions += part->tally.filled + part->tally.evicted;
        front->demotions += part->tally.evicted;
    }
}

embtier_status front_lookup(embtier_store *store, const struct feature *features, size_t count,
                            bool prefetches)
{
    struct front_call call;
    if (call_begin(&call, store, features, count, prefetches ? FOR_PREFETCH : FOR_LOOKUP))
        serve(&call);
    return call_end(&call);
}

/* Only the probe runs here. The prefetcher reads the misses into DRAM, and then moves them up. */
embtier_status front_prefetch(embtier_store *store, const struct feature *features, size_t count)
{
    if (!store->options.background) return front_lookup(store, features, count, true);
    struct front_call call;
    if (call_begin(&call, store, features, count, FOR_PREFETCH)) {
        struct feature *misses = scratch_take(call.scratch, call.part_count * sizeof *misses);
        size_t tables = 0;
        FOR_PARTS (part, &call)
            if (misses && part->tally.distinct)
                misses[tables++] = (struct feature){
                    .table = part->table, .keys = part->missed_keys, .count = part->tally.distinct};
        gpu_keep(call.gpu, misses ? store_prefetch(store, misses, tables) : fail_memory());
    }
    return call_end(&call);
}
