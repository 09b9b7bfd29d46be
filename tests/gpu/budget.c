/* Which rows the GPU keeps, and how the tables share its budget. */
#include "training.h"

#include <math.h>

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
