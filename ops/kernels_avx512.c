/* The kernels at AVX-512's width. */
#if defined(__x86_64__)

#define LANES 16
#define LANES_TARGET __attribute__((target("avx512f")))
#include "ops/kernel_loops.h"

#include <immintrin.h>

LANES_INLINE __mmask16 first_lanes(size_t count)
{
    return (__mmask16)((1U << count) - 1);
}

LANES_INLINE lanes lanes_load_part(const float *from, size_t count)
{
    return _mm512_maskz_loadu_ps(first_lanes(count), from);
}

LANES_INLINE void lanes_store_part(float *to, size_t count, lanes value)
{
    _mm512_mask_storeu_ps(to, first_lanes(count), value);
}

LANES_INLINE lanes lanes_sqrt(lanes value)
{
    return _mm512_sqrt_ps(value);
}

LANES_INLINE lanes_u32 lanes_max_bits(lanes_u32 a, lanes_u32 b)
{
    return (lanes_u32)_mm512_max_epu32((__m512i)a, (__m512i)b);
}

LANES_INLINE lanes_u32 lanes_from_u8(lanes_u8 packed)
{
    return (lanes_u32)_mm512_cvtepu8_epi32((__m128i)packed);
}

LANES_INLINE lanes_u32 lanes_from_u16(lanes_u16 packed)
{
    return (lanes_u32)_mm512_cvtepu16_epi32((__m256i)packed);
}

LANES_INLINE lanes lanes_from_float16(lanes_u16 packed)
{
    return _mm512_cvtph_ps((__m256i)packed);
}

LANES_INLINE doubles doubles_of_first_half(lanes value)
{
    return _mm512_cvtps_pd(_mm512_castps512_ps256(value));
}

LANES_INLINE doubles doubles_of_second_half(lanes value)
{
    return _mm512_cvtps_pd((__m256)_mm512_extractf64x4_pd((__m512d)value, 1));
}

const struct kernels kernels_avx512 = KERNEL_SET("avx512");

#endif
