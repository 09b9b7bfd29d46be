/* The interface between the library and CUDA, which driver.cu implements. Each call that returns an
 * int returns 0 or CUDA's error. */
#ifndef TIERS_GPU_DRIVER_H
#define TIERS_GPU_DRIVER_H

#include "tiers/gpu/jobs.h"

enum { GPU_OUT_OF_MEMORY = 2 };

/* Rows of width bytes, which lie a pitch apart. Each side may be on the host or on the device. */
struct gpu_copy {
    void *to;
    const void *from;
    size_t width, rows, to_pitch, from_pitch;
};

static inline struct gpu_copy gpu_bytes(void *to, const void *from, size_t bytes)
{
    struct gpu_copy copy = {to, from, bytes, 1, bytes, bytes};
    return copy;
}

/* What a thread had before it entered the device. */
struct gpu_context {
    void *context;
    int capture_mode;
};

/* A stable sort of positions by the low bits of their keys. room is its temporary storage; if
 * that is NULL, the call only sets room_bytes. */
struct gpu_sort {
    void *room;
    size_t room_bytes;
    const uint32_t *keys, *positions;
    uint32_t *keys_out, *positions_out;
    uint32_t count, bits;
};

struct gpu_driver {
    const char *(*describe)(int error);
    int (*count)(int *devices_out);
    int (*current)(int *device_out);
    /* enter makes the device current for this thread, and keeps its calls apart from any graph that
     * another thread is capturing. leave restores what the thread had, even if enter failed. */
    int (*enter)(int device, struct gpu_context *context_out);
    void (*leave)(struct gpu_context context);
    /* Loads the kernels and reports the device's memory. Fails if this build has no code for the
     * device. */
    int (*inspect)(size_t *free_bytes_out, size_t *total_bytes_out);
    /* Sets the device to -1 for memory that is on no device. */
    int (*locate)(const void *memory, int *device_out);
    /* Kernels can use pinned memory too, over the bus. */
    int (*allocate)(bool pinned, size_t bytes, void **memory_out);
    int (*release)(bool pinned, void *memory);
    /* Sets the device to -1 for a stream that is being captured in a graph. */
    int (*stream_locate)(void *stream, int *device_out);
    int (*stream_make)(void **stream_out);
    int (*stream_free)(void *stream);
    int (*wait)(void *stream);
    /* An event marks a point in a stream. event_wait makes the host wait for that point, and
     * event_follow only makes a stream's later work wait for it. */
    int (*event_make)(void **event_out);
    int (*event_free)(void *event);
    int (*event_record)(void *event, void *stream);
    int (*event_wait)(void *event);
    int (*event_follow)(void *event, void *stream);
    int (*copy)(const struct gpu_copy *copy, void *stream);
    int (*fill)(void *memory, int byte, size_t width, size_t rows, size_t pitch, void *stream);
    int (*sort)(struct gpu_sort *sort, void *stream);
    /* Sets the job's factors from its step. */
    void (*prepare)(struct step_job *job);
    int (*launch)(enum gpu_kernel kernel, const struct gpu_grid *grid, uint64_t blocks,
                  void *stream);
};

/* The symbol is weak, so its address is NULL in a build without CUDA. */
extern const struct gpu_driver gpu_driver __attribute__((weak, visibility("hidden")));

#endif
