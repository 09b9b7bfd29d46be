/* Adagrad, as torch.optim.Adagrad. */
#ifndef OPS_OPTIMIZERS_ADAGRAD_H
#define OPS_OPTIMIZERS_ADAGRAD_H

#include "ops/optimizer_kind.h"

static inline struct state_shape adagrad_state(const embtier_optimizer *optimizer)
{
    (void)optimizer;
    static const char *const names[] = {"accumulator"};
    return (struct state_shape){
        .family = EMBTIER_ADAGRAD, .names = names, .count = 1, .square_count = 1};
}

static const struct optimizer_kind adagrad_kind = {
    .name = "Adagrad",
    .parameters = {{FIELD(lr), 0.01},
                   {FIELD(eps), 1e-10},
                   {FIELD(initial_accumulator), 0},
                   {FIELD(weight_decay), 0},
                   {FIELD(lr_decay), 0}},
    .state = adagrad_state,
};

struct adagrad_factors {
    float lr, eps, weight_decay;
};

static inline struct adagrad_factors adagrad_prepare(const embtier_optimizer *optimizer, double lr,
                                                     uint64_t step)
{
    return (struct adagrad_factors){(float)(lr / (1 + (double)(step - 1) * optimizer->lr_decay)),
                                    (float)optimizer->eps, (float)optimizer->weight_decay};
}

static inline double adagrad_reach(struct adagrad_factors factors)
{
    double g = largest_decayed(factors.weight_decay);
    return g * g + factors.lr * g * (1 + largest_gain(factors.eps));
}

LANES_INLINE void adagrad_update(struct adagrad_factors factors, struct row_update *row)
{
    lanes w = weight_load(row);
    lanes g = decayed(gradient_load(row), factors.weight_decay, w);
    lanes sum = state_load(row, 0) + g * g;
    state_store(row, 0, sum);
    weight_store(row, w - lanes_quotient(factors.lr * g, lanes_sqrt(sum) + factors.eps));
}

#endif
