/* What lookup, apply, upsert, remove and contains mean, on the inputs that trip embedding stores.
 */
#include "rig.h"

#include <float.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>

RIG_SUITE(rows);

static embtier_table *create_constant(uint32_t dim, embtier_optimizer_kind kind, double lr,
                                      double value)
{
    struct model_spec spec = model_spec("t", dim, kind);
    spec.optimizer.lr = lr;
    spec.initializer.kind = EMBTIER_CONSTANT;
    spec.initializer.value = value;
    return rig_create_as(&spec);
}

/* The weight and state of the first row of a table of dim 1. */
struct state {
    float weight, slot;
    uint32_t count;
    uint64_t timestamp;
};

static struct state state_of(embtier_table *table)
{
    struct state state = {0};
    embtier_call_options options = call_options();
    options.slots = &state.slot;
    options.counts = &state.count;
    options.timestamps = &state.timestamp;
    embtier_scan *scan;
    int64_t key;
    size_t count;
    OK(embtier_scan_open(table, &scan));
    OK(embtier_scan_next(scan, 1, &key, &state.weight, &count, &options));
    embtier_scan_close(scan);
    COMPARE(count, ==, 1);
    return state;
}

/* Evicts the table's rows, by using several caches' worth of other keys often enough to outrank
 * them. */
static void evict_old_rows(const char *name)
{
    for (size_t first = 1000; first < 7000; first += 200) {
        struct keys keys = keys_run(first, 200);
        rig_apply(name, keys);
        for (int use = 0; use < 6; use++) rig_lookup(name, keys);
    }
}

Test(rows, a_stale_copy_in_a_lower_tier_never_comes_back)
{
    const struct keys seven = {(int64_t[]){7}, 1};
    embtier_store_options options = rig_options();
    for (uint32_t policy = 0; policy < list_length(EMBTIER_LIST_POLICIES); policy++) {
        rig_case("policy %u", policy);
        options.policy = (embtier_policy)policy;
        rig_start(&options);
        rig_create("t", 256, EMBTIER_SGD);
        for (int version = 1; version <= 2; version++) {
            rig_upsert("t", seven);
            evict_old_rows("t");
            COMPARE(rows_read_by_lookup(rig.store, "t", seven), ==, 1);
        }
        COMPARE(stats_of(rig.store).rows, ==, 6001);
        rig_reopen();
        rig_check();
    }
}

Test(rows, a_removed_key_does_not_come_back_from_a_lower_tier)
{
    struct keys keys = keys_run(0, 300);
    rig_start(NULL);
    rig_create("t", 8, EMBTIER_ADAGRAD);
    rig_apply("t", keys);
    rig_reopen();
    rig_lookup("t", keys_run(0, 100)); /* The table then has clean, dirty and cold rows. */
    rig_apply("t", keys_run(100, 100));
    rig_remove("t", keys);
    rig_lookup("t", keys);
    rig_apply("t", keys_every(0, 100, 3));
    rig_reopen();
    rig_lookup("t", keys);
    rig_check();
}

enum { UPDATERS = 8, UPDATES = 1000, WIDE = 256 };
static atomic_int updaters_done, failed_calls;

static void *update_one_key(void *table)
{
    float ones[WIDE];
    for (size_t i = 0; i < WIDE; i++) ones[i] = 1;
    for (int i = 0; i < UPDATES; i++)
        failed_calls += embtier_apply(table, &(int64_t){7}, 1, ones, NULL) != EMBTIER_OK;
    updaters_done++;
    return NULL;
}

Test(rows, no_update_is_lost_while_another_thread_forces_eviction)
{
    embtier_store_options options = rig_options();
    options.policy = EMBTIER_POLICY_LRU;
    rig_start(&options);
    embtier_table *table = create_constant(WIDE, EMBTIER_SGD, 1, 0);
    struct keys others = keys_run(1000, 2000);
    float *rows = rig_memory(others.count * WIDE, sizeof *rows);
    OK(embtier_upsert(table, others.at, others.count, rows, NULL));

    pthread_t threads[UPDATERS];
    for (int i = 0; i < UPDATERS; i++)
        REQUIRE(pthread_create(&threads[i], NULL, update_one_key, table) == 0);
    while (updaters_done < UPDATERS) {
        failed_calls += embtier_upsert(table, others.at, others.count, rows, NULL) != EMBTIER_OK;
        failed_calls += embtier_lookup(table, others.at, others.count, rows, NULL) != EMBTIER_OK;
    }
    for (int i = 0; i < UPDATERS; i++) pthread_join(threads[i], NULL);

    COMPARE(failed_calls, ==, 0);
    COMPARE(stats_of(rig.store).evictions, >, 0);
    OK(embtier_lookup(table, &(int64_t){7}, 1, rows, NULL));
    for (size_t i = 0; i < WIDE; i++) COMPARE(rows[i], ==, -8000);
}

Test(rows, batches_far_above_the_cache_give_the_bits_of_a_memory_only_run)
{
    enum { DIM = 128, KEYS = 3000, STEPS = 50 };
    embtier_store_options options = rig_options();
    options.segment_bytes = 4 * MIB;
    rig_start(&options);
    struct model_spec spec = model_spec("t", DIM, EMBTIER_ADAGRAD);
    spec.max_batch = 100;
    rig_create_as(&spec);

    options.path = NULL;
    options.dram_bytes = 64 * MIB;
    embtier_table_options table_options = model_table_options(&spec);
    embtier_store *memory;
    embtier_table *twin;
    OK(embtier_open(&options, &memory));
    OK(embtier_table_create(memory, "t", &table_options, &twin));

    const float *gradients = rig_random_floats((size_t)KEYS * DIM);
    struct keys next = keys_random(KEYS, 10000);
    for (int step = 0; step < STEPS; step++) {
        struct keys keys = next;
        next = keys_random(KEYS, 10000);
        rig_lookup("t", keys);
        rig_prefetch("t", next);
        OK(mirror_apply(&rig, "t", keys.at, KEYS, gradients, NULL));
        OK(embtier_apply(twin, keys.at, KEYS, gradients, NULL));
    }
    COMPARE(stats_of(rig.store).oversized_calls, ==, 2 * STEPS);
    rig_check();
    SAME(rig.live, memory);
    OK(embtier_close(memory));
}

Test(rows, all_miss_all_hit_and_mixed_batches_give_the_same_rows)
{
    struct keys keys = keys_run(0, 600);
    embtier_store_options options = rig_options();
    for (uint32_t policy = 0; policy < list_length(EMBTIER_LIST_POLICIES); policy++) {
        rig_case("policy %u", policy);
        options.policy = (embtier_policy)policy;
        rig_start(&options);
        rig_create("t", 16, EMBTIER_ADAGRAD);
        rig_apply("t", keys);
        rig_reopen();
        COMPARE(rows_read_by_lookup(rig.store, "t", keys), ==, 600);
        COMPARE(rows_read_by_lookup(rig.store, "t", keys), ==, 0);
        rig_reopen();
        rig_lookup("t", keys_every(0, 200, 3));
        COMPARE(rows_read_by_lookup(rig.store, "t", keys), ==, 400);
    }
}

Test(rows, an_unseen_id_reads_the_same_each_time_and_its_update_starts_there)
{
    const int64_t keys[] = {3, 3};
    const float gradient[] = {1, 2, 4};
    float rows[4][3];
    float after[3];
    rig_start(NULL);
    struct model_spec spec = model_spec("t", 3, EMBTIER_SGD);
    spec.initializer.kind = EMBTIER_NORMAL;
    spec.optimizer.lr = 0.5;
    embtier_table *table = rig_create_as(&spec);
    OK(embtier_lookup(table, keys, 2, rows[0], NULL));
    OK(embtier_lookup(table, keys, 2, rows[2], NULL));
    COMPARE(rows[0][0], !=, rows[0][1]);
    OK(embtier_apply(table, keys, 1, gradient, NULL));
    OK(embtier_lookup(table, keys, 1, after, NULL));
    for (size_t i = 0; i < 4; i++)
        for (size_t j = 0; j < 3; j++) COMPARE(after[j], ==, rows[i][j] - gradient[j] / 2);
}

Test(rows, looking_up_unseen_ids_writes_nothing)
{
    rig_start(NULL);
    rig_create("t", 16, EMBTIER_ADAGRAD);
    rig_apply("t", keys_run(0, 100));
    OK(mirror_snapshot(&rig, "base"));
    OK(mirror_export_delta(&rig, "empty", "base"));
    uint64_t dirty_bytes = stats_of(rig.store).dirty_bytes;
    rig_lookup("t", keys_run(50, 1050));
    rig_commit("");
    OK(mirror_export_delta(&rig, "next", "base"));
    COMPARE(stats_of(rig.store).rows, ==, 100);
    COMPARE(stats_of(rig.store).dirty_bytes, ==, dirty_bytes);
    COMPARE(tree_of("next").bytes, <, tree_of("empty").bytes + 16 * sizeof(float));
}

Test(rows, the_special_keys_are_five_separate_rows)
{
    const struct keys special = {(int64_t[]){0, -1, -2, INT64_MIN, INT64_MAX}, 5};
    rig_start(NULL);
    rig_create("t", 256, EMBTIER_SGD);
    OK(mirror_contains(&rig, "t", special.at, 5, NULL));
    rig_upsert("t", special);
    COMPARE(stats_of(rig.store).rows, ==, 5);
    evict_old_rows("t");
    COMPARE(rows_read_by_lookup(rig.store, "t", special), ==, 5);
    rig_remove("t", keys_run(1000, 6000));
    for (size_t i = 0; i < 5; i++) {
        rig_apply("t", (struct keys){special.at + i, 5 - i});
        rig_reopen();
        rig_check();
        rig_remove("t", (struct keys){special.at + i, 1});
        rig_lookup("t", special);
        COMPARE(stats_of(rig.store).rows, ==, 4 - i);
    }
}

Test(rows, odd_widths_are_exact_through_every_tier)
{
    const uint32_t dims[] = {1, 3, 17, 1025, 2049};
    struct keys keys = keys_run(0, 5000);
    embtier_store_options options = rig_options();
    options.segment_bytes = 0;
    for (size_t i = 0; i < COUNT_OF(dims); i++) {
        rig_case("dim %u", dims[i]);
        rig_start(&options);
        rig_create("t", dims[i], i % 2 ? EMBTIER_ADAGRAD : EMBTIER_SGD);
        rig_upsert("t", keys_run(0, 4000));
        rig_apply("t", keys_run(3000, 2000));
        rig_reopen();
        COMPARE(rows_read_by_lookup(rig.store, "t", keys), ==, 5000);
        rig_apply("t", keys_run(4900, 100));
        rig_check();
    }
}

Test(rows, the_widest_row_works_on_the_smallest_budget_and_segment)
{
    rig_start(NULL);
    rig_create("t", EMBTIER_MAX_DIM, EMBTIER_ADAGRAD);
    rig_apply("t", keys_run(0, 30));
    rig_apply("t", keys_random(30, 40));
    OK(mirror_compact(&rig));
    rig_reopen();
    rig_check();
}

Test(rows, calls_with_nothing_to_do_succeed)
{
    embtier_store_options options = rig_options();
    for (int on_disk = 0; on_disk < 2; on_disk++) {
        options.path = on_disk ? "store" : NULL;
        rig_start(&options);
        rig_commit("");
        OK(mirror_compact(&rig));
        embtier_table *table = rig_create("t", 4, EMBTIER_ADAGRAD);
        size_t removed = 1;
        OK(embtier_lookup(table, NULL, 0, NULL, NULL));
        OK(embtier_upsert(table, NULL, 0, NULL, NULL));
        OK(embtier_contains(table, NULL, 0, NULL, NULL));
        OK(embtier_remove(table, NULL, 0, &removed, NULL));
        COMPARE(removed, ==, 0);
        OK(mirror_insert(&rig, "t", NULL, 0, NULL, NULL));
        OK(embtier_prefetch(table, NULL, 0, NULL));
        OK(embtier_lookup_pooled(table, NULL, 0, (int64_t[]){0}, 0, NULL, NULL));
        OK(embtier_lookup_many(rig.store, NULL, 0));
        OK(embtier_apply_many(rig.store, NULL, 0));
        OK(embtier_prefetch_many(rig.store, NULL, 0));
        OK(mirror_gradient_norm(&rig, NULL, 0));
        OK(mirror_restrict(&rig, "t", 0, EMBTIER_BY_TIMESTAMP));
        OK(mirror_remove_small(&rig, "t", 1));
        rig_prefetch("t", keys_run(0, 100));
        rig_lookup("t", keys_run(0, 10));
        rig_remove("t", keys_run(0, 10));
        rig_commit("");
        OK(mirror_apply(&rig, "t", NULL, 0, NULL, NULL));
        OK(mirror_expire(&rig, "t", 0));
        struct model_feature empty_bags = {.name = "t",
                                           .offsets = (int64_t[]){0, 0, 0},
                                           .bag_count = 2,
                                           .gradients = rig_random_floats(8),
                                           .options = call_options()};
        empty_bags.options.combiner = EMBTIER_MEAN;
        OK(mirror_lookup_many(&rig, &empty_bags, 1));
        OK(mirror_apply_many(&rig, &empty_bags, 1));
        if (on_disk) rig_reopen();
        COMPARE(model_find(rig.live, "t")->step, ==, 2);
        rig_check();
    }
}

Test(rows, duplicates_are_summed_then_applied_once)
{
    rig_start(NULL);
    embtier_table *table = create_constant(1, EMBTIER_ADAGRAD, 0.1, 1);
    OK(embtier_apply(table, (int64_t[]){900, 900, 900}, 3, (float[]){1, 1, 1}, NULL));
    struct state state = state_of(table);
    COMPARE(fabs(state.weight - 0.9), <, 1e-7);
    COMPARE(state.slot, ==, 9);
    COMPARE(state.count, ==, 1);
    COMPARE(state.timestamp, ==, 1);
}

Test(rows, duplicates_are_summed_in_order_of_appearance)
{
    rig_start(NULL);
    embtier_table *table = create_constant(1, EMBTIER_SGD, 1, 0);
    /* In float32, 1e8 + 1 is 1e8: only the second 1 survives. */
    OK(embtier_apply(table, (int64_t[]){5, 5, 5, 5}, 4, (float[]){1e8F, 1, -1e8F, 1}, NULL));
    COMPARE(state_of(table).weight, ==, -1);
}

Test(rows, one_key_may_fill_a_whole_large_batch)
{
    struct keys keys = keys_random(100000, 1);
    rig_start(NULL);
    rig_create("t", 4, EMBTIER_ADAGRAD);
    rig_apply("t", keys);
    rig_reopen();
    COMPARE(rows_read_by_lookup(rig.store, "t", keys), ==, 1);
    rig_upsert("t", keys);
    rig_check();
    rig_remove("t", keys);
}

Test(rows, a_rate_of_zero_moves_the_slots_but_not_the_weights)
{
    rig_start(NULL);
    embtier_table *table = create_constant(1, EMBTIER_ADAGRAD, 0.1, 1);
    embtier_call_options options = call_options();
    options.lr = 0;
    OK(embtier_apply(table, &(int64_t){1}, 1, &(float){2}, &options));
    COMPARE(state_of(table).weight, ==, 1);
    COMPARE(state_of(table).slot, ==, 4);
}

Test(rows, upsert_keeps_the_last_duplicate_and_starts_the_state_afresh)
{
    rig_start(NULL);
    embtier_table *table = create_constant(1, EMBTIER_ADAGRAD, 0.1, 1);
    OK(embtier_apply(table, &(int64_t){1}, 1, &(float){2}, NULL));
    OK(embtier_apply(table, NULL, 0, NULL, NULL));
    OK(embtier_upsert(table, (int64_t[]){1, 1, 1}, 3, (float[]){5, 6, 7}, NULL));
    struct state state = state_of(table);
    REQUIRE(state.weight == 7 && state.slot == 0 && state.count == 0 && state.timestamp == 2);
}

Test(rows, a_count_stops_at_its_limit_and_a_timestamp_keeps_all_its_bits)
{
    rig_start(NULL);
    embtier_table *table = create_constant(1, EMBTIER_SGD, 1, 0);
    embtier_call_options options = call_options();
    options.counts = &(uint32_t){UINT32_MAX - 1};
    const uint64_t latest = ((uint64_t)1 << 56) - 1;
    options.timestamps = &(uint64_t){latest + 1};
    REFUSED(embtier_upsert(table, &(int64_t){1}, 1, &(float){1}, &options), EMBTIER_INVALID,
            "timestamps");
    options.timestamps[0] = latest;
    OK(embtier_upsert(table, &(int64_t){1}, 1, &(float){1}, &options));
    rig_reopen();
    table = rig_table("t");
    REQUIRE(state_of(table).timestamp == latest);
    for (int i = 0; i < 2; i++) OK(embtier_apply(table, &(int64_t){1}, 1, &(float){1}, NULL));
    COMPARE(state_of(table).count, ==, UINT32_MAX);
}

Test(rows, extreme_floats_keep_their_bits)
{
    const float row[] = {-0.0F, FLT_TRUE_MIN, -FLT_MIN, FLT_MAX};
    const float gradient[] = {0, FLT_MIN, -FLT_MIN, 1};
    rig_start(NULL);
    rig_create("t", 4, EMBTIER_SGD);
    OK(mirror_upsert(&rig, "t", (int64_t[]){1}, 1, row, NULL));
    rig_reopen();
    rig_check();
    OK(mirror_apply(&rig, "t", (int64_t[]){1}, 1, gradient, NULL));
    rig_check();
}

Test(rows, contains_upsert_and_remove_read_nothing_from_the_ssd)
{
    rig_start(NULL);
    rig_create("t", 16, EMBTIER_ADAGRAD);
    rig_apply("t", keys_run(0, 900));
    rig_reopen();
    uint64_t bytes_read = stats_of(rig.store).ssd_bytes_read;
    OK(mirror_contains(&rig, "t", keys_run(0, 1000).at, 1000, NULL));
    rig_upsert("t", keys_run(0, 100));
    rig_remove("t", keys_run(100, 100));
    COMPARE(stats_of(rig.store).ssd_bytes_read, ==, bytes_read);
}

Test(rows, the_stats_account_for_every_key_of_a_lookup)
{
    rig_start(NULL);
    rig_create("t", 16, EMBTIER_ADAGRAD);
    rig_apply("t", keys_run(0, 100));
    rig_reopen();
    rig_apply("t", keys_run(100, 30));
    struct keys twice = keys_run(0, 300);
    memcpy(twice.at + 150, twice.at, 150 * sizeof *twice.at);
    rig_lookup("t", twice);

    embtier_stats stats = stats_of(rig.store);
    COMPARE(stats.lookups, ==, 300);
    COMPARE(tier_of(rig.store, EMBTIER_TIER_SSD).hits, ==, 200);
    COMPARE(tier_of(rig.store, EMBTIER_TIER_DRAM).hits, ==, 60);
    COMPARE(stats.absent, ==, 40);
    COMPARE(stats.misses, ==, 120);
    COMPARE(stats.ssd_rows_read, ==, 100);
    COMPARE(stats.ssd_reads, <, 25); /* The records are adjacent, so reads are merged. */
    COMPARE(stats.rows, ==, 130);
    COMPARE(stats.tables, ==, 1);
    COMPARE(tier_of(rig.store, EMBTIER_TIER_DRAM).rows, ==, 130);
    COMPARE(tier_of(rig.store, EMBTIER_TIER_SSD).rows, ==, 100);
    COMPARE(stats.live_bytes, ==, sizeof(float) * 32 * 100);
}

/* After a long run of new keys, an upsert skips the search for existing rows. */
Test(rows, a_bulk_load_may_turn_to_keys_that_exist_or_repeat)
{
    enum { CALL = 200, CALLS = 60, ROUNDS = 4 };
    rig_start(NULL);
    rig_create("t", 64, EMBTIER_ADAGRAD);
    for (size_t round = 0, next = 0; round < ROUNDS; round++) {
        for (size_t call = 0; call < CALLS; call++, next += CALL)
            rig_upsert("t", keys_run(next, CALL));
        /* The batch has cached keys, then keys only on the SSD, then new keys, then its first key
         * again. */
        struct keys mixed = keys_run(next - CALL / 2, CALL);
        rig_lookup("t", (struct keys){mixed.at, CALL / 4});
        mixed.at[CALL - 1] = mixed.at[0];
        uint64_t before = stats_of(rig.store).dirty_bytes;
        rig_upsert("t", mixed);
        /* An upsert that searched would have changed the cached rows in place, with no write to the
         * log. */
        COMPARE(stats_of(rig.store).dirty_bytes - before, ==, (CALL - 1) * 2 * 64 * 4);
        rig_lookup("t", mixed);
        rig_apply("t", keys_random(CALL, next += CALL));
        rig_check();
    }
    rig_reopen();
    rig_check();
}

Test(rows, a_bulk_load_may_overwrite_rows_that_are_only_in_the_cache)
{
    enum { CALL = 200, CALLS = 32 };
    rig_start(NULL);
    rig_create("t", 64, EMBTIER_ADAGRAD);
    for (size_t call = 0; call < CALLS; call++) rig_upsert("t", keys_run(call * CALL, CALL));
    /* This is the first call that skips the search. It writes back too few rows to reach all of
     * these keys. */
    uint64_t cached = tier_of(rig.store, EMBTIER_TIER_DRAM).rows;
    rig_upsert("t", keys_every(0, CALL, cached / CALL));
    COMPARE(tier_of(rig.store, EMBTIER_TIER_DRAM).rows, ==, cached - CALL);
    rig_check();
}

Test(rows, a_write_to_several_tables_changes_all_of_them_or_none)
{
    enum { TABLES = 3, DIM = 40, RANGE = 6000 };
    /* The call names them out of the order in which they were made. */
    const char *const names[TABLES] = {"narrow", "packed", "counted"};
    rig_start(NULL);
    rig_create("packed", DIM, EMBTIER_ADAGRAD);
    rig_upsert("packed", keys_run(0, RANGE / 2));
    OK(mirror_pack(&rig));
    struct model_spec spec = model_spec("counted", DIM, EMBTIER_SGD);
    spec.admit_after = 2;
    rig_create_as(&spec);
    spec = model_spec("narrow", DIM, EMBTIER_SGD);
    spec.row_type = EMBTIER_FLOAT16;
    rig_create_as(&spec);

    const embtier_call_options options = call_options();
    embtier_feature features[TABLES];
    const void *rows[TABLES];
    for (size_t round = 0; round < 12; round++) {
        rig_apply("counted", keys_random(100, RANGE));
        for (size_t t = 0; t < TABLES; t++) {
            struct keys keys = keys_random(t == round % 5 ? 0 : 3000, RANGE);
            features[t] = (embtier_feature){sizeof *features, rig_table(names[t]), keys.at,
                                            .key_count = keys.count};
            rows[t] = rig_random_floats(keys.count * DIM + 1);
        }
        size_t removed = 0, expected = 0;
        bool removes = round % 3 == 2;
        OK(removes ? embtier_remove_many(rig.store, features, TABLES, &removed)
                   : embtier_upsert_many(rig.store, features, TABLES, rows));
        for (size_t t = 0; t < TABLES; t++) {
            struct model_table *model = model_find(rig.live, names[t]);
            if (removes)
                expected += model_remove(model, features[t].keys, features[t].key_count);
            else
                model_upsert(model, features[t].keys, features[t].key_count, rows[t], &options);
        }
        COMPARE(removed, ==, expected);
        SAME(rig.live, rig.store);
    }
    *(float *)rows[0] = 1e6F;
    REFUSED(embtier_upsert_many(rig.store, features, TABLES, rows), EMBTIER_INVALID, "cannot hold");
    REFUSED(embtier_upsert_many(rig.store, features, TABLES, NULL), EMBTIER_INVALID,
            "rows is NULL");
    features[0] = features[2];
    REFUSED(embtier_remove_many(rig.store, features, TABLES, NULL), EMBTIER_INVALID, "join");
    OK(embtier_upsert_many(rig.store, NULL, 0, NULL));
    SAME(rig.live, rig.store);
}
