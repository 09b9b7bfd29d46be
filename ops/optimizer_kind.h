/* What an optimizer's header defines. With NAME as its name in optimizers.def:
 *
 *   NAME_kind            Its parameters, their defaults, and its state.
 *   struct NAME_factors  The numbers that all rows share in one step.
 *   NAME_prepare         Computes the factors, once for a step, on the CPU.
 *   NAME_reach           Returns an upper bound on the magnitude of anything that the step computes
 *                        from moderate values. O2 in ops.h relies on it.
 *   NAME_update          Applies the step to the current columns of one row.
 *
 * The header is compiled as C for each SIMD width and as C++ for the GPU. So it does arithmetic
 * with lanes.h, reaches the row through row_update.h, and designates fields in their declared
 * order. */
#ifndef OPS_OPTIMIZER_KIND_H
#define OPS_OPTIMIZER_KIND_H

#include "base/error.h"
#include "ops/row_update.h"

/* An optimizer's state consists of count parts, such as Adam's two moments. In a new row the first
 * part is initial_accumulator, and the others are 0. */
struct state_shape {
    /* Optimizers of one family can continue each other's rows if their names are the same. */
    embtier_optimizer_kind family;
    const char *const *names; /* Keras's names for the parts; only count are in use. */
    uint32_t count;
    bool row_wise; /* Each part is one float, rather than one for each weight. */
    /* The parts that hold sums of squares. A negative value there would make a square root NaN. */
    uint32_t first_square, square_count;
};

#define NO_FIRST_PASS(factors, row) (void)0
#define FIELD(name) offsetof(embtier_optimizer, name)

struct optimizer_kind {
    const char *name;
    /* The fields of embtier_optimizer that it uses, with their defaults. The others must be 0. */
    struct parameter {
        size_t field;
        double initial;
    } parameters[8];
    struct state_shape (*state)(const embtier_optimizer *optimizer);
    /* Checks what the ranges in optimizer_parameters.def cannot express. It may be NULL. */
    embtier_status (*check)(const embtier_optimizer *optimizer);
};

#endif
