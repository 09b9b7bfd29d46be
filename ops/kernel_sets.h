/* The kernel sets. Each exists only in a build for its own architecture. */
#ifndef OPS_KERNEL_SETS_H
#define OPS_KERNEL_SETS_H

#include "ops/ops.h"

extern const struct kernels kernels_scalar, kernels_avx2, kernels_avx512, kernels_neon;

#endif
