/* Dot products in double, in one order at every width: column c adds to partial sum c % 16, and
 * then the second half of the partial sums is added to the first until one is left.
 * A product of two floats is exact in double, and no row's sum of them overflows. */
#ifndef OPS_REDUCE_H
#define OPS_REDUCE_H

#include "ops/lanes.h"

enum { PARTIAL_SUMS = 16 };

#ifdef LANES_IN_THREAD_GROUPS

/* Each thread of a GPU's thread group holds one partial sum, and all of them get the total. */
struct dot {
    double partial;
};

LANES_INLINE void dot_start(struct dot *dot)
{
    dot->partial = 0;
}

LANES_INLINE void dot_add(struct dot *dot, lanes a, lanes b)
{
    dot->partial += (double)a * b;
}

LANES_INLINE double dot_total(struct dot *dot)
{
    for (int half = PARTIAL_SUMS / 2; half > 0; half /= 2)
        dot->partial += group_exchange(dot->partial, half);
    group_barrier(); /* Every thread must read the row before any of them writes it. */
    return dot->partial;
}

#else

#if LANES == 1
typedef double doubles;
#else
typedef double doubles __attribute__((vector_size(4 * LANES)));
#endif

enum { DOT_VECTORS = PARTIAL_SUMS * sizeof(double) / sizeof(doubles) };

struct dot {
    doubles partial[DOT_VECTORS];
    size_t next; /* The next column; used only if LANES is 1. */
};

#if LANES == 1

LANES_INLINE void dot_add(struct dot *dot, lanes a, lanes b)
{
    dot->partial[dot->next++ % PARTIAL_SUMS] += (double)a * b;
}

#else

LANES_INLINE doubles doubles_of_first_half(lanes value);
LANES_INLINE doubles doubles_of_second_half(lanes value);

/* Must be called on a row's columns in order, with zeros past the end. The partial sums rotate
 * through partial[0] and partial[1], which keeps them in registers. dot_total pairs the same sums
 * however far they have rotated. */
LANES_INLINE void dot_add(struct dot *dot, lanes a, lanes b)
{
    doubles first = dot->partial[0] + doubles_of_first_half(a) * doubles_of_first_half(b);
    doubles second = dot->partial[1] + doubles_of_second_half(a) * doubles_of_second_half(b);
#pragma GCC unroll 8
    for (size_t v = 2; v < DOT_VECTORS; v++) dot->partial[v - 2] = dot->partial[v];
    dot->partial[DOT_VECTORS - 2] = first;
    dot->partial[DOT_VECTORS - 1] = second;
}

#endif

/* This uses a loop, because compilers turn an initializer into a slow clearing of memory. */
LANES_INLINE void dot_start(struct dot *dot)
{
#pragma GCC unroll 16
    for (size_t v = 0; v < DOT_VECTORS; v++) dot->partial[v] = (doubles){0};
    dot->next = 0;
}

LANES_INLINE double dot_total(struct dot *dot)
{
    enum { EACH = sizeof(doubles) / sizeof(double) };
#pragma GCC unroll 4
    for (size_t half = DOT_VECTORS / 2; half > 0; half /= 2)
#pragma GCC unroll 8
        for (size_t v = 0; v < half; v++) dot->partial[v] += dot->partial[v + half];

    doubles last = dot->partial[0];
    double each[EACH];
    memcpy(each, &last, sizeof each);
#pragma GCC unroll 4
    for (size_t half = EACH / 2; half > 0; half /= 2)
#pragma GCC unroll 8
        for (size_t lane = 0; lane < half; lane++) each[lane] += each[lane + half];
    return each[0];
}

#endif

/* Returns the factor that scales a vector with this sum of squares down to an L2 norm of limit, or
 * 1 if its norm is within the limit. */
LANES_INLINE float norm_factor(double squares, double limit)
{
    double norm = sqrt(squares);
    return norm > limit ? (float)(limit / norm) : 1;
}

#endif
