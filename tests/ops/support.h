/* What the Criterion tests of ops/ share. */
#ifndef TESTS_OPS_SUPPORT_H
#define TESTS_OPS_SUPPORT_H

#include "tests/model/list_length.h"
#include "tests/ops/samples.h"

#include <criterion/criterion.h>

static inline void expect_refusal(embtier_status status, const char *cause)
{
    cr_expect_eq(status, EMBTIER_INVALID, "expected '%s'", cause);
    cr_expect_not_null(strstr(embtier_last_error(), cause), "'%s' lacks '%s'", embtier_last_error(),
                       cause);
}

/* Relative above 1, and absolute below. */
static inline bool close_to(double actual, double expected, double tolerance)
{
    return fabs(actual - expected) <= tolerance * fmax(1, fabs(expected));
}

/* The value of 16 stored bits, by the definition of the type. */
static inline float half_value(embtier_row_type type, uint16_t bits)
{
    int fraction_bits = type == EMBTIER_FLOAT16 ? 10 : 7, top = (1 << (15 - fraction_bits)) - 1;
    int exponent = (bits & 0x7FFF) >> fraction_bits, fraction = bits & ((1 << fraction_bits) - 1);
    float sign = bits >> 15 ? -1 : 1;
    if (exponent == top) return fraction ? NAN : sign * INFINITY;
    if (exponent == 0) return sign * ldexpf(fraction, 1 - top / 2 - fraction_bits);
    return sign * ldexpf(fraction + (1 << fraction_bits), exponent - top / 2 - fraction_bits);
}

/* A weight of a row that is not plain, as docs/reference/rows.md lays it out. */
static inline float stored_weight(struct row_format format, const void *row, size_t column)
{
    if (format.type == EMBTIER_FLOAT32) return ((const float *)row)[column];
    if (format.type != EMBTIER_INT8)
        return half_value(format.type, ((const uint16_t *)row)[column]);
    const float *scale_and_bias = (const float *)row + (format.dim + 3) / 4;
    return (float)((const uint8_t *)row)[column] * scale_and_bias[0] + scale_and_bias[1];
}

/* Stored rows of random weights from -1 to 1, one after another. */
static inline char *random_rows(struct row_format format, size_t count, uint64_t *random)
{
    float *floats = guarded(count * format.dim * sizeof *floats);
    for (size_t i = 0; i < count * format.dim; i++) floats[i] = random_float(random);
    if (format.type == EMBTIER_FLOAT32) return (char *)floats;
    char *stored = guarded(count * format.stored_bytes);
    cr_assert_eq(all_sets()[0]->narrow(format, floats, count, stored), count);
    return stored;
}

#endif
