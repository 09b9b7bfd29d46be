/* The kernels at AVX2's width. */
#if defined(__x86_64__)

#define LANES 8
#define LANES_TARGET __attribute__((target("avx2,f16c")))
#include "ops/kernel_loops.h"

#include <immintrin.h>

LANES_INLINE __m256i first_lanes(size_t count)
{
    return (__m256i)((lanes_i32)lanes_columns(0) < (int32_t)count);
}

LANES_INLINE lanes lanes_load_part(const float *from, size_t count)
{
    return _mm256_maskload_ps(from, first_lanes(count));
}

LANES_INLINE void lanes_store_part(float *to, size_t count, lanes value)
{
    _mm256_maskstore_ps(to, first_lanes(count), value);
}

LANES_INLINE lanes lanes_sqrt(lanes value)
{
    return _mm256_sqrt_ps(value);
}

LANES_INLINE lanes_u32 lanes_max_bits(lanes_u32 a, lanes_u32 b)
{
    return (lanes_u32)_mm256_max_epu32((__m256i)a, (__m256i)b);
}

LANES_INLINE lanes_u32 lanes_from_u8(lanes_u8 packed)
{
    return (lanes_u32)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)packed));
}

LANES_INLINE lanes_u32 lanes_from_u16(lanes_u16 packed)
{
    return (lanes_u32)_mm256_cvtepu16_epi32((__m128i)packed);
}

LANES_INLINE lanes lanes_from_float16(lanes_u16 packed)
{
    return _mm256_cvtph_ps((__m128i)packed);
}

LANES_INLINE doubles doubles_of_first_half(lanes value)
{
    return _mm256_cvtps_pd(_mm256_castps256_ps128(value));
}

LANES_INLINE doubles doubles_of_second_half(lanes value)
{
    return _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1));
}

const struct kernels kernels_avx2 = KERNEL_SET("avx2");

#endif
