/* The checks of a feature that need no table. */
#ifndef API_C_FEATURE_CHECKS_H
#define API_C_FEATURE_CHECKS_H

#include "api/c/options.h"

/* What a kind of call does with its features' arrays, and so which of them it checks. */
struct call_shape {
    bool has_output, has_gradients;
    /* The call changes rows, so its weights must be finite, and the features of a table must agree
     * on the step's options. */
    bool steps;
};

static const struct call_shape LOOKUP = {.has_output = true};
static const struct call_shape WEIGHT_GRADIENTS = {.has_output = true, .has_gradients = true};
static const struct call_shape KEYS_ONLY = {0};
static const struct call_shape APPLY = {.has_gradients = true, .steps = true};
static const struct call_shape NORM = {.has_gradients = true};

embtier_status check_offsets(const struct feature *feature);
/* Checks that rows of this type support this kind of call. */
embtier_status check_type(const struct feature *feature, struct call_shape shape,
                          embtier_row_type type);
embtier_status check_arrays(const struct feature *feature, struct call_shape shape, uint32_t dim);

#endif
