/* Beginning a call on the GPU: its arrays, the probe, and the distinct misses. */
#include "engine/gpu/call.h"

#include <inttypes.h>
#include <string.h>

#include "base/interrupt.h"
#include "engine/access/gradients.h"

static const void *on_device(struct gpu *gpu, const struct feature *feature, const void *array,
                             size_t bytes)
{
    return !array || feature_is_on_gpu(feature) ? array : gpu_upload(gpu, array, bytes);
}

static void stage(struct gpu *gpu, struct front_feature *staged)
{
    const struct feature *feature = staged->given;
    size_t dim = feature->table->format.dim,
           rows = feature->offsets ? feature->bag_count : feature->count;
    staged->bags = (struct gpu_bags){
        on_device(gpu, feature, feature->offsets, (feature->bag_count + 1) * sizeof(int64_t)),
        feature->offsets
            ? on_device(gpu, feature, feature->options.weights, feature->count * sizeof(float))
            : NULL,
        (uint32_t)feature->bag_count, (uint32_t)feature->count, feature->options.combiner};
    staged->gradients = feature->gradients;
    staged->gradient_stride = feature->options.row_stride;
    if (!feature->gradients || feature_is_on_gpu(feature)) return;
    float *packed = gpu_take(gpu, rows * dim * sizeof *packed);
    gpu_copy(gpu, (struct gpu_copy){GPU_TO_DEVICE, packed, feature->gradients, dim * sizeof *packed,
                                    rows, feature->options.row_stride * sizeof *packed});
    staged->gradients = packed;
    staged->gradient_stride = dim;
}

static void probe(const struct front_call *call, struct front_part *part)
{
    struct gpu *gpu = call->gpu;
    bool scores = call->purpose <= FOR_PREFETCH;
    struct front_table *front = &part->table->front;
    if (scores)
        part->use = gpu_clock_advance(&front->clock, part->key_count, cache_slots(&front->cache),
                                      call->store->policy, call->purpose == FOR_LOOKUP);
    part->cache = part->table->front.cache;
    part->places = gpu_take(gpu, part->key_count * sizeof *part->places);
    part->keys_by_position = gpu_take(gpu, part->key_count * sizeof(int64_t));
    for (size_t f = 0; f < part->feature_count && gpu->status == EMBTIER_OK; f++) {
        struct front_feature *staged = &part->features[f];
        const struct feature *feature = staged->given;
        stage(gpu, staged);
        struct probe_job job = {
            .cache = part->cache,
            .use = part->use,
            .scores = scores,
            .has_padding_key = feature->options.has_padding_key,
            .padding_key = feature->options.padding_key,
            .keys = on_device(gpu, feature, feature->keys, feature->count * sizeof(int64_t)),
            .int32_keys = feature->keys ? NULL : feature->options.int32_keys,
            .weights = call->purpose == FOR_APPLY ? staged->bags.weights : NULL,
            .missed_keys_out = part->keys_by_position + staged->first_position,
            .places_out = part->places + staged->first_position,
            .tally = part->device_tally};
        gpu_do(gpu, probe, &job, feature->count);
        if (feature->offsets && feature_is_on_gpu(feature))
            gpu_do(gpu, check_offsets,
                   &(struct read_job){.bags = staged->bags, .tally = part->device_tally},
                   feature->bag_count + 1);
    }
}

bool call_count(struct front_call *call)
{
    if (call->part_count == 0) return gpu_wait(call->gpu) == EMBTIER_OK;
    const struct gpu_tally *tallies =
        gpu_download(call->gpu, call->parts->device_tally, call->part_count * sizeof *tallies);
    if (gpu_wait(call->gpu) != EMBTIER_OK) return false;
    FOR_PARTS (part, call) part->tally = *tallies++;
    return true;
}

static embtier_status judge_arrays(const struct front_part *part)
{
    const char *name = part->table->definition.name;
    if (part->tally.bad_offsets)
        return fail(EMBTIER_INVALID,
                    "table '%s': offsets must start at 0, never fall, and end at key_count; give "
                    "where each bag starts, and then key_count",
                    name);
    if (part->tally.bad_weights)
        return fail(
            EMBTIER_INVALID,
            "table '%s': one of the weights is not finite, so no row changed; skip this step",
            name);
    return EMBTIER_OK;
}

static void dedup(struct gpu *gpu, struct front_part *part)
{
    size_t missed = part->tally.missed;
    struct dedup_job job = {.seed = part->cache.seed,
                            .first_place = cache_slots(&part->cache),
                            .bucket_count = (uint32_t)(2 * missed),
                            .buckets = gpu_take_filled(gpu, 0xFF, 2 * missed * sizeof(uint32_t)),
                            .keys = part->keys_by_position,
                            .places = part->places,
                            .distinct_out = gpu_take(gpu, missed * sizeof(int64_t)),
                            .repeats_out = gpu_take(gpu, missed * sizeof(uint32_t)),
                            .tally = part->device_tally};
    gpu_do(gpu, dedup, &job, part->key_count);
    gpu_do(gpu, number_repeats, &job, part->key_count);
    /* More than are distinct, which saves a wait for their count. */
    part->distinct = job.distinct_out;
    part->missed_keys = gpu_download(gpu, job.distinct_out, missed * sizeof(int64_t));
    part->repeats = gpu_download(gpu, job.repeats_out, missed * sizeof(uint32_t));
}

static bool list_parts(struct front_call *call, const struct feature *features, size_t count)
{
    size_t keys = 0, tables = features_tables(features, count, &keys);
    struct front_feature *staged = scratch_take(call->scratch, count * sizeof *staged);
    struct front_part *part = call->parts = scratch_take(call->scratch, tables * sizeof *part);
    struct gpu_tally *tallies = gpu_take_filled(call->gpu, 0, tables * sizeof *tallies);
    if (!gpu_keep(call->gpu, scratch_failed(call->scratch) ? fail_memory() : EMBTIER_OK))
        return false;
    for (size_t f = 0; f < count; f++) {
        if (f == 0 || features[f].table != part->table) {
            part = &call->parts[call->part_count++];
            *part = (struct front_part){
                .table = features[f].table, .features = &staged[f], .device_tally = tallies++};
        }
        staged[f] =
            (struct front_feature){.given = &features[f], .first_position = part->key_count};
        part->feature_count++;
        part->key_count += (uint32_t)features[f].count;
    }
    return true;
}

bool call_begin(struct front_call *call, embtier_store *store, const struct feature *features,
                size_t count, enum front_purpose purpose)
{
    struct gpu *gpu = &store->front->gpu;
    *call = (struct front_call){store, gpu, scratch_borrow(&store->scratch), purpose,
                                .start_ns = now_ns()};
    void *stream = gpu->own_stream;
    for (size_t f = 0; f < count; f++)
        if (feature_is_on_gpu(&features[f])) stream = features[f].options.stream;
    gpu_begin(gpu, stream);
    if (!list_parts(call, features, count)) return false;
    if (purpose <= FOR_PREFETCH) {
        FOR_PARTS (part, call) part->table->front.traffic += part->key_count;
        FOR_PARTS (part, call) share_review(part->table);
    }
    FOR_PARTS (part, call) probe(call, part);
    if (!call_count(call)) return false;
    bool misses = false;
    FOR_PARTS (part, call) {
        if (!gpu_keep(gpu, judge_arrays(part))) return false;
        if (part->tally.missed) dedup(gpu, part);
        misses |= part->tally.missed > 0;
    }
    return !misses || call_count(call);
}

embtier_status call_end(struct front_call *call)
{
    embtier_store *store = call->store;
    embtier_status status = gpu_end(call->gpu);
    bool counts = call->purpose == FOR_LOOKUP || call->purpose == FOR_APPLY;
    FOR_PARTS (part, call)
        if (counts && part->table->max_batch && part->key_count > part->table->max_batch)
            call->counts.oversized_calls++;
    if (status == EMBTIER_OK) {
        counters_add(&store->counters, &call->counts);
        store->front->hits += call->gpu_hits;
    }
    scratch_return(&store->scratch, call->scratch);
    store->front->ns += (uint64_t)(now_ns() - call->start_ns - call->host_ns);
    return status;
}
