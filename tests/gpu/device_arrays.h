/* Moves the arrays of the public calls to the device, so that any test can be run with them. The
 * linker puts these calls in place of the library's. */
#ifndef TESTS_GPU_DEVICE_ARRAYS_H
#define TESTS_GPU_DEVICE_ARRAYS_H

#include "engine/rig.h"

/* Whether calls move their arrays. A call that already names device memory is never changed. */
extern bool device_arrays;

/* Returns a copy on the device, or NULL for NULL. The copy is queued on device_stream(), and not
 * waited for. */
void *device_copy(const void *array, size_t bytes);
void *device_stream(void);
void device_read(void *to, const void *from, size_t bytes);
/* Free all the copies. */
void device_release(void);

/* Returns options with the smallest GPU and DRAM budgets, over the log. The test fails if there is
 * no GPU. */
embtier_store_options gpu_options(void);

#endif
