/* The optimizers' steps, against their published formulas in float64. */
#include "tests/ops/support.h"

enum { ROWS = 3, STEPS = 60, MOST_DIM = 65 };

/* One weight and its slots, in the order of embtier.h. */
struct column {
    double w, slots[3];
};

static void reference_sgd(const embtier_optimizer *o, double lr, double g, struct column *c)
{
    g += o->weight_decay * c->w;
    double buffer = c->slots[0] = o->momentum * c->slots[0] + g;
    c->w -= lr * (o->nesterov ? g + o->momentum * buffer : buffer);
}

static void reference_adagrad(const embtier_optimizer *o, double lr, double t, double g,
                              struct column *c)
{
    g += o->weight_decay * c->w;
    c->slots[0] += g * g;
    c->w -= lr / (1 + (t - 1) * o->lr_decay) * g / (sqrt(c->slots[0]) + o->eps);
}

static void reference_rowwise(const embtier_optimizer *o, double lr, double mean_square, double g,
                              struct column *c)
{
    c->slots[0] += mean_square;
    c->w -= lr * (g + o->weight_decay * c->w) / (sqrt(c->slots[0]) + o->eps);
}

static void reference_adam(const embtier_optimizer *o, double lr, double t, double g,
                           struct column *c)
{
    if (o->kind == EMBTIER_ADAMW)
        c->w -= lr * o->weight_decay * c->w;
    else
        g += o->weight_decay * c->w;
    double m = c->slots[0] = o->beta1 * c->slots[0] + (1 - o->beta1) * g;
    double v = c->slots[1] = o->beta2 * c->slots[1] + (1 - o->beta2) * g * g;
    if (o->amsgrad) v = c->slots[2] = fmax(c->slots[2], v);
    c->w -= lr * m / (1 - pow(o->beta1, t)) / (sqrt(v / (1 - pow(o->beta2, t))) + o->eps);
}

static void reference_rmsprop(const embtier_optimizer *o, double lr, double g, struct column *c)
{
    g += o->weight_decay * c->w;
    double v = c->slots[0] = o->alpha * c->slots[0] + (1 - o->alpha) * g * g;
    if (o->centered) {
        c->slots[1] = o->alpha * c->slots[1] + (1 - o->alpha) * g;
        v -= c->slots[1] * c->slots[1];
    }
    double *buffer = &c->slots[o->centered ? 2 : 1];
    *buffer = o->momentum * *buffer + g / (sqrt(v) + o->eps);
    c->w -= lr * *buffer;
}

/* As McMahan et al. give it, with Keras's shrinkage and its factor of 2 on l2. */
static void reference_ftrl(const embtier_optimizer *o, double lr, double g, struct column *c)
{
    double n = c->slots[0] + g * g;
    double sigma = (pow(n, -o->lr_power) - pow(c->slots[0], -o->lr_power)) / lr;
    double z = c->slots[1] += g + 2 * o->l2_shrinkage * c->w - sigma * c->w;
    c->slots[0] = n;
    c->w = fabs(z) <= o->l1
               ? 0
               : (copysign(o->l1, z) - z) / ((o->beta + pow(n, -o->lr_power)) / lr + 2 * o->l2);
}

static void reference_step(const struct step *step, const float *gradient, struct column *row)
{
    const embtier_optimizer *o = step->optimizer;
    size_t dim = step->format.dim;
    double g[MOST_DIM], norm = 0, mean_square = 0, lr = step->lr, t = (double)step->number;
    for (size_t j = 0; j < dim; j++) {
        g[j] = fmax(-step->clip_value, fmin(step->clip_value, gradient[j] * step->scale));
        norm = hypot(norm, g[j]);
    }
    for (size_t j = 0; j < dim; j++) {
        if (norm > step->clip_norm) g[j] *= step->clip_norm / norm;
        mean_square += pow(g[j] + o->weight_decay * row[j].w, 2) / (double)dim;
    }
    for (size_t j = 0; j < dim; j++) {
        struct column *c = &row[j];
        if (o->kind == EMBTIER_SGD) reference_sgd(o, lr, g[j], c);
        if (o->kind == EMBTIER_ADAGRAD) reference_adagrad(o, lr, t, g[j], c);
        if (o->kind == EMBTIER_ROWWISE_ADAGRAD) reference_rowwise(o, lr, mean_square, g[j], c);
        if (o->kind == EMBTIER_ADAM || o->kind == EMBTIER_ADAMW) reference_adam(o, lr, t, g[j], c);
        if (o->kind == EMBTIER_RMSPROP) reference_rmsprop(o, lr, g[j], c);
        if (o->kind == EMBTIER_FTRL) reference_ftrl(o, lr, g[j], c);
    }
}

/* The step numbers skip, as they do for a row that is seldom named. A narrow weight may be a whole
 * spacing from the reference, which then goes on from the weight that was stored. */
static size_t count_wrong(const struct kernels *set, struct step step)
{
    static const double SPACING[] = {[EMBTIER_FLOAT16] = 0x1p-10, [EMBTIER_BFLOAT16] = 0x1p-7};
    static const int64_t keys[ROWS] = {4, -5, 6};
    struct row_format format = step.format;
    size_t dim = format.dim, slot_floats = optimizer_state_floats(step.optimizer, dim), wrong = 0;
    float table[ROWS][4 * MOST_DIM], g[ROWS][MOST_DIM];
    void *rows[ROWS];
    const float *gradients[ROWS];
    struct column expected[ROWS][MOST_DIM];
    uint64_t random = dim;
    for (size_t r = 0; r < ROWS; r++) {
        rows[r] = table[r];
        gradients[r] = g[r];
        embtier_initializer uniform = {.kind = EMBTIER_UNIFORM, .low = -1, .high = 1};
        set->initialize(&uniform, format, 0, &keys[r], &rows[r], 1);
        optimizer_fresh_state(step.optimizer, dim, table[r] + format.stored_bytes / 4);
        for (size_t j = 0; j < dim; j++)
            expected[r][j] = (struct column){stored_weight(format, rows[r], j),
                                             {step.optimizer->initial_accumulator}};
    }
    for (size_t s = 0; s < STEPS; s++) {
        step.number = 1 + s * s;
        step.lr = 0.1 / sqrt(1.0 + (double)s);
        for (size_t r = 0; r < ROWS; r++) {
            for (size_t j = 0; j < dim; j++) g[r][j] = random_float(&random) / (float)(1 + s % 4);
            reference_step(&step, g[r], expected[r]);
        }
        set->update(&step, keys, rows, gradients, NULL, ROWS);
        for (size_t r = 0; r < ROWS; r++) {
            const float *slots = table[r] + format.stored_bytes / 4;
            for (size_t j = 0; j < dim; j++) {
                for (size_t slot = 0; slot * dim + j < slot_floats; slot++)
                    wrong += !close_to(slots[slot * dim + j], expected[r][j].slots[slot], 5e-5);
                float w = stored_weight(format, rows[r], j);
                wrong += !close_to(w, expected[r][j].w, 5e-6 + SPACING[format.type]);
                if (format.type != EMBTIER_FLOAT32) expected[r][j].w = w;
            }
        }
    }
    return wrong;
}

/* same_bits.c shows that the other sets and dims agree. */
static void expect_references(embtier_row_type type, double scale, double clip_value,
                              double clip_norm)
{
    const size_t dims[] = {1, 19, MOST_DIM};
    const struct kernels *set = kernels_select(EMBTIER_SIMD_AUTO);
    for (size_t o = 0; o < COUNT_OF(OPTIMIZERS); o++) {
        cr_assert_eq(optimizer_check(&OPTIMIZERS[o]), EMBTIER_OK, "%s", embtier_last_error());
        for (size_t d = 0; d < COUNT_OF(dims); d++) {
            struct step step = {
                &OPTIMIZERS[o], row_format(type, dims[d]), 0, 0, 0, scale, clip_value, clip_norm,
                INFINITY};
            cr_expect_eq(count_wrong(set, step), 0, "optimizer %zu, type %d, dim %zu", o, type,
                         dims[d]);
        }
    }
}

/* A new optimizer must not escape the tests that loop over samples.h. */
Test(optimizers, every_kind_has_a_sample)
{
    uint64_t sampled = 0;
    for (size_t o = 0; o < COUNT_OF(OPTIMIZERS); o++) sampled |= UINT64_C(1) << OPTIMIZERS[o].kind;
    for (unsigned kind = 0; kind < list_length(EMBTIER_LIST_OPTIMIZERS); kind++)
        cr_expect(sampled >> kind & 1, "add %s to OPTIMIZERS in samples.h", optimizer_name(kind));
}

Test(optimizers, agree_with_float64)
{
    expect_references(EMBTIER_FLOAT32, 1, INFINITY, INFINITY);
}

Test(optimizers, scale_then_clip_by_value_then_by_norm)
{
    expect_references(EMBTIER_FLOAT32, -0.3, INFINITY, INFINITY);
    expect_references(EMBTIER_FLOAT32, 1, 0.3, INFINITY);
    expect_references(EMBTIER_FLOAT32, 1, INFINITY, 0.9);
    expect_references(EMBTIER_FLOAT32, 2, 0.7, 1.5);
}

Test(optimizers, train_narrow_weights_with_float32_slots)
{
    expect_references(EMBTIER_FLOAT16, 1, INFINITY, INFINITY);
    expect_references(EMBTIER_BFLOAT16, 2, 0.7, 1.5);
}

static void step_one(const struct kernels *set, const struct step *step, float *row,
                     const float *gradient)
{
    set->update(step, NULL, &(void *){row}, &gradient, NULL, 1);
}

Test(optimizers, a_multiply_and_an_add_round_separately)
{
    /* (1 + 2^-12)^2 rounds to w. Fused, the step would leave -2^-24. */
    struct step step = step_of(&OPTIMIZERS[0], row_format(EMBTIER_FLOAT32, 1), 1, 1 + 0x1p-12);
    for (const struct kernels *const *set = all_sets(); *set; set++) {
        float w = 1 + 0x1p-11F;
        step_one(*set, &step, &w, &(float){1 + 0x1p-12F});
        cr_expect_eq(bits_of(w), 0, "%s", (*set)->name);
    }
}

Test(optimizers, a_norm_is_clipped_even_where_float32_would_overflow)
{
    struct step step = step_of(&OPTIMIZERS[0], row_format(EMBTIER_FLOAT32, 2), 1, 1);
    step.clip_norm = 5;
    for (const struct kernels *const *set = all_sets(); *set; set++) {
        float w[2] = {0, 0};
        step_one(*set, &step, w, (float[]){3e37F, -4e37F});
        cr_expect(close_to(w[0], -3, 1e-6) && close_to(w[1], 4, 1e-6), "%s", (*set)->name);
    }
}

/* Take many steps with one gradient, from fresh slots. Returns whether the row stayed finite. */
static bool stays_finite(const struct kernels *set, const embtier_optimizer *optimizer, double lr,
                         float gradient, float *weight)
{
    float row[4] = {*weight};
    optimizer_fresh_state(optimizer, 1, row + 1);
    for (uint64_t t = 1; t <= 200; t++) {
        struct step step = step_of(optimizer, row_format(EMBTIER_FLOAT32, 1), t, lr);
        step_one(set, &step, row, &gradient);
    }
    *weight = row[0];
    return isfinite(row[0]) && isfinite(row[1]) && isfinite(row[2]) && isfinite(row[3]);
}

Test(optimizers, stay_finite_with_no_eps_no_rate_or_no_gradient)
{
    const float gradients[] = {0, 1e-45F, 1e-30F, 1e-21F, 0.1F, -7, 1e15F};
    const double rates[] = {0, 1e-42, 1e-30, 0.01};
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (size_t o = 0; o < COUNT_OF(OPTIMIZERS); o++)
            for (size_t g = 0; g < COUNT_OF(gradients); g++)
                for (size_t r = 0; r < COUNT_OF(rates); r++) {
                    embtier_optimizer optimizer = OPTIMIZERS[o];
                    optimizer.eps = optimizer.initial_accumulator = 0;
                    float w = 0.5F;
                    cr_assert(stays_finite(*set, &optimizer, rates[r], gradients[g], &w) &&
                                  (rates[r] > 0 || w == 0.5F),
                              "%s, optimizer %zu, gradient %g, lr %g", (*set)->name, o,
                              gradients[g], rates[r]);
                }
}

Test(optimizers, a_zero_gradient_moves_nothing_however_large_the_rate)
{
    for (size_t o = 0; o < COUNT_OF(OPTIMIZERS); o++) {
        embtier_optimizer optimizer = OPTIMIZERS[o];
        if (optimizer.eps > 0) optimizer.eps = 1e-44;
        float w = 0;
        cr_expect(stays_finite(all_sets()[0], &optimizer, FLT_MAX, 0, &w) && w == 0,
                  "optimizer %zu", o);
    }
}

Test(optimizers, ftrl_at_rate_zero_leaves_its_slots_too)
{
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (size_t o = 0; o < COUNT_OF(OPTIMIZERS); o++) {
            if (OPTIMIZERS[o].kind != EMBTIER_FTRL) continue;
            float row[3] = {1, 2, 3};
            struct step step = step_of(&OPTIMIZERS[o], row_format(EMBTIER_FLOAT32, 1), 1, 0);
            step_one(*set, &step, row, &(float){4});
            cr_expect(row[0] == 1 && row[1] == 2 && row[2] == 3, "%s, optimizer %zu", (*set)->name,
                      o);
        }
}

/* Whether a step overflows some row whose gradient, weight and slots are each 0, tiny, or as large
 * as a moderate value can be. */
static bool overflows_a_moderate_row(const struct kernels *set, const struct step *step)
{
    const float values[] = {0, 1e-45F, MODERATE_SIZE, -MODERATE_SIZE};
    struct state_layout layout = optimizer_state_layout(step->optimizer, 1);
    for (unsigned corner = 0; corner < 1 << 10; corner++) {
        float at[5]; /* The gradient, then the row. */
        for (unsigned i = 0; i < 5; i++) at[i] = values[corner >> 2 * i & 3];
        if (set->is_moderate(step->format, layout, at + 1, at + 2) &&
            set->overflows(step, at + 1, at))
            return true;
    }
    return false;
}

Test(optimizers, a_bounded_step_overflows_no_moderate_row)
{
    const double sizes[] = {0, 1e-44, 1e-10, 0.01, 10, 1e5, 1e12, 1e25, 1e38};
    uint64_t random = 1;
    size_t bounded = 0, overflowing = 0;
    for (int trial = 0; trial < 7000; trial++) {
        double drawn[4];
        for (size_t i = 0; i < 4; i++)
            drawn[i] = sizes[(size_t)(fabsf(random_float(&random)) * 999) % COUNT_OF(sizes)];
        embtier_optimizer o = optimizer_defaults(trial % list_length(EMBTIER_LIST_OPTIMIZERS));
        struct step step = {
            &o, row_format(EMBTIER_FLOAT32, 1), 1, 0, o.lr, 1, INFINITY, INFINITY, INFINITY};
        cr_assert(step_is_bounded(&step), "the defaults of %s", optimizer_name(o.kind));
        step.lr = drawn[0];
        o.eps = drawn[1];
        o.weight_decay = drawn[2];
        o.momentum = drawn[3];
        o.nesterov = o.amsgrad = o.centered = trial % 2;
        bool overflows = overflows_a_moderate_row(all_sets()[0], &step);
        cr_assert(!overflows || !step_is_bounded(&step), "%s: lr %g, eps %g, decay %g, momentum %g",
                  optimizer_name(o.kind), step.lr, o.eps, o.weight_decay, o.momentum);
        bounded += step_is_bounded(&step);
        overflowing += overflows;
    }
    cr_expect(bounded > 1000 && overflowing > 1000, "%zu and %zu", bounded, overflowing);
}

Test(optimizers, one_extreme_value_anywhere_makes_a_row_extreme)
{
    enum { WIDE = 83 };
    embtier_optimizer adam = optimizer_defaults(EMBTIER_ADAM);
    struct row_format format = row_format(EMBTIER_FLOAT32, WIDE);
    struct state_layout layout = optimizer_state_layout(&adam, WIDE);
    float *row = memset(guarded(sizeof(float[3 * WIDE])), 0, sizeof(float[3 * WIDE]));
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (int at = 0; at < 3 * WIDE; at++) {
            const float values[] = {0x1.000002p48F, -INFINITY, NAN, -1, MODERATE_SIZE};
            for (size_t v = 0; v < COUNT_OF(values); v++) {
                row[at] = values[v];
                bool moderate =
                    v == 4 || (v == 3 && at < 2 * WIDE); /* The last slot has squares. */
                cr_assert_eq((*set)->is_moderate(format, layout, row, row + WIDE), moderate,
                             "%s: %g at %d", (*set)->name, values[v], at);
            }
        }
}
