/* AdamW, as torch.optim.AdamW: Adam whose decay shrinks the weights and stays out of the moments.
 */
#ifndef OPS_OPTIMIZERS_ADAMW_H
#define OPS_OPTIMIZERS_ADAMW_H

#include "ops/optimizers/adam.h"

static const struct optimizer_kind adamw_kind = {
    .name = "AdamW",
    .parameters = {{FIELD(lr), 0.001},
                   {FIELD(eps), 1e-8},
                   {FIELD(weight_decay), 0.01},
                   {FIELD(beta1), 0.9},
                   {FIELD(beta2), 0.999},
                   {FIELD(amsgrad), 0}},
    .state = adam_state,
};

struct adamw_factors {
    struct adam_factors adam;
};

static inline struct adamw_factors adamw_prepare(const embtier_optimizer *optimizer, double lr,
                                                 uint64_t step)
{
    struct adam_factors adam = adam_prepare(optimizer, lr, step);
    adam.weight_decay = 0;
    adam.kept = finite_factor(1 - lr * optimizer->weight_decay);
    return (struct adamw_factors){adam};
}

static inline double adamw_reach(struct adamw_factors factors)
{
    return adam_reach(factors.adam);
}

LANES_INLINE void adamw_update(struct adamw_factors factors, struct row_update *row)
{
    adam_update(factors.adam, row);
}

#endif
