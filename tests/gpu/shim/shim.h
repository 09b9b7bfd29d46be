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
    bool broken, capturing;
    bool started[2]; /* There are two devices, which share total_bytes. */
};

extern struct shim_card shim_card;

/* If set, host memory is accepted as device memory, so that a CPU tensor can stand in for a CUDA
 * tensor. */
extern bool shim_takes_host_pointers;

#ifdef __cplusplus
}
#endif
#endif
