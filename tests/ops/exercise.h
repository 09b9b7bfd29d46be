/* Run every kernel on every row type, and hash all that it gives. Nothing here needs Criterion. */
#ifndef TESTS_OPS_EXERCISE_H
#define TESTS_OPS_EXERCISE_H

#include "tests/ops/samples.h"

enum kernel {
    INITIALIZE,
    NARROW,
    SQUARES,
    GATHER,
    POOL,
    WEIGHT_GRADIENTS,
    BAG_FACTORS,
    SUM,
    UPDATE,
    KERNELS
};

struct outcome {
    uint64_t hashes[KERNELS];
    bool mode_kept;
};

/* Run every set in every mode, and give the scalar set's outcome. Returns NULL if all agree with
 * it, and else says which differs. */
const char *exercise_all(size_t dim, struct outcome *expected_out);

#endif
