/* Summing each key's gradients on the GPU, and taking their norm. None of it waits for the probe,
 * so that a call needs only one wait. All of this file needs the locks of G4. */
#include <inttypes.h>
#include <math.h>

#include "engine/access/gradients.h"
#include "engine/gpu/call.h"

enum { LONG_RUN_BLOCKS = 1024 };

static bool has_factors(const struct gpu_table_batch *table_batch)
{
    for (size_t f = 0; f < table_batch->feature_count; f++)
        if (feature_has_factors(table_batch->features[f].source)) return true;
    return false;
}

/* Returns whether each of a table's gradients is a whole number of aligned quads. */
static bool gradients_are_wide(const struct gpu_table_batch *table_batch)
{
    uint64_t floats = table_batch->table->format.dim;
    for (size_t f = 0; f < table_batch->feature_count; f++)
        floats |= table_batch->features[f].gradient_stride |
                  (uintptr_t)table_batch->features[f].gradients / sizeof(float);
    return floats % 4 == 0;
}

/* Queues the kernels that list each position's key for the sort, its gradient and its pooling
 * factor. The table's own arrays begin at keys and positions. */
static void list_gradients(struct gpu *gpu, struct gpu_table_batch *table_batch, uint32_t *keys,
                           uint32_t *positions)
{
    struct runs_job *runs = &table_batch->runs;
    const void **rows = gpu_alloc(gpu, runs->count * sizeof *rows);
    float *factors =
        has_factors(table_batch) ? gpu_alloc(gpu, runs->count * sizeof *factors) : NULL;
    runs->rows = rows;
    runs->factors = factors;
    for (size_t f = 0; f < table_batch->feature_count && gpu->status == EMBTIER_OK; f++) {
        const struct gpu_feature *gpu_feature = &table_batch->features[f];
        uint32_t first = gpu_feature->first_position;
        struct list_job job = {.bags = gpu_feature->bags,
                               .first_position = first,
                               .first_key = runs->first_key,
                               .padding_place = runs->padding_place,
                               .stride = gpu_feature->gradient_stride,
                               .gradients = gpu_feature->gradients,
                               .places = table_batch->places + first,
                               .keys_out = keys + first,
                               .positions_out = positions + first,
                               .rows_out = rows + first,
                               .factors_out = factors ? factors + first : NULL,
                               .tally = table_batch->device_tally};
        gpu_queue_list_gradients(gpu, &job, gpu_feature->bags.key_count);
        if (feature_has_factors(gpu_feature->source))
            gpu_queue_list_factors(gpu, &job, gpu_feature->bags.count);
    }
}

/* Sorts the positions of all tables at once, by table and then by place. That makes each key's
 * gradients a run, and leaves each table's positions where they were as a whole. */
static void sort_positions(struct gpu_call *call)
{
    struct gpu *gpu = call->gpu;
    size_t total = call->key_count, first = 0;
    uint32_t *keys = gpu_alloc(gpu, total * sizeof *keys);
    uint32_t *positions = gpu_alloc(gpu, total * sizeof *positions);
    struct gpu_sort sort = {.keys = keys,
                            .positions = positions,
                            .keys_out = gpu_alloc(gpu, total * sizeof *keys),
                            .positions_out = gpu_alloc(gpu, total * sizeof *positions),
                            .count = (uint32_t)total};
    uint64_t next_key = 0;
    FOR_TABLES (table_batch, call) {
        if (gpu->status != EMBTIER_OK) return;
        table_batch->runs = (struct runs_job){.count = table_batch->key_count,
                                              .first_key = (uint32_t)next_key,
                                              .padding_place = cache_slots(&table_batch->cache) +
                                                               table_batch->key_count,
                                              .places = sort.keys_out + first,
                                              .positions = sort.positions_out + first};
        list_gradients(gpu, table_batch, keys + first, positions + first);
        next_key += table_batch->runs.padding_place + 1;
        first += table_batch->key_count;
    }
    if (next_key > UINT32_MAX)
        gpu_keep(gpu,
                 fail(EMBTIER_INVALID,
                      "the call's tables have %" PRIu64 " keys and slots on the GPU, but a step "
                      "takes fewer than 2^32; step the tables in separate calls",
                      next_key));
    if (total == 0) return;
    /* The radix sort covers only the bits that are used. The first call only reports how much
     * temporary memory it needs. */
    sort.bits = log2_of(next_key) + 1;
    gpu_launch(gpu);
    gpu_do(gpu, sort, &sort);
    sort.room = gpu_alloc(gpu, sort.room_bytes);
    gpu_do(gpu, sort, &sort);
}

void gpu_call_sum(struct gpu_call *call)
{
    struct gpu *gpu = call->gpu;
    gpu_call_dedup(call);
    sort_positions(call);
    FOR_TABLES (table_batch, call) {
        struct runs_job *runs = &table_batch->runs;
        size_t count = table_batch->key_count, dim = table_batch->table->format.dim;
        const embtier_call_options *options = &table_batch->features->source->options;
        runs->cache = table_batch->cache;
        runs->dim = (uint32_t)dim;
        runs->lane_bits = lane_bits_for(runs->dim);
        runs->long_blocks = (uint32_t)min_u64(
            count / GPU_LONG_RUN * divide_up(dim, GPU_TILE_COLUMNS), LONG_RUN_BLOCKS);
        runs->scale = call->purpose == FOR_APPLY ? (float)options->gradient_scale : 1;
        runs->wide = gradients_are_wide(table_batch);
        runs->missed_keys = table_batch->missed_keys;
        runs->terms = gpu_alloc(gpu, count * sizeof *runs->terms);
        runs->sums = gpu_alloc(gpu, count * sizeof *runs->sums);
        runs->long_runs = gpu_alloc(gpu, count / GPU_LONG_RUN * sizeof *runs->long_runs);
        runs->tally = table_batch->device_tally;
    }
    /* The largest arrays come last, so that they are the ones to spill if the budget is short. */
    FOR_TABLES (table_batch, call) {
        struct runs_job *runs = &table_batch->runs;
        size_t count = runs->count, rows = runs->factors ? count : count / 2;
        runs->spare = gpu_alloc(gpu, rows * round_up(runs->dim, 4) * sizeof(float));
        gpu_queue_order_terms(gpu, runs, count);
        gpu_queue_sum_runs(gpu, runs, count << runs->lane_bits);
        gpu_queue_sum_long_runs(gpu, runs, runs->long_blocks);
    }
}

static double root_of(double squares)
{
    return isfinite(squares) ? sqrt(squares) : INFINITY;
}

/* The squares are added in the order of the keys' first positions, as the host adds them. */
static void find_norms(struct gpu_call *call, double *norm_out, double *table_norms_out)
{
    struct gpu *gpu = call->gpu;
    double *on_device = gpu_alloc(gpu, call->key_count * sizeof *on_device), total = 0;
    size_t first = 0;
    gpu_call_sum(call);
    FOR_TABLES (table_batch, call) {
        if (gpu->status != EMBTIER_OK) return;
        table_batch->runs.squares_out = on_device + first;
        gpu_queue_square_sums(gpu, &table_batch->runs, table_batch->key_count);
        first += table_batch->key_count;
    }
    const double *squares = gpu_download(gpu, on_device, call->key_count * sizeof *squares);
    if (!gpu_call_read_tallies(call)) return;
    FOR_TABLES (table_batch, call) {
        double own = 0;
        for (size_t i = 0; i < table_batch->key_count; i++, squares++) {
            own += *squares;
            total += *squares;
        }
        if (table_norms_out) *table_norms_out++ = root_of(own);
    }
    *norm_out = root_of(total);
}

embtier_status gpu_stage_gradient_norm(embtier_store *store, const struct feature *features,
                                       size_t count, double *norm_out, double *table_norms_out)
{
    struct gpu_call call;
    if (gpu_call_begin(&call, store, features, count, FOR_NORM))
        find_norms(&call, norm_out, table_norms_out);
    return gpu_call_end(&call);
}
