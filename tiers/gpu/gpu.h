/* One store's GPU: its budget, the scratch of a call, and work on that call's stream.
 *
 * One call at a time runs between gpu_begin and gpu_end. As with a stream of bytes, its first
 * failure sticks and the later steps do nothing, so a run of them needs one check, at gpu_wait. */
#ifndef TIERS_GPU_GPU_H
#define TIERS_GPU_GPU_H

#include "base/bits.h"
#include "base/error.h"
#include "policy/policy.h"
#include "tiers/gpu/driver.h"

/* Memory that lasts for one call. It is kept between calls, since getting it stalls the device. */
struct gpu_scratch {
    struct gpu_block {
        char *memory;
        size_t bytes;
    } * blocks;
    size_t block_count, used_bytes; /* Of the last block. */
    size_t call_bytes, usual_bytes;
    uint32_t small_calls;
};

struct gpu {
    int device;
    void *own_stream, *stream, *callers_context;
    char *staging_buffer,
        *pinned_staging_buffer; /* Scratch that all of a call's write-backs share. */
    uint64_t budget_bytes;
    _Atomic uint64_t cache_bytes;
    void *reserved_memory; /* The rest of the budget, held so that no other program takes it. */
    struct gpu_scratch scratch[2]; /* On the device, and pinned. */
    embtier_status status;         /* Of the call. */
    /* CUDA failed, so the rows on the device may be lost, and every later call fails too. */
    struct failure failure;
};

/* On failure, too, it needs gpu_close. */
embtier_status gpu_open(struct gpu *gpu, int device, uint64_t budget_bytes);
void gpu_close(struct gpu *gpu);

void gpu_begin(struct gpu *gpu, void *stream);
/* Wait for the stream, and give the call's status. */
embtier_status gpu_wait(struct gpu *gpu);
/* The same, and take the scratch back. */
embtier_status gpu_end(struct gpu *gpu);
/* Make status the call's, unless it has failed already. Gives whether it is still good. */
bool gpu_keep(struct gpu *gpu, embtier_status status);
/* The same for what the driver gave. */
void gpu_check(struct gpu *gpu, int error);

#define gpu_do(gpu, call, ...)                                                                     \
    ((gpu)->status == EMBTIER_OK ? gpu_check(gpu, gpu_driver.call(__VA_ARGS__, (gpu)->stream))     \
                                 : (void)0)

/* Scratch, aligned to 256 bytes. NULL once the call has failed. */
void *gpu_alloc(struct gpu *gpu, size_t bytes);
void *gpu_alloc_pinned(struct gpu *gpu, size_t bytes);
void *gpu_alloc_filled(struct gpu *gpu, int byte, size_t bytes);
void gpu_copy(struct gpu *gpu, struct gpu_copy copy);
/* Copies into new scratch. That on the host is there after gpu_wait. */
void *gpu_upload(struct gpu *gpu, const void *from, size_t bytes);
void *gpu_download(struct gpu *gpu, const void *from, size_t bytes);

/* These three need no call, and may run beside one. The copy is over when it returns. */
embtier_status gpu_check_stream(const struct gpu *gpu, void *stream);
embtier_status gpu_check_array(const struct gpu *gpu, const char *name, const void *array);
embtier_status gpu_copy_now(const struct gpu *gpu, struct gpu_copy copy, void *stream);

/* ---- cache.c: a table's share of the budget ---- */

struct gpu_clock {
    uint32_t tick, ticks[2]; /* Now, and of the two lookups or prefetches before. */
};

/* Only lookups and prefetches move the clock, and they spare the rows of the two before them. */
struct gpu_use gpu_clock_advance(struct gpu_clock *clock, uint64_t key_count, uint64_t slots,
                                 const struct policy *policy, uint32_t uses);

uint64_t gpu_set_bytes(uint32_t row_bytes);
/* These work within a call. The first frees the cache, even if the call has failed. */
void gpu_cache_free(struct gpu *gpu, struct gpu_cache *cache);
/* Give a cache that has none that many sets. */
void gpu_cache_make(struct gpu *gpu, struct gpu_cache *cache, uint32_t sets);
void gpu_cache_empty(struct gpu *gpu, const struct gpu_cache *cache);
/* After the first two: take back the part of the budget that no cache has. */
void gpu_reserve_memory(struct gpu *gpu);

#endif
