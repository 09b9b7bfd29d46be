/* Several tables in tierbench run and plan. The oracles are counts worked out by hand, the files of
 * a store, and for a plan the real engine. */
#include "program.h"

#include <string.h>

#define PLAN "tierbench plan --profile p.json --policy lfu "
#define CLICKS "--trace t.csv --batch 6 --dram 1MiB "

static void enter(void)
{
    static const char clicks[] = "user,item,history\n7,7,8\n7,8,7\n9,5,8\n7,6,\n";
    sandbox_enter();
    write_file("p.json", "{}", 2);
    write_file("t.csv", clicks, strlen(clicks));
}

TestSuite(tables, .init = enter, .fini = sandbox_leave);

static void describe(const char *json)
{
    write_file("m.json", json, strlen(json));
}

static const json_t *table_of(const json_t *report, const char *name)
{
    const json_t *table = json_object_get(json_object_get(report, "tables"), name);
    cr_assert_not_null(table, "no table '%s'", name);
    return table;
}

static const json_t *first_point(const json_t *plan)
{
    return json_array_get(json_object_get(plan, "points"), 0);
}

Test(tables, each_table_has_the_counts_worked_out_by_hand)
{
    /* The users' batches are {7} and {9, 7}, and the items' are {7, 8} and {5, 8, 6}. */
    describe("{\"user\": {\"dim\": 4, \"dtype\": \"int8\", \"rows\": \"2K\"},"
             " \"items\": {\"Columns\": [\"item\", 3], \"optimizer\": \"adam\"},"
             " \"idle\": {\"columns\": [], \"rows\": 10, \"dtype\": \"int64\"}}");
    const json_t *real =
        json_of(run("tierbench run " CLICKS "--tables m.json --dim 8 --mode train --dir s --json"));
    cr_expect_eq(count_of(real, "distinct_ids"), 6);
    cr_expect(json_is_null(json_object_get(real, "dim")));
    cr_expect_eq(count_of(table_of(real, "user"), "rows"), 2000);
    cr_expect_eq(count_of(table_of(real, "items"), "ids"), 7);
    cr_expect_eq(count_of(table_of(real, "idle"), "ids"), 0);
    cr_expect_float_eq(real_of(table_of(real, "user"), "hit_rate"), 1.0 / 3, 1e-9);
    cr_expect_float_eq(real_of(table_of(real, "items"), "hit_rate"), 1.0 / 5, 1e-9);
    cr_expect_eq(count_of(table_of(real, "user"), "disk_bytes") +
                     count_of(table_of(real, "items"), "disk_bytes") +
                     count_of(table_of(real, "idle"), "disk_bytes"),
                 count_of(json_object_get(json_object_get(real, "tiers"), "ssd"), "bytes"));
    cr_expect_gt(count_of(table_of(real, "user"), "disk_bytes"), 2000 * 12);

    /* The store that the run kept supplies all but the columns. */
    describe("{\"items\": {\"columns\": \"2-3\"}, \"idle\": {\"columns\": []}}");
    const json_t *plan = json_of(run(PLAN CLICKS "--tables s --tables m.json --json"));
    cr_expect_eq(count_of(plan, "table_rows"), 2014);
    cr_expect_null(strstr(text_of(json_object_get(plan, "recommendation"), "python"), "max_batch"));
    cr_expect_eq(count_of(table_of(plan, "items"), "dim"), 8);
    cr_expect_str_eq(text_of(table_of(plan, "items"), "optimizer"), "adam");
    cr_expect_str_eq(text_of(table_of(plan, "user"), "dtype"), "int8");
    cr_expect_float_eq(real_of(table_of(first_point(plan), "user"), "hit_rate"), 1.0 / 3, 1e-9);
    cr_expect_float_eq(real_of(table_of(first_point(plan), "items"), "hit_rate"), 1.0 / 5, 1e-9);
}

Test(tables, the_flags_describe_the_same_table_as_one_entry)
{
    describe("{\"tierbench\": {\"dim\": 32, \"rows\": 20000, \"optimizer\": \"adagrad\"}}");
    const char *shared = "--zipf 0.9 --batch 256 --dram 1MiB --mode train --json";
    json_t *flagged = json_incref(
        (json_t *)json_of(run(PLAN "--dim 32 --keys 20K --optimizer adagrad %s", shared)));
    cr_expect(
        json_equal(json_object_get(flagged, "points"),
                   json_object_get(json_of(run(PLAN "--tables m.json %s", shared)), "points")));
    json_decref(flagged);
}

Test(tables, tables_share_a_budget_as_in_the_engine)
{
    static const char *const cases[] = {"--dram 3MiB --batches 150",
                                        "--dram 4MiB --batches 100 --mode train",
                                        "--dram 1MiB --pmem 2MiB --batches 100",
                                        "--gpu 2MiB --dram 1MiB --batches 40 --mode train"};
    static const char *const names[] = {"narrow", "wide", "tiny"};
    describe("{\"narrow\": {\"dim\": 4, \"rows\": 40000}, \"tiny\": {\"dim\": 16, \"rows\": 30},"
             " \"wide\": {\"dim\": 256, \"dtype\": \"float16\", \"rows\": 20000}}");
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const json_t *plan = json_of(run("LD_LIBRARY_PATH='%s' " PLAN "--tables m.json --zipf 0.8 "
                                         "--batch 900 %s --verify --json",
                                         SIMULATED_LIBRARIES, cases[i]));
        const json_t *real = json_object_get(plan, "measured");
        for (size_t t = 0; t < sizeof names / sizeof *names; t++)
            cr_expect_float_eq(real_of(table_of(first_point(plan), names[t]), "hit_rate"),
                               real_of(table_of(real, names[t]), "hit_rate"), 0.025, "%s of %s",
                               names[t], cases[i]);
        const json_t *wide = table_of(first_point(plan), "wide");
        cr_expect_lt(real_of(wide, "hit_rate") + real_of(wide, "first_miss_rate"), 0.98,
                     "%s evicts too little", cases[i]);
    }
}

Test(tables, a_sample_keeps_a_small_table_exact)
{
    describe("{\"large\": {\"rows\": \"1G\"}, \"small\": {\"rows\": 5}}");
    const json_t *plan = json_of(run(PLAN "--tables m.json --dim 4 --zipf 0 --batch 1000 "
                                          "--batches 1200 --dram 1GiB --json"));
    cr_expect_gt(count_of(first_point(plan), "sampled_one_in"), 2);
    cr_expect_eq(count_of(table_of(plan, "small"), "distinct_ids"), 5);
    cr_expect_float_eq(real_of(table_of(first_point(plan), "small"), "hit_rate"), 1 - 1.0 / 1200,
                       1e-9);
}

Test(tables, a_bad_description_is_refused_with_its_cause)
{
    static const char *const cases[][2] = {
        {"{\"user\": {\"dims\": 4}}", "has the key 'dims', but a table's keys are columns, dim"},
        {"{\"user\": {\"dim\": 4, \"DIM\": 8}}", "'dim' twice"},
        {"{\"user\": {}}", "'user' has no dim"},
        {"{\"user\": {\"dim\": 4.5}}", "dim takes a whole number from 1 to 16,384; not 4.5"},
        {"{\"user\": {\"dim\": 4, \"rows\": \"lots\"}}", "rows takes a whole number"},
        {"{\"user\": {\"dim\": 4, \"dtype\": \"fp16\"}}", "float16"},
        {"{\"user\": {\"dim\": 4, \"optimizer\": \"adgrad\"}}", "not \"adgrad\""},
        {"{\"user\": {\"dim\": 4, \"optimizer\": {\"kind\": \"sgd\", \"moment\": 1}}}", "'moment'"},
        {"{\"user\": {\"dim\": 4, \"columns\": [0]}}", "numbers from 1"},
        {"{\"user\": {\"dim\": 4, \"columns\": []}}", "no table has a column"},
        {"{\"dim\": 4}", "must be the name of a table"},
        {"[]", "describes no table"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        describe(cases[i][0]);
        expect_error(run(PLAN CLICKS "--tables m.json"), 2, cases[i][1]);
    }
    describe("[user]\ndim = 4\n");
    expect_error(run(PLAN CLICKS "--tables m.json"), 1, "is JSON");
    describe("{\"user\": {\"dim\": 4}, \"shop\": {\"dim\": 4}}");
    expect_error(run(PLAN CLICKS "--tables m.json"), 1, "'shop'");
    expect_error(run(PLAN CLICKS "--tables m.json --columns user"), 2, "leave out --columns");
    expect_error(run(PLAN CLICKS "--tables m.json --table-rows 9"), 2, "is for one table");
    expect_error(run(PLAN "--tables m.json --zipf 1 --batch 8"), 2, "has no rows");
}
