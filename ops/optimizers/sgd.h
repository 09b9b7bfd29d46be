/* Gradient descent, as torch.optim.SGD with no dampening. */
#ifndef OPS_OPTIMIZERS_SGD_H
#define OPS_OPTIMIZERS_SGD_H

#include "ops/optimizer_kind.h"

static inline struct state_shape sgd_state(const embtier_optimizer *optimizer)
{
    static const char *const names[] = {"momentum"};
    return (struct state_shape){
        .family = EMBTIER_SGD, .names = names, .count = optimizer->momentum != 0};
}

static inline embtier_status sgd_check(const embtier_optimizer *optimizer)
{
    if (optimizer->nesterov && optimizer->momentum == 0)
        return fail(EMBTIER_INVALID, "SGD: nesterov is set, which needs a momentum above 0");
    return EMBTIER_OK;
}

static const struct optimizer_kind sgd_kind = {
    .name = "SGD",
    .parameters = {{FIELD(lr), 0.001},
                   {FIELD(weight_decay), 0},
                   {FIELD(momentum), 0},
                   {FIELD(nesterov), 0}},
    .state = sgd_state,
    .check = sgd_check,
};

struct sgd_factors {
    float lr, weight_decay, momentum;
    bool buffered, nesterov;
};

static inline struct sgd_factors sgd_prepare(const embtier_optimizer *optimizer, double lr,
                                             uint64_t step)
{
    (void)step;
    return (struct sgd_factors){(float)lr, (float)optimizer->weight_decay,
                                (float)optimizer->momentum, optimizer->momentum != 0,
                                optimizer->nesterov};
}

static inline double sgd_reach(struct sgd_factors factors)
{
    double g = largest_decayed(factors.weight_decay);
    double buffer = (double)factors.momentum * MODERATE_SIZE + g;
    return (1.0 + factors.lr) * (g + (1.0 + factors.momentum) * buffer);
}

LANES_INLINE void sgd_update(struct sgd_factors factors, struct row_update *row)
{
    lanes w = weight_load(row);
    lanes g = decayed(gradient_load(row), factors.weight_decay, w);
    if (factors.buffered) {
        lanes buffer = factors.momentum * state_load(row, 0) + g;
        state_store(row, 0, buffer);
        g = factors.nesterov ? g + factors.momentum * buffer : buffer;
    }
    weight_store(row, w - factors.lr * g);
}

#endif
