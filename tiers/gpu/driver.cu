/* The driver over CUDA's runtime: memory, copies, the sort, and launching each kernel. */
#include <cub/device/device_radix_sort.cuh>
#include <cuda_runtime.h>
#include <pthread.h>

#include "ops/float_mode.h"
#include "tiers/gpu/driver.h"
#include "tiers/gpu/kernels/index.cuh"
#include "tiers/gpu/kernels/train.cuh"

static_assert((int)GPU_OUT_OF_MEMORY == (int)cudaErrorMemoryAllocation, "the same error");

/* Clears CUDA's last error, which would otherwise be blamed on the next launch. */
static int consume_error(cudaError_t error)
{
    if (error != cudaSuccess) cudaGetLastError();
    return error;
}

#define ENTRY(name, type, threads)                                                                 \
    static __global__ void __launch_bounds__(GPU_BLOCK, 2)                                         \
        name##_entry(const __grid_constant__ type job, uint64_t items)                             \
    {                                                                                              \
        uint64_t item = ((uint64_t)blockIdx.x * GPU_BLOCK + threadIdx.x) / (threads);              \
        if (item < items) name(job, item);                                                         \
    }                                                                                              \
    static int name##_launch(const type *job, uint64_t items, void *stream)                        \
    {                                                                                              \
        uint64_t blocks = (items * (threads) + GPU_BLOCK - 1) / GPU_BLOCK;                         \
        void *arguments[] = {(void *)job, &items};                                                 \
        if (blocks == 0) return cudaSuccess;                                                       \
        if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;                              \
        return consume_error(cudaLaunchKernel(name##_entry, dim3((uint32_t)blocks),                \
                                              dim3(GPU_BLOCK), arguments, 0,                       \
                                              (cudaStream_t)stream));                              \
    }
GPU_KERNELS(ENTRY)
#define OPTIMIZER(kind, name, first_pass) ENTRY(name##_step, name##_job, GPU_THREAD_GROUP)
#include "ops/optimizers.def"

/* The optimizer's factors for a step, such as powers and roots, are computed once, on the host. */
static __attribute__((noinline)) int prepare_and_update(const runs_job *runs, uint64_t items,
                                                        void *stream)
{
    const step &at = runs->step;
    switch (at.optimizer->kind) {
#define OPTIMIZER(kind, name, first_pass)                                                          \
    case kind: {                                                                                   \
        name##_job job = {*runs, name##_prepare(at.optimizer, at.lr, at.number)};                  \
        return name##_step_launch(&job, items, stream);                                            \
    }
#include "ops/optimizers.def"
    }
    return cudaErrorInvalidValue;
}

static int update(const runs_job *runs, uint64_t items, void *stream)
{
    float_mode mode = float_mode_enter();
    int error = prepare_and_update(runs, items, stream);
    float_mode_leave(mode);
    return error;
}

static const char *describe(int error)
{
    return cudaGetErrorString((cudaError_t)error);
}

static int count(int *devices_out)
{
    return consume_error(cudaGetDeviceCount(devices_out));
}

/* The runtime API can only switch devices, and switching back to an unused one would initialize it.
 * So the thread's context is saved and restored through the driver API. */
static int (*get_context)(void **), (*set_context)(void *);

static void find_context_calls()
{
    cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", (void **)&get_context, 12000,
                                     cudaEnableDefault);
    cudaGetDriverEntryPointByVersion("cuCtxSetCurrent", (void **)&set_context, 12000,
                                     cudaEnableDefault);
}

static int enter(int device, void **context_out)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_context_calls);
    *context_out = nullptr;
    if (!get_context || !set_context || get_context(context_out) != 0)
        return cudaErrorInitializationError;
    return consume_error(cudaSetDevice(device));
}

static void leave(void *context)
{
    if (set_context) set_context(context);
}

/* Without this, each kernel would be loaded at its first launch, which could fail in mid-step. */
static int inspect(size_t *free_bytes_out, size_t *total_bytes_out)
{
    cudaFuncAttributes attributes;
#define LOAD(name, type, threads)                                                                  \
    if (int error = consume_error(cudaFuncGetAttributes(&attributes, name##_entry))) return error;
    GPU_KERNELS(LOAD)
#define OPTIMIZER(kind, name, first_pass) LOAD(name##_step, , )
#include "ops/optimizers.def"
    return consume_error(cudaMemGetInfo(free_bytes_out, total_bytes_out));
}

static int stream_locate(void *stream, int *device_out)
{
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    int error = consume_error(cudaStreamIsCapturing((cudaStream_t)stream, &capture));
    *device_out = -1;
    if (error || capture != cudaStreamCaptureStatusNone) return error;
    return consume_error(cudaStreamGetDevice((cudaStream_t)stream, device_out));
}

static int locate(const void *memory, int *device_out)
{
    cudaPointerAttributes attributes = {};
    int error = consume_error(cudaPointerGetAttributes(&attributes, memory));
    *device_out = attributes.type == cudaMemoryTypeDevice ? attributes.device : -1;
    return error;
}

static int allocate(bool pinned, size_t bytes, void **memory_out)
{
    return consume_error(pinned ? cudaMallocHost(memory_out, bytes)
                                : cudaMalloc(memory_out, bytes));
}

static int release(bool pinned, void *memory)
{
    return consume_error(pinned ? cudaFreeHost(memory) : cudaFree(memory));
}

static int stream_make(void **stream_out)
{
    return consume_error(
        cudaStreamCreateWithFlags((cudaStream_t *)stream_out, cudaStreamNonBlocking));
}

static int stream_free(void *stream)
{
    return consume_error(cudaStreamDestroy((cudaStream_t)stream));
}

static int wait_for(void *stream)
{
    return consume_error(cudaStreamSynchronize((cudaStream_t)stream));
}

static int copy(const gpu_copy *what, void *stream)
{
    bool up = what->direction == GPU_TO_DEVICE;
    cudaMemcpyKind kind = up ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
    size_t width = what->width;
    if (what->rows == 1 || what->pitch == width)
        return consume_error(
            cudaMemcpyAsync(what->to, what->from, what->rows * width, kind, (cudaStream_t)stream));
    return consume_error(cudaMemcpy2DAsync(what->to, up ? width : what->pitch, what->from,
                                           up ? what->pitch : width, width, what->rows, kind,
                                           (cudaStream_t)stream));
}

static int fill(void *memory, int byte, size_t bytes, void *stream)
{
    return consume_error(cudaMemsetAsync(memory, byte, bytes, (cudaStream_t)stream));
}

static int sort(gpu_sort *what, void *stream)
{
    return consume_error(cub::DeviceRadixSort::SortPairs(
        what->room, what->room_bytes, what->places, what->places_out, what->positions,
        what->positions_out, what->count, 0, (int)what->bits, (cudaStream_t)stream));
}

#define LAUNCHER(name, type, threads) name##_launch,
const struct gpu_driver gpu_driver = {describe,
                                      count,
                                      enter,
                                      leave,
                                      inspect,
                                      locate,
                                      allocate,
                                      release,
                                      stream_locate,
                                      stream_make,
                                      stream_free,
                                      wait_for,
                                      copy,
                                      fill,
                                      sort,
                                      update,
                                      GPU_KERNELS(LAUNCHER)};
