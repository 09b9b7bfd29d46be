/* One row during a step, as an optimizer sees it. These functions hide the row's type, the scaling
 * and clipping of its gradient, the clipping of its weights, and the end of the row: past it, they
 * load zeros and store nothing. */
#ifndef OPS_ROW_UPDATE_H
#define OPS_ROW_UPDATE_H

#include "ops/weights.h"

/* A GPU thread moves four columns of a row at once, and steps each of them in registers. This holds
 * the current one, in place of the row. */
#ifdef LANES_IN_THREAD_GROUPS
struct held_column {
    bool is_held;
    lanes weight, gradient, first, second, third; /* The last three are the parts of the state. */
};

enum { HELD_STATE_PARTS = 3 };

LANES_INLINE lanes held_state(struct held_column held, size_t part)
{
    return lanes_select(part == 0, held.first, lanes_select(part == 1, held.second, held.third));
}

LANES_INLINE void held_state_store(struct held_column *held, size_t part, lanes value)
{
    held->first = lanes_select(part == 0, value, held->first);
    held->second = lanes_select(part == 1, value, held->second);
    held->third = lanes_select(part == 2, value, held->third);
}

#define HELD_OR(row, in_registers, in_memory) ((row)->held.is_held ? (in_registers) : (in_memory))
#else
#define HELD_OR(row, in_registers, in_memory) (in_memory)
#endif

struct row_update {
    struct row_format format;
    void *weights;
    float *state;
    uint64_t rounding_state;
    const float *gradient;
    bool shaped;                          /* Whether the next four fields apply. */
    float scale, clip_value, norm_factor; /* These shape the gradient. */
    float max_norm_factor;                /* This scales the weights as they are loaded. */
    size_t column, left; /* The current first column, and the columns from there to the end. */
    /* A trial run stores nothing, and its peak counts only results that replace finite values. */
    bool trial;
    lanes_u32 peak; /* The largest magnitude among the results so far; see peak_raise. */
#ifdef LANES_IN_THREAD_GROUPS
    struct held_column held;
#endif
};

LANES_INLINE void row_update_seek(struct row_update *row, size_t column)
{
    row->column = column;
    row->left = row->format.dim - column;
}

LANES_INLINE lanes gradient_load(const struct row_update *row)
{
    lanes g = HELD_OR(row, row->held.gradient, lanes_load(row->gradient + row->column, row->left));
    return row->shaped ? lanes_clip(g * row->scale, row->clip_value) * row->norm_factor : g;
}

LANES_INLINE lanes weight_load(const struct row_update *row)
{
    lanes w = HELD_OR(row, row->held.weight,
                      weights_load_part(row->format, row->weights, row->column, row->left));
    return row->shaped ? row->max_norm_factor * w : w;
}

LANES_INLINE void trial_note(struct row_update *row, lanes old, lanes value)
{
    value = lanes_select(lanes_finite(old), value, (lanes){0});
    row->peak = peak_raise(row->peak, lanes_pad(value, row->left, (lanes){0}));
}

LANES_INLINE void weight_write(const struct row_update *row, lanes value)
{
    if (row->format.type == EMBTIER_FLOAT32)
        lanes_store((float *)row->weights + row->column, row->left, value);
    else
        halves_store(row->format, row->weights, row->column, value,
                     halves_stochastic(row->format, row->column, value, row->rounding_state));
}

LANES_INLINE void weight_store(struct row_update *row, lanes value)
{
    if (row->trial) {
        trial_note(row, weight_load(row), value);
        return;
    }
    row->peak = peak_raise(row->peak, value);
    HELD_OR(row, (void)(row->held.weight = value), weight_write(row, value));
}

LANES_INLINE lanes state_load(const struct row_update *row, size_t part)
{
    return HELD_OR(row, held_state(row->held, part),
                   lanes_load(row->state + part * row->format.dim + row->column, row->left));
}

LANES_INLINE void state_store(struct row_update *row, size_t part, lanes value)
{
    if (row->trial) {
        trial_note(row, state_load(row, part), value);
        return;
    }
    row->peak = peak_raise(row->peak, value);
    HELD_OR(row, held_state_store(&row->held, part, value),
            lanes_store(row->state + part * row->format.dim + row->column, row->left, value));
}

/* Stores the single state value of a row-wise optimizer. old is the value that it replaces. */
LANES_INLINE void rowwise_state_store(struct row_update *row, float old, float value)
{
    if (!row->trial || fabsf(old) <= FLT_MAX) row->peak = peak_raise(row->peak, lanes_all(value));
    if (!row->trial) row->state[0] = value;
}

LANES_INLINE float clip_norm_factor(struct row_update row, double clip_norm)
{
    struct dot dot;
    dot_start(&dot);
    FOR_COLUMNS (column, row.format.dim) {
        row_update_seek(&row, column);
        lanes g = gradient_load(&row);
        dot_add(&dot, g, g);
    }
    return norm_factor(dot_total(&dot), clip_norm);
}

/* Sets every field but weights, gradient and trial from the step. key is read only for a narrow
 * type. */
LANES_INLINE void row_update_shape(struct row_update *row, const struct step *step,
                                   const int64_t *key)
{
    row->format = step->format;
    row->state = (float *)row->weights + row->format.stored_bytes / 4;
    if (row->format.type != EMBTIER_FLOAT32)
        row->rounding_state = row_state(rounding_seed(step->seed, step->number), *key);
    row->shaped = true;
    row->scale = (float)step->scale;
    row->clip_value = (float)step->clip_value;
    row->norm_factor = 1;
    if (step->clip_norm < INFINITY) row->norm_factor = clip_norm_factor(*row, step->clip_norm);
    row->max_norm_factor = 1;
    if (step->max_norm < INFINITY)
        row->max_norm_factor = max_norm_factor(row->format, row->weights, (float)step->max_norm);
}

/* Returns the gradient with L2 weight decay added. */
LANES_INLINE lanes decayed(lanes g, float weight_decay, lanes w)
{
    return weight_decay == 0 ? g : g + weight_decay * w;
}

/* For NAME_reach: returns the largest moderate gradient plus the decay of a moderate weight. */
static inline double largest_decayed(float weight_decay)
{
    return MODERATE_SIZE * (1.0 + weight_decay);
}

/* For NAME_reach: returns the largest value of 1 / (sqrt(x) + eps). A nonzero square root of a
 * float32 is at least 2^-75, and a divisor of 0 yields 0. */
static inline double largest_gain(float eps)
{
    return eps > 0 ? 1.0 / eps : 0x1p75;
}

/* Clamps a factor to float32. An infinite factor would turn a zero into NaN. */
static inline float finite_factor(double value)
{
    return (float)(value > FLT_MAX ? FLT_MAX : value < -FLT_MAX ? -FLT_MAX : value);
}

#endif
