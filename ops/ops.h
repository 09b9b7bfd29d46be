/* Arithmetic on rows: what the engine asks of optimizers, initializers and the SIMD kernels.
 *
 * Every kernel set gives the scalar set's bits, whatever the caller's rounding and denormal modes.
 * Kernels take a whole batch, and prefetch the rows and gradients ahead of themselves. */
#ifndef OPS_OPS_H
#define OPS_OPS_H

#include <embtier.h>

/* How a table's weights are stored. In a row they take stored_bytes, and the slots follow. No
 * pointer is aligned beyond 4 bytes. */
struct row_format {
    embtier_row_type type;
    uint32_t dim;
    uint32_t stored_bytes; /* A multiple of 4. What pads it is zero. */
    uint32_t value_bytes;  /* Of one weight as calls give and take it: 4, or 8. */
};

/* The type must be known. */
struct row_format row_format(embtier_row_type type, uint32_t dim);

/* Such as "float16"; NULL if the type is unknown. */
const char *row_type_name(embtier_row_type type);

/* The limit that row_types.def gives a type, which must be known. */
double row_type_limit(embtier_row_type type);

/* How a row type's weights relate to the values that calls pass. */
enum row_encoding {
    ROW_FLOAT32, /* Stored as they are passed, in float32. */
    ROW_NARROW,  /* Passed as float32, and rounded to fewer bits when stored. */
    ROW_PLAIN,   /* Passed and stored in the type itself, and never computed on. */
};

/* The compiler folds each of these chains of comparisons into a range test. */
static inline bool row_type_is_plain(embtier_row_type type)
{
#define ROW_TYPE(value, name, encoding, ...) ((encoding) == ROW_PLAIN || type != (value)) &&
    return
#include "ops/row_types.def"
        true;
}

static inline bool row_type_is_narrow(embtier_row_type type)
{
    return type != EMBTIER_FLOAT32 && !row_type_is_plain(type);
}

static inline bool row_type_is_trained(embtier_row_type type)
{
#define ROW_TYPE(value, name, encoding, trained, ...) ((trained) && type == (value)) ||
    return
#include "ops/row_types.def"
        false;
}

/* Stored rows, on their way out to a caller. A row that is NULL is passed over. */
struct reading {
    struct row_format format;
    const void *const *rows;
    size_t count;
    float max_norm; /* INFINITY for none, as with every plain type. */
    size_t stride;  /* Values from one of the caller's rows to the next. */
};

/* Bag b is entries offsets[b] - offsets[0] up to offsets[b + 1] - offsets[0] of the rows, and of
 * weights unless that is NULL. */
struct bags {
    const int64_t *offsets;
    size_t count;
    const float *weights;
    embtier_combiner combiner;
};

/* The gradient at position p is factors[p] * the dim floats at rows[p]. With NULL rows those are at
 * base + p * dim; with NULL factors nothing is multiplied. factors needs rows. */
struct gradients {
    const float *base;
    const float *const *rows;
    const float *factors;
    size_t dim;
};

/* One optimizer step. Each gradient is scaled, clipped by value, then by norm; INFINITY is no clip.
 */
struct step {
    const embtier_optimizer *optimizer;
    struct row_format format;
    uint64_t number; /* From 1. */
    uint64_t seed;   /* The table's, for stochastic rounding. */
    double lr, scale, clip_value, clip_norm;
};

/* A step must not overflow a row, but to try each one first would read every row twice. So:
 *
 *   O1  A value is moderate if its size is at most MODERATE_SIZE, and a row is if all its weights
 * and slots are, and no sum of squares is negative. Anything else, NaN included, is extreme. O2  A
 * bounded step (step_is_bounded) with a moderate gradient cannot overflow a moderate row. O3  Each
 * cache notes when an extreme row enters it, or when a step makes one.
 *
 * Only the steps that O2 does not cover are tried first. */
#define MODERATE_SIZE 0x1p48F

/* A row's slots, in floats. Those from first_square up to square_end are sums of squares. */
struct state_layout {
    uint32_t floats, first_square, square_end;
};

struct kernels {
    const char *name;

    /* For each group g of group_count, sum the gradients at positions[starts[g]] to
     * positions[starts[g + 1] - 1], in that order, and point sums_out[g] at the result. With no
     * factors, a group of one points at its gradient; any other takes the next dim floats of spare.
     * Returns the first group whose sum, or that times scale, is not finite; or group_count.
     * moderate_out gets whether all the sums, times scale, are moderate. */
    size_t (*sum)(const struct gradients *gradients, const uint32_t *positions,
                  const uint32_t *starts, size_t group_count, double scale, float *spare,
                  const float **sums_out, bool *moderate_out);

    /* The sum of the squares of each row's weights, in double. Not for plain types. */
    void (*squares)(struct row_format format, const void *const *rows, size_t count,
                    double *squares_out);

    /* Give each row's weights, as values, to its place in rows_out. */
    void (*gather)(const struct reading *reading, void *rows_out);

    /* These three take no plain type, and a row that is NULL counts in no bag. */
    void (*pool)(const struct reading *reading, const struct bags *bags, float *rows_out);
    /* With gradients for each bag, at the reading's stride: that of each weight, 0 for no row. */
    void (*weight_gradients)(const struct reading *reading, const struct bags *bags,
                             const float *gradients, float *weight_gradients_out);
    /* For an apply: each entry's weight over its bag's divisor, or 0 if that is 0. Only whether a
     * row is NULL matters. */
    void (*bag_factors)(const void *const *rows, const struct bags *bags, float *factors_out);

    /* Round rows of float32, one after another, to the nearest of a narrow type. Returns the first
     * that the type cannot hold, or count. */
    size_t (*narrow)(struct row_format format, const float *rows, size_t count, void *stored_out);

    /* Store the initial weights of keys[i] in rows[i]. A narrow type has the nearest to float32's.
     */
    void (*initialize)(const embtier_initializer *initializer, struct row_format format,
                       uint64_t seed, const int64_t *keys, void *const *rows, size_t count);

    /* Take a step on each of the distinct rows, of a trained type. Only a narrow one reads keys.
     * Returns whether the size of every result is moderate. */
    bool (*update)(const struct step *step, const int64_t *keys, void *const *rows,
                   const float *const *gradients, size_t count);

    /* Whether the step would replace a finite weight or slot of the row by a float32 that is not
     * finite. The row does not change. */
    bool (*overflows)(const struct step *step, const void *row, const float *gradient);

    /* Whether a row of a trained type is moderate. */
    bool (*is_moderate)(struct row_format format, struct state_layout layout, const void *weights,
                        const float *state);
};

/* The set for that path, the best one for AUTO, or NULL if this CPU or build lacks it. */
const struct kernels *kernels_select(embtier_simd_path path);

/* The defaults of a kind, with size set. An unknown kind is kept, for the check to refuse. */
embtier_optimizer optimizer_defaults(embtier_optimizer_kind kind);
embtier_initializer initializer_defaults(embtier_initializer_kind kind);
/* These two take a kind that has been checked. */
const char *optimizer_name(embtier_optimizer_kind kind);
const char *initializer_name(embtier_initializer_kind kind);

/* Refuse an unknown kind or a bad value, by name, with EMBTIER_INVALID. */
embtier_status optimizer_check(const embtier_optimizer *optimizer);
embtier_status initializer_check(const embtier_initializer *initializer, embtier_row_type type);

/* Describe the parameter at an index of optimizer_parameters.def or initializer_parameters.def.
 * They return false past the last one. */
bool optimizer_parameter(size_t index, embtier_parameter *parameter_out);
bool initializer_parameter(size_t index, embtier_parameter *parameter_out);

/* Refuses an unknown kind with EMBTIER_INVALID, and checks nothing else. */
embtier_status optimizer_describe_state(const embtier_optimizer *optimizer,
                                        embtier_slot_info *info_out);

/* The largest size of an initial weight, before rounding. */
double initializer_reach(const embtier_initializer *initializer);

/* Whether rows trained under the one can go on, slots and all, under the other. */
bool optimizer_same_state(const embtier_optimizer *a, const embtier_optimizer *b);

uint32_t optimizer_state_floats(const embtier_optimizer *optimizer, uint32_t dim);
struct state_layout optimizer_state_layout(const embtier_optimizer *optimizer, uint32_t dim);

/* Whether the step's rate and options are small enough for O2. */
bool step_is_bounded(const struct step *step);

/* Write the slots of a row that has taken no step. */
void optimizer_fresh_state(const embtier_optimizer *optimizer, uint32_t dim, float *state_out);

#endif
