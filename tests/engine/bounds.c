/* max_rows and expire_after: when a table prunes itself, what a failure leaves, and what it costs.
 */
#include "rig.h"

RIG_SUITE(bounds);

static void create(uint64_t max_rows, uint64_t expire_after, uint32_t admit_after)
{
    struct model_spec spec = model_spec("t", 2, EMBTIER_SGD);
    spec.max_rows = max_rows;
    spec.expire_after = expire_after;
    spec.admit_after = admit_after;
    rig_create_as(&spec);
}

static embtier_table_info info(void)
{
    return info_of(rig_table("t"));
}

Test(bounds, a_write_past_max_rows_keeps_the_newest_nine_tenths)
{
    embtier_store_options options = rig_options();
    for (int on_disk = 0; on_disk < 2; on_disk++) {
        options.path = on_disk ? "store" : NULL;
        rig_start(&options);
        create(100, 0, 1);
        for (size_t first = 0; first < 100; first += 10) rig_apply("t", keys_run(first, 10));
        if (on_disk) rig_reopen();
        COMPARE(info().rows, ==, 100);
        rig_upsert("t", keys_run(100, 1));
        COMPARE(info().rows, ==, 90);
        COMPARE(stats_of(rig.store).pruned_rows, ==, 11);
        rig_check();
        OK(mirror_insert(&rig, "t", keys_run(200, 500).at, 500, rig_random_floats(1000), NULL));
        COMPARE(info().rows, ==, 90);
        rig_check();
    }
}

Test(bounds, max_rows_also_bounds_the_keys_that_wait_for_admission)
{
    rig_start(NULL);
    create(100, 0, 2);
    for (size_t first = 0; first < 120; first += 20) rig_apply("t", keys_run(first, 20));
    COMPARE(info().waiting_keys, ==, 90);
    rig_apply("t", keys_run(0, 20));
    COMPARE(info().rows, ==, 0);
    rig_apply("t", keys_run(100, 20));
    COMPARE(info().rows, ==, 20);
    rig_check();
}

Test(bounds, a_row_expires_at_the_first_due_step_after_its_life)
{
    rig_start(NULL);
    create(0, 32, 1);
    for (size_t step = 1; step <= 45; step++) {
        rig_case("step %zu", step);
        rig_apply("t", keys_run(step, 1));
        if (step % 9 == 0) rig_reopen();
        COMPARE(info().rows, ==, step < 36 ? step : 33 + step % 4);
    }
    rig_check();
}

static bool stop(void *context)
{
    (void)context;
    return true;
}

/* An interrupt stands in for any failure. The fault sweeps inject the others. */
Test(bounds, a_pruning_that_fails_is_done_before_the_next_write)
{
    const float zeros[2 * 30] = {0};
    struct keys next = keys_run(1000, 1);
    for (int expires = 0; expires < 2; expires++) {
        rig_case("expires %d", expires);
        rig_start(NULL);
        create(expires ? 0 : 100, expires ? 2 : 0, 1);
        rig_apply("t", keys_run(0, 30));
        rig_apply("t", keys_run(30, 30));
        rig_apply("t", keys_run(60, 30));
        rig_commit(""); /* A pruning can be interrupted only while it reads the log. */
        embtier_table *table = rig_table("t");
        embtier_set_interrupt_check(stop, NULL);
        OK(embtier_apply(table, keys_run(90, 30).at, 30, zeros, NULL));
        model_apply(rig.live->tables[0], keys_run(90, 30).at, 30, zeros, NULL);
        REFUSED(embtier_apply(table, next.at, 1, zeros, NULL), EMBTIER_INTERRUPTED, "is pruned");
        REFUSED(embtier_upsert(table, next.at, 1, zeros, NULL), EMBTIER_INTERRUPTED, "is pruned");
        REFUSED(embtier_insert(table, next.at, 1, zeros, NULL, NULL), EMBTIER_INTERRUPTED, "'t'");
        embtier_set_interrupt_check(NULL, NULL);
        REQUIRE(info().rows == 120 && info().step == 4);
        COMPARE(stats_of(rig.store).pruning_failures, ==, 4);
        rig_upsert("t", next);
        COMPARE(info().rows, ==, 91);
        rig_check();
    }
}

Test(bounds, bad_bounds_are_refused)
{
    rig_start(NULL);
    struct model_spec spec = model_spec("t", 2, EMBTIER_SGD);
    spec.max_rows = UINT64_MAX;
    REFUSED(mirror_create(&rig, &spec), EMBTIER_INVALID, "max_rows must be below");
    spec.max_rows = 0;
    spec.expire_after = UINT64_MAX;
    REFUSED(mirror_create(&rig, &spec), EMBTIER_INVALID, "expire_after must be below");
    spec.expire_after = 1;
    spec.row_type = EMBTIER_INT8;
    REFUSED(mirror_create(&rig, &spec), EMBTIER_INVALID, "leave out expire_after");
}

/* Returns the bytes read from the log for each row written, in a run of new keys that fills a table
 * of that size four times. New keys need no reads, so pruning and compaction cause them all. */
static double bytes_read_per_row(size_t table_rows, bool expires)
{
    enum { BATCH = 50 };
    embtier_store_options options = rig_options();
    options.background = false;
    rig_start(&options);
    create(expires ? 0 : table_rows, expires ? table_rows / BATCH : 0, 1);
    float *values = rig_random_floats(2 * (size_t)BATCH);
    for (size_t first = 0; first < 4 * table_rows; first += BATCH) {
        struct keys keys = keys_run(first, BATCH);
        OK(embtier_apply(rig_table("t"), keys.at, BATCH, values, NULL));
        OK(embtier_upsert(rig_table("t"), keys.at, BATCH, values, NULL));
        /* Pruning reads nothing for a row that is only in the cache. */
        if (first % (table_rows / 4) == 0) OK(embtier_commit(rig.store, NULL, 0, NULL));
    }
    embtier_stats stats = stats_of(rig.store);
    COMPARE(stats.pruned_rows, >, 2 * table_rows);
    return (double)stats.ssd_bytes_read / (4 * (double)table_rows);
}

Test(bounds, the_work_for_each_row_does_not_grow_with_the_table)
{
    for (int expires = 0; expires < 2; expires++) {
        rig_case("expires %d", expires);
        double small = bytes_read_per_row(4000, expires);
        double large = bytes_read_per_row(32000, expires);
        COMPARE(large, >, 0);
        COMPARE(large, <, 1.5 * small);
    }
}
