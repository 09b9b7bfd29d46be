/* As much of CUDA as the driver uses, on the CPU. It is for tests alone: see docs/reference/gpu.md.
 */
#ifndef TESTS_GPU_SHIM_CUDA_RUNTIME_H
#define TESTS_GPU_SHIM_CUDA_RUNTIME_H

#include "shim.h"

#include <cstdint>
#include <cstring>
#include <functional>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static

struct dim3 {
    uint32_t x;
    explicit dim3(uint32_t count = 0) noexcept : x(count)
    {
    }
};

/* Aligned as on a GPU, so that UBSan sees a load that would fault there. */
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

struct alignas(16) float4 {
    float x, y, z, w;
};

struct alignas(8) uint2 {
    uint32_t x, y;
};

extern dim3 threadIdx, blockIdx;

enum cudaError_t {
    cudaSuccess = 0,
    cudaErrorInvalidValue = 1,
    cudaErrorMemoryAllocation = 2,
    cudaErrorInitializationError = 3,
    cudaErrorInvalidConfiguration = 9,
    cudaErrorLaunchFailure = 719,
    cudaErrorStreamCaptureUnsupported = 900
};
enum cudaMemcpyKind {
    cudaMemcpyHostToDevice = 1,
    cudaMemcpyDeviceToHost = 2,
    cudaMemcpyDeviceToDevice = 3,
    cudaMemcpyDefault = 4
};
enum cudaMemoryType { cudaMemoryTypeUnregistered, cudaMemoryTypeDevice = 2 };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed = 2 };
enum { cudaEnableDefault = 0, cudaStreamNonBlocking = 1 };
enum { cudaEventBlockingSync = 1, cudaEventDisableTiming = 2 };
typedef struct stream_point *cudaEvent_t;
typedef struct stream_queue *cudaStream_t;
struct cudaFuncAttributes {
};
struct cudaPointerAttributes {
    cudaMemoryType type;
    int device;
};

namespace shim
{
[[noreturn]] void die(const char *why);
/* Returns the bytes behind a device or pinned pointer. It aborts on any other pointer except NULL.
 */
void *bytes_of(const void *device_pointer);
/* Work runs only when something waits for its stream. */
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);
void run_grid(uint32_t blocks, uint32_t threads, const std::function<void()> &thread);
/* Waits for the warp's threads in mask. Returns the value of lane source or, if source is -1, a
 * ballot of the lanes whose values are not 0. */
uint64_t meet_in_warp(uint32_t mask, uint64_t value, int source);

/* A pointer in a kernel's job. It has the layout of a C pointer, but is checked whenever a kernel
 * uses it. */
template <class T> struct on_gpu {
    T *address;
    operator T *() const
    {
        return (T *)bytes_of(address);
    }
    T *operator->() const
    {
        return *this;
    }
};
} // namespace shim

#define ON_GPU(type) shim::on_gpu<type>
#define JOB_OF(type) const type &

const char *cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetLastError();
cudaError_t cudaGetDeviceCount(int *count);
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **call, unsigned, unsigned);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status);
cudaError_t cudaStreamGetDevice(cudaStream_t stream, int *device);
cudaError_t cudaGetDevice(int *device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes);
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *memory);
cudaError_t cudaMalloc(void **memory, size_t bytes);
cudaError_t cudaMallocHost(void **memory, size_t bytes);
cudaError_t cudaFree(void *memory);
cudaError_t cudaFreeHost(void *memory);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaMemset2DAsync(void *memory, size_t pitch, int byte, size_t width, size_t rows,
                              cudaStream_t stream);
cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                              size_t width, size_t rows, cudaMemcpyKind kind, cudaStream_t stream);

inline cudaError_t cudaMemsetAsync(void *memory, int byte, size_t bytes, cudaStream_t stream)
{
    return cudaMemset2DAsync(memory, bytes, byte, bytes, 1, stream);
}

inline cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                                   cudaStream_t stream)
{
    return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

template <class Kernel> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *, Kernel *)
{
    return cudaSuccess;
}

template <class Job>
cudaError_t cudaLaunchKernel(void (*kernel)(Job), dim3 grid, dim3 block, void **arguments, size_t,
                             cudaStream_t stream)
{
    Job job = *(Job *)arguments[0];
    shim_counts()->launches++;
    return shim::enqueue(stream, [=] { shim::run_grid(grid.x, block.x, [&] { kernel(job); }); });
}

inline void __stwb(float4 *to, float4 value)
{
    *to = value;
}

void __syncthreads();

template <class T> T __shfl_sync(uint32_t mask, T value, int source)
{
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = shim::meet_in_warp(mask, bits, source);
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T> T __shfl_xor_sync(uint32_t mask, T value, int bits)
{
    return __shfl_sync(mask, value, (int)(threadIdx.x % 32) ^ bits);
}

inline void __syncwarp(uint32_t mask)
{
    shim::meet_in_warp(mask, 0, -1);
}

inline uint32_t __ballot_sync(uint32_t mask, bool vote)
{
    return (uint32_t)shim::meet_in_warp(mask, vote, -1);
}

/* Other threads may run before an atomic, so that they race for what it takes. */
uint32_t atomicCAS(uint32_t *at, uint32_t expected, uint32_t value);
uint32_t atomicExch(uint32_t *at, uint32_t value);
uint32_t atomicAdd(uint32_t *at, uint32_t value);

#define __ffs __builtin_ffs
#define __popc __builtin_popcount

#endif
