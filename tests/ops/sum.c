/* The sum of each key's gradients: its order, where it lands, and its check of finiteness. */
#include "tests/ops/support.h"

static const uint32_t GROUP_SIZES[] = {1, 2, 1, 1, 40, 3, 1, 2};
enum { GROUPS = COUNT_OF(GROUP_SIZES), LARGER_GROUPS = 4, POSITIONS = 51 };

struct batch {
    size_t dim;
    double scale;
    float *gradients, *spare;
    uint32_t *positions, starts[GROUPS + 1];
    const float *sums[GROUPS];
    bool moderate;
};

static struct batch make_batch(size_t dim)
{
    struct batch batch = {.dim = dim,
                          .scale = 1,
                          .gradients = guarded(POSITIONS * dim * sizeof(float)),
                          .spare = guarded(LARGER_GROUPS * dim * sizeof(float)),
                          .positions = guarded(POSITIONS * sizeof(uint32_t))};
    uint64_t random = dim;
    for (size_t i = 0; i < POSITIONS * dim; i++) batch.gradients[i] = random_float(&random);
    for (uint32_t i = 0; i < POSITIONS; i++) batch.positions[i] = i * 19 % POSITIONS;
    for (size_t g = 0; g < GROUPS; g++) batch.starts[g + 1] = batch.starts[g] + GROUP_SIZES[g];
    return batch;
}

static float *gradient_of(const struct batch *batch, size_t group, size_t member)
{
    return batch->gradients + batch->positions[batch->starts[group] + member] * batch->dim;
}

/* Sum the groups from first on. */
static size_t run(const struct kernels *set, struct batch *batch, size_t first)
{
    struct gradients gradients = {.base = batch->gradients, .dim = batch->dim};
    return first + set->sum(&gradients, batch->positions, batch->starts + first, GROUPS - first,
                            batch->scale, batch->spare, batch->sums + first, &batch->moderate);
}

static void expect_sums(const struct kernels *set, size_t dim, size_t first)
{
    struct batch batch = make_batch(dim);
    gradient_of(&batch, 7, 0)[0] = gradient_of(&batch, 7, 1)[0] = -0.0F;
    cr_assert_eq(run(set, &batch, first), GROUPS);
    size_t spares = 0, wrong = 0;
    for (size_t g = first; g < GROUPS; g++) {
        cr_assert_eq(batch.sums[g], GROUP_SIZES[g] == 1 ? gradient_of(&batch, g, 0)
                                                        : batch.spare + spares++ * dim);
        for (size_t column = 0; column < dim; column++) {
            float sum = gradient_of(&batch, g, 0)[column];
            for (size_t m = 1; m < GROUP_SIZES[g]; m++) sum += gradient_of(&batch, g, m)[column];
            wrong += bits_of(batch.sums[g][column]) != bits_of(sum);
        }
    }
    cr_expect_eq(wrong, 0, "%s, dim %zu", set->name, dim);
}

Test(sum, adds_in_order_of_appearance)
{
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (size_t d = 0; d < COUNT_OF(DIMS); d++) {
            expect_sums(*set, DIMS[d], 0);
            expect_sums(*set, DIMS[d], 3);
        }
}

static void expect_pointed_sums(const struct kernels *set, size_t dim, bool with_factors)
{
    struct batch batch = make_batch(dim);
    const float *rows[POSITIONS];
    float factors[POSITIONS], *spare = guarded(GROUPS * dim * sizeof(float));
    uint64_t random = 1;
    for (size_t p = 0; p < POSITIONS; p++) {
        rows[p] = batch.gradients + p / 2 * dim; /* As two keys of one bag share a gradient. */
        factors[p] = with_factors && p % 3 ? random_float(&random) : 1;
    }
    struct gradients gradients = {NULL, rows, with_factors ? factors : NULL, dim};
    cr_assert_eq(set->sum(&gradients, batch.positions, batch.starts, GROUPS, 0.5, spare, batch.sums,
                          &batch.moderate),
                 GROUPS);
    size_t spares = 0, wrong = 0;
    for (size_t g = 0; g < GROUPS; g++) {
        const uint32_t *members = batch.positions + batch.starts[g];
        bool in_place = !with_factors && GROUP_SIZES[g] == 1;
        cr_assert_eq(batch.sums[g], in_place ? rows[members[0]] : spare + spares++ * dim);
        for (size_t column = 0; column < dim; column++) {
            float sum = -0.0F;
            for (size_t m = 0; m < GROUP_SIZES[g]; m++)
                sum += factors[members[m]] * rows[members[m]][column];
            wrong += bits_of(batch.sums[g][column]) != bits_of(sum);
        }
    }
    cr_expect_eq(wrong, 0, "%s, dim %zu", set->name, dim);
}

Test(sum, follows_pointers_and_multiplies_by_factors)
{
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (size_t d = 0; d < COUNT_OF(DIMS); d++) {
            expect_pointed_sums(*set, DIMS[d], false);
            expect_pointed_sums(*set, DIMS[d], true);
        }
}

Test(sum, names_the_first_group_that_is_not_finite_in_any_column)
{
    const float poisons[] = {NAN, INFINITY, -INFINITY};
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (size_t d = 0; DIMS[d] < 128; d++) {
            struct batch batch = make_batch(DIMS[d]);
            for (size_t column = 0; column < batch.dim; column++) {
                for (size_t g = GROUPS; g-- > 0;) {
                    gradient_of(&batch, g, GROUP_SIZES[g] / 2)[column] = poisons[g % 3];
                    cr_assert_eq(run(*set, &batch, 0), g, "%s, dim %zu", (*set)->name, batch.dim);
                }
                for (size_t g = 0; g < GROUPS; g++)
                    gradient_of(&batch, g, GROUP_SIZES[g] / 2)[column] = 0;
            }
        }
}

Test(sum, takes_the_largest_float_but_not_an_overflow)
{
    for (const struct kernels *const *set = all_sets(); *set; set++) {
        struct batch batch = make_batch(17);
        gradient_of(&batch, 0, 0)[16] = -FLT_MAX;
        gradient_of(&batch, 5, 0)[16] = FLT_MAX;
        cr_expect_eq(run(*set, &batch, 0), GROUPS);
        gradient_of(&batch, 5, 2)[16] = FLT_MAX;
        cr_expect_eq(run(*set, &batch, 0), 5);
    }
}

Test(sum, refuses_what_the_scale_would_overflow_or_hide)
{
    for (const struct kernels *const *set = all_sets(); *set; set++) {
        struct batch batch = make_batch(17);
        gradient_of(&batch, 2, 0)[16] = FLT_MAX;
        batch.scale = -2;
        cr_expect_eq(run(*set, &batch, 0), 2);
        batch.scale = 0;
        cr_expect_eq(run(*set, &batch, 0), GROUPS);
        gradient_of(&batch, 3, 0)[0] = INFINITY;
        cr_expect_eq(run(*set, &batch, 0), 3);
    }
}

Test(sum, refuses_a_factor_that_is_not_finite_or_overflows)
{
    const float gradient = 4, *rows[] = {&gradient, &gradient},
                poisons[] = {NAN, INFINITY, FLT_MAX};
    const uint32_t indexes[] = {0, 1, 2};
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (size_t p = 0; p < COUNT_OF(poisons); p++) {
            float factors[] = {1, poisons[p]}, spare[2];
            const float *sums[2];
            struct gradients gradients = {NULL, rows, factors, 1};
            cr_expect_eq((*set)->sum(&gradients, indexes, indexes, 2, 1, spare, sums, &(bool){0}),
                         1);
        }
}

Test(sum, says_whether_every_scaled_sum_is_moderate)
{
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (size_t column = 0; column < 83; column++) {
            struct batch batch = make_batch(83);
            gradient_of(&batch, 2, 0)[column] = -0x1p47F;
            for (int scale = -3; scale <= 3; scale++) {
                batch.scale = scale;
                cr_assert_eq(run(*set, &batch, 0), GROUPS);
                cr_assert_eq(batch.moderate, scale * scale <= 4, "%s", (*set)->name);
            }
        }
}
