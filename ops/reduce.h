/* Dot products in double, in one order at every width: column c adds to partial sum c % 16, and
 * then the second half of the partial sums is added to the first until one is left.
 * A product of two floats is exact in double, and no row's sum of them overflows. */
#ifndef OPS_REDUCE_H
#define OPS_REDUCE_H

#include "ops/lanes.h"

enum { PARTIAL_SUMS = 16 };

#ifdef LANES_IN_TEAMS

/* Each thread of a GPU's team holds one partial sum, and all of them get the total. */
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
        dot->partial += team_exchange(dot->partial, half);
    team_barrier(); /* So that all have read the row before any of them writes it. */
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
    size_t next; /* Only one lane needs it. */
};

#if LANES == 1

LANES_INLINE void dot_add(struct dot *dot, lanes a, lanes b)
{
    dot->partial[dot->next++ % PARTIAL_SUMS] += (double)a * b;
}

#else

LANES_INLINE doubles doubles_of_first_half(lanes value);
LANES_INLINE doubles doubles_of_second_half(lanes value);

/* Give it a row's columns in order, with zeros past the end. The partial sums take turns at the
 * front, which keeps them in registers. Halving pairs the same ones however far they have turned.
 */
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

/* Not by an initializer, which compilers turn into a slow clearing of memory. */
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

/* What brings a vector with that sum of squares down to an L2 norm of limit; 1 if it is within. */
LANES_INLINE float norm_factor(double squares, double limit)
{
    double norm = sqrt(squares);
    return norm > limit ? (float)(limit / norm) : 1;
}

#endif
