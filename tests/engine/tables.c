/* Creating, finding, listing and dropping tables. */
#include "rig.h"

#include <stdio.h>

RIG_SUITE(tables);

Test(tables, the_defaults_are_sgd_a_normal_and_the_hash_of_the_name)
{
    rig_start(NULL);
    embtier_table_options options;
    embtier_table_options_init(&options, sizeof options);
    options.dim = 5;
    embtier_table *table;
    OK(embtier_table_create(rig.store, "users", &options, &table));
    model_create(rig.live,
                 &(struct model_spec){.name = "users",
                                      .dim = 5,
                                      .admit_after = 1,
                                      .optimizer = {.kind = EMBTIER_SGD, .lr = 0.001},
                                      .initializer = {.kind = EMBTIER_NORMAL, .std = 0.01},
                                      .seed = (uint64_t)embtier_hash_text("users", 5)});
    rig_apply("users", keys_run(0, 10));
    rig_check();
}

Test(tables, a_seed_or_padding_key_other_than_zero_needs_no_flag)
{
    rig_start(NULL);
    embtier_table_options options;
    embtier_table_options_init(&options, sizeof options);
    options.dim = 1;
    options.seed = 99;
    embtier_table *table;
    embtier_table_info info;
    OK(embtier_table_create(rig.store, "t", &options, &table));
    OK(embtier_get_table_info(table, &info, sizeof info));
    COMPARE(info.seed, ==, 99);
    embtier_call_options call = call_options();
    call.padding_key = 5;
    float rows[2];
    OK(embtier_lookup(table, (int64_t[]){5, 0}, 2, rows, &call));
    REQUIRE(rows[0] == 0 && rows[1] != 0);
}

Test(tables, zero_is_a_value_for_the_seed_and_the_rate)
{
    rig_start(NULL);
    struct model_spec spec = model_spec("t", 5, EMBTIER_SGD);
    spec.seed = 0;
    spec.optimizer.lr = 0;
    rig_create_as(&spec);
    rig_apply("t", keys_run(0, 10));
    rig_reopen();
    rig_check();
}

Test(tables, exist_ok_takes_only_the_same_options)
{
    rig_start(NULL);
    struct model_spec spec = model_spec("users", 4, EMBTIER_ADAGRAD);
    rig_create_as(&spec);
    rig_apply("users", keys_run(0, 10));
    rig_reopen();
    REFUSED(mirror_create(&rig, &spec), EMBTIER_EXISTS, "users");

    struct model_spec others[] = {spec, spec, spec, spec, spec, spec, spec,
                                  spec, spec, spec, spec, spec, spec};
    others[0].dim++;
    others[1].seed++;
    others[2].max_batch++;
    others[3].optimizer = model_spec("", 4, EMBTIER_SGD).optimizer;
    others[4].optimizer.lr *= 2;
    others[5].optimizer.eps *= 2;
    others[6].initializer.high *= 2;
    others[7].row_type = EMBTIER_FLOAT16;
    others[8].admit_after = 2;
    others[9].optimizer.weight_decay = 0.1;
    others[10].max_rows = 7;
    others[11].expire_after = 8;
    const char *const causes[] = {"'users' exists with dim 4, not 5",
                                  "with seed ",
                                  "with max_batch 0, not 1",
                                  "with optimizer Adagrad, not SGD",
                                  "with optimizer.lr ",
                                  "with optimizer.eps ",
                                  "with initializer.high ",
                                  "with row type float32, not float16",
                                  "with admit_after 1, not 2",
                                  "with optimizer.weight_decay 0, not 0.1;",
                                  "with max_rows 0, not 7",
                                  "with expire_after 0, not 8"};
    embtier_table *table = NULL;
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        rig_case("case %zu", i);
        embtier_table_options options = model_table_options(&others[i]);
        options.exist_ok = true;
        embtier_status status = embtier_table_create(rig.store, "users", &options, &table);
        if (i + 1 < COUNT_OF(others))
            REFUSED(status, EMBTIER_EXISTS, causes[i]);
        else
            OK(status);
    }
    REQUIRE(table == rig_table("users"));
    rig_check();
}

Test(tables, a_name_is_any_bytes_but_control_characters)
{
    char longest[EMBTIER_MAX_NAME_BYTES + 1] = {0};
    memset(longest, 'n', sizeof longest - 1);
    const char *const names[] = {"a", "A", ".", "a/b", "../up", "%s%n", " ", "\xc3\xa9", longest};
    rig_start(NULL);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        rig_create(names[i], 2, EMBTIER_SGD);
        rig_apply(names[i], keys_run(i, 10));
    }
    rig_reopen();
    rig_check();
    COMPARE(tree_of(".").files, ==, tree_of("store").files);
}

Test(tables, a_short_list_gives_the_oldest_and_the_whole_count)
{
    rig_start(NULL);
    rig_create("m", 1, EMBTIER_SGD);
    embtier_table *oldest = rig_create("z", 1, EMBTIER_SGD);
    OK(mirror_drop(&rig, "m"));
    rig_create("a", 1, EMBTIER_SGD);
    embtier_table *tables[2] = {NULL, NULL};
    size_t count;
    OK(embtier_table_list(rig.store, NULL, 0, &count));
    COMPARE(count, ==, 2);
    OK(embtier_table_list(rig.store, tables, 1, &count));
    REQUIRE(count == 2 && tables[0] == oldest && !tables[1]);
}

Test(tables, a_dropped_handle_stays_dead_when_its_name_comes_back)
{
    rig_start(NULL);
    embtier_table *old = rig_create("users", 1, EMBTIER_SGD);
    rig_apply("users", keys_run(0, 100));
    rig_commit("");
    embtier_scan *scan;
    OK(embtier_scan_open(old, &scan));
    OK(mirror_drop(&rig, "users"));
    REFUSED(embtier_table_drop(rig.store, "users"), EMBTIER_NOT_FOUND, "users");
    embtier_table *table;
    REFUSED(embtier_table_open(rig.store, "users", &table), EMBTIER_NOT_FOUND, "users");
    rig_create("users", 7, EMBTIER_ADAGRAD);
    rig_apply("users", keys_run(90, 20));
    rig_commit("");

    int64_t key = 0;
    float row = 0;
    size_t count;
    REFUSED(embtier_lookup(old, &key, 1, &row, NULL), EMBTIER_NOT_FOUND, "users");
    REFUSED(embtier_apply(old, &key, 1, &row, NULL), EMBTIER_NOT_FOUND, "users");
    REFUSED(embtier_upsert(old, &key, 1, &row, NULL), EMBTIER_NOT_FOUND, "users");
    REFUSED(embtier_remove(old, &key, 1, NULL, NULL), EMBTIER_NOT_FOUND, "users");
    REFUSED(embtier_contains(old, &key, 1, &(uint8_t){0}, NULL), EMBTIER_NOT_FOUND, "users");
    REFUSED(embtier_scan_next(scan, 1, &key, &row, &count, NULL), EMBTIER_NOT_FOUND, "users");
    embtier_scan_close(scan);
    REFUSED(embtier_scan_open(old, &scan), EMBTIER_NOT_FOUND, "users");
    rig_reopen();
    rig_check();
}

Test(tables, creating_and_dropping_last_only_from_a_commit)
{
    rig_start(NULL);
    rig_create("kept", 64, EMBTIER_SGD);
    rig_apply("kept", keys_run(0, 8000));
    rig_commit("");
    OK(mirror_drop(&rig, "kept"));
    rig_create("lost", 64, EMBTIER_SGD);
    rig_apply("lost", keys_run(0, 8000));
    rig_abandon_and_open();
    REQUIRE(model_find(rig.live, "kept"));
    rig_check();
}

Test(tables, many_tables_take_turns_on_the_smallest_budget)
{
    enum { TABLES = 100 };
    char name[16];
    rig_start(NULL);
    for (uint32_t turn = 0; turn < 3 * TABLES; turn++) {
        (void)snprintf(name, sizeof name, "t%u", turn % TABLES);
        if (turn < TABLES) rig_create(name, 1 + turn, EMBTIER_ADAGRAD);
        rig_apply(name, keys_random(60, 100));
    }
    COMPARE(tier_of(rig.store, EMBTIER_TIER_DRAM).bytes, <=, MIB);
    rig_reopen();
    rig_check();
}

Test(tables, the_table_past_the_limit_is_refused_until_one_is_dropped)
{
    embtier_store_options options = rig_options();
    options.dram_bytes = 16 * MIB;
    rig_start(&options);
    struct model_spec spec = model_spec("", 1, EMBTIER_SGD);
    for (int i = 0; i <= EMBTIER_MAX_TABLES; i++) {
        (void)snprintf(spec.name, sizeof spec.name, "t%d", i);
        if (i == EMBTIER_MAX_TABLES) {
            REFUSED(mirror_create(&rig, &spec), EMBTIER_FULL, "tables");
            OK(mirror_drop(&rig, "t7"));
        }
        OK(mirror_create(&rig, &spec));
    }
    rig_apply(spec.name, keys_run(0, 10));
    rig_reopen();
    COMPARE(stats_of(rig.store).tables, ==, EMBTIER_MAX_TABLES);
    rig_lookup(spec.name, keys_run(0, 10));
}
