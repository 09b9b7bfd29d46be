/* The calls that describe the library's lists, against what embtier.h and the manual state. A list
 * may grow, so these tests name the entries that are public already and check the rest by use. */
#include "tests/ops/support.h"

#include <stdio.h>

enum { TEXT_BYTES = 1024, UNKNOWN = 1000 };

static void append_word(char text[TEXT_BYTES], const char *word)
{
    size_t length = strlen(text);
    snprintf(text + length, TEXT_BYTES - length, "%s ", word);
}

static void expect_prefix(const char *text, const char *prefix)
{
    cr_expect_eq(strncmp(text, prefix, strlen(prefix)), 0, "'%s' does not begin '%s'", text,
                 prefix);
}

static embtier_store_options small_store(void)
{
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.dram_bytes = 4 << 20;
    options.threads = 1;
    return options;
}

static embtier_status create_table(embtier_store *store, const char *name, unsigned row_type,
                                   const embtier_optimizer *optimizer, embtier_table **table_out)
{
    embtier_table_options options;
    embtier_table_options_init(&options, sizeof options);
    options.dim = 2;
    options.row_type = (embtier_row_type)row_type;
    options.optimizer = optimizer;
    return embtier_table_create(store, name, &options, table_out);
}

Test(lists, names_stand_at_their_values)
{
    static const char *const expected[] = {
        [EMBTIER_LIST_POLICIES] = "lfu lru timestamp ",
        [EMBTIER_LIST_OPTIMIZERS] = "sgd adagrad rowwise_adagrad adam adamw rmsprop ftrl ",
        [EMBTIER_LIST_INITIALIZERS] = "constant uniform normal truncated_normal ",
        [EMBTIER_LIST_ROW_TYPES] = "float32 float16 bfloat16 int8 int32 int64 float64 ",
        [EMBTIER_LIST_IO_PATHS] = "auto io_uring pread ",
        [EMBTIER_LIST_SIMD_PATHS] = "auto scalar avx2 avx512 neon ",
        [EMBTIER_LIST_PMEM_KINDS] = "memkind libpmem "};
    for (embtier_list list = 0; list < COUNT_OF(expected); list++) {
        char text[TEXT_BYTES] = "";
        for (const char *const *name = embtier_names(list); *name; name++) append_word(text, *name);
        expect_prefix(text, expected[list]);
    }
    cr_expect_null(embtier_names((embtier_list)UNKNOWN));
}

Test(lists, a_store_takes_every_listed_policy_and_no_other)
{
    embtier_store_options options = small_store();
    embtier_store *store;
    embtier_stats stats;
    for (options.policy = 0; options.policy < list_length(EMBTIER_LIST_POLICIES);
         options.policy++) {
        cr_assert_eq(embtier_open(&options, &store), EMBTIER_OK, "%s", embtier_last_error());
        cr_assert_eq(embtier_get_stats(store, &stats, sizeof stats), EMBTIER_OK);
        cr_expect_str_eq(stats.policy, embtier_names(EMBTIER_LIST_POLICIES)[options.policy]);
        embtier_abandon(store);
    }
    expect_refusal(embtier_open(&options, &store), "policy is");
}

Test(lists, row_type_info_says_what_a_table_accepts)
{
    static const embtier_row_type_info known[] = {
        [EMBTIER_FLOAT32] = {0, false, true, 4, INFINITY},
        [EMBTIER_FLOAT16] = {0, false, true, 4, 65504},
        [EMBTIER_BFLOAT16] = {0, false, true, 4, 0x1.FEp127},
        [EMBTIER_INT8] = {0, false, false, 4, 1e38},
        [EMBTIER_INT32] = {0, true, false, 4, INFINITY},
        [EMBTIER_INT64] = {0, true, false, 8, INFINITY},
        [EMBTIER_FLOAT64] = {0, true, false, 8, INFINITY}};
    embtier_store_options options = small_store();
    embtier_store *store;
    embtier_table *table;
    embtier_row_type_info info;
    cr_assert_eq(embtier_open(&options, &store), EMBTIER_OK);
    unsigned count = list_length(EMBTIER_LIST_ROW_TYPES);
    for (unsigned type = 0; type < count; type++) {
        const char *name = embtier_names(EMBTIER_LIST_ROW_TYPES)[type];
        cr_assert_eq(embtier_get_row_type_info(type, &info, sizeof info), EMBTIER_OK);
        if (type < COUNT_OF(known))
            cr_expect(info.plain == known[type].plain && info.trained == known[type].trained &&
                          info.value_bytes == known[type].value_bytes &&
                          info.limit == known[type].limit,
                      "%s", name);
        cr_assert_eq(create_table(store, name, type, NULL, &table), EMBTIER_OK, "%s", name);
        const int64_t key = 1;
        const float gradient[2] = {1, 2}, extremes[2] = {(float)-info.limit, (float)info.limit};
        cr_expect_eq(embtier_apply(table, &key, 1, gradient, NULL) == EMBTIER_OK, info.trained,
                     "%s", name);
        if (!info.plain)
            cr_expect_eq(embtier_upsert(table, &key, 1, extremes, NULL), EMBTIER_OK, "%s", name);
    }
    expect_refusal(embtier_get_row_type_info(count, &info, sizeof info), "is unknown");
    expect_refusal(create_table(store, "other", count, NULL, &table), "is unknown");
    expect_refusal(embtier_get_row_type_info(EMBTIER_INT8, NULL, sizeof info), "NULL");
    embtier_abandon(store);
}

Test(lists, slots_are_named_in_their_stored_order)
{
    static const struct {
        embtier_optimizer options;
        embtier_optimizer_kind family;
        const char *names;
    } cases[] = {
        {{.kind = EMBTIER_SGD}, EMBTIER_SGD, ""},
        {{.kind = EMBTIER_SGD, .momentum = 0.5}, EMBTIER_SGD, "momentum "},
        {{.kind = EMBTIER_ADAGRAD}, EMBTIER_ADAGRAD, "accumulator "},
        {{.kind = EMBTIER_ROWWISE_ADAGRAD}, EMBTIER_ROWWISE_ADAGRAD, "accumulator "},
        {{.kind = EMBTIER_ADAM}, EMBTIER_ADAM, "m v "},
        {{.kind = EMBTIER_ADAMW, .amsgrad = true}, EMBTIER_ADAM, "m v vhat "},
        {{.kind = EMBTIER_RMSPROP}, EMBTIER_RMSPROP, "rms "},
        {{.kind = EMBTIER_RMSPROP, .momentum = 1}, EMBTIER_RMSPROP, "rms momentum "},
        {{.kind = EMBTIER_RMSPROP, .centered = true}, EMBTIER_RMSPROP, "rms mg "},
        {{.kind = EMBTIER_RMSPROP, .centered = true, .momentum = 1},
         EMBTIER_RMSPROP,
         "rms mg momentum "},
        {{.kind = EMBTIER_FTRL}, EMBTIER_FTRL, "accumulator linear "},
    };
    embtier_slot_info info;
    for (size_t c = 0; c < COUNT_OF(cases); c++) {
        embtier_optimizer optimizer = cases[c].options;
        optimizer.size = sizeof optimizer;
        cr_assert_eq(embtier_get_slot_info(&optimizer, &info, sizeof info), EMBTIER_OK);
        char text[TEXT_BYTES] = "";
        for (size_t slot = 0; slot < info.count; slot++) append_word(text, info.names[slot]);
        cr_expect_str_eq(text, cases[c].names);
        cr_expect_eq(info.family, cases[c].family, "case %zu", c);
        cr_expect_eq(info.row_wise, optimizer.kind == EMBTIER_ROWWISE_ADAGRAD, "case %zu", c);
    }
    cr_assert_eq(embtier_get_slot_info(NULL, &info, sizeof info), EMBTIER_OK);
    cr_expect(info.family == EMBTIER_SGD && info.count == 0);
    embtier_optimizer unknown = {.size = sizeof unknown,
                                 .kind = list_length(EMBTIER_LIST_OPTIMIZERS)};
    expect_refusal(embtier_get_slot_info(&unknown, &info, sizeof info), "is unknown");
    expect_refusal(embtier_get_slot_info(&(embtier_optimizer){0}, &info, sizeof info),
                   "has size 0");
}

/* The order is that of the stored table definition. */
Test(lists, an_optimizer_refuses_exactly_the_parameters_that_it_does_not_use)
{
    char names[TEXT_BYTES] = "", cause[TEXT_BYTES];
    embtier_parameter parameter;
    embtier_status status;
    for (size_t i = 0; (status = embtier_get_parameter(EMBTIER_LIST_OPTIMIZERS, i, &parameter,
                                                       sizeof parameter)) == EMBTIER_OK;
         i++) {
        append_word(names, parameter.name);
        for (unsigned kind = 0; kind < list_length(EMBTIER_LIST_OPTIMIZERS); kind++) {
            embtier_optimizer optimizer;
            embtier_optimizer_init(&optimizer, sizeof optimizer, kind);
            char *field = (char *)&optimizer + parameter.offset;
            if (parameter.is_flag)
                *field = true;
            else
                memcpy(field, &(double){0.5}, sizeof(double));
            snprintf(cause, sizeof cause, ": %s is %g, but this optimizer does not use it",
                     parameter.name, parameter.is_flag ? 1 : 0.5);
            bool unused =
                optimizer_check(&optimizer) != EMBTIER_OK && strstr(embtier_last_error(), cause);
            cr_expect_neq(parameter.kinds >> kind & 1, unused, "kind %u, %s", kind, parameter.name);
        }
    }
    cr_expect_eq(status, EMBTIER_NOT_FOUND);
    expect_prefix(names, "lr eps initial_accumulator weight_decay momentum lr_decay beta1 beta2 "
                         "alpha lr_power l1 l2 l2_shrinkage beta nesterov amsgrad centered ");
}

Test(lists, initializer_parameters_are_those_of_the_header)
{
    enum { NORMALS = 1 << EMBTIER_NORMAL | 1 << EMBTIER_TRUNCATED_NORMAL };
    static const embtier_parameter known[] = {
        {0, "value", offsetof(embtier_initializer, value), false, 1 << EMBTIER_CONSTANT},
        {0, "low", offsetof(embtier_initializer, low), false, 1 << EMBTIER_UNIFORM},
        {0, "high", offsetof(embtier_initializer, high), false, 1 << EMBTIER_UNIFORM},
        {0, "mean", offsetof(embtier_initializer, mean), false, NORMALS},
        {0, "std", offsetof(embtier_initializer, std), false, NORMALS}};
    embtier_parameter got;
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        cr_assert_eq(embtier_get_parameter(EMBTIER_LIST_INITIALIZERS, i, &got, sizeof got),
                     EMBTIER_OK);
        cr_expect_str_eq(got.name, known[i].name);
        cr_expect(got.offset == known[i].offset && !got.is_flag && got.kinds == known[i].kinds,
                  "%s", got.name);
    }
    cr_expect_eq(embtier_get_parameter(EMBTIER_LIST_INITIALIZERS, UNKNOWN, &got, sizeof got),
                 EMBTIER_NOT_FOUND);
    expect_refusal(embtier_get_parameter(EMBTIER_LIST_POLICIES, 0, &got, sizeof got),
                   "only optimizers");
}

Test(lists, counters_are_read_from_the_stats_at_their_offsets)
{
    embtier_store_options options = small_store();
    embtier_store *store;
    embtier_table *table;
    embtier_stats stats;
    const int64_t keys[] = {1, 2, 2};
    float rows[3][2] = {{0}};
    cr_assert_eq(embtier_open(&options, &store), EMBTIER_OK);
    cr_assert_eq(create_table(store, "t", EMBTIER_FLOAT32, NULL, &table), EMBTIER_OK);
    cr_assert_eq(embtier_upsert(table, keys, 1, rows, NULL), EMBTIER_OK);
    cr_assert_eq(embtier_lookup(table, keys, 3, rows, NULL), EMBTIER_OK);
    cr_assert_eq(embtier_get_stats(store, &stats, sizeof stats), EMBTIER_OK);
    embtier_abandon(store);

    char text[TEXT_BYTES] = " ", word[TEXT_BYTES / 8];
    embtier_counter counter;
    embtier_status status;
    for (size_t i = 0; (status = embtier_get_counter(i, &counter, sizeof counter)) == EMBTIER_OK;
         i++) {
        uint64_t value;
        memcpy(&value, (const char *)&stats + counter.offset, sizeof value);
        snprintf(word, sizeof word, "%s=%d", counter.name, (int)value);
        append_word(text, word);
        cr_expect_eq(counter.help[strlen(counter.help) - 1], '.', "%s", counter.name);
    }
    cr_expect_eq(status, EMBTIER_NOT_FOUND);
    const char *const expected[] = {" lookups=3 ", " absent=2 ", " misses=1 ", " evictions=0 "};
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        cr_expect_not_null(strstr(text, expected[i]), "'%s' lacks '%s'", text, expected[i]);
}
