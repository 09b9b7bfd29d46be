/* The loop that takes an optimizer's step on each row of a batch. */
#ifndef OPS_LOOPS_UPDATE_H
#define OPS_LOOPS_UPDATE_H

#include "ops/loops/common.h"
#include "ops/optimizers/all.h"

struct update {
    const struct step *step;
    const int64_t *keys;
    struct row_stream rows;
    const float *const *gradients;
};

/* Row i of a bare update: float32, and gradients as they are. */
LANES_INLINE struct trainee bare_trainee(struct update update, uint32_t dim, size_t i)
{
    float *row = (float *)stream_row(update.rows, i);
    if (i + update.rows.ahead < update.rows.count)
        prefetch_floats(update.gradients[i + update.rows.ahead],
                        dim < PREFETCH_FLOATS ? dim : PREFETCH_FLOATS);
    return (struct trainee){.format = float32_format(dim),
                            .weights = row,
                            .slots = row + dim,
                            .gradient = update.gradients[i]};
}

/* Row i of any other. */
LANES_INLINE struct trainee shaped_trainee(struct update update, size_t i)
{
    const struct step *step = update.step;
    struct trainee row = bare_trainee(update, step->format.dim, i);
    if (!row_type_is_trained(step->format.type)) __builtin_unreachable();
    trainee_shape(&row, step, update.keys + i);
    return row;
}

/* Two loops for each optimizer. The bare one leaves the end of the row to a turn of its own, which
 * keeps that test out of the others. */
#define OPTIMIZER(kind, name, first_pass)                                                          \
    KERNEL_BODY void name##_bare(struct update update)                                             \
    {                                                                                              \
        const struct step *step = update.step;                                                     \
        struct name##_factors factors = name##_prepare(step->optimizer, step->lr, step->number);   \
        size_t dim = step->format.dim, tail = dim % LANES;                                         \
        for (size_t i = 0; i < update.rows.count; i++) {                                           \
            struct trainee row = bare_trainee(update, dim, i);                                     \
            first_pass(&factors, &row);                                                            \
            row.left = LANES;                                                                      \
            for (row.column = 0; row.column < dim - tail; row.column += LANES)                     \
                name##_update(factors, &row);                                                      \
            row.left = tail;                                                                       \
            if (tail) name##_update(factors, &row);                                                \
        }                                                                                          \
    }                                                                                              \
    KERNEL_BODY void name##_shaped(struct update update)                                           \
    {                                                                                              \
        const struct step *step = update.step;                                                     \
        struct name##_factors factors = name##_prepare(step->optimizer, step->lr, step->number);   \
        for (size_t i = 0; i < update.rows.count; i++) {                                           \
            struct trainee row = shaped_trainee(update, i);                                        \
            first_pass(&factors, &row);                                                            \
            for (size_t column = 0; column < row.format.dim; column += LANES) {                    \
                trainee_seek(&row, column);                                                        \
                name##_update(factors, &row);                                                      \
            }                                                                                      \
        }                                                                                          \
    }
#include "ops/optimizers/all.h"

KERNEL_BODY void update_body(const struct step *step, const int64_t *keys, void *const *rows,
                             const float *const *gradients, size_t count)
{
    struct row_format format = step->format;
    size_t floats = format.stored_bytes / 4 + optimizer_slot_floats(step->optimizer, format.dim);
    struct update update = {step, keys, stream_start((const void *const *)rows, count, floats),
                            gradients};
    bool bare = format.type == EMBTIER_FLOAT32 && step->scale == 1 &&
                step->clip_value == INFINITY && step->clip_norm == INFINITY;
    switch (step->optimizer->kind) {
#define OPTIMIZER(kind, name, first_pass)                                                          \
    case kind:                                                                                     \
        (bare ? name##_bare : name##_shaped)(update);                                              \
        break;
#include "ops/optimizers/all.h"
    }
}

#endif
