/* Lanes of 8 and 16 bits, as narrow rows store them. A row is padded to whole 4-byte words, so its
 * last partial vector can be loaded and stored as floats. */
#ifndef OPS_PACKED_H
#define OPS_PACKED_H

#include "ops/lanes.h"

#if LANES == 1

typedef uint8_t lanes_u8;
typedef uint16_t lanes_u16;
#define LANES_TRUNCATE(value, type) ((type)(value))

LANES_INLINE lanes_u32 lanes_from_u8(lanes_u8 packed)
{
    return packed;
}

LANES_INLINE lanes_u32 lanes_from_u16(lanes_u16 packed)
{
    return packed;
}

LANES_INLINE lanes lanes_from_float16(lanes_u16 packed)
{
    uint32_t sign = (packed & 0x8000U) << 16, size = packed & 0x7FFFU;
    uint32_t bits = (size << 13) + (112U << 23);
    if (size < 0x0400U) bits = lanes_bits((float)size * 0x1p-24F);
    if (size >= 0x7C00U) bits |= 0x7F800000U;
    if (size > 0x7C00U) bits |= 0x00400000U; /* Hardware makes a NaN quiet. */
    return lanes_from_bits(sign | bits);
}

#else

typedef uint8_t lanes_u8 __attribute__((vector_size(LANES)));
typedef uint16_t lanes_u16 __attribute__((vector_size(2 * LANES)));
#define LANES_TRUNCATE(value, type) __builtin_convertvector(value, type)

LANES_INLINE lanes_u32 lanes_from_u8(lanes_u8 packed);
LANES_INLINE lanes_u32 lanes_from_u16(lanes_u16 packed);
LANES_INLINE lanes lanes_from_float16(lanes_u16 packed);

#endif

/* On a GPU, memcpy moves a byte at a time, so a 16-bit value moves by its own type. */
#ifdef LANES_IN_THREAD_GROUPS
#define PACKED_IS_WHOLE(bytes) ((bytes) == 2)
#else
#define PACKED_IS_WHOLE(bytes) false
#endif

/* Loads values of `bytes` each. The row has values_left remaining, and lanes past them are
 * unspecified. */
LANES_INLINE void packed_load(const void *from, size_t bytes, size_t values_left, void *packed_out)
{
    if (PACKED_IS_WHOLE(bytes)) {
        *(uint16_t *)packed_out = *(const uint16_t *)from;
    } else if (LANES == 1 || __builtin_expect(values_left >= LANES, 1)) {
        memcpy(packed_out, from, bytes * LANES);
    } else {
        lanes words = lanes_load((const float *)from, (values_left * bytes + 3) / 4 % LANES);
        memcpy(packed_out, &words, bytes * LANES);
    }
}

/* This may write the padding, so the lanes past the end of the row must be zero. */
LANES_INLINE void packed_store(void *to, size_t bytes, size_t values_left, const void *packed)
{
    if (PACKED_IS_WHOLE(bytes)) {
        *(uint16_t *)to = *(const uint16_t *)packed;
    } else if (LANES == 1 || __builtin_expect(values_left >= LANES, 1)) {
        memcpy(to, packed, bytes * LANES);
    } else {
        lanes words = {0};
        memcpy(&words, packed, bytes * LANES);
        lanes_store((float *)to, (values_left * bytes + 3) / 4 % LANES, words);
    }
}

#endif
