/* Choose a kernel set that this CPU can run. */
#include "ops/kernel_sets.h"

#if defined(__x86_64__)
#include <cpuid.h>

/* Some compilers' __builtin_cpu_supports does not know F16C, so this asks CPUID. */
static bool has_f16c(void)
{
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

const struct kernels *kernels_select(embtier_simd_path path)
{
    bool any = path == EMBTIER_SIMD_AUTO;
#if defined(__x86_64__)
    if ((any || path == EMBTIER_SIMD_AVX512) && __builtin_cpu_supports("avx512f"))
        return &kernels_avx512;
    if ((any || path == EMBTIER_SIMD_AVX2) && __builtin_cpu_supports("avx2") && has_f16c())
        return &kernels_avx2;
#elif defined(__aarch64__)
    if (any || path == EMBTIER_SIMD_NEON) return &kernels_neon;
#endif
    return any || path == EMBTIER_SIMD_SCALAR ? &kernels_scalar : NULL;
}
