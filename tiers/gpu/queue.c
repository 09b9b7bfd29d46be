/* Gathering the jobs of each kernel, and launching them together. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "tiers/gpu/gpu.h"

static const struct {
    size_t job_bytes;
    uint32_t threads;
} kernels[GPU_KERNEL_COUNT] = {
#define SHAPE(name, type, threads) {sizeof(struct type), threads},
    GPU_KERNELS(SHAPE)
#define OPTIMIZER(kind, name, first_pass) {sizeof(struct step_job), GPU_THREAD_GROUP},
#include "ops/optimizers.def"
};

static bool queue_grow(struct gpu_queue *queue, size_t job_bytes)
{
    size_t capacity = max_u64(2 * queue->capacity, 8);
    char *jobs = realloc(queue->jobs, capacity * job_bytes);
    if (!jobs) return false;
    queue->jobs = jobs;
    struct gpu_span *spans = realloc(queue->spans, capacity * sizeof *spans);
    if (!spans) return false;
    queue->spans = spans;
    queue->capacity = capacity;
    return true;
}

void gpu_queue_job(struct gpu *gpu, enum gpu_kernel kernel, const void *job, uint64_t items)
{
    struct gpu_queue *queue = &gpu->queues[kernel];
    size_t job_bytes = kernels[kernel].job_bytes, count = queue->grid.job_count;
    if (items == 0 || gpu->status != EMBTIER_OK) return;
    assert(!queue->grid.jobs && "uploaded jobs are launched before more are queued");
    if (count == queue->capacity && !queue_grow(queue, job_bytes)) {
        gpu_keep(gpu, fail_memory());
        return;
    }
    memcpy(queue->jobs + count * job_bytes, job, job_bytes);
    queue->spans[queue->grid.job_count++] = (struct gpu_span){items, queue->blocks};
    queue->blocks += divide_up(items * kernels[kernel].threads, GPU_BLOCK);
}

void gpu_queue_step(struct gpu *gpu, struct step_job job, uint64_t items)
{
    gpu_driver.prepare(&job);
    gpu_queue_job(gpu, (enum gpu_kernel)(GPU_FIRST_OPTIMIZER + job.step.optimizer->kind), &job,
                  items);
}

/* Returns how many of a queue's jobs are still to be uploaded. */
static size_t jobs_to_upload(const struct gpu_queue *queue)
{
    return queue->grid.jobs ? 0 : queue->grid.job_count;
}

void gpu_upload_jobs(struct gpu *gpu)
{
    size_t bytes = 0, at = 0;
    for (size_t k = 0; k < GPU_KERNEL_COUNT; k++)
        bytes += jobs_to_upload(&gpu->queues[k]) * (sizeof(struct gpu_span) + kernels[k].job_bytes);
    if (bytes == 0) return;
    char *host = gpu_alloc_from(gpu, (enum gpu_pool)(GPU_POOL_JOBS + gpu->calls % 2), bytes);
    char *device = gpu_alloc(gpu, bytes);
    if (!host || !device) return;
    for (size_t k = 0; k < GPU_KERNEL_COUNT; k++) {
        struct gpu_queue *queue = &gpu->queues[k];
        size_t count = jobs_to_upload(queue);
        if (count == 0) continue;
        queue->grid.spans = (const struct gpu_span *)(device + at);
        memcpy(host + at, queue->spans, count * sizeof *queue->spans);
        at += count * sizeof *queue->spans;
        queue->grid.jobs = device + at;
        memcpy(host + at, queue->jobs, count * kernels[k].job_bytes);
        at += count * kernels[k].job_bytes;
    }
    /* Unlike other copies, this one needs no wait (Q3). */
    struct gpu_copy copy = gpu_bytes(device, host, bytes);
    gpu_do(gpu, copy, &copy);
}

void gpu_launch(struct gpu *gpu)
{
    gpu_upload_jobs(gpu);
    for (size_t k = 0; k < GPU_KERNEL_COUNT; k++) {
        struct gpu_queue *queue = &gpu->queues[k];
        if (queue->blocks) gpu_do(gpu, launch, (enum gpu_kernel)k, &queue->grid, queue->blocks);
        queue->blocks = 0;
        queue->grid = (struct gpu_grid){0};
    }
}
