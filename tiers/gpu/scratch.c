/* The scratch memory of a call: the end of the budget, and pools of pinned memory. */
#include <stdlib.h>

#include "base/memory.h"
#include "tiers/gpu/gpu.h"

enum { ALIGNMENT = 256, MIN_BLOCK_BYTES = 1 << 18, CALLS_BEFORE_SHRINKING = 256 };

static void pool_free_blocks(struct gpu_scratch *pool)
{
    for (size_t b = 0; b < pool->block_count; b++) gpu_driver.release(true, pool->blocks[b].memory);
    free(pool->blocks);
    *pool = (struct gpu_scratch){.usual_bytes = pool->call_bytes};
}

void gpu_scratch_free(struct gpu *gpu)
{
    for (size_t p = 0; p < GPU_POOLS; p++) pool_free_blocks(&gpu->pools[p]);
}

/* If a call needed several blocks they are freed, and the next call gets one block of their total
 * size. A block that has long been too large is freed too. */
void gpu_scratch_reset(struct gpu *gpu)
{
    for (struct gpu_scratch *pool = gpu->pools; pool < gpu->pools + GPU_POOLS; pool++) {
        bool small =
            pool->block_count == 1 && pool->blocks->bytes > 4 * pool->call_bytes + 16 * MIB;
        pool->small_calls = small ? pool->small_calls + 1 : 0;
        if (gpu->status == EMBTIER_NO_MEMORY) pool->call_bytes = 0;
        if (pool->block_count > 1 || pool->small_calls == CALLS_BEFORE_SHRINKING ||
            gpu->status == EMBTIER_NO_MEMORY) {
            gpu_wait(gpu);
            pool_free_blocks(pool);
        }
        pool->used_bytes = pool->call_bytes = 0;
    }
}

static embtier_status pool_grow(struct gpu_scratch *pool, size_t bytes)
{
    bytes = max_u64(max_u64(bytes, pool->usual_bytes + pool->usual_bytes / 8), MIN_BLOCK_BYTES);
    pool->usual_bytes = 0;
    void *memory = NULL;
    int error = gpu_driver.allocate(true, bytes, &memory);
    if (error)
        return fail(EMBTIER_NO_MEMORY,
                    "this call needs %s more of pinned host memory, and cannot have it (%s); split "
                    "the call, or lower dram",
                    size_text(bytes).text, gpu_driver.describe(error));
    struct gpu_block *block = ARRAY_ADD(pool->blocks, pool->block_count);
    if (!block) {
        gpu_driver.release(true, memory);
        return fail_memory();
    }
    *block = (struct gpu_block){memory, bytes};
    pool->used_bytes = 0;
    return EMBTIER_OK;
}

void *gpu_alloc_from(struct gpu *gpu, enum gpu_pool which, size_t bytes)
{
    struct gpu_scratch *pool = &gpu->pools[which];
    bytes = round_up(max_u64(bytes, 1), ALIGNMENT);
    if (gpu->status != EMBTIER_OK) return NULL;
    bool fits =
        pool->block_count && pool->used_bytes + bytes <= pool->blocks[pool->block_count - 1].bytes;
    if (!fits && !gpu_keep(gpu, pool_grow(pool, bytes))) return NULL;
    pool->used_bytes += bytes;
    pool->call_bytes += bytes;
    return pool->blocks[pool->block_count - 1].memory + pool->used_bytes - bytes;
}

void *gpu_alloc(struct gpu *gpu, size_t bytes)
{
    if (gpu->status != EMBTIER_OK) return NULL;
    uint64_t start = round_up(gpu->scratch_end, ALIGNMENT);
    if (start + max_u64(bytes, 1) > gpu->budget_bytes)
        return gpu_alloc_from(gpu, GPU_POOL_SPILL, bytes);
    gpu->scratch_end = start + bytes;
    return gpu->memory + start;
}

void *gpu_alloc_pinned(struct gpu *gpu, size_t bytes)
{
    return gpu_alloc_from(gpu, GPU_POOL_HOST, bytes);
}

void *gpu_alloc_filled(struct gpu *gpu, int byte, size_t bytes)
{
    void *memory = gpu_alloc(gpu, bytes);
    if (bytes) gpu_do(gpu, fill, memory, byte, bytes, 1, bytes);
    return memory;
}
