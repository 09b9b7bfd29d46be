/* Readers beside a writer in one process, and refresh. */
#include "model/scan_check.h"
#include "rig.h"

#include <pthread.h>

RIG_SUITE(readers);

enum { KEYS = 10000 };

static void start_with_rows(void)
{
    rig_start(NULL);
    rig_create("t", 16, EMBTIER_ADAGRAD);
    rig_apply("t", keys_run(0, KEYS));
    rig_commit("first");
}

Test(readers, a_reader_sees_commits_only_and_only_when_it_refreshes)
{
    start_with_rows();
    struct model *first = model_clone(rig.live);
    rig_apply("t", keys_run(KEYS / 2, KEYS));
    embtier_store *reader = open_reader("store", MIB);
    OK(embtier_refresh(reader));
    SAME(first, reader);
    rig_commit("second");
    SAME(first, reader);
    OK(embtier_refresh(reader));
    SAME(rig.live, reader);
    COMPARE(stats_of(reader).commit, ==, 2);

    rig_remove("t", keys_run(0, 10));
    OK(embtier_refresh(rig.store));
    rig_check();
    OK(embtier_close(reader));
    model_free(first);
}

Test(readers, every_write_is_refused_and_no_file_is_touched)
{
    start_with_rows();
    OK(mirror_close(&rig));
    uint64_t digest = tree_of("store").digest;
    rig.options.readonly = true;
    OK(mirror_open(&rig));
    const int64_t key = 0;
    const float row[16] = {1};
    struct model_spec spec = model_spec("u", 1, EMBTIER_SGD);
    REFUSED(mirror_apply(&rig, "t", &key, 1, row, NULL), EMBTIER_READ_ONLY, "read");
    REFUSED(mirror_upsert(&rig, "t", &key, 1, row, NULL), EMBTIER_READ_ONLY, "read");
    REFUSED(mirror_remove(&rig, "t", &key, 1, NULL), EMBTIER_READ_ONLY, "read");
    REFUSED(mirror_insert(&rig, "t", &key, 1, row, NULL), EMBTIER_READ_ONLY, "read");
    REFUSED(mirror_restrict(&rig, "t", 1, EMBTIER_BY_FREQUENCY), EMBTIER_READ_ONLY, "read");
    REFUSED(mirror_expire(&rig, "t", 0), EMBTIER_READ_ONLY, "read");
    REFUSED(mirror_remove_small(&rig, "t", 100), EMBTIER_READ_ONLY, "read");
    REFUSED(mirror_set_step(&rig, "t", 100), EMBTIER_READ_ONLY, "read");
    struct model_feature features[] = {model_feature("t", NULL, 0), model_feature("t", NULL, 0)};
    REFUSED(mirror_apply_many(&rig, features, 2), EMBTIER_READ_ONLY, "read");
    OK(mirror_prefetch_many(&rig, features, 2));
    REFUSED(mirror_create(&rig, &spec), EMBTIER_READ_ONLY, "read");
    spec.dim = rig.live->tables[0]->spec.dim;
    REFUSED(mirror_create_from(&rig, &spec, rig_table("t"), rig.live->tables[0]), EMBTIER_READ_ONLY,
            "read");
    REFUSED(mirror_drop(&rig, "t"), EMBTIER_READ_ONLY, "read");
    REFUSED(embtier_commit(rig.store, NULL, 0, NULL), EMBTIER_READ_ONLY, "read");
    REFUSED(embtier_compact(rig.store), EMBTIER_READ_ONLY, "read");
    REFUSED(embtier_apply_delta(rig.store, "delta"), EMBTIER_READ_ONLY, "read");
    rig_check();
    OK(mirror_close(&rig));
    REQUIRE(tree_of("store").digest == digest);
}

Test(readers, refresh_keeps_the_cached_rows_that_did_not_change)
{
    start_with_rows();
    struct keys all = keys_run(0, KEYS);
    embtier_store *reader = open_reader("store", 16 * MIB);
    COMPARE(rows_read_by_lookup(reader, "t", all), ==, KEYS);
    rig_apply("t", keys_every(0, 100, 50));
    rig_remove("t", keys_every(1, 100, 50));
    rig_commit("");
    OK(embtier_refresh(reader));
    COMPARE(rows_read_by_lookup(reader, "t", all), <=, 100);

    rig_upsert("t", keys_every(0, KEYS / 2, 2));
    OK(mirror_compact(&rig));
    COMPARE(stats_of(rig.store).compacted_rows, >, KEYS / 3);
    OK(embtier_refresh(reader));
    COMPARE(rows_read_by_lookup(reader, "t", keys_every(1, KEYS / 2, 2)), ==, 0);
    SAME(rig.live, reader);
    OK(embtier_close(reader));
}

Test(readers, refresh_drops_a_cached_row_that_changed_and_then_moved)
{
    start_with_rows();
    embtier_store *reader = open_reader("store", 16 * MIB);
    SAME(rig.live, reader);
    for (int turn = 0; turn < 2; turn++) {
        /* The new rows have the step and counts of the old ones. */
        rig_upsert("t", keys_run(0, KEYS));
        rig_commit("");
        rig_upsert("t", keys_every(0, KEYS / 2, 2));
        OK(mirror_compact(&rig));
        OK(embtier_refresh(reader));
        SAME(rig.live, reader);
        rig_reopen();
    }
    OK(embtier_close(reader));
}

Test(readers, refresh_reads_in_proportion_to_the_change)
{
    embtier_store_options options = rig_options();
    options.segment_bytes = 0;
    rig_start(&options);
    rig_create("t", 1, EMBTIER_SGD);
    rig_upsert("t", keys_run(0, 400000));
    rig_commit("");
    embtier_store *reader = open_reader("store", MIB);
    uint64_t opening = stats_of(reader).ssd_bytes_read;
    for (int i = 0; i < 10; i++) {
        rig_apply("t", keys_random(50, 400000));
        rig_commit("");
        OK(embtier_refresh(reader));
    }
    COMPARE((stats_of(reader).ssd_bytes_read - opening) / 10, <, opening / 50);
    OK(embtier_close(reader));
}

Test(readers, a_reader_many_commits_behind_keeps_its_own_and_then_catches_up)
{
    start_with_rows();
    struct model *first = model_clone(rig.live);
    embtier_store *reader = open_reader("store", MIB);
    rows_read_by_lookup(reader, "t", keys_run(0, 1000));
    for (int i = 1; i <= 150; i++) {
        rig_apply("t", keys_random(150, KEYS));
        rig_remove("t", keys_random(10, KEYS));
        rig_commit("");
        if (i % 40 == 0) OK(mirror_compact(&rig));
        if (i % 60 == 0) rig_reopen();
    }
    SAME(first, reader);
    OK(embtier_refresh(reader));
    SAME(rig.live, reader);
    OK(embtier_close(reader));
    model_free(first);
}

Test(readers, handles_follow_tables_through_a_refresh)
{
    start_with_rows();
    rig_create("u", 1, EMBTIER_SGD);
    rig_commit("");
    embtier_store *reader = open_reader("store", MIB);
    embtier_table *kept;
    embtier_table *dropped;
    embtier_table *again;
    OK(embtier_table_open(reader, "u", &kept));
    OK(embtier_table_open(reader, "t", &dropped));
    OK(mirror_drop(&rig, "t"));
    rig_create("t", 4, EMBTIER_SGD);
    rig_apply("t", keys_run(0, 10));
    rig_commit("");
    OK(embtier_refresh(reader));
    SAME(rig.live, reader);
    OK(embtier_table_open(reader, "u", &again));
    REQUIRE(again == kept);
    float row[16];
    REFUSED(embtier_lookup(dropped, &(int64_t){0}, 1, row, NULL), EMBTIER_NOT_FOUND, "'t'");
    OK(embtier_close(reader));
}

Test(readers, a_scan_outlasts_a_refresh_and_the_files_that_it_frees)
{
    start_with_rows();
    embtier_store *reader = open_reader("store", MIB);
    embtier_table *table;
    struct scan_check *check;
    OK(embtier_table_open(reader, "t", &table));
    OK(scan_check_open(rig.live->tables[0], table, &check));
    for (bool ended = false; !ended;) {
        const char *wrong;
        OK(scan_check_next(check, KEYS / 4, &ended, &wrong));
        OK(mirror_judge(&rig, wrong));
        rig_apply("t", keys_run(0, KEYS));
        scan_check_note(check, rig.live->tables[0]);
        OK(mirror_compact(&rig));
        OK(embtier_refresh(reader));
        rig_commit("");
    }
    scan_check_close(check);
    OK(embtier_close(reader));
}

Test(readers, readers_of_unlike_pace_and_budget_follow_random_calls)
{
    struct driver driver;
    struct driver_plan plan = driver_default_plan();
    plan.odds[DRIVER_COMMIT] = 30;
    plan.odds[DRIVER_DROP] = 2;
    plan.odds[DRIVER_ABANDON] = plan.odds[DRIVER_COMPACT] = 4;
    rig_start(NULL);
    driver_init(&driver, &rig, &plan, rig_seed(2));
    embtier_store *readers[] = {open_reader("store", 32 * MIB), open_reader("store", MIB)};
    for (int call = 1; call <= rig_length(240); call++) {
        rig_case("call %d", call);
        OK(driver_step(&driver));
        for (size_t i = 0; i < COUNT_OF(readers); i++) {
            if (call % (i ? 80 : 10)) continue;
            OK(embtier_refresh(readers[i]));
            SAME(rig.committed, readers[i]);
        }
    }
    driver_stop(&driver);
    for (size_t i = 0; i < COUNT_OF(readers); i++) OK(embtier_close(readers[i]));
}

Test(readers, a_try_is_done_unless_a_row_is_on_the_ssd_and_counts_only_then)
{
    start_with_rows();
    embtier_store *reader = open_reader("store", MIB);
    embtier_table *table = NULL;
    OK(embtier_table_open(reader, "t", &table));
    /* Half of these keys are absent. */
    struct keys keys = keys_run(KEYS - 100, 200);
    float rows[200][16], expected[200][16];
    embtier_feature feature = {sizeof feature, table, keys.at, keys.count, .rows_out = rows};
    OK(embtier_lookup(rig_table("t"), keys.at, keys.count, expected, NULL));
    rows_read_by_lookup(reader, "t", keys_run(KEYS - 99, 99));

    bool done = true;
    embtier_stats before = stats_of(reader);
    OK(embtier_try_lookup_many(reader, &feature, 1, &done));
    REQUIRE(!done);
    COMPARE(stats_of(reader).lookups, ==, before.lookups);
    COMPARE(stats_of(reader).ssd_bytes_read, ==, before.ssd_bytes_read);

    rows_read_by_lookup(reader, "t", keys_run(KEYS - 100, 1));
    OK(embtier_try_lookup_many(reader, &feature, 1, &done));
    REQUIRE(done && memcmp(rows, expected, sizeof rows) == 0);
    COMPARE(tier_of(reader, EMBTIER_TIER_DRAM).hits, ==, 100);
    COMPARE(stats_of(reader).absent, ==, 100);

    /* A packed table's index is on the SSD, so its absent keys may wait, but its cached rows do
     * not. */
    OK(embtier_pack(rig.store));
    OK(embtier_refresh(reader));
    rows_read_by_lookup(reader, "t", keys);
    OK(embtier_try_lookup_many(reader, &feature, 1, &done));
    REQUIRE(!done);
    feature.key_count = 100;
    OK(embtier_try_lookup_many(reader, &feature, 1, &done));
    REQUIRE(done);
    feature.rows_out = NULL;
    REFUSED(embtier_try_lookup_many(reader, &feature, 1, &done), EMBTIER_INVALID, "rows_out");
    OK(embtier_close(reader));
}

/* In commit v, the KEYS keys from v * SHIFT on exist, and each row has the value v. */
enum { SHIFT = 1000, VERSIONS = 12 };

static void write_version(embtier_table *table, size_t version)
{
    struct keys keys = keys_run(version * SHIFT, KEYS);
    float *rows = rig_memory(KEYS, sizeof *rows);
    for (size_t i = 0; i < KEYS; i++) rows[i] = (float)version;
    OK(embtier_remove(table, keys_run((version - 1) * SHIFT, SHIFT).at, SHIFT, NULL, NULL));
    OK(embtier_upsert(table, keys.at, KEYS, rows, NULL));
}

struct watcher {
    embtier_table *table;
    struct keys keys; /* One key in every SAMPLE. */
    size_t seen;
};
enum { SAMPLE = 50, WATCHED = (VERSIONS * SHIFT + KEYS) / SAMPLE };

static void *watch_versions(void *argument)
{
    struct watcher *watcher = argument;
    embtier_call_options options = call_options();
    options.missing = EMBTIER_MISSING_ZEROS;
    while (watcher->seen < VERSIONS) {
        float rows[WATCHED];
        OK(embtier_lookup(watcher->table, watcher->keys.at, WATCHED, rows, &options));
        size_t first = 0;
        while (first < WATCHED && rows[first] == 0) first++;
        size_t version = first * SAMPLE / SHIFT;
        for (size_t i = first; i < WATCHED; i++)
            COMPARE(rows[i], ==, i < first + KEYS / SAMPLE ? version : 0);
        COMPARE(version, >=, watcher->seen);
        watcher->seen = version;
    }
    return NULL;
}

Test(readers, lookups_beside_a_refresh_see_whole_commits_and_cache_no_old_row)
{
    embtier_store *writer = open_writer("versions");
    embtier_table_options options;
    embtier_table_options_init(&options, sizeof options);
    options.dim = 1;
    embtier_table *table = NULL;
    OK(embtier_table_create(writer, "t", &options, &table));
    write_version(table, 1);
    OK(embtier_commit(writer, NULL, 0, NULL));
    embtier_store *reader = open_reader("versions", MIB);
    struct watcher watcher = {.keys = keys_every(0, WATCHED, SAMPLE)};
    OK(embtier_table_open(reader, "t", &watcher.table));
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, watch_versions, &watcher) == 0);
    for (size_t version = 2; version <= VERSIONS; version++) {
        write_version(table, version);
        OK(embtier_compact(writer));
        OK(embtier_refresh(reader));
        COMPARE(stats_of(reader).rows, ==, KEYS);
    }
    pthread_join(thread, NULL);
    OK(embtier_close(reader));
    OK(embtier_close(writer));
}
