/* `lanes`, the vector type that all arithmetic is written in: LANES floats, with C's operators.
 *
 * Only reduce.h combines different lanes, so the width cannot change a result. A SIMD kernel file
 * defines LANES and LANES_TARGET before it includes this, and supplies the functions that are only
 * declared here, in packed.h and in reduce.h. By default `lanes` is a plain float, as the scalar
 * reference and a GPU thread need. */
#ifndef OPS_LANES_H
#define OPS_LANES_H

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#define LANES 1
#endif
#ifndef LANES_TARGET
#define LANES_TARGET
#endif
#define LANES_INLINE static inline __attribute__((always_inline)) LANES_TARGET

/* Loops over a row's columns, in the order that reduce.h needs. On a GPU, a thread group shares
 * the columns. */
#ifndef FOR_COLUMNS
#define FOR_COLUMNS(column, dim) for (size_t column = 0; (column) < (dim); (column) += LANES)
#endif

#if LANES == 1

typedef float lanes;
typedef uint32_t lanes_u32;
typedef int32_t lanes_i32; /* This is also the type of a comparison. */
typedef float lanes_unaligned __attribute__((may_alias));

LANES_INLINE lanes lanes_load(const float *from, size_t floats_left)
{
    (void)floats_left;
    return *(const lanes_unaligned *)from;
}

LANES_INLINE void lanes_store(float *to, size_t floats_left, lanes value)
{
    (void)floats_left;
    *(lanes_unaligned *)to = value;
}

LANES_INLINE lanes lanes_sqrt(lanes value)
{
    return sqrtf(value);
}

LANES_INLINE lanes lanes_from_signed(lanes_u32 value)
{
    return (float)(int32_t)value;
}

LANES_INLINE lanes_u32 lanes_select_bits(lanes_i32 condition, lanes_u32 yes, lanes_u32 no)
{
    return condition ? yes : no;
}

LANES_INLINE lanes_u32 lanes_max_bits(lanes_u32 a, lanes_u32 b)
{
    return a > b ? a : b;
}

#else

typedef float lanes __attribute__((vector_size(4 * LANES)));
typedef uint32_t lanes_u32 __attribute__((vector_size(4 * LANES)));
typedef int32_t lanes_i32 __attribute__((vector_size(4 * LANES)));
typedef float lanes_unaligned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* Partial loads and stores touch only count floats, fewer than LANES. Other lanes load as 0. */
LANES_INLINE lanes lanes_load_part(const float *from, size_t count);
LANES_INLINE void lanes_store_part(float *to, size_t count, lanes value);
LANES_INLINE lanes lanes_sqrt(lanes value);
LANES_INLINE lanes_u32 lanes_max_bits(lanes_u32 a, lanes_u32 b);

/* Loads and stores stop at the end of the row, which has floats_left floats remaining. */
LANES_INLINE lanes lanes_load(const float *from, size_t floats_left)
{
    if (__builtin_expect(floats_left < LANES, 0)) return lanes_load_part(from, floats_left);
    return *(const lanes_unaligned *)from;
}

LANES_INLINE void lanes_store(float *to, size_t floats_left, lanes value)
{
    if (__builtin_expect(floats_left < LANES, 0))
        lanes_store_part(to, floats_left, value);
    else
        *(lanes_unaligned *)to = value;
}

LANES_INLINE lanes lanes_from_signed(lanes_u32 value)
{
    return __builtin_convertvector((lanes_i32)value, lanes);
}

LANES_INLINE lanes_u32 lanes_select_bits(lanes_i32 condition, lanes_u32 yes, lanes_u32 no)
{
    return (yes & (lanes_u32)condition) | (no & ~(lanes_u32)condition);
}

#endif

LANES_INLINE lanes_u32 lanes_bits(lanes value)
{
    lanes_u32 bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

LANES_INLINE lanes lanes_from_bits(lanes_u32 bits)
{
    lanes value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

LANES_INLINE lanes lanes_all(float value)
{
    return value - (lanes){0}; /* Adding 0 would lose a -0. */
}

LANES_INLINE lanes lanes_select(lanes_i32 condition, lanes yes, lanes no)
{
    return lanes_from_bits(lanes_select_bits(condition, lanes_bits(yes), lanes_bits(no)));
}

/* lanes_min and lanes_max return b if either value is NaN, or if they are equal. */
LANES_INLINE lanes lanes_min(lanes a, lanes b)
{
    return lanes_select(a < b, a, b);
}

LANES_INLINE lanes lanes_max(lanes a, lanes b)
{
    return lanes_select(a > b, a, b);
}

LANES_INLINE lanes lanes_abs(lanes value)
{
    return lanes_from_bits(lanes_bits(value) & 0x7FFFFFFFU);
}

/* Clamps to the range from -limit to limit. A NaN stays NaN. */
LANES_INLINE lanes lanes_clip(lanes value, float limit)
{
    return lanes_max(lanes_all(-limit), lanes_min(lanes_all(limit), value));
}

/* Divides, but returns 0 in each lane whose divisor is 0. */
LANES_INLINE lanes lanes_quotient(lanes dividend, lanes divisor)
{
    return lanes_select(divisor != 0.0F, dividend / divisor, (lanes){0});
}

LANES_INLINE lanes_i32 lanes_finite(lanes value)
{
    return lanes_abs(value) <= FLT_MAX;
}

/* A lane's top bit is set if its value is not finite: only a full exponent carries that far. */
LANES_INLINE lanes_u32 mark_non_finite(lanes value)
{
    return (lanes_bits(value) & 0x7F800000U) + 0x00800000U;
}

LANES_INLINE bool any_marked(lanes_u32 marks)
{
    uint32_t each[LANES], all = 0;
    memcpy(each, &marks, sizeof each);
    for (size_t lane = 0; lane < LANES; lane++) all |= each[lane];
    return all >> 31;
}

/* A "peak" holds the bits of the largest magnitude that each lane has seen. Compared as unsigned
 * integers, those bits keep the order of the magnitudes, with NaN above infinity and any negative
 * value above NaN. */
LANES_INLINE lanes_u32 peak_raise(lanes_u32 peak, lanes value)
{
    return lanes_max_bits(peak, lanes_bits(lanes_abs(value)));
}

LANES_INLINE bool peak_is_within(lanes_u32 peak, float limit)
{
    /* The sum carries into the top bit of each lane that is above the limit. */
    return !any_marked(peak | (peak + (0x7FFFFFFFU - lanes_bits(lanes_all(limit)))));
}

/* Returns the column of each lane, given the column of the first. */
LANES_INLINE lanes_u32 lanes_columns(size_t first)
{
    const uint32_t offsets[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    lanes_u32 columns;
    memcpy(&columns, offsets, sizeof columns);
    return columns + (uint32_t)first;
}

/* Replace the lanes that lie past the end of the row. */
LANES_INLINE lanes lanes_pad(lanes value, size_t floats_left, lanes padding)
{
    if (__builtin_expect(floats_left >= LANES, 1)) return value;
    return lanes_select((lanes_i32)lanes_columns(0) < (int32_t)floats_left, value, padding);
}

#endif
