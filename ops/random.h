/* Random bits as a pure function of (seed, key, column). Initial values and stochastic rounding
 * draw on them, so they are part of the stored format: docs/reference/initializers.md specifies
 * them. */
#ifndef OPS_RANDOM_H
#define OPS_RANDOM_H

#include "ops/lanes.h"

LANES_INLINE uint64_t mix64(uint64_t x)
{
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
    return x ^ (x >> 31);
}

LANES_INLINE lanes_u32 mix32(lanes_u32 x)
{
    x = (x ^ (x >> 16)) * 0x85EBCA6BU;
    x = (x ^ (x >> 13)) * 0xC2B2AE35U;
    return x ^ (x >> 16);
}

LANES_INLINE uint64_t row_state(uint64_t seed, int64_t key)
{
    return mix64(mix64(seed + 0x9E3779B97F4A7C15U) ^ (uint64_t)key);
}

/* Lanes multiply 32 bits at a time. Each half of the state enters in a round of its own, because
 * with 32 bits alone a large table would have many rows that are shifted copies of others. */
LANES_INLINE lanes_u32 random_bits(uint64_t state, size_t column)
{
    lanes_u32 first = mix32(lanes_columns(column) * 0x9E3779B9U + (uint32_t)state);
    return mix32(first ^ (uint32_t)(state >> 32));
}

#endif
