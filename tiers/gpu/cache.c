/* The tables' GPU caches as the host sees them: their clocks, and their places in the budget. */
#include <assert.h>
#include <stdlib.h>

#include "tiers/gpu/gpu.h"

struct gpu_use gpu_clock_use(const struct gpu_clock *clock, const struct policy *policy,
                             uint32_t uses)
{
    return (struct gpu_use){clock->tick, uses, policy->half_life * GPU_CACHEFUL_TICKS,
                            clock->tick - clock->ticks[1]};
}

struct gpu_use gpu_clock_advance(struct gpu_clock *clock, uint64_t key_count, uint64_t slots,
                                 const struct policy *policy, uint32_t uses)
{
    uint64_t ticks = key_count * GPU_CACHEFUL_TICKS / max_u64(slots, 1);
    clock->ticks[1] = clock->ticks[0];
    clock->ticks[0] = clock->tick;
    clock->tick += (uint32_t)clamp(ticks, 1, GPU_CACHEFUL_TICKS);
    return gpu_clock_use(clock, policy, uses);
}

uint64_t gpu_set_bytes(uint32_t row_bytes)
{
    return GPU_SET_INDEX_BYTES + GPU_WAYS * round_up(row_bytes, 16);
}

uint64_t gpu_bytes_for_caches(uint64_t budget_bytes, uint64_t min_bytes)
{
    return clamp(min_bytes, budget_bytes - budget_bytes / 8, budget_bytes);
}

size_t gpu_staging_bytes(const struct gpu *gpu)
{
    return clamp(gpu->budget_bytes / 32, MIB / 2, 16 * MIB);
}

static uint64_t bytes_of(const struct gpu_cache *cache, uint64_t sets)
{
    return sets * gpu_set_bytes(cache->row_bytes);
}

void gpu_cache_free(struct gpu *gpu, struct gpu_cache *cache)
{
    gpu->cache_bytes -= bytes_of(cache, cache->sets);
    cache->sets = 0;
}

static void empty_sets(struct gpu *gpu, const struct gpu_cache *cache, uint64_t first, uint64_t end)
{
    if (first < end)
        gpu_do(gpu, fill, cache->memory + bytes_of(cache, first), 0, GPU_SET_INDEX_BYTES,
               end - first, bytes_of(cache, 1));
}

void gpu_cache_empty(struct gpu *gpu, const struct gpu_cache *cache)
{
    empty_sets(gpu, cache, 0, cache->sets);
}

/* ---- Resizing in place ----
 *
 * The old and the new cache may overlap, since the budget need not hold both. But a key's set is
 * its hash times the number of sets, so rows keep their order. A cache that grows or moves up is
 * therefore moved from its end, a chunk at a time, and one that shrinks or moves down from its
 * start. Either way no set is overwritten before it has been copied aside. */

struct mover {
    struct gpu *gpu;
    char *buffer; /* It holds at least one set of any cache. */
    size_t buffer_bytes;
    uint32_t *kept, *host_kept;
};

/* The new address and size must both be no lower than the old ones, or both no higher. A move that
 * keeps the size allocates nothing, so it fails only with the device. */
static void move_cache(const struct mover *mover, const struct gpu_resize *resize, char *memory,
                       uint32_t sets)
{
    struct gpu *gpu = mover->gpu;
    struct gpu_cache from = *resize->cache, to = from, aside = from;
    to.memory = memory;
    to.sets = sets;
    aside.memory = mover->buffer;
    bool resized = sets != from.sets, up = sets > from.sets || memory > from.memory;
    if (gpu->status != EMBTIER_OK || (!resized && memory == from.memory)) return;
    if (resized) gpu_do(gpu, fill, mover->kept, 0, sizeof *mover->kept, 1, 0);
    if (from.sets == 0) gpu_cache_empty(gpu, &to);
    uint64_t chunk = mover->buffer_bytes / bytes_of(&from, 1), emptied_to = up ? sets : 0;
    for (uint64_t done = 0; sets && done < from.sets; done += aside.sets) {
        aside.sets = (uint32_t)min_u64(chunk, from.sets - done);
        uint64_t first = up ? from.sets - done - aside.sets : done, end = first + aside.sets;
        gpu_copy(gpu, gpu_bytes(aside.memory, from.memory + bytes_of(&from, first),
                                bytes_of(&from, aside.sets)));
        if (!resized) {
            gpu_copy(gpu, gpu_bytes(memory + bytes_of(&to, first), aside.memory,
                                    bytes_of(&to, aside.sets)));
            continue;
        }
        /* The chunk's rows reach the new sets as far as this one. */
        uint64_t reach = up ? first * sets / from.sets : divide_up(end * sets, from.sets);
        empty_sets(gpu, &to, up ? reach : emptied_to, up ? emptied_to : reach);
        emptied_to = reach;
        gpu_queue_rehash(gpu, &(struct rehash_job){aside, to, mover->kept},
                         (uint64_t)aside.sets * GPU_WAYS);
    }
    if (resized && *resize->rows) {
        gpu_copy(gpu, gpu_bytes(mover->host_kept, mover->kept, sizeof *mover->kept));
        *resize->rows = gpu_wait(gpu) == EMBTIER_OK ? *mover->host_kept : 0;
    }
    gpu_launch(gpu);
    /* A cache that was left half resized is given up. Its rows were clean. */
    if (resized && gpu->status != EMBTIER_OK) to.sets = (uint32_t)(*resize->rows = 0);
    gpu->cache_bytes += bytes_of(&to, to.sets) - bytes_of(&from, from.sets);
    *resize->cache = to;
}

/* Orders the caches by address, with those that have no memory last. */
static int compare_addresses(const void *a, const void *b)
{
    const struct gpu_cache *x = ((const struct gpu_resize *)a)->cache,
                           *y = ((const struct gpu_resize *)b)->cache;
    if (!x->sets || !y->sets) return !x->sets - !y->sets;
    return (x->memory > y->memory) - (x->memory < y->memory);
}

void gpu_resize_caches(struct gpu *gpu, struct gpu_resize *resizes, size_t count)
{
    qsort(resizes, count, sizeof *resizes, compare_addresses);
    struct mover mover = {gpu, .buffer_bytes = gpu_staging_bytes(gpu)};
    uint64_t total = 0;
    for (const struct gpu_resize *r = resizes; r < resizes + count; r++) {
        total += bytes_of(r->cache, r->sets);
        if (r->cache->sets) mover.buffer_bytes = max_u64(mover.buffer_bytes, bytes_of(r->cache, 1));
    }
    assert(total <= gpu->budget_bytes);
    gpu->scratch_start = max_u64(gpu->scratch_start, total);
    gpu_begin(gpu, gpu->own_stream);
    mover.kept = gpu_alloc(gpu, sizeof *mover.kept);
    mover.host_kept = gpu_alloc_pinned(gpu, sizeof *mover.host_kept);
    mover.buffer = gpu_alloc(gpu, mover.buffer_bytes);

    /* The caches first shrink and close their gaps, and then spread out and grow. */
    char *at = gpu->memory;
    for (const struct gpu_resize *r = resizes; r < resizes + count; r++) {
        uint32_t sets = (uint32_t)min_u64(r->sets, r->cache->sets);
        if (r->cache->sets) move_cache(&mover, r, at, sets);
        at += bytes_of(r->cache, sets);
    }
    at = gpu->memory + total;
    for (size_t r = count; r-- > 0;) {
        at -= bytes_of(resizes[r].cache, resizes[r].sets);
        if (resizes[r].sets) move_cache(&mover, &resizes[r], at, resizes[r].sets);
    }
    if (gpu_end(gpu) == EMBTIER_OK) gpu->scratch_start = total;
}
