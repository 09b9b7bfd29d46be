/* One store's GPU, as the host sees it. This module owns the device's memory, which is one
 * allocation: the tables' caches, and after them the scratch of a call. engine/gpu decides what
 * runs there.
 *
 * The caller must ensure that one call at a time runs between gpu_begin and gpu_end; this module
 * takes no lock. A call's first failure is sticky and its later steps do nothing, so a sequence of
 * steps needs only one check, at gpu_wait.
 *
 * A call may end with its kernels still queued. These rules make that safe:
 *
 *   Q1  A call's work follows the last call's on the device, whatever their streams.
 *   Q2  Every call waits at least once. So only the last call can still be running.
 *   Q3  The only host memory that it may still read is its jobs, and calls take turns with two
 *       pools for those. */
#ifndef TIERS_GPU_GPU_H
#define TIERS_GPU_GPU_H

#include "base/bits.h"
#include "base/error.h"
#include "policy/policy.h"
#include "tiers/gpu/driver.h"

/* A bump allocator of pinned memory. Its blocks are kept between calls, because allocating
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

/* The pools of pinned memory: for the host, for device scratch that the budget has no room for, and
 * the two for jobs. */
enum gpu_pool { GPU_POOL_HOST, GPU_POOL_SPILL, GPU_POOL_JOBS, GPU_POOLS = GPU_POOL_JOBS + 2 };

/* One kernel's jobs since its last launch. */
struct gpu_queue {
    char *jobs;
    struct gpu_span *spans;
    size_t capacity;
    uint64_t blocks;
    struct gpu_grid grid; /* Its pointers are NULL until the jobs are uploaded. */
};

struct gpu {
    int device;
    void *own_stream, *stream;
    void *last_call; /* The event at the end of the last call's work. */
    struct gpu_context callers_context;
    char *memory;
    uint64_t budget_bytes;
    _Atomic uint64_t cache_bytes;
    /* Offsets in memory. Scratch starts after the last cache. */
    uint64_t scratch_start, scratch_end;
    struct gpu_scratch pools[GPU_POOLS];
    struct gpu_queue queues[GPU_KERNEL_COUNT];
    uint64_t calls;
    bool must_wait;        /* The call has not waited since it began, or since it queued a copy. */
    embtier_status status; /* The current call's status. */
    /* Set once CUDA fails. The rows on the device may be lost, so every later call fails too. */
    struct failure failure;
};

/* Returns this thread's current device, or 0 if it has none or there is no GPU. */
int gpu_current_device(void);
/* The device may be EMBTIER_CURRENT_GPU. Call gpu_close even if gpu_open fails. */
embtier_status gpu_open(struct gpu *gpu, int device, uint64_t budget_bytes);
void gpu_close(struct gpu *gpu);

/* Begins a call whose work is queued on that CUDA stream. */
void gpu_begin(struct gpu *gpu, void *stream);
/* Launches the queued jobs, waits for the stream, and returns the call's status. */
embtier_status gpu_wait(struct gpu *gpu);
/* Launches the queued jobs, releases the call's scratch, and returns the call's status. It waits
 * only if Q2 or Q3 needs that, or if the call has failed. */
embtier_status gpu_end(struct gpu *gpu);
/* Makes status the call's, unless it has already failed. Returns whether it is still good. */
bool gpu_keep(struct gpu *gpu, embtier_status status);
/* Fails the call if error, which the driver returned, is not 0. */
void gpu_check(struct gpu *gpu, int error);

/* Queues a driver call on the call's stream, unless the call has failed. It runs before any jobs
 * that are not launched yet. */
#define gpu_do(gpu, call, ...)                                                                     \
    ((gpu)->status == EMBTIER_OK ? gpu_check(gpu, gpu_driver.call(__VA_ARGS__, (gpu)->stream))     \
                                 : (void)0)

/* Launches the queued jobs, and then queues the copy. */
void gpu_copy(struct gpu *gpu, struct gpu_copy copy);
/* These queue a copy into new scratch memory. An upload launches no jobs. A download may be read
 * after gpu_wait. */
void *gpu_upload(struct gpu *gpu, const void *from, size_t bytes);
void *gpu_upload_rows(struct gpu *gpu, const void *from, size_t width, size_t rows, size_t pitch);
void *gpu_download(struct gpu *gpu, const void *from, size_t bytes);

/* The two checks and gpu_copy_now need no gpu_begin, and may run beside a call. gpu_copy_now waits
 * for its copy. */
embtier_status gpu_check_stream(const struct gpu *gpu, void *stream);
embtier_status gpu_check_array(const struct gpu *gpu, const char *name, const void *array);
embtier_status gpu_copy_now(const struct gpu *gpu, struct gpu_copy copy, void *stream);

/* ---- scratch.c: a call's memory ---- */

/* Each returns scratch memory aligned to 256 bytes, or NULL once the call has failed. gpu_alloc
 * takes it from the budget or, if that has no room, from pinned memory, which kernels reach over
 * the bus. */
void *gpu_alloc(struct gpu *gpu, size_t bytes);
void *gpu_alloc_filled(struct gpu *gpu, int byte, size_t bytes);
void *gpu_alloc_pinned(struct gpu *gpu, size_t bytes);
void *gpu_alloc_from(struct gpu *gpu, enum gpu_pool which, size_t bytes);
/* Makes the call's scratch free for the next call. It waits before it frees a block. */
void gpu_scratch_reset(struct gpu *gpu);
void gpu_scratch_free(struct gpu *gpu);

/* ---- queue.c: jobs, gathered so that each kernel is launched once for all tables ---- */

void gpu_queue_job(struct gpu *gpu, enum gpu_kernel kernel, const void *job, uint64_t items);
/* Defines gpu_queue_NAME for each kernel, which copies a job of that many items into its queue. */
#define GPU_QUEUE(name, type, threads)                                                             \
    static inline void gpu_queue_##name(struct gpu *gpu, const struct type *job, uint64_t items)   \
    {                                                                                              \
        gpu_queue_job(gpu, GPU_KERNEL_##name, job, items);                                         \
    }
GPU_KERNELS(GPU_QUEUE)
#undef GPU_QUEUE
/* Queues a job for the kernel of its step's optimizer. */
void gpu_queue_step(struct gpu *gpu, struct step_job job, uint64_t items);
/* Uploads the queued jobs in one copy. If no more are queued, their launch needs no memory. */
void gpu_upload_jobs(struct gpu *gpu);
/* Launches each kernel that has jobs, in the order of GPU_KERNELS. A failed call's are dropped. */
void gpu_launch(struct gpu *gpu);

/* ---- cache.c: a table's share of the budget ---- */

struct gpu_clock {
    /* The current tick, and those of the two lookups or prefetches before. */
    uint32_t tick, ticks[2];
};

/* Returns how a call that does not move the clock ranks rows. */
struct gpu_use gpu_clock_use(const struct gpu_clock *clock, const struct policy *policy,
                             uint32_t uses);
/* Advances the clock for a lookup or a prefetch; no other call moves it. The result protects the
 * rows that the two previous ones used. */
struct gpu_use gpu_clock_advance(struct gpu_clock *clock, uint64_t key_count, uint64_t slots,
                                 const struct policy *policy, uint32_t uses);

/* Returns the device memory that one set of a cache takes. */
uint64_t gpu_set_bytes(uint32_t row_bytes);
/* Returns the part of a budget that the caches may take. The rest is kept for scratch, unless the
 * tables' batches need min_bytes. */
uint64_t gpu_bytes_for_caches(uint64_t budget_bytes, uint64_t min_bytes);
/* Returns a good size for a buffer through which rows move. It holds any one row. */
size_t gpu_staging_bytes(const struct gpu *gpu);

/* Gives up a cache's memory and rows. It needs no call. */
void gpu_cache_free(struct gpu *gpu, struct gpu_cache *cache);
/* Must run within a call. */
void gpu_cache_empty(struct gpu *gpu, const struct gpu_cache *cache);

/* A cache, and the size that it is to have. */
struct gpu_resize {
    struct gpu_cache *cache;
    uint32_t sets;
    uint64_t *rows; /* Its count of rows, which is corrected if some are dropped. */
};

/* Makes a call of its own, which lays all caches out anew. They keep their rows, except where a set
 * overflows, so a cache whose size changes must have no dirty row. The list must have every cache
 * with memory, and is reordered. After a failure each cache is valid, but may not have its size. */
void gpu_resize_caches(struct gpu *gpu, struct gpu_resize *resizes, size_t count);

#endif
