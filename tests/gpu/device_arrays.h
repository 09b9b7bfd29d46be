/* Moves the arrays of the public calls to the device, so that any test can be run with them. The
 * linker puts these calls in place of the library's. */
#ifndef TESTS_GPU_DEVICE_ARRAYS_H
#define TESTS_GPU_DEVICE_ARRAYS_H

#include "engine/rig.h"

/* Whether calls move their arrays. If not, or if they name device memory, they pass as they are. */
extern bool device_arrays;

/* A copy on the device, made by work on device_stream() that is not waited for. NULL for NULL. */
void *device_copy(const void *array, size_t bytes);
void *device_stream(void);
void device_read(void *to, const void *from, size_t bytes);
/* Free all the copies. */
void device_release(void);

/* The least budgets of GPU and DRAM, over the log. The test fails if there is no GPU. */
embtier_store_options gpu_options(void);

#endif
