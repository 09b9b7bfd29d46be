/* One store's GPU, as the host sees it. This module owns the device's memory budget, each table's
 * cache allocation and the scratch memory of a call. engine/gpu decides what runs there.
 *
 * The caller must ensure that one call at a time runs between gpu_begin and gpu_end; this module
 * takes no lock. A call's first failure is sticky and its later steps do nothing, so a sequence of
 * steps needs only one check, at gpu_wait. */
#ifndef TIERS_GPU_GPU_H
#define TIERS_GPU_GPU_H

#include "base/bits.h"
#include "base/error.h"
#include "policy/policy.h"
#include "tiers/gpu/driver.h"

/* A bump allocator for one call's memory. Its blocks are kept between calls, because allocating
 * them stalls the device. */
struct gpu_scratch {
    struct gpu_block {
        char *memory;
        size_t bytes;
    } * blocks;
    size_t block_count, used_bytes; /* used_bytes counts within the last block. */
    size_t call_bytes, usual_bytes; /* This call's total, and the size to give the next block. */
    uint32_t small_calls;           /* Consecutive calls that used little of the block. */
};

struct gpu {
    int device;
    void *own_stream, *stream, *callers_context;
    char *staging_buffer, *pinned_staging_buffer; /* Scratch that a call's write-backs share. */
    uint64_t budget_bytes;
    _Atomic uint64_t cache_bytes;
    /* The budget that no cache uses, held so that no other program takes it. */
    void *reserved_memory;
    struct gpu_scratch scratch[2]; /* Device memory, then pinned host memory. */
    embtier_status status;         /* The current call's status. */
    /* Set once CUDA fails. The rows on the device may be lost, so every later call fails too. */
    struct failure failure;
};

/* Call gpu_close even if gpu_open fails. */
embtier_status gpu_open(struct gpu *gpu, int device, uint64_t budget_bytes);
void gpu_close(struct gpu *gpu);

/* Begins a call whose work is queued on that CUDA stream. */
void gpu_begin(struct gpu *gpu, void *stream);
/* Waits for the stream, and returns the call's status. */
embtier_status gpu_wait(struct gpu *gpu);
/* Waits for the stream, releases the call's scratch, and returns the call's status. */
embtier_status gpu_end(struct gpu *gpu);
/* Makes status the call's, unless it has already failed. Returns whether it is still good. */
bool gpu_keep(struct gpu *gpu, embtier_status status);
/* Fails the call if error, which the driver returned, is not 0. */
void gpu_check(struct gpu *gpu, int error);

/* Queues a driver call on the call's stream, unless the call has failed. */
#define gpu_do(gpu, call, ...)                                                                     \
    ((gpu)->status == EMBTIER_OK ? gpu_check(gpu, gpu_driver.call(__VA_ARGS__, (gpu)->stream))     \
                                 : (void)0)

/* Each returns scratch memory aligned to 256 bytes, or NULL once the call has failed. */
void *gpu_alloc(struct gpu *gpu, size_t bytes);
void *gpu_alloc_pinned(struct gpu *gpu, size_t bytes);
void *gpu_alloc_filled(struct gpu *gpu, int byte, size_t bytes);
void gpu_copy(struct gpu *gpu, struct gpu_copy copy);
/* Both queue a copy into new scratch memory. A download may be read after gpu_wait. */
void *gpu_upload(struct gpu *gpu, const void *from, size_t bytes);
void *gpu_download(struct gpu *gpu, const void *from, size_t bytes);

/* The two checks and gpu_copy_now need no gpu_begin, and may run beside a call. gpu_copy_now waits
 * for its copy. */
embtier_status gpu_check_stream(const struct gpu *gpu, void *stream);
embtier_status gpu_check_array(const struct gpu *gpu, const char *name, const void *array);
embtier_status gpu_copy_now(const struct gpu *gpu, struct gpu_copy copy, void *stream);

/* ---- cache.c: a table's share of the budget ---- */

struct gpu_clock {
    /* The current tick, and those of the two lookups or prefetches before. */
    uint32_t tick, ticks[2];
};

/* Advances the clock for a lookup or a prefetch; no other call moves it. The result protects the
 * rows that the two previous ones used. */
struct gpu_use gpu_clock_advance(struct gpu_clock *clock, uint64_t key_count, uint64_t slots,
                                 const struct policy *policy, uint32_t uses);

/* Returns the device memory that one set of a cache takes. */
uint64_t gpu_set_bytes(uint32_t row_bytes);
/* The remaining functions must run within a call. gpu_cache_free works even if the call has
 * failed. */
void gpu_cache_free(struct gpu *gpu, struct gpu_cache *cache);
/* Allocates that many empty sets for a cache that has none. */
void gpu_cache_make(struct gpu *gpu, struct gpu_cache *cache, uint32_t sets);
void gpu_cache_empty(struct gpu *gpu, const struct gpu_cache *cache);
/* Reserves again the budget that no cache uses. Call it after gpu_cache_free or gpu_cache_make,
 * which release the reservation. */
void gpu_reserve_memory(struct gpu *gpu);

#endif
