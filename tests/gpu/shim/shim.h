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
    /* If not 0, these count down. The allocation that ends the first is refused. The launch or copy
     * that ends the second breaks the card. */
    uint64_t allocations_left, operations_left;
    bool broken, capturing;
    bool started[2]; /* It is two devices, which share that memory. */
};

extern struct shim_card shim_card;

/* Host memory then passes for the device's, so that a tensor on the CPU can stand for CUDA's. */
extern bool shim_takes_host_pointers;

#ifdef __cplusplus
}
#endif
#endif
