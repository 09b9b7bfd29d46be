/* Bags, many features in one call, prefetch, and training across checkpoints. */
#include "rig.h"

#include "model/arithmetic.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

RIG_SUITE(training);

Test(training, a_mean_is_over_the_whole_bag_wherever_its_rows_lie)
{
    const int64_t keys[] = {0, 1, 2, 3};
    for (int cached = 0; cached < 16; cached++) {
        rig_case("cached rows %x", cached);
        if (cached == 0) {
            rig_start(NULL);
            rig_create("t", 1, EMBTIER_SGD);
            OK(mirror_upsert(&rig, "t", keys, 4, (float[]){1, 2, 3, 4}, NULL));
        }
        rig_reopen();
        for (int64_t key = 0; key < 4; key++)
            if (cached >> key & 1) rig_lookup("t", (struct keys){&key, 1});
        float means[4] = {9, 9, 9, 9};
        embtier_call_options options = call_options();
        options.combiner = EMBTIER_MEAN;
        OK(embtier_lookup_pooled(rig_table("t"), (int64_t[]){0, 1, 3}, 3,
                                 (int64_t[]){0, 0, 2, 3, 3}, 4, means, &options));
        REQUIRE(means[0] == 0 && means[1] == 1.5F && means[2] == 4 && means[3] == 0);
    }
}

Test(training, features_that_share_a_table_take_one_step_on_their_summed_gradients)
{
    rig_start(NULL);
    struct model_spec spec = model_spec("t", 1, EMBTIER_ADAGRAD);
    spec.initializer.kind = EMBTIER_CONSTANT;
    spec.initializer.value = 1;
    embtier_table *table = rig_create_as(&spec);
    const int64_t key = 900;
    struct model_feature features[] = {model_feature("t", &key, 1), model_feature("t", &key, 1)};
    features[0].gradients = features[1].gradients = &(float){1};
    OK(mirror_apply_many(&rig, features, 2));
    float weight;
    OK(embtier_lookup(table, &key, 1, &weight, NULL));
    COMPARE(fabs(weight - 0.9), <, 1e-7);
    const struct model_row *row = model_get(rig.live->tables[0], key);
    REQUIRE(row->values[1] == 4 && row->count == 1 && rig.live->tables[0]->step == 1);
    rig_check();
}

Test(training, a_lookup_of_over_a_million_keys_pools_across_its_passes)
{
    rig_start(NULL);
    rig_create("t", 2, EMBTIER_SGD);
    rig_upsert("t", keys_run(0, 1000));
    struct keys keys = keys_random(1100000, 1100);
    const size_t bag_keys[] = {1001, keys.count};
    for (size_t i = 0; i < COUNT_OF(bag_keys); i++) {
        rig_reopen();
        struct model_feature features[] = {rig_feature("t", keys_run(0, 7), 0),
                                           rig_feature("t", keys, bag_keys[i])};
        features[1].options.combiner = EMBTIER_SQRTN;
        OK(mirror_lookup_many(&rig, features, 2));
    }
}

/* An apply reuses the slots that its lookup found. Each of these makes some of them wrong. */
enum upset { NOTHING, REMOVAL, EVICTION, OTHER_KEYS, ROLLBACK, PROMOTION, UPSET_COUNT };

Test(training, an_apply_steps_its_own_keys_whatever_happened_since_their_lookup)
{
    enum { STEP_KEYS = 300, ALL_KEYS = 12000 };
    for (enum upset upset = NOTHING; upset < UPSET_COUNT; upset++) {
        rig_case("upset %d", upset);
        embtier_store_options options = rig_options();
        if (upset == PROMOTION) options = rig_pmem_options(EMBTIER_PMEM_LIBPMEM, MIB, 4 * MIB);
        options.policy = EMBTIER_POLICY_LRU;
        rig_start(&options);
        rig_create("t", 32, EMBTIER_SGD);
        struct keys keys = keys_run(0, STEP_KEYS), others = keys_run(STEP_KEYS, ALL_KEYS);
        if (upset == PROMOTION) rig_upsert("t", others);
        rig_apply("t", keys);
        if (upset == ROLLBACK) OK(mirror_tag(&rig, "before", NULL));
        rig_apply("t", keys);
        rig_lookup("t", keys);
        if (upset == REMOVAL) rig_remove("t", keys_run(0, STEP_KEYS / 2));
        for (size_t at = 0; upset == EVICTION && at < ALL_KEYS; at += STEP_KEYS) {
            rig_lookup("t", (struct keys){others.at + at, STEP_KEYS});
            rig_upsert("t", (struct keys){others.at + at, STEP_KEYS});
        }
        if (upset == OTHER_KEYS) keys.at[0] = keys.at[1], keys.at[1] = others.at[0];
        if (upset == ROLLBACK) OK(mirror_rollback(&rig, "before", NULL, 0));
        for (int i = 0; upset == PROMOTION && i < 10; i++) rig_lookup("t", keys);
        rig_apply("t", keys);
        rig_check();
    }
}

enum { TABLES = 6, FEATURES = TABLES + 2, TABLE_KEYS = 2000, FEATURE_KEYS = 200 };

/* Starts a store with every row on the SSD. The last features use the first tables again, and
 * repeat half of their keys. Returns the number of distinct rows. */
static uint64_t start_cold(bool background, struct model_feature *features_out)
{
    embtier_store_options options = rig_options();
    options.dram_bytes = 8 * MIB;
    options.background = background;
    rig_start(&options);
    for (uint32_t t = 0; t < TABLES; t++) {
        char name[8];
        (void)snprintf(name, sizeof name, "t%u", t);
        struct model_spec spec = model_spec(name, 4 + 5 * t, (embtier_optimizer_kind)t);
        spec.admit_after = 1 + t % 2;
        rig_create_as(&spec);
        rig_upsert(name, keys_run(0, TABLE_KEYS));
    }
    rig_reopen();
    for (size_t f = 0; f < FEATURES; f++)
        features_out[f] =
            rig_feature(rig.live->tables[f % TABLES]->spec.name,
                        keys_every(f < TABLES ? 0 : 5 * FEATURE_KEYS / 2, FEATURE_KEYS, 5), f % 3);
    return TABLES * FEATURE_KEYS + (FEATURES - TABLES) * FEATURE_KEYS / 2;
}

Test(training, many_features_wait_for_the_ssd_once)
{
    struct model_feature features[FEATURES];
    for (int applies = 0; applies < 2; applies++) {
        uint64_t rows = start_cold(true, features);
        OK((applies ? mirror_apply_many : mirror_lookup_many)(&rig, features, FEATURES));
        COMPARE(stats_of(rig.store).ssd_waits, ==, 1);
        COMPARE(stats_of(rig.store).ssd_rows_read, ==, rows);
        OK(mirror_apply_many(&rig, features, FEATURES));
        COMPARE(stats_of(rig.store).ssd_waits, ==, 1);
    }
}

Test(training, a_prefetch_then_a_lookup_and_an_apply_read_each_row_once)
{
    struct model_feature features[FEATURES];
    for (int turn = 0; turn < 4; turn++) {
        rig_case("turn %d", turn);
        uint64_t rows = start_cold(turn % 2, features);
        size_t count = turn < 2 ? FEATURES : 1;
        if (count == 1) rows = FEATURE_KEYS;
        OK(mirror_prefetch_many(&rig, features, count));
        OK(mirror_lookup_many(&rig, features, count));
        OK(mirror_apply_many(&rig, features, count));
        embtier_stats stats = stats_of(rig.store);
        COMPARE(stats.ssd_rows_read, ==, rows);
        COMPARE(stats.prefetched_rows, ==, rows);
        COMPARE(stats.misses, ==, rows);
    }
}

Test(training, a_store_may_close_or_drop_a_table_with_prefetches_waiting)
{
    struct model_feature features[FEATURES];
    start_cold(true, features);
    for (int i = 0; i < 50; i++) OK(mirror_prefetch_many(&rig, features, FEATURES));
    OK(mirror_drop(&rig, "t1"));
    for (int i = 0; i < 50; i++) rig_prefetch("t0", keys_random(500, TABLE_KEYS));
    rig_reopen();
    rig_check();
}

enum { TRAINED_TYPES = EMBTIER_BFLOAT16 + 1, KIND_KEYS = 700 };

/* Creates a table for each optimizer, with all its slots, on each trainable row type, and one table
 * of each other row type. */
static void create_every_kind(struct mirror *mirror)
{
    int kinds = (int)list_length(EMBTIER_LIST_OPTIMIZERS);
    for (int i = 0; i < TRAINED_TYPES * kinds + 4; i++) {
        char name[32];
        bool trained = i < TRAINED_TYPES * kinds;
        embtier_optimizer_kind kind = trained ? (embtier_optimizer_kind)(i % kinds) : EMBTIER_SGD;
        (void)snprintf(name, sizeof name, "kind %d", i);
        struct model_spec spec = model_spec(name, 9 + (uint32_t)i, kind);
        spec.row_type = (embtier_row_type)(trained ? i / kinds : EMBTIER_INT8 + i % kinds);
        if (trained && (kind == EMBTIER_SGD || kind == EMBTIER_RMSPROP))
            spec.optimizer.momentum = 0.9;
        spec.optimizer.amsgrad = kind == EMBTIER_ADAM;
        spec.optimizer.centered = kind == EMBTIER_RMSPROP;
        if (is_plain(&spec)) spec.initializer.kind = EMBTIER_CONSTANT;
        OK(mirror_create(mirror, &spec));
    }
}

/* Takes one step on every table. twin, if not NULL, takes the same step. */
static void train_every_kind(struct mirror *twin)
{
    for (size_t t = 0; t < rig.live->table_count; t++) {
        const struct model_spec *spec = &rig.live->tables[t]->spec;
        struct model_feature feature =
            rig_feature(spec->name, keys_random(KIND_KEYS / 3, KIND_KEYS), 0);
        for (struct mirror *side = &rig; side; side = side == twin ? NULL : twin)
            OK(is_trained(spec) ? mirror_apply_many(side, &feature, 1)
                                : mirror_upsert(side, spec->name, feature.keys, feature.key_count,
                                                feature.gradients, NULL));
    }
}

Test(training, every_optimizer_and_row_type_gives_the_bits_of_memory_alone_through_every_file)
{
    struct mirror memory;
    embtier_store_options options = rig_options();
    options.path = NULL;
    options.dram_bytes = 32 * MIB;
    mirror_init(&memory, &options);
    OK(mirror_open(&memory));
    rig_start(NULL);
    create_every_kind(&rig);
    create_every_kind(&memory);
    train_every_kind(&memory);
    OK(mirror_snapshot(&rig, "base"));
    embtier_store *reader = open_reader("store", MIB);
    for (int step = 0; step < 4; step++) {
        train_every_kind(&memory);
        if (step == 1) rig_reopen();
        if (step == 2) OK(mirror_compact(&rig));
    }
    COMPARE(stats_of(rig.store).evictions, >, 0);
    COMPARE(stats_of(rig.store).compacted_rows, >, 0);
    OK(mirror_export_delta(&rig, "delta", "base"));
    OK(embtier_refresh(reader));
    embtier_store *copy = open_writer("base");
    OK(embtier_apply_delta(copy, "delta"));
    embtier_store *const stores[] = {memory.store, rig.store, reader, copy};
    for (size_t i = 0; i < COUNT_OF(stores); i++) {
        rig_case("store %zu", i);
        SAME(rig.live, stores[i]);
    }
    embtier_abandon(reader);
    embtier_abandon(copy);
    mirror_free(&memory);
}

/* int8 rows are copied in their stored form, since quantizing them again would change them. */
static void export_and_import(embtier_table *from, embtier_table *to)
{
    embtier_table_info info = info_of(from);
    int64_t *keys = rig_memory(KIND_KEYS, sizeof *keys);
    void *rows = rig_memory(KIND_KEYS, 8 * (size_t)info.dim);
    embtier_call_options options = call_options();
    options.stored_rows = info.row_type == EMBTIER_INT8 || info.dim % 2;
    options.slots = rig_memory((size_t)KIND_KEYS * info.slot_floats, sizeof(float));
    options.counts = rig_memory(KIND_KEYS, sizeof *options.counts);
    options.timestamps = rig_memory(KIND_KEYS, sizeof *options.timestamps);
    embtier_scan *scan;
    OK(embtier_scan_open(from, &scan));
    for (size_t count = 1; count;) {
        OK(embtier_scan_next(scan, KIND_KEYS, keys, rows, &count, &options));
        OK(embtier_upsert(to, keys, count, rows, &options));
    }
    embtier_scan_close(scan);
    OK(embtier_set_step(to, info.step));
}

Test(training, an_export_with_state_continues_bit_for_bit_in_another_store)
{
    embtier_store_options options = rig_options();
    options.path = "first";
    rig_start(&options);
    create_every_kind(&rig);
    for (int step = 0; step < 2; step++) train_every_kind(NULL);
    struct mirror first = rig;
    rig = (struct mirror){0};

    rig_start(NULL);
    create_every_kind(&rig);
    for (size_t t = 0; t < rig.live->table_count; t++) {
        embtier_table *from;
        const char *name = rig.live->tables[t]->spec.name;
        OK(embtier_table_open(first.store, name, &from));
        export_and_import(from, rig_table(name));
    }
    model_free(rig.live);
    rig.live = model_clone(first.live);
    mirror_free(&first);
    train_every_kind(NULL);
    rig_check();
}

enum { UPDATERS = 3, ADAM_KEYS = 1200, ADAM_DIM = 96, ADAM_STEPS = 30 };
static struct model_feature adam_batch;
static atomic_int updaters_done, failed_calls;

static void *update(void *table)
{
    for (int step = 0; step < ADAM_STEPS; step++)
        failed_calls += embtier_apply(table, adam_batch.keys, ADAM_KEYS, adam_batch.gradients,
                                      NULL) != EMBTIER_OK;
    updaters_done++;
    return NULL;
}

/* Every step is the same call, so a commit's step number determines all its weights and moments. */
Test(training, a_commit_beside_adam_holds_weights_and_moments_of_one_step)
{
    embtier_store_options options = rig_options();
    options.segment_bytes = 2 * MIB;
    rig_start(&options);
    embtier_table *table = rig_create("t", ADAM_DIM, EMBTIER_ADAM);
    struct model_table *model = rig.live->tables[0];
    adam_batch = rig_feature("t", keys_run(0, ADAM_KEYS), 0);
    rig_commit("");
    embtier_store *reader = open_reader("store", MIB);
    pthread_t threads[UPDATERS];
    for (int i = 0; i < UPDATERS; i++)
        REQUIRE(pthread_create(&threads[i], NULL, update, table) == 0);
    for (bool last = false; !last;) {
        last = updaters_done == UPDATERS;
        OK(embtier_commit(rig.store, NULL, 0, NULL));
        OK(embtier_refresh(reader));
        embtier_table *committed;
        embtier_table_info info;
        OK(embtier_table_open(reader, "t", &committed));
        OK(embtier_get_table_info(committed, &info, sizeof info));
        while (model->step < info.step) model_apply_many(rig.live, &adam_batch, 1);
        SAME(rig.live, reader);
    }
    for (int i = 0; i < UPDATERS; i++) pthread_join(threads[i], NULL);
    REQUIRE(failed_calls == 0 && model->step == (uint64_t)UPDATERS * ADAM_STEPS);
    OK(embtier_close(reader));
}
