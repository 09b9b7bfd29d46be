/* The reference kernels: one float at a time, on any CPU. */
#include "ops/kernel_loops.h"

const struct kernels kernels_scalar = KERNEL_SET("scalar");
