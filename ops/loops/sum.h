/* The loop that sums each key's gradients, and checks that they are finite. */
#ifndef OPS_LOOPS_SUM_H
#define OPS_LOOPS_SUM_H

#include "ops/loops/common.h"

enum { GRADIENTS_AHEAD = 16 };

/* Where gradients come from. It is a constant in each copy of the loop. */
enum gradient_source { FROM_BASE, FROM_ROWS, FROM_ROWS_WITH_FACTORS };

/* One group of a sum: the gradients at positions[begin] to positions[end - 1]. */
struct group {
    enum gradient_source source;
    struct gradients gradients;
    const uint32_t *positions;
    size_t begin, end;
    size_t batch_last; /* The last index into positions of any group. */
    float *sum_out;
};

LANES_INLINE const float *gradient_at(const struct group *group, size_t index)
{
    size_t position = group->positions[index];
    return group->source == FROM_BASE ? group->gradients.base + position * group->gradients.dim
                                      : group->gradients.rows[position];
}

LANES_INLINE bool takes_spare(const struct group *group)
{
    return group->source == FROM_ROWS_WITH_FACTORS || group->end - group->begin > 1;
}

/* Start the sums with the gradient at an index, or add it, and prefetch a later one's columns. */
LANES_INLINE void take_gradient(const struct group *group, size_t index, bool first, size_t column,
                                size_t vectors, size_t floats_each, lanes *sums)
{
    size_t ahead = index + GRADIENTS_AHEAD;
    if (ahead > group->batch_last) ahead = group->batch_last;
    prefetch_floats(gradient_at(group, ahead) + column, vectors * floats_each);

    const float *gradient = gradient_at(group, index) + column;
    bool multiply = group->source == FROM_ROWS_WITH_FACTORS;
    float factor = multiply ? group->gradients.factors[group->positions[index]] : 1;
#pragma GCC unroll 16
    for (size_t v = 0; v < vectors; v++) {
        lanes term = lanes_load(gradient + v * LANES, floats_each);
        if (multiply) term *= factor;
        sums[v] = first ? term : sums[v] + term;
    }
}

/* Sum a run of columns, and raise the peak by the sums. vectors is a constant at each call, so the
 * sums stay in registers. */
LANES_INLINE void sum_columns(const struct group *group, size_t column, size_t vectors,
                              size_t floats_each, lanes_u32 *peak)
{
    lanes sums[BLOCK_FLOATS / LANES];
    take_gradient(group, group->begin, true, column, vectors, floats_each, sums);
    if (takes_spare(group)) {
        for (size_t index = group->begin + 1; index < group->end; index++)
            take_gradient(group, index, false, column, vectors, floats_each, sums);
#pragma GCC unroll 16
        for (size_t v = 0; v < vectors; v++)
            lanes_store(group->sum_out + column + v * LANES, floats_each, sums[v]);
    }
#pragma GCC unroll 16
    for (size_t v = 0; v < vectors; v++) *peak = peak_raise(*peak, sums[v]);
}

LANES_INLINE void sum_group(const struct group *group, lanes_u32 *peak)
{
    size_t column = 0, dim = group->gradients.dim;
    for (; column + BLOCK_FLOATS <= dim; column += BLOCK_FLOATS)
        sum_columns(group, column, BLOCK_FLOATS / LANES, LANES, peak);
    for (; LANES > 1 && column + LINE_FLOATS <= dim; column += LINE_FLOATS)
        sum_columns(group, column, LINE_FLOATS / LANES, LANES, peak);
    for (; column + LANES <= dim; column += LANES) sum_columns(group, column, 1, LANES, peak);
    if (column < dim) sum_columns(group, column, 1, (dim - column) % LANES, peak);
}

/* Returns the peak of the sums. */
LANES_INLINE lanes_u32 sum_groups(struct group group, enum gradient_source source,
                                  const uint32_t *starts, size_t group_count,
                                  const float **sums_out)
{
    size_t dim = group.gradients.dim;
    group.source = source;
    for (size_t i = starts[0]; i <= group.batch_last && i < starts[0] + (size_t)GRADIENTS_AHEAD;
         i++)
        prefetch_floats(gradient_at(&group, i), dim < BLOCK_FLOATS ? dim : BLOCK_FLOATS);

    lanes_u32 peak = {0};
    for (size_t g = 0; g < group_count; g++) {
        group.begin = starts[g];
        group.end = starts[g + 1];
        sum_group(&group, &peak);
        if (takes_spare(&group)) {
            sums_out[g] = group.sum_out;
            group.sum_out += dim;
        } else {
            sums_out[g] = gradient_at(&group, group.begin);
        }
    }
    return peak;
}

LANES_INLINE bool scaled_is_finite(const float *row, size_t dim, float scale)
{
    lanes_u32 marks = {0};
    for (size_t column = 0; column < dim; column += LANES)
        marks |= mark_non_finite(lanes_load(row + column, dim - column) * scale);
    return !any_marked(marks);
}

KERNEL_BODY size_t sum_body(const struct gradients *gradients, const uint32_t *positions,
                            const uint32_t *starts, size_t group_count, double scale, float *spare,
                            const float **sums_out, bool *moderate_out)
{
    *moderate_out = true;
    if (group_count == 0) return 0;
    struct group group = {.gradients = *gradients,
                          .positions = positions,
                          .batch_last = starts[group_count] - 1,
                          .sum_out = spare};
    lanes_u32 peak;
    if (!gradients->rows)
        peak = sum_groups(group, FROM_BASE, starts, group_count, sums_out);
    else if (!gradients->factors)
        peak = sum_groups(group, FROM_ROWS, starts, group_count, sums_out);
    else
        peak = sum_groups(group, FROM_ROWS_WITH_FACTORS, starts, group_count, sums_out);
    /* No scale, not even 0, makes a sum finite that was not. */
    peak = peak_raise((lanes_u32){0}, lanes_from_bits(peak) * (float)scale);
    *moderate_out = peak_is_within(peak, MODERATE_SIZE);
    if (*moderate_out) return group_count;

    size_t good = 0;
    while (good < group_count && scaled_is_finite(sums_out[good], gradients->dim, (float)scale))
        good++;
    return good;
}

#endif
