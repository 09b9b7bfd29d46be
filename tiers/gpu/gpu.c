/* Opening a GPU, and the steps of a call on it. */
#include "tiers/gpu/gpu.h"

#include <stdlib.h>

#include "base/memory.h"

enum { ALIGNMENT = 256, MIN_BLOCK_BYTES = 1 << 18, CALLS_BEFORE_SHRINKING = 256 };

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

embtier_status gpu_open(struct gpu *gpu, int device, uint64_t budget_bytes)
{
    *gpu = (struct gpu){.device = device, .budget_bytes = budget_bytes};
    embtier_status status = find_device(gpu);
    if (status != EMBTIER_OK) return status;
    size_t free_bytes = 0, total_bytes = 0;
    void *context = NULL;
    int error = gpu_driver.enter(device, &context);
    if (!error) error = gpu_driver.inspect(&free_bytes, &total_bytes);
    if (!error) error = gpu_driver.stream_make(&gpu->own_stream);
    if (error)
        status = fail(EMBTIER_UNSUPPORTED,
                      "GPU %d cannot be used (%s); embtier needs compute capability 8.0 or later",
                      device, gpu_driver.describe(error));
    else if (gpu_driver.allocate(false, budget_bytes, &gpu->reserved_memory) != 0)
        status = fail(
            EMBTIER_NO_MEMORY,
            "gpu is %s, but GPU %d has %s free of its %s; lower gpu, or stop what else uses it",
            size_text(budget_bytes).text, device, size_text(free_bytes).text,
            size_text(total_bytes).text);
    gpu_driver.leave(context);
    return status;
}

static void scratch_free(struct gpu *gpu, bool pinned)
{
    struct gpu_scratch *scratch = &gpu->scratch[pinned];
    for (size_t b = 0; b < scratch->block_count; b++)
        if (scratch->blocks[b].memory) gpu_driver.release(pinned, scratch->blocks[b].memory);
    free(scratch->blocks);
    *scratch = (struct gpu_scratch){.usual_bytes = scratch->call_bytes};
}

void gpu_close(struct gpu *gpu)
{
    if (!gpu->own_stream) return;
    void *context = NULL;
    gpu_driver.enter(gpu->device, &context);
    scratch_free(gpu, false);
    scratch_free(gpu, true);
    if (gpu->reserved_memory) gpu_driver.release(false, gpu->reserved_memory);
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
}

/* The wait is needed even after a failure, since earlier steps may still use the caller's
 * arrays. */
embtier_status gpu_wait(struct gpu *gpu)
{
    int error = gpu_driver.wait(gpu->stream);
    if (gpu->failure.status == EMBTIER_OK) gpu_check(gpu, error);
    return gpu->status;
}

/* If a call needed several blocks they are freed, and the next call gets one block of their total
 * size. A block that has long been too large is freed too. */
static void scratch_reset(struct gpu *gpu, bool pinned)
{
    struct gpu_scratch *scratch = &gpu->scratch[pinned];
    bool small =
        scratch->block_count == 1 && scratch->blocks->bytes > 4 * scratch->call_bytes + 16 * MIB;
    scratch->small_calls = small ? scratch->small_calls + 1 : 0;
    if (gpu->status == EMBTIER_NO_MEMORY) scratch->call_bytes = 0;
    if (scratch->block_count > 1 || scratch->small_calls == CALLS_BEFORE_SHRINKING ||
        gpu->status == EMBTIER_NO_MEMORY)
        scratch_free(gpu, pinned);
    scratch->used_bytes = scratch->call_bytes = 0;
}

embtier_status gpu_end(struct gpu *gpu)
{
    gpu_wait(gpu);
    scratch_reset(gpu, false);
    scratch_reset(gpu, true);
    gpu->staging_buffer = gpu->pinned_staging_buffer = NULL;
    gpu_driver.leave(gpu->callers_context);
    return gpu->status;
}

static embtier_status scratch_grow(struct gpu *gpu, bool pinned, size_t bytes)
{
    struct gpu_scratch *scratch = &gpu->scratch[pinned];
    struct gpu_block *block = ARRAY_ADD(scratch->blocks, scratch->block_count);
    if (!block) return fail_memory();
    size_t usual_bytes = scratch->usual_bytes + scratch->usual_bytes / 8;
    block->bytes = max_u64(max_u64(bytes, usual_bytes), MIN_BLOCK_BYTES);
    scratch->used_bytes = scratch->usual_bytes = 0;
    void *memory = NULL;
    int error = gpu_driver.allocate(pinned, block->bytes, &memory);
    block->memory = error ? NULL : memory;
    if (!error) return EMBTIER_OK;
    return fail(EMBTIER_NO_MEMORY,
                "this call needs %s more of %s memory as scratch, and cannot have it (%s); split "
                "the call, or lower %s",
                size_text(block->bytes).text, pinned ? "pinned" : "GPU", gpu_driver.describe(error),
                pinned ? "dram" : "gpu");
}

static void *alloc_scratch(struct gpu *gpu, bool pinned, size_t bytes)
{
    struct gpu_scratch *scratch = &gpu->scratch[pinned];
    bytes = round_up(max_u64(bytes, 1), ALIGNMENT);
    if (gpu->status != EMBTIER_OK) return NULL;
    bool fits = scratch->block_count &&
                scratch->used_bytes + bytes <= scratch->blocks[scratch->block_count - 1].bytes;
    if (!fits && !gpu_keep(gpu, scratch_grow(gpu, pinned, bytes))) return NULL;
    scratch->used_bytes += bytes;
    scratch->call_bytes += bytes;
    return scratch->blocks[scratch->block_count - 1].memory + scratch->used_bytes - bytes;
}

void *gpu_alloc(struct gpu *gpu, size_t bytes)
{
    return alloc_scratch(gpu, false, bytes);
}

void *gpu_alloc_pinned(struct gpu *gpu, size_t bytes)
{
    return alloc_scratch(gpu, true, bytes);
}

void *gpu_alloc_filled(struct gpu *gpu, int byte, size_t bytes)
{
    void *memory = gpu_alloc(gpu, bytes);
    if (bytes) gpu_do(gpu, fill, memory, byte, bytes);
    return memory;
}

void gpu_copy(struct gpu *gpu, struct gpu_copy copy)
{
    if (copy.width && copy.rows) gpu_do(gpu, copy, &copy);
}

void *gpu_upload(struct gpu *gpu, const void *from, size_t bytes)
{
    void *to = gpu_alloc(gpu, bytes);
    gpu_copy(gpu, (struct gpu_copy){GPU_TO_DEVICE, to, from, bytes, 1, bytes});
    return to;
}

void *gpu_download(struct gpu *gpu, const void *from, size_t bytes)
{
    void *to = gpu_alloc_pinned(gpu, bytes);
    gpu_copy(gpu, (struct gpu_copy){GPU_TO_HOST, to, from, bytes, 1, bytes});
    return to;
}

embtier_status gpu_check_stream(const struct gpu *gpu, void *stream)
{
    void *context = NULL;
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
    void *context = NULL;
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
    void *context = NULL;
    int error = gpu_driver.enter(gpu->device, &context);
    if (!error) error = gpu_driver.copy(&copy, stream);
    if (!error) error = gpu_driver.wait(stream);
    gpu_driver.leave(context);
    if (!error) return EMBTIER_OK;
    return fail(EMBTIER_IO, "a copy of the call's arrays on GPU %d failed (%s)", gpu->device,
                gpu_driver.describe(error));
}
