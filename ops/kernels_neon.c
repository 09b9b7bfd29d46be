/* The kernels at NEON's width. Every AArch64 CPU has it, so they need no target of their own. */
#if defined(__aarch64__)

#define LANES 4
#include "ops/kernel_loops.h"

#include <arm_neon.h>

/* Rows of other types pass through as floats. */
typedef float word __attribute__((may_alias));

LANES_INLINE lanes lanes_load_part(const float *from, size_t count)
{
    const word *words = from;
    return (lanes){words[0], count > 1 ? words[1] : 0, count > 2 ? words[2] : 0, 0};
}

LANES_INLINE void lanes_store_part(float *to, size_t count, lanes value)
{
    word *words = to;
    words[0] = value[0];
    if (count > 1) words[1] = value[1];
    if (count > 2) words[2] = value[2];
}

LANES_INLINE lanes lanes_sqrt(lanes value)
{
    return (lanes)vsqrtq_f32((float32x4_t)value);
}

LANES_INLINE lanes_u32 lanes_max_bits(lanes_u32 a, lanes_u32 b)
{
    return (lanes_u32)vmaxq_u32((uint32x4_t)a, (uint32x4_t)b);
}

LANES_INLINE lanes_u32 lanes_from_u8(lanes_u8 packed)
{
    return (lanes_u32)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8((uint32_t)packed))));
}

LANES_INLINE lanes_u32 lanes_from_u16(lanes_u16 packed)
{
    return (lanes_u32)vmovl_u16((uint16x4_t)packed);
}

LANES_INLINE lanes lanes_from_float16(lanes_u16 packed)
{
    return (lanes)vcvt_f32_f16(vreinterpret_f16_u16((uint16x4_t)packed));
}

LANES_INLINE doubles doubles_of_first_half(lanes value)
{
    return (doubles)vcvt_f64_f32(vget_low_f32((float32x4_t)value));
}

LANES_INLINE doubles doubles_of_second_half(lanes value)
{
    return (doubles)vcvt_high_f64_f32((float32x4_t)value);
}

const struct kernels kernels_neon = KERNEL_SET("neon");

#endif
