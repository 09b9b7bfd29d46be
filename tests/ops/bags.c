/* Gathering, pooling and their gradients, against the formulas in float64. */
#include "tests/ops/support.h"

/* Bags of 0, 1, 3, 40, 1 and 2 entries. Entry 2 has no row, nor has the fifth bag's only one. The
 * offsets do not start at 0, as when a call is cut into parts. */
static const int64_t OFFSETS[] = {100, 100, 101, 104, 144, 145, 147};
enum { BAGS = COUNT_OF(OFFSETS) - 1, ENTRIES = 47, GAP = 3 };

static const float UNTOUCHED = 77;

struct sample {
    const void *rows[ENTRIES];
    float weights[ENTRIES];
    struct reading reading;
    double *values; /* Each entry's row, as a lookup should give it. */
};

/* With clip, max_norm is about the median norm. */
static struct sample *make_sample(embtier_row_type type, size_t dim, bool clip)
{
    struct sample *sample = guarded(sizeof *sample);
    struct row_format format = row_format(type, dim);
    float max_norm = clip ? sqrtf((float)dim / 3) : INFINITY;
    sample->reading = (struct reading){format, sample->rows, ENTRIES, max_norm, dim + GAP};
    sample->values = guarded(ENTRIES * dim * sizeof(double));
    uint64_t random = dim;
    const char *stored = random_rows(format, ENTRIES, &random);
    for (size_t i = 0; i < ENTRIES; i++) {
        sample->weights[i] = 0.7F + random_float(&random);
        if (i == 2 || i == 44) continue;
        sample->rows[i] = stored + i * format.stored_bytes;
        double *values = sample->values + i * dim, norm = 0;
        for (size_t j = 0; j < dim; j++) {
            values[j] = stored_weight(format, sample->rows[i], j);
            norm = hypot(norm, values[j]);
        }
        for (size_t j = 0; norm > max_norm && j < dim; j++) values[j] *= max_norm / norm;
    }
    return sample;
}

static void for_each_sample(size_t (*count_wrong)(const struct kernels *, const struct sample *))
{
    const size_t dims[] = {1, 7, 16, 64, 127};
    for (int type = EMBTIER_FLOAT32; type <= EMBTIER_INT8; type++)
        for (size_t d = 0; d < COUNT_OF(dims); d++)
            for (int clip = 0; clip < 2; clip++)
                cr_expect_eq(count_wrong(kernels_select(EMBTIER_SIMD_AUTO),
                                         make_sample(type, dims[d], clip)),
                             0, "type %d, dim %zu, clip %d", type, dims[d], clip);
}

static float *untouched(size_t count)
{
    float *floats = guarded(count * sizeof *floats);
    for (size_t i = 0; i < count; i++) floats[i] = UNTOUCHED;
    return floats;
}

static size_t wrong_gathered(const struct kernels *set, const struct sample *sample)
{
    size_t dim = sample->reading.format.dim, stride = sample->reading.stride, wrong = 0;
    float *out = untouched(ENTRIES * stride);
    set->gather(&sample->reading, out);
    for (size_t i = 0; i < ENTRIES; i++)
        for (size_t j = 0; j < stride; j++)
            wrong += !close_to(out[i * stride + j],
                               sample->rows[i] && j < dim ? sample->values[i * dim + j] : UNTOUCHED,
                               sample->reading.max_norm < INFINITY ? 2e-7 : 0);
    return wrong;
}

Test(gather, clips_to_max_norm_and_writes_only_its_own_places)
{
    for_each_sample(wrong_gathered);
}

static size_t wrong_squares(const struct kernels *set, const struct sample *sample)
{
    struct row_format format = sample->reading.format;
    double squares[ENTRIES];
    size_t wrong = 0;
    set->squares(format, sample->rows, ENTRIES, squares);
    for (size_t i = 0; i < ENTRIES; i++) {
        double expected = 0;
        for (size_t j = 0; sample->rows[i] && j < format.dim; j++)
            expected += pow(stored_weight(format, sample->rows[i], j), 2);
        wrong += !close_to(squares[i], expected, 1e-14);
    }
    return wrong;
}

Test(squares, have_the_precision_of_float64)
{
    for_each_sample(wrong_squares);
}

/* The share of each entry's row in its bag, with one weight nudged. */
static void reference_shares(const struct sample *sample, const struct bags *bags, size_t nudged,
                             double nudge, double *shares_out)
{
    for (size_t b = 0; b < BAGS; b++) {
        size_t begin = OFFSETS[b] - OFFSETS[0], end = OFFSETS[b + 1] - OFFSETS[0];
        double total = 0, squares = 0;
        for (size_t i = begin; i < end; i++) {
            double weight = (bags->weights ? bags->weights[i] : 1) + (i == nudged ? nudge : 0);
            shares_out[i] = sample->rows[i] ? weight : 0;
            total += shares_out[i];
            squares += shares_out[i] * shares_out[i];
        }
        double divisors[] = {1, total, sqrt(squares)}, divisor = divisors[bags->combiner];
        for (size_t i = begin; i < end; i++) shares_out[i] = divisor ? shares_out[i] / divisor : 0;
    }
}

static double reference_pooled(const struct sample *sample, const double *shares, size_t b,
                               size_t j)
{
    double sum = 0;
    for (int64_t i = OFFSETS[b] - OFFSETS[0]; i < OFFSETS[b + 1] - OFFSETS[0]; i++)
        sum += shares[i] * sample->values[i * sample->reading.format.dim + j];
    return sum;
}

/* Each combiner, with and without weights. */
enum { VARIANTS = 6 };

static struct bags bags_of(const struct sample *sample, int variant)
{
    return (struct bags){OFFSETS, BAGS, variant % 2 ? sample->weights : NULL, variant / 2};
}

static size_t wrong_pooled(const struct kernels *set, const struct sample *sample)
{
    size_t dim = sample->reading.format.dim, stride = sample->reading.stride, wrong = 0;
    for (int variant = 0; variant < VARIANTS; variant++) {
        struct bags bags = bags_of(sample, variant);
        double shares[ENTRIES];
        reference_shares(sample, &bags, 0, 0, shares);
        float *out = untouched(BAGS * stride), *factors = untouched(ENTRIES);
        set->pool(&sample->reading, &bags, out);
        set->bag_factors(sample->rows, &bags, factors);
        for (size_t b = 0; b < BAGS; b++)
            for (size_t j = 0; j < stride; j++)
                wrong +=
                    !close_to(out[b * stride + j],
                              j < dim ? reference_pooled(sample, shares, b, j) : UNTOUCHED, 3e-6);
        for (size_t i = 0; i < ENTRIES; i++) wrong += !close_to(factors[i], shares[i], 2e-7);
    }
    return wrong;
}

Test(pool, and_its_factors_agree_with_float64)
{
    for_each_sample(wrong_pooled);
}

static size_t wrong_weight_gradients(const struct kernels *set, const struct sample *sample)
{
    size_t dim = sample->reading.format.dim, stride = sample->reading.stride, wrong = 0;
    float *gradients = untouched(BAGS * stride);
    uint64_t random = 3;
    for (size_t i = 0; i < BAGS * stride; i++) gradients[i] = random_float(&random);
    /* The loss is linear in the shares, with these slopes. */
    double slopes[ENTRIES] = {0}, nudge = 1e-6;
    for (size_t b = 0; b < BAGS; b++)
        for (int64_t i = OFFSETS[b] - OFFSETS[0]; i < OFFSETS[b + 1] - OFFSETS[0]; i++)
            for (size_t j = 0; j < dim; j++)
                slopes[i] += gradients[b * stride + j] * sample->values[i * dim + j];

    for (int variant = 0; variant < VARIANTS; variant++) {
        struct bags bags = bags_of(sample, variant);
        float *out = untouched(ENTRIES);
        set->weight_gradients(&sample->reading, &bags, gradients, out);
        for (size_t i = 0; i < ENTRIES; i++) {
            double above[ENTRIES], below[ENTRIES], rise = 0;
            reference_shares(sample, &bags, i, nudge, above);
            reference_shares(sample, &bags, i, -nudge, below);
            for (size_t k = 0; k < ENTRIES; k++) rise += (above[k] - below[k]) * slopes[k];
            wrong += !close_to(out[i], rise / (2 * nudge), 1e-5);
        }
    }
    return wrong;
}

Test(weight_gradients, agree_with_finite_differences)
{
    for_each_sample(wrong_weight_gradients);
}

Test(pool, of_one_row_gives_its_bits_and_of_none_plain_zeros)
{
    const float special[] = {-0.0F, 0, 1e-45F, -FLT_MAX, INFINITY, 0.1F, -3};
    const int64_t offsets[] = {0, 1, 1, 2};
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (size_t d = 0; d < COUNT_OF(DIMS); d++) {
            size_t dim = DIMS[d], wrong = 0;
            float *row = untouched(dim), *out = untouched(3 * dim);
            for (size_t j = 0; j < dim; j++) row[j] = special[j % COUNT_OF(special)];
            const void *rows[] = {row, NULL};
            struct reading reading = {row_format(EMBTIER_FLOAT32, dim), rows, 2, INFINITY, dim};
            for (int variant = 0; variant < VARIANTS; variant++) {
                struct bags bags = {offsets, 3, variant % 2 ? (float[]){1, NAN} : NULL,
                                    variant / 2};
                (*set)->pool(&reading, &bags, out);
                for (size_t j = 0; j < 3 * dim; j++)
                    wrong += bits_of(out[j]) != (j < dim ? bits_of(row[j]) : 0);
            }
            cr_expect_eq(wrong, 0, "%s, dim %zu", (*set)->name, dim);
        }
}

Test(pool, with_a_divisor_of_zero_gives_zeros_and_no_gradient)
{
    const float values[] = {3, 5},
                weights[][2] = {[EMBTIER_MEAN] = {2, -2}, [EMBTIER_SQRTN] = {0, 0}};
    const void *rows[] = {&values[0], &values[1]};
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (int combiner = EMBTIER_MEAN; combiner <= EMBTIER_SQRTN; combiner++)
            for (int clip = 0; clip < 2; clip++) {
                struct reading reading = {row_format(EMBTIER_FLOAT32, 1), rows, 2,
                                          clip ? 4 : INFINITY, 1};
                struct bags bags = {(int64_t[]){0, 2}, 1, weights[combiner], combiner};
                float *out = untouched(5);
                (*set)->pool(&reading, &bags, out);
                (*set)->bag_factors(rows, &bags, out + 1);
                (*set)->weight_gradients(&reading, &bags, values, out + 3);
                for (size_t i = 0; i < 5; i++) cr_expect_eq(bits_of(out[i]), 0, "output %zu", i);
            }
}

Test(gather, max_norm_holds_for_zero_tiny_and_huge_rows)
{
    const float values[][2] = {{0, 0}, {3e-30F, 4e-30F}, {3e37F, -4e37F}};
    const void *rows[] = {values[0], values[1], values[2]};
    for (const struct kernels *const *set = all_sets(); *set; set++) {
        float out[3][2];
        struct reading reading = {row_format(EMBTIER_FLOAT32, 2), rows, 3, 5, 2};
        (*set)->gather(&reading, out);
        cr_expect(out[0][0] == 0 && out[1][1] == 4e-30F && close_to(out[2][1], -4, 1e-6));
        reading.max_norm = 0;
        (*set)->gather(&reading, out);
        cr_expect(out[0][0] == 0 && out[1][1] == 0 && out[2][1] == 0);
    }
}
