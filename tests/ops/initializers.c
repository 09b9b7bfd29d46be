/* The initializers: their frozen bits, their distributions and their options. */
#include "tests/ops/support.h"

enum { KEYS = 8192, DIM = 64, VALUES = KEYS * DIM };

/* Rows for the keys first, first + stride, and so on. */
static float *draw(const embtier_initializer *initializer, uint64_t seed, uint64_t first,
                   uint64_t stride)
{
    static int64_t keys[KEYS];
    static void *rows[KEYS];
    float *values = guarded(VALUES * sizeof *values);
    for (size_t i = 0; i < KEYS; i++) {
        keys[i] = (int64_t)(first + i * stride);
        rows[i] = values + i * DIM;
    }
    kernels_select(EMBTIER_SIMD_AUTO)
        ->initialize(initializer, row_format(EMBTIER_FLOAT32, DIM), seed, keys, rows, KEYS);
    return values;
}

static int compare_floats(const void *left, const void *right)
{
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

static double uniform_cdf(double z)
{
    return 0.5 + z / sqrt(12);
}

static double normal_cdf(double z)
{
    return erfc(-z / sqrt(2)) / 2;
}

static const double TRUNCATED_STD = 0.8796256610;

static double truncated_cdf(double z)
{
    return (normal_cdf(z * TRUNCATED_STD) - normal_cdf(-2)) / (normal_cdf(2) - normal_cdf(-2));
}

/* Moments and a Kolmogorov-Smirnov test, each at odds of about one in a million. cdf takes a
 * standardized value. Returns the values, sorted. */
static const float *expect_distribution(const embtier_initializer *initializer, double mean,
                                        double std, double (*cdf)(double))
{
    float *values = draw(initializer, 1, 0, 1);
    qsort(values, VALUES, sizeof *values, compare_floats);
    double sum = 0, squares = 0, gap = 0;
    for (size_t i = 0; i < VALUES; i++) {
        double z = (values[i] - mean) / std;
        sum += z;
        squares += z * z;
        gap = fmax(gap, fabs(cdf(z) - (double)i / VALUES));
    }
    cr_expect_float_eq(sum / VALUES, 0, 5 / sqrt(VALUES));
    cr_expect_float_eq(sqrt(squares / VALUES), 1, 5 / sqrt(2.0 * VALUES));
    cr_expect_lt(gap, 2.7 / sqrt(VALUES));
    return values;
}

Test(initializers, give_the_examples_of_the_manual)
{
    static const struct {
        uint64_t seed;
        int64_t key;
        size_t column;
        uint32_t bits[3]; /* Uniform, normal, truncated. */
    } golden[] = {
        {0, 0, 0, {0xbca7ca43, 0xbbb06702, 0xbba79ca7}},
        {1, -1, 1, {0xbcdc318a, 0xbbf0cfc1, 0xbbe3d579}},
        {42, INT64_MIN, 17, {0x3d4242d3, 0x3c9f8e4b, 0x3c88ed2f}},
        {UINT64_MAX, INT64_MAX, 16383, {0x39ef1f00, 0x38efbd9c, 0x38e4d3c5}},
    };
    float *row = guarded(EMBTIER_MAX_DIM * sizeof *row);
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (size_t i = 0; i < COUNT_OF(golden); i++)
            for (int kind = EMBTIER_UNIFORM; kind <= EMBTIER_TRUNCATED_NORMAL; kind++) {
                embtier_initializer initializer = initializer_defaults(kind);
                size_t column = golden[i].column;
                (*set)->initialize(&initializer, row_format(EMBTIER_FLOAT32, column + 1),
                                   golden[i].seed, &golden[i].key, &(void *){row}, 1);
                cr_expect_eq(bits_of(row[column]), golden[i].bits[kind - EMBTIER_UNIFORM],
                             "%s, example %zu, kind %d", (*set)->name, i, kind);
            }
}

Test(initializers, constant_is_exact_down_to_the_sign_of_zero)
{
    const double constants[] = {0.0, -0.0, 0.1, -3e38, 1e-42};
    for (size_t c = 0; c < COUNT_OF(constants); c++) {
        embtier_initializer initializer = initializer_defaults(EMBTIER_CONSTANT);
        initializer.value = constants[c];
        const float *values = draw(&initializer, 1, 0, 1);
        size_t wrong = 0;
        for (size_t i = 0; i < VALUES; i++)
            wrong += bits_of(values[i]) != bits_of((float)constants[c]);
        cr_expect_eq(wrong, 0, "value %g", constants[c]);
    }
}

Test(initializers, uniform_fills_its_range_evenly)
{
    embtier_initializer initializer = initializer_defaults(EMBTIER_UNIFORM);
    initializer.low = -1, initializer.high = 3;
    const float *sorted = expect_distribution(&initializer, 1, 4 / sqrt(12), uniform_cdf);
    cr_expect(sorted[0] >= -1 && sorted[0] < -0.999);
    cr_expect(sorted[VALUES - 1] <= 3 && sorted[VALUES - 1] > 2.999);
}

Test(initializers, normal_has_its_shape_and_its_tails)
{
    embtier_initializer initializer = initializer_defaults(EMBTIER_NORMAL);
    initializer.mean = 5, initializer.std = 2;
    const float *sorted = expect_distribution(&initializer, 5, 2, normal_cdf);
    for (int z = 3; z <= 4; z++) {
        double beyond = 0, expected = 2 * normal_cdf(-z) * VALUES;
        for (size_t i = 0; i < VALUES; i++) beyond += fabsf(sorted[i] - 5) > (float)(2 * z);
        cr_expect_float_eq(beyond, expected, 4 * sqrt(expected), "%g beyond %d std", beyond, z);
    }
}

Test(initializers, truncated_normal_is_cut_not_clamped)
{
    embtier_initializer initializer = initializer_defaults(EMBTIER_TRUNCATED_NORMAL);
    initializer.std = 0.001;
    const float *sorted =
        expect_distribution(&initializer, 0, 0.001 * TRUNCATED_STD, truncated_cdf);
    cr_expect(sorted[0] >= -0.002 && sorted[0] < -0.00199);
    cr_expect(sorted[VALUES - 1] <= 0.002 && sorted[VALUES - 1] > 0.00199);
}

/* Of unit normals, by their values and by their sizes. */
static void expect_uncorrelated(const float *a, const float *b, size_t count, const char *what)
{
    double linear = 0, squared = 0, limit = 5 * sqrt((double)count);
    for (size_t i = 0; i < count; i++) {
        linear += a[i] * b[i];
        squared += (a[i] * a[i] - 1) * (b[i] * b[i] - 1) / 2;
    }
    cr_expect_lt(fabs(linear), limit, "%s", what);
    cr_expect_lt(fabs(squared), limit, "%s", what);
}

Test(initializers, neighbouring_keys_columns_and_seeds_are_uncorrelated)
{
    embtier_initializer normal = initializer_defaults(EMBTIER_NORMAL);
    normal.std = 1;
    const float *base = draw(&normal, 0, 0, 1);
    for (size_t lag = 1; lag <= 2 * (size_t)DIM; lag++)
        expect_uncorrelated(base, base + lag, VALUES - lag, "nearby columns and keys");
    expect_uncorrelated(base, draw(&normal, 1, 0, 1), VALUES, "the next seed");
    expect_uncorrelated(base, draw(&normal, 1, 1, 1), VALUES, "the next seed and key");
    expect_uncorrelated(base, draw(&normal, 1, UINT64_MAX, 1), VALUES, "seed traded for key");
    expect_uncorrelated(base, draw(&normal, 1ULL << 32, 0, 1), VALUES, "the seed's high half");
    expect_uncorrelated(base, draw(&normal, 0, 1ULL << 32, 1), VALUES, "the key's high half");
    expect_uncorrelated(base, draw(&normal, 0, 1ULL << 63, 1), VALUES, "the key's sign bit");
    const float *strided = draw(&normal, 0, 0, 1ULL << 48);
    expect_uncorrelated(strided, strided + DIM, VALUES - DIM, "keys that differ in top bits");
}

Test(initializers, bad_options_are_refused_by_name)
{
    static const struct {
        embtier_initializer options;
        const char *cause;
    } cases[] = {
        {{.kind = 9}, "kind 9"},
        {{.kind = EMBTIER_CONSTANT, .value = NAN}, "value is nan"},
        {{.kind = EMBTIER_CONSTANT, .value = -1e39}, "value is -1e+39"},
        {{.kind = EMBTIER_UNIFORM, .low = -INFINITY}, "low is -inf"},
        {{.kind = EMBTIER_UNIFORM, .high = NAN}, "high is nan"},
        {{.kind = EMBTIER_UNIFORM, .low = 2, .high = 1}, "above high"},
        {{.kind = EMBTIER_UNIFORM, .low = -3e38, .high = 3e38}, "high - low"},
        {{.kind = EMBTIER_NORMAL, .std = -1}, "std is -1"},
        {{.kind = EMBTIER_NORMAL, .std = 1e38}, "6 std"},
        {{.kind = EMBTIER_TRUNCATED_NORMAL, .mean = INFINITY}, "mean is inf"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_refusal(initializer_check(&cases[i].options, EMBTIER_FLOAT32), cases[i].cause);
    for (int kind = EMBTIER_CONSTANT; kind <= EMBTIER_TRUNCATED_NORMAL; kind++) {
        embtier_initializer defaults = initializer_defaults(kind), zeros = {.kind = kind};
        cr_expect_eq(initializer_check(&defaults, EMBTIER_FLOAT32), EMBTIER_OK);
        cr_expect_eq(initializer_check(&zeros, EMBTIER_FLOAT32), EMBTIER_OK);
    }
}

Test(initializers, a_narrow_row_is_the_float32_row_rounded)
{
    const int64_t key = -7;
    for (size_t d = 0; d < COUNT_OF(DIMS); d++)
        for (int type = EMBTIER_FLOAT16; type <= EMBTIER_INT8; type++) {
            struct row_format format = row_format(type, DIMS[d]);
            void *wide = guarded(DIMS[d] * sizeof(float));
            void *actual = guarded(format.stored_bytes), *expected = guarded(format.stored_bytes);
            for (int kind = EMBTIER_CONSTANT; kind <= EMBTIER_TRUNCATED_NORMAL; kind++) {
                embtier_initializer initializer = initializer_defaults(kind);
                initializer.value = 0.7;
                const struct kernels *set = kernels_select(EMBTIER_SIMD_AUTO);
                set->initialize(&initializer, row_format(EMBTIER_FLOAT32, DIMS[d]), 3, &key, &wide,
                                1);
                set->initialize(&initializer, format, 3, &key, &actual, 1);
                cr_assert_eq(set->narrow(format, wide, 1, expected), 1);
                cr_expect_eq(memcmp(actual, expected, format.stored_bytes), 0,
                             "type %d, kind %d, dim %zu", type, kind, DIMS[d]);
            }
        }
}

Test(initializers, a_plain_row_is_its_constant_with_no_rounding)
{
    int32_t *small = guarded(3 * sizeof *small);
    int64_t *large = guarded(3 * sizeof *large);
    double *real = guarded(3 * sizeof *real);
    void *rows[] = {small, large, real};
    const double values[] = {-2147483647, -0x1p63, 1e300};
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        embtier_initializer constant = {.kind = EMBTIER_CONSTANT, .value = values[i]};
        cr_expect_eq(initializer_check(&constant, EMBTIER_INT32 + i), EMBTIER_OK);
        all_sets()[0]->initialize(&constant, row_format(EMBTIER_INT32 + i, 3), 0, &(int64_t){1},
                                  &rows[i], 1);
    }
    for (size_t column = 0; column < 3; column++)
        cr_expect(small[column] == -INT32_MAX && large[column] == INT64_MIN &&
                  real[column] == 1e300);
}

Test(initializers, values_that_the_row_type_cannot_hold_are_refused)
{
    static const struct {
        embtier_row_type type;
        embtier_initializer options;
        const char *cause;
    } cases[] = {
        {EMBTIER_FLOAT16, {.value = 65505}, "reach 65505"},
        {EMBTIER_FLOAT16, {.value = NAN}, "value is nan"},
        {EMBTIER_FLOAT16, {.kind = EMBTIER_UNIFORM, .low = -70000}, "float16 rows"},
        {EMBTIER_FLOAT16, {.kind = EMBTIER_NORMAL, .std = 20000}, "reach 120000"},
        {EMBTIER_BFLOAT16, {.value = 3.4e38}, "bfloat16 rows"},
        {EMBTIER_INT8, {.kind = EMBTIER_NORMAL, .std = 5e37}, "int8 rows"},
        {EMBTIER_INT32, {.value = 0.5}, "value is 0.5"},
        {EMBTIER_INT32, {.value = 0x1p31}, "value is 2147483648"},
        {EMBTIER_INT32, {.kind = EMBTIER_UNIFORM}, "must be a Constant"},
        {EMBTIER_INT64, {.value = 0x1p63}, "int64 holds exactly"},
        {EMBTIER_INT64, {.value = NAN}, "value is nan"},
        {EMBTIER_FLOAT64, {.value = INFINITY}, "value is inf"},
        {EMBTIER_FLOAT64, {.kind = EMBTIER_NORMAL}, "must be a Constant"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_refusal(initializer_check(&cases[i].options, cases[i].type), cases[i].cause);
    cr_expect_eq(initializer_check(&(embtier_initializer){.value = -65504}, EMBTIER_FLOAT16),
                 EMBTIER_OK);
}
