/* Arithmetic on rows: the optimizers, initializers, row types and SIMD kernels, as the engine sees
 * them. This module owns no memory and takes no locks; the caller keeps the rows in place.
 *
 * Every kernel set produces the same bits as the scalar set, whatever the caller's rounding and
 * denormal modes. A kernel takes a whole batch, and prefetches the rows and gradients that it will
 * need next. "State" is the optimizer's state in a row, which the public API calls slots. */
#ifndef OPS_OPS_H
#define OPS_OPS_H

#include <embtier.h>

/* How a table's weights are stored. They take the first stored_bytes of a row, and the state
 * follows. Rows are aligned to 4 bytes only. */
struct row_format {
    embtier_row_type type;
    uint32_t dim;
    uint32_t stored_bytes; /* A multiple of 4; the padding is zero. */
    uint8_t value_bytes;   /* The size of one weight as calls pass it: 4 or 8. */
    /* For the quantized rows of an attached tensor, which only read kernels take: the encoding that
     * replaces the type, and the weights that share a float8 scale. Otherwise both are 0. */
    uint8_t encoding;
    uint16_t block_columns;
};

enum { GGUF_BLOCK = 32, Q8_0_BYTES = 34, Q4_0_BYTES = 18 };

static inline bool encoding_is_gguf(embtier_encoding encoding)
{
    return encoding == EMBTIER_ENCODING_Q8_0 || encoding == EMBTIER_ENCODING_Q4_0;
}

static inline bool encoding_is_float8(embtier_encoding encoding)
{
    return encoding == EMBTIER_ENCODING_FLOAT8_E4M3FN || encoding == EMBTIER_ENCODING_FLOAT8_E5M2;
}

/* These give the size of an attached tensor's row in its file, and the format of that row with its
 * padding and scales, as ops/encodings.h describes it. The encoding must be known. */
uint32_t encoded_file_bytes(embtier_encoding encoding, uint32_t dim);
struct row_format encoded_format(embtier_encoding encoding, uint32_t dim, uint32_t block_columns);
/* Writes the row of any format that reads as zeros. */
void row_format_zero(struct row_format format, void *row_out);

/* The type must be known. */
struct row_format row_format(embtier_row_type type, uint32_t dim);

/* Returns a name such as "float16", or NULL if the type is unknown. */
const char *row_type_name(embtier_row_type type);

/* Returns the limit that row_types.def lists for a known type. */
double row_type_limit(embtier_row_type type);

/* How a row type's weights relate to the values that calls pass. */
enum row_encoding {
    ROW_FLOAT32, /* Stored as they are passed, in float32. */
    ROW_NARROW,  /* Passed as float32, and rounded to fewer bits when stored. */
    ROW_PLAIN,   /* Passed and stored in the type itself, and never computed on. */
};

/* The tests below expand to chains of comparisons, which the compiler folds into range checks. An
 * unknown type counts as plain and not trained. */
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

/* The input of a read kernel: stored rows to convert for a caller. NULL rows are skipped. */
struct reading {
    struct row_format format;
    const void *const *rows;
    size_t count;
    float max_norm; /* INFINITY means no clipping; a plain type always has that. */
    size_t stride;  /* The distance between the caller's rows, in values. */
};

/* Bag b is entries offsets[b] - offsets[0] up to offsets[b + 1] - offsets[0] of the rows, and of
 * weights unless that is NULL. */
struct bags {
    const int64_t *offsets;
    size_t count;
    const float *weights;
    embtier_combiner combiner;
};

/* The gradients of an apply. The one at position p is the dim floats at rows[p], times factors[p].
 * If rows is NULL, those floats are at base + p * dim. factors may be NULL, and must be if rows is.
 */
struct gradients {
    const float *base;
    const float *const *rows;
    const float *factors;
    size_t dim;
};

/* One optimizer step. Each gradient is scaled, then clipped by value, then clipped by norm. Each
 * row's weights are clipped to max_norm before the step. A limit of INFINITY turns that clipping
 * off. */
struct step {
    const embtier_optimizer *optimizer;
    struct row_format format;
    uint64_t number; /* The first step is 1. */
    uint64_t seed;   /* The table's seed, for stochastic rounding. */
    double lr, scale, clip_value, clip_norm, max_norm;
};

/* A step that would overflow a row must be refused before any row changes. A trial run finds that
 * out, but reads every row twice. These invariants let nearly all steps skip the trial:
 *
 *   O1  A value is "moderate" if its magnitude is at most MODERATE_SIZE. A row is moderate if all
 *       its weights and state are, and no sum of squares is negative. Anything else, NaN included,
 *       is "extreme".
 *   O2  A bounded step (step_is_bounded) with a moderate gradient cannot overflow a moderate row.
 *   O3  Each cache notes when an extreme row enters it, or when a step makes one.
 *
 * Only the steps that O2 does not cover get a trial run. */
#define MODERATE_SIZE 0x1p48F

/* The layout of a row's state, in floats. Those from first_square up to square_end are sums of
 * squares. */
struct state_layout {
    uint32_t floats, first_square, square_end;
};

struct kernels {
    const char *name;

    /* Sums the gradients of each key. Group g is the gradients at positions[starts[g]] to
     * positions[starts[g + 1] - 1], added in that order, and sums_out[g] points at its sum. A group
     * of one with no factors points at the gradient itself; any other takes the next dim floats of
     * spare. moderate_out is set if every sum, times scale, is moderate.
     * Returns the first group whose sum, or sum times scale, is not finite; otherwise group_count.
     */
    size_t (*sum)(const struct gradients *gradients, const uint32_t *positions,
                  const uint32_t *starts, size_t group_count, double scale, float *spare,
                  const float **sums_out, bool *moderate_out);

    /* Computes each row's sum of squared weights, in double. The type must not be plain. */
    void (*squares)(struct row_format format, const void *const *rows, size_t count,
                    double *squares_out);

    /* Copies each row's weights to its place in rows_out, converted to what calls pass. */
    void (*gather)(const struct reading *reading, void *rows_out);

    /* Combines each bag's rows into one. In this kernel and the next two, the type must not be
     * plain, and a NULL row counts in no bag. */
    void (*pool)(const struct reading *reading, const struct bags *bags, float *rows_out);
    /* Computes the gradient of each entry's weight in its bag, or 0 for a NULL row. gradients has a
     * row for each bag, at the reading's stride. */
    void (*weight_gradients)(const struct reading *reading, const struct bags *bags,
                             const float *gradients, float *weight_gradients_out);
    /* Computes the factors of a pooled apply: each entry's weight over its bag's divisor, or 0 if
     * the divisor is 0. The rows are only compared with NULL. */
    void (*bag_factors)(const void *const *rows, const struct bags *bags, float *factors_out);

    /* Rounds contiguous float32 rows to the nearest values of a narrow type. Returns the first row
     * that the type cannot hold; otherwise count. */
    size_t (*narrow)(struct row_format format, const float *rows, size_t count, void *stored_out);

    /* Rounds contiguous float32 rows to bfloat16, as PyTorch does, at a stride in values. */
    void (*to_bfloat16)(const float *rows, size_t count, uint32_t dim, size_t stride,
                        uint16_t *rows_out);

    /* Stores the initial weights of keys[i] in rows[i]. For a narrow type they are the float32
     * values, rounded to the nearest. */
    void (*initialize)(const embtier_initializer *initializer, struct row_format format,
                       uint64_t seed, const int64_t *keys, void *const *rows, size_t count);

    /* Applies a step to each row. The rows must be distinct and of a trained type. keys is read
     * only for the stochastic rounding of a narrow type. Unless heads is NULL, the kernel also
     * prefetches heads[i] with row i, for the caller to write afterwards. Returns whether all
     * results are moderate. */
    bool (*update)(const struct step *step, const int64_t *keys, void *const *rows,
                   const float *const *gradients, const void *const *heads, size_t count);

    /* The trial run: returns whether the step would turn a finite weight or state value of the row
     * into a float32 that is not finite. The row does not change. */
    bool (*overflows)(const struct step *step, const void *row, const float *gradient);

    /* Returns whether a row of a trained type is moderate (O1). */
    bool (*is_moderate)(struct row_format format, struct state_layout layout, const void *weights,
                        const float *state);
};

/* Returns the kernels for a path, the fastest for AUTO, or NULL if this CPU or build lacks them. */
const struct kernels *kernels_select(embtier_simd_path path);

/* Return the defaults of a kind, with size set. An unknown kind is kept for the check to refuse. */
embtier_optimizer optimizer_defaults(embtier_optimizer_kind kind);
embtier_initializer initializer_defaults(embtier_initializer_kind kind);
/* Return the name that messages use, such as "AdamW". The kind must have been checked. */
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

/* Returns the largest magnitude that an initial weight can have, before rounding. */
double initializer_reach(const embtier_initializer *initializer);

/* Returns whether rows trained by one optimizer can keep their state under the other. */
bool optimizer_same_state(const embtier_optimizer *a, const embtier_optimizer *b);

uint32_t optimizer_state_floats(const embtier_optimizer *optimizer, uint32_t dim);
struct state_layout optimizer_state_layout(const embtier_optimizer *optimizer, uint32_t dim);

/* Returns whether the step's learning rate and options are small enough for O2. */
bool step_is_bounded(const struct step *step);

/* Writes the state of a row that has taken no step. */
void optimizer_fresh_state(const embtier_optimizer *optimizer, uint32_t dim, float *state_out);

#endif
