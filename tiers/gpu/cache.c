/* A table's GPU cache as the host sees it: its clock, and one allocation of rows, heads and
 * tags. */
#include "tiers/gpu/gpu.h"

struct gpu_use gpu_clock_advance(struct gpu_clock *clock, uint64_t key_count, uint64_t slots,
                                 const struct policy *policy, uint32_t uses)
{
    uint64_t ticks = key_count * GPU_CACHEFUL_TICKS / max_u64(slots, 1);
    clock->ticks[1] = clock->ticks[0];
    clock->ticks[0] = clock->tick;
    clock->tick += (uint32_t)clamp(ticks, 1, GPU_CACHEFUL_TICKS);
    return (struct gpu_use){clock->tick, uses, policy->half_life * GPU_CACHEFUL_TICKS,
                            clock->tick - clock->ticks[1]};
}

uint64_t gpu_set_bytes(uint32_t row_bytes)
{
    return GPU_WAYS * (1 + sizeof(struct gpu_head) + round_up(row_bytes, 16));
}

static void release_reserved_memory(struct gpu *gpu)
{
    if (gpu->reserved_memory) gpu_driver.release(false, gpu->reserved_memory);
    gpu->reserved_memory = NULL;
}

void gpu_cache_free(struct gpu *gpu, struct gpu_cache *cache)
{
    if (cache->sets == 0) return;
    gpu_wait(gpu);
    release_reserved_memory(gpu);
    gpu_driver.release(false, cache->slots.rows);
    gpu->cache_bytes -= cache->sets * gpu_set_bytes(cache->row_bytes);
    cache->sets = 0;
}

void gpu_cache_empty(struct gpu *gpu, const struct gpu_cache *cache)
{
    size_t bytes = (size_t)cache->sets * GPU_WAYS * (sizeof(struct gpu_head) + 1);
    if (bytes) gpu_do(gpu, fill, cache->slots.heads, 0, bytes);
}

void gpu_cache_make(struct gpu *gpu, struct gpu_cache *cache, uint32_t sets)
{
    if (gpu->status != EMBTIER_OK || sets == 0) return;
    release_reserved_memory(gpu);
    size_t slots = (size_t)sets * GPU_WAYS, bytes = sets * gpu_set_bytes(cache->row_bytes);
    void *memory = NULL;
    int error = gpu_driver.allocate(false, bytes, &memory);
    if (error) {
        gpu->status =
            fail(EMBTIER_NO_MEMORY,
                 "GPU %d no longer has %s of the budget (%s); lower gpu, or stop what else uses it",
                 gpu->device, size_text(bytes).text, gpu_driver.describe(error));
        return;
    }
    gpu->cache_bytes += bytes;
    cache->sets = sets;
    cache->slots.rows = memory;
    cache->slots.heads = (struct gpu_head *)(cache->slots.rows + slots * cache->row_bytes);
    cache->tags = (uint8_t *)(cache->slots.heads + slots);
    gpu_cache_empty(gpu, cache);
}

/* A failure is ignored here. If another program took the memory, the next cache to grow reports
 * it. */
void gpu_reserve_memory(struct gpu *gpu)
{
    void *memory = NULL;
    if (!gpu->reserved_memory && gpu->cache_bytes < gpu->budget_bytes &&
        gpu_driver.allocate(false, gpu->budget_bytes - gpu->cache_bytes, &memory) == 0)
        gpu->reserved_memory = memory;
}
