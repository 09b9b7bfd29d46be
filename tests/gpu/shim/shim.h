/* What a test may see and change of the simulated GPU. */
#ifndef TESTS_GPU_SHIM_SHIM_H
#define TESTS_GPU_SHIM_SHIM_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct shim_card {
    uint64_t total_bytes, used_bytes, pinned_bytes;
    uint64_t bytes_to_host, bytes_to_device;
    /* If not 0, these count down. The allocation that takes allocations_left to 0 is refused. The
     * launch or copy that takes operations_left to 0 breaks the card. */
    uint64_t allocations_left, operations_left;
    uint64_t seed; /* Draws the order of each launch's blocks. */
    bool broken;
    bool capturing;           /* Every stream is being captured in a graph. */
    bool capturing_elsewhere; /* Another thread captures a stream that no call is given. */
    bool started[2];          /* There are two devices, which share total_bytes. */
};

extern struct shim_card shim_card;

/* What one thread has asked of the card. A wait is one for a stream or an event. */
struct shim_tally {
    uint64_t launches, sorts, waits, copies, fills, device_allocations, pinned_allocations;
};

/* Returns the calling thread's counts, which it may reset. */
struct shim_tally *shim_counts(void);

/* If set, host memory is accepted as device memory, so that a CPU tensor can stand in for a CUDA
 * tensor. Work then runs as soon as it is queued, to keep its order with the CPU's operators. */
extern bool shim_takes_host_pointers;

#ifdef __cplusplus
}
#endif
#endif
