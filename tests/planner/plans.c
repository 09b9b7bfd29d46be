/* tierbench plan and probe. The oracles are tierbench run, and sums worked out by hand. */
#include "program.h"
#include "tests/model/list_length.h"

#include <embtier.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#define PLAN "tierbench plan --profile p.json "
#define ZIPF "--keys 40K --zipf 0.9 --batches 100 --dim 64 --batch 512 "
#define PIPED "--trace - --dim 4 --batch 4 "

static void enter(void)
{
    sandbox_enter();
    write_file("p.json", "{}", 2);
}

TestSuite(plans, .init = enter, .fini = sandbox_leave);

static const json_t *point_of(const json_t *plan, size_t index)
{
    const json_t *point = json_array_get(json_object_get(plan, "points"), index);
    cr_assert_not_null(point);
    return point;
}

/* Returns the kinds of a plan's warnings, each followed by a space. */
static const char *warnings_of(const json_t *plan)
{
    static char kinds[128];
    const json_t *list = json_object_get(plan, "warnings");
    kinds[0] = '\0';
    for (size_t i = 0, length = 0; i < json_array_size(list); i++)
        length += (size_t)snprintf(kinds + length, sizeof kinds - length, "%s ",
                                   text_of(json_array_get(list, i), "kind"));
    return kinds;
}

static void expect_words(const char *text, const char *words)
{
    cr_expect_not_null(strstr(text, words), "'%s' lacks '%s'", text, words);
}

Test(plans, a_tiny_trace_gives_the_counts_worked_out_by_hand)
{
    /* The batches are {1, 2}, {2, 3, 4} and {1}. */
    const json_t *plan =
        json_of(run("printf '%%s\\n' 1 1 2 1  2 3 4 4  1 | " PLAN PIPED "--dram 8MiB,2MiB --json"));
    cr_expect_eq(count_of(plan, "ids"), 9);
    cr_expect_eq(count_of(plan, "distinct_ids"), 4);
    cr_expect_eq(count_of(plan, "batch_distinct_ids"), 6);
    cr_expect_eq(count_of(point_of(plan, 0), "dram_bytes"), 8 << 20);
    cr_expect_float_eq(real_of(point_of(plan, 1), "hit_rate"), 2.0 / 6, 1e-9);
    cr_expect_float_eq(real_of(point_of(plan, 1), "first_miss_rate"), 4.0 / 6, 1e-9);
    cr_expect_float_eq(real_of(point_of(plan, 1), "warm_hit_rate"), 2.0 / 4, 1e-9);
    cr_expect_float_eq(real_of(point_of(plan, 1), "mean_batch_rows_read"), 1, 1e-9);
    cr_expect_float_eq(real_of(point_of(plan, 1), "worst_batch_rows_read"), 2, 1e-9);
    cr_expect_eq(real_of(point_of(plan, 1), "tb_written_per_day"), 0);
    size_t policy_count = list_length(EMBTIER_LIST_POLICIES);
    cr_expect_eq(json_object_size(json_object_get(plan, "policies")), policy_count);
    cr_expect_str_eq(run("ls -A")->out, "p.json\n");
}

Test(plans, every_tier_and_policy_hits_as_the_engine_does)
{
    static const char *const cases[] = {
        "--dram 1MiB --policy lfu",
        "--dram 2MiB --policy lru --mode train",
        "--dram 2MiB --policy timestamp --mode train --optimizer adam",
        "--dram 1MiB --pmem 2MiB --policy lfu --mode train",
        "--dram 0 --pmem 2MiB --policy lru",
        "--gpu 1MiB --dram 2MiB --policy lfu --batches 40 --mode train",
        "--gpu 1MiB --dram 2MiB --policy lru --batches 40"};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const char *workload =
            strstr(cases[i], "--batches") ? "--keys 40K --zipf 0.9 --dim 64 --batch 512" : ZIPF;
        const json_t *plan = json_of(run("LD_LIBRARY_PATH='%s' " PLAN "%s %s --verify --json",
                                         SIMULATED_LIBRARIES, workload, cases[i]));
        const json_t *point = point_of(plan, 0), *real = json_object_get(plan, "measured");
        double uses = (double)count_of(real, "batch_distinct_ids");
        cr_expect_eq(count_of(plan, "batch_distinct_ids"), (int64_t)uses);
        cr_expect_float_eq(real_of(point, "hit_rate"), real_of(real, "hit_rate"), 0.01, "%s",
                           cases[i]);
        cr_expect_gt(1 - real_of(point, "hit_rate"), real_of(point, "first_miss_rate"),
                     "%s evicts nothing", cases[i]);
        cr_expect_float_eq(real_of(point, "gpu_hit_rate") + real_of(point, "dram_hit_rate") +
                               real_of(point, "pmem_hit_rate"),
                           real_of(point, "hit_rate"), 1e-6);
        const json_t *gpu = json_object_get(json_object_get(real, "tiers"), "gpu");
        double repeats = (double)count_of(real, "ids") - uses;
        /* The engine counts each id that hits, so a batch's repeats may be among them. */
        if (gpu && !strstr(cases[i], "train")) {
            double predicted = real_of(point, "gpu_hit_rate") * uses;
            cr_expect(predicted <= (double)count_of(gpu, "hits") &&
                      predicted >= (double)count_of(gpu, "hits") - repeats);
        }
    }
}

Test(plans, rows_that_training_wrote_side_by_side_share_reads)
{
    const json_t *plan = json_of(run("for epoch in 1 2 3 4; do seq 30000; done | " PLAN
                                     "--trace - --dim 64 --batch 512 --dram 1MiB --policy lru "
                                     "--mode train --verify --json"));
    double reads = real_of(json_object_get(plan, "measured"), "ssd_reads");
    cr_expect_float_eq(real_of(point_of(plan, 0), "ssd_reads") / reads, 1, 0.3);
}

Test(plans, verify_replays_a_pipe_and_leaves_nothing)
{
    const struct outcome *outcome =
        run("(seq 300; seq 100) | " PLAN PIPED "--dram 1MiB --verify | grep 'Hit rate '");
    expect_words(outcome->out, "25.0%     25.0%");
    cr_expect_str_eq(run("ls -A")->out, "p.json\n");
}

static double low_hit_rate(const json_t *point)
{
    return real_of(json_object_get(point, "steady_hit_rate"), "low");
}

Test(plans, the_choice_can_be_pasted_and_reaches_the_target_once_the_engine_is_warm)
{
    const json_t *plan = json_of(run(PLAN ZIPF "--target-hit-rate 0.6 --json"));
    const json_t *best = json_object_get(plan, "recommendation");
    cr_expect_geq(low_hit_rate(best), 0.6);
    cr_expect_lt(real_of(best, "hit_rate"), 0.6, "cold caches would have decided");
    char flags[128];
    snprintf(flags, sizeof flags, "%s", text_of(best, "flags"));
    /* Both runs begin with the same batches, so their difference is the later ones. */
    double hits[2], uses[2];
    for (int i = 0; i < 2; i++) {
        const json_t *real = json_of(run("tierbench run --keys 40K --zipf 0.9 --dim 64 --batch 512 "
                                         "--batches %d %s --json",
                                         200 + 100 * i, flags));
        uses[i] = real_of(real, "batch_distinct_ids");
        hits[i] = uses[i] * real_of(real, "hit_rate");
    }
    cr_expect_geq((hits[1] - hits[0]) / (uses[1] - uses[0]), 0.6);
}

Test(plans, no_listed_size_is_cheaper_than_the_one_that_plan_finds)
{
    static const char *const cases[][2] = {
        {ZIPF "--target-hit-rate 0.3 --mode train", "1MiB,8MiB,11MiB,13MiB"},
        {"--keys 40K --zipf 0.9 --batches 20 --dim 64 --batch 512 --target-hit-rate 0.3 --mode "
         "train",
         "2MiB,13MiB"},
        {ZIPF "--target-hit-rate 0.3 --pmem 0,128GiB", "2MiB"},
        {"--keys 1M --zipf 0.9 --dim 4096 --batch 4096 --batches 30 --target-ids-per-s 1K",
         "1MiB"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        double found =
            real_of(json_object_get(json_of(run(PLAN "%s --policy lfu --json", cases[i][0])),
                                    "recommendation"),
                    "cost");
        const char *pmem = strstr(cases[i][0], "--pmem");
        int without_pmem = pmem ? (int)(pmem - cases[i][0]) : (int)strlen(cases[i][0]);
        const json_t *listed = json_of(run(PLAN "%.*s --policy lfu --pmem 0 --dram %s --json",
                                           without_pmem, cases[i][0], cases[i][1]));
        cr_expect_leq(found, 1.001 * real_of(json_object_get(listed, "recommendation"), "cost"),
                      "%s", cases[i][0]);
    }
}

Test(plans, the_options_to_paste_keep_the_kind_of_pmem)
{
    const char *out = run(PLAN ZIPF "--dram 1MiB --pmem 2MiB --policy lru --pmem-kind kmem")->out;
    expect_words(out, "--dram 1MiB --pmem 2MiB --pmem-kind kmem --policy lru");
    expect_words(out, "pmem=\"2MiB\", policy=\"lru\"");
    out = run(PLAN ZIPF "--dram 1MiB --pmem 2MiB --policy lru --pmem-kind libpmem")->out;
    expect_words(out, "pmem_path=pmem_path, pmem_kind=\"libpmem\"");
}

Test(plans, prices_decide_between_tiers)
{
    for (int pmem_price = 1; pmem_price <= 100; pmem_price += 99) {
        const json_t *best = json_object_get(
            json_of(run(PLAN ZIPF "--dram 1MiB,8MiB --pmem 0,8MiB --target-hit-rate 0.6 "
                                  "--prices dram=10,pmem=%d,ssd=2 --json",
                        pmem_price)),
            "recommendation");
        cr_expect_eq(count_of(best, "pmem_bytes"), pmem_price == 1 ? 8 << 20 : 0);
        cr_expect_float_eq(real_of(best, "cost") * 0x1p30,
                           10 * real_of(best, "ram_bytes") + 2 * real_of(best, "drive_bytes") +
                               pmem_price * real_of(best, "pmem_bytes"),
                           1);
    }
}

Test(plans, a_target_out_of_reach_is_explained)
{
    static const char *const cases[][2] = {
        {"--target-hit-rate 0.7 --dram 1MiB", "List larger sizes"},
        {"--target-ids-per-s 100G", "add --serve"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const json_t *plan = json_of(run(PLAN ZIPF "%s --policy lfu --json", cases[i][0]));
        cr_expect(json_is_null(json_object_get(plan, "recommendation")));
        expect_words(text_of(plan, "advice"), cases[i][1]);
    }
    expect_words(text_of(json_of(run("(seq 900; seq 500 1400) | " PLAN PIPED
                                     "--target-hit-rate 0.99 --json")),
                         "advice"),
                 "--table-rows");
    run("echo '{\"ssd_reads_per_s\": 1e9}' > p.json");
    expect_words(
        text_of(json_of(run(PLAN ZIPF "--dram 1MiB --target-ids-per-s 1T --json")), "advice"),
        "how fast the threads issue reads");
}

/* Each id is new, and the table is so large that each row lies on its own page. */
#define ALL_MISS "seq 100000 | " PLAN "--trace - --dim 64 --batch 1000 --dram 1MiB --table-rows 1G "

Test(plans, a_slow_disk_sets_the_speed)
{
    run("echo '{\"ssd_reads_per_s\": 100}' > p.json");
    const json_t *point = point_of(json_of(run(ALL_MISS "--json")), 0);
    cr_expect_float_eq(real_of(point, "mean_batch_reads"), 1000, 1);
    cr_expect_float_eq(real_of(point, "ids_per_s"), 100, 1);
    /* A packed key takes about 12 bits, or one if it is dense. Its record has 8 + 256 + 4 bytes. */
    cr_expect(count_of(point, "ssd_index_bytes") > 1.4e9 && count_of(point, "ram_bytes") < 1.6e9);
    cr_expect_eq(count_of(point, "dense_index_bytes"), 1000000000 / 8);
    cr_expect(count_of(point, "disk_bytes") > 268e9 && count_of(point, "disk_bytes") < 270e9);
}

Test(plans, a_table_that_is_packed_costs_what_a_run_measures)
{
    static const char *const modes[] = {"lookup", "train"};
    for (size_t trains = 0; trains < 2; trains++) {
        /* At this rate the workload lasts for one commit, of which a day has 84,375. */
        const json_t *plan =
            json_of(run(PLAN "--keys 200K --zipf 0.5 --batches 100 --dim 16 --batch 4096 "
                             "--dram 2MiB --policy lfu --pack-above-rows 40K --target-ids-per-s "
                             "400K --commit-every 1.024 --mode %s --json",
                        modes[trains]));
        const json_t *point = json_incref((json_t *)point_of(plan, 0));
        const json_t *real =
            json_of(run("tierbench run --keys 200K --zipf 0.5 --batches 100 --dim 16 "
                        "--batch 4096 --dram 2MiB --pack-above-rows 40K --mode %s --json",
                        modes[trains]));
        cr_expect_geq(count_of(real, "packed_rows"), trains ? 140000 : 200000);
        cr_expect_float_eq(real_of(point, "ssd_index_bytes") / real_of(real, "ssd_index_bytes"), 1,
                           trains ? 0.3 : 0.05);
        double written_bytes = real_of(point, "tb_written_per_day") * 1e12 / 84375;
        if (trains) cr_expect_float_eq(written_bytes / real_of(real, "ssd_bytes_written"), 1, 0.35);
        json_decref((json_t *)point);
    }
}

Test(plans, wear_follows_the_rate_and_sizes_the_drive)
{
    run("echo '{\"ssd_drive_writes_per_day\": 0.5}' > p.json");
    const json_t *point =
        point_of(json_of(run(ALL_MISS "--mode train --target-ids-per-s 1M --json")), 0);
    /* A million rows of 256 B a second: twice over for compaction, once for the sort, and 3.5 times
     * to rewrite the packed files. Records have small headers. */
    double tb = real_of(point, "tb_written_per_day"), bare_tb = 1e6 * 256 * 6.5 * 86400 / 1e12;
    cr_expect(tb > bare_tb && tb < 1.15 * bare_tb, "%g", tb);
    cr_expect_float_eq(real_of(point, "drive_bytes") / 1e12, tb / 0.5, 1e-6);
}

Test(plans, a_short_trace_predicts_the_wear_of_a_table_that_nearly_fits)
{
    double tb[2];
    for (int is_long = 0; is_long < 2; is_long++)
        tb[is_long] = real_of(
            point_of(
                json_of(run(PLAN "--keys 40K --zipf 0 --dim 64 --batch 512 --batches %d --mode "
                                 "train --dram 11MiB --policy lru --target-ids-per-s 1M --json",
                            is_long ? 1000 : 60)),
                0),
            "tb_written_per_day");
    cr_expect_float_eq(tb[0] / tb[1], 1, 0.2);
}

Test(plans, misleading_traces_are_named)
{
    static const char *const cases[][3] = {
        {"for i in 1 2 3 4; do seq 500; done", "", ""},
        {"seq 2000 | rev", "", "short "},
        {"seq 2000", "", "sorted short "},
        {"for i in 1 2 3 4; do seq 500; done | sort", "", "sorted short "},
        {"for i in 1 2 3 4; do seq 500; done", "--table-rows 100", "rows "}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        cr_expect_str_eq(
            warnings_of(json_of(run("%s | " PLAN PIPED "%s --json", cases[i][0], cases[i][1]))),
            cases[i][2]);
    run("(echo item,User; seq 2000 | awk '{print $1 %% 97 \",\" int($1 / 10)}') > t.csv");
    expect_words(run(PLAN "--trace t.csv --columns item,user --dim 4 --batch 64")->out,
                 "sorted by column 'user'");
}

Test(plans, names_stay_text_in_the_page)
{
    run("(echo '<b onload=x>&amp'; seq 500 | awk '{print int($1 / 10)}') > '<script>.csv'");
    cr_assert_eq(run(PLAN "--trace '<script>.csv' --columns '<b onload=x>&amp' --dim 4 --batch 8 "
                          "--dram 1MiB,2MiB --currency '<b >' --prices machine=9,dram=8,ssd=1 "
                          "--html page.html")
                     ->status,
                 0);
    const char *page = run("cat page.html")->out;
    expect_words(page, "&#60;script&#62;.csv, columns &#60;b onload=x&#62;&#38;amp");
    cr_expect(!strstr(page, "<script") && !strstr(page, "<b "));
    cr_expect(!strstr(page, "src=") && !strstr(page, "href="));
    cr_expect_lt(strstr(page, "<h1>Buy one machine"), strstr(page, "<svg"));
    expect_words(page, " &#60;b &#62;");
    cr_expect_str_eq(run("grep -o '<svg' page.html | wc -l")->out, "3\n");
}

Test(plans, a_probed_figure_is_measured_until_it_is_edited)
{
    cr_assert_eq(run("tierbench probe --seconds 0.05 --json > p.json")->status, 0);
    cr_expect_str_eq(run("ls -A")->out, "p.json\n");
    json_t *profile = json_load_file("p.json", 0, NULL);
    json_object_set_new(json_object_get(profile, "ssd_latency_us"), "value", json_real(12.3456));
    cr_assert_eq(json_dump_file(profile, "p.json", 0), 0);
    json_decref(profile);
    const json_t *used = json_object_get(json_of(run("seq 9 | " PLAN PIPED "--json")), "profile");
    cr_expect_str_eq(text_of(json_object_get(used, "ssd_reads_per_s"), "source"), "measured");
    cr_expect_str_eq(text_of(json_object_get(used, "gpu_call_us"), "source"), "assumed");
    cr_expect_str_eq(text_of(json_object_get(used, "ssd_latency_us"), "source"), "assumed");
    cr_expect_eq(real_of(json_object_get(used, "ssd_latency_us"), "value"), 12.3456);
}

Test(plans, a_bad_profile_is_refused_with_its_cause)
{
    static const char *const cases[][2] = {{"{\"ssd_iops\": 1}", "'ssd_iops' is not a figure"},
                                           {"{\"ssd_reads_per_s\": 0}", "must be a number from 1"},
                                           {"{\"ssd_reads_per_s\": \"1M\"}", "with no quotes"},
                                           {"{\"dram_ns\": 1,\n\"dram_ns\": 2}", "line 2"},
                                           {"[]", "one object"},
                                           {"", "is JSON"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        write_file("p.json", cases[i][0], strlen(cases[i][0]));
        expect_error(run(PLAN ZIPF), 1, cases[i][1]);
    }
    run("printf '\\357\\273\\277{\\r\\n\"DRAM_ns\": 7\\r\\n}\\r\\n' > p.json");
    const json_t *used = json_object_get(json_of(run("seq 9 | " PLAN PIPED "--json")), "profile");
    cr_expect_eq(real_of(json_object_get(used, "dram_ns"), "value"), 7);
}

Test(plans, bad_flags_and_traces_are_refused)
{
    expect_error(run(PLAN ZIPF "--target-hit-rate 95"), 2, "0.95 for 95%");
    expect_error(run(PLAN ZIPF "--dram 1MiB,lots"), 2, "lots");
    expect_error(run(PLAN ZIPF "--dram 1KiB"), 2, "the least is");
    expect_error(run(PLAN ZIPF "--prices disk=3"), 2, "disk=3");
    expect_error(run(PLAN ZIPF "--currency EUR --prices dram=8,ssd=1"), 2,
                 "machine=2000 is in USD");
    expect_error(run(PLAN ZIPF "--serve --mode train"), 2, "leave out --mode train");
    expect_error(run(PLAN ZIPF "--html no/page.html"), 1, "cannot write the page");
    expect_error(run(PLAN ZIPF "--html ./p.json"), 1, "would replace");
    cr_expect_str_eq(run("cat p.json")->out, "{}");
    expect_error(run("printf 'a,b\\n1,2\\n1.53E+19,3\\n' | " PLAN PIPED "--columns a"), 1,
                 "1.53E+19");
    expect_error(run("printf 'a,b\\n1,2\\n3,4\\n5,6,7\\n' | " PLAN PIPED "--columns a"), 1,
                 "line 4");
    expect_error(run("printf 'a,b\\n1,2,3,4\\n2,4,5,6\\n' | " PLAN PIPED "--columns 1,2"), 1,
                 "4 fields where the header has 2");
    cr_expect_eq(count_of(json_of(run("seq -1 5 | " PLAN PIPED "--padding -1 --json")), "ids"), 6);
}
