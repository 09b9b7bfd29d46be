/* What the kernels share: thread groups, the CPU's row arithmetic compiled for them, and finding
 * the row at a place.
 *
 * A kernel is a function of its job and one item of work. A thread group is half a warp, and all of
 * its threads get the same item. */
#ifndef TIERS_GPU_KERNELS_THREAD_GROUP_CUH
#define TIERS_GPU_KERNELS_THREAD_GROUP_CUH

#include "tiers/gpu/jobs.h"

#define KERNEL static __device__ __forceinline__

KERNEL uint32_t group_lane()
{
    return threadIdx.x % GPU_THREAD_GROUP;
}

KERNEL uint32_t group_mask()
{
    return 0xFFFFU << (threadIdx.x & GPU_THREAD_GROUP);
}

/* Returns the value of the group's thread whose lane differs from this one's in those bits. */
KERNEL double group_exchange(double value, int bits)
{
    return __shfl_xor_sync(group_mask(), value, bits);
}

KERNEL void group_barrier()
{
    __syncwarp(group_mask());
}

#define LANES_TARGET __device__
#define LANES_IN_THREAD_GROUPS
#define FOR_COLUMNS(column, dim)                                                                   \
    for (uint32_t column = group_lane(); (column) < (dim); (column) += GPU_THREAD_GROUP)
#define POLICY_INLINE KERNEL
#include "ops/weights.h"

static_assert((int)GPU_THREAD_GROUP == (int)PARTIAL_SUMS,
              "a thread group sums in the order of the CPU");

KERNEL uint32_t slot_count(const gpu_cache &cache)
{
    return cache.sets * GPU_WAYS;
}

KERNEL uint8_t *tags_of_set(const gpu_cache &cache, uint32_t set)
{
    return (uint8_t *)&cache
        .memory[set * (GPU_SET_INDEX_BYTES + (size_t)GPU_WAYS * cache.row_bytes)];
}

KERNEL uint8_t *slot_tag(const gpu_cache &cache, uint32_t slot)
{
    return tags_of_set(cache, slot / GPU_WAYS) + slot % GPU_WAYS;
}

KERNEL gpu_head *slot_head(const gpu_cache &cache, uint32_t slot)
{
    return (gpu_head *)(tags_of_set(cache, slot / GPU_WAYS) + GPU_WAYS) + slot % GPU_WAYS;
}

KERNEL gpu_head *head_at(const gpu_cache &cache, uint32_t place)
{
    uint32_t slots = slot_count(cache);
    return place < slots ? slot_head(cache, place) : &cache.scratch.heads[place - slots];
}

KERNEL char *row_at(const gpu_cache &cache, uint32_t place)
{
    uint32_t slots = slot_count(cache);
    if (place >= slots) return &cache.scratch.rows[(size_t)(place - slots) * cache.row_bytes];
    return (char *)tags_of_set(cache, place / GPU_WAYS) + GPU_SET_INDEX_BYTES +
           (size_t)(place % GPU_WAYS) * cache.row_bytes;
}

/* Returns the bag that holds a position. */
KERNEL uint32_t bag_of(const gpu_bags &bags, uint32_t position)
{
    uint32_t low = 0, high = bags.count - 1;
    while (low < high) {
        uint32_t middle = (low + high + 1) / 2;
        if (bags.offsets[middle] <= position)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

#endif
