/* With a GPU tier, calls agree with the model bit for bit. These tests run on the simulated GPU,
 * and unchanged on a real one. */
#include "device_arrays.h"
#include "tiers/ssd/format/packed.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

RIG_SUITE(gpu);

static embtier_tier_stats gpu_stats(void)
{
    return tier_of(rig.store, EMBTIER_TIER_GPU);
}

static void start(void)
{
    embtier_store_options options = gpu_options();
    rig_start(&options);
}

static void train(const char *name, struct keys keys)
{
    rig_lookup(name, keys);
    rig_apply(name, keys);
}

/* Starts a table whose rows are all on the GPU, and newer there than on the host. */
static void start_dirty(uint32_t dim, embtier_optimizer_kind kind, size_t rows)
{
    start();
    rig_create("t", dim, kind);
    rig_upsert("t", keys_run(0, rows));
    rig_commit("before");
    train("t", keys_run(0, rows));
    COMPARE(gpu_stats().rows, ==, rows);
    COMPARE(stats_of(rig.store).dirty_bytes, ==,
            rows * 4 * (dim + model_find(rig.live, "t")->slot_floats));
}

Test(gpu, a_tag_takes_the_dirty_rows_and_a_rollback_leaves_none_behind)
{
    for (int commits = 0; commits < 2; commits++) {
        embtier_tag_options options;
        embtier_tag_options_init(&options, sizeof options);
        options.commit = commits;
        start_dirty(16, EMBTIER_ADAGRAD, 300);
        rig_create("other", 8, EMBTIER_SGD);
        OK(mirror_tag(&rig, "v", &options));
        train("t", keys_run(100, 300));
        train("other", keys_run(0, 100));
        OK(mirror_rollback(&rig, "v", commits ? (const char *[]){"t"} : NULL, commits));
        rig_lookup("t", keys_run(0, 400));
        rig_check();
        rig_abandon_and_open();
        rig_check();
        OK(mirror_check_versions(&rig));
    }
}

/* ---- Random calls ---- */

static void run(const embtier_store_options *options, const struct driver_plan *plan, uint64_t seed,
                int calls)
{
    struct driver driver = rig_start_driver(options, plan, seed);
    bool packed = false, hit = false, demoted = false, served_below = false;
    for (int call = 1; call <= rig_length(calls); call++) {
        device_arrays = call % 3;
        embtier_status status = driver_step(&driver);
        rig_case("seed %" PRIu64 ", call %d (%s)", seed, call, driver.last);
        OK(status);
        embtier_tier_stats gpu = gpu_stats();
        embtier_stats stats = stats_of(rig.store);
        uint64_t hits = gpu.hits + stats.absent;
        for (embtier_tier tier = 0; tier < EMBTIER_TIER_GPU; tier++) {
            embtier_tier_stats host = {0};
            embtier_get_tier_stats(rig.store, tier, &host, sizeof host);
            hits += host.hits;
            served_below |= host.hits && tier == (options->pmem_bytes ? EMBTIER_TIER_PMEM
                                                  : options->path     ? EMBTIER_TIER_SSD
                                                                      : EMBTIER_TIER_DRAM);
        }
        COMPARE(hits, ==, stats.lookups);
        COMPARE(gpu.bytes, <=, options->gpu_bytes);
        packed |= stats.packed_rows > 0;
        hit |= gpu.hits > 0;
        demoted |= gpu.demotions > 0;
    }
    driver_stop(&driver);
    device_arrays = false;
    rig_check();
    OK(mirror_check_versions(&rig));
    REQUIRE(hit && demoted && served_below && packed == (plan->odds[DRIVER_PACK] > 0));
    OK(mirror_close(&rig));
    if (options->path) require_store_holds("store", rig.committed);
}

/* This plan has more lookups than the default, since only lookups fill the GPU's cache. */
static struct driver_plan plan_of_training(void)
{
    struct driver_plan plan = driver_default_plan();
    plan.odds[DRIVER_TRAIN] = 120;
    plan.odds[DRIVER_CHECK_VERSIONS] =
        0; /* A version opens with no GPU, so it takes no device arrays. */
    plan.max_keys = 1000;
    return plan;
}

Test(gpu, random_calls_over_all_four_tiers_under_each_policy)
{
    struct driver_plan plan = plan_of_training();
    for (uint32_t policy = 0; policy < list_length(EMBTIER_LIST_POLICIES); policy++) {
        embtier_store_options options = rig_pmem_options((embtier_pmem_kind)(policy % 2), MIB, MIB);
        options.gpu_bytes = gpu_options().gpu_bytes;
        options.policy = (embtier_policy)policy;
        options.background = policy != 1;
        plan.key_range = 12000;
        run(&options, &plan, 300 + policy, 70);
    }
}

Test(gpu, random_calls_over_the_log_alone_and_over_dram_alone)
{
    struct driver_plan plan = plan_of_training();
    embtier_store_options options = gpu_options();
    options.dram_bytes = 0;
    run(&options, &plan, 310, 50);
    options.path = NULL;
    options.dram_bytes = 32 * MIB;
    plan.odds[DRIVER_REOPEN] = plan.odds[DRIVER_ABANDON] = 0;
    run(&options, &plan, 311, 50);
}

Test(gpu, random_calls_over_packed_tables)
{
    struct driver_plan plan = plan_of_training();
    embtier_store_options options = gpu_options();
    plan.odds[DRIVER_LOAD] = plan.odds[DRIVER_PACK] = 12;
    options.pack_above_rows = 1000;
    packed_fingerprints_per_key = 2;
    run(&options, &plan, 315, 120);
}

Test(gpu, random_calls_on_few_keys_of_many_widths)
{
    struct driver_plan plan = plan_of_training();
    const uint32_t dims[] = {600, 1, 2, 16, 17, 128, 5, 130};
    memcpy(plan.dims, dims, sizeof dims);
    plan.key_range = 500;
    plan.max_keys = 250;
    plan.odds[DRIVER_DROP] = 8;
    embtier_store_options options = gpu_options();
    run(&options, &plan, 320, 250);
}

/* ---- Chosen calls ---- */

Test(gpu, each_optimizer_and_row_type_steps_on_the_device)
{
    start();
    device_arrays = true;
    for (unsigned kind = 0; kind < list_length(EMBTIER_LIST_OPTIMIZERS); kind++) {
        for (int type = 0; type < 2 * (EMBTIER_BFLOAT16 + 1); type++) {
            rig_case("optimizer %u, row type %d, width %d", kind, type / 2, type % 2);
            /* Rows of 40 weights are stepped as quads, and those of 37 by columns. */
            struct model_spec spec =
                model_spec("t", type % 2 ? 37 : 40, (embtier_optimizer_kind)kind);
            spec.row_type = (embtier_row_type)(type / 2);
            rig_create_as(&spec);
            struct keys keys = keys_random(60, 30);
            rig_apply("t", keys);
            rig_lookup("t", keys);
            uint64_t hits = gpu_stats().hits;
            for (int step = 0; step < 3; step++) {
                struct model_feature feature = rig_feature("t", keys, step);
                feature.options.combiner = (embtier_combiner)step;
                if (step == 2) feature.options.clip_norm = feature.options.clip_value = 0.9;
                if (step > 0) feature.options.max_norm = 0.03 / step;
                OK(mirror_apply_many(&rig, &feature, 1));
                rig_lookup("t", keys);
            }
            COMPARE(gpu_stats().hits - hits, ==, 3 * keys.count);
            rig_check();
            OK(mirror_drop(&rig, "t"));
        }
    }
}

Test(gpu, a_table_prunes_itself_by_the_timestamps_on_the_device)
{
    start();
    struct model_spec spec = model_spec("t", 8, EMBTIER_ADAGRAD);
    spec.max_rows = 100;
    spec.expire_after = 6;
    rig_create_as(&spec);
    for (int step = 0; step < 40; step++) {
        struct keys keys = keys_random(step < 20 ? 40 : 10, 150);
        rig_lookup("t", keys);
        rig_apply("t", keys);
        rig_lookup("t", keys_run(0, 150));
    }
    COMPARE(stats_of(rig.store).pruned_rows, >, 100);
    rig_check();
}

Test(gpu, odd_widths_are_exact_to_the_last_element)
{
    const uint32_t dims[] = {1, 3, 17, 1025, 2049};
    for (size_t i = 0; i < COUNT_OF(dims); i++) {
        start();
        device_arrays = i % 2 == 0;
        rig_create("t", dims[i], EMBTIER_ADAGRAD);
        size_t count = dims[i] > 1000 ? 150 : 5000;
        for (int step = 0; step < 4; step++) train("t", keys_random(count, count));
        COMPARE(gpu_stats().hits, >, 0);
        rig_reopen();
        rig_check();
    }
}

/* A 128-bit access to such an array would fault on a card, and UBSan reports it on the simulator.
 */
Test(gpu, odd_widths_of_a_matrix_leave_whole_quads_unaligned)
{
    enum { DIM = 8, KEYS = 100, FLOATS = 3 + KEYS * (DIM + 4) };
    start_dirty(DIM, EMBTIER_ADAM, KEYS);
    struct keys keys = keys_run(0, KEYS);
    /* These make one short run and one long run of gradients. */
    for (size_t i = 20; i < KEYS; i++) keys.at[i] = keys.at[i < 25];
    for (size_t shift = 0; shift < 4; shift++) {
        size_t stride = shift ? DIM + 4 : DIM + 1;
        rig_case("%zu floats in, at a stride of %zu", shift, stride);
        float *matrix = rig_random_floats(FLOATS), rows[KEYS * DIM];
        float *on_device = device_copy(matrix, FLOATS * sizeof *matrix);
        const int64_t *device_keys = device_copy(keys.at, KEYS * sizeof *keys.at);
        embtier_call_options options = call_options();
        for (size_t i = 0; i < KEYS; i++)
            memcpy(&rows[i * DIM], &matrix[shift + i * stride], sizeof(float[DIM]));
        REQUIRE(!model_apply(model_find(rig.live, "t"), keys.at, KEYS, rows, &options));
        options.memory = EMBTIER_MEMORY_DEVICE;
        options.stream = device_stream();
        options.row_stride = stride;
        OK(embtier_apply(rig_table("t"), device_keys, KEYS, on_device + shift, &options));
        OK(embtier_lookup(rig_table("t"), device_keys, KEYS, on_device + shift, &options));
        device_read(matrix, on_device, FLOATS * sizeof *matrix);
        device_release();
        OK(embtier_lookup(rig_table("t"), keys.at, KEYS, rows, NULL));
        for (size_t i = 0; i < KEYS; i++)
            cr_assert_arr_eq(&rows[i * DIM], &matrix[shift + i * stride], sizeof(float[DIM]));
    }
    rig_check();
}

Test(gpu, a_batch_above_the_cache_with_the_next_one_prefetched)
{
    start();
    device_arrays = true;
    rig_create("t", 64, EMBTIER_ADAM);
    struct keys next = keys_random(5000, 8000);
    for (int step = 0; step < 6; step++) {
        struct keys keys = next;
        next = keys_random(5000, 8000);
        rig_lookup("t", keys);
        rig_prefetch("t", next);
        rig_apply("t", keys);
    }
    COMPARE(gpu_stats().rows, <, 1400);
    COMPARE(gpu_stats().hits, >, 0);
    rig_check();
}

Test(gpu, rows_that_lose_a_set_conflict_are_served_and_trained)
{
    start();
    rig_create("t", 64, EMBTIER_SGD);
    /* There are nearly as many rows as slots, so some sets overflow while others have free
     * slots. */
    enum { SLOTS = MIB / 8 * 7 / (32 * (33 + 256)) * 32, ROWS = SLOTS * 19 / 20 };
    rig_upsert("t", keys_run(0, ROWS));
    for (int step = 0; step < 3; step++) train("t", keys_run(0, ROWS));
    COMPARE(gpu_stats().rows, <, ROWS);
    COMPARE(gpu_stats().rows, >, ROWS * 0.9);
    COMPARE(gpu_stats().hits, ==, 2 * gpu_stats().rows);
    rig_check();
}

Test(gpu, one_key_repeated_50000_times_is_summed_in_order)
{
    start();
    device_arrays = true;
    rig_create("t", 20, EMBTIER_ADAGRAD);
    struct keys keys = keys_random(51000, 12);
    for (size_t i = 0; i < keys.count; i++)
        if (i % 51) keys.at[i] = 900;
    /* The keys are absent here, miss in the next lookup, and are cached after it. */
    train("t", keys);
    rig_lookup("t", keys);
    struct model_feature feature = rig_feature("t", keys, 3);
    feature.options.combiner = EMBTIER_SQRTN;
    OK(mirror_gradient_norm(&rig, &feature, 1));
    OK(mirror_apply_many(&rig, &feature, 1));
    rig_check();
}

Test(gpu, a_commit_holds_the_dirty_rows_and_leaves_them_cached)
{
    start_dirty(16, EMBTIER_ADAM, 500);
    rig_commit("dirty");
    COMPARE(gpu_stats().rows, ==, 500);
    require_store_holds("store", rig.live);
    rig_apply("t", keys_run(0, 300));
    rig_abandon_and_open();
    rig_check();
}

Test(gpu, upsert_remove_and_insert_reach_dirty_rows)
{
    for (int device = 0; device < 2; device++) {
        start_dirty(16, EMBTIER_ADAGRAD, 500);
        device_arrays = device;
        rig_upsert("t", keys_random(200, 100));
        rig_remove("t", keys_run(100, 100));
        struct keys keys = keys_run(150, 100);
        OK(mirror_insert(&rig, "t", keys.at, keys.count, rig_random_floats(keys.count * 16), NULL));
        COMPARE(gpu_stats().rows, >=, 300);
        train("t", keys_run(0, 600));
        rig_reopen();
        rig_check();
    }
}

Test(gpu, pruning_goes_by_the_counts_stamps_and_weights_on_the_device)
{
    for (int way = 0; way < 4; way++) {
        start_dirty(4, EMBTIER_SGD, 500);
        rig_apply("t", keys_every(1, 100, 5));
        OK(way < 2    ? mirror_restrict(&rig, "t", 100, (embtier_ranking)way)
           : way == 2 ? mirror_expire(&rig, "t", 0)
                      : mirror_remove_small(&rig, "t", 1));
        COMPARE(stats_of(rig.store).rows, <, 450);
        rig_lookup("t", keys_run(0, 500));
        rig_check();
    }
}

Test(gpu, readers_and_deltas_replace_the_cached_rows_that_changed)
{
    start_dirty(8, EMBTIER_SGD, 500);
    OK(mirror_snapshot(&rig, "base"));
    OK(embtier_restore("base", "copy"));
    embtier_store_options options = gpu_options();
    embtier_store *reader, *copy;
    options.path = "copy";
    OK(embtier_open(&options, &copy));
    options.path = "store";
    options.readonly = true;
    OK(embtier_open(&options, &reader));
    SAME(rig.live, reader);
    SAME(rig.live, copy);

    rig_apply("t", keys_run(0, 100));
    rig_remove("t", keys_run(100, 50));
    OK(mirror_export_delta(&rig, "delta", "base"));
    OK(embtier_refresh(reader));
    OK(embtier_apply_delta(copy, "delta"));
    COMPARE(tier_of(reader, EMBTIER_TIER_GPU).rows, ==, 350);
    for (embtier_store *store = reader; store; store = store == reader ? copy : NULL) {
        rows_read_by_lookup(store, "t", keys_run(0, 500));
        SAME(rig.live, store);
    }
    OK(embtier_close(reader));
    OK(embtier_close(copy));
}

Test(gpu, a_prefetch_reads_rows_once_and_brings_them_to_the_device)
{
    for (uint32_t dim = 16; dim <= 512; dim *= 32) { /* The second batch is larger than DRAM. */
        embtier_store_options options = gpu_options();
        options.gpu_bytes = 8 * MIB;
        rig_start(&options);
        rig_create("t", dim, EMBTIER_SGD);
        rig_upsert("t", keys_run(0, 1000));
        rig_reopen();
        rig_prefetch("t", keys_run(0, 1000));
        for (int waits = 0; gpu_stats().rows < 1000 && waits < 30000; waits++)
            nanosleep(&(struct timespec){0, 1000000}, NULL);
        rig_lookup("t", keys_run(0, 1000));
        COMPARE(gpu_stats().hits, ==, 1000);
        COMPARE(stats_of(rig.store).ssd_rows_read, ==, 1000);
        COMPARE(stats_of(rig.store).prefetched_rows, ==, 1000);
    }
}

/* ---- Policies and the budget ---- */

static double hit_share(const char *name, struct keys keys)
{
    uint64_t before = gpu_stats().hits;
    rig_lookup(name, keys);
    return (double)(gpu_stats().hits - before) / (double)keys.count;
}

Test(gpu, each_policy_keeps_its_own_rows_through_a_scan)
{
    for (uint32_t policy = 0; policy < list_length(EMBTIER_LIST_POLICIES); policy++) {
        rig_case("policy %u", policy);
        embtier_store_options options = gpu_options();
        options.policy = (embtier_policy)policy;
        rig_start(&options);
        rig_create("t", 64, EMBTIER_SGD); /* The GPU has 3,168 slots for it. */
        rig_upsert("t", keys_run(0, 13000));
        struct keys often = keys_run(0, 300), written = keys_run(300, 300);
        for (int i = 0; i < 10; i++) rig_lookup("t", often);
        train("t", written);
        for (size_t first = 1000; first < 13000; first += 300)
            rig_lookup("t", keys_run(first, 300));
        COMPARE(hit_share("t", keys_run(11200, 300)), >, 0.95);
        COMPARE(hit_share("t", often) > 0.5, ==, policy == EMBTIER_POLICY_LFU);
        COMPARE(hit_share("t", written) > 0.5, ==, policy == EMBTIER_POLICY_TIMESTAMP);
    }
}

Test(gpu, the_budget_follows_the_tables_traffic)
{
    start();
    const char *const names[] = {"first", "second"};
    rig_create("small", 4, EMBTIER_SGD);
    rig_upsert("small", keys_run(0, 50));
    for (size_t t = 0; t < 2; t++) {
        rig_create(names[t], 64, EMBTIER_SGD);
        rig_upsert(names[t], keys_run(0, 4000));
    }
    /* Either table's hot rows fit the whole budget, but not half of it. */
    for (size_t t = 0; t < 2; t++) {
        for (size_t step = 0; step < (t ? 100 : 5); step++) {
            rig_lookup("small", keys_run(0, 50));
            rig_lookup(names[t], keys_run(0, 2200));
        }
        train(names[t], keys_run(0, 2200));
        COMPARE(hit_share(names[t], keys_run(0, 2200)), >, 0.9);
        COMPARE(hit_share("small", keys_run(0, 50)), ==, 1);
    }
    rig_check();
}

Test(gpu, caches_keep_their_rows_as_they_grow_and_move)
{
    embtier_store_options options = gpu_options();
    options.gpu_bytes = 16 * MIB;
    rig_start(&options);
    const char *const names[] = {"a", "b"};
    for (size_t t = 0; t < 2; t++) rig_create(names[t], 100 >> t, EMBTIER_SGD);
    for (size_t rows = 20; rows <= 2560; rows *= 2) {
        for (size_t t = 0; t < 2; t++) {
            rig_case("%zu rows of table %s", rows, names[t]);
            rig_upsert(names[t], keys_run(rows / 2, rows / 2));
            uint64_t hits = gpu_stats().hits;
            rig_lookup(names[t], keys_run(10, rows - 10));
            /* A few rows find their set full. A cache that started anew would have no hits. */
            COMPARE(gpu_stats().hits - hits, >=, 0.75 * ((double)rows / 2 - 10));
            rig_apply(names[t], keys_run(10, 10));
        }
    }
    COMPARE(gpu_stats().bytes, >, 2 * MIB);
    rig_check();
}

Test(gpu, one_call_gives_each_table_its_norm_as_on_the_host)
{
    const float gradients[] = {3, 4, 12, INFINITY};
    const int64_t keys[] = {1, 2, 3, 4};
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        embtier_store_options options = on_gpu ? gpu_options() : rig_options();
        rig_start(&options);
        const char *const names[] = {"b", "a", "b", "c"};
        embtier_feature features[4];
        for (size_t f = 1; f < 4; f++) rig_create(names[f], 1, EMBTIER_SGD);
        for (size_t f = 0; f < 4; f++)
            features[f] = (embtier_feature){sizeof *features, rig_table(names[f]), &keys[f], 1,
                                            .gradients = &gradients[f == 1   ? 2
                                                                    : f == 2 ? 1
                                                                             : f]};
        double norms[4];
        OK(embtier_table_gradient_norms(rig.store, features, 4, norms));
        cr_expect_arr_eq(norms, ((double[]){5, 12, 5, INFINITY}), sizeof norms);
    }
}

Test(gpu, a_table_of_few_rows_and_many_ids_leaves_the_others_their_cache)
{
    start();
    rig_create("few", 64, EMBTIER_SGD);
    rig_create("many", 64, EMBTIER_SGD);
    rig_upsert("few", keys_run(0, 10));
    rig_upsert("many", keys_run(0, 20000));
    for (int step = 0; step < 20; step++) {
        rig_lookup("few", keys_random(1200, step % 2 ? 10 : 1000000));
        COMPARE(hit_share("many", keys_run(0, 1200)), ==, step > 0);
    }
}

Test(gpu, the_hot_set_has_the_rows_that_hit_on_the_device)
{
    embtier_store_options options = gpu_options();
    options.hot_set_path = "hot";
    options.background = false;
    options.policy = EMBTIER_POLICY_LRU;
    rig_start(&options);
    rig_create("t", 64, EMBTIER_SGD);
    rig_upsert("t", keys_run(0, 13000));
    for (size_t first = 1000; first < 13000; first += 500) {
        rig_lookup("t", keys_run(0, 300));
        rig_lookup("t", keys_run(first, 500));
    }
    rig_reopen();
    COMPARE(rows_read_by_lookup(rig.store, "t", keys_run(0, 300)), ==, 0);
}

Test(gpu, a_batch_must_fit_the_gpu_and_not_dram)
{
    start();
    struct model_spec spec = model_spec("users", 512, EMBTIER_ADAGRAD);
    spec.max_batch = 1280;
    REFUSED(mirror_create(&rig, &spec), EMBTIER_FULL,
            "table 'users': gpu = 1 MiB holds 179 rows of 4096 B, but max_batch is 1280; raise gpu "
            "to at least 7 MiB");
    rig.options.gpu_bytes = 7 * MIB;
    rig_reopen();
    rig_create_as(&spec);
    train("users", keys_run(0, 1281));
    COMPARE(stats_of(rig.store).oversized_calls, ==, 2);
    OK(mirror_close(&rig));
    rig.options.gpu_bytes = 6 * MIB;
    REFUSED(mirror_open(&rig), EMBTIER_FULL, "raise gpu to at least 7 MiB");
}

Test(gpu, a_device_or_memory_that_is_not_there_is_refused_at_open)
{
    embtier_store_options options = gpu_options();
    options.gpu_bytes = 2000 * KIB * MIB;
    REFUSED(try_open(&options), EMBTIER_NO_MEMORY, "but GPU 0 has");
    options.gpu_device = 99;
    REFUSED(try_open(&options), EMBTIER_UNSUPPORTED, "there is no GPU 99");
    options.gpu_bytes = 5;
    REFUSED(try_open(&options), EMBTIER_INVALID, "gpu_bytes is 5");
    REQUIRE(!path_exists("store"));
}

/* ---- Refusals ---- */

Test(gpu, bad_device_arrays_are_refused_and_change_nothing)
{
    start_dirty(4, EMBTIER_ADAM, 100);
    device_arrays = true;
    embtier_table *table = rig_table("t");
    struct keys keys = keys_run(95, 10); /* Half of these are cached. */
    for (size_t bad = 0; bad < 10; bad += 9) {
        float *gradients = rig_random_floats(40);
        gradients[4 * bad + 3] = bad ? NAN : INFINITY;
        char words[64];
        snprintf(words, sizeof words, "the gradient of key %" PRId64 " is not finite",
                 keys.at[bad]);
        REFUSED(embtier_apply(table, keys.at, 10, gradients, NULL), EMBTIER_INVALID, words);
    }
    float *rows = rig_random_floats(40);
    const int64_t offsets[][4] = {
        {1, 2, 3, 10}, {0, 5, 4, 10}, {0, 2, 3, 9}, {0, INT64_MAX, INT64_MAX, 10}, {0, 2, 3, 10}};
    for (size_t i = 0; i < 4; i++) {
        REFUSED(embtier_lookup_pooled(table, keys.at, 10, offsets[i], 3, rows, NULL),
                EMBTIER_INVALID, "offsets must");
        REFUSED(embtier_apply_pooled(table, keys.at, 10, offsets[i], 3, rows, NULL),
                EMBTIER_INVALID, "offsets must");
    }
    embtier_call_options options = call_options();
    options.weights = (const float[10]){1, NAN};
    REFUSED(embtier_apply_pooled(table, keys.at, 10, offsets[4], 3, rows, &options),
            EMBTIER_INVALID, "weights is not finite");

    options = call_options();
    options.memory = EMBTIER_MEMORY_DEVICE;
    const int64_t *device_keys = device_copy(keys.at, 80);
    REFUSED(embtier_lookup(table, keys.at, 10, rows, &options), EMBTIER_INVALID,
            "keys is not in device memory");
    REFUSED(embtier_apply(table, device_keys, 10, rows, &options), EMBTIER_INVALID,
            "gradients is not in device memory");
    REFUSED(embtier_upsert(table, device_keys, 10, rows, &options), EMBTIER_INVALID,
            "rows is not in device memory");
    device_release();
    rig_check();
}

Test(gpu, a_step_that_the_host_has_no_room_for_changes_no_cached_row)
{
    embtier_store_options options = gpu_options();
    options.path = NULL;
    rig_start(&options);
    rig_create("t", 64, EMBTIER_SGD);
    rig_upsert("t", keys_run(0, 100));
    train("t", keys_run(0, 100));
    struct keys keys = keys_run(0, 5000);
    REFUSED(mirror_apply(&rig, "t", keys.at, keys.count, rig_random_floats(keys.count * 64), NULL),
            EMBTIER_FULL, "is full");
    rig_check();
}

Test(gpu, when_the_disk_fails_dirty_rows_stay_on_the_device_and_lookups_go_on)
{
    embtier_store_options options = gpu_options();
    options.gpu_bytes = 4 * MIB;
    options.background = false;
    rig_start(&options);
    rig_create("t", 256, EMBTIER_SGD);
    rig_upsert("t", keys_run(0, 8000));
    rig_commit("before");
    train("t", keys_run(0, 3000));
    struct rlimit limit;
    REQUIRE(signal(SIGXFSZ, SIG_IGN) != SIG_ERR && getrlimit(RLIMIT_FSIZE, &limit) == 0);
    REQUIRE(setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, limit.rlim_max}) == 0);
    REFUSED(mirror_commit(&rig, "", 0), EMBTIER_IO, "");
    rig_lookup("t", keys_run(3000, 5000));
    rig_lookup("t", keys_run(0, 3000));
    REQUIRE(setrlimit(RLIMIT_FSIZE, &limit) == 0);
    rig_abandon_and_open();
    rig_check();
}

/* ---- Threads and processes ---- */

static void use_in_a_child(void)
{
    REFUSED(embtier_commit(rig.store, NULL, 0, NULL), EMBTIER_FORKED, "fork");
    OK(embtier_close(rig.store));
}

Test(gpu, a_forked_child_leaves_the_device_alone)
{
    start_dirty(16, EMBTIER_SGD, 100);
    rig_join(rig_fork(use_in_a_child));
    rig_reopen();
    rig_check();
}

enum { THREADS = 4, STEPS = 60 };

static void *step_on_one_key(void *table)
{
    float row[64], gradient[64];
    for (size_t i = 0; i < 64; i++) gradient[i] = 1;
    for (int step = 0; step < STEPS; step++) {
        bool whole =
            embtier_lookup(table, &(int64_t){7}, 1, row, NULL) == EMBTIER_OK && row[0] == row[63];
        if (!whole || embtier_apply(table, &(int64_t){7}, 1, gradient, NULL) != EMBTIER_OK)
            return table;
    }
    return NULL;
}

Test(gpu, no_update_is_lost_beside_evictions_prefetches_and_commits)
{
    start();
    struct model_spec spec = model_spec("t", 64, EMBTIER_SGD);
    spec.optimizer.lr = 1;
    spec.initializer.kind = EMBTIER_CONSTANT;
    embtier_table *table = rig_create_as(&spec);
    rig_upsert("t", keys_run(100, 12000));
    pthread_t threads[THREADS];
    for (int t = 0; t < THREADS; t++)
        REQUIRE(pthread_create(&threads[t], NULL, step_on_one_key, table) == 0);
    for (size_t round = 0; round < 9; round++) {
        rig_prefetch("t", keys_run(100 + (round + 1) % 3 * 4000, 4000));
        rig_lookup("t", keys_run(100 + round % 3 * 4000, 4000));
        if (round % 3 == 0) rig_commit("");
    }
    for (int t = 0; t < THREADS; t++) {
        void *failed = NULL;
        REQUIRE(pthread_join(threads[t], &failed) == 0 && !failed);
    }
    rig_reopen();
    float row[64];
    OK(embtier_lookup(rig_table("t"), &(int64_t){7}, 1, row, NULL));
    COMPARE(row[63], ==, -THREADS * STEPS);
}
