/* Opening a GPU, and the steps of a call on it. */
#include "tiers/gpu/gpu.h"

#include <stdlib.h>

static embtier_status find_device(const struct gpu *gpu)
{
    if (!&gpu_driver)
        return fail(EMBTIER_UNSUPPORTED,
                    "this build of embtier has no GPU tier; build it with -DEMBTIER_CUDA=ON where "
                    "the CUDA toolkit's nvcc is on the PATH, or leave gpu out");
    int devices = 0, error = gpu_driver.count(&devices);
    if (error)
        return fail(EMBTIER_UNSUPPORTED,
                    "there is no GPU to use (%s); check that nvidia-smi shows one, with a driver "
                    "for this build's CUDA, or leave gpu out",
                    gpu_driver.describe(error));
    if (gpu->device < devices) return EMBTIER_OK;
    return fail(EMBTIER_UNSUPPORTED,
                "there is no GPU %d: this process sees %d, numbered from 0; change gpu_device or "
                "CUDA_VISIBLE_DEVICES",
                gpu->device, devices);
}

int gpu_current_device(void)
{
    int device = 0;
    return &gpu_driver && gpu_driver.current(&device) == 0 ? device : 0;
}

embtier_status gpu_open(struct gpu *gpu, int device, uint64_t budget_bytes)
{
    if (device == EMBTIER_CURRENT_GPU) device = gpu_current_device();
    *gpu = (struct gpu){.device = device, .budget_bytes = budget_bytes};
    embtier_status status = find_device(gpu);
    if (status != EMBTIER_OK) return status;
    size_t free_bytes = 0, total_bytes = 0;
    void *memory = NULL;
    struct gpu_context context;
    int error = gpu_driver.enter(device, &context);
    if (!error) error = gpu_driver.inspect(&free_bytes, &total_bytes);
    if (!error) error = gpu_driver.stream_make(&gpu->own_stream);
    if (!error) error = gpu_driver.event_make(&gpu->last_call);
    if (error)
        status = fail(EMBTIER_UNSUPPORTED,
                      "GPU %d cannot be used (%s); embtier needs compute capability 8.0 or later",
                      device, gpu_driver.describe(error));
    else if (gpu_driver.allocate(false, budget_bytes, &memory) != 0)
        status = fail(
            EMBTIER_NO_MEMORY,
            "gpu is %s, but GPU %d has %s free of its %s; lower gpu, or stop what else uses it",
            size_text(budget_bytes).text, device, size_text(free_bytes).text,
            size_text(total_bytes).text);
    else
        gpu->memory = memory;
    gpu_driver.leave(context);
    return status;
}

void gpu_close(struct gpu *gpu)
{
    if (!gpu->own_stream) return;
    struct gpu_context context;
    gpu_driver.enter(gpu->device, &context);
    if (gpu->last_call) {
        gpu_driver.event_wait(gpu->last_call);
        gpu_driver.event_free(gpu->last_call);
    }
    gpu_scratch_free(gpu);
    for (size_t k = 0; k < GPU_KERNEL_COUNT; k++) {
        free(gpu->queues[k].jobs);
        free(gpu->queues[k].spans);
    }
    if (gpu->memory) gpu_driver.release(false, gpu->memory);
    gpu_driver.stream_free(gpu->own_stream);
    gpu_driver.leave(context);
}

bool gpu_keep(struct gpu *gpu, embtier_status status)
{
    if (gpu->status == EMBTIER_OK) gpu->status = status;
    return gpu->status == EMBTIER_OK;
}

void gpu_check(struct gpu *gpu, int error)
{
    if (!error) return;
    if (error == GPU_OUT_OF_MEMORY) {
        gpu->status = fail(EMBTIER_NO_MEMORY, "GPU %d is out of memory; lower gpu", gpu->device);
        return;
    }
    gpu->status = fail(EMBTIER_IO,
                       "GPU %d failed (%s), and its rows since the last commit may be lost; "
                       "abandon the store, and open it again in a new process",
                       gpu->device, gpu_driver.describe(error));
    failure_keep(&gpu->failure, gpu->status);
}

void gpu_begin(struct gpu *gpu, void *stream)
{
    gpu->stream = stream;
    gpu->status = failure_raise(&gpu->failure);
    int error = gpu_driver.enter(gpu->device, &gpu->callers_context);
    if (gpu->status == EMBTIER_OK) gpu_check(gpu, error);
    gpu->calls++;
    gpu->must_wait = true;
    gpu->scratch_end = gpu->scratch_start;
    /* Q1. If this fails, the call queues nothing. */
    gpu_do(gpu, event_follow, gpu->last_call);
}

/* The wait is needed even after a failure, since earlier steps may still use the caller's
 * arrays. */
embtier_status gpu_wait(struct gpu *gpu)
{
    gpu_launch(gpu);
    int error = gpu_driver.wait(gpu->stream);
    if (gpu->failure.status == EMBTIER_OK) gpu_check(gpu, error);
    gpu->must_wait = false;
    return gpu->status;
}

embtier_status gpu_end(struct gpu *gpu)
{
    gpu_launch(gpu);
    gpu_do(gpu, event_record, gpu->last_call);
    if (gpu->must_wait || gpu->status != EMBTIER_OK) gpu_wait(gpu);
    gpu_scratch_reset(gpu);
    gpu_driver.leave(gpu->callers_context);
    return gpu->status;
}

static void queue_copy(struct gpu *gpu, struct gpu_copy copy)
{
    if (!copy.width || !copy.rows) return;
    gpu->must_wait = true;
    gpu_do(gpu, copy, &copy);
}

void gpu_copy(struct gpu *gpu, struct gpu_copy copy)
{
    gpu_launch(gpu);
    queue_copy(gpu, copy);
}

void *gpu_upload_rows(struct gpu *gpu, const void *from, size_t width, size_t rows, size_t pitch)
{
    void *to = gpu_alloc(gpu, rows * width);
    queue_copy(gpu, (struct gpu_copy){to, from, width, rows, width, pitch});
    return to;
}

void *gpu_upload(struct gpu *gpu, const void *from, size_t bytes)
{
    return gpu_upload_rows(gpu, from, bytes, 1, bytes);
}

void *gpu_download(struct gpu *gpu, const void *from, size_t bytes)
{
    void *to = gpu_alloc_pinned(gpu, bytes);
    gpu_copy(gpu, gpu_bytes(to, from, bytes));
    return to;
}

embtier_status gpu_check_stream(const struct gpu *gpu, void *stream)
{
    struct gpu_context context;
    int device = -1, error = gpu_driver.enter(gpu->device, &context);
    if (!error) error = gpu_driver.stream_locate(stream, &device);
    gpu_driver.leave(context);
    if (error)
        return fail(EMBTIER_INVALID, "the stream cannot be used (%s)", gpu_driver.describe(error));
    if (device < 0)
        return fail(EMBTIER_INVALID, "the stream is being captured in a graph, but this call must "
                                     "wait for it; make the call outside the capture");
    if (device == gpu->device) return EMBTIER_OK;
    return fail(
        EMBTIER_INVALID,
        "the stream is on GPU %d, but the store's tier is on GPU %d; pass one of that device",
        device, gpu->device);
}

/* A kernel that followed a bad pointer would end all of the process's GPU work, so check first. */
embtier_status gpu_check_array(const struct gpu *gpu, const char *name, const void *array)
{
    if (!array) return EMBTIER_OK;
    struct gpu_context context;
    int device = -1;
    if (gpu_driver.enter(gpu->device, &context) == 0) gpu_driver.locate(array, &device);
    gpu_driver.leave(context);
    if (device == gpu->device) return EMBTIER_OK;
    if (device >= 0)
        return fail(
            EMBTIER_INVALID,
            "%s is on GPU %d, but the store's tier is on GPU %d; move it, or change gpu_device",
            name, device, gpu->device);
    return fail(EMBTIER_INVALID,
                "%s is not in device memory, as the call's options say; all of a call's arrays "
                "must be in the same kind",
                name);
}

embtier_status gpu_copy_now(const struct gpu *gpu, struct gpu_copy copy, void *stream)
{
    if (!copy.width || !copy.rows) return EMBTIER_OK;
    struct gpu_context context;
    int error = gpu_driver.enter(gpu->device, &context);
    if (!error) error = gpu_driver.event_follow(gpu->last_call, stream); /* Q1 */
    if (!error) error = gpu_driver.copy(&copy, stream);
    if (!error) error = gpu_driver.wait(stream);
    gpu_driver.leave(context);
    if (!error) return EMBTIER_OK;
    return fail(EMBTIER_IO, "a copy of the call's arrays on GPU %d failed (%s)", gpu->device,
                gpu_driver.describe(error));
}
