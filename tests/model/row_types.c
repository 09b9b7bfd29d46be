/* Rounding and norms, written from docs/reference/rows.md. Weights are finite. */
#include "arithmetic.h"

#include <math.h>
#include <string.h>

bool is_trained(const struct model_spec *spec)
{
    return spec->row_type <= EMBTIER_BFLOAT16;
}

bool is_plain(const struct model_spec *spec)
{
    return spec->row_type >= EMBTIER_INT32;
}

static uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

float widen_float16(uint16_t bits)
{
    uint32_t size = bits & 0x7FFF;
    float value = size < 1024 ? (float)size * 0x1p-24F : float_of((size << 13) + (112 << 23));
    return bits >> 15 ? -value : value;
}

float widen_bfloat16(uint16_t bits)
{
    return float_of((uint32_t)bits << 16);
}

/* Rounds value to precision significant bits, and to a multiple of least_spacing. */
static float nearest(float value, int precision, double least_spacing)
{
    double spacing = float_of(bits_of(value) & 0x7F800000) / (double)(1 << (precision - 1));
    if (spacing < least_spacing) spacing = least_spacing;
    return (float)(rint(value / spacing) * spacing);
}

static void round_to_bytes(float *weights, size_t dim)
{
    float low = weights[0];
    float high = weights[0];
    for (size_t j = 0; j < dim; j++) {
        if (weights[j] < low) low = weights[j];
        if (weights[j] > high) high = weights[j];
    }
    float bias = low + 0;
    float scale = (high - bias) / 255;
    for (size_t j = 0; j < dim; j++)
        weights[j] =
            (scale == 0 ? 0 : rintf(fminf((weights[j] - bias) / scale, 255))) * scale + bias;
}

void round_to_nearest(const struct model_spec *spec, float *weights)
{
    if (spec->row_type == EMBTIER_INT8) round_to_bytes(weights, spec->dim);
    if (spec->row_type == EMBTIER_FLOAT16)
        for (size_t j = 0; j < spec->dim; j++) weights[j] = nearest(weights[j], 11, 0x1p-24);
    if (spec->row_type == EMBTIER_BFLOAT16)
        for (size_t j = 0; j < spec->dim; j++) weights[j] = nearest(weights[j], 8, 0x1p-133);
}

void round_stochastically(const struct model_spec *spec, int64_t key, uint64_t step, float *weights)
{
    if (spec->row_type == EMBTIER_FLOAT32) return;
    uint64_t seed = mix64(spec->seed + 0xD1B54A32D192ED03U) + step;
    for (uint32_t j = 0; j < spec->dim; j++) {
        uint32_t r = random_bits(seed, key, j);
        float a = fabsf(weights[j]);
        if (spec->row_type == EMBTIER_BFLOAT16)
            a = widen_bfloat16((bits_of(fminf(a, 0x1.FEp127F)) + (r >> 16)) >> 16);
        else if (a >= 0x1p-14F)
            a = widen_float16(((bits_of(fminf(a, 65504)) + (r >> 19)) >> 13) - (112 << 10));
        else
            a = widen_float16(((bits_of(a + 0x1p-14F) + (r >> 19)) >> 13) - (113 << 10));
        weights[j] = copysignf(a, weights[j]);
    }
}

double dot(const float *a, const float *b, size_t dim)
{
    double sums[16] = {0};
    for (size_t j = 0; j < dim; j++) sums[j % 16] += (double)a[j] * b[j];
    for (size_t half = 8; half; half /= 2)
        for (size_t j = 0; j < half; j++) sums[j] += sums[j + half];
    return sums[0];
}

void limit_norm(float *row, size_t dim, double most)
{
    if (isinf(most)) return;
    double norm = sqrt(dot(row, row, dim));
    if (!(norm > most)) return;
    for (size_t j = 0; j < dim; j++) row[j] *= (float)(most / norm);
}
