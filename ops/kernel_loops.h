/* The kernels' entry points, which run the loops of loops/ in the default float mode. Each
 * kernels_*.c file includes this, and so compiles them at its own vector width. */
#ifndef OPS_KERNEL_LOOPS_H
#define OPS_KERNEL_LOOPS_H

#include "ops/float_mode.h"
#include "ops/kernel_sets.h"
#include "ops/loops/fill.h"
#include "ops/loops/gather.h"
#include "ops/loops/pool.h"
#include "ops/loops/sum.h"
#include "ops/loops/update.h"

static size_t kernel_sum(const struct gradients *gradients, const uint32_t *positions,
                         const uint32_t *starts, size_t group_count, double scale, float *spare,
                         const float **sums_out, bool *moderate_out)
{
    float_mode mode = float_mode_enter();
    size_t first_bad =
        sum_body(gradients, positions, starts, group_count, scale, spare, sums_out, moderate_out);
    float_mode_leave(mode);
    return first_bad;
}

static void kernel_squares(struct row_format format, const void *const *rows, size_t count,
                           double *squares_out)
{
    float_mode mode = float_mode_enter();
    squares_body(format, rows, count, squares_out);
    float_mode_leave(mode);
}

static void kernel_gather(const struct reading *reading, void *rows_out)
{
    float_mode mode = float_mode_enter();
    gather_body(reading, rows_out);
    float_mode_leave(mode);
}

static void kernel_pool(const struct reading *reading, const struct bags *bags, float *rows_out)
{
    float_mode mode = float_mode_enter();
    pool_body(reading, bags, rows_out);
    float_mode_leave(mode);
}

static void kernel_weight_gradients(const struct reading *reading, const struct bags *bags,
                                    const float *gradients, float *weight_gradients_out)
{
    float_mode mode = float_mode_enter();
    weight_gradients_body(reading, bags, gradients, weight_gradients_out);
    float_mode_leave(mode);
}

static void kernel_bag_factors(const void *const *rows, const struct bags *bags, float *factors_out)
{
    float_mode mode = float_mode_enter();
    bag_factors_body(rows, bags, factors_out);
    float_mode_leave(mode);
}

static size_t kernel_narrow(struct row_format format, const float *rows, size_t count,
                            void *stored_out)
{
    float_mode mode = float_mode_enter();
    size_t first_bad = narrow_body(format, rows, count, stored_out);
    float_mode_leave(mode);
    return first_bad;
}

static void kernel_to_bfloat16(const float *rows, size_t count, uint32_t dim, size_t stride,
                               uint16_t *rows_out)
{
    float_mode mode = float_mode_enter();
    to_bfloat16_body(rows, count, dim, stride, rows_out);
    float_mode_leave(mode);
}

static void kernel_initialize(const embtier_initializer *initializer, struct row_format format,
                              uint64_t seed, const int64_t *keys, void *const *rows, size_t count)
{
    float_mode mode = float_mode_enter();
    initialize_body(initializer, format, seed, keys, rows, count);
    float_mode_leave(mode);
}

static bool kernel_update(const struct step *step, const int64_t *keys, void *const *rows,
                          const float *const *gradients, const void *const *heads, size_t count)
{
    float_mode mode = float_mode_enter();
    bool moderate = update_body(step, keys, rows, gradients, heads, count);
    float_mode_leave(mode);
    return moderate;
}

static bool kernel_overflows(const struct step *step, const void *row, const float *gradient)
{
    float_mode mode = float_mode_enter();
    bool overflows = overflows_body(step, row, gradient);
    float_mode_leave(mode);
    return overflows;
}

static bool kernel_is_moderate(struct row_format format, struct state_layout layout,
                               const void *weights, const float *state)
{
    float_mode mode = float_mode_enter();
    bool moderate = is_moderate_body(format, layout, weights, state);
    float_mode_leave(mode);
    return moderate;
}

#define KERNEL_SET(name)                                                                           \
    {                                                                                              \
        name, kernel_sum, kernel_squares, kernel_gather, kernel_pool, kernel_weight_gradients,     \
            kernel_bag_factors, kernel_narrow, kernel_to_bfloat16, kernel_initialize,              \
            kernel_update, kernel_overflows, kernel_is_moderate                                    \
    }

#endif
