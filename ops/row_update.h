/* One row in training, as an optimizer sees it. These calls hide the row's type, the scaling and
 * clipping of its gradient, and where it ends. Past the end they load zeros and store nothing. */
#ifndef OPS_ROW_UPDATE_H
#define OPS_ROW_UPDATE_H

#include "ops/weights.h"

struct row_update {
    struct row_format format;
    void *weights;
    float *state;
    uint64_t rounding_state;
    const float *gradient;
    bool shaped; /* Whether the next three apply. */
    float scale, clip_value, norm_factor;
    size_t column, left; /* The first column at hand, and how many the row has from there. */
    /* A trial stores nothing, and its peak counts only the results that replace finite values. */
    bool trial;
    lanes_u32 peak; /* Of the results so far. */
};

LANES_INLINE void row_update_seek(struct row_update *row, size_t column)
{
    row->column = column;
    row->left = row->format.dim - column;
}

LANES_INLINE lanes gradient_load(const struct row_update *row)
{
    lanes g = lanes_load(row->gradient + row->column, row->left);
    return row->shaped ? lanes_clip(g * row->scale, row->clip_value) * row->norm_factor : g;
}

LANES_INLINE lanes weight_load(const struct row_update *row)
{
    return weights_load_part(row->format, row->weights, row->column, row->left);
}

LANES_INLINE void trial_note(struct row_update *row, lanes old, lanes value)
{
    value = lanes_select(lanes_finite(old), value, (lanes){0});
    row->peak = peak_raise(row->peak, lanes_pad(value, row->left, (lanes){0}));
}

LANES_INLINE void weight_store(struct row_update *row, lanes value)
{
    if (row->trial) {
        trial_note(row, weight_load(row), value);
        return;
    }
    row->peak = peak_raise(row->peak, value);
    if (row->format.type == EMBTIER_FLOAT32)
        lanes_store((float *)row->weights + row->column, row->left, value);
    else
        halves_store_stochastic(row->format, row->weights, row->column, value, row->rounding_state);
}

LANES_INLINE lanes state_load(const struct row_update *row, size_t part)
{
    return lanes_load(row->state + part * row->format.dim + row->column, row->left);
}

LANES_INLINE void state_store(struct row_update *row, size_t part, lanes value)
{
    if (row->trial) {
        trial_note(row, state_load(row, part), value);
        return;
    }
    row->peak = peak_raise(row->peak, value);
    lanes_store(row->state + part * row->format.dim + row->column, row->left, value);
}

/* Replace old, the one slot that a row-wise optimizer keeps. */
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

/* Set all but the weights and the gradient. Only a narrow row reads its key. */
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
}

/* The gradient with L2 weight decay. */
LANES_INLINE lanes decayed(lanes g, float weight_decay, lanes w)
{
    return weight_decay == 0 ? g : g + weight_decay * w;
}

/* For an optimizer's reach: the largest moderate gradient, with the decay of a moderate weight. */
static inline double largest_decayed(float weight_decay)
{
    return MODERATE_SIZE * (1.0 + weight_decay);
}

/* The same: the most that a division by a root plus eps multiplies by. No root but 0 is below
 * 2^-75. */
static inline double largest_gain(float eps)
{
    return eps > 0 ? 1.0 / eps : 0x1p75;
}

/* For a factor that could overflow, and then make NaN of a zero. */
static inline float finite_factor(double value)
{
    return (float)(value > FLT_MAX ? FLT_MAX : value < -FLT_MAX ? -FLT_MAX : value);
}

#endif
