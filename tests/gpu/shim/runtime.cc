/* The simulated GPU's memory and streams.
 *
 * A device pointer is an address that no one may touch. Its bytes lie a fixed distance above, where
 * only kernels and copies look. So the host faults on a device pointer, and a kernel dies on any
 * other. Work waits in its stream until it is waited for, so a missing wait gives wrong bytes. */
#include <cuda_runtime.h>

#include "shim.h"

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <vector>

struct stream_queue {
    std::vector<std::function<void()>> work;
    int device;
};

struct shim_card shim_card = {UINT64_C(1) << 30};
bool shim_takes_host_pointers;

namespace
{
constexpr size_t SPACE_BYTES = size_t(1) << 36, PAGE = 4096, JUNK = 0xA5, JUNK_BYTES = 1 << 22;

using extents = std::map<char *, size_t>;

struct card_state {
    std::mutex lock;
    char *space = (char *)mmap(nullptr, 2 * SPACE_BYTES, PROT_NONE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    size_t next = 0;
    extents on_device, pinned, on_second_device;
    stream_queue default_stream = {};
    std::set<stream_queue *> streams = {&default_stream};
} &card = *new card_state();

using guard = std::lock_guard<std::mutex>;

/* NULL, or a pointer to the current device's flag in shim_card.started. */
thread_local void *context;

/* As in CUDA, a thread with no context starts up device 0. */
int current_device()
{
    if (!context) context = &shim_card.started[0];
    *(bool *)context = true;
    return context == &shim_card.started[1];
}

bool holds(const extents &all, const void *memory, size_t bytes)
{
    auto after = all.upper_bound((char *)memory);
    return after != all.begin() &&
           (char *)memory + bytes <= std::prev(after)->first + std::prev(after)->second;
}

bool counts_out(uint64_t &left)
{
    return left && --left == 0;
}

cudaError_t health()
{
    return shim_card.broken ? cudaErrorLaunchFailure : cudaSuccess;
}

stream_queue *queue_of(cudaStream_t stream)
{
    if (stream && !card.streams.count(stream)) shim::die("there is no such stream");
    return stream ? stream : &card.default_stream;
}

void drain(stream_queue *stream)
{
    for (const auto &work : stream->work)
        if (!shim_card.broken) work();
    stream->work.clear();
}

cudaError_t add_work(cudaStream_t stream, std::function<void()> work)
{
    shim_card.broken |= counts_out(shim_card.operations_left);
    if (stream && queue_of(stream)->device != current_device())
        shim::die("a stream is of another device");
    queue_of(stream)->work.push_back(std::move(work));
    return health();
}

char *device_bytes(const void *memory, size_t bytes)
{
    if (!shim_takes_host_pointers && !holds(card.on_device, memory, bytes))
        shim::die("a copy or fill is not within one allocation on the device");
    return (char *)shim::bytes_of(memory);
}

void copy_rows(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width,
               size_t rows)
{
    for (size_t row = 0; row < rows; row++)
        memcpy(to + row * to_pitch, from + row * from_pitch, width);
}

size_t take_extent(extents &all, void *memory)
{
    for (stream_queue *stream : card.streams) drain(stream);
    auto found = all.extract((char *)memory);
    if (!found) shim::die("memory is freed that was not allocated");
    return found.mapped();
}
} // namespace

void shim::die(const char *why)
{
    fprintf(stderr, "simulated GPU: %s\n", why);
    abort();
}

void *shim::bytes_of(const void *device_pointer)
{
    if ((uintptr_t)device_pointer - (uintptr_t)card.space < SPACE_BYTES)
        return (char *)device_pointer + SPACE_BYTES;
    if (device_pointer && !shim_takes_host_pointers) die("a kernel was given a host pointer");
    return (void *)device_pointer;
}

cudaError_t shim::enqueue(cudaStream_t stream, std::function<void()> work)
{
    guard held(card.lock);
    return add_work(stream, std::move(work));
}

const char *cudaGetErrorString(cudaError_t error)
{
    return error == cudaErrorMemoryAllocation ? "out of memory" : "simulated failure";
}

cudaError_t cudaGetLastError()
{
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = 2;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **call, unsigned, unsigned)
{
    int (*get)(void **) = [](void **own) { return *own = context, 0; };
    int (*set)(void *) = [](void *own) { return context = own, 0; };
    *call = strcmp(name, "cuCtxGetCurrent") == 0 ? (void *)get : (void *)set;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    guard held(card.lock);
    if (device > 1) return cudaErrorInvalidValue;
    context = &shim_card.started[device];
    current_device();
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status)
{
    *status = shim_card.capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int *device)
{
    guard held(card.lock);
    *device = stream ? queue_of(stream)->device : current_device();
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    guard held(card.lock);
    *total_bytes = shim_card.total_bytes;
    *free_bytes = shim_card.total_bytes - shim_card.used_bytes;
    return health();
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *memory)
{
    guard held(card.lock);
    bool on_device = shim_takes_host_pointers || holds(card.on_device, memory, 1);
    *attributes = {on_device ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered,
                   holds(card.on_second_device, memory, 1)};
    current_device();
    return cudaSuccess;
}

/* No address is ever reused, and a guard page follows each allocation. */
cudaError_t cudaMalloc(void **memory, size_t bytes)
{
    guard held(card.lock);
    if (counts_out(shim_card.allocations_left) ||
        bytes > shim_card.total_bytes - shim_card.used_bytes)
        return cudaErrorMemoryAllocation;
    char *start = card.space + card.next;
    card.next += (bytes / PAGE + 2) * PAGE;
    if (card.next > SPACE_BYTES || mprotect(start + SPACE_BYTES, bytes, PROT_READ | PROT_WRITE))
        shim::die("its addresses are used up");
    memset(start + SPACE_BYTES, JUNK, std::min(bytes, JUNK_BYTES));
    shim_card.used_bytes += card.on_device[start] = bytes;
    if (current_device() == 1) card.on_second_device[start] = bytes;
    *memory = start;
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory)
{
    guard held(card.lock);
    size_t bytes = take_extent(card.on_device, memory);
    shim_card.used_bytes -= bytes;
    current_device();
    madvise(shim::bytes_of(memory), bytes, MADV_DONTNEED);
    mprotect(shim::bytes_of(memory), bytes, PROT_NONE);
    return health();
}

cudaError_t cudaMallocHost(void **memory, size_t bytes)
{
    guard held(card.lock);
    if (counts_out(shim_card.allocations_left) || posix_memalign(memory, PAGE, bytes))
        return cudaErrorMemoryAllocation;
    memset(*memory, JUNK, std::min(bytes, JUNK_BYTES));
    shim_card.pinned_bytes += card.pinned[(char *)*memory] = bytes;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory)
{
    guard held(card.lock);
    shim_card.pinned_bytes -= take_extent(card.pinned, memory);
    free(memory);
    return health();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned)
{
    guard held(card.lock);
    card.streams.insert(*stream = new stream_queue{{}, current_device()});
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    guard held(card.lock);
    drain(queue_of(stream));
    card.streams.erase(stream);
    delete stream;
    return health();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    guard held(card.lock);
    drain(queue_of(stream));
    return health();
}

cudaError_t cudaMemsetAsync(void *memory, int byte, size_t bytes, cudaStream_t stream)
{
    guard held(card.lock);
    char *to = device_bytes(memory, bytes);
    return add_work(stream, [=] { memset(to, byte, bytes); });
}

/* As in CUDA, pageable memory is read at once. It is written late, which CUDA allows. */
cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                              size_t width, size_t rows, cudaMemcpyKind kind, cudaStream_t stream)
{
    guard held(card.lock);
    if (to_pitch < width || from_pitch < width) return cudaErrorInvalidValue;
    if (kind == cudaMemcpyDeviceToHost) {
        const char *source = device_bytes(from, (rows - 1) * from_pitch + width);
        shim_card.bytes_to_host += rows * width;
        return add_work(stream,
                        [=] { copy_rows((char *)to, to_pitch, source, from_pitch, width, rows); });
    }
    char *target = device_bytes(to, (rows - 1) * to_pitch + width);
    bool within = kind == cudaMemcpyDeviceToDevice;
    if (within) from = device_bytes(from, (rows - 1) * from_pitch + width);
    shim_card.bytes_to_device += within ? 0 : rows * width;
    if (within || holds(card.pinned, from, 1))
        return add_work(stream, [=] {
            copy_rows(target, to_pitch, (const char *)from, from_pitch, width, rows);
        });
    std::vector<char> staged(rows * width);
    copy_rows(staged.data(), width, (const char *)from, from_pitch, width, rows);
    return add_work(stream, [=, staged = std::move(staged)] {
        copy_rows(target, to_pitch, staged.data(), width, width, rows);
    });
}
