/* The DRAM budget: what it must hold, what happens when it cannot, and that it is kept. */
#include "rig.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

RIG_SUITE(budget);

/* Returns the size that follows "at least" in the latest error message. */
static uint64_t advised_budget(void)
{
    const char *advice = strstr(embtier_last_error(), "at least ");
    char number[16];
    char unit[8];
    char text[24];
    REQUIRE(advice && sscanf(advice, "at least %15[0-9.] %7[A-Za-z]", number, unit) == 2);
    (void)snprintf(text, sizeof text, "%s%s", number, unit);
    uint64_t bytes;
    OK(embtier_parse_size(text, &bytes));
    return bytes;
}

Test(budget, a_batch_that_does_not_fit_is_refused_with_a_budget_that_works)
{
    const struct {
        uint32_t dim;
        uint64_t max_batch;
    } cases[] = {{512, 1280}, {1, 100000}, {64, 65536}, {EMBTIER_MAX_DIM, 300}, {128, 5000000}};
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        struct model_spec spec = model_spec("users", cases[i / 2].dim, EMBTIER_ADAGRAD);
        spec.max_batch = cases[i / 2].max_batch;
        embtier_store_options options = rig_options();
        if (i % 2) options.path = NULL;
        rig_start(&options);
        REFUSED(mirror_create(&rig, &spec), EMBTIER_FULL, "max_batch");
        rig_case("%s", embtier_last_error());
        options.dram_bytes = advised_budget();
        /* Each of 16 stripes needs space for four standard deviations above its share of the
         * batch. */
        double rows = (double)spec.max_batch + 4 * sqrt(16 * (double)spec.max_batch);
        COMPARE(options.dram_bytes, <, 1.25 * rows * (8 * spec.dim + 64) + 2 * MIB);
        rig_check();
        rig_start(&options);
        rig_create_as(&spec);
    }
}

Test(budget, a_batch_beyond_any_budget_is_refused)
{
    rig_start(NULL);
    struct model_spec spec = model_spec("users", 512, EMBTIER_ADAGRAD);
    for (int shift = 0; shift < 30; shift++) {
        /* The batch's size in bytes may wrap to 0. */
        spec.max_batch = UINT64_MAX / 2 / ((uint64_t)1 << shift) + 1;
        REQUIRE(mirror_create(&rig, &spec) != EMBTIER_OK);
        REQUIRE(strstr(embtier_last_error(), "max_batch"));
    }
}

Test(budget, batches_are_summed_over_tables_at_create_and_at_open)
{
    struct model_spec first = model_spec("first", 512, EMBTIER_SGD);
    struct model_spec second = model_spec("second", 512, EMBTIER_SGD);
    first.max_batch = second.max_batch = 1280;
    embtier_store_options options = rig_options();
    options.dram_bytes = 5 * MIB;
    rig_start(&options);
    rig_create_as(&first);
    REFUSED(mirror_create(&rig, &second), EMBTIER_FULL, "max_batch");
    rig.options.dram_bytes = advised_budget();
    rig_reopen();
    rig_create_as(&second);
    OK(mirror_close(&rig));

    uint64_t digest = tree_of("store").digest;
    options.dram_bytes = MIB;
    REFUSED(try_open(&options), EMBTIER_FULL, "max_batch");
    REQUIRE(tree_of("store").digest == digest);
    options.dram_bytes = advised_budget();
    OK(try_open(&options));
}

Test(budget, an_open_may_override_max_batch_and_a_reader_ignores_it)
{
    struct model_spec spec = model_spec("t", 512, EMBTIER_SGD);
    spec.max_batch = 1280;
    embtier_store_options options = rig_options();
    options.dram_bytes = 8 * MIB;
    rig_start(&options);
    rig_create_as(&spec);
    OK(mirror_close(&rig));
    OK(embtier_close(open_reader("store", MIB)));

    rig.options.dram_bytes = MIB;
    rig.options.max_batch = 0;
    OK(try_open(&rig.options));
    rig.options.max_batch = 1000;
    REFUSED(try_open(&rig.options), EMBTIER_FULL, "max_batch");
    rig.options.max_batch = 50;
    OK(mirror_open(&rig));
    rig_apply("t", keys_run(0, 50));
    rig_apply("t", keys_run(0, 51));
    COMPARE(stats_of(rig.store).oversized_calls, ==, 1);
    rig.options = options;
    rig_reopen();
    rig_check(); /* The stored max_batch has not changed. */
}

Test(budget, dram_for_rows_holds_that_many_rows_and_not_many_more)
{
    const uint32_t dims[] = {1, 24, 300, 64};
    const size_t counts[] = {100000, 20000, 3000, 150000};
    for (size_t i = 0; i < 2 * COUNT_OF(dims); i++) {
        size_t count = counts[i / 2];
        struct model_spec spec = model_spec("t", dims[i / 2], EMBTIER_ADAGRAD);
        embtier_table_options table_options = model_table_options(&spec);
        embtier_store_options options = rig_options();
        options.segment_bytes = 0;
        if (i % 2) options.path = NULL;
        OK(embtier_dram_for_rows(&options, &table_options, count, &options.dram_bytes));
        rig_case("dim %u, %zu rows, %" PRIu64 " bytes", spec.dim, count, options.dram_bytes);
        rig_start(&options);
        embtier_table *table = rig_create_as(&spec);
        struct keys keys = keys_run(0, count + count / 4);
        const float *rows = rig_memory(1000, spec.dim * sizeof *rows);
        embtier_status status = EMBTIER_OK;
        for (size_t at = 0; at < keys.count && status == EMBTIER_OK; at += 250)
            status = embtier_upsert(table, keys.at + at, 250, rows, NULL);
        REQUIRE(status == (options.path ? EMBTIER_OK : EMBTIER_FULL));
        uint64_t cached = tier_of(rig.store, EMBTIER_TIER_DRAM).rows;
        COMPARE(cached, >=, count - count / 50);
        COMPARE(cached, <, keys.count);
    }
}

/* Upserts runs of new keys until one is refused. Returns how many keys went in. */
static size_t fill_memory(const char *name)
{
    const float *rows = rig_random_floats((size_t)100 * 64);
    for (size_t count = 0;; count += 100) {
        embtier_status status = mirror_upsert(&rig, name, keys_run(count, 100).at, 100, rows, NULL);
        if (status == EMBTIER_OK) continue;
        REFUSED(status, EMBTIER_FULL, "dram");
        return count;
    }
}

Test(budget, a_full_memory_only_store_refuses_new_keys_and_changes_nothing)
{
    const uint64_t budgets[] = {MIB, 64 * MIB};
    for (size_t i = 0; i < COUNT_OF(budgets); i++) {
        embtier_store_options options = rig_options();
        options.path = NULL;
        options.dram_bytes = budgets[i];
        rig_start(&options);
        rig_create("t", 64, EMBTIER_ADAGRAD);
        size_t count = fill_memory("t");
        COMPARE(count * 512, >, options.dram_bytes * 7 / 10);

        struct keys half_new = keys_run(count - count / 10, count / 5);
        const float *values = rig_random_floats(half_new.count * 64);
        REFUSED(mirror_apply(&rig, "t", half_new.at, half_new.count, values, NULL), EMBTIER_FULL,
                "dram");
        REFUSED(mirror_upsert(&rig, "t", half_new.at, half_new.count, values, NULL), EMBTIER_FULL,
                "dram");
        rig_apply("t", keys_run(0, count / 4)); /* Existing keys need no more memory. */
        rig_remove("t", keys_run(0, count / 4));
        rig_apply("t", half_new);
        rig_check();
    }
}

Test(budget, memory_that_one_table_gives_up_serves_another)
{
    embtier_store_options options = rig_options();
    options.path = NULL;
    rig_start(&options);
    rig_create("a", 64, EMBTIER_SGD);
    rig_create("b", 64, EMBTIER_SGD);
    rig_create("c", 64, EMBTIER_SGD);
    size_t count = fill_memory("a");
    OK(mirror_drop(&rig, "a"));
    COMPARE(fill_memory("b"), ==, count);
    rig_remove("b", keys_run(0, count));
    COMPARE(fill_memory("c"), >, count * 8 / 10);
    rig_check();
}

/* Each step makes all lookups and then all applies, on the smallest budget that the tables'
 * max_batch allows. */
static void train_reading_once(embtier_policy policy, uint32_t table_count, uint32_t widest,
                               size_t batch)
{
    size_t range = 12 * batch;
    struct model_spec *specs = rig_memory(table_count, sizeof *specs);
    embtier_store_options options = rig_options();
    options.policy = policy;
    options.segment_bytes = 0;
    options.dram_bytes = 1024 * MIB;
    rig_start(&options);
    for (uint32_t i = 0; i < table_count; i++) {
        specs[i] = model_spec("", widest - i, EMBTIER_ADAGRAD);
        (void)snprintf(specs[i].name, sizeof specs[i].name, "t%u", i);
        specs[i].max_batch = batch;
        rig_create_as(&specs[i]);
        rig_upsert(specs[i].name, keys_run(0, range));
    }
    OK(mirror_close(&rig));
    rig.options.dram_bytes = MIB;
    REFUSED(mirror_open(&rig), EMBTIER_FULL, "max_batch");
    rig.options.dram_bytes = advised_budget();
    OK(mirror_open(&rig));

    struct keys *keys = rig_memory(table_count, sizeof *keys);
    for (int step = 0; step < 12; step++) {
        rig_case("policy %d, step %d", policy, step);
        for (uint32_t i = 0; i < table_count; i++) {
            /* A hot set builds up first, which a policy would rather keep than the new rows. */
            keys[i] = keys_random(batch, step < 5 ? batch * 3 / 2 : range);
            rig_lookup(specs[i].name, keys[i]);
        }
        for (uint32_t i = 0; i < table_count; i++) rig_apply(specs[i].name, keys[i]);
        embtier_stats stats = stats_of(rig.store);
        COMPARE(stats.ssd_rows_read, ==, stats.misses);
    }
    COMPARE(stats_of(rig.store).evictions, >, table_count * batch);
}

Test(budget, a_training_step_reads_each_missing_row_once)
{
    rig_seed_hashes(1);
    for (uint32_t policy = 0; policy < list_length(EMBTIER_LIST_POLICIES); policy++)
        train_reading_once((embtier_policy)policy, 1, 48, 4000);
}

Test(budget, a_training_step_over_26_tables_reads_each_missing_row_once)
{
    rig_seed_hashes(61);
    for (uint32_t policy = 0; policy < list_length(EMBTIER_LIST_POLICIES); policy++)
        train_reading_once((embtier_policy)policy, 26, 48, 400);
}

/* With wide rows, free pages lie scattered among multi-page slabs whose rows must all stay
 * cached. */
Test(budget, a_training_step_over_wide_rows_reads_each_missing_row_once)
{
    rig_seed_hashes(1);
    train_reading_once(EMBTIER_POLICY_LFU, 8, 140, 200);
}

static uint64_t peak_resident_bytes(void)
{
    struct rusage usage;
    REQUIRE(getrusage(RUSAGE_SELF, &usage) == 0);
    return (uint64_t)usage.ru_maxrss * KIB;
}

Test(budget, tiny_rows_cannot_push_the_indexes_past_the_bound)
{
#ifdef SANITIZED
    cr_skip_test("a sanitizer's own memory hides the store's");
#endif
    enum { BATCH = 50000, BATCHES = 120 };
    embtier_store_options options = rig_options();
    options.dram_bytes = 64 * MIB;
    options.segment_bytes = 0;
    rig_start(&options);
    embtier_table *table = rig_create("t", 1, EMBTIER_SGD);
    int64_t *keys = rig_memory(BATCH, sizeof *keys);
    const float *rows = rig_random_floats(BATCH);
    struct rng rng = {1};
    for (int batch = 0; batch < BATCHES; batch++) {
        for (size_t i = 0; i < BATCH; i++) keys[i] = (int64_t)rng_next(&rng);
        /* Under LFU an apply evicts, and an upsert bypasses a full cache. */
        OK(batch % 2 ? embtier_apply(table, keys, BATCH, rows, NULL)
                     : embtier_upsert(table, keys, BATCH, rows, NULL));
        uint64_t on_ssd = tier_of(rig.store, EMBTIER_TIER_SSD).rows;
        COMPARE(peak_resident_bytes(), <=, options.dram_bytes + 20 * on_ssd + 64 * MIB);
        COMPARE(stats_of(rig.store).ssd_index_bytes, <=, 20 * on_ssd + MIB);
    }
    COMPARE(stats_of(rig.store).rows, ==, BATCH * BATCHES);
    COMPARE(stats_of(rig.store).evictions, >, BATCH * BATCHES / 4);
    COMPARE(tier_of(rig.store, EMBTIER_TIER_SSD).rows, >, BATCH * BATCHES / 2);
}

Test(budget, a_large_budget_is_touched_only_as_it_fills)
{
    uint64_t before = peak_resident_bytes();
    embtier_store_options options = rig_options();
    options.dram_bytes = 2048 * MIB;
    rig_start(&options);
    rig_create("t", 16, EMBTIER_SGD);
    rig_apply("t", keys_run(0, 1000));
    COMPARE(peak_resident_bytes() - before, <, options.dram_bytes / 8);
}
