/* Run every kernel on every row type, and hash all that it gives. Nothing here needs Criterion. */
#ifndef TESTS_OPS_EXERCISE_H
#define TESTS_OPS_EXERCISE_H

#include "tests/ops/samples.h"

/* The states in which a caller may have left the CPU. */
enum mode { DEFAULT, UPWARD, DOWNWARD, TOWARD_ZERO, FLUSH, TRAP, MODES };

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

struct outcome exercise(const struct kernels *set, enum mode mode, size_t dim);

/* NULL if the outcome is right; else the name of a kernel that differs, or of the mode. */
const char *outcome_fault(const struct outcome *actual, const struct outcome *expected);

#endif
