/* The kernels of a lookup, once every key has a place. */
#ifndef TIERS_GPU_KERNELS_READ_CUH
#define TIERS_GPU_KERNELS_READ_CUH

#include "tiers/gpu/kernels/thread_group.cuh"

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
    if (job.format.type >= EMBTIER_INT32)
        fill_plain(job.format, job.initializer.value, row);
    else if (job.format.type != EMBTIER_FLOAT32)
        fill_narrow(job.format, &from, row);
    else
        for (uint32_t column = 0; column < job.format.dim; column++)
            ((float *)row)[column] = source_load(&from, column, job.format.dim);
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

KERNEL float value_at(const read_job &job, size_t i, const void *row, uint32_t column)
{
    float value = weights_load(job.format, row, column);
    return job.norm_factors ? job.norm_factors[i] * value : value;
}

/* An item is one lane of an output row. */
KERNEL void gather(const read_job &job, uint64_t item)
{
    uint32_t i = item >> job.lane_bits, lanes = 1U << job.lane_bits;
    const void *row = job.rows[i];
    for (uint32_t column = item & (lanes - 1); column < job.format.dim; column += lanes)
        job.out[i * job.stride + column] = value_at(job, i, row, column);
}

/* An item is one lane of an output row, which is copied unchanged in aligned pieces of 16 bytes. */
KERNEL void gather_quads(const read_job &job, uint64_t item)
{
    uint32_t i = item >> job.lane_bits, lanes = 1U << job.lane_bits;
    const uint4 *row = (const uint4 *)job.rows[i];
    uint4 *out = (uint4 *)&job.out[i * job.stride];
    for (uint32_t quad = item & (lanes - 1); quad < job.format.dim / 4; quad += lanes)
        out[quad] = row[quad];
}

/* An item is one lane of a bag's output row. */
KERNEL void pool(const read_job &job, uint64_t item)
{
    uint32_t b = item >> job.lane_bits, lanes = 1U << job.lane_bits;
    bag own = bag_number(job.bags, b);
    for (uint32_t column = item & (lanes - 1); column < job.format.dim; column += lanes) {
        float sum = -0.0F;
        for (size_t i = own.begin; i < own.end; i++)
            if (job.rows[i]) sum += weight_at(own, i) * value_at(job, i, job.rows[i], column);
        job.out[b * job.stride + column] = over_divisor(sum, job.divisors[b]);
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
