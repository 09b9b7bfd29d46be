/* Applies through the GPU, and the norm of their gradients. All of this file needs the locks of G4.
 *
 * The device sums and checks every key's gradients. If the step might overflow a cached row, the
 * device first tries it without writing. The host then steps the keys that the GPU lacks, which
 * includes creating new rows and counting for admit_after. That is the last stage that can refuse
 * the call, so only after it does the device change its own rows. */
#include <inttypes.h>
#include <math.h>

#include "base/interrupt.h"
#include "engine/access/gradients.h"
#include "engine/gpu/call.h"

enum { LONG_RUN_BLOCKS = 1024 };

/* Queues the kernels that list each position's gradient row and pooling factor in the arrays of
 * all. */
static void list_gradients(struct gpu *gpu, const struct gpu_table_batch *table_batch,
                           struct list_job all)
{
    for (size_t f = 0; f < table_batch->feature_count && gpu->status == EMBTIER_OK; f++) {
        const struct gpu_feature *gpu_feature = &table_batch->features[f];
        uint32_t first = gpu_feature->first_position;
        struct list_job job = {.bags = gpu_feature->bags,
                               .first_position = first,
                               .stride = gpu_feature->gradient_stride,
                               .gradients = gpu_feature->gradients,
                               .places = table_batch->places + first,
                               .positions_out = all.positions_out + first,
                               .rows_out = all.rows_out + first,
                               .factors_out = all.factors_out ? all.factors_out + first : NULL};
        gpu_do(gpu, list_gradients, &job, gpu_feature->bags.key_count);
        if (feature_has_factors(gpu_feature->source))
            gpu_do(gpu, list_factors, &job, gpu_feature->bags.count);
    }
}

/* Queues the summing of each distinct key's gradients, into table_batch->runs. Sorting the
 * positions by place makes each key's gradients a contiguous run. */
static void sum_gradients(struct gpu *gpu, struct gpu_table_batch *table_batch, double scale)
{
    size_t count = table_batch->key_count, dim = table_batch->table->format.dim;
    table_batch->runs.step = step_of(table_batch->features->source);
    table_batch->runs.step.scale = scale;
    if (count == 0) return;
    bool factored = false;
    for (size_t f = 0; f < table_batch->feature_count; f++)
        factored |= feature_has_factors(table_batch->features[f].source);
    struct list_job list = {.positions_out = gpu_alloc(gpu, count * sizeof(uint32_t)),
                            .rows_out = gpu_alloc(gpu, count * sizeof(void *)),
                            .factors_out = factored ? gpu_alloc(gpu, count * sizeof(float)) : NULL};
    list_gradients(gpu, table_batch, list);

    /* The radix sort covers only as many bits as put the padding above every real place. */
    struct gpu_sort sort = {
        .places = table_batch->places,
        .positions = list.positions_out,
        .places_out = gpu_alloc(gpu, count * sizeof(uint32_t)),
        .positions_out = gpu_alloc(gpu, count * sizeof(uint32_t)),
        .count = table_batch->key_count,
        .bits =
            log2_of((uint64_t)cache_slots(&table_batch->cache) + table_batch->tally.distinct) + 1};
    /* The first call only reports how much temporary memory the sort needs. */
    gpu_do(gpu, sort, &sort);
    sort.room = gpu_alloc(gpu, sort.room_bytes);
    gpu_do(gpu, sort, &sort);

    table_batch->runs = (struct runs_job){
        .cache = table_batch->cache,
        .step = table_batch->runs.step,
        .count = table_batch->key_count,
        .places = sort.places_out,
        .positions = sort.positions_out,
        .rows = list.rows_out,
        .factors = list.factors_out,
        .missed_keys = table_batch->distinct,
        .sums = gpu_alloc(gpu, count * sizeof(float *)),
        .spare = gpu_alloc(gpu, count * dim * sizeof(float)),
        .missed_sums = gpu_alloc(gpu, table_batch->tally.distinct * dim * sizeof(float)),
        .long_runs = gpu_alloc(gpu, count / GPU_LONG_RUN * sizeof(uint32_t)),
        .tally = table_batch->device_tally};
    gpu_do(gpu, sum_runs, &table_batch->runs, count * divide_up(dim, GPU_SUM_SPAN));
    gpu_do(gpu, sum_long_runs, &table_batch->runs,
           min_u64(count / GPU_LONG_RUN * divide_up(dim, GPU_THREAD_GROUP), LONG_RUN_BLOCKS));
}

/* Turns the error flag of the summing kernels into a status. */
static embtier_status check_sums(const struct gpu_table_batch *table_batch)
{
    if (!table_batch->tally.bad_sums) return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "table '%s': the gradient of key %" PRId64
                "%s is not finite, so no row changed; skip this step, or lower the learning rate "
                "or loss scale",
                table_batch->table->definition.name, table_batch->tally.bad_key,
                table_batch->runs.step.scale == 1 ? "" : ", times gradient_scale,");
}

static bool has_hits(const struct gpu_table_batch *table_batch)
{
    return table_batch->key_count > table_batch->tally.missed + table_batch->tally.padded;
}

/* Returns false, and fails the call, if the step would overflow a cached row. Usually O2 rules that
 * out, with no kernel launch and no wait. */
static bool try_steps(struct gpu_call *call)
{
    bool tried = false;
    FOR_TABLES (table_batch, call) {
        if (!has_hits(table_batch) ||
            (!table_batch->tally.extremes && step_is_bounded(&table_batch->runs.step)))
            continue;
        struct runs_job job = table_batch->runs;
        job.trial = tried = true;
        gpu_do(call->gpu, update, &job, table_batch->key_count);
    }
    if (tried && !gpu_call_read_tallies(call)) return false;
    FOR_TABLES (table_batch, call)
        if (table_batch->tally.overflows)
            return gpu_keep(call->gpu,
                            fail_overflow(table_batch->table, table_batch->tally.bad_key));
    return true;
}

/* Returns the host's share of a table's step: a feature of the distinct misses, with their summed
 * gradients. Those can be read after the next wait. */
static struct feature misses_of(struct gpu *gpu, const struct gpu_table_batch *table_batch)
{
    size_t count = table_batch->tally.distinct, dim = table_batch->table->format.dim;
    const embtier_call_options *source = &table_batch->features->source->options;
    return (struct feature){
        .table = table_batch->table,
        .keys = table_batch->missed_keys,
        .count = count,
        .gradients = gpu_download(gpu, table_batch->runs.missed_sums, count * dim * sizeof(float)),
        .options = {.row_stride = dim,
                    .lr = source->lr,
                    .gradient_scale = source->gradient_scale,
                    .clip_value = source->clip_value,
                    .clip_norm = source->clip_norm,
                    .max_norm = source->max_norm}};
}

static void take_steps(struct gpu_call *call)
{
    struct gpu *gpu = call->gpu;
    struct feature *misses = scratch_alloc(call->scratch, call->table_count * sizeof *misses);
    if (!misses) {
        gpu_keep(gpu, fail_memory());
        return;
    }
    FOR_TABLES (table_batch, call) {
        sum_gradients(gpu, table_batch, table_batch->features->source->options.gradient_scale);
        misses[table_batch - call->tables] = misses_of(gpu, table_batch);
    }
    if (!gpu_call_read_tallies(call)) return;
    FOR_TABLES (table_batch, call)
        if (!gpu_keep(gpu, check_sums(table_batch))) return;
    if (!try_steps(call)) return;
    int64_t start_ns = now_ns();
    gpu_keep(gpu, store_apply(call->store, misses, call->table_count));
    call->host_ns += now_ns() - start_ns;
    /* If the host has refused the step, gpu_do does nothing. */
    FOR_TABLES (table_batch, call) {
        if (!has_hits(table_batch)) continue;
        table_batch->table->gpu_stage.has_dirty_rows = true;
        gpu_do(gpu, update, &table_batch->runs, table_batch->key_count);
    }
}

embtier_status gpu_stage_apply(embtier_store *store, const struct feature *features, size_t count)
{
    struct gpu_call call;
    if (gpu_call_begin(&call, store, features, count, FOR_APPLY)) take_steps(&call);
    return gpu_call_end(&call);
}

/* The squares are added in the order of the keys' first positions, as the host adds them. */
static double norm_of(struct gpu_call *call)
{
    struct gpu *gpu = call->gpu;
    double total = 0;
    FOR_TABLES (table_batch, call) {
        sum_gradients(gpu, table_batch, 1);
        table_batch->runs.squares_out = gpu_alloc(gpu, table_batch->key_count * sizeof(double));
        gpu_do(gpu, square_sums, &table_batch->runs, table_batch->key_count);
        const double *squares = gpu_download(gpu, table_batch->runs.squares_out,
                                             table_batch->key_count * sizeof *squares);
        if (gpu_wait(gpu) != EMBTIER_OK) break;
        for (size_t i = 0; i < table_batch->key_count; i++) total += squares[i];
    }
    return isfinite(total) ? sqrt(total) : INFINITY;
}

embtier_status gpu_stage_gradient_norm(embtier_store *store, const struct feature *features,
                                       size_t count, double *norm_out)
{
    struct gpu_call call;
    if (gpu_call_begin(&call, store, features, count, FOR_NORM)) *norm_out = norm_of(&call);
    return gpu_call_end(&call);
}
