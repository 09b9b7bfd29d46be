/* RMSprop, as torch.optim.RMSprop. */
#ifndef OPS_OPTIMIZERS_RMSPROP_H
#define OPS_OPTIMIZERS_RMSPROP_H

#include "ops/optimizer_kind.h"

static inline struct state_shape rmsprop_state(const embtier_optimizer *optimizer)
{
    static const char *const names[] = {"rms", "momentum"};
    static const char *const centered_names[] = {"rms", "mg", "momentum"};
    return (struct state_shape){.family = EMBTIER_RMSPROP,
                                .names = optimizer->centered ? centered_names : names,
                                .count = 1U + optimizer->centered + (optimizer->momentum != 0),
                                .square_count = 1};
}

static const struct optimizer_kind rmsprop_kind = {
    .name = "RMSprop",
    .parameters = {{FIELD(lr), 0.01},
                   {FIELD(eps), 1e-8},
                   {FIELD(weight_decay), 0},
                   {FIELD(momentum), 0},
                   {FIELD(alpha), 0.99},
                   {FIELD(centered), 0}},
    .state = rmsprop_state,
};

struct rmsprop_factors {
    float lr, eps, weight_decay, momentum, alpha, gain;
    bool centered, buffered;
};

static inline struct rmsprop_factors rmsprop_prepare(const embtier_optimizer *optimizer, double lr,
                                                     uint64_t step)
{
    (void)step;
    return (struct rmsprop_factors){
        .lr = (float)lr,
        .eps = (float)optimizer->eps,
        .weight_decay = (float)optimizer->weight_decay,
        .momentum = (float)optimizer->momentum,
        .alpha = (float)optimizer->alpha,
        .gain = (float)(1 - optimizer->alpha),
        .centered = optimizer->centered,
        .buffered = optimizer->momentum != 0,
    };
}

static inline double rmsprop_reach(struct rmsprop_factors factors)
{
    double g = largest_decayed(factors.weight_decay);
    double buffer = (double)factors.momentum * MODERATE_SIZE + g * (1 + largest_gain(factors.eps));
    return g * g + (1.0 + factors.lr) * buffer;
}

LANES_INLINE void rmsprop_update(struct rmsprop_factors factors, struct row_update *row)
{
    lanes w = weight_load(row);
    lanes g = decayed(gradient_load(row), factors.weight_decay, w);
    lanes square = factors.alpha * state_load(row, 0) + factors.gain * g * g;
    state_store(row, 0, square);
    if (factors.centered) {
        lanes mean = state_load(row, 1);
        mean += factors.gain * (g - mean);
        state_store(row, 1, mean);
        /* Under a steady gradient, rounding can take the variance below 0. */
        square = lanes_max(square - mean * mean, (lanes){0});
    }
    lanes move =
        lanes_quotient(factors.buffered ? g : factors.lr * g, lanes_sqrt(square) + factors.eps);
    if (factors.buffered) {
        size_t part = 1 + factors.centered;
        lanes buffer = factors.momentum * state_load(row, part) + move;
        state_store(row, part, buffer);
        move = factors.lr * buffer;
    }
    weight_store(row, w - move);
}

#endif
