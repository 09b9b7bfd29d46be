/* The optimizers' defaults, refusals and slots, as embtier.h states them. */
#include "tests/ops/support.h"

#include <stdio.h>

#define NAMED(name)                                                                                \
    {                                                                                              \
#name, offsetof(embtier_optimizer, name)                                                   \
    }

static const struct {
    const char *name;
    size_t offset;
} FIELDS[] = {NAMED(lr),           NAMED(eps),      NAMED(initial_accumulator),
              NAMED(weight_decay), NAMED(momentum), NAMED(lr_decay),
              NAMED(beta1),        NAMED(beta2),    NAMED(alpha),
              NAMED(lr_power),     NAMED(l1),       NAMED(l2),
              NAMED(l2_shrinkage), NAMED(beta),     NAMED(nesterov),
              NAMED(amsgrad),      NAMED(centered)};

static const struct {
    embtier_optimizer defaults;
    const char *uses;
} KINDS[] = {
    {{.kind = EMBTIER_SGD, .lr = 0.001}, " lr weight_decay momentum nesterov "},
    {{.kind = EMBTIER_ADAGRAD, .lr = 0.01, .eps = 1e-10},
     " lr eps initial_accumulator weight_decay lr_decay "},
    {{.kind = EMBTIER_ROWWISE_ADAGRAD, .lr = 0.01, .eps = 1e-8},
     " lr eps initial_accumulator weight_decay "},
    {{.kind = EMBTIER_ADAM, .lr = 0.001, .eps = 1e-8, .beta1 = 0.9, .beta2 = 0.999},
     " lr eps weight_decay beta1 beta2 amsgrad "},
    {{.kind = EMBTIER_ADAMW,
      .lr = 0.001,
      .eps = 1e-8,
      .beta1 = 0.9,
      .beta2 = 0.999,
      .weight_decay = 0.01},
     " lr eps weight_decay beta1 beta2 amsgrad "},
    {{.kind = EMBTIER_RMSPROP, .lr = 0.01, .eps = 1e-8, .alpha = 0.99},
     " lr eps weight_decay momentum alpha centered "},
    {{.kind = EMBTIER_FTRL, .lr = 0.001, .initial_accumulator = 0.1, .lr_power = -0.5},
     " lr initial_accumulator lr_power l1 l2 l2_shrinkage beta "},
};

static bool is_flag(size_t field)
{
    return FIELDS[field].offset < offsetof(embtier_optimizer, lr);
}

Test(optimizer_options, defaults_are_those_of_the_header)
{
    for (size_t k = 0; k < COUNT_OF(KINDS); k++) {
        embtier_optimizer actual = optimizer_defaults(KINDS[k].defaults.kind);
        cr_expect(actual.size == sizeof actual && actual.kind == KINDS[k].defaults.kind);
        for (size_t f = 0; f < COUNT_OF(FIELDS); f++)
            cr_expect_eq(memcmp((char *)&actual + FIELDS[f].offset,
                                (const char *)&KINDS[k].defaults + FIELDS[f].offset,
                                is_flag(f) ? 1 : sizeof(double)),
                         0, "kind %zu, %s", k, FIELDS[f].name);
        cr_expect_eq(optimizer_check(&actual), EMBTIER_OK);
        cr_expect_eq(optimizer_check(&(embtier_optimizer){.kind = actual.kind}), EMBTIER_OK);
    }
}

static void expect_field(size_t kind, size_t field, double value, bool in_range)
{
    embtier_optimizer optimizer = KINDS[kind].defaults;
    if (optimizer.kind == EMBTIER_SGD) optimizer.momentum = 0.5;
    char *at = (char *)&optimizer + FIELDS[field].offset, word[32];
    if (is_flag(field))
        *at = 1;
    else
        memcpy(at, &value, sizeof value);
    snprintf(word, sizeof word, " %s ", FIELDS[field].name);
    if (in_range && strstr(KINDS[kind].uses, word))
        cr_expect_eq(optimizer_check(&optimizer), EMBTIER_OK, "%s", embtier_last_error());
    else
        expect_refusal(optimizer_check(&optimizer), word);
}

Test(optimizer_options, a_field_that_is_unused_or_out_of_range_is_refused_by_name)
{
    const double bad[] = {-0.25, NAN, INFINITY, 1e39};
    for (size_t k = 0; k < COUNT_OF(KINDS); k++)
        for (size_t f = 0; f < COUNT_OF(FIELDS); f++) {
            expect_field(k, f, strcmp(FIELDS[f].name, "lr_power") == 0 ? -0.5 : 0.5, true);
            for (size_t b = 0; !is_flag(f) && b < COUNT_OF(bad); b++)
                expect_field(k, f, bad[b], false);
        }
}

Test(optimizer_options, refusals_give_the_value_and_the_rule)
{
    const struct {
        embtier_optimizer options;
        const char *cause;
    } cases[] = {
        {optimizer_defaults(77), "kind 77"},
        {{.kind = EMBTIER_SGD, .lr = -0.5}, "SGD: lr is -0.5, but must be at least 0"},
        {{.kind = EMBTIER_SGD, .eps = 0.5}, "SGD: eps is 0.5, but this optimizer does not use it"},
        {{.kind = EMBTIER_SGD, .nesterov = true}, "needs a momentum"},
        {{.kind = EMBTIER_ADAM, .beta1 = 1}, "Adam: beta1 is 1, but must be below 1"},
        {{.kind = EMBTIER_ADAMW, .beta2 = 1}, "AdamW: beta2 is 1, but must be below 1"},
        {{.kind = EMBTIER_RMSPROP, .alpha = 1.5}, "alpha is 1.5, but must be at most 1"},
        {{.kind = EMBTIER_FTRL, .lr_power = -1}, "lr_power is -1, but must be -0.5 or 0"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_refusal(optimizer_check(&cases[i].options), cases[i].cause);
}

Test(optimizer_options, slots_are_the_same_only_if_they_mean_the_same)
{
    static const struct {
        embtier_optimizer options;
        uint32_t floats; /* At dim 10. */
        int family;
    } cases[] = {
        {{.kind = EMBTIER_SGD}, 0, 0},
        {{.kind = EMBTIER_SGD, .lr = 1, .weight_decay = 1}, 0, 0},
        {{.kind = EMBTIER_SGD, .momentum = 0.5}, 10, 1},
        {{.kind = EMBTIER_SGD, .momentum = 0.9, .nesterov = true}, 10, 1},
        {{.kind = EMBTIER_ADAGRAD}, 10, 2},
        {{.kind = EMBTIER_ROWWISE_ADAGRAD}, 1, 3},
        {{.kind = EMBTIER_ADAM}, 20, 4},
        {{.kind = EMBTIER_ADAMW}, 20, 4},
        {{.kind = EMBTIER_ADAM, .amsgrad = true}, 30, 5},
        {{.kind = EMBTIER_RMSPROP}, 10, 6},
        {{.kind = EMBTIER_RMSPROP, .centered = true}, 20, 7},
        {{.kind = EMBTIER_RMSPROP, .momentum = 0.5}, 20, 8},
        {{.kind = EMBTIER_RMSPROP, .momentum = 0.5, .centered = true}, 30, 9},
        {{.kind = EMBTIER_FTRL}, 20, 10},
    };
    for (size_t a = 0; a < COUNT_OF(cases); a++) {
        cr_expect_eq(optimizer_state_floats(&cases[a].options, 10), cases[a].floats, "case %zu", a);
        for (size_t b = 0; b < COUNT_OF(cases); b++)
            cr_expect_eq(optimizer_same_state(&cases[a].options, &cases[b].options),
                         cases[a].family == cases[b].family, "cases %zu and %zu", a, b);
    }
}
