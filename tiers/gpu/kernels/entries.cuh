/* The entry of each kernel, which finds its block's job and its thread's item. */
#ifndef TIERS_GPU_KERNELS_ENTRIES_CUH
#define TIERS_GPU_KERNELS_ENTRIES_CUH

#include "tiers/gpu/kernels/index.cuh"
#include "tiers/gpu/kernels/sum.cuh"
#include "tiers/gpu/kernels/train.cuh"

/* Returns the number of the job that this block belongs to. */
KERNEL uint32_t job_of_block(const gpu_grid &grid)
{
    uint32_t low = 0, high = grid.job_count - 1;
    while (low < high) {
        uint32_t middle = (low + high + 1) / 2;
        if (grid.spans[middle].first_block <= blockIdx.x)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

/* The job is copied so that its fields stay in registers, whatever the kernel stores. The simulated
 * GPU has no registers, and defines JOB_OF to spare the copy. */
#ifndef JOB_OF
#define JOB_OF(type) const type
#endif
/* A kernel whose item is a whole block holds many loads in flight, and may have all the registers.
 */
#define ENTRY(name, type, threads)                                                                 \
    static __global__ void __launch_bounds__(GPU_BLOCK, (threads) == GPU_BLOCK ? 1 : 2)            \
        name##_entry(const gpu_grid grid)                                                          \
    {                                                                                              \
        uint32_t number = job_of_block(grid);                                                      \
        gpu_span span = grid.spans[number];                                                        \
        uint64_t item = ((blockIdx.x - span.first_block) * GPU_BLOCK + threadIdx.x) / (threads);   \
        if (item >= span.items) return;                                                            \
        JOB_OF(type) job = ((const type *)&grid.jobs[0])[number];                                  \
        name(job, item);                                                                           \
    }
GPU_KERNELS(ENTRY)
#define OPTIMIZER(kind, name, first_pass) ENTRY(name##_step, step_job, GPU_THREAD_GROUP)
#include "ops/optimizers.def"

static void (*const entries[GPU_KERNEL_COUNT])(gpu_grid) = {
#define ADDRESS(name, type, threads) name##_entry,
    GPU_KERNELS(ADDRESS)
#define OPTIMIZER(kind, name, first_pass) name##_step_entry,
#include "ops/optimizers.def"
};

#endif
