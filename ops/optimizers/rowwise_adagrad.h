/* Adagrad with one sum for the whole row, as FBGEMM's EXACT_ROWWISE_ADAGRAD with L2 decay. */
#ifndef OPS_OPTIMIZERS_ROWWISE_ADAGRAD_H
#define OPS_OPTIMIZERS_ROWWISE_ADAGRAD_H

#include "ops/optimizer_kind.h"

static inline struct state_shape rowwise_adagrad_state(const embtier_optimizer *optimizer)
{
    (void)optimizer;
    static const char *const names[] = {"accumulator"};
    return (struct state_shape){.family = EMBTIER_ROWWISE_ADAGRAD,
                                .names = names,
                                .count = 1,
                                .row_wise = true,
                                .square_count = 1};
}

static const struct optimizer_kind rowwise_adagrad_kind = {
    .name = "RowWiseAdagrad",
    .parameters = {{FIELD(lr), 0.01},
                   {FIELD(eps), 1e-8},
                   {FIELD(initial_accumulator), 0},
                   {FIELD(weight_decay), 0}},
    .state = rowwise_adagrad_state,
};

struct rowwise_adagrad_factors {
    float lr, eps, weight_decay;
    float rate, kept; /* Set for each row by the first pass. */
};

static inline struct rowwise_adagrad_factors
rowwise_adagrad_prepare(const embtier_optimizer *optimizer, double lr, uint64_t step)
{
    (void)step;
    return (struct rowwise_adagrad_factors){.lr = (float)lr,
                                            .eps = (float)optimizer->eps,
                                            .weight_decay = (float)optimizer->weight_decay};
}

static inline double rowwise_adagrad_reach(struct rowwise_adagrad_factors factors)
{
    double g = largest_decayed(factors.weight_decay);
    return g * g + factors.lr * largest_gain(factors.eps) * g;
}

LANES_INLINE void rowwise_adagrad_first_pass(struct rowwise_adagrad_factors *factors,
                                             struct row_update *row)
{
    float before =
        row->state[0]; /* Read first: after dot_total, another GPU thread may write it. */
    struct dot squares;
    dot_start(&squares);
    FOR_COLUMNS (column, row->format.dim) {
        row_update_seek(row, column);
        lanes g = decayed(gradient_load(row), factors->weight_decay, weight_load(row));
        dot_add(&squares, g, g);
    }
    float sum = before + (float)(dot_total(&squares) / row->format.dim);
    rowwise_state_store(row, before, sum);

    float divisor = sqrtf(sum) + factors->eps;
    float rate = divisor == 0 ? 0 : factors->lr / divisor;
    factors->rate = rate > FLT_MAX ? FLT_MAX : rate; /* Infinity would turn a zero into NaN. */
    factors->kept = 1 - factors->rate * factors->weight_decay;
}

LANES_INLINE void rowwise_adagrad_update(struct rowwise_adagrad_factors factors,
                                         struct row_update *row)
{
    weight_store(row, factors.kept * weight_load(row) - factors.rate * gradient_load(row));
}

#endif
