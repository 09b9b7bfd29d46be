/* Deltas: a copy that follows them equals the source, and a wrong one changes nothing. */
#include "rig.h"

#include <stdio.h>

RIG_SUITE(deltas);

enum { KEYS = 9000 };

/* Makes the snapshot "base", and returns the writer of a store restored from it. */
static embtier_store *start_with_copy(void)
{
    rig_start(NULL);
    rig_create("t", 32, EMBTIER_ADAGRAD);
    rig_create("u", 3, EMBTIER_SGD);
    rig_apply("t", keys_run(0, KEYS));
    rig_apply("u", keys_run(0, 500));
    rig_commit("base");
    OK(mirror_snapshot(&rig, "base"));
    OK(embtier_restore("base", "copy"));
    return open_writer("copy");
}

/* More rows change than the cache holds, so most of them are cold by the end. */
static void change_add_and_remove(const char *meta)
{
    rig_apply("t", keys_random(5000, KEYS + 2000));
    rig_remove("t", keys_random(1000, KEYS + 2000));
    rig_commit(meta);
    rig_upsert("t", keys_random(1000, KEYS + 2000));
    rig_remove("u", keys_random(50, 500));
}

static void finish(embtier_store *copy)
{
    SAME(rig.live, copy);
    embtier_abandon(copy); /* Applying a delta commits, so nothing is lost. */
    require_store_holds("copy", rig.live);
}

static void require_refused(embtier_store *copy, const char *file, embtier_status status,
                            const struct model *model)
{
    uint64_t commit = stats_of(copy).commit;
    REFUSED(embtier_apply_delta(copy, file), status, file);
    COMPARE(stats_of(copy).commit, ==, commit);
    SAME(model, copy);
}

Test(deltas, a_chain_equals_a_full_copy_and_only_its_next_link_is_taken)
{
    const char *const snapshots[] = {"base", "first", "second", "third"};
    const char *const files[] = {"delta 1", "delta 2", "delta 3"};
    embtier_store *copy = start_with_copy();
    struct model *states[4] = {model_clone(rig.live)};
    for (size_t i = 0; i < 3; i++) {
        change_add_and_remove(files[i]);
        OK(mirror_export_delta(&rig, files[i], snapshots[i]));
        OK(mirror_snapshot(&rig, snapshots[i + 1]));
        states[i + 1] = model_clone(rig.live);
        if (i == 1) rig_reopen();
    }
    for (size_t i = 0; i < 3; i++) {
        for (size_t j = 0; j < 3; j++)
            if (j != i) require_refused(copy, files[j], EMBTIER_MISMATCH, states[i]);
        OK(embtier_apply_delta(copy, files[i]));
        if (i > 0) continue;
        OK(embtier_close(copy));
        copy = open_writer("copy");
    }
    finish(copy);
    for (size_t i = 0; i < 4; i++) model_free(states[i]);
}

Test(deltas, a_chain_may_take_each_snapshot_first_and_compact_between_links)
{
    embtier_store *copy = start_with_copy();
    const char *const snapshots[] = {"base", "first", "second"};
    for (size_t i = 0; i < 2; i++) {
        change_add_and_remove("");
        OK(mirror_snapshot(&rig, snapshots[i + 1]));
        OK(mirror_compact(&rig));
        OK(mirror_export_delta(&rig, "delta", snapshots[i]));
        OK(embtier_apply_delta(copy, "delta"));
        OK(embtier_compact(copy));
    }
    finish(copy);
}

Test(deltas, tables_are_added_dropped_and_recreated)
{
    embtier_store *copy = start_with_copy();
    embtier_table *old;
    OK(embtier_table_open(copy, "t", &old));
    OK(mirror_drop(&rig, "t"));
    OK(mirror_drop(&rig, "u"));
    rig_create("passing", 2, EMBTIER_SGD);
    rig_create("u", 3, EMBTIER_SGD); /* The same options, but none of the old rows. */
    rig_create("empty", 9, EMBTIER_ADAGRAD);
    rig_create("t", 5, EMBTIER_SGD);
    rig_apply("passing", keys_run(0, 10));
    rig_apply("u", keys_run(400, 200));
    rig_apply("t", keys_run(0, 200));
    rig_commit("");
    OK(mirror_drop(&rig, "passing"));
    OK(mirror_export_delta(&rig, "delta", "base"));
    OK(embtier_apply_delta(copy, "delta"));
    REFUSED(embtier_lookup(old, NULL, 0, NULL, NULL), EMBTIER_NOT_FOUND, "'t'");
    finish(copy);
}

Test(deltas, a_new_table_must_fit_its_batch_unless_the_open_overrides_it)
{
    embtier_store *copy = start_with_copy();
    struct model *base = model_clone(rig.live);
    rig.options.dram_bytes = 16 * MIB;
    rig_reopen();
    struct model_spec wide = model_spec("wide", 512, EMBTIER_SGD);
    wide.max_batch = 1280;
    rig_create_as(&wide);
    rig_apply("wide", keys_run(0, 10));
    OK(mirror_drop(&rig, "u"));
    OK(mirror_export_delta(&rig, "delta", "base"));
    REFUSED(embtier_apply_delta(copy, "delta"), EMBTIER_FULL, "max_batch is 1280; raise dram");
    SAME(base, copy);
    OK(embtier_close(copy));

    embtier_store_options options = rig_options();
    options.path = "copy";
    options.max_batch = 0;
    OK(embtier_open(&options, &copy));
    OK(embtier_apply_delta(copy, "delta"));
    rows_read_by_lookup(copy, "wide", keys_run(0, 1281));
    COMPARE(stats_of(copy).oversized_calls, ==, 0);
    SAME(rig.live, copy);
    embtier_abandon(copy);
    model_free(base);
}

Test(deltas, a_step_or_meta_alone_is_carried)
{
    embtier_store *copy = start_with_copy();
    rig_apply("u", keys_run(0, 0));
    rig_commit("only this");
    OK(mirror_export_delta(&rig, "delta", "base"));
    OK(embtier_apply_delta(copy, "delta"));
    finish(copy);
}

Test(deltas, rows_that_compaction_only_moved_are_left_out)
{
    embtier_store *copy = start_with_copy();
    rig_remove("t", keys_every(0, KEYS / 2, 2));
    rig_apply("t", keys_every(1, 10, 2));
    OK(mirror_compact(&rig));
    COMPARE(stats_of(rig.store).compacted_rows, >, KEYS / 3);
    rig_reopen();
    OK(mirror_export_delta(&rig, "delta", "base"));
    COMPARE(tree_of("delta").bytes, <, sizeof(int64_t) * KEYS);
    OK(embtier_apply_delta(copy, "delta"));
    finish(copy);
}

Test(deltas, an_upsert_with_an_old_timestamp_and_a_key_that_came_back_are_carried)
{
    embtier_store *copy = start_with_copy();
    embtier_call_options options = call_options();
    options.timestamps = &(uint64_t){0};
    OK(mirror_upsert(&rig, "u", keys_run(7, 1).at, 1, (float[]){1, 2, 3}, &options));
    rig_remove("t", keys_run(0, 100));
    rig_commit("");
    rig_upsert("t", keys_run(0, 50));
    OK(mirror_export_delta(&rig, "delta", "base"));
    OK(embtier_apply_delta(copy, "delta"));
    finish(copy);
}

Test(deltas, a_file_cut_short_or_damaged_is_refused)
{
    embtier_store *copy = start_with_copy();
    struct model *base = model_clone(rig.live);
    change_add_and_remove("");
    OK(mirror_export_delta(&rig, "delta", "base"));
    size_t bytes;
    uint8_t *data = load_file("delta", &bytes);
    const size_t cuts[] = {0, 10, bytes / 2, bytes - 1};
    for (size_t i = 0; i < COUNT_OF(cuts); i++) {
        save_file("broken", data, cuts[i]);
        require_refused(copy, "broken", EMBTIER_CORRUPT, base);
    }
    data[bytes - bytes / 10] ^= 1;
    save_file("broken", data, bytes);
    require_refused(copy, "broken", EMBTIER_CORRUPT, base);
    require_refused(copy, "absent", EMBTIER_NOT_FOUND, base);
    OK(embtier_apply_delta(copy, "delta"));
    finish(copy);
    model_free(base);
}

Test(deltas, a_copy_that_was_written_to_is_no_longer_the_base)
{
    embtier_store *copy = start_with_copy();
    change_add_and_remove("");
    OK(mirror_export_delta(&rig, "delta", "base"));
    embtier_table *table;
    OK(embtier_table_open(copy, "u", &table));
    OK(embtier_remove(table, keys_run(7, 1).at, 1, NULL, NULL));
    REFUSED(embtier_apply_delta(copy, "delta"), EMBTIER_MISMATCH, "delta");
    OK(embtier_commit(copy, "base", 4, NULL));
    REFUSED(embtier_apply_delta(copy, "delta"), EMBTIER_MISMATCH, "delta");
    OK(embtier_close(copy));
}

Test(deltas, a_store_with_the_same_history_is_still_another_base)
{
    OK(embtier_close(start_with_copy()));
    change_add_and_remove("");
    OK(mirror_export_delta(&rig, "delta", "base"));
    REQUIRE(rename("base", "their base") == 0);
    tree_remove("copy");
    embtier_store *copy = start_with_copy();
    require_refused(copy, "delta", EMBTIER_MISMATCH, rig.live);
    REFUSED(embtier_export_delta(rig.store, "other", "their base"), EMBTIER_MISMATCH, "their base");
    REFUSED(embtier_export_delta(rig.store, "other", "absent"), EMBTIER_NOT_FOUND, "absent");
    REQUIRE(!path_exists("other"));
    OK(embtier_close(copy));
}

Test(deltas, a_snapshot_that_diverged_is_no_base)
{
    embtier_store *copy = start_with_copy();
    OK(embtier_table_drop(copy, "u"));
    OK(embtier_snapshot(copy, "their snapshot"));
    change_add_and_remove("");
    OK(mirror_snapshot(&rig, "our snapshot"));
    REFUSED(embtier_export_delta(rig.store, "delta", "their snapshot"), EMBTIER_MISMATCH, "their");
    REFUSED(embtier_export_delta(copy, "delta", "our snapshot"), EMBTIER_MISMATCH, "our");
    OK(embtier_close(copy));

    embtier_store *base = open_writer("base");
    OK(embtier_table_drop(base, "u"));
    OK(embtier_close(base));
    REFUSED(embtier_export_delta(rig.store, "delta", "base"), EMBTIER_MISMATCH, "base");
    REQUIRE(!path_exists("delta"));
}

Test(deltas, a_reader_exports_its_own_commit_and_a_reader_of_the_copy_follows)
{
    embtier_store *copy = start_with_copy();
    embtier_store *follower = open_reader("copy", 16 * MIB);
    SAME(rig.live, follower);
    change_add_and_remove("");
    struct model *then = model_clone(rig.committed);
    embtier_store *reader = open_reader("store", MIB);
    change_add_and_remove("later");
    OK(embtier_export_delta(reader, "delta", "base"));
    OK(embtier_apply_delta(copy, "delta"));
    OK(embtier_refresh(follower));
    SAME(then, follower);
    OK(embtier_close(reader));
    OK(embtier_close(follower));
    OK(embtier_close(copy));
    model_free(then);
}

Test(deltas, random_calls_reach_a_copy_link_by_link)
{
    struct driver driver;
    struct driver_plan plan = driver_default_plan();
    plan.odds[DRIVER_DROP] = 4;
    embtier_store *copy = start_with_copy();
    driver_init(&driver, &rig, &plan, rig_seed(1));
    for (int link = 0; link < rig_length(5); link++) {
        rig_case("link %d", link);
        for (int call = 0; call < 40; call++) OK(driver_step(&driver));
        OK(mirror_export_delta(&rig, "delta", "base"));
        tree_remove("base");
        OK(mirror_snapshot(&rig, "base"));
        OK(embtier_apply_delta(copy, "delta"));
        SAME(rig.live, copy);
    }
    driver_stop(&driver);
    finish(copy);
}

Test(deltas, two_that_change_only_the_meta_apply_only_in_order)
{
    embtier_store *copy = start_with_copy();
    struct model *base = model_clone(rig.live);
    rig_commit("v1");
    OK(mirror_export_delta(&rig, "delta 1", "base"));
    OK(mirror_snapshot(&rig, "first"));
    rig_commit("v2");
    OK(mirror_export_delta(&rig, "delta 2", "first"));
    require_refused(copy, "delta 2", EMBTIER_MISMATCH, base);
    OK(embtier_apply_delta(copy, "delta 1"));
    OK(embtier_apply_delta(copy, "delta 2"));
    require_refused(copy, "delta 1", EMBTIER_MISMATCH, rig.live);
    finish(copy);
    model_free(base);
}

/* Each round has another kind of change between the export and the snapshot. */
Test(deltas, what_is_written_between_an_export_and_its_snapshot_leaves_no_gap)
{
    embtier_store *copy = start_with_copy(), *late = NULL;
    char since[16] = "base", file[16];
    for (int round = 0; round < 7; round++) {
        rig_case("round %d", round);
        (void)snprintf(file, sizeof file, "delta %d", round);
        rig_apply("t", keys_random(100, KEYS));
        rig_remove("t", keys_random(10, KEYS));
        OK(mirror_export_delta(&rig, file, since));
        OK(embtier_apply_delta(copy, file));
        SAME(rig.live, copy);
        /* The delta also applies to a store restored from the previous snapshot. */
        if (late) {
            OK(embtier_apply_delta(late, file));
            SAME(rig.live, late);
            OK(embtier_close(late));
        }
        /* A delta is large only if rows were removed between the last export and its snapshot. */
        if (round != 2 && round != 3) COMPARE(tree_of(file).bytes, <, 128 * KIB);

        if (round == 0) rig_apply("t", keys_random(100, KEYS + 100));
        if (round == 1) rig_remove("t", keys_random(100, KEYS));
        if (round == 2) OK(mirror_restrict(&rig, "t", KEYS / 2, EMBTIER_BY_TIMESTAMP));
        if (round == 3) {
            OK(mirror_drop(&rig, "u"));
            rig_create("v", 2, EMBTIER_SGD);
            rig_upsert("v", keys_run(0, 50));
        }
        if (round == 4) rig_commit("meta alone");
        if (round == 5) {
            rig_apply("t", keys_random(100, KEYS));
            OK(mirror_compact(&rig));
        }
        (void)snprintf(since, sizeof since, "snapshot %d", round);
        OK(mirror_snapshot(&rig, since));
        tree_remove("late");
        OK(embtier_restore(since, "late"));
        late = open_writer("late");
    }
    OK(embtier_close(late));
    OK(embtier_close(copy));
}
