/* Initial values, written from docs/reference/initializers.md. */
#include "arithmetic.h"

#include <math.h>
#include <string.h>

uint64_t mix64(uint64_t x)
{
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
    return x ^ (x >> 31);
}

static uint32_t mix32(uint32_t x)
{
    x = (x ^ (x >> 16)) * 0x85EBCA6BU;
    x = (x ^ (x >> 13)) * 0xC2B2AE35U;
    return x ^ (x >> 16);
}

static float quantile(float x)
{
    static const float coefficients[] = {-27.07546F, 27.35775F, -14.31332F, 3.068119F,
                                         2.05563F,   2.637438F, 1.253199F};
    float t = 1 - sqrtf(sqrtf(sqrtf((1 - x) * (1 + x))));
    float p = 12.35618F;
    for (size_t i = 0; i < sizeof coefficients / sizeof *coefficients; i++)
        p = p * t + coefficients[i];
    return p * x;
}

static float value_of(const embtier_initializer *initializer, uint32_t bits)
{
    if (initializer->kind == EMBTIER_CONSTANT) return (float)initializer->value;
    if (initializer->kind == EMBTIER_UNIFORM) {
        float low = (float)initializer->low;
        float u = (float)(bits >> 8) * 0x1p-24F;
        return low + ((float)initializer->high - low) * u;
    }
    float x = (float)((int32_t)((bits >> 7) | 1) - 16777216) * 0x1p-24F;
    if (initializer->kind == EMBTIER_TRUNCATED_NORMAL) x *= 0.95448F;
    return (float)initializer->mean + (float)initializer->std * quantile(x);
}

uint32_t random_bits(uint64_t seed, int64_t key, uint32_t column)
{
    uint64_t state = mix64(mix64(seed + 0x9E3779B97F4A7C15U) ^ (uint64_t)key);
    return mix32(mix32((uint32_t)state + column * 0x9E3779B9U) ^ (uint32_t)(state >> 32));
}

void initial_weights(const struct model_spec *spec, int64_t key, float *weights_out)
{
    const double value = spec->initializer.value;
    const uint64_t seed = spec->seed;
    for (size_t j = 0; j < spec->dim; j++) {
        if (spec->row_type == EMBTIER_INT32)
            memcpy(weights_out + j, &(int32_t){(int32_t)value}, 4);
        else if (spec->row_type == EMBTIER_INT64)
            memcpy(weights_out + 2 * j, &(int64_t){(int64_t)value}, 8);
        else if (spec->row_type == EMBTIER_FLOAT64)
            memcpy(weights_out + 2 * j, &value, 8);
        else
            weights_out[j] = value_of(&spec->initializer, random_bits(seed, key, (uint32_t)j));
    }
    round_to_nearest(spec, weights_out);
}
