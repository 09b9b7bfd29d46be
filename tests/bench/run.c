/* tierbench run: its figures, its flags and what it leaves on disk. */
#include "program.h"

#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define DRAWN "tierbench run --keys 1000 --zipf 1 "
#define SMALL DRAWN "--batches 5 --dim 4 --batch 64 --dram 8MiB"

TestSuite(run, .init = sandbox_enter, .fini = sandbox_leave);

static int64_t hits_of(const json_t *report, const char *tier)
{
    return count_of(json_object_get(json_object_get(report, "tiers"), tier), "hits");
}

Test(run, a_gpu_serves_the_repeats_or_its_absence_is_an_error)
{
    const json_t *report =
        json_of(run("printf '%%s\\n' 1 1 2 1  2 3 4 4  1 | LD_LIBRARY_PATH='%s' tierbench run "
                    "--trace - --dim 4 --batch 4 --dram 8MiB --gpu 1MiB --mode train --json",
                    SIMULATED_LIBRARIES));
    cr_expect_float_eq(real_of(report, "hit_rate"), 2.0 / 6, 1e-9);
    cr_expect_eq(hits_of(report, "gpu"), 2);
    cr_expect_eq(hits_of(report, "ssd"), 7);
    expect_error(run("CUDA_VISIBLE_DEVICES= " SMALL " --gpu 1GiB"), 1, "no GPU");
}

Test(run, hit_rate_counts_each_batchs_distinct_ids_from_cold)
{
    /* The batches are {1, 2}, {2, 3, 4} and {1}: of these six, the second 2 and 1 are hits. */
    const json_t *report = json_of(run("printf '%%s\\n' 1 1 2 1  2 3 4 4  1 | tierbench run "
                                       "--trace - --dim 4 --batch 4 --dram 8MiB --json"));
    cr_expect_eq(count_of(report, "ids"), 9);
    cr_expect_eq(count_of(report, "distinct_ids"), 4);
    cr_expect_eq(count_of(report, "batches"), 3);
    cr_expect_float_eq(real_of(report, "hit_rate"), 2.0 / 6, 1e-9);
    cr_expect_eq(count_of(report, "ssd_rows_read"), 4);
    cr_expect_eq(count_of(report, "ssd_bytes_written"), 0);
    cr_expect_eq(hits_of(report, "dram") + hits_of(report, "ssd"), 9);
    cr_expect_float_eq(real_of(report, "ids_per_s") * real_of(report, "engine_s"), 9, 1e-6);
    cr_expect(0 < real_of(report, "p50_ms") &&
              real_of(report, "p50_ms") <= real_of(report, "p99_ms"));
    cr_expect_str_empty(run("ls -A")->out);
}

Test(run, zipf_stores_every_key_and_misses_as_theory_says)
{
    enum { KEYS = 30000, IDS = 20 * 1000 };
    double total = 0, touched = 0;
    for (int rank = 1; rank <= KEYS; rank++) total += pow(rank, -0.9);
    for (int rank = 1; rank <= KEYS; rank++) touched += 1 - pow(1 - pow(rank, -0.9) / total, IDS);

    int64_t misses[3];
    for (int i = 0; i < 3; i++) {
        const json_t *report = json_of(run("tierbench run --keys 30K --zipf 0.9 --batches 20 --dim "
                                           "4 --batch 1,000 --dram 64MiB --json --seed %d",
                                           i / 2));
        misses[i] = count_of(report, "misses");
        cr_expect_eq(count_of(report, "ids"), IDS);
        cr_expect_eq(count_of(report, "distinct_ids"), KEYS);
        cr_expect_eq(count_of(report, "ssd_rows_read"), misses[i]);
        cr_expect_float_eq((double)misses[i], touched, 4 * sqrt(touched));
    }
    cr_expect(misses[0] == misses[1] && misses[1] != misses[2]);
}

Test(run, training_takes_a_step_a_batch_and_reads_each_missing_row_once)
{
    const json_t *report =
        json_of(run("tierbench run --keys 40000 --zipf 0.5 --batches 50 --dim 32 "
                    "--batch 512 --dram 4MiB --mode train --optimizer Adagrad "
                    "--policy lru --threads 2 --io-path pread --dir kept --json"));
    cr_expect(json_is_true(json_object_get(report, "batch_fits")));
    cr_expect_eq(count_of(report, "ssd_rows_read"), count_of(report, "misses"));
    cr_expect_gt(count_of(report, "ssd_bytes_written"), INT64_C(10000) * 256);
    cr_expect_str_eq(text_of(report, "policy"), "lru");
    cr_expect_str_eq(text_of(report, "io_path"), "pread");
    cr_expect_eq(count_of(report, "threads"), 2);

    const json_t *info = json_of(run("embtier info kept --json"));
    const json_t *table = json_array_get(json_object_get(info, "tables"), 0);
    cr_expect_eq(count_of(table, "step"), 50);
    cr_expect_eq(count_of(table, "max_batch"), 512);
    cr_expect_str_eq(text_of(json_object_get(table, "optimizer"), "kind"), "adagrad");
}

Test(run, a_batch_larger_than_the_cache_runs_and_says_so)
{
    const struct outcome *outcome = run("tierbench run --keys 20000 --zipf 0 --batches 2 --dim 64 "
                                        "--batch 16384 --dram 1MiB --mode train --json");
    expect_error(outcome, 0, "a batch of 16,384 rows does not fit");
    cr_expect(json_is_false(json_object_get(json_of(outcome), "batch_fits")));
    cr_expect_eq(count_of(outcome->json, "ids"), 32768);
}

Test(run, memory_does_not_follow_the_length_of_a_trace)
{
    /* Four million ids are 32 MB as keys. */
    static const char command[] = "yes 12345 | head -n %d | tierbench run --trace - --dim 1 "
                                  "--batch 4096 --dram 1MiB --threads 1 --json";
    setenv("ASAN_OPTIONS", "abort_on_error=1:quarantine_size_mb=0", 1);
    int64_t short_bytes = count_of(json_of(run(command, 500000)), "peak_rss_bytes");
    int64_t long_bytes = count_of(json_of(run(command, 4000000)), "peak_rss_bytes");
    cr_expect_gt(short_bytes, 1 << 20);
    cr_expect_lt(long_bytes, short_bytes + (8 << 20));
}

Test(run, a_users_directory_is_left_as_it_was)
{
    json_of(run(SMALL " --dir mine --json"));
    const struct outcome *outcome =
        run("echo precious > mine/notes && cksum mine/* > before && " SMALL
            " --dir mine && cksum mine/* | cmp - before");
    cr_expect_eq(outcome->status, 0, "%s", outcome->err);
    cr_expect(strstr(outcome->out, "320 ids in 5 batches, on 1,000 rows"), "%s", outcome->out);
    expect_error(run(SMALL " --dir mine/notes"), 1, "Not a directory");
}

Test(run, ctrl_c_removes_the_scratch_store)
{
    int status;
    pid_t child = start("exec " DRAWN "--dim 4 --batch 64 --dram 8MiB --batches 1G --mode train");
    for (int tries = 0; tries < 1000 && run("ls tierbench-*/*")->status != 0; tries++)
        usleep(10000);
    kill(child, SIGINT);
    cr_assert_eq(waitpid(child, &status, 0), child);
    cr_expect(WIFSIGNALED(status) && WTERMSIG(status) == SIGINT);
    cr_expect_str_empty(run("ls -A")->out);
}

Test(run, each_kind_of_pmem_is_a_tier_that_starts_cold)
{
    const char *const kinds[] = {"memkind --dram 1MiB", "libpmem --dram 1MiB",
                                 "libpmem --pmem-path . --dram 0"};
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        const json_t *report =
            json_of(run("tierbench run --keys 20K --zipf 0.8 --dim 64 --batch 500 "
                        "--pmem 8MiB --json --pmem-kind %s",
                        kinds[i]));
        const json_t *tiers = json_object_get(report, "tiers"),
                     *pmem = json_object_get(tiers, "pmem");
        int64_t cached =
            count_of(pmem, "rows") + (i < 2 ? count_of(json_object_get(tiers, "dram"), "rows") : 0);
        cr_expect_eq(count_of(report, "misses"), cached);
        cr_expect_eq(count_of(json_object_get(tiers, "ssd"), "promotions"), cached);
        cr_expect(hits_of(report, "pmem") > 0 && real_of(pmem, "seconds") > 0);
        cr_expect_eq(count_of(pmem, "promotions") > 0, i < 2);
        cr_expect(json_is_true(json_object_get(pmem, "emulated")));
        cr_expect_str_empty(run("ls -A")->out);
    }
    expect_error(run("touch embtier.pmem; " SMALL " --pmem 1M --pmem-kind libpmem --pmem-path ."),
                 1, "holds a store's rows");
}

Test(run, bad_flags_are_named_before_any_work)
{
    static const char *const cases[][2] = {
        {"--dim 0", "--dim takes a whole number from 1 to 16,384, not '0'"},
        {"--batch -5", "--batch takes a whole number"},
        {"--batch 1,5", "--batch takes a whole number"},
        {"--keys 1.5", "--keys takes a whole number"},
        {"--keys 99999999999999999999999", "--keys takes a whole number"},
        {"--zipf -1", "--zipf must be at least 0"},
        {"--zipf nan", "--zipf takes a number"},
        {"--dim 16", "--dim is given twice"},
        {"--policy lru --policy=lfu", "--policy is given twice"},
        {"--dram lots", "lots"},
        {"--dram", "--dram needs a value"},
        {"--policy fifo", "one of lfu, lru, timestamp"},
        {"--gpu 5", "--gpu is 5 B, but the least"},
        {"--pmem 512", "the least is 1.0 MiB"},
        {"--pmem-kind libpmem", "need --pmem SIZE"},
        {"--trace ids.txt", "with --trace, leave them out"},
        {"--columns 1", "need --trace"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        expect_error(run(SMALL " %s", cases[i][0]), 2, cases[i][1]);
    expect_error(run("tierbench run --keys 9 --zipf 1 --batch 4"), 2, "--dim D --dram SIZE");
    expect_error(run("tierbench run --dim 4 --batch 4 --dram 8M"), 2, "give a workload");
    expect_error(run(DRAWN "--dim 4 --batch 64 --dram 512"), 2, "the least is 1.0 MiB");
    expect_error(run(DRAWN "--dim 1024 --batch 16M --dram 8M"), 2, "lower --batch or --dim");
    expect_error(run("tierbench run --keys 1e12 --zipf 1 --dim 16384 --batch 64 --dram 8M"), 1,
                 "free; lower --keys");
    cr_expect_str_empty(run("ls -A")->out);
}
