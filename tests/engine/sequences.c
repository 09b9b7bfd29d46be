/* Seeded random calls agree with the model, whatever the store's options. */
#include "rig.h"

#include <sys/param.h>

RIG_SUITE(sequences);

enum { CALLS = 80, CALLS_PER_CHECK = 100 };

/* The highest value of each counter that any open of the store reported. */
struct seen {
    uint64_t evictions, rows_read, compacted_rows, pmem_hits, promotions;
};

static struct seen run(const embtier_store_options *options, const struct driver_plan *plan,
                       uint64_t seed, int calls)
{
    struct driver driver = rig_start_driver(options, plan, seed);
    struct seen seen = {0};
    for (int call = 1; call <= rig_length(calls); call++) {
        embtier_status status = driver_step(&driver);
        rig_case("seed %" PRIu64 ", call %d (%s)", seed, call, driver.last);
        OK(status);
        embtier_stats stats = stats_of(rig.store);
        seen.evictions = MAX(seen.evictions, stats.evictions);
        seen.rows_read = MAX(seen.rows_read, stats.ssd_rows_read);
        seen.compacted_rows = MAX(seen.compacted_rows, stats.compacted_rows);
        if (options->dram_bytes)
            COMPARE(tier_of(rig.store, EMBTIER_TIER_DRAM).bytes, <=, options->dram_bytes);
        if (options->pmem_bytes) {
            embtier_tier_stats pmem = tier_of(rig.store, EMBTIER_TIER_PMEM);
            COMPARE(pmem.bytes, <=, options->pmem_bytes);
            seen.pmem_hits = MAX(seen.pmem_hits, pmem.hits);
            seen.promotions = MAX(seen.promotions, pmem.promotions);
        }
        if (call % CALLS_PER_CHECK == 0) rig_check();
    }
    driver_stop(&driver);
    rig_check();
    OK(mirror_check_versions(&rig));
    REQUIRE(!options->pmem_bytes || seen.pmem_hits);
    REQUIRE(!options->pmem_bytes || !options->dram_bytes || seen.promotions);
    return seen;
}

static void run_on_disk(const embtier_store_options *options, const struct driver_plan *plan,
                        uint64_t seed, int calls)
{
    struct seen seen = run(options, plan, seed, calls);
    OK(mirror_compact(&rig));
    COMPARE(seen.evictions, >, 0);
    COMPARE(seen.rows_read, >, 0);
    COMPARE(seen.compacted_rows + stats_of(rig.store).compacted_rows, >, 0);
    OK(mirror_close(&rig));
    require_store_holds("store", rig.committed);
}

static void run_each_policy(embtier_io_path io_path, const char *io_name, bool background)
{
    struct driver_plan plan = driver_default_plan();
    embtier_store_options options = rig_options();
    options.io_path = io_path;
    options.background = background;
    if (try_open(&options) == EMBTIER_UNSUPPORTED) cr_skip_test("%s", embtier_last_error());
    for (uint32_t policy = 0; policy < list_length(EMBTIER_LIST_POLICIES); policy++) {
        options.policy = (embtier_policy)policy;
        options.threads = 1 + (policy + io_path + background) % 3;
        rig_start(&options);
        embtier_stats stats = stats_of(rig.store);
        cr_assert_str_eq(stats.policy, embtier_names(EMBTIER_LIST_POLICIES)[policy]);
        cr_assert_str_eq(stats.io_path, io_name);
        COMPARE(stats.threads, ==, options.threads);
        run_on_disk(&options, &plan, 100 * io_path + 10 * background + policy, CALLS);
    }
}

Test(sequences, each_policy_on_io_uring)
{
    run_each_policy(EMBTIER_IO_URING, "io_uring", true);
}

Test(sequences, each_policy_on_io_uring_with_no_background_thread)
{
    run_each_policy(EMBTIER_IO_URING, "io_uring", false);
}

Test(sequences, each_policy_on_pread)
{
    run_each_policy(EMBTIER_IO_PREAD, "pread", true);
}

Test(sequences, each_policy_on_pread_with_no_background_thread)
{
    run_each_policy(EMBTIER_IO_PREAD, "pread", false);
}

Test(sequences, each_simd_path_that_this_cpu_has)
{
    const char *const names[] = {"auto", "scalar", "avx2", "avx512", "neon"};
    struct driver_plan plan = driver_default_plan();
    embtier_store_options options = rig_options();
    int refused = 0;
    for (int path = EMBTIER_SIMD_SCALAR; path <= EMBTIER_SIMD_NEON; path++) {
        options.simd_path = (embtier_simd_path)path;
        mirror_free(&rig);
        if (path != EMBTIER_SIMD_SCALAR && try_open(&options) == EMBTIER_UNSUPPORTED) {
            refused++;
            continue;
        }
        rig_start(&options);
        cr_assert_str_eq(stats_of(rig.store).simd_path, names[path]);
        run_on_disk(&options, &plan, 1, CALLS / 2);
    }
    COMPARE(refused, >, 0); /* No CPU has both AVX2 and NEON. */
}

Test(sequences, budgets_that_are_not_round)
{
    const uint64_t budgets[] = {MIB + 1, 2500000, 7 * MIB - 4097};
    struct driver_plan plan = driver_default_plan();
    embtier_store_options options = rig_options();
    options.segment_bytes = 300001;
    plan.odds[DRIVER_DROP] = plan.odds[DRIVER_REOPEN] = plan.odds[DRIVER_ABANDON] = 0;
    for (size_t i = 0; i < COUNT_OF(budgets); i++) {
        options.dram_bytes = budgets[i];
        plan.key_range = budgets[i] / 150;
        run_on_disk(&options, &plan, 10 + i, CALLS / 2);
    }
}

Test(sequences, eight_tables_from_one_float_to_rows_wider_than_a_page)
{
    struct driver_plan plan = driver_default_plan();
    const uint32_t dims[] = {600, 1, 2, 16, 17, 128, 5, 1100};
    memcpy(plan.dims, dims, sizeof dims);
    plan.key_range = 1000;
    plan.max_keys = 250;
    plan.odds[DRIVER_DROP] = 4;
    embtier_store_options options = rig_options();
    options.segment_bytes = 64 * KIB;
    run_on_disk(&options, &plan, 20, 2 * CALLS);
}

Test(sequences, many_small_calls_and_commits)
{
    struct driver_plan plan = driver_default_plan();
    plan.key_range = 3000;
    plan.max_keys = 12;
    plan.dims[0] = 200;
    embtier_store_options options = rig_options();
    options.segment_bytes = 0;
    run_on_disk(&options, &plan, 30, 4 * CALLS);
}

Test(sequences, compaction_runs_unasked)
{
    struct driver_plan plan = driver_default_plan();
    plan.odds[DRIVER_COMPACT] = plan.odds[DRIVER_DROP] = plan.odds[DRIVER_ABANDON] = 0;
    plan.odds[DRIVER_ROLLBACK] = 0;
    embtier_store_options options = rig_options();
    for (int background = 0; background < 2; background++) {
        options.background = background;
        COMPARE(run(&options, &plan, 40 + background, 2 * CALLS).compacted_rows, >, 0);
    }
}

static struct driver_plan plan_of_large_batches(void)
{
    struct driver_plan plan = driver_default_plan();
    plan.max_keys = 20000;
    plan.key_range = 60000;
    plan.dims[0] = 8;
    plan.dims[2] = 20;
    plan.odds[DRIVER_DROP] = plan.odds[DRIVER_CREATE] = 0;
    return plan;
}

Test(sequences, large_batches_on_each_thread_count)
{
    const uint32_t threads[] = {1, 3, 8};
    struct driver_plan plan = plan_of_large_batches();
    embtier_store_options options = rig_options();
    options.dram_bytes = 2 * MIB;
    options.segment_bytes = MIB;
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        options.threads = threads[i];
        options.policy = (embtier_policy)i;
        run_on_disk(&options, &plan, 50 + i, 16);
    }
}

Test(sequences, large_batches_on_a_budget_of_several_stripes)
{
    struct driver_plan plan = plan_of_large_batches();
    plan.dims[0] = 192;
    embtier_store_options options = rig_options();
    options.dram_bytes = 32 * MIB;
    options.segment_bytes = 4 * MIB;
    options.threads = 4;
    run_on_disk(&options, &plan, 60, 24);
}

Test(sequences, memory_alone)
{
    struct driver_plan plans[] = {driver_default_plan(), plan_of_large_batches()};
    embtier_store_options options = rig_options();
    options.path = NULL;
    for (size_t i = 0; i < COUNT_OF(plans); i++) {
        plans[i].odds[DRIVER_REOPEN] = plans[i].odds[DRIVER_ABANDON] = 0;
        options.dram_bytes = (i ? 256 : 16) * MIB;
        COMPARE(run(&options, &plans[i], 70 + i, i ? 24 : 2 * CALLS).evictions, ==, 0);
        cr_assert_str_eq(stats_of(rig.store).io_path, "none");
        COMPARE(tree_of(".").files, ==, 0);
    }
}

static void run_with_pmem(embtier_pmem_kind kind)
{
    struct driver_plan plan = driver_default_plan();
    plan.key_range *= 2;
    /* Each policy runs with DRAM above the PMEM. One more turn runs with no DRAM. */
    uint32_t policies = list_length(EMBTIER_LIST_POLICIES);
    for (uint32_t turn = 0; turn <= policies; turn++) {
        bool has_dram = turn < policies;
        embtier_store_options options = rig_pmem_options(kind, has_dram ? MIB : 0, MIB);
        options.policy = has_dram ? (embtier_policy)turn : EMBTIER_POLICY_LFU;
        options.threads = 1 + turn % 3;
        run_on_disk(&options, &plan, 200 + 10 * kind + turn, CALLS);
    }
    plan.odds[DRIVER_REOPEN] = plan.odds[DRIVER_ABANDON] = 0;
    for (uint64_t dram = 0; dram < 2; dram++) {
        embtier_store_options options = rig_pmem_options(kind, dram * MIB, 32 * MIB);
        options.path = NULL;
        COMPARE(run(&options, &plan, 220 + 10 * kind + dram, CALLS).evictions, ==, 0);
    }
}

Test(sequences, each_set_of_tiers_with_memkind)
{
    run_with_pmem(EMBTIER_PMEM_MEMKIND);
}

Test(sequences, each_set_of_tiers_with_libpmem)
{
    run_with_pmem(EMBTIER_PMEM_LIBPMEM);
}

Test(sequences, tables_of_many_widths_over_dram_and_pmem)
{
    struct driver_plan plan = driver_default_plan();
    const uint32_t dims[] = {600, 1, 2, 16, 17, 128, 5, 1100};
    memcpy(plan.dims, dims, sizeof dims);
    plan.key_range = 1500;
    plan.max_keys = 500;
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_LIBPMEM, MIB + 12345, 2500000);
    run_on_disk(&options, &plan, 240, 2 * CALLS);
}

Test(sequences, the_log_alone)
{
    struct driver_plan plan = driver_default_plan();
    embtier_store_options options = rig_options();
    options.dram_bytes = 0;
    COMPARE(run(&options, &plan, 250, CALLS).rows_read, >, 0);
}

Test(sequences, each_open_may_have_other_options)
{
    struct driver_plan plan = driver_default_plan();
    plan.odds[DRIVER_REOPEN] = plan.odds[DRIVER_ABANDON] = 8;
    struct driver driver = rig_start_driver(NULL, &plan, 80);
    struct rng rng = {80};
    for (int call = 1; call <= rig_length(3 * CALLS); call++) {
        rig.options.dram_bytes = MIB << (3 * rng_below(&rng, 4));
        rig.options.segment_bytes = (64 * KIB) << rng_below(&rng, 5);
        rig.options.policy = (embtier_policy)rng_below(&rng, list_length(EMBTIER_LIST_POLICIES));
        rig.options.threads = 1 + (uint32_t)rng_below(&rng, 4);
        rig.options.io_path = rng_one_in(&rng, 2) ? EMBTIER_IO_AUTO : EMBTIER_IO_PREAD;
        rig.options.simd_path = rng_one_in(&rng, 2) ? EMBTIER_SIMD_AUTO : EMBTIER_SIMD_SCALAR;
        rig.options.background = rng_one_in(&rng, 2);
        /* The PMEM size is fixed, so an open often finds a file whose rows changed while the tier
         * was off. */
        bool has_pmem = rng_one_in(&rng, 2);
        rig.options.pmem_bytes = has_pmem ? 8 * MIB : 0;
        rig.options.pmem_path = has_pmem ? "." : NULL;
        rig.options.pmem_kind = has_pmem ? EMBTIER_PMEM_LIBPMEM : EMBTIER_PMEM_MEMKIND;
        rig.options.hot_set_path = rng_one_in(&rng, 2) ? "hot" : NULL;
        embtier_status status = driver_step(&driver);
        rig_case("call %d (%s)", call, driver.last);
        OK(status);
    }
    driver_stop(&driver);
    rig_check();
}

Test(sequences, the_comparison_notices_each_kind_of_difference)
{
    rig_start(NULL);
    rig_create("t", 4, EMBTIER_ADAGRAD);
    rig_apply("t", keys_run(0, 100));
    rig_commit("meta");
    const int64_t key = driver_key(50);
    for (int kind = 0; kind < 8; kind++) {
        struct model *other = model_clone(rig.live);
        struct model_table *table = other->tables[0];
        const struct model_row *row = model_get(table, key);
        float values[8];
        memcpy(values, row->values, sizeof values);
        values[3] += kind == 1 ? 1e-6F : 0;
        values[7] += kind == 2 ? 1e-6F : 0;
        uint32_t count = row->count + (kind == 3);
        uint64_t timestamp = row->timestamp + (kind == 4);
        embtier_call_options state = {
            .slots = values + 4, .counts = &count, .timestamps = &timestamp};
        model_remove(table, &key, 1);
        model_upsert(table, &(int64_t){key + (kind == 5)}, 1, values, &state);
        table->step += kind == 6;
        if (kind == 7) model_set_meta(other, "mete", 4);
        rig_case("kind %d", kind);
        COMPARE(model_compare(other, rig.store) != NULL, ==, kind != 0);
        model_free(other);
    }
}
