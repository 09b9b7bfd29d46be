/* A call with a bad argument is refused with a message that names it, and changes nothing. */
#include "rig.h"

#include <float.h>
#include <math.h>
#include <pthread.h>

RIG_SUITE(arguments);

Test(arguments, bad_store_options_are_refused_before_any_file_is_made)
{
    embtier_store_options bad[10];
    for (size_t i = 0; i < COUNT_OF(bad); i++) bad[i] = rig_options();
    bad[0].dram_bytes = 0;
    bad[0].path = NULL;
    bad[1].dram_bytes = EMBTIER_MIN_DRAM_BYTES - 1;
    bad[2].policy = 0;
    while (embtier_names(EMBTIER_LIST_POLICIES)[bad[2].policy]) bad[2].policy++;
    bad[3].threads = 0;
    bad[4].threads = EMBTIER_MAX_THREADS + 1;
    bad[5].io_path = (embtier_io_path)3;
    bad[6].segment_bytes = 64 * KIB - 1;
    bad[7].segment_bytes = 1024 * MIB + 1;
    bad[8].path = "";
    bad[9].path = NULL;
    bad[9].readonly = true;
    const char *const names[] = {"dram",    "dram",    "policy",  "threads", "threads",
                                 "io_path", "segment", "segment", "path",    "path"};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        rig_case("case %zu", i);
        REFUSED(try_open(&bad[i]), EMBTIER_INVALID, names[i]);
        REQUIRE(!path_exists("store"));
    }
    REFUSED(embtier_open(NULL, NULL), EMBTIER_INVALID, "store_out");
}

Test(arguments, bad_table_options_are_refused)
{
    struct model_spec bad[10];
    for (size_t i = 0; i < COUNT_OF(bad); i++) bad[i] = model_spec("t", 4, EMBTIER_ADAGRAD);
    bad[0].dim = 0;
    bad[1].dim = EMBTIER_MAX_DIM + 1;
    bad[2].optimizer.kind = (embtier_optimizer_kind)99;
    bad[3].optimizer.lr = NAN;
    bad[4].optimizer.eps = -1;
    bad[5].initializer.kind = (embtier_initializer_kind)99;
    bad[6].initializer.low = 1;
    bad[7].initializer.kind = EMBTIER_NORMAL;
    bad[7].initializer.std = -1;
    bad[8].name[0] = 0;
    bad[9].name[0] = '\n';
    const char *const names[] = {"dim",         "dim", "optimizer", "lr",   "eps",
                                 "initializer", "low", "std",       "name", "name"};
    rig_start(NULL);
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        rig_case("case %zu", i);
        REFUSED(mirror_create(&rig, &bad[i]), EMBTIER_INVALID, names[i]);
    }
    embtier_table *table;
    struct model_spec good = model_spec("t", 4, EMBTIER_SGD);
    embtier_table_options options = model_table_options(&good);
    char long_name[EMBTIER_MAX_NAME_BYTES + 2] = {0};
    memset(long_name, 'n', sizeof long_name - 1);
    REFUSED(embtier_table_create(rig.store, long_name, &options, &table), EMBTIER_INVALID, "name");
    REFUSED(embtier_table_create(rig.store, "t", NULL, &table), EMBTIER_INVALID, "dim");
    rig_check();
}

#define REFUSES(call, name) REFUSED(embtier_##call, EMBTIER_INVALID, name)

Test(arguments, null_pointers_and_oversized_counts_are_refused)
{
    rig_start(NULL);
    embtier_table *table = rig_create("t", 1, EMBTIER_SGD);
    rig_apply("t", keys_run(0, 10));
    int64_t key = 0;
    float row = 1;
    uint8_t found;
    size_t count;
    embtier_scan *scan;
    REFUSES(lookup(NULL, &key, 1, &row, NULL), "table");
    REFUSES(lookup(table, NULL, 1, &row, NULL), "keys");
    REFUSES(lookup(table, &key, 1, NULL, NULL), "rows");
    REFUSES(lookup(table, &key, (size_t)EMBTIER_MAX_CALL_KEYS + 1, &row, NULL), "key");
    REFUSES(apply(NULL, &key, 1, &row, NULL), "table");
    REFUSES(apply(table, NULL, 1, &row, NULL), "keys");
    REFUSES(apply(table, &key, 1, NULL, NULL), "gradients");
    REFUSES(apply(table, &key, SIZE_MAX, &row, NULL), "key");
    REFUSES(upsert(table, NULL, 1, &row, NULL), "keys");
    REFUSES(upsert(table, &key, 1, NULL, NULL), "rows");
    REFUSES(remove(table, NULL, 1, &count, NULL), "keys");
    REFUSES(contains(table, NULL, 1, &found, NULL), "keys");
    REFUSES(contains(table, &key, 1, NULL, NULL), "found");
    REFUSES(scan_open(NULL, &scan), "table");
    REFUSES(scan_open(table, NULL), "scan");
    OK(embtier_scan_open(table, &scan));
    REFUSES(scan_next(NULL, 1, &key, &row, &count, NULL), "scan");
    REFUSES(scan_next(scan, 0, &key, &row, &count, NULL), "capacity");
    REFUSES(scan_next(scan, 1, NULL, &row, &count, NULL), "keys");
    REFUSES(scan_next(scan, 1, &key, &row, NULL, NULL), "count");
    REFUSES(table_open(NULL, "t", &table), "store");
    REFUSES(table_open(rig.store, NULL, &table), "name");
    REFUSES(table_open(rig.store, "t", NULL), "table");
    REFUSES(table_drop(rig.store, NULL), "name");
    REFUSES(table_list(rig.store, NULL, 1, &count), "tables");
    REFUSES(get_table_info(table, NULL, sizeof(embtier_table_info)), "struct to fill is NULL");
    REFUSES(get_stats(rig.store, NULL, sizeof(embtier_stats)), "struct to fill is NULL");
    REFUSES(get_meta(rig.store, NULL, 1, &count), "meta");
    REFUSES(commit(NULL, NULL, 0, NULL), "store");
    REFUSES(commit(rig.store, NULL, 1, NULL), "meta");
    REFUSES(commit(rig.store, "", (size_t)EMBTIER_MAX_META_BYTES + 1, NULL), "meta");
    REFUSES(compact(NULL), "store");
    REFUSES(refresh(NULL), "store");
    REFUSES(snapshot(rig.store, NULL), "path");
    REFUSES(restore(NULL, "copy"), "path");
    REFUSES(export_delta(rig.store, NULL, "base"), "path");
    REFUSES(export_delta(rig.store, "delta", NULL), "path");
    REFUSES(apply_delta(rig.store, NULL), "path");
    REFUSES(verify(NULL, NULL), "path");
    OK(embtier_close(NULL));
    embtier_abandon(NULL);
    embtier_scan_close(NULL);
    COMPARE(stats_of(rig.store).commit, ==, 0);
    rig_check();
}

Test(arguments, bad_call_options_are_refused)
{
    rig_start(NULL);
    embtier_table *table = rig_create("t", 1, EMBTIER_SGD);
    int64_t key = 0;
    float row = 1;
    const double rates[] = {-1, INFINITY, 1e300};
    embtier_call_options options = call_options();
    for (size_t i = 0; i < COUNT_OF(rates); i++) {
        options.lr = rates[i];
        REFUSES(apply(table, &key, 1, &row, &options), "lr");
    }
    options = call_options();
    options.missing = (embtier_missing)2;
    REFUSES(lookup(table, &key, 1, &row, &options), "missing");
    options = call_options();
    options.memory = EMBTIER_MEMORY_DEVICE;
    REFUSED(embtier_lookup(table, &key, 1, &row, &options), EMBTIER_UNSUPPORTED, "GPU");
    REFUSED(embtier_apply(table, &key, 1, &row, &options), EMBTIER_UNSUPPORTED, "GPU");
    rig_check();
}

Test(arguments, one_gradient_that_is_not_finite_stops_a_batch_of_any_size)
{
    enum { DIM = 19 };
    const size_t counts[] = {1, 500, 40000}; /* The last batch is several times the cache. */
    const float values[] = {NAN, INFINITY, -INFINITY};
    rig_start(NULL);
    embtier_table *table = rig_create("t", DIM, EMBTIER_ADAGRAD);
    rig_apply("t", keys_every(0, 5000, 2));
    for (size_t i = 0; i < 3 * COUNT_OF(counts); i++) {
        struct keys keys = keys_run(0, counts[i / 3]);
        size_t position = (keys.count - 1) * (i % 3) / 2;
        keys.at[position] = 987654321;
        float *gradients = rig_random_floats(keys.count * DIM);
        gradients[position * DIM + (DIM - 1) * (i % 3) / 2] = values[i % 3];
        REFUSES(apply(table, keys.at, keys.count, gradients, NULL), "987654321");
        rig_check();
    }
}

Test(arguments, finite_gradients_whose_sum_overflows_are_refused)
{
    rig_start(NULL);
    embtier_table *table = rig_create("t", 1, EMBTIER_SGD);
    REFUSES(apply(table, (int64_t[]){4242, 2, 4242}, 3, (float[]){FLT_MAX, 1, FLT_MAX}, NULL),
            "4242");
    rig_check();
}

Test(arguments, a_store_with_no_directory_refuses_what_needs_one)
{
    embtier_store_options options = rig_options();
    options.path = NULL;
    rig_start(&options);
    embtier_tier_stats tier;
    REFUSED(embtier_get_tier_stats(rig.store, EMBTIER_TIER_SSD, &tier, sizeof tier),
            EMBTIER_NOT_FOUND, "");
    REFUSES(snapshot(rig.store, "snapshot"), "directory");
    REFUSES(export_delta(rig.store, "delta", "snapshot"), "directory");
    REQUIRE(!path_exists("snapshot") && !path_exists("delta"));
}

Test(arguments, null_options_mean_the_defaults)
{
    embtier_store *store;
    OK(embtier_open(NULL, &store));
    embtier_stats stats = stats_of(store);
    COMPARE(stats.dram_budget_bytes, ==, 1024 * MIB);
    REQUIRE(stats.threads >= 1 && stats.threads <= 8);
    cr_assert_str_eq(stats.policy, "lfu");
    cr_assert_str_eq(stats.io_path, "none");
    OK(embtier_close(store));
}

Test(arguments, the_shorter_structs_of_an_older_caller_work)
{
    embtier_store_options options;
    const size_t old_bytes = offsetof(embtier_store_options, policy);
    memset(&options, 0xff, sizeof options);
    embtier_store_options_init(&options, old_bytes);
    COMPARE(options.size, ==, old_bytes);
    COMPARE(options.threads, ==, UINT32_MAX);
    options.dram_bytes = 2 * MIB;
    rig_start(&options);

    embtier_stats stats = {.commit = 77};
    OK(embtier_get_stats(rig.store, &stats, offsetof(embtier_stats, commit)));
    cr_assert_str_eq(stats.policy, "lfu");
    COMPARE(stats.commit, ==, 77);

    struct model_spec spec = model_spec("t", 1, EMBTIER_ADAGRAD);
    spec.optimizer.size = offsetof(embtier_optimizer, eps);
    spec.optimizer.eps = -1;
    embtier_table *table = rig_create_as(&spec);
    embtier_table_info info = {.rows = 77};
    OK(embtier_get_table_info(table, &info, offsetof(embtier_table_info, rows)));
    REQUIRE(info.optimizer->eps == 1e-10 && info.rows == 77);

    embtier_call_options call = call_options();
    call.size = offsetof(embtier_call_options, lr);
    call.lr = -2;
    OK(embtier_apply(table, &(int64_t){1}, 1, &(float){1}, &call));
}

Test(arguments, the_longer_structs_of_a_newer_caller_work_until_a_new_field_is_set)
{
    struct {
        embtier_store_options known;
        uint64_t later;
    } options = {.later = 77};
    embtier_store_options_init(&options.known, sizeof options);
    embtier_store *store;
    OK(embtier_open(&options.known, &store));

    struct {
        embtier_stats known;
        uint64_t later;
    } stats = {.later = 77};
    OK(embtier_get_stats(store, &stats.known, sizeof stats));
    COMPARE(stats.later, ==, 0);
    OK(embtier_close(store));

    options.later = 1;
    REFUSED(try_open(&options.known), EMBTIER_UNSUPPORTED, "");
}

Test(arguments, options_that_skipped_their_init_call_are_refused)
{
    REFUSED(try_open(&(embtier_store_options){.dram_bytes = MIB}), EMBTIER_INVALID, "_init");
}

static void *fail_otherwise(void *unused)
{
    uint64_t bytes;
    embtier_parse_size("theirs", &bytes);
    return unused;
}

Test(arguments, each_thread_keeps_its_own_message_until_its_next_failure)
{
    uint64_t bytes;
    REFUSES(parse_size("mine", &bytes), "mine");
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, fail_otherwise, NULL) == 0);
    pthread_join(thread, NULL);
    OK(embtier_parse_size("1", &bytes));
    REQUIRE(strstr(embtier_last_error(), "mine"));
}
