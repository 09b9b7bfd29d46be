/* tierbench compare and costs at a tiny size: their reports and their checks, never their speed. */
#include "program.h"

#include <math.h>
#include <string.h>

#define COMPARE "tierbench compare --keys 20000 --dim 16 --batch 512 --batches 4 --rounds 3 --json"
#define FAULTY COMPARE " --peer-dir '" FAULTY_PEER_DIR "'"

TestSuite(compare, .init = sandbox_enter, .fini = sandbox_leave);

static const json_t *item(const json_t *object, const char *list, size_t index)
{
    const json_t *found = json_array_get(json_object_get(object, list), index);
    cr_assert_not_null(found, "no %s[%zu]", list, index);
    return found;
}

static double median_of_three(const json_t *score)
{
    double a = json_number_value(item(score, "rates", 0));
    double b = json_number_value(item(score, "rates", 1));
    double c = json_number_value(item(score, "rates", 2));
    return fmax(fmin(a, b), fmin(fmax(a, b), c));
}

/* Returns the case's report, or skips the test if this machine cannot run the peer. */
static const json_t *expect_case(const char *name, const char *peer)
{
    const struct outcome *outcome = run(COMPARE " --cases %s", name);
    if (outcome->status == 1 &&
        (strstr(outcome->err, "is missing: install") || strstr(outcome->err, "no direct I/O") ||
         strstr(outcome->err, "fio could not write")))
        cr_skip_test("%s", outcome->err);
    const json_t *report = item(json_of(outcome), "cases", 0);
    cr_expect_str_eq(text_of(report, "name"), name);
    cr_expect_str_eq(text_of(report, "peer"), peer);

    double lowest = INFINITY;
    for (size_t i = 0; i < 2; i++) {
        const json_t *part = item(report, "runs", i);
        cr_expect_eq(count_of(part, "threads"), (int64_t)i + 1);
        lowest = fmin(lowest, median_of_three(json_object_get(part, "embtier")) /
                                  median_of_three(json_object_get(part, "peer")));
    }
    cr_expect_gt(lowest, 0);
    cr_expect_float_eq(real_of(report, "ratio") / lowest, 1, 1e-9);
    cr_expect_eq(json_is_true(json_object_get(report, "met")), lowest >= real_of(report, "target"));
    return report;
}

Test(compare, libcuckoo_agrees_on_lookups_and_training)
{
    expect_case("hot-lookup", "libcuckoo");
    expect_case("hot-train", "libcuckoo");
}

Test(compare, the_gather_agrees)
{
    expect_case("hot-limit", "gather");
    expect_case("train-limit", "gather");
}

Test(compare, a_mapped_file_agrees_while_embtier_reads_the_disk)
{
    cr_expect_gt(real_of(item(expect_case("cold-mmap", "mmap"), "runs", 0), "ssd_rows_per_s"), 0);
    expect_case("cold-mmap-256", "mmap");
}

Test(compare, rocksdb_agrees_and_has_as_much_ram)
{
    const char *names[] = {"cold-lookup", "cold-train", "load"};
    for (size_t i = 0; i < 3; i++) {
        const json_t *part = item(expect_case(names[i], "rocksdb"), "runs", 0);
        double ours = (double)count_of(json_object_get(part, "embtier"), "ram_bytes");
        double theirs = (double)count_of(json_object_get(part, "peer"), "ram_bytes");
        cr_expect_float_eq(theirs / ours, 1, 0.2, "%s: %g against %g", names[i], theirs, ours);
    }
}

Test(compare, fio_is_set_against_reads_from_the_disk)
{
    cr_expect_gt(real_of(item(expect_case("cold-limit", "fio"), "runs", 0), "ssd_rows_per_s"), 0);
}

Test(compare, redis_and_our_server_give_the_same_rows)
{
    expect_case("serve", "redis");
    expect_case("serve-text", "redis");
    expect_case("serve-packed", "redis");
}

Test(compare, one_wrong_bit_fails_the_run)
{
    json_of(run(FAULTY " --cases hot-lookup"));
    expect_error(run("FLIP_A_BIT=1 " FAULTY " --cases hot-lookup"), 1,
                 "differs from the one loaded");
}

Test(compare, a_peer_that_skips_its_updates_fails_the_run)
{
    expect_error(run(FAULTY " --cases hot-train"), 1, "differs from embtier's");
}

Test(compare, a_missing_peer_is_skipped_unless_it_was_named)
{
    const json_t *report = json_of(run(FAULTY " --cases hot-lookup,load"));
    cr_expect_eq(json_array_size(json_object_get(report, "cases")), 1);
    cr_expect_str_eq(text_of(item(report, "skipped", 0), "name"), "load");
    expect_error(run(FAULTY " --peers libcuckoo,rocksdb"), 1, "librocksdb-dev");
}

Test(compare, alone_needs_no_peer_and_claims_no_ratio)
{
    const json_t *report = item(json_of(run(FAULTY " --cases hot-limit --alone")), "cases", 0);
    cr_expect(json_is_null(json_object_get(report, "ratio")));
    cr_expect_gt(real_of(json_object_get(item(report, "runs", 0), "embtier"), "rate"), 0);
}

Test(compare, bad_lists_are_usage_errors)
{
    expect_error(run("tierbench compare --cases hot-lookup,hot"), 2, "'hot' is not one of");
    expect_error(run("tierbench compare --peers lmdb"), 2, "rocksdb");
    expect_error(run("tierbench compare --peers fio --cases load"), 2, "none of those cases");
    expect_error(run("tierbench compare --threads 1,,2"), 2, "--threads");
    expect_error(run("tierbench costs --cases speed"), 2, "latency");
}

static double figure(const json_t *report, size_t index, const char *name)
{
    const json_t *figures = json_object_get(item(report, "cases", index), "figures");
    return real_of(json_object_get(figures, name), "value");
}

Test(compare, costs_gives_figures_that_could_be_true)
{
    const struct outcome *outcome =
        run("tierbench costs --keys 10000 --dim 16 --batch 128 --rounds 1 --passes 3 --json "
            "--seconds 1.5 --clients 20");
    if (strstr(outcome->err, "no direct I/O")) cr_skip_test("%s", outcome->err);
    const json_t *report = json_of(outcome);
    for (size_t i = 0; i < 2; i++) {
        cr_expect_geq(figure(report, i, "dirty_over_live"), 3);
        cr_expect_gt(figure(report, i, "disk_over_live_worst"), 1);
        cr_expect_gt(figure(report, i, "written_over_dirty"), 1);
    }
    cr_expect_gt(figure(report, 2, "commit_ratio"), 0);
    cr_expect_gt(figure(report, 3, "index_bytes_per_key_worst"), 1);
    cr_expect_gt(figure(report, 4, "compacted_segments"), 0);
    cr_expect_gt(figure(report, 4, "p99_ratio"), 0);
    cr_expect_geq(figure(report, 4, "worst_ratio"), figure(report, 4, "p99_ratio"));
    cr_expect_eq(figure(report, 8, "weight_bytes"), 10000 * 16 * 4);
    cr_expect_gt(figure(report, 8, "page_cache_s"), 0);
    cr_expect_gt(figure(report, 7, "commits_seen"), 0);
    cr_expect_geq(figure(report, 7, "p99.9_ms"), figure(report, 7, "p50_ms"));
}
