/* The driver over CUDA's runtime: memory, copies, the sort, and launching each kernel. */
#include <cub/device/device_radix_sort.cuh>
#include <cuda_runtime.h>
#include <pthread.h>

#include "ops/float_mode.h"
#include "tiers/gpu/driver.h"
#include "tiers/gpu/kernels/entries.cuh"

static_assert((int)GPU_OUT_OF_MEMORY == (int)cudaErrorMemoryAllocation, "the same error");

/* Clears CUDA's last error, which would otherwise be blamed on the next launch. */
static int consume_error(cudaError_t error)
{
    if (error != cudaSuccess) cudaGetLastError();
    return error;
}

static int launch(gpu_kernel kernel, const gpu_grid *grid, uint64_t blocks, void *stream)
{
    void *arguments[] = {(void *)grid};
    if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
    return consume_error(cudaLaunchKernel(entries[kernel], dim3((uint32_t)blocks), dim3(GPU_BLOCK),
                                          arguments, 0, (cudaStream_t)stream));
}

/* The optimizer's factors for a step, such as powers and roots, are computed once, on the host. */
static __attribute__((noinline)) void find_factors(step_job *job)
{
    const step &at = job->step;
    switch (at.optimizer->kind) {
#define OPTIMIZER(kind, name, first_pass)                                                          \
    case kind: {                                                                                   \
        name##_factors factors = name##_prepare(at.optimizer, at.lr, at.number);                   \
        memcpy(job->factors, &factors, sizeof factors);                                            \
        break;                                                                                     \
    }
#include "ops/optimizers.def"
    }
}

static void prepare(step_job *job)
{
    float_mode mode = float_mode_enter();
    find_factors(job);
    float_mode_leave(mode);
}

static const char *describe(int error)
{
    return cudaGetErrorString((cudaError_t)error);
}

static int count(int *devices_out)
{
    return consume_error(cudaGetDeviceCount(devices_out));
}

static int current(int *device_out)
{
    return consume_error(cudaGetDevice(device_out));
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

enum { MODE_UNCHANGED = -1 };

/* While any thread captures a graph, CUDA by default refuses every other thread's waits and
 * allocations, and ends the capture. The relaxed mode allows them. */
static int enter(int device, gpu_context *context_out)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_context_calls);
    *context_out = {nullptr, MODE_UNCHANGED};
    if (!get_context || !set_context || get_context(&context_out->context) != 0)
        return cudaErrorInitializationError;
    if (int error = consume_error(cudaSetDevice(device))) return error;
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    if (int error = consume_error(cudaThreadExchangeStreamCaptureMode(&mode))) return error;
    context_out->capture_mode = mode;
    return cudaSuccess;
}

static void leave(gpu_context context)
{
    if (context.capture_mode != MODE_UNCHANGED) {
        cudaStreamCaptureMode mode = (cudaStreamCaptureMode)context.capture_mode;
        consume_error(cudaThreadExchangeStreamCaptureMode(&mode));
    }
    if (set_context) set_context(context.context);
}

/* Without this, each kernel would be loaded at its first launch, which could fail in mid-step. */
static int inspect(size_t *free_bytes_out, size_t *total_bytes_out)
{
    cudaFuncAttributes attributes;
    for (auto entry : entries)
        if (int error = consume_error(cudaFuncGetAttributes(&attributes, entry))) return error;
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

static int event_make(void **event_out)
{
    return consume_error(cudaEventCreateWithFlags((cudaEvent_t *)event_out,
                                                  cudaEventDisableTiming | cudaEventBlockingSync));
}

static int event_free(void *event)
{
    return consume_error(cudaEventDestroy((cudaEvent_t)event));
}

static int event_record(void *event, void *stream)
{
    return consume_error(cudaEventRecord((cudaEvent_t)event, (cudaStream_t)stream));
}

static int event_wait(void *event)
{
    return consume_error(cudaEventSynchronize((cudaEvent_t)event));
}

static int event_follow(void *event, void *stream)
{
    return consume_error(cudaStreamWaitEvent((cudaStream_t)stream, (cudaEvent_t)event, 0));
}

static int copy(const gpu_copy *what, void *stream)
{
    size_t width = what->width;
    if (what->rows == 1 || (what->to_pitch == width && what->from_pitch == width))
        return consume_error(cudaMemcpyAsync(what->to, what->from, what->rows * width,
                                             cudaMemcpyDefault, (cudaStream_t)stream));
    return consume_error(cudaMemcpy2DAsync(what->to, what->to_pitch, what->from, what->from_pitch,
                                           width, what->rows, cudaMemcpyDefault,
                                           (cudaStream_t)stream));
}

static int fill(void *memory, int byte, size_t width, size_t rows, size_t pitch, void *stream)
{
    return consume_error(
        rows == 1 ? cudaMemsetAsync(memory, byte, width, (cudaStream_t)stream)
                  : cudaMemset2DAsync(memory, pitch, byte, width, rows, (cudaStream_t)stream));
}

static int sort(gpu_sort *what, void *stream)
{
    return consume_error(cub::DeviceRadixSort::SortPairs(
        what->room, what->room_bytes, what->keys, what->keys_out, what->positions,
        what->positions_out, what->count, 0, (int)what->bits, (cudaStream_t)stream));
}

const struct gpu_driver gpu_driver = {
    describe, count,      current,    enter,         leave,       inspect,
    locate,   allocate,   release,    stream_locate, stream_make, stream_free,
    wait_for, event_make, event_free, event_record,  event_wait,  event_follow,
    copy,     fill,       sort,       prepare,       launch};
