/* The stochastic rounding of float16 and bfloat16 weights in an update. */
#include "tests/ops/support.h"

enum { DIM = EMBTIER_MAX_DIM };

struct draw {
    uint64_t seed;
    int64_t key;
    uint64_t step;
};

/* Add to each weight of a row, by SGD at rate 1. */
static void add(const struct kernels *set, embtier_row_type type, struct draw draw, float amount,
                uint16_t *row, size_t dim)
{
    static float gradient[DIM];
    for (size_t j = 0; j < dim; j++) gradient[j] = -amount;
    struct step step = step_of(&OPTIMIZERS[0], row_format(type, dim), draw.step, 1);
    step.seed = draw.seed;
    set->update(&step, &draw.key, &(void *){row}, &(const float *){gradient}, NULL, 1);
}

static uint16_t *rounded(const struct kernels *set, embtier_row_type type, struct draw draw,
                         float value)
{
    uint16_t *row = guarded(DIM * sizeof *row);
    add(set, type, draw, value, row, DIM);
    return row;
}

Test(stochastic, gives_the_bits_that_the_manual_specifies)
{
    /* Bit c says whether column c rounds 0.3 up, in float16 and in bfloat16. */
    static const struct {
        uint64_t seed;
        int64_t key;
        uint64_t step;
        uint32_t ups[2];
    } golden[] = {
        {0, 0, 1, {0xfaffd777, 0xfa7a8153}},
        {1, -1, 2, {0xbe9cfdfa, 0x2e1c1cf0}},
        {UINT64_MAX, INT64_MIN, (1ULL << 56) - 1, {0xedbefffb, 0xed3ee4cb}},
    };
    const uint16_t below[2] = {0x34CC, 0x3E99};
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (size_t i = 0; i < COUNT_OF(golden); i++)
            for (size_t t = 0; t < 2; t++) {
                struct draw draw = {golden[i].seed, golden[i].key, golden[i].step};
                const uint16_t *row = rounded(*set, EMBTIER_FLOAT16 + t, draw, 0.3F);
                size_t wrong = 0;
                for (size_t j = 0; j < 32; j++)
                    wrong += row[j] != below[t] + (golden[i].ups[t] >> j & 1);
                cr_expect_eq(wrong, 0, "%s, example %zu, type %zu", (*set)->name, i, t);
            }
}

Test(stochastic, takes_one_of_the_two_neighbours_with_no_bias)
{
    /* Zero, denormals, their border with the normal numbers, a power of two, and large ones. */
    const uint16_t lows[] = {0,      1,      0x007F, 0x0200, 0x03FF, 0x0400,
                             0x3BFF, 0x3C00, 0x7BFE, 0x8000, 0xC123};
    const double shares[] = {1.0 / 128, 0.25, 0.5, 0.875};
    struct draw draw = {0, 0, 1};
    for (int type = EMBTIER_FLOAT16; type <= EMBTIER_BFLOAT16; type++)
        for (size_t l = 0; l < COUNT_OF(lows); l++)
            for (size_t s = 0; s < COUNT_OF(shares); s++, draw.key++) {
                double low = half_value(type, lows[l]), high = half_value(type, lows[l] + 1),
                       p = shares[s];
                const uint16_t *row = rounded(kernels_select(EMBTIER_SIMD_AUTO), type, draw,
                                              (float)(low + p * (high - low)));
                double ups = 0, downs = 0;
                for (size_t j = 0; j < DIM; j++) {
                    downs += row[j] == lows[l];
                    ups += row[j] == lows[l] + 1;
                }
                cr_expect(ups + downs == DIM && fabs(ups - p * DIM) < 5 * sqrt(DIM * p * (1 - p)),
                          "type %d, above %#x by %g: %g up, %g down", type, lows[l], p, ups, downs);
            }
}

Test(stochastic, leaves_every_finite_half_and_keeps_a_nan)
{
    uint16_t *row = guarded(DIM * sizeof *row);
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (int type = EMBTIER_FLOAT16; type <= EMBTIER_BFLOAT16; type++)
            for (size_t first = 0; first < 65536; first += DIM) {
                for (size_t j = 0; j < DIM; j++) row[j] = first + j;
                add(*set, type, (struct draw){0, 0, 1}, -0.0F, row, DIM);
                size_t wrong = 0;
                for (size_t j = 0; j < DIM; j++) {
                    float before = half_value(type, first + j);
                    if (isfinite(before)) wrong += row[j] != first + j;
                    if (isnan(before)) wrong += !isnan(half_value(type, row[j]));
                }
                cr_expect_eq(wrong, 0, "%s, type %d, from %#zx", (*set)->name, type, first);
            }
}

Test(stochastic, stops_at_the_largest_finite_value)
{
    static const struct {
        embtier_row_type type;
        float value;
        uint16_t expected;
    } cases[] = {{EMBTIER_FLOAT16, 65535, 0x7BFF},
                 {EMBTIER_FLOAT16, -FLT_MAX, 0xFBFF},
                 {EMBTIER_BFLOAT16, FLT_MAX, 0x7F7F},
                 {EMBTIER_BFLOAT16, -3.39e38F, 0xFF7F}};
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (size_t c = 0; c < COUNT_OF(cases); c++) {
            const uint16_t *row =
                rounded(*set, cases[c].type, (struct draw){0, 0, 1}, cases[c].value);
            size_t wrong = 0;
            for (size_t j = 0; j < DIM; j++) wrong += row[j] != cases[c].expected;
            cr_expect_eq(wrong, 0, "%s, case %zu", (*set)->name, c);
        }
}

Test(stochastic, is_independent_across_seeds_keys_steps_and_of_the_initial_value)
{
    const struct kernels *set = kernels_select(EMBTIER_SIMD_AUTO);
    const float tie = 1 + 0x1p-11F;
    const uint16_t *base = rounded(set, EMBTIER_FLOAT16, (struct draw){1, 1, 1}, tie);
    const struct draw others[] = {{2, 1, 1}, {1, 2, 1}, {1, 1, 2},
                                  {0, 1, 2}, {1, 0, 2}, {1, 1, (1ULL << 32) + 1}};
    for (size_t o = 0; o < COUNT_OF(others); o++) {
        const uint16_t *other = rounded(set, EMBTIER_FLOAT16, others[o], tie);
        double same = 0;
        for (size_t j = 0; j < DIM; j++) same += other[j] == base[j];
        cr_expect_float_eq(same, DIM / 2.0, 2.5 * sqrt(DIM), "draw %zu", o);
    }
    float *initial = guarded(DIM * sizeof *initial);
    embtier_initializer uniform = initializer_defaults(EMBTIER_UNIFORM);
    set->initialize(&uniform, row_format(EMBTIER_FLOAT32, DIM), 1, &(int64_t){1},
                    &(void *){initial}, 1);
    double same = 0;
    for (size_t j = 0; j < DIM; j++) same += (initial[j] > 0) == base[j] % 2;
    cr_expect_float_eq(same, DIM / 2.0, 2.5 * sqrt(DIM));
}

Test(stochastic, lets_steps_far_below_the_spacing_add_up)
{
    enum { COLUMNS = 256, STEPS = 2000 };
    for (int type = EMBTIER_FLOAT16; type <= EMBTIER_BFLOAT16; type++) {
        const struct kernels *set = kernels_select(EMBTIER_SIMD_AUTO);
        uint16_t *row = rounded(set, type, (struct draw){0, 0, 1}, 1);
        for (uint64_t step = 2; step < 2 + STEPS; step++)
            add(set, type, (struct draw){0, 0, step}, 0x1p-13F, row, COLUMNS);
        double mean = 0;
        for (size_t j = 0; j < COLUMNS; j++) mean += half_value(type, row[j]) / COLUMNS;
        cr_expect_float_eq(mean, 1 + STEPS * 0x1p-13, 0.014, "type %d",
                           type); /* 5 std in bfloat16. */
    }
}
