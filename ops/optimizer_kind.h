/* How an optimizer's file describes its options and its slots. */
#ifndef OPS_OPTIMIZER_KIND_H
#define OPS_OPTIMIZER_KIND_H

#include "base/error.h"
#include "ops/row_update.h"

/* In a fresh row the first slot is initial_accumulator, and the others are 0. */
struct state_shape {
    /* Optimizers of one family can continue each other's rows if their names are the same. */
    embtier_optimizer_kind family;
    const char *const *names; /* Keras's names for them. Only the first count are in use. */
    uint32_t count;
    bool row_wise; /* A slot is one float, rather than one for each weight. */
    /* The slots that hold squares, and that have no root if they are negative. */
    uint32_t first_square, square_count;
};

#define NO_FIRST_PASS(factors, row) (void)0
#define FIELD(name) offsetof(embtier_optimizer, name)

struct optimizer_kind {
    const char *name;
    /* The fields that it uses, with their defaults. Any other must be 0. */
    struct parameter {
        size_t field;
        double initial;
    } parameters[8];
    struct state_shape (*state)(const embtier_optimizer *optimizer);
    /* What the range of each field, in optimizer.c, leaves unchecked. It may be NULL. */
    embtier_status (*check)(const embtier_optimizer *optimizer);
};

#endif
