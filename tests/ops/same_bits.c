/* Every kernel set gives the scalar set's bits, in whatever float mode the caller has left. */
#include "tests/ops/exercise.h"
#include "tests/ops/support.h"

Test(same_bits, for_every_kernel_type_set_mode_and_dim)
{
    for (size_t d = 0; d < COUNT_OF(DIMS); d++) {
        const char *fault = exercise_all(DIMS[d], &(struct outcome){0});
        cr_expect_null(fault, "%s", fault);
    }
}

Test(kernels, with_nothing_to_do_read_nothing)
{
    struct row_format format = row_format(EMBTIER_FLOAT16, 17);
    struct reading reading = {.format = format, .max_norm = INFINITY, .stride = 17};
    struct step step = step_of(&OPTIMIZERS[0], format, 1, 1);
    struct bags bags = {0};
    for (const struct kernels *const *set = all_sets(); *set; set++) {
        cr_expect_eq(
            (*set)->sum(&(struct gradients){.dim = 17}, NULL, NULL, 0, 1, NULL, NULL, &(bool){0}),
            0);
        cr_expect_eq((*set)->narrow(format, NULL, 0, NULL), 0);
        (*set)->squares(format, NULL, 0, NULL);
        (*set)->gather(&reading, NULL);
        (*set)->pool(&reading, &bags, NULL);
        (*set)->weight_gradients(&reading, &bags, NULL, NULL);
        (*set)->bag_factors(NULL, &bags, NULL);
        (*set)->initialize(&(embtier_initializer){0}, format, 0, NULL, NULL, 0);
        (*set)->update(&step, NULL, NULL, NULL, NULL, 0);
    }
}

Test(same_bits, auto_is_the_widest_set_and_an_unknown_path_is_none)
{
    const struct kernels *const *widest = all_sets();
    cr_expect_str_eq((*widest)->name, "scalar");
    while (widest[1]) widest++;
    cr_expect_eq(kernels_select(EMBTIER_SIMD_AUTO), *widest);
    cr_expect_null(kernels_select(99));
}
