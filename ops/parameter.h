/* The check of one number in the options of an optimizer or initializer. */
#ifndef OPS_PARAMETER_H
#define OPS_PARAMETER_H

#include "base/error.h"

#include <float.h>
#include <math.h>

/* Arithmetic is float32, so the value must be finite there, and at least minimum. */
static inline embtier_status parameter_check(const char *owner, const char *name, double value,
                                             double minimum)
{
    if (!isfinite(value) || fabs(value) > FLT_MAX)
        return fail(EMBTIER_INVALID, "%s: %s is %g, but must be a finite float32", owner, name,
                    value);
    if (value < minimum)
        return fail(EMBTIER_INVALID, "%s: %s is %g, but must be at least %g", owner, name, value,
                    minimum);
    return EMBTIER_OK;
}

#endif
