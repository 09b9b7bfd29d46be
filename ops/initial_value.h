/* The initial weights of a key. These bits are part of the stored format, and
 * docs/reference/initializers.md specifies them: a change here would alter every absent row of
 * every existing store. */
#ifndef OPS_INITIAL_VALUE_H
#define OPS_INITIAL_VALUE_H

#include "ops/random.h"

/* Uniform on [0, 1). */
LANES_INLINE lanes unit_uniform(lanes_u32 bits)
{
    return lanes_from_signed(bits >> 8) * 0x1p-24F;
}

/* Uniform on (-1, 1), and symmetric about zero. */
LANES_INLINE lanes signed_uniform(lanes_u32 bits)
{
    return lanes_from_signed(((bits >> 7) | 1U) - 0x1000000U) * 0x1p-24F;
}

/* The standard normal's quantile at (1 + x) / 2. Three square roots stand in for the usual
 * logarithm: they round alike on every CPU, and flatten the tails enough for one polynomial. */
LANES_INLINE lanes normal_quantile(lanes x)
{
    lanes t = 1.0F - lanes_sqrt(lanes_sqrt(lanes_sqrt((1.0F - x) * (1.0F + x))));
    lanes p = 12.35618F * t - 27.07546F;
    p = p * t + 27.35775F;
    p = p * t - 14.31332F;
    p = p * t + 3.068119F;
    p = p * t + 2.05563F;
    p = p * t + 2.637438F;
    p = p * t + 1.253199F;
    return p * x;
}

LANES_INLINE lanes unit_normal(lanes_u32 bits)
{
    return normal_quantile(signed_uniform(bits));
}

/* The factor is the normal's mass within two std, rounded down so that no value passes the cut. */
LANES_INLINE lanes unit_truncated_normal(lanes_u32 bits)
{
    return normal_quantile(signed_uniform(bits) * 0.95448F);
}

#endif
