/* Summing each key's gradients. They are added in order of appearance, by one thread for each
 * column, and never by atomics. */
#ifndef TIERS_GPU_KERNELS_SUM_CUH
#define TIERS_GPU_KERNELS_SUM_CUH

#include "tiers/gpu/kernels/read.cuh"

/* An item is a position. The host has not seen the check of the offsets yet. If that failed, every
 * position counts as padding, so that no later kernel follows them. */
KERNEL void list_gradients(const list_job &job, uint32_t i)
{
    bool padding = job.tally->bad_offsets || job.places[i] == PLACE_PADDING;
    uint32_t row = job.bags.offsets && !padding ? bag_of(job.bags, i) : i;
    job.keys_out[i] = job.first_key + (padding ? job.padding_place : job.places[i]);
    job.positions_out[i] = job.first_position + i;
    job.rows_out[i] = padding ? nullptr : &job.gradients[row * job.stride];
    if (job.factors_out) job.factors_out[i] = 1;
}

/* An item is a bag. */
KERNEL void list_factors(const list_job &job, uint32_t b)
{
    if (job.tally->bad_offsets) return;
    bag_factors(bag_number(job.bags, b), job.rows_out, job.bags.combiner, job.factors_out);
}

/* An item is a sorted position. This saves the sums one dependent load for each term. */
KERNEL void order_terms(const runs_job &job, uint32_t i)
{
    uint32_t place = job.places[i] - job.first_key, position = job.positions[i];
    job.places[i] = place == job.padding_place ? PLACE_PADDING : place;
    job.terms[i] = {(const float *)job.rows[position], job.factors ? job.factors[position] : 1};
}

KERNEL bool run_has(const runs_job &job, uint32_t place, uint32_t i)
{
    return i < job.count && job.places[i] == place;
}

/* Returns where the run that has start ends. That must be no later than high. */
KERNEL uint32_t run_end(const runs_job &job, uint32_t start, uint32_t high)
{
    uint32_t low = start + 1;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (run_has(job, job.places[start], middle))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

KERNEL float *sum_buffer(const runs_job &job, uint32_t start)
{
    return &job.spare[(size_t)(job.factors ? start : start / 2) * ((job.dim + 3) & ~3U)];
}

KERNEL void check_sum(const runs_job &job, uint32_t place, float sum)
{
    float scaled = sum * job.scale;
    if (lanes_abs(scaled) <= MODERATE_SIZE) return;
    atomicExch(&job.tally->extremes, 1U);
    if (lanes_finite(scaled) || atomicExch(&job.tally->bad_sums, 1U)) return;
    uint32_t slots = slot_count(job.cache);
    job.tally->bad_key =
        place < slots ? slot_head(job.cache, place)->key : job.missed_keys[place - slots];
}

/* Sums one quad of a short run. Several terms are loaded before any is added. */
KERNEL quad sum_terms(const runs_job &job, uint32_t start, uint32_t end, uint32_t column, bool wide)
{
    enum { AT_ONCE = 4 };
    quad sum = quad_all(-0.0F);
    for (uint32_t first = start; first < end; first += AT_ONCE) {
        gpu_term terms[AT_ONCE];
        quad values[AT_ONCE];
        UNROLLED (t, AT_ONCE) terms[t] = first + t < end ? job.terms[first + t] : gpu_term{};
        UNROLLED (t, AT_ONCE)
            values[t] = terms[t].row ? caller_load(terms[t].row, column, job.dim, wide) : quad{};
        UNROLLED (t, AT_ONCE)
            if (terms[t].row)
                UNROLLED (c, 4) sum.at[c] += values[t].at[c] * terms[t].factor;
    }
    return sum;
}

/* An item is one lane of a sorted position. If a key has a single unscaled gradient, that is
 * checked and pointed at, not copied. A long run is only listed. */
KERNEL void sum_runs(const runs_job &job, uint64_t item)
{
    uint32_t start = item >> job.lane_bits, place = job.places[start];
    bool leads = item == (uint64_t)start << job.lane_bits;
    if (place == PLACE_PADDING || (start > 0 && job.places[start - 1] == place)) {
        if (leads) job.sums[start] = nullptr;
        return;
    }
    bool repeats = run_has(job, place, start + 1);
    float *buffer = repeats || job.terms[start].factor != 1 ? sum_buffer(job, start) : nullptr;
    if (leads) job.sums[start] = buffer ? buffer : job.terms[start].row;
    if (repeats && run_has(job, place, start + GPU_LONG_RUN)) {
        if (leads) job.long_runs[atomicAdd(&job.tally->long_runs, 1U)] = start;
        return;
    }
    uint32_t end = repeats ? run_end(job, start, start + GPU_LONG_RUN) : start + 1;
    FOR_QUADS (column, item, job.lane_bits, job.dim) {
        quad sum = job.wide ? sum_terms(job, start, end, column, true)
                            : sum_terms(job, start, end, column, false);
        UNROLLED (c, 4) check_sum(job, place, sum.at[c]);
        if (buffer) quad_store(buffer + column, sum);
    }
}

/* A tile is GPU_TILE_COLUMNS columns of that many terms. Each thread loads TILE_LOADS quads of it.
 */
enum {
    TILE_QUADS = GPU_TILE_COLUMNS / 4,
    TILE_LOADS = 8,
    TILE_STEP = GPU_BLOCK / TILE_QUADS,
    TILE_TERMS = TILE_LOADS * TILE_STEP
};

/* One thread's loads on their way to shared memory: the quads of the next tile, and the terms of
 * the tile after that. No load in either array depends on another in it. */
struct tile_loads {
    gpu_term terms[TILE_LOADS];
    quad values[TILE_LOADS];
    float factors[TILE_LOADS];
};

/* Past the run's end this loads its last term again, so that the loads need no branch. */
KERNEL void load_terms(const runs_job &job, uint32_t first, uint32_t end, tile_loads *loads)
{
    UNROLLED (t, TILE_LOADS) {
        uint32_t i = first + t * TILE_STEP + threadIdx.x / TILE_QUADS;
        loads->terms[t] = job.terms[i < end ? i : end - 1];
    }
}

KERNEL void load_values(const runs_job &job, uint32_t column, bool wide, tile_loads *loads)
{
    UNROLLED (t, TILE_LOADS) {
        loads->values[t] = caller_load(loads->terms[t].row, column, job.dim, wide);
        loads->factors[t] = loads->terms[t].factor;
    }
}

/* The whole block calls this. The order of the additions is fixed, but that of the loads is not:
 * all threads load the next tile, while the first few add up this one. Each of those returns the
 * sum of first_column plus its own number. */
KERNEL float sum_tiles(const runs_job &job, uint32_t start, uint32_t first_column, bool wide,
                       float4 *tile)
{
    uint32_t end = run_end(job, start, job.count);
    uint32_t column = first_column + threadIdx.x % TILE_QUADS * 4;
    if (column >= job.dim) column = first_column; /* Its sums are not used. */
    tile_loads loads;
    load_terms(job, start, end, &loads);
    load_values(job, column, wide, &loads);
    load_terms(job, start + TILE_TERMS, end, &loads);
    float sum = -0.0F;
    for (uint32_t first = start; first < end; first += TILE_TERMS) {
        UNROLLED (t, TILE_LOADS) {
            const float *at = loads.values[t].at, factor = loads.factors[t];
            tile[t * GPU_BLOCK + threadIdx.x] =
                float4{at[0] * factor, at[1] * factor, at[2] * factor, at[3] * factor};
        }
        __syncthreads();
        load_values(job, column, wide, &loads);
        load_terms(job, first + 2 * TILE_TERMS, end, &loads);
        uint32_t terms = end - first < TILE_TERMS ? end - first : (uint32_t)TILE_TERMS;
        if (threadIdx.x >= GPU_TILE_COLUMNS) terms = 0;
#pragma unroll 16
        for (uint32_t t = 0; t < terms; t++)
            sum += ((const float *)tile)[t * GPU_TILE_COLUMNS + threadIdx.x];
        __syncthreads();
    }
    return sum;
}

/* An item is a block, which takes GPU_TILE_COLUMNS columns of one long run at a time. */
KERNEL void sum_long_runs(const runs_job &job, uint32_t block)
{
    __shared__ float4 tile[TILE_TERMS * TILE_QUADS];
    uint32_t spans = (job.dim + GPU_TILE_COLUMNS - 1) / GPU_TILE_COLUMNS;
    for (uint64_t work = block; work < (uint64_t)job.tally->long_runs * spans;
         work += job.long_blocks) {
        uint32_t start = job.long_runs[work / spans], first = work % spans * GPU_TILE_COLUMNS;
        float sum = job.wide ? sum_tiles(job, start, first, true, tile)
                             : sum_tiles(job, start, first, false, tile);
        if (threadIdx.x >= GPU_TILE_COLUMNS || first + threadIdx.x >= job.dim) continue;
        check_sum(job, job.places[start], sum);
        sum_buffer(job, start)[first + threadIdx.x] = sum;
    }
}

/* An item is a sorted position. */
KERNEL void square_sums(const runs_job &job, uint32_t i)
{
    struct row_format format = {EMBTIER_FLOAT32, job.dim, 4 * job.dim, 4, 0, 0};
    double squares = job.sums[i] ? weights_squares(format, job.sums[i]) : 0;
    if (group_lane() == 0) job.squares_out[job.positions[i]] = squares;
}

#endif
