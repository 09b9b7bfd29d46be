/* The arithmetic of one bag, for the loops of the CPU and the GPU. docs/reference/rows.md has the
 * formulas.
 */
#ifndef OPS_BAG_H
#define OPS_BAG_H

#include "ops/weights.h"

/* One bag: entries begin to end - 1 of the rows and weights. */
struct bag {
    const float *weights;
    size_t begin, end;
};

LANES_INLINE struct bag bag_at(const struct bags *bags, size_t b)
{
    const int64_t *offsets = bags->offsets;
    return (struct bag){bags->weights, (size_t)(offsets[b] - offsets[0]),
                        (size_t)(offsets[b + 1] - offsets[0])};
}

LANES_INLINE float weight_at(struct bag bag, size_t i)
{
    return bag.weights ? bag.weights[i] : 1;
}

/* Returns what the bag's weighted sum is divided by. It is 0 for a bag with no rows. */
LANES_INLINE float bag_divisor(struct bag bag, const void *const *rows, embtier_combiner combiner)
{
    size_t present = 0;
    for (size_t i = bag.begin; i < bag.end; i++) {
        if (!rows[i]) continue;
        if (combiner == EMBTIER_SUM) return 1;
        present++;
    }
    double total = bag.weights ? 0 : (double)(int64_t)present;
    for (size_t i = bag.begin; bag.weights && i < bag.end; i++) {
        double weight = bag.weights[i];
        if (rows[i]) total += combiner == EMBTIER_MEAN ? weight : weight * weight;
    }
    return (float)(combiner == EMBTIER_SQRTN ? sqrt(total) : total);
}

LANES_INLINE lanes over_divisor(lanes sum, float divisor)
{
    return divisor == 1 ? sum : divisor == 0 ? (lanes){0} : sum / divisor;
}

/* Writes each entry's weight over the bag's divisor. */
LANES_INLINE void bag_factors(struct bag bag, const void *const *rows, embtier_combiner combiner,
                              float *factors_out)
{
    float divisor = bag_divisor(bag, rows, combiner);
    for (size_t i = bag.begin; i < bag.end; i++)
        factors_out[i] = rows[i] && divisor != 0 ? weight_at(bag, i) / divisor : 0;
}

/* Returns the dot product of a gradient and a row. factor is the scaling that max_norm applied to
 * the row. */
LANES_INLINE float row_dot(struct row_format format, const void *row, float factor,
                           const float *gradient)
{
    struct dot dot;
    dot_start(&dot);
    FOR_COLUMNS (column, format.dim)
        dot_add(&dot, factor * weights_load(format, row, column),
                lanes_load(gradient + column, format.dim - column));
    return (float)dot_total(&dot);
}

/* Turn each entry's row_dot into the gradient of its weight. */
LANES_INLINE void bag_weight_gradients(struct bag bag, const void *const *rows,
                                       embtier_combiner combiner, float *dots)
{
    if (combiner == EMBTIER_SUM) return;
    double total = 0, divisor = bag_divisor(bag, rows, combiner);
    for (size_t i = bag.begin; i < bag.end; i++)
        if (rows[i]) total += (double)weight_at(bag, i) * dots[i];
    /* The quotient rule, where slope is the divisor's derivative by this weight. */
    for (size_t i = bag.begin; i < bag.end; i++) {
        double slope = combiner == EMBTIER_MEAN ? 1 : weight_at(bag, i) / divisor;
        bool counts = rows[i] && divisor != 0;
        dots[i] = counts ? (float)((dots[i] - slope * (total / divisor)) / divisor) : 0;
    }
}

#endif
