/* Adam, as torch.optim.Adam. The bias correction goes by the table's step. */
#ifndef OPS_OPTIMIZERS_ADAM_H
#define OPS_OPTIMIZERS_ADAM_H

#include "ops/optimizer_kind.h"

static inline struct state_shape adam_state(const embtier_optimizer *optimizer)
{
    static const char *const names[] = {"m", "v", "vhat"};
    return (struct state_shape){.family = EMBTIER_ADAM,
                                .names = names,
                                .count = 2U + optimizer->amsgrad,
                                .first_square = 1,
                                .square_count = 1U + optimizer->amsgrad};
}

static const struct optimizer_kind adam_kind = {
    .name = "Adam",
    .parameters = {{FIELD(lr), 0.001},
                   {FIELD(eps), 1e-8},
                   {FIELD(weight_decay), 0},
                   {FIELD(beta1), 0.9},
                   {FIELD(beta2), 0.999},
                   {FIELD(amsgrad), 0}},
    .state = adam_state,
};

struct adam_factors {
    float step_size, eps, weight_decay, gain1, beta2, gain2, correction2;
    float kept; /* The share of a weight that decay keeps: 1, except in AdamW. */
    bool amsgrad;
};

/* Used in place of pow, which C libraries round differently. */
static inline double whole_power(double base, uint64_t exponent)
{
    double power = 1;
    for (; exponent; exponent /= 2) {
        if (exponent % 2) power *= base;
        base *= base;
    }
    return power;
}

static inline struct adam_factors adam_prepare(const embtier_optimizer *optimizer, double lr,
                                               uint64_t step)
{
    return (struct adam_factors){
        .step_size = finite_factor(lr / (1 - whole_power(optimizer->beta1, step))),
        .eps = (float)optimizer->eps,
        .weight_decay = (float)optimizer->weight_decay,
        .gain1 = (float)(1 - optimizer->beta1),
        .beta2 = (float)optimizer->beta2,
        .gain2 = (float)(1 - optimizer->beta2),
        .correction2 = (float)sqrt(1 - whole_power(optimizer->beta2, step)),
        .kept = 1,
        .amsgrad = optimizer->amsgrad,
    };
}

static inline double adam_reach(struct adam_factors factors)
{
    double g = largest_decayed(factors.weight_decay); /* The mean is no larger. */
    return g * g + fabs((double)factors.kept) * MODERATE_SIZE +
           factors.step_size * g * (1 + largest_gain(factors.eps));
}

LANES_INLINE void adam_update(struct adam_factors factors, struct row_update *row)
{
    lanes w = weight_load(row);
    lanes g = decayed(gradient_load(row), factors.weight_decay, w);
    lanes m = state_load(row, 0);
    m += factors.gain1 * (g - m);
    lanes v = factors.beta2 * state_load(row, 1) + factors.gain2 * g * g;
    state_store(row, 0, m);
    state_store(row, 1, v);
    if (factors.amsgrad) {
        v = lanes_max(state_load(row, 2), v);
        state_store(row, 2, v);
    }
    lanes divisor = lanes_sqrt(v) / factors.correction2 + factors.eps;
    weight_store(row, factors.kept * w - lanes_quotient(factors.step_size * m, divisor));
}

#endif
