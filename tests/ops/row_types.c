/* How each row type is laid out, read, and rounded to the nearest. */
#include "tests/ops/support.h"

enum { HALVES = 65536 };

static void gather_one(const struct kernels *set, struct row_format format, const void *row,
                       void *out)
{
    set->gather(&(struct reading){format, &row, 1, INFINITY, format.dim}, out);
}

Test(row_types, have_the_names_and_sizes_of_the_manual)
{
    static const struct {
        const char *name;
        uint32_t stored_bytes, value_bytes; /* At dim 5. */
    } expected[] = {{"float32", 20, 4}, {"float16", 12, 4}, {"bfloat16", 12, 4}, {"int8", 16, 4},
                    {"int32", 20, 4},   {"int64", 40, 8},   {"float64", 40, 8}};
    for (size_t type = 0; type < COUNT_OF(expected); type++) {
        struct row_format format = row_format(type, 5);
        cr_expect_str_eq(row_type_name(type), expected[type].name);
        cr_expect_eq(format.stored_bytes, expected[type].stored_bytes);
        cr_expect_eq(format.value_bytes, expected[type].value_bytes);
    }
    cr_expect_null(row_type_name(COUNT_OF(expected)));
    cr_expect_null(row_type_name(-1));
}

Test(row_types, zero_bytes_read_as_zeros)
{
    const char *zeros = guarded(19 * sizeof(double));
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (int type = 0; row_type_name(type); type++) {
            struct row_format format = row_format(type, 19);
            double out[19];
            memset(out, 0xFF, sizeof out);
            gather_one(*set, format, zeros, out);
            cr_expect_eq(memcmp(out, zeros, (size_t)19 * format.value_bytes), 0, "type %d", type);
        }
}

Test(row_types, plain_values_are_copied_bit_for_bit_at_their_stride)
{
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (int type = EMBTIER_INT32; type <= EMBTIER_FLOAT64; type++)
            for (size_t d = 0; d < COUNT_OF(DIMS); d++) {
                struct row_format format = row_format(type, DIMS[d]);
                size_t bytes = format.stored_bytes, step = bytes + format.value_bytes;
                uint32_t *row = guarded(bytes);
                /* As floats these would be signalling NaNs, which arithmetic alters. */
                for (uint32_t at = 0; at < bytes / 4; at++) row[at] = 0x7F800001U + at;
                char *out = guarded(step + bytes);
                const void *rows[] = {row, row};
                (*set)->gather(&(struct reading){format, rows, 2, INFINITY, DIMS[d] + 1}, out);
                cr_expect(!memcmp(out, row, bytes) && !out[bytes] &&
                              !memcmp(out + step, row, bytes),
                          "%s, type %d, dim %zu", (*set)->name, type, DIMS[d]);
            }
}

Test(row_types, every_half_reads_as_its_value_and_rounds_back_to_itself)
{
    uint16_t *halves = guarded(HALVES * sizeof *halves), *back = guarded(HALVES * sizeof *back);
    float *values = guarded(HALVES * sizeof *values);
    for (size_t h = 0; h < HALVES; h++) halves[h] = h;
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (int type = EMBTIER_FLOAT16; type <= EMBTIER_BFLOAT16; type++) {
            struct row_format format = row_format(type, EMBTIER_MAX_DIM);
            for (size_t h = 0; h < HALVES; h += format.dim)
                gather_one(*set, format, halves + h, values + h);
            cr_assert_eq((*set)->narrow(format, values, HALVES / format.dim, back),
                         HALVES / format.dim);
            size_t wrong = 0;
            for (size_t h = 0; h < HALVES; h++) {
                float expected = half_value(type, h);
                if (isnan(expected))
                    wrong +=
                        !isnan(values[h]) || back[h] != (type == EMBTIER_FLOAT16 ? 0x7E00 : 0x7FC0);
                else
                    wrong += bits_of(values[h]) != bits_of(expected) || back[h] != h;
            }
            cr_expect_eq(wrong, 0, "%s, type %d", (*set)->name, type);
        }
}

Test(row_types, halves_round_to_the_nearest_with_ties_to_even_and_never_to_infinity)
{
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (int type = EMBTIER_FLOAT16; type <= EMBTIER_BFLOAT16; type++) {
            size_t wrong = 0;
            uint16_t h = 0, out[6];
            for (; isfinite(half_value(type, h + 1)); h++) {
                float tie = (float)(((double)half_value(type, h) + half_value(type, h + 1)) / 2);
                float below = nextafterf(tie, 0), above = nextafterf(tie, INFINITY);
                const float row[] = {below, tie, above, -below, -tie, -above};
                const uint16_t expected[] = {h, h + h % 2, h + 1};
                wrong += (*set)->narrow(row_format(type, 6), row, 1, out) != 1;
                for (size_t i = 0; i < 6; i++) wrong += out[i] != (expected[i % 3] | (i / 3 << 15));
            }
            cr_expect_eq(wrong, 0, "%s, type %d", (*set)->name, type);

            float top = half_value(type, h), tie = top + (top - half_value(type, h - 1)) / 2;
            cr_expect_eq(
                (*set)->narrow(row_format(type, 1), (float[]){nextafterf(tie, 0), -tie, 0}, 3, out),
                1);
            cr_expect(out[0] == h && out[1] == 0);
        }
}

Test(row_types, narrow_names_the_first_row_that_it_cannot_hold_in_any_column)
{
    enum { DIM = 19 };
    static const struct {
        embtier_row_type type;
        float value;
    } cases[] = {{EMBTIER_FLOAT16, 65520}, {EMBTIER_FLOAT16, -FLT_MAX}, {EMBTIER_BFLOAT16, FLT_MAX},
                 {EMBTIER_INT8, NAN},      {EMBTIER_INT8, INFINITY},    {EMBTIER_INT8, -INFINITY}};
    for (const struct kernels *const *set = all_sets(); *set; set++) {
        float out[3 * DIM];
        for (size_t c = 0; c < COUNT_OF(cases); c++)
            for (size_t column = 0; column < DIM; column++) {
                float rows[3 * DIM] = {0};
                rows[DIM + column] = rows[2 * DIM + column] = cases[c].value;
                cr_assert_eq((*set)->narrow(row_format(cases[c].type, DIM), rows, 3, out), 1,
                             "%s, case %zu, column %zu", (*set)->name, c, column);
            }
        const float ranges[] = {-1e38F, 2e38F, -2e38F, 2e38F};
        cr_expect_eq((*set)->narrow(row_format(EMBTIER_INT8, 2), ranges, 2, out), 1);
    }
}

Test(row_types, int8_has_the_bytes_of_the_manual)
{
    const float row[] = {-10, 500, -9, -7, 100.9F}; /* Two ties, which go to 0 and 2. */
    const struct {
        uint8_t bytes[8];
        float scale, bias;
    } expected = {{0, 255, 0, 2, 55}, 2, -10};
    for (const struct kernels *const *set = all_sets(); *set; set++) {
        void *out = memset(guarded(sizeof expected), 0xFF, sizeof expected);
        cr_assert_eq((*set)->narrow(row_format(EMBTIER_INT8, 5), row, 1, out), 1);
        cr_expect_eq(memcmp(out, &expected, sizeof expected), 0, "%s", (*set)->name);
    }
}

Test(row_types, int8_is_within_half_a_step_and_exact_for_equal_values)
{
    const float shapes[][2] = {
        {0, 1}, {5, 1}, {-1e30F, 1e29F}, {0, 1e-30F}, {0.7F, 0}}; /* Middle, reach. */
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (size_t d = 0; d < COUNT_OF(DIMS); d++) {
            struct row_format format = row_format(EMBTIER_INT8, DIMS[d]);
            float *row = guarded(DIMS[d] * sizeof *row), *back = guarded(DIMS[d] * sizeof *back);
            void *stored = guarded(format.stored_bytes);
            uint64_t random = d, wrong = 0;
            for (size_t s = 0; s < COUNT_OF(shapes); s++) {
                for (size_t j = 0; j < DIMS[d]; j++)
                    row[j] = shapes[s][0] + shapes[s][1] * random_float(&random);
                cr_assert_eq((*set)->narrow(format, row, 1, stored), 1);
                gather_one(*set, format, stored, back);
                for (size_t j = 0; j < DIMS[d]; j++)
                    wrong += !(fabsf(back[j] - row[j]) <= 1.001 * shapes[s][1] / 255);
            }
            cr_expect_eq(wrong, 0, "%s, dim %zu", (*set)->name, DIMS[d]);
        }
}

/* Rows that are upserted as stored bytes may have any padding. */
Test(row_types, padding_is_never_read_as_a_weight)
{
    const uint16_t halves[] = {0x4000, 0xFFFF};
    const struct {
        uint8_t bytes[4];
        float scale, bias;
    } int8 = {{1, 9, 9, 9}, 1, 1};
    const void *rows[] = {
        [EMBTIER_FLOAT16] = halves, [EMBTIER_BFLOAT16] = halves, [EMBTIER_INT8] = &int8};
    for (const struct kernels *const *set = all_sets(); *set; set++)
        for (int type = EMBTIER_FLOAT16; type <= EMBTIER_INT8; type++) {
            double squares;
            (*set)->squares(row_format(type, 1), &rows[type], 1, &squares);
            cr_expect_eq(squares, 4, "%s, type %d", (*set)->name, type);
        }
}
