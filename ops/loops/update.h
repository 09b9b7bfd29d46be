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

LANES_INLINE float clip_norm_factor(struct trainee row, double clip_norm)
{
    struct dot dot;
    dot_start(&dot);
    for (size_t column = 0; column < row.format.dim; column += LANES) {
        trainee_seek(&row, column);
        lanes g = gradient_load(&row);
        dot_add(&dot, g, g);
    }
    return norm_factor(dot_total(&dot), clip_norm);
}

/* Row i of any other. */
LANES_INLINE struct trainee shaped_trainee(struct update update, size_t i)
{
    const struct step *step = update.step;
    struct trainee row = bare_trainee(update, step->format.dim, i);
    row.format = step->format;
    if (!row_type_is_trained(row.format.type)) __builtin_unreachable();
    row.slots = (float *)row.weights + row.format.stored_bytes / 4;
    if (row.format.type != EMBTIER_FLOAT32)
        row.rounding_state = row_state(rounding_seed(step->seed, step->number), update.keys[i]);
    row.shaped = true;
    row.scale = (float)step->scale;
    row.clip_value = (float)step->clip_value;
    row.norm_factor = 1;
    if (step->clip_norm < INFINITY) row.norm_factor = clip_norm_factor(row, step->clip_norm);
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
