/* Admission by admit_after: a waiting key has an exact count, which is as durable as a row but is
 * never returned as one. */
#include "rig.h"

RIG_SUITE(admission);

/* The smallest budget cannot cache this many counts. */
enum { KEYS = 30000 };

static void start(uint32_t admit_after)
{
    struct model_spec spec = model_spec("t", 2, EMBTIER_ADAGRAD);
    spec.admit_after = admit_after;
    rig_start(NULL);
    rig_create_as(&spec);
}

static void require_counts(embtier_store *store, uint64_t rows, uint64_t waiting)
{
    embtier_table *table;
    embtier_table_info info;
    size_t tables;
    OK(embtier_table_list(store, &table, 1, &tables));
    OK(embtier_get_table_info(table, &info, sizeof info));
    COMPARE(info.rows, ==, rows);
    COMPARE(info.waiting_keys, ==, waiting);
    REQUIRE(tables == 1 && stats_of(store).tables == 1 && stats_of(store).rows == rows);
}

Test(admission, a_key_gets_its_row_at_the_nth_apply_however_often_one_names_it)
{
    const struct keys thrice = {(int64_t[]){7, 7, 7}, 3};
    start(3);
    for (uint64_t step = 1; step <= 4; step++) {
        rig_lookup("t", thrice);
        rig_apply("t", thrice);
        require_counts(rig.store, step >= 3, step < 3);
        rig_check();
    }
    COMPARE(model_get(rig.live->tables[0], 7)->count, ==, 4);
}

Test(admission, counts_last_from_a_commit_and_no_further)
{
    struct keys all = keys_run(0, KEYS);
    start(3);
    rig_apply("t", all);
    rig_commit("");
    rig_apply("t", all);
    rig_apply("t", keys_run(0, 100));
    require_counts(rig.store, 100, KEYS - 100);
    rig_abandon_and_open();
    require_counts(rig.store, 0, KEYS);
    rig_apply("t", keys_run(0, KEYS / 2));
    OK(mirror_compact(&rig));
    rig_reopen();
    rig_apply("t", all);
    require_counts(rig.store, KEYS / 2, KEYS / 2);
    rig_check();
    OK(embtier_verify("store", NULL));
}

Test(admission, counts_reach_readers_snapshots_and_deltas)
{
    start(3);
    rig_apply("t", keys_run(0, 1000));
    OK(mirror_snapshot(&rig, "base"));
    embtier_store *reader = open_reader("store", MIB);
    require_counts(reader, 0, 1000);
    rig_apply("t", keys_run(500, 1000));
    rig_apply("t", keys_run(500, 100));
    rig_remove("t", keys_run(0, 50));
    OK(mirror_export_delta(&rig, "delta", "base"));
    OK(embtier_refresh(reader));
    require_counts(reader, 100, 1350);
    OK(embtier_close(reader));

    /* Training goes on in the copy. It admits the right keys only if its counts are right. */
    rig.options.path = "base";
    rig_reopen();
    OK(embtier_apply_delta(rig.store, "delta"));
    rig_apply("t", keys_run(0, 1500));
    require_counts(rig.store, 500, 1000);
    rig_check();
}

Test(admission, upsert_insert_remove_and_expire_clear_a_count_and_other_pruning_does_not)
{
    start(2);
    rig_apply("t", keys_run(0, 100));
    rig_apply("t", keys_run(100, 100));
    rig_reopen();
    rig_upsert("t", keys_run(0, 10));
    OK(mirror_insert(&rig, "t", keys_run(10, 10).at, 10, rig_random_floats(20), NULL));
    rig_remove("t", keys_run(100, 10));
    require_counts(rig.store, 20, 170);
    OK(mirror_restrict(&rig, "t", 5, EMBTIER_BY_FREQUENCY));
    OK(mirror_remove_small(&rig, "t", 100));
    require_counts(rig.store, 0, 170);
    OK(mirror_expire(&rig, "t", 0));
    require_counts(rig.store, 0, 90);
    rig_reopen();
    rig_apply("t", keys_run(0, 200));
    require_counts(rig.store, 90, 110);
    rig_check();
}

Test(admission, a_dropped_table_takes_its_counts_along)
{
    start(2);
    struct model_spec spec = rig.live->tables[0]->spec;
    rig_apply("t", keys_run(0, KEYS));
    OK(mirror_snapshot(&rig, "base"));
    OK(mirror_drop(&rig, "t"));
    embtier_table *table;
    REFUSED(embtier_table_open(rig.store, "t", &table), EMBTIER_NOT_FOUND, "'t'");
    rig_commit("");
    COMPARE(tree_of("store").bytes, <, 64 * KIB);
    rig_create_as(&spec);
    rig_apply("t", keys_run(0, 100));
    require_counts(rig.store, 0, 100);
    OK(mirror_export_delta(&rig, "delta", "base"));
    embtier_store *copy = open_writer("base");
    OK(embtier_apply_delta(copy, "delta"));
    require_counts(copy, 0, 100);
    OK(embtier_close(copy));
}
