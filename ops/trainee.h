/* One row in training, as an optimizer sees it. These calls hide the row's type, the scaling and
 * clipping of its gradient, and where it ends. Past the end they load zeros and store nothing. */
#ifndef OPS_TRAINEE_H
#define OPS_TRAINEE_H

#include "ops/weights.h"

struct trainee {
    struct row_format format;
    void *weights;
    float *slots;
    uint64_t rounding_state;
    const float *gradient;
    bool shaped; /* Whether the next three apply. */
    float scale, clip_value, norm_factor;
    size_t column, left; /* The first column at hand, and how many the row has from there. */
};

LANES_INLINE void trainee_seek(struct trainee *row, size_t column)
{
    row->column = column;
    row->left = row->format.dim - column;
}

LANES_INLINE lanes gradient_load(const struct trainee *row)
{
    lanes g = lanes_load(row->gradient + row->column, row->left);
    return row->shaped ? lanes_clip(g * row->scale, row->clip_value) * row->norm_factor : g;
}

LANES_INLINE lanes weight_load(const struct trainee *row)
{
    return weights_load_part(row->format, row->weights, row->column, row->left);
}

LANES_INLINE void weight_store(const struct trainee *row, lanes value)
{
    if (row->format.type == EMBTIER_FLOAT32)
        lanes_store((float *)row->weights + row->column, row->left, value);
    else
        halves_store_stochastic(row->format, row->weights, row->column, value, row->rounding_state);
}

LANES_INLINE lanes slot_load(const struct trainee *row, size_t slot)
{
    return lanes_load(row->slots + slot * row->format.dim + row->column, row->left);
}

LANES_INLINE void slot_store(const struct trainee *row, size_t slot, lanes value)
{
    lanes_store(row->slots + slot * row->format.dim + row->column, row->left, value);
}

LANES_INLINE float clip_norm_factor(struct trainee row, double clip_norm)
{
    struct dot dot;
    dot_start(&dot);
    FOR_COLUMNS (column, row.format.dim) {
        trainee_seek(&row, column);
        lanes g = gradient_load(&row);
        dot_add(&dot, g, g);
    }
    return norm_factor(dot_total(&dot), clip_norm);
}

/* Set all but the weights and the gradient. Only a narrow row reads its key. */
LANES_INLINE void trainee_shape(struct trainee *row, const struct step *step, const int64_t *key)
{
    row->format = step->format;
    row->slots = (float *)row->weights + row->format.stored_bytes / 4;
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

/* For a factor that could overflow, and then make NaN of a zero. */
static inline float finite_factor(double value)
{
    return (float)(value > FLT_MAX ? FLT_MAX : value < -FLT_MAX ? -FLT_MAX : value);
}

#endif
