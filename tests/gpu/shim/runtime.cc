/* The simulated GPU's memory and streams.
 *
 * A device pointer is an address that no one may touch. Its bytes lie a fixed distance above, where
 * only kernels and copies look. So the host faults on a device pointer, and a kernel dies on any
 * other but a pinned one. Work waits in its stream until it is waited for, so a missing wait gives
 * wrong bytes. */
#include <cuda_runtime.h>

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

struct stream_queue {
    std::deque<std::function<void()>> work;
    int device;
    uint64_t done; /* How much work has left the queue. */
};

/* An event: the point at which a stream has done that much work. */
struct stream_point {
    stream_queue *stream;
    uint64_t done;
};

struct shim_card shim_card = {UINT64_C(1) << 30};
bool shim_takes_host_pointers;

namespace
{
constexpr size_t SPACE_BYTES = size_t(1) << 36, PAGE = 4096, JUNK = 0xA5, JUNK_BYTES = 1 << 22;

using extents = std::map<char *, size_t>;

struct card_state {
    std::mutex lock;
    /* Device addresses, then their bytes, and then pinned memory. */
    char *space = (char *)mmap(nullptr, 3 * SPACE_BYTES, PROT_NONE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    size_t next = 0, next_pinned = 0;
    extents on_device, pinned, on_second_device;
    stream_queue default_stream = {};
    std::set<stream_queue *> streams = {&default_stream};
    std::vector<std::unique_ptr<stream_queue>> made; /* Events outlive their streams. */
} &card = *new card_state();

using guard = std::lock_guard<std::mutex>;

/* NULL, or a pointer to the current device's flag in shim_card.started. */
thread_local void *context;
thread_local cudaStreamCaptureMode capture_mode;
thread_local shim_tally counts;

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

void run_to(stream_point point)
{
    for (stream_queue *stream = point.stream; stream && stream->done < point.done; stream->done++) {
        if (!shim_card.broken) stream->work.front()();
        stream->work.pop_front();
    }
}

stream_point end_of(stream_queue *stream)
{
    return {stream, stream->done + stream->work.size()};
}

void drain(stream_queue *stream)
{
    run_to(end_of(stream));
}

/* As in CUDA, another thread's capture forbids waits and allocations, except in the relaxed mode.
 */
bool is_forbidden()
{
    return shim_card.capturing_elsewhere && capture_mode != cudaStreamCaptureModeRelaxed;
}

cudaError_t wait_for(stream_point point)
{
    if (is_forbidden()) return cudaErrorStreamCaptureUnsupported;
    counts.waits++;
    run_to(point);
    return health();
}

bool is_in_space(const void *memory, size_t part)
{
    return (uintptr_t)memory - (uintptr_t)card.space - part * SPACE_BYTES < SPACE_BYTES;
}

bool is_on_device(const void *memory)
{
    return is_in_space(memory, 0);
}

bool is_pinned(const void *memory)
{
    return is_in_space(memory, 2);
}

/* No address is ever reused, and a guard page follows each allocation. */
char *map_bytes(char *space, size_t &next, size_t bytes)
{
    char *start = space + next;
    next += (bytes / PAGE + 2) * PAGE;
    if (next > SPACE_BYTES || mprotect(start, bytes, PROT_READ | PROT_WRITE))
        shim::die("its addresses are used up");
    return (char *)memset(start, JUNK, std::min(bytes, JUNK_BYTES));
}

void unmap_bytes(void *memory, size_t bytes)
{
    madvise(memory, bytes, MADV_DONTNEED);
    mprotect(memory, bytes, PROT_NONE);
}

cudaError_t add_work(cudaStream_t stream, std::function<void()> work)
{
    shim_card.broken |= counts_out(shim_card.operations_left);
    if (stream && queue_of(stream)->device != current_device())
        shim::die("a stream is of another device");
    queue_of(stream)->work.push_back(std::move(work));
    if (shim_takes_host_pointers) drain(queue_of(stream));
    return health();
}

/* Returns the bytes behind one side of a copy, which may be anywhere. */
char *bytes_to_copy(const void *memory, size_t bytes)
{
    if (!is_on_device(memory) && !is_pinned(memory)) return (char *)memory;
    if (!holds(is_pinned(memory) ? card.pinned : card.on_device, memory, bytes))
        shim::die("a copy or fill is not within one allocation");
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

shim_tally *shim_counts()
{
    return &counts;
}

void shim::die(const char *why)
{
    fprintf(stderr, "simulated GPU: %s\n", why);
    abort();
}

void *shim::bytes_of(const void *device_pointer)
{
    if (is_on_device(device_pointer)) return (char *)device_pointer + SPACE_BYTES;
    if (device_pointer && !is_pinned(device_pointer) && !shim_takes_host_pointers)
        die("a kernel was given a host pointer");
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

cudaError_t cudaGetDevice(int *device)
{
    *device = context == &shim_card.started[1];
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

cudaError_t cudaMalloc(void **memory, size_t bytes)
{
    guard held(card.lock);
    if (is_forbidden()) return cudaErrorStreamCaptureUnsupported;
    if (counts_out(shim_card.allocations_left) ||
        bytes > shim_card.total_bytes - shim_card.used_bytes)
        return cudaErrorMemoryAllocation;
    counts.device_allocations++;
    char *start = map_bytes(card.space + SPACE_BYTES, card.next, bytes) - SPACE_BYTES;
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
    unmap_bytes(shim::bytes_of(memory), bytes);
    return health();
}

cudaError_t cudaMallocHost(void **memory, size_t bytes)
{
    guard held(card.lock);
    if (is_forbidden()) return cudaErrorStreamCaptureUnsupported;
    if (counts_out(shim_card.allocations_left)) return cudaErrorMemoryAllocation;
    counts.pinned_allocations++;
    *memory = map_bytes(card.space + 2 * SPACE_BYTES, card.next_pinned, bytes);
    shim_card.pinned_bytes += card.pinned[(char *)*memory] = bytes;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory)
{
    guard held(card.lock);
    size_t bytes = take_extent(card.pinned, memory);
    shim_card.pinned_bytes -= bytes;
    unmap_bytes(memory, bytes);
    return health();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned)
{
    guard held(card.lock);
    card.made.emplace_back(*stream = new stream_queue{{}, current_device()});
    card.streams.insert(*stream);
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    guard held(card.lock);
    drain(queue_of(stream));
    card.streams.erase(stream);
    return health();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    guard held(card.lock);
    return wait_for(end_of(queue_of(stream)));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode)
{
    std::swap(*mode, capture_mode);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned)
{
    *event = new stream_point{};
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    guard held(card.lock);
    *event = end_of(queue_of(stream));
    return health();
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    guard held(card.lock);
    return wait_for(*event);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned)
{
    guard held(card.lock);
    return add_work(stream, [point = *event] { run_to(point); });
}

cudaError_t cudaMemset2DAsync(void *memory, size_t pitch, int byte, size_t width, size_t rows,
                              cudaStream_t stream)
{
    guard held(card.lock);
    counts.fills++;
    char *to = bytes_to_copy(
        shim_takes_host_pointers || is_on_device(memory) || is_pinned(memory) ? memory : nullptr,
        (rows - 1) * pitch + width);
    if (!to) shim::die("a fill was given a host pointer");
    return add_work(stream, [=] {
        for (size_t row = 0; row < rows; row++) memset(to + row * pitch, byte, width);
    });
}

/* As in CUDA, pageable memory is read at once. It is written late, which CUDA allows. */
cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                              size_t width, size_t rows, cudaMemcpyKind, cudaStream_t stream)
{
    guard held(card.lock);
    if (to_pitch < width || from_pitch < width) return cudaErrorInvalidValue;
    counts.copies++;
    if (is_on_device(from) != is_on_device(to))
        (is_on_device(to) ? shim_card.bytes_to_device : shim_card.bytes_to_host) += rows * width;
    char *target = bytes_to_copy(to, (rows - 1) * to_pitch + width);
    const char *source = bytes_to_copy(from, (rows - 1) * from_pitch + width);
    if (is_on_device(from) || is_pinned(from))
        return add_work(stream,
                        [=] { copy_rows(target, to_pitch, source, from_pitch, width, rows); });
    std::vector<char> staged(rows * width);
    copy_rows(staged.data(), width, (const char *)from, from_pitch, width, rows);
    return add_work(stream, [=, staged = std::move(staged)] {
        copy_rows(target, to_pitch, staged.data(), width, width, rows);
    });
}
