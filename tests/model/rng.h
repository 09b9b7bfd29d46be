/* Seeded random numbers (SplitMix64), so that a test replays from its seed. */
#ifndef TESTS_MODEL_RNG_H
#define TESTS_MODEL_RNG_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct rng {
    uint64_t state; /* Any seed will do. */
};

static inline uint64_t rng_next(struct rng *rng)
{
    uint64_t x = rng->state += 0x9e3779b97f4a7c15U;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

static inline uint64_t rng_below(struct rng *rng, uint64_t limit)
{
    return rng_next(rng) % limit;
}

static inline bool rng_one_in(struct rng *rng, uint64_t odds)
{
    return rng_below(rng, odds) == 0;
}

/* The values are between -1 and 1 with full mantissas, so a sum in the wrong order has other
 * bits. */
static inline void rng_fill(struct rng *rng, float *values, size_t count)
{
    for (size_t i = 0; i < count; i++) values[i] = (float)(int32_t)rng_next(rng) * 0x1p-31F;
}

#endif
