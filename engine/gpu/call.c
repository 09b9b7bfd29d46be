/* Beginning and ending a call on the GPU: uploading its arrays, probing the cache, and finding the
 * distinct misses. All of this file needs the locks of G4. */
#include "engine/gpu/call.h"

#include "base/interrupt.h"
#include "engine/access/gradients.h"

/* Returns the array itself if it is NULL or in device memory, and otherwise an uploaded copy. */
static const void *on_device(struct gpu *gpu, const struct feature *feature, const void *array,
                             size_t bytes)
{
    return !array || feature_is_on_gpu(feature) ? array : gpu_upload(gpu, array, bytes);
}

/* Puts a feature's offsets, weights and gradients on the device. Gradients from the host lose their
 * stride on the way. */
static void upload_feature(struct gpu *gpu, struct gpu_feature *gpu_feature)
{
    const struct feature *feature = gpu_feature->source;
    size_t dim = feature->table->format.dim,
           rows = feature->offsets ? feature->bag_count : feature->count;
    gpu_feature->bags = (struct gpu_bags){
        on_device(gpu, feature, feature->offsets, (feature->bag_count + 1) * sizeof(int64_t)),
        feature->offsets
            ? on_device(gpu, feature, feature->options.weights, feature->count * sizeof(float))
            : NULL,
        (uint32_t)feature->bag_count, (uint32_t)feature->count, feature->options.combiner};
    gpu_feature->gradients = feature->gradients;
    gpu_feature->gradient_stride = feature->options.row_stride;
    if (!feature->gradients || feature_is_on_gpu(feature)) return;
    gpu_feature->gradients = gpu_upload_rows(gpu, feature->gradients, dim * sizeof(float), rows,
                                             feature->options.row_stride * sizeof(float));
    gpu_feature->gradient_stride = dim;
}

/* Queues the kernels that find each key's place, and that check the arrays which the host cannot
 * read. */
static void probe(const struct gpu_call *call, struct gpu_table_batch *table_batch)
{
    struct gpu *gpu = call->gpu;
    bool scores = call->purpose <= FOR_PREFETCH;
    struct gpu_stage_table *gpu_stage = &table_batch->table->gpu_stage;
    if (scores)
        table_batch->use = gpu_clock_advance(&gpu_stage->clock, table_batch->key_count,
                                             cache_slots(&gpu_stage->cache), call->store->policy,
                                             call->purpose == FOR_LOOKUP);
    else /* An apply caches its misses as if the last lookup had. */
        table_batch->use = gpu_clock_use(&gpu_stage->clock, call->store->policy, 1);
    table_batch->cache = table_batch->table->gpu_stage.cache;
    table_batch->places = gpu_alloc(gpu, table_batch->key_count * sizeof *table_batch->places);
    table_batch->keys_by_position = gpu_alloc(gpu, table_batch->key_count * sizeof(int64_t));
    for (size_t f = 0; f < table_batch->feature_count && gpu->status == EMBTIER_OK; f++) {
        struct gpu_feature *gpu_feature = &table_batch->features[f];
        const struct feature *feature = gpu_feature->source;
        upload_feature(gpu, gpu_feature);
        struct probe_job job = {
            .cache = table_batch->cache,
            .use = table_batch->use,
            .scores = scores,
            .has_padding_key = feature->options.has_padding_key,
            .padding_key = feature->options.padding_key,
            .keys = on_device(gpu, feature, feature->keys, feature->count * sizeof(int64_t)),
            .int32_keys = feature->keys ? NULL : feature->options.int32_keys,
            .weights = call->purpose == FOR_APPLY ? gpu_feature->bags.weights : NULL,
            .missed_keys_out = table_batch->keys_by_position + gpu_feature->first_position,
            .places_out = table_batch->places + gpu_feature->first_position,
            .tally = table_batch->device_tally};
        gpu_queue_probe(gpu, &job, feature->count);
        if (feature->offsets && feature_is_on_gpu(feature))
            gpu_queue_check_offsets(
                gpu,
                &(struct read_job){.bags = gpu_feature->bags, .tally = table_batch->device_tally},
                feature->bag_count + 1);
    }
}

/* Turns the error flags of the probe's kernels into a status. */
static embtier_status check_arrays(const struct gpu_table_batch *table_batch)
{
    const char *name = table_batch->table->definition.name;
    if (table_batch->tally.bad_offsets)
        return fail(EMBTIER_INVALID,
                    "table '%s': offsets must start at 0, never fall, and end at key_count; give "
                    "where each bag starts, and then key_count",
                    name);
    if (table_batch->tally.bad_weights)
        return fail(
            EMBTIER_INVALID,
            "table '%s': one of the weights is not finite, so no row changed; skip this step",
            name);
    return EMBTIER_OK;
}

bool gpu_call_read_tallies(struct gpu_call *call)
{
    struct gpu *gpu = call->gpu;
    if (call->table_count)
        gpu_copy(gpu, gpu_bytes(call->tallies, call->tables->device_tally,
                                call->table_count * sizeof *call->tallies));
    if (gpu_wait(gpu) != EMBTIER_OK) return false;
    FOR_TABLES (table_batch, call) {
        table_batch->tally = call->tallies[table_batch - call->tables];
        if (!gpu_keep(gpu, check_arrays(table_batch))) return false;
    }
    return true;
}

/* Returns how many of a table's positions may have missed. */
static size_t most_misses(const struct gpu_call *call, const struct gpu_table_batch *table_batch)
{
    return call->purpose <= FOR_PREFETCH ? table_batch->tally.missed : table_batch->key_count;
}

/* The kernel writes the distinct keys straight to the host, which saves a wait for their number. */
void gpu_call_dedup(struct gpu_call *call)
{
    struct gpu *gpu = call->gpu;
    size_t total = 0, first = 0;
    FOR_TABLES (table_batch, call) total += most_misses(call, table_batch);
    uint32_t *buckets = gpu_alloc_filled(gpu, 0xFF, 2 * total * sizeof *buckets);
    int64_t *distinct = gpu_alloc_pinned(gpu, total * sizeof *distinct);
    bool counts = call->purpose == FOR_LOOKUP;
    uint32_t *repeats = counts ? gpu_alloc(gpu, total * sizeof *repeats) : NULL;
    uint32_t *host_repeats = counts ? gpu_alloc_pinned(gpu, total * sizeof *repeats) : NULL;
    if (gpu->status != EMBTIER_OK) return;
    FOR_TABLES (table_batch, call) {
        size_t missed = most_misses(call, table_batch);
        if (missed == 0) continue;
        struct dedup_job job = {.seed = table_batch->cache.seed,
                                .first_place = cache_slots(&table_batch->cache),
                                .bucket_count = (uint32_t)(2 * missed),
                                .buckets = buckets + 2 * first,
                                .keys = table_batch->keys_by_position,
                                .places = table_batch->places,
                                .distinct_out = distinct + first,
                                .repeats_out = counts ? repeats + first : NULL,
                                .tally = table_batch->device_tally};
        gpu_queue_dedup(gpu, &job, table_batch->key_count);
        gpu_queue_number_repeats(gpu, &job, table_batch->key_count);
        table_batch->missed_keys = distinct + first;
        table_batch->repeats = counts ? host_repeats + first : NULL;
        first += missed;
    }
    if (counts) gpu_copy(gpu, gpu_bytes(host_repeats, repeats, total * sizeof *repeats));
}

bool gpu_call_find_misses(struct gpu_call *call)
{
    if (!gpu_call_read_tallies(call)) return false;
    bool misses = false;
    FOR_TABLES (table_batch, call) misses |= table_batch->tally.missed > 0;
    if (!misses) return true;
    gpu_call_dedup(call);
    return gpu_call_read_tallies(call);
}

/* Groups the features into a gpu_table_batch for each table. Returns false if the call has
 * failed. */
static bool list_tables(struct gpu_call *call, const struct feature *features, size_t count)
{
    size_t tables = features_count_tables(features, count, &call->key_count);
    struct gpu_feature *gpu_feature = scratch_alloc(call->scratch, count * sizeof *gpu_feature);
    struct gpu_table_batch *table_batch = call->tables =
        scratch_alloc(call->scratch, tables * sizeof *table_batch);
    struct gpu_tally *tallies = gpu_alloc_filled(call->gpu, 0, tables * sizeof *tallies);
    call->tallies = gpu_alloc_pinned(call->gpu, tables * sizeof *tallies);
    if (!gpu_keep(call->gpu, scratch_failed(call->scratch) ? fail_memory() : EMBTIER_OK))
        return false;
    for (size_t f = 0; f < count; f++) {
        if (f == 0 || features[f].table != table_batch->table) {
            table_batch = &call->tables[call->table_count++];
            *table_batch = (struct gpu_table_batch){
                .table = features[f].table, .features = &gpu_feature[f], .device_tally = tallies++};
        }
        gpu_feature[f] =
            (struct gpu_feature){.source = &features[f], .first_position = table_batch->key_count};
        table_batch->feature_count++;
        table_batch->key_count += (uint32_t)features[f].count;
    }
    return true;
}

bool gpu_call_begin(struct gpu_call *call, embtier_store *store, const struct feature *features,
                    size_t count, enum gpu_purpose purpose)
{
    assert_may_use_gpu();
    struct gpu *gpu = &store->gpu_stage->gpu;
    *call = (struct gpu_call){store, gpu, scratch_borrow(&store->scratch), purpose,
                              .start_ns = now_ns()};
    /* The work goes on the caller's stream if any array is on the device, so that it follows the
     * work that fills them. */
    void *stream = gpu->own_stream;
    for (size_t f = 0; f < count; f++)
        if (feature_is_on_gpu(&features[f])) stream = features[f].options.stream;
    if (purpose <= FOR_PREFETCH) gpu_review_shares(store, features, count);
    gpu_begin(gpu, stream);
    if (!list_tables(call, features, count)) return false;
    FOR_TABLES (table_batch, call) probe(call, table_batch);
    return gpu->status == EMBTIER_OK;
}

embtier_status gpu_call_end(struct gpu_call *call)
{
    embtier_store *store = call->store;
    embtier_status status = gpu_end(call->gpu);
    bool counts = call->purpose == FOR_LOOKUP || call->purpose == FOR_APPLY;
    FOR_TABLES (table_batch, call)
        if (counts && table_batch->table->max_batch &&
            table_batch->key_count > table_batch->table->max_batch)
            call->counts.oversized_calls++;
    if (status == EMBTIER_OK) {
        counters_add(&store->counters, &call->counts);
        store->gpu_stage->hits += call->gpu_hits;
    }
    scratch_return(&store->scratch, call->scratch);
    store->gpu_stage->ns += (uint64_t)(now_ns() - call->start_ns - call->host_ns);
    return status;
}
