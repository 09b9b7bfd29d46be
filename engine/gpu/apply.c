/* Applies through the GPU, and the norm of their gradients.
 *
 * The device sums and checks every key's gradients, and tries the step on its rows if that might
 * overflow one. The host then takes the step on the keys that
 * the GPU lacks, which is all that can fail: it registers new keys, and counts those that wait for
 * admission. Only after that does the device change its own rows. */
#include <inttypes.h>
#include <math.h>

#include "base/interrupt.h"
#include "engine/access/gradients.h"
#include "engine/gpu/call.h"

enum { LONG_RUN_BLOCKS = 1024 };

static void list_gradients(struct gpu *gpu, const struct front_part *part, struct list_job all)
{
    for (size_t f = 0; f < part->feature_count && gpu->status == EMBTIER_OK; f++) {
        const struct front_feature *staged = &part->features[f];
        uint32_t first = staged->first_position;
        struct list_job job = {.bags = staged->bags,
                               .first_position = first,
                               .stride = staged->gradient_stride,
                               .gradients = staged->gradients,
                               .places = part->places + first,
                               .positions_out = all.positions_out + first,
                               .rows_out = all.rows_out + first,
                               .factors_out = all.factors_out ? all.factors_out + first : NULL};
        gpu_do(gpu, list_gradients, &job, staged->bags.key_count);
        if (feature_has_factors(staged->given)) gpu_do(gpu, list_factors, &job, staged->bags.count);
    }
}

static void sum(struct gpu *gpu, struct front_part *part, double scale)
{
    size_t count = part->key_count, dim = part->table->format.dim;
    part->runs.step = step_of(part->features->given);
    part->runs.step.scale = scale;
    if (count == 0) return;
    bool factored = false;
    for (size_t f = 0; f < part->feature_count; f++)
        factored |= feature_has_factors(part->features[f].given);
    struct list_job list = {.positions_out = gpu_take(gpu, count * sizeof(uint32_t)),
                            .rows_out = gpu_take(gpu, count * sizeof(void *)),
                            .factors_out = factored ? gpu_take(gpu, count * sizeof(float)) : NULL};
    list_gradients(gpu, part, list);

    /* In that many bits, padding is above every place. */
    struct gpu_sort sort = {
        .places = part->places,
        .positions = list.positions_out,
        .places_out = gpu_take(gpu, count * sizeof(uint32_t)),
        .positions_out = gpu_take(gpu, count * sizeof(uint32_t)),
        .count = part->key_count,
        .bits = log2_of((uint64_t)cache_slots(&part->cache) + part->tally.distinct) + 1};
    gpu_do(gpu, sort, &sort);
    sort.room = gpu_take(gpu, sort.room_bytes);
    gpu_do(gpu, sort, &sort);

    part->runs =
        (struct runs_job){.cache = part->cache,
                          .step = part->runs.step,
                          .count = part->key_count,
                          .places = sort.places_out,
                          .positions = sort.positions_out,
                          .rows = list.rows_out,
                          .factors = list.factors_out,
                          .missed_keys = part->distinct,
                          .sums = gpu_take(gpu, count * sizeof(float *)),
                          .spare = gpu_take(gpu, count * dim * sizeof(float)),
                          .missed_sums = gpu_take(gpu, part->tally.distinct * dim * sizeof(float)),
                          .long_runs = gpu_take(gpu, count / GPU_LONG_RUN * sizeof(uint32_t)),
                          .tally = part->device_tally};
    gpu_do(gpu, sum_runs, &part->runs, count * divide_up(dim, GPU_SUM_SPAN));
    gpu_do(gpu, sum_long_runs, &part->runs,
           least(count / GPU_LONG_RUN * divide_up(dim, GPU_TEAM), LONG_RUN_BLOCKS));
}

static embtier_status judge_sums(const struct front_part *part)
{
    if (!part->tally.bad_sums) return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "table '%s': the gradient of key %" PRId64
                "%s is not finite, so no row changed; skip this step, or lower the learning rate "
                "or loss scale",
                part->table->definition.name, part->tally.bad_key,
                part->runs.step.scale == 1 ? "" : ", times gradient_scale,");
}

static bool has_hits(const struct front_part *part)
{
    return part->key_count > part->tally.missed + part->tally.padded;
}

/* Gives whether no cached row would overflow. Ordinarily O2 says so, with no launch and no wait. */
static bool try_steps(struct front_call *call)
{
    bool tried = false;
    FOR_PARTS (part, call) {
        if (!has_hits(part) || (!part->tally.extremes && step_is_bounded(&part->runs.step)))
            continue;
        struct runs_job job = part->runs;
        job.trial = tried = true;
        gpu_do(call->gpu, update, &job, part->key_count);
    }
    if (tried && !call_count(call)) return false;
    FOR_PARTS (part, call)
        if (part->tally.overflows)
            return gpu_keep(call->gpu, fail_overflow(part->table, part->tally.bad_key));
    return true;
}

/* The host's part of the step: a feature for each table, of its distinct misses and their sums. */
static struct feature misses_of(struct gpu *gpu, const struct front_part *part)
{
    size_t count = part->tally.distinct, dim = part->table->format.dim;
    const embtier_call_options *given = &part->features->given->options;
    return (struct feature){
        .table = part->table,
        .keys = part->missed_keys,
        .count = count,
        .gradients = gpu_download(gpu, part->runs.missed_sums, count * dim * sizeof(float)),
        .options = {.row_stride = dim,
                    .lr = given->lr,
                    .gradient_scale = given->gradient_scale,
                    .clip_value = given->clip_value,
                    .clip_norm = given->clip_norm}};
}

static void take_steps(struct front_call *call)
{
    struct gpu *gpu = call->gpu;
    struct feature *misses = scratch_take(call->scratch, call->part_count * sizeof *misses);
    if (!misses) {
        gpu_keep(gpu, fail_memory());
        return;
    }
    FOR_PARTS (part, call) {
        sum(gpu, part, part->features->given->options.gradient_scale);
        misses[part - call->parts] = misses_of(gpu, part);
    }
    if (!call_count(call)) return;
    FOR_PARTS (part, call)
        if (!gpu_keep(gpu, judge_sums(part))) return;
    if (!try_steps(call)) return;
    int64_t start_ns = now_ns();
    gpu_keep(gpu, store_apply(call->store, misses, call->part_count));
    call->host_ns += now_ns() - start_ns;
    FOR_PARTS (part, call) {
        if (!has_hits(part)) continue;
        part->table->front.has_dirty_rows = true;
        gpu_do(gpu, update, &part->runs, part->key_count);
    }
}

embtier_status front_apply(embtier_store *store, const struct feature *features, size_t count)
{
    struct front_call call;
    if (call_begin(&call, store, features, count, FOR_APPLY)) take_steps(&call);
    return call_end(&call);
}

/* The squares are added in the order of the keys' first positions, as the host adds them. */
static double norm_of(struct front_call *call)
{
    struct gpu *gpu = call->gpu;
    double total = 0;
    FOR_PARTS (part, call) {
        sum(gpu, part, 1);
        part->runs.squares_out = gpu_take(gpu, part->key_count * sizeof(double));
        gpu_do(gpu, square_sums, &part->runs, part->key_count);
        const double *squares =
            gpu_download(gpu, part->runs.squares_out, part->key_count * sizeof *squares);
        if (gpu_wait(gpu) != EMBTIER_OK) break;
        for (size_t i = 0; i < part->key_count; i++) total += squares[i];
    }
    return isfinite(total) ? sqrt(total) : INFINITY;
}

embtier_status front_gradient_norm(embtier_store *store, const struct feature *features,
                                   size_t count, double *norm_out)
{
    struct front_call call;
    if (call_begin(&call, store, features, count, FOR_NORM)) *norm_out = norm_of(&call);
    return call_end(&call);
}
