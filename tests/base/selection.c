/* Selection by rank. The numbers are a rising function of their rank, so each answer is known. */
#include <criterion/criterion.h>

#include "base/selection.h"

TestSuite(selection, .timeout = 60);

/* MANY is several times what a selection samples, and is prime, so any stride visits every rank. */
enum { MANY = 400009, SHUFFLED = 123457 };

/* Four neighbours share their high 64 bits, and their low bits start again after each four. */
static __uint128_t number_at(uint64_t rank)
{
    return (__uint128_t)(rank / 4 * (rank / 4)) << 64 | rank % 4;
}

/* Feeds the numbers in steps of stride until the selection is done, and returns the passes. */
static int finish(struct selection *selection, uint64_t count, uint64_t stride)
{
    int passes = 0;
    for (; !selection->done; passes++) {
        cr_assert_lt(passes, 10, "the selection does not end");
        for (uint64_t i = 0; i < count; i++)
            selection_add(selection, number_at(i * stride % count));
        selection_end_pass(selection);
    }
    selection_free(selection);
    return passes;
}

Test(selection, few_numbers_take_one_pass)
{
    static const uint64_t counts[] = {1, 2, 7, 101};
    for (size_t c = 0; c < sizeof counts / sizeof *counts; c++) {
        for (uint64_t rank = 0; rank < counts[c]; rank++) {
            struct selection selection;
            cr_assert_eq(selection_begin(&selection, rank, counts[c]), EMBTIER_OK);
            cr_assert_eq(finish(&selection, counts[c], SHUFFLED), 1);
            cr_assert(selection.low == number_at(rank), "rank %lu of %lu", rank, counts[c]);
        }
    }
}

Test(selection, many_numbers_take_two_passes_in_any_order)
{
    static const uint64_t ranks[] = {0, MANY / 3, MANY - 1}, strides[] = {1, MANY - 1, SHUFFLED};
    for (size_t r = 0; r < 3; r++) {
        for (size_t s = 0; s < 3; s++) {
            struct selection selection;
            cr_assert_eq(selection_begin(&selection, ranks[r], MANY), EMBTIER_OK);
            cr_assert_eq(finish(&selection, MANY, strides[s]), 2);
            cr_assert(selection.low == number_at(ranks[r]), "rank %lu, stride %lu", ranks[r],
                      strides[s]);
        }
    }
}

/* A real sample almost never misses, so the test sets the range itself. */
Test(selection, a_range_that_misses_the_answer_only_costs_a_pass)
{
    enum { COUNT = 1009, LOW = 401, HIGH = 601 };
    static const uint64_t ranks[] = {0, LOW - 1, LOW, HIGH, HIGH + 1, COUNT - 1};
    for (size_t r = 0; r < sizeof ranks / sizeof *ranks; r++) {
        struct selection selection;
        cr_assert_eq(selection_begin(&selection, ranks[r], COUNT), EMBTIER_OK);
        selection.low = number_at(LOW);
        selection.high = number_at(HIGH);
        cr_assert_eq(finish(&selection, COUNT, SHUFFLED),
                     ranks[r] < LOW || ranks[r] > HIGH ? 2 : 1);
        cr_assert(selection.low == number_at(ranks[r]), "rank %lu", ranks[r]);
    }
}

Test(selection, with_too_few_numbers_the_answer_is_above_them_all)
{
    struct selection selection;
    cr_assert_eq(selection_begin(&selection, 150, 200), EMBTIER_OK);
    finish(&selection, 101, SHUFFLED);
    cr_assert(selection.low > number_at(100));
}
