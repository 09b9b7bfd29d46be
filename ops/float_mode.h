/* Hold the CPU in IEEE's default mode: round to nearest, keep denormals, trap nothing.
 * Frameworks change it for their threads, and a row's bits must not depend on who called.
 *
 * The compiler does not know that arithmetic depends on the mode, and may move it past these calls.
 * So whatever runs between them, conversions included, belongs in a noinline function. */
#ifndef OPS_FLOAT_MODE_H
#define OPS_FLOAT_MODE_H

#include <stdint.h>

#if defined(__x86_64__)

typedef uint32_t float_mode;
enum { MXCSR_DEFAULT = 0x1F80, MXCSR_STICKY_FLAGS = 0x3F };

static inline void float_mode_write(float_mode mode)
{
    __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory");
}

/* Returns the caller's mode. A write is slow, so it is skipped when it would change nothing. */
static inline float_mode float_mode_enter(void)
{
    float_mode saved;
    __asm__ volatile("stmxcsr %0" : "=m"(saved));
    saved &= ~(float_mode)MXCSR_STICKY_FLAGS;
    if (saved != MXCSR_DEFAULT) float_mode_write(MXCSR_DEFAULT);
    return saved;
}

static inline void float_mode_leave(float_mode saved)
{
    if (saved != MXCSR_DEFAULT) float_mode_write(saved);
}

#elif defined(__aarch64__)

typedef uint64_t float_mode;

static inline void float_mode_write(float_mode mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

static inline float_mode float_mode_enter(void)
{
    float_mode saved;
    __asm__ volatile("mrs %0, fpcr" : "=r"(saved));
    if (saved != 0) float_mode_write(0);
    return saved;
}

static inline void float_mode_leave(float_mode saved)
{
    if (saved != 0) float_mode_write(saved);
}

#else

#include <fenv.h>

typedef fenv_t float_mode;

static inline float_mode float_mode_enter(void)
{
    float_mode saved;
    fegetenv(&saved);
    fesetenv(FE_DFL_ENV);
    return saved;
}

static inline void float_mode_leave(float_mode saved)
{
    fesetenv(&saved);
}

#endif
#endif
