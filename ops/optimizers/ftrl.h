/* Follow the regularized leader, as keras.optimizers.Ftrl. */
#ifndef OPS_OPTIMIZERS_FTRL_H
#define OPS_OPTIMIZERS_FTRL_H

#include "ops/optimizer_kind.h"

static inline struct state_shape ftrl_state(const embtier_optimizer *optimizer)
{
    (void)optimizer;
    static const char *const names[] = {"accumulator", "linear"};
    return (struct state_shape){
        .family = EMBTIER_FTRL, .names = names, .count = 2, .square_count = 1};
}

/* Any other power would need pow, which is not rounded alike in every C library. */
static inline embtier_status ftrl_check(const embtier_optimizer *optimizer)
{
    if (optimizer->lr_power == -0.5 || optimizer->lr_power == 0) return EMBTIER_OK;
    return fail(EMBTIER_INVALID, "Ftrl: lr_power is %g, but must be -0.5 or 0",
                optimizer->lr_power);
}

static const struct optimizer_kind ftrl_kind = {
    .name = "Ftrl",
    .parameters = {{FIELD(lr), 0.001},
                   {FIELD(initial_accumulator), 0.1},
                   {FIELD(lr_power), -0.5},
                   {FIELD(l1), 0},
                   {FIELD(l2), 0},
                   {FIELD(l2_shrinkage), 0},
                   {FIELD(beta), 0}},
    .state = ftrl_state,
    .check = ftrl_check,
};

struct ftrl_factors {
    float lr, l1, twice_l2, twice_shrinkage;
    bool adaptive;
};

static inline struct ftrl_factors ftrl_prepare(const embtier_optimizer *optimizer, double lr,
                                               uint64_t step)
{
    (void)step;
    return (struct ftrl_factors){
        .lr = (float)lr,
        .l1 = (float)optimizer->l1,
        .twice_l2 = (float)(2 * optimizer->l2 + optimizer->beta / lr),
        .twice_shrinkage = (float)(2 * optimizer->l2_shrinkage),
        .adaptive = optimizer->lr_power != 0,
    };
}

static inline double ftrl_reach(struct ftrl_factors factors)
{
    (void)factors; /* Only the sum can overflow: ftrl_update skips any other column that would. */
    return 2.0 * MODERATE_SIZE * MODERATE_SIZE;
}

LANES_INLINE void ftrl_update(struct ftrl_factors factors, struct row_update *row)
{
    lanes w = weight_load(row), g = gradient_load(row);
    lanes sum = state_load(row, 0), linear = state_load(row, 1);
    lanes new_sum = sum + g * g;
    lanes root = factors.adaptive ? lanes_sqrt(sum) : lanes_all(1);
    lanes new_root = factors.adaptive ? lanes_sqrt(new_sum) : lanes_all(1);
    lanes new_linear =
        linear + (decayed(g, factors.twice_shrinkage, w) - (new_root - root) / factors.lr * w);
    lanes quadratic = new_root / factors.lr + factors.twice_l2;
    lanes new_w = (lanes_clip(new_linear, factors.l1) - new_linear) / quadratic;

    /* The formula divides by lr and by the root. Where either is 0, or so small that something
     * overflows, the column stays as it is. But a sum that overflows has its step refused. */
    lanes_i32 moves = lanes_finite(new_w) & lanes_finite(quadratic);
    state_store(row, 0, row->trial ? new_sum : lanes_select(moves, new_sum, sum));
    state_store(row, 1, lanes_select(moves, new_linear, linear));
    weight_store(row, lanes_select(moves, new_w, w));
}

#endif
