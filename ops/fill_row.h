/* Writing one whole row, rounding to the nearest, for the loops of the CPU and the GPU. */
#ifndef OPS_FILL_ROW_H
#define OPS_FILL_ROW_H

#include "ops/initial_value.h"
#include "ops/weights.h"

/* Where a row's float32 values come from: the caller's floats if given is set, otherwise an
 * initializer that draws them as they are read. */
struct source {
    bool given;
    const float *floats;
    embtier_initializer_kind kind;
    float offset, scale;
    uint64_t state;
};

/* The caller must set the result's state for each row, with row_state. */
LANES_INLINE struct source source_of(const embtier_initializer *initializer)
{
    struct source source = {.kind = initializer->kind,
                            .offset = (float)initializer->mean,
                            .scale = (float)initializer->std};
    if (source.kind == EMBTIER_CONSTANT) source.offset = (float)initializer->value;
    if (source.kind == EMBTIER_UNIFORM) {
        source.offset = (float)initializer->low;
        source.scale = (float)initializer->high - source.offset;
    }
    return source;
}

/* Lanes past the end of the row are unspecified. */
LANES_INLINE lanes source_load(const struct source *source, size_t column, size_t dim)
{
    if (source->given) return lanes_load(source->floats + column, dim - column);
    if (source->kind == EMBTIER_CONSTANT) return lanes_all(source->offset);
    lanes_u32 bits = random_bits(source->state, column);
    lanes unit = source->kind == EMBTIER_UNIFORM  ? unit_uniform(bits)
                 : source->kind == EMBTIER_NORMAL ? unit_normal(bits)
                                                  : unit_truncated_normal(bits);
    return source->offset + source->scale * unit;
}

/* The fill functions return whether the type can hold the row. */

LANES_INLINE bool fill_halves(struct row_format format, const struct source *source, void *row)
{
    bool float16 = format.type == EMBTIER_FLOAT16;
    uint32_t infinity = float16 ? 0x7C00U : 0x7F80U;
    lanes_u32 marks = {0};
    for (size_t column = 0; column < format.dim; column += LANES) {
        lanes value = source_load(source, column, format.dim), size = lanes_abs(value);
        lanes_u32 rounded = float16 ? float16_nearest(size) : bfloat16_nearest(size);
        marks |= lanes_select_bits(rounded == infinity, ~mark_non_finite(value), (lanes_u32){0});
        halves_store(format, row, column, value, rounded);
    }
    return !any_marked(marks);
}

LANES_INLINE bool find_range(const struct source *source, size_t dim, struct int8_range *range_out)
{
    lanes lows = lanes_all(INFINITY), highs = lanes_all(-INFINITY);
    lanes_u32 marks = {0};
    for (size_t column = 0; column < dim; column += LANES) {
        /* Adding 0 turns -0 into +0, so the order of the comparisons cannot change a bit. */
        lanes value = source_load(source, column, dim) + 0.0F;
        marks |= mark_non_finite(value);
        lows = lanes_min(lanes_pad(value, dim - column, lows), lows);
        highs = lanes_max(lanes_pad(value, dim - column, highs), highs);
    }
    float low[LANES], high[LANES];
    memcpy(low, &lows, sizeof low);
    memcpy(high, &highs, sizeof high);
    for (size_t lane = 1; lane < LANES; lane++) {
        low[0] = low[lane] < low[0] ? low[lane] : low[0];
        high[0] = high[lane] > high[0] ? high[lane] : high[0];
    }
    *range_out = (struct int8_range){(high[0] - low[0]) / 255, low[0]};
    return !any_marked(marks) && isfinite(255 * range_out->scale + range_out->bias);
}

LANES_INLINE bool fill_int8(struct row_format format, const struct source *source, char *row)
{
    struct int8_range range;
    if (!find_range(source, format.dim, &range)) return false;
    for (size_t column = 0; column < format.dim; column += LANES) {
        size_t left = format.dim - column;
        lanes above = source_load(source, column, format.dim) - range.bias;
        lanes steps = lanes_min(lanes_quotient(above, lanes_all(range.scale)), lanes_all(255));
        /* Floats near 2^23 are integers, so the addition rounds, and the low byte is the result. */
        lanes_u32 bits = lanes_bits(lanes_pad(steps, left, (lanes){0}) + 0x1p23F);
        lanes_u8 packed = LANES_TRUNCATE(LANES_TRUNCATE(bits, lanes_u16), lanes_u8);
        packed_store(row + column, 1, left, &packed);
    }
    memcpy(row + format.stored_bytes - sizeof range, &range, sizeof range);
    return true;
}

LANES_INLINE bool fill_narrow(struct row_format format, const struct source *source, char *row)
{
    size_t padded_bytes = format.stored_bytes;
    if (format.type == EMBTIER_INT8) padded_bytes -= sizeof(struct int8_range);
    memset(row + padded_bytes - 4, 0, 4);
    return format.type == EMBTIER_INT8 ? fill_int8(format, source, row)
                                       : fill_halves(format, source, row);
}

LANES_INLINE void fill_plain(struct row_format format, double value, char *row)
{
    /* bits holds two copies of an int32, or one 64-bit value. */
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (format.type == EMBTIER_INT64) bits = (uint64_t)(int64_t)value;
    if (format.type == EMBTIER_INT32) bits = (uint32_t)(int32_t)value * UINT64_C(0x100000001);
    size_t at = 0;
    for (; at + 8 <= format.stored_bytes; at += 8) memcpy(row + at, &bits, 8);
    if (at < format.stored_bytes) memcpy(row + at, &bits, 4);
}

#endif
