/* With a GPU tier, calls agree with the model bit for bit. These tests run on the simulated GPU,
 * and unchanged on a real one. */
#include "training.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

RIG_SUITE(gpu);

/* ---- Calls ---- */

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
