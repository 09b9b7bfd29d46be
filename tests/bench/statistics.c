/* The Zipf generator and the percentiles, against their definitions. */
#include "bench/latency.h"
#include "tools/workload/zipf.h"

#include <criterion/criterion.h>
#include <math.h>

Test(statistics, zipf_ranks_come_with_their_exact_odds)
{
    enum { KEYS = 30, DRAWS = 300000 };
    static const double exponents[] = {0, 0.5, 1 - 1e-12, 1, 1.05, 2, 5, 1000};
    for (size_t i = 0; i < sizeof exponents / sizeof *exponents; i++) {
        double seen[KEYS] = {0}, total = 0;
        struct zipf zipf;
        zipf_init(&zipf, KEYS, exponents[i], 7);
        for (int draw = 0; draw < DRAWS; draw++) {
            uint64_t rank = zipf_next_rank(&zipf);
            if (rank >= KEYS) cr_assert_fail("s = %g gave a rank past the end", exponents[i]);
            seen[rank]++;
        }
        for (int rank = 0; rank < KEYS; rank++) total += pow(rank + 1, -exponents[i]);
        for (int rank = 0; rank < KEYS; rank++) {
            double expected = DRAWS * pow(rank + 1, -exponents[i]) / total;
            cr_expect_leq(fabs(seen[rank] - expected), 4.5 * sqrt(expected) + 1,
                          "s = %g, rank %d: %.0f, not %.1f", exponents[i], rank, seen[rank],
                          expected);
        }
    }
}

Test(statistics, zipf_reaches_the_tail_of_a_trillion_keys)
{
    /* At s = 1 the probability of the first n ranks is proportional to ln n + 0.5772. */
    enum { DRAWS = 100000 };
    double in_tail = 0;
    struct zipf zipf;
    zipf_init(&zipf, 1000000000000, 1, 7);
    for (int draw = 0; draw < DRAWS; draw++) in_tail += zipf_next_rank(&zipf) >= 10000000000;
    cr_expect_float_eq(in_tail / DRAWS, log(100) / (log(1e12) + 0.5772), 0.005);
}

Test(statistics, percentiles_are_within_half_a_percent)
{
    static struct latency latency;
    for (int ms = 200; ms >= 1; ms--) latency_add(&latency, ms * 1e-3);
    cr_expect_float_eq(latency_percentile_ms(&latency, 50), 100, 0.5);
    cr_expect_float_eq(latency_percentile_ms(&latency, 99), 198, 0.99);
}
