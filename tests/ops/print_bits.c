/* Check each kernel set against the scalar one, and print the hashes that they agree on, for
 * neon.sh to compare across CPUs. */
#include "tests/ops/exercise.h"

#include <stdio.h>

int main(void)
{
    for (size_t d = 0; d < COUNT_OF(DIMS); d++) {
        struct outcome expected = exercise(all_sets()[0], DEFAULT, DIMS[d]);
        for (const struct kernels *const *set = all_sets(); *set; set++)
            for (enum mode mode = DEFAULT; mode < MODES; mode++) {
                struct outcome actual = exercise(*set, mode, DIMS[d]);
                const char *fault = outcome_fault(&actual, &expected);
                if (!fault) continue;
                fprintf(stderr, "%s differs: %s, mode %d, dim %zu\n", fault, (*set)->name, mode,
                        DIMS[d]);
                return 1;
            }
        printf("dim %zu:", DIMS[d]);
        for (size_t k = 0; k < KERNELS; k++) printf(" %016" PRIx64, expected.hashes[k]);
        printf("\n");
    }
    for (const struct kernels *const *set = all_sets(); *set; set++)
        printf("ran %s\n", (*set)->name);
    return 0;
}
