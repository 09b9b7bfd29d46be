/* The loop that takes an optimizer's step on each row of a batch, and the checks for overflow. */
#ifndef OPS_LOOPS_UPDATE_H
#define OPS_LOOPS_UPDATE_H

#include "ops/loops/common.h"
#include "ops/optimizers.def"

struct update {
    const struct step *step;
    const int64_t *keys;
    struct row_stream rows;
    const float *const *gradients;
    const void *const *heads;
};

/* Returns row i for the "bare" loop: float32 weights, and no scaling or clipping. */
LANES_INLINE struct row_update bare_row(struct update update, uint32_t dim, size_t i)
{
    float *row = (float *)stream_row(update.rows, i);
    if (update.heads) prefetch_line(update.heads[i]);
    if (i + update.rows.ahead < update.rows.count)
        prefetch_floats(update.gradients[i + update.rows.ahead],
                        dim < PREFETCH_FLOATS ? dim : PREFETCH_FLOATS);
    return (struct row_update){.format = float32_format(dim),
                               .weights = row,
                               .state = row + dim,
                               .gradient = update.gradients[i]};
}

/* Returns row i for the "shaped" loop, which handles every trained type, scaling and clipping. */
LANES_INLINE struct row_update shaped_row(struct update update, size_t i)
{
    const struct step *step = update.step;
    struct row_update row = bare_row(update, step->format.dim, i);
    if (!row_type_is_trained(step->format.type)) __builtin_unreachable();
    if (step->format.encoding) __builtin_unreachable();
    row_update_shape(&row, step, update.keys + i);
    return row;
}

/* Each optimizer gets a bare loop, a shaped loop and a trial run. The bare loop handles a row's
 * last partial vector separately, so the other iterations do not test for the end. */
#define OPTIMIZER(kind, name, first_pass)                                                          \
    KERNEL_BODY bool name##_bare(struct update update)                                             \
    {                                                                                              \
        const struct step *step = update.step;                                                     \
        struct name##_factors factors = name##_prepare(step->optimizer, step->lr, step->number);   \
        size_t dim = step->format.dim, tail = dim % LANES;                                         \
        lanes_u32 peak = {0};                                                                      \
        for (size_t i = 0; i < update.rows.count; i++) {                                           \
            struct row_update row = bare_row(update, dim, i);                                      \
            row.peak = peak;                                                                       \
            first_pass(&factors, &row);                                                            \
            row.left = LANES;                                                                      \
            for (row.column = 0; row.column < dim - tail; row.column += LANES)                     \
                name##_update(factors, &row);                                                      \
            row.left = tail;                                                                       \
            if (tail) name##_update(factors, &row);                                                \
            peak = row.peak;                                                                       \
        }                                                                                          \
        return peak_is_within(peak, MODERATE_SIZE);                                                \
    }                                                                                              \
    KERNEL_BODY bool name##_shaped(struct update update)                                           \
    {                                                                                              \
        const struct step *step = update.step;                                                     \
        struct name##_factors factors = name##_prepare(step->optimizer, step->lr, step->number);   \
        lanes_u32 peak = {0};                                                                      \
        for (size_t i = 0; i < update.rows.count; i++) {                                           \
            struct row_update row = shaped_row(update, i);                                         \
            row.peak = peak;                                                                       \
            first_pass(&factors, &row);                                                            \
            for (size_t column = 0; column < row.format.dim; column += LANES) {                    \
                row_update_seek(&row, column);                                                     \
                name##_update(factors, &row);                                                      \
            }                                                                                      \
            peak = row.peak;                                                                       \
        }                                                                                          \
        return peak_is_within(peak, MODERATE_SIZE);                                                \
    }                                                                                              \
    KERNEL_BODY bool name##_overflows(const struct step *step, struct row_update row)              \
    {                                                                                              \
        struct name##_factors factors = name##_prepare(step->optimizer, step->lr, step->number);   \
        row.trial = true;                                                                          \
        if (!row_type_is_trained(step->format.type)) __builtin_unreachable();                      \
        if (step->format.encoding) __builtin_unreachable();                                        \
        row_update_shape(&row, step,                                                               \
                         &(int64_t){0}); /* A trial does not round, so any key will do. */         \
        first_pass(&factors, &row);                                                                \
        for (size_t column = 0; column < row.format.dim; column += LANES) {                        \
            row_update_seek(&row, column);                                                         \
            name##_update(factors, &row);                                                          \
        }                                                                                          \
        return !peak_is_within(row.peak, FLT_MAX);                                                 \
    }
#include "ops/optimizers.def"

KERNEL_BODY bool update_body(const struct step *step, const int64_t *keys, void *const *rows,
                             const float *const *gradients, const void *const *heads, size_t count)
{
    struct row_format format = step->format;
    size_t floats = format.stored_bytes / 4 + optimizer_state_floats(step->optimizer, format.dim);
    struct update update = {step, keys, stream_start((const void *const *)rows, count, floats),
                            gradients, heads};
    for (size_t i = 0; i < count && i < update.rows.ahead; i++)
        prefetch_floats(gradients[i], format.dim < PREFETCH_FLOATS ? format.dim : PREFETCH_FLOATS);
    bool bare = format.type == EMBTIER_FLOAT32 && step->scale == 1 &&
                step->clip_value == INFINITY && step->clip_norm == INFINITY &&
                step->max_norm == INFINITY;
    switch (step->optimizer->kind) {
#define OPTIMIZER(kind, name, first_pass)                                                          \
    case kind:                                                                                     \
        return (bare ? name##_bare : name##_shaped)(update);
#include "ops/optimizers.def"
    }
    return false;
}

KERNEL_BODY bool overflows_body(const struct step *step, const void *row, const float *gradient)
{
    struct row_update trial = {.weights = (void *)row, .gradient = gradient};
    switch (step->optimizer->kind) {
#define OPTIMIZER(kind, name, first_pass)                                                          \
    case kind:                                                                                     \
        return name##_overflows(step, trial);
#include "ops/optimizers.def"
    }
    return true;
}

/* Raises the peak by count floats, of which only the bits in mask count. A mask that keeps the sign
 * makes a negative value extreme. */
LANES_INLINE lanes_u32 peak_raise_all(lanes_u32 peak, const float *floats, size_t count,
                                      uint32_t mask)
{
    size_t at = 0;
    for (; at + BLOCK_FLOATS <= count; at += BLOCK_FLOATS)
#pragma GCC unroll 16
        for (size_t v = 0; v < BLOCK_FLOATS; v += LANES)
            peak = lanes_max_bits(peak, lanes_bits(lanes_load(floats + at + v, LANES)) & mask);
    for (; at < count; at += LANES)
        peak = lanes_max_bits(peak, lanes_bits(lanes_load(floats + at, count - at)) & mask);
    return peak;
}

KERNEL_BODY bool is_moderate_body(struct row_format format, struct state_layout layout,
                                  const void *weights, const float *state)
{
    const uint32_t size_bits = 0x7FFFFFFFU;
    lanes_u32 peak = {0};
    if (format.type == EMBTIER_FLOAT32)
        peak = peak_raise_all(peak, weights, format.dim, size_bits);
    else
        FOR_COLUMNS (column, format.dim)
            peak = peak_raise(peak, weights_load(format, weights, column));
    peak = peak_raise_all(peak, state, layout.first_square, size_bits);
    peak = peak_raise_all(peak, state + layout.first_square,
                          layout.square_end - layout.first_square, UINT32_MAX);
    peak = peak_raise_all(peak, state + layout.square_end, layout.floats - layout.square_end,
                          size_bits);
    return peak_is_within(peak, MODERATE_SIZE);
}

#endif
