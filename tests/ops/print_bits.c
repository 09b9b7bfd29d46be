/* Check each kernel set against the scalar one, and print the hashes that they agree on, for
 * neon.sh to compare across CPUs. */
#include "tests/ops/exercise.h"

#include <stdio.h>

int main(void)
{
    for (size_t d = 0; d < COUNT_OF(DIMS); d++) {
        struct outcome expected;
        const char *fault = exercise_all(DIMS[d], &expected);
        if (fault) {
            fprintf(stderr, "%s\n", fault);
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
