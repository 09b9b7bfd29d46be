/* The kernels of a lookup, once every key has a place. */
#ifndef TIERS_GPU_KERNELS_READ_CUH
#define TIERS_GPU_KERNELS_READ_CUH

#include "tiers/gpu/kernels/quads.cuh"

#include "ops/bag.h"
#include "ops/fill_row.h"

KERNEL bag bag_number(const gpu_bags &bags, uint32_t b)
{
    return {bags.weights, (size_t)bags.offsets[b], (size_t)bags.offsets[b + 1]};
}

/* An item is an offset. */
KERNEL void check_offsets(const read_job &job, uint32_t b)
{
    const gpu_bags &bags = job.bags;
    int64_t offset = bags.offsets[b];
    if ((b == 0 ? offset != 0 : offset < bags.offsets[b - 1]) ||
        (b == bags.count && offset != bags.key_count))
        atomicExch(&job.tally->bad_offsets, 1U);
}

/* An item is a distinct miss. */
KERNEL void initialize(const initialize_job &job, uint32_t i)
{
    const gpu_head &head = job.cache.scratch.heads[i];
    if (head.state != GPU_ABSENT) return;
    char *row = row_at(job.cache, slot_count(job.cache) + i);
    source from = source_of(&job.initializer);
    from.state = row_state(job.seed, head.key);
    uint32_t dim = job.format.dim;
    if (job.format.type == EMBTIER_FLOAT32)
        FOR_COLUMNS (column, dim) ((float *)row)[column] = source_load(&from, column, dim);
    else if (group_lane() == 0 && job.format.type >= EMBTIER_INT32)
        fill_plain(job.format, job.initializer.value, row);
    else if (group_lane() == 0)
        fill_narrow(job.format, &from, row);
    float *state = (float *)(row + job.format.stored_bytes);
    FOR_COLUMNS (column, job.state_floats) state[column] = column < dim ? job.first_state : 0;
}

/* An item is a position, which gets a pointer to its row. Padding in a bag gets NULL. */
KERNEL void point(const read_job &job, uint32_t i)
{
    uint32_t place = job.places[i];
    bool padding = place == PLACE_PADDING;
    bool found = place < slot_count(job.cache) ||
                 (!padding && head_at(job.cache, place)->state != GPU_ABSENT);
    if (padding && job.bags.offsets)
        job.rows[i] = nullptr;
    else if (padding || (!found && job.absent_as_zeros))
        job.rows[i] = &job.zero_row[0];
    else
        job.rows[i] = row_at(job.cache, place);
    if (job.found_out) job.found_out[i] = found;
}

/* An item is a position. */
KERNEL void find_norm_factors(const read_job &job, uint32_t i)
{
    if (!job.rows[i]) return;
    float factor = max_norm_factor(job.format, job.rows[i], job.max_norm);
    if (group_lane() == 0) job.norm_factors[i] = factor;
}

/* An item is a bag. */
KERNEL void find_divisors(const read_job &job, uint32_t b)
{
    job.divisors[b] = bag_divisor(bag_number(job.bags, b), job.rows, job.bags.combiner);
}

/* Returns whether the output's rows are whole, aligned quads. */
KERNEL bool output_is_wide(const read_job &job)
{
    return (job.format.dim | job.stride) % 4 == 0 && (uintptr_t)&job.out[0] % 16 == 0;
}

/* Loops over the first columns of the quads that one lane of a row takes. */
#define FOR_QUADS(column, item, lane_bits, dim)                                                    \
    for (uint32_t column = 4 * ((uint32_t)(item) & ((1U << (lane_bits)) - 1)); (column) < (dim);   \
         (column) += 4U << (lane_bits))

/* An item is one lane of an output row. Without max_norm, float32 values are copied bit for bit. */
KERNEL void gather(const read_job &job, uint64_t item)
{
    uint32_t i = item >> job.lane_bits;
    const void *row = job.rows[i];
    FOR_QUADS (column, item, job.lane_bits, job.format.dim) {
        quad value = weights_quad(job.format, row, column);
        if (job.norm_factors)
            UNROLLED (c, 4) value.at[c] = job.norm_factors[i] * value.at[c];
        caller_store(&job.out[i * job.stride], column, job.format.dim, output_is_wide(job), value);
    }
}

/* Sums one quad of a bag's rows in order. Several rows are loaded before any is added, so that
 * their loads overlap. */
KERNEL quad sum_bag(const read_job &job, struct row_format format, bag own, uint32_t column)
{
    enum { AT_ONCE = 4 };
    quad sum = quad_all(-0.0F);
    for (size_t first = own.begin; first < own.end; first += AT_ONCE) {
        const void *rows[AT_ONCE];
        quad values[AT_ONCE];
        UNROLLED (r, AT_ONCE) rows[r] = first + r < own.end ? job.rows[first + r] : nullptr;
        UNROLLED (r, AT_ONCE) values[r] = rows[r] ? weights_quad(format, rows[r], column) : quad{};
        UNROLLED (r, AT_ONCE) {
            if (!rows[r]) continue;
            float weight = weight_at(own, first + r);
            float factor = job.norm_factors ? job.norm_factors[first + r] : 1;
            UNROLLED (c, 4) sum.at[c] += weight * (factor * values[r].at[c]);
        }
    }
    return sum;
}

/* An item is one lane of a bag's output row. */
KERNEL void pool(const read_job &job, uint64_t item)
{
    uint32_t b = item >> job.lane_bits;
    bag own = bag_number(job.bags, b);
    FOR_QUADS (column, item, job.lane_bits, job.format.dim) {
        quad sum = job.format.type == EMBTIER_FLOAT32
                       ? sum_bag(job, format_as(job.format, EMBTIER_FLOAT32), own, column)
                       : sum_bag(job, job.format, own, column);
        UNROLLED (c, 4) sum.at[c] = over_divisor(sum.at[c], job.divisors[b]);
        caller_store(&job.out[b * job.stride], column, job.format.dim, output_is_wide(job), sum);
    }
}

/* An item is a position. */
KERNEL void find_dots(const read_job &job, uint32_t i)
{
    float dot = 0;
    if (job.rows[i])
        dot = row_dot(job.format, job.rows[i], job.norm_factors ? job.norm_factors[i] : 1,
                      &job.gradients[bag_of(job.bags, i) * job.stride]);
    if (group_lane() == 0) job.out[i] = dot;
}

/* An item is a bag. */
KERNEL void finish_dots(const read_job &job, uint32_t b)
{
    bag_weight_gradients(bag_number(job.bags, b), job.rows, job.bags.combiner, job.out);
}

#endif
