/* tierbench run on traces: real ones, the forms that people save, and broken ones. */
#include "program.h"

#include <embtier.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RUN "tierbench run --dim 1 --batch 1000 --dram 8MiB --threads 1 --json --trace "

TestSuite(traces, .init = sandbox_enter, .fini = sandbox_leave);

static void expect_ids(const struct outcome *outcome, int64_t ids, int64_t distinct,
                       const char *what)
{
    cr_expect(outcome->status == 0 && count_of(outcome->json, "ids") == ids &&
                  count_of(outcome->json, "distinct_ids") == distinct,
              "%s\n%s%.60s", what, outcome->err, outcome->out);
}

static const struct outcome *run_text(const char *text, const char *flags)
{
    write_file("t.csv", text, strlen(text));
    return run(RUN "t.csv %s", flags);
}

Test(traces, real_traces_give_their_published_counts)
{
    const char *data = getenv("EMBTIER_DATA");
    if (!data || !*data) cr_skip_test("EMBTIER_DATA does not name the real data");
    expect_ids(run(RUN "\"$EMBTIER_DATA\"/criteo_8k_train.tsv --columns 15-40"), 165865, 34431,
               "Criteo");
    expect_ids(run(RUN "\"$EMBTIER_DATA\"/movietweetings_100k_ratings.dat --columns 1,2"), 200000,
               27060, "MovieTweetings");
    expect_ids(run(RUN "\"$EMBTIER_DATA\"/cloudPhysicsIO.txt"), 113872, 48974, "lines");
    expect_ids(run("gzip -1 < \"$EMBTIER_DATA\"/cloudPhysicsIO.csv | " RUN "- --columns lbn"),
               113872, 48974, "piped gzip");
}

/* Users 7, 8, 7, 9 and items 7, x, x: seven ids, of which five are distinct. */
Test(traces, every_way_to_save_a_table_gives_the_same_ids)
{
    static const char *const forms[] = {
        "user,item,n\n7,7,1\n8,x,1\n7,,1\n9,x,1\n",
        "user,item,n\r\n7,7,1\r\n8,x,1\r\n7,,1\r\n9,x,1",
        "user,item,n\r7,7,1\r8,x,1\r7,,1\r9,x,1\r",
        "\xef\xbb\xbfUSER , Item,n\n7, 7,1\n\n8 ,x,1\n  \n7,,1\n9,x,1\n,,\n",
        "user;item;n\n7;7;1,5\n8;x;1,5\n7;;1,5\n9;x;1,5\n",
        "user\titem\tn\n7\t7\t5\" disk\n8\tx\t\"a\" b\n7\t\t\n9\tx\t1\n",
        "user|item|n\n7|7|1\n8|x|1\n7||1\n9|x|1\n",
        "user::item::n\n7::7::a: b\n8::x::1\n7::::1\n9::x::1\n",
        "\"user\",\"item\",n\n\"7\",\"7\",\"a,\"\"b\n\nc\"\n8,\"x\",1\n7,\"\",1\n9,x,1\n",
        "Clicks, by day\n\nuser,item,n\n7,7,1\n8,x,1\n7,,1\n9,x,1\n",
        "user,item,n\n7,7,1\n8,x,1\n7,,1\n9,x,1\n\nTotal,7,4\n,,\n",
        "user,item,n\n7,7,1\n8,x,1\n7,,1\n9,x,1\n,GRAND TOTAL:,4",
        "sep=;\nuser;item;n\n7;7;1\n8;x;1\n7;;1\n9;x;1\n",
        "# user,item,n,\n7.0,007,1,\n0x8,x,1,\n+7,,1,\n9,x,1,\n"};
    for (size_t i = 0; i < sizeof forms / sizeof *forms; i++) {
        expect_ids(run_text(forms[i], "--columns user,item"), 7, 5, forms[i]);
        expect_ids(run_text(forms[i], "--columns 1-2"), 7, 5, forms[i]);
    }
    run_text(forms[1], "");
    expect_ids(run("iconv -t UTF-16 t.csv | " RUN "- --columns item,1"), 7, 5, "UTF-16");
    expect_ids(
        run("(printf '\\376\\377'; iconv -t UTF-16BE t.csv) | gzip | " RUN "- --columns 1,2"), 7, 5,
        "big-endian UTF-16 in gzip");
}

Test(traces, ids_are_told_apart_by_value)
{
    static const struct {
        const char *text, *flags;
        int ids, distinct;
    } cases[] = {{"0\n-1\n-9223372036854775808\n9223372036854775807\n0\n", "", 5, 4},
                 {"1  2\n 3    4 \n10 2\n", "--columns 1,2", 6, 5},
                 {"9007199254740992\n9007199254740993\n", "", 2, 2},
                 {"99999999999999999998\n99999999999999999999\n", "", 2, 2},
                 {"68fd1e64\n12345678\n21e45678\n22e45678\n68fd1e64\n", "", 5, 4},
                 {"ff\nFF\n0xff\n10\n", "--ids hex", 4, 2},
                 {"007\n7\nhttp://a/b,c\n", "--ids text", 3, 3},
                 {"caf\xc3\xa9\ncafe\nNew York\ncafe\n", "", 4, 3},
                 {"id\n5\n6\n5\n", "", 3, 2},
                 {"id\n5\n6\n5\n", "--skip 0", 4, 3},
                 {"id\n5\n6\n5\n", "--columns ID", 3, 2},
                 {"from,to\na,b\nb,b\n", "--columns 1,2 --skip 1", 4, 3},
                 {"word,n\ntotal,1\nsum,2\ntotal,3\nsummer,4\n", "--columns word", 4, 3},
                 {"part\ntotal\n", "", 2, 2},
                 {"id,ID\n1,2\n1,3\n", "--columns ID", 2, 2},
                 {"10 5 512\n11 6 512\n12 5 512\n", "--columns 2", 3, 2},
                 {"1,5;2\n3,5;4\n", "--columns 2 --separator ';'", 2, 2}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        expect_ids(run_text(cases[i].text, cases[i].flags), cases[i].ids, cases[i].distinct,
                   cases[i].text);
}

Test(traces, a_trace_longer_than_the_buffers_keeps_its_ids_and_line_numbers)
{
    run("awk 'BEGIN { for (i = 0; i < 400000; i++) printf \"%%d\\r\\n\", 1000000 + i %% 3000 }' > "
        "t");
    expect_ids(run(RUN "t"), 400000, 3000, "CRLF");
    expect_error(run("(cat t; echo oops) | " RUN "-"), 1, "standard input, line 400001: 'oops'");
    expect_error(run("(cat t; echo oops) | iconv -t UTF-16 | " RUN "-"), 1, "line 400001: 'oops'");
    expect_ids(run("(yes 68fd1e64 | head -n 200; echo 8fd1e6) | " RUN "-"), 201, 2, "short hex");
    expect_error(run("gzip -1 < t | head -c 5000 | " RUN "-"), 1, "gzip data is cut short");
}

Test(traces, a_bad_line_is_named_by_file_line_and_cause)
{
    static const char *const cases[][3] = {
        {"a,b\n1,2\n\n3\n", "--columns a", "t.csv, line 4: it has 1 field where the table has 2"},
        {"a,b\n\"1\n\",2\n3,4,5\n", "--columns a", "t.csv, line 4: it has 3 fields"},
        {"1,2\n3,4\n", "--columns 3", "t.csv, line 1: there is no column 3"},
        {"a,b\n1,2\n", "--columns c", "t.csv, line 1: no column is named 'c' (it has: a, b)"},
        {"a,a\n1,2\n", "--columns a", "t.csv, line 1: several columns are named 'a'"},
        {"a,b\n1,2\n", "--columns a,1", "picks column 1 twice"},
        {"a\tb\n1\t2\n1\t\"tv\n3\t4\n5\t55\"\n", "--columns a",
         "line 3: a quote opens here and closes in line 5"},
        {"a,b\n1,\"2\n3,4\n", "--columns a", "t.csv, line 2: a quote opens here"},
        {"1,2\n3,4\n", "", "t.csv, line 1: '1,2' has several fields"},
        {"1\n2 3\n", "", "t.csv, line 2: '2 3' has several fields"},
        {"1,5;2\n3,5;4\n", "--columns 2", "separated by ',' or by ';'"},
        {"1\n1.23457E+18\n", "", "t.csv, line 2: '1.23457E+18' in column 1 was a float"},
        {"1\n2\nff\n", "--ids decimal", "t.csv, line 3: 'ff' in column 1 is not a decimal number"},
        {"1\n\033[2J\n", "--ids hex", "t.csv, line 2: '\\x1b[2J'"},
        {"", "", "t.csv: it holds no ids"},
        {"a,b\n1,\n", "--columns b", "t.csv: it holds no ids in those columns"},
        {"PK\3\4", "", "t.csv: it is a zip archive"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        expect_error(run_text(cases[i][0], cases[i][1]), 1, cases[i][2]);
    expect_error(run_text("1\n2\nword\n3\n", ""), 0, "t.csv, line 3: 'word' is read as a text id");
    expect_error(run_text("a,b\n1,2\nTotal,2\n", "--columns b"), 0, "t.csv, line 3: left out");
    expect_error(run(RUN "absent"), 1, "absent: cannot open it");
    expect_error(run("mkdir d; " RUN "d; s=$?; rmdir d; exit $s"), 1, "d: the folder has no files");
    expect_error(run(RUN "t.csv --columns 0"), 2, "not a column from 1");
    expect_error(run(RUN "t.csv --columns 1-3,2"), 2, "column 2 twice");
    cr_expect_str_eq(run("ls -A")->out, "t.csv\n");
}

Test(traces, endless_input_past_a_limit_is_refused)
{
    expect_error(run("yes | tr -d '\\n' | " RUN "-"), 1, "line 1: it is longer than 1 MiB");
    expect_error(run("(echo '\"'; yes) | " RUN "-"), 1, "line 1: a quote opens here");
    expect_error(run(RUN "/dev/zero"), 1, "line 1: it has a NUL byte");
    expect_error(run("seq -s, 5000 | " RUN "- --columns 1 --separator ,"), 1, "5000 fields");
}

/* Writes an array as numpy.save does: version 1.0, with a header padded to 128 bytes. */
static void write_npy(const char *type, const char *order, const char *shape, const void *values,
                      size_t value_bytes)
{
    char dict[118], file[256] = "\x93NUMPY\1\0\x76";
    snprintf(dict, sizeof dict, "{'descr': '%s', 'fortran_order': %s, 'shape': %s, }", type, order,
             shape);
    snprintf(file + 10, sizeof file - 10, "%-117s\n", dict);
    memcpy(file + 128, values, value_bytes);
    write_file("t.npy", file, 128 + value_bytes);
}

Test(traces, npy_values_become_the_keys_in_every_integer_type)
{
    static const struct {
        const char *type, *bytes;
        size_t byte_count;
        int64_t key;
    } cases[] = {{"|i1", "\xfe", 1, -2},
                 {"|u1", "\xfe", 1, 254},
                 {"<i2", "\1\xff", 2, -255},
                 {">i2", "\1\xff", 2, 511},
                 {"<u4", "\1\0\0\x80", 4, 2147483649},
                 {">i4", "\x80\0\0\1", 4, -2147483647},
                 {"<i8", "\0\0\0\0\0\0\0\x80", 8, INT64_MIN},
                 {">u8", "\0\0\1\0\0\0\0\2", 8, 1099511627778}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        write_npy(cases[i].type, "False", "(1,)", cases[i].bytes, cases[i].byte_count);
        expect_ids(run("rm -rf kept && " RUN "t.npy --dir kept"), 1, 1, cases[i].type);

        embtier_store *store = NULL;
        embtier_table *table = NULL;
        embtier_store_options options;
        uint8_t found = 0;
        embtier_store_options_init(&options, sizeof options);
        options.path = "kept";
        cr_assert(embtier_open(&options, &store) == EMBTIER_OK &&
                  embtier_table_open(store, "tierbench", &table) == EMBTIER_OK &&
                  embtier_contains(table, &cases[i].key, 1, &found, NULL) == EMBTIER_OK);
        cr_expect(found, "%s", cases[i].type);
        embtier_abandon(store);
    }
}

Test(traces, npy_in_two_dimensions_is_one_stream_or_picked_columns)
{
    write_npy("|u1", "False", "(3, 2)", "\1\1\1\2\1\3", 6);
    expect_ids(run("gzip < t.npy | " RUN "-"), 6, 3, "one stream");
    expect_ids(run(RUN "t.npy --columns 1,2"), 6, 4, "both columns");
    expect_ids(run(RUN "t.npy --columns 1"), 3, 1, "the first column");
    expect_ids(run("cat t.npy t.npy t.npy | " RUN "- --columns 1,2"), 18, 4, "several arrays");
    expect_error(run(RUN "t.npy --columns 3"), 1, "there is no column 3");
    expect_error(run(RUN "t.npy --columns user"), 1, "have no names");
    expect_error(run("head -c 40 t.npy | " RUN "-"), 1, "header is cut short");
}

Test(traces, other_npy_files_are_refused_with_the_cause)
{
    static const char *const cases[][4] = {
        {"<f4", "False", "(1,)", "its dtype is <f4"},
        {"|u1", "True", "(2, 2)", "Fortran order"},
        {"|u1", "False", "(1, 2, 2)", "3 dimensions"},
        {"|u1", "False", "(1000000000000,)", "cut short after 4 of 1,000,000,000,000"},
        {"|u1", "False", "(4294967296, 4294967296)", "damaged"},
        {"|u1", "False", "(3,)", "more data follows"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        write_npy(cases[i][0], cases[i][1], cases[i][2], "\1\2\3\4", 4);
        expect_error(run(RUN "t.npy"), 1, cases[i][3]);
    }
}
