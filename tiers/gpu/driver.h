/* The interface between the library and CUDA, which driver.cu implements. Each call that returns an
 * int returns 0 or CUDA's error. */
#ifndef TIERS_GPU_DRIVER_H
#define TIERS_GPU_DRIVER_H

#include "tiers/gpu/jobs.h"

enum { GPU_OUT_OF_MEMORY = 2 };

enum gpu_direction { GPU_TO_DEVICE, GPU_TO_HOST };

/* Rows of width bytes, which lie pitch bytes apart on the host and are packed on the device. */
struct gpu_copy {
    enum gpu_direction direction;
    void *to;
    const void *from;
    size_t width, rows, pitch;
};

/* A stable sort of positions by the low bits of their places. room is its temporary storage; if
 * that is NULL, the call only sets room_bytes. */
struct gpu_sort {
    void *room;
    size_t room_bytes;
    const uint32_t *places, *positions;
    uint32_t *places_out, *positions_out;
    uint32_t count, bits;
};

struct gpu_driver {
    const char *(*describe)(int error);
    int (*count)(int *devices_out);
    /* enter makes the device current for this thread. leave restores the thread's earlier context,
     * if any. */
    int (*enter)(int device, void **context_out);
    void (*leave)(void *context);
    /* Loads the kernels and reports the device's memory. Fails if this build has no code for the
     * device. */
    int (*inspect)(size_t *free_bytes_out, size_t *total_bytes_out);
    /* Sets the device to -1 for memory that is on no device. */
    int (*locate)(const void *memory, int *device_out);
    int (*allocate)(bool pinned, size_t bytes, void **memory_out);
    int (*release)(bool pinned, void *memory);
    /* Sets the device to -1 for a stream that is being captured in a graph. */
    int (*stream_locate)(void *stream, int *device_out);
    int (*stream_make)(void **stream_out);
    int (*stream_free)(void *stream);
    int (*wait)(void *stream);
    int (*copy)(const struct gpu_copy *copy, void *stream);
    int (*fill)(void *memory, int byte, size_t bytes, void *stream);
    int (*sort)(struct gpu_sort *sort, void *stream);
    /* Launches the kernel of the job's optimizer. */
    int (*update)(const struct runs_job *job, uint64_t items, void *stream);
/* NOLINTBEGIN(bugprone-macro-parentheses): it declares a name. */
#define GPU_LAUNCHER(name, type, threads)                                                          \
    int (*name)(const struct type *, uint64_t items, void *stream);
    /* NOLINTEND(bugprone-macro-parentheses) */
    GPU_KERNELS(GPU_LAUNCHER)
#undef GPU_LAUNCHER
};

/* The symbol is weak, so its address is NULL in a build without CUDA. */
extern const struct gpu_driver gpu_driver __attribute__((weak, visibility("hidden")));

#endif
