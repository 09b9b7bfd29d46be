/* The kernels of an apply. A key's gradients are added in order of appearance, by one thread for
 * each column, and never by atomics. */
#ifndef TIERS_GPU_KERNELS_TRAIN_CUH
#define TIERS_GPU_KERNELS_TRAIN_CUH

#include "tiers/gpu/kernels/read.cuh"

#include "ops/optimizers.def"

/* An item is a position. */
KERNEL void list_gradients(const list_job &job, uint32_t i)
{
    uint32_t row = job.bags.offsets ? bag_of(job.bags, i) : i;
    job.positions_out[i] = job.first_position + i;
    job.rows_out[i] = job.places[i] == PLACE_PADDING ? nullptr : &job.gradients[row * job.stride];
    if (job.factors_out) job.factors_out[i] = 1;
}

/* An item is a bag. */
KERNEL void list_factors(const list_job &job, uint32_t b)
{
    bag_factors(bag_number(job.bags, b), job.rows_out, job.bags.combiner, job.factors_out);
}

KERNEL bool run_has(const runs_job &job, uint32_t place, uint32_t i)
{
    return i < job.count && job.places[i] == place;
}

KERNEL float term_at(const runs_job &job, uint32_t position, uint32_t column)
{
    float term = ((const float *)job.rows[position])[column];
    return job.factors ? term * job.factors[position] : term;
}

KERNEL float *sum_buffer(const runs_job &job, uint32_t start)
{
    uint32_t place = job.places[start], slots = slot_count(job.cache);
    size_t dim = job.step.format.dim;
    return place < slots ? &job.spare[start * dim] : &job.missed_sums[(place - slots) * dim];
}

KERNEL void check_sum(const runs_job &job, uint32_t place, float sum)
{
    float scaled = sum * (float)job.step.scale;
    if (lanes_abs(scaled) <= MODERATE_SIZE) return;
    atomicExch(&job.tally->extremes, 1U);
    if (lanes_finite(scaled) || atomicExch(&job.tally->bad_sums, 1U)) return;
    uint32_t slots = slot_count(job.cache);
    job.tally->bad_key =
        place < slots ? job.cache.slots.heads[place].key : job.missed_keys[place - slots];
}

/* An item is GPU_SUM_SPAN columns of a sorted position. If a cached row has a single unscaled
 * gradient, that is checked and pointed at, not copied. */
KERNEL void sum_runs(const runs_job &job, uint64_t item)
{
    enum { EACH = GPU_SUM_SPAN / GPU_THREAD_GROUP };
    uint32_t dim = job.step.format.dim, span = dim <= GPU_SUM_SPAN ? 0 : item / job.count;
    uint32_t start = item - (uint64_t)span * job.count, place = job.places[start];
    uint32_t first = span * GPU_SUM_SPAN + group_lane();
    if (place == PLACE_PADDING || (start > 0 && job.places[start - 1] == place)) {
        if (first == 0) job.sums[start] = nullptr;
        return;
    }
    bool copies = job.factors || place >= slot_count(job.cache) || run_has(job, place, start + 1);
    float *buffer = copies ? sum_buffer(job, start) : nullptr;
    if (first == 0)
        job.sums[start] = copies ? buffer : (const float *)job.rows[job.positions[start]];
    if (run_has(job, place, start + GPU_LONG_RUN)) {
        if (first == 0) job.long_runs[atomicAdd(&job.tally->long_runs, 1U)] = start;
        return;
    }
    float sums[EACH];
    for (float &sum : sums) sum = -0.0F;
    for (uint32_t i = start; run_has(job, place, i); i++) {
        uint32_t position = job.positions[i];
#pragma unroll
        for (uint32_t s = 0; s < EACH; s++)
            if (first + s * GPU_THREAD_GROUP < dim)
                sums[s] += term_at(job, position, first + s * GPU_THREAD_GROUP);
    }
#pragma unroll
    for (uint32_t s = 0; s < EACH; s++) {
        if (first + s * GPU_THREAD_GROUP >= dim) break;
        check_sum(job, place, sums[s]);
        if (copies) buffer[first + s * GPU_THREAD_GROUP] = sums[s];
    }
}

KERNEL uint32_t run_end(const runs_job &job, uint32_t start)
{
    uint32_t low = start + 1, high = job.count;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (job.places[middle] == job.places[start])
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* An item is a block. Each block takes one thread group's width of columns from a long run at a
 * time. The order of the additions is fixed, but that of the loads is not: all threads fetch a tile
 * of terms, and one thread group adds them up. */
KERNEL void sum_long_runs(const runs_job &job, uint32_t block)
{
    enum { TILE_ROWS = 512, GROUPS = GPU_BLOCK / GPU_THREAD_GROUP };
    __shared__ float tile[TILE_ROWS][GPU_THREAD_GROUP];
    uint32_t dim = job.step.format.dim, spans = (dim + GPU_THREAD_GROUP - 1) / GPU_THREAD_GROUP;
    uint32_t group = threadIdx.x / GPU_THREAD_GROUP, lane = group_lane();
    for (uint64_t work = block; work < (uint64_t)job.tally->long_runs * spans; work += gridDim.x) {
        uint32_t start = job.long_runs[work / spans], end = run_end(job, start);
        uint32_t column = work % spans * GPU_THREAD_GROUP + lane;
        float sum = -0.0F;
        for (uint32_t first = start; first < end; first += TILE_ROWS) {
            uint32_t rows = end - first < TILE_ROWS ? end - first : (uint32_t)TILE_ROWS;
            for (uint32_t row = group; row < rows && column < dim; row += GROUPS)
                tile[row][lane] = term_at(job, job.positions[first + row], column);
            __syncthreads();
            for (uint32_t row = 0; group == 0 && column < dim && row < rows; row++)
                sum += tile[row][lane];
            __syncthreads();
        }
        if (group != 0 || column >= dim) continue;
        check_sum(job, job.places[start], sum);
        sum_buffer(job, start)[column] = sum;
    }
}

/* An item is a sorted position. */
KERNEL void square_sums(const runs_job &job, uint32_t i)
{
    struct row_format format = format_as(job.step.format, EMBTIER_FLOAT32);
    double squares = job.sums[i] ? weights_squares(format, job.sums[i]) : 0;
    if (group_lane() == 0) job.squares_out[job.positions[i]] = squares;
}

/* Returns whether this sorted position starts the run of a cached row. If it does, and this is no
 * trial, the row's count and timestamp are updated and it becomes dirty. */
KERNEL bool begin_update(const runs_job &job, uint32_t i, row_update *row_out)
{
    uint32_t slot = job.places[i];
    if (slot >= slot_count(job.cache) || !job.sums[i]) return false;
    gpu_head *head = &job.cache.slots.heads[slot];
    if (group_lane() == 0 && !job.trial) {
        head->count += head->count < UINT32_MAX;
        head->timestamp = job.step.number;
        head->state = GPU_DIRTY;
    }
    row_out->weights = row_at(job.cache, slot);
    row_out->gradient = job.sums[i];
    row_out->trial = job.trial;
    row_update_shape(row_out, &job.step, &head->key);
    return true;
}

/* Notes a row that became extreme (O3) or, in a trial, one that would overflow. */
KERNEL void end_update(const runs_job &job, uint32_t i, const row_update &row)
{
    bool beyond = !peak_is_within(row.peak, job.trial ? FLT_MAX : MODERATE_SIZE);
    if (__ballot_sync(group_mask(), beyond) == 0 || group_lane() != 0) return;
    gpu_head *head = &job.cache.slots.heads[job.places[i]];
    if (!job.trial)
        head->extreme = true;
    else if (!atomicExch(&job.tally->overflows, 1U))
        job.tally->bad_key = head->key;
}

/* Defines each optimizer's kernel, in which an item is a sorted position. */
#define OPTIMIZER(kind, name, first_pass)                                                          \
    struct name##_job {                                                                            \
        runs_job runs;                                                                             \
        name##_factors factors;                                                                    \
    };                                                                                             \
    KERNEL void name##_step(const name##_job &job, uint32_t i)                                     \
    {                                                                                              \
        row_update row = {};                                                                       \
        if (!begin_update(job.runs, i, &row)) return;                                              \
        name##_factors factors = job.factors;                                                      \
        first_pass(&factors, &row);                                                                \
        FOR_COLUMNS (column, row.format.dim) {                                                     \
            row_update_seek(&row, column);                                                         \
            name##_update(factors, &row);                                                          \
        }                                                                                          \
        end_update(job.runs, i, row);                                                              \
    }
#include "ops/optimizers.def"

#endif
