/* Loading a row's stored weights as float32, and rounding to 16 bits. docs/reference/rows.md
 * specifies the bits. */
#ifndef OPS_WEIGHTS_H
#define OPS_WEIGHTS_H

#include "ops/ops.h"
#include "ops/packed.h"
#include "ops/random.h"
#include "ops/reduce.h"

/* The GPU caches no quantized row. */
#ifndef LANES_IN_THREAD_GROUPS
#include "ops/encodings.h"
#endif

#define FLOAT16_MAX 65504.0F
#define BFLOAT16_MAX 0x1.FEp127F

/* The trailer of an int8 row. A byte b stands for b * scale + bias. */
struct int8_range {
    float scale, bias;
};

/* Returns the format with a constant type, so that the loops that inline it do not branch on the
 * type. */
LANES_INLINE struct row_format format_as(struct row_format format, embtier_row_type type)
{
    format.type = type;
    format.encoding = EMBTIER_ENCODING_NONE;
    return format;
}

LANES_INLINE lanes int8_value(lanes_u8 packed, struct int8_range range)
{
    return lanes_from_signed(lanes_from_u8(packed)) * range.scale + range.bias;
}

LANES_INLINE lanes halves_value(struct row_format format, lanes_u16 packed)
{
    return format.type == EMBTIER_FLOAT16 ? lanes_from_float16(packed)
                                          : lanes_from_bits(lanes_from_u16(packed) << 16);
}

/* Loads the weights from a column on. left is the number of columns that remain; lanes past them
 * are zero. */
LANES_INLINE lanes weights_load_part(struct row_format format, const void *row, size_t column,
                                     size_t left)
{
    const char *bytes = (const char *)row;
#ifndef LANES_IN_THREAD_GROUPS
    if (format.encoding) return encoded_load(format, bytes, column, left);
#endif
    if (format.type == EMBTIER_FLOAT32) return lanes_load((const float *)row + column, left);
    if (format.type == EMBTIER_INT8) {
        struct int8_range range;
        lanes_u8 packed;
        memcpy(&range, bytes + format.stored_bytes - sizeof range, sizeof range);
        packed_load(bytes + column, 1, left, &packed);
        return lanes_pad(int8_value(packed, range), left, (lanes){0});
    }
    lanes_u16 packed;
    packed_load(bytes + 2 * column, 2, left, &packed);
    return lanes_pad(halves_value(format, packed), left, (lanes){0});
}

LANES_INLINE lanes weights_load(struct row_format format, const void *row, size_t column)
{
    return weights_load_part(format, row, column, format.dim - column);
}

LANES_INLINE double weights_squares(struct row_format format, const void *row)
{
    struct dot dot;
    dot_start(&dot);
    FOR_COLUMNS (column, format.dim) {
        lanes w = weights_load(format, row, column);
        dot_add(&dot, w, w);
    }
    return dot_total(&dot);
}

/* Returns the factor by which a lookup or a step with this max_norm scales the row's weights. */
LANES_INLINE float max_norm_factor(struct row_format format, const void *row, float max_norm)
{
    return norm_factor(weights_squares(format, row), max_norm);
}

/* The rounding functions take a magnitude, and return its 15 bits without the sign. */

LANES_INLINE lanes_u32 float16_nearest(lanes size)
{
    lanes_u32 bits = lanes_bits(lanes_min(size, lanes_all(65536)));
    lanes_u32 normal = ((bits + 0xFFFU + (bits >> 13 & 1U)) >> 13) - (112U << 10);
    /* Near 0.5, float32's spacing equals that of float16's denormals, so the addition rounds. */
    lanes_u32 denormal = lanes_bits(size + 0.5F) - 0x3F000000U;
    return lanes_select_bits(size < 0x1p-14F, denormal, normal);
}

LANES_INLINE lanes_u32 bfloat16_nearest(lanes size)
{
    lanes_u32 bits = lanes_bits(size);
    return (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
}

/* Random bits are added below the last bit that is kept, so they carry into it with a probability
 * equal to the dropped fraction. */
LANES_INLINE lanes_u32 float16_stochastic(lanes size, lanes_u32 random)
{
    /* Denormals have the spacing of the smallest normal numbers, so they round among those. */
    lanes_i32 denormal = size < 0x1p-14F;
    lanes lifted = lanes_select(denormal, size + 0x1p-14F, lanes_min(size, lanes_all(FLOAT16_MAX)));
    lanes_u32 rounded = ((lanes_bits(lifted) + (random >> 19)) >> 13) - (112U << 10);
    return lanes_select_bits(denormal, rounded - 0x400U, rounded);
}

LANES_INLINE lanes_u32 bfloat16_stochastic(lanes size, lanes_u32 random)
{
    return (lanes_bits(lanes_min(size, lanes_all(BFLOAT16_MAX))) + (random >> 16)) >> 16;
}

/* Returns 16-bit weights, from their rounded magnitudes and the signs of value. A NaN stays NaN. */
LANES_INLINE lanes_u32 halves_bits(struct row_format format, lanes value, lanes_u32 rounded)
{
    lanes_u32 nan = (lanes_u32){0} + (format.type == EMBTIER_FLOAT16 ? 0x7E00U : 0x7FC0U);
    return lanes_select_bits(lanes_abs(value) <= INFINITY,
                             rounded | (lanes_bits(value) >> 16 & 0x8000U), nan);
}

LANES_INLINE void halves_store(struct row_format format, void *row, size_t column, lanes value,
                               lanes_u32 rounded)
{
    size_t left = format.dim - column;
    lanes_u32 bits = halves_bits(format, value, rounded);
    bits = lanes_bits(lanes_pad(lanes_from_bits(bits), left, (lanes){0}));
    lanes_u16 packed = LANES_TRUNCATE(bits, lanes_u16);
    packed_store((char *)row + 2 * column, 2, left, &packed);
}

/* Returns the seed of one step's stochastic rounding, for row_state. It differs from the seed of
 * the initial values. */
LANES_INLINE uint64_t rounding_seed(uint64_t seed, uint64_t step)
{
    return mix64(seed + 0xD1B54A32D192ED03U) + step;
}

/* Returns the rounded magnitudes of a step's results. */
LANES_INLINE lanes_u32 halves_stochastic(struct row_format format, size_t column, lanes value,
                                         uint64_t state)
{
    lanes size = lanes_abs(value);
    lanes_u32 random = random_bits(state, column);
    return format.type == EMBTIER_FLOAT16 ? float16_stochastic(size, random)
                                          : bfloat16_stochastic(size, random);
}

#endif
