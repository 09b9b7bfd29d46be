/* Damage as a user meets it: it costs only the rows that it touches, shows in the stats, and is
 * reported and repaired. */
#include "rig.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

RIG_SUITE(damage);

enum { KEYS = 5000, DIM = 16 };

struct findings {
    char files[4096]; /* File names, each followed by a space. */
    int64_t keys[KEYS];
    size_t key_count;
    uint64_t unnamed_rows, rows_done, rows_total;
};

static void on_damage(void *context, const embtier_damage *damage)
{
    struct findings *findings = context;
    size_t used = strlen(findings->files);
    (void)snprintf(findings->files + used, sizeof findings->files - used, "%s ", damage->file);
    REQUIRE(*damage->cause && findings->key_count + damage->key_count <= KEYS);
    REQUIRE(!damage->key_count || strcmp(damage->table, "t") == 0);
    for (size_t i = 0; i < damage->key_count; i++)
        findings->keys[findings->key_count++] = damage->keys[i];
    findings->unnamed_rows += damage->unnamed_rows;
}

static void on_progress(void *context, uint64_t rows_done, uint64_t rows_total)
{
    struct findings *findings = context;
    REQUIRE(rows_done >= findings->rows_done);
    findings->rows_done = rows_done;
    findings->rows_total = rows_total;
}

static const struct findings *verify(embtier_status expected)
{
    embtier_verify_options options;
    embtier_verify_options_init(&options, sizeof options);
    options.context = rig_memory(1, sizeof(struct findings));
    options.on_damage = on_damage;
    options.on_progress = on_progress;
    uint64_t digest = tree_of("store").digest;
    REFUSED(embtier_verify("store", &options), expected, "");
    REQUIRE(tree_of("store").digest == digest);
    return options.context;
}

static void write_and_close(void)
{
    rig_start(NULL);
    rig_create("t", DIM, EMBTIER_SGD);
    rig_upsert("t", keys_run(0, KEYS));
    OK(mirror_close(&rig));
}

/* Finds the key's weights in the store's files by their bytes, and flips those bits in them.
 * Returns the path of the file. */
static const char *flip_in_row(int64_t key, uint8_t bits)
{
    const float *weights = model_get(rig.live->tables[0], key)->values;
    char *path = rig_memory(PATH_MAX, 1);
    glob_t files;
    REQUIRE(glob("store/*", 0, NULL, &files) == 0);
    for (size_t i = 0; i < files.gl_pathc && !*path; i++) {
        size_t bytes;
        uint8_t *data = load_file(files.gl_pathv[i], &bytes);
        uint8_t *row = memmem(data, bytes, weights, DIM * sizeof *weights);
        if (!row) continue;
        row[5] ^= bits;
        save_file(files.gl_pathv[i], data, bytes);
        (void)snprintf(path, PATH_MAX, "%s", files.gl_pathv[i]);
    }
    globfree(&files);
    REQUIRE(*path);
    return path;
}

static const char *damage_row(int64_t key)
{
    return flip_in_row(key, 4);
}

enum harm { FLIP_FOOTER, ZERO_FOOTER_PAGE, CUT, REMOVE, FILL_WITH_ZEROS };

/* The file is changed in place, so that hard links and open descriptors see the damage too. */
static void harm_file(const char *path, enum harm harm)
{
    size_t bytes;
    uint8_t *data = load_file(path, &bytes), *magic = memmem(data, bytes, "embtfoot", 8);
    size_t footer = magic ? (size_t)(magic - data) : 30;
    if (harm == FLIP_FOOTER) data[footer + 20] ^= 1;
    if (harm == ZERO_FOOTER_PAGE) memset(data + footer / 4096 * 4096, 0, 4096);
    if (harm == FILL_WITH_ZEROS) memset(data, 0, bytes);
    FILE *file = fopen(path, "r+b");
    REQUIRE(file && fwrite(data, bytes, 1, file) == 1 && fclose(file) == 0);
    if (harm == CUT) REQUIRE(truncate(path, (off_t)bytes / 2) == 0);
    if (harm == REMOVE) REQUIRE(unlink(path) == 0);
}

/* Returns how many files matched. */
static size_t harm_files(const char *pattern, enum harm harm)
{
    glob_t files = {0};
    glob(pattern, 0, NULL, &files);
    size_t count = files.gl_pathc;
    for (size_t i = 0; i < count; i++) harm_file(files.gl_pathv[i], harm);
    globfree(&files);
    return count;
}

static const struct findings *repair(uint64_t to_commit, embtier_status expected, const char *words)
{
    embtier_repair_options options;
    embtier_repair_options_init(&options, sizeof options);
    options.context = rig_memory(1, sizeof(struct findings));
    options.on_damage = on_damage;
    options.to_commit = to_commit;
    uint64_t digest = tree_of("store").digest;
    REFUSED(embtier_repair("store", &options), expected, words);
    REQUIRE(expected == EMBTIER_OK || tree_of("store").digest == digest);
    return options.context;
}

static const char *name_of(const char *path)
{
    return strrchr(path, '/') + 1;
}

Test(damage, a_sound_store_verifies_beside_its_writer)
{
    write_and_close();
    rig.options.background = false;
    OK(mirror_open(&rig));
    rig_upsert("t", keys_run(KEYS, 30000));
    const struct findings *findings = verify(EMBTIER_OK);
    REQUIRE(!*findings->files && findings->rows_done == KEYS && findings->rows_total == KEYS);
}

Test(damage, verify_names_the_files_and_keys_and_upsert_and_remove_repair_them)
{
    write_and_close();
    const int64_t keys[] = {driver_key(100), driver_key(4000)};
    const char *files[] = {name_of(damage_row(keys[0])), name_of(damage_row(keys[1]))};
    const struct findings *findings = verify(EMBTIER_CORRUPT);
    REQUIRE(findings->key_count == 2 && findings->unnamed_rows == 0);
    OK(mirror_open(&rig));
    for (size_t i = 0; i < 2; i++) {
        REQUIRE(strstr(findings->files, files[i]));
        REQUIRE(findings->keys[0] == keys[i] || findings->keys[1] == keys[i]);
        REFUSED(mirror_lookup(&rig, "t", &keys[i], 1, EMBTIER_MISSING_ZEROS), EMBTIER_CORRUPT,
                files[i]);
    }
    rig_lookup("t", keys_run(0, 100));
    rig_upsert("t", keys_run(100, 1));
    rig_remove("t", keys_run(4000, 1));
    rig_commit("");
    require_store_holds("store", rig.live);
}

Test(damage, a_reader_follows_the_repair_of_damaged_rows)
{
    write_and_close();
    damage_row(driver_key(7));
    damage_row(driver_key(4000));
    embtier_store *reader = open_reader("store", MIB);
    OK(mirror_open(&rig));
    rig_remove("t", keys_run(6, 3));
    rig_upsert("t", keys_run(4000, 1));
    rig_commit("");
    OK(embtier_refresh(reader));
    SAME(rig.live, reader);
    OK(embtier_close(reader));
}

Test(damage, an_apply_of_any_size_that_meets_a_damaged_row_changes_nothing)
{
    write_and_close();
    damage_row(driver_key(KEYS - 1));
    OK(mirror_open(&rig));
    const size_t counts[] = {1, 1000, 60000}; /* The last batch is several times the cache. */
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        struct keys keys = keys_run(counts[i] < KEYS ? KEYS - counts[i] : 0, counts[i]);
        REFUSED(
            mirror_apply(&rig, "t", keys.at, keys.count, rig_random_floats(keys.count * DIM), NULL),
            EMBTIER_CORRUPT, "");
    }
    rig_upsert("t", keys_run(KEYS - 1, 1));
    rig_check();
}

Test(damage, a_scan_stops_at_a_damaged_row_and_stands_there)
{
    write_and_close();
    const char *file = name_of(damage_row(driver_key(100)));
    OK(mirror_open(&rig));
    embtier_scan *scan;
    OK(embtier_scan_open(rig_table("t"), &scan));
    int64_t keys[50];
    float rows[50 * DIM];
    size_t count = 1;
    embtier_status status = EMBTIER_OK;
    while (status == EMBTIER_OK && count) {
        status = embtier_scan_next(scan, 50, keys, rows, &count, NULL);
        if (status != EMBTIER_OK) break;
        OK(mirror_judge(&rig, model_compare_lookup(rig.live->tables[0], keys, count, rows, NULL)));
    }
    REFUSED(status, EMBTIER_CORRUPT, file);
    REFUSED(embtier_scan_next(scan, 50, keys, rows, &count, NULL), EMBTIER_CORRUPT, file);
}

/* Scans the table and checks each row. Returns the number of rows. */
static uint64_t scan_around_damage(embtier_store *store, uint64_t *damaged_rows)
{
    embtier_table *table;
    embtier_scan *scan;
    OK(embtier_table_open(store, "t", &table));
    OK(embtier_scan_open(table, &scan));
    embtier_call_options options = call_options();
    options.damaged_rows = damaged_rows;
    int64_t keys[7];
    float rows[7 * DIM];
    uint64_t total = 0;
    for (size_t count = 1; count; total += count) {
        OK(embtier_scan_next(scan, COUNT_OF(keys), keys, rows, &count, &options));
        OK(mirror_judge(&rig, model_compare_lookup(rig.live->tables[0], keys, count, rows, NULL)));
    }
    embtier_scan_close(scan);
    return total;
}

Test(damage, a_scan_can_pass_over_damaged_rows_and_counts_them)
{
    write_and_close();
    damage_row(driver_key(100));
    damage_row(driver_key(4000));
    OK(mirror_open(&rig));
    uint64_t damaged_rows = 0;
    COMPARE(scan_around_damage(rig.store, &damaged_rows), ==, KEYS - 2);
    COMPARE(damaged_rows, ==, 2);
}

Test(damage, the_stats_and_the_health_show_a_damaged_row_until_it_is_replaced)
{
    write_and_close();
    const int64_t key = driver_key(100);
    damage_row(key);
    OK(mirror_open(&rig));
    OK(embtier_check_health(rig.store));
    REFUSED(mirror_lookup(&rig, "t", &key, 1, EMBTIER_MISSING_ZEROS), EMBTIER_CORRUPT, "");
    REQUIRE(stats_of(rig.store).damaged_rows == 1 && stats_of(rig.store).damaged_files == 1);
    REFUSED(embtier_check_health(rig.store), EMBTIER_CORRUPT, "embtier repair");
    rig_upsert("t", keys_run(100, 1));
    rig_commit("");
    REQUIRE(stats_of(rig.store).damaged_rows == 0 && stats_of(rig.store).damaged_files == 0);
    OK(embtier_check_health(rig.store));
}

Test(damage, compaction_frees_the_file_of_a_damaged_row_and_keeps_its_key_lost)
{
    for (int asked = 0; asked < 2; asked++) {
        write_and_close();
        const int64_t key = driver_key(100);
        const char *path = damage_row(key);
        OK(mirror_open(&rig));
        for (size_t i = 1; i < 10; i++) rig_remove("t", keys_every(i, KEYS / 10, 10));
        if (asked) REFUSED(mirror_compact(&rig), EMBTIER_CORRUPT, name_of(path));
        /* Automatic compaction tolerates one segment's worth of dead rows, so this loop makes
         * more. */
        for (int round = 0; round < 20 && path_exists(path); round++) {
            rig_upsert("t", keys_every(110, KEYS / 10 - 11, 10));
            rig_commit("");
        }
        REQUIRE(!path_exists(path) && stats_of(rig.store).damaged_rows == 1);
        COMPARE(stats_of(rig.store).background_failures, ==, !asked);

        /* The key stays marked as lost through further compactions, pruning and opens. */
        OK(mirror_compact(&rig));
        OK(embtier_expire(rig_table("t"), 0, NULL));
        rig_reopen();
        COMPARE(stats_of(rig.store).damaged_rows, ==, 1);
        REFUSED(mirror_lookup(&rig, "t", &key, 1, EMBTIER_MISSING_ZEROS), EMBTIER_CORRUPT, "");
        OK(mirror_close(&rig));
        const struct findings *findings = repair(EMBTIER_NEWEST_COMMIT, EMBTIER_OK, "");
        REQUIRE(findings->key_count == 1 && findings->keys[0] == key);
        model_remove(rig.live->tables[0], &key, 1);
        require_store_holds("store", rig.live);
    }
}

Test(damage, compaction_takes_a_damaged_row_from_the_cache_if_it_is_there)
{
    write_and_close();
    OK(mirror_open(&rig));
    rig_lookup("t", keys_run(100, 1));
    damage_row(driver_key(100));
    rig_remove("t", keys_every(1, KEYS / 2, 2));
    OK(mirror_compact(&rig));
    require_store_holds("store", rig.live);
}

Test(damage, a_damaged_footer_costs_no_row_and_a_repair_keeps_the_deltas_going)
{
    write_and_close();
    OK(embtier_restore("store", "linked"));
    COMPARE(harm_files("store/*.segment", FLIP_FOOTER), >, 1);
    for (int linked = 0; linked < 2; linked++) {
        embtier_store *reader = open_reader(linked ? "linked" : "store", MIB);
        SAME(rig.live, reader);
        REFUSED(embtier_check_health(reader), EMBTIER_CORRUPT, "");
        REFUSED(embtier_snapshot(reader, "snapshot"), EMBTIER_CORRUPT, "embtier repair");
        OK(embtier_close(reader));
    }
    REFUSED(embtier_restore("linked", "snapshot"), EMBTIER_CORRUPT, "footer");
    REQUIRE(!path_exists("snapshot"));

    const struct findings *findings = repair(EMBTIER_NEWEST_COMMIT, EMBTIER_OK, "");
    REQUIRE(*findings->files && findings->key_count + findings->unnamed_rows == 0);
    require_store_holds("store", rig.live);
    uint64_t digest = tree_of("store").digest;
    REQUIRE(!*repair(EMBTIER_NEWEST_COMMIT, EMBTIER_OK, "")->files);
    REQUIRE(tree_of("store").digest == digest);

    OK(mirror_open(&rig));
    rig_upsert("t", keys_run(0, 10));
    OK(mirror_export_delta(&rig, "delta", "linked"));
    embtier_store *copy = open_writer("linked");
    OK(embtier_apply_delta(copy, "delta"));
    OK(embtier_close(copy));
    require_store_holds("linked", rig.live);
}

Test(damage, a_damaged_footer_hides_no_key_of_another_block)
{
    rig_start(NULL);
    rig_create("t", DIM, EMBTIER_SGD);
    for (size_t block = 0; block < 3; block++) {
        rig_upsert("t", keys_run(10 * block, 10));
        rig_commit("");
    }
    OK(mirror_close(&rig));
    size_t bytes;
    const char *path = damage_row(driver_key(15));
    uint8_t *data = load_file(path, &bytes);
    ((uint8_t *)memmem(data + 8192, bytes - 8192, "embtfoot", 8))[20] ^= 1;
    save_file(path, data, bytes);
    const struct findings *findings = verify(EMBTIER_CORRUPT);
    REQUIRE(findings->key_count == 1 && findings->keys[0] == driver_key(15));
    COMPARE(findings->unnamed_rows, ==, 0);
}

/* All rows are cached, so the writer can read every one, whatever happens to its files. */
Test(damage, a_writer_leaves_a_whole_store_whatever_is_damaged_under_it)
{
    const char *const patterns[] = {"store/*.segment", "store/*.manifest", "store/*.history"};
    for (int i = 0; i < 3 * 5 * 2; i++) {
        const char *pattern = patterns[i % 3];
        enum harm harm = (enum harm)(i / 3 % 5);
        int commits = i / 15 ? 20 : 0;
        rig_case("%s, harm %d, %d commits", pattern, harm, commits);
        rig_start(NULL);
        rig_create("t", DIM, EMBTIER_SGD);
        rig_create("other", 1, EMBTIER_SGD);
        rig_upsert("t", keys_run(0, 2000));
        for (int commit = 0; commit < 3; commit++) rig_commit("");
        REQUIRE(harm_files(pattern, harm));
        for (int commit = 0; commit < commits; commit++) {
            rig_upsert("other", keys_run(commit, 1));
            rig_commit("");
        }
        /* The files must be sound before the close too, since the writer could crash now. */
        if (commits && i % 3) require_store_holds("store", rig.live);
        OK(mirror_close(&rig));
        require_store_holds("store", rig.live);
    }
}

Test(damage, a_writer_gives_up_no_row_of_a_file_that_may_be_on_its_way_back)
{
    for (enum harm harm = CUT; harm <= REMOVE; harm++) {
        write_and_close();
        size_t bytes;
        const char *path = flip_in_row(driver_key(100), 0);
        const uint8_t *data = load_file(path, &bytes);
        OK(mirror_open(&rig));
        harm_file(path, harm);
        OK(mirror_close(&rig));
        if (harm == CUT) verify(EMBTIER_CORRUPT);
        save_file(path, data, bytes);
        require_store_holds("store", rig.live);
    }
}

Test(damage, a_writers_snapshot_is_sound_or_is_not_made)
{
    write_and_close();
    OK(mirror_open(&rig));
    harm_files("store/*.segment", FLIP_FOOTER);
    harm_files("store/*.manifest", FILL_WITH_ZEROS);
    OK(mirror_snapshot(&rig, "sound"));
    require_store_holds("sound", rig.live);
    damage_row(driver_key(100));
    REFUSED(mirror_snapshot(&rig, "damaged"), EMBTIER_CORRUPT, "rows known to be lost: 1");
    REQUIRE(!path_exists("damaged"));
}

Test(damage, pruning_fails_rather_than_judge_a_row_that_no_footer_has)
{
    write_and_close();
    rig.options.background = false;
    OK(mirror_open(&rig));
    rig_apply("t", keys_run(KEYS, 1));
    harm_files("store/*.segment", ZERO_FOOTER_PAGE);
    REFUSED(embtier_expire(rig_table("t"), 0, NULL), EMBTIER_CORRUPT, "footer");
    COMPARE(stats_of(rig.store).rows, ==, KEYS + 1);
}

Test(damage, a_damaged_row_does_not_get_into_a_delta)
{
    rig_start(NULL);
    OK(mirror_snapshot(&rig, "base"));
    rig_create("t", DIM, EMBTIER_SGD);
    rig_upsert("t", keys_run(0, KEYS));
    OK(mirror_close(&rig));
    damage_row(driver_key(100));
    OK(mirror_open(&rig));
    size_t files = tree_of(".").files;
    REFUSED(embtier_export_delta(rig.store, "delta", "base"), EMBTIER_CORRUPT, "");
    COMPARE(tree_of(".").files, ==, files);
}

Test(damage, a_missing_file_costs_its_own_rows_and_no_key_reads_as_absent_until_the_repair)
{
    write_and_close();
    OK(mirror_open(&rig));
    rig_create("other", DIM, EMBTIER_SGD);
    OK(mirror_close(&rig));
    const int64_t key = driver_key(100);
    const char *path = flip_in_row(key, 0);
    REQUIRE(rename(path, "aside") == 0);
    uint64_t lost = verify(EMBTIER_CORRUPT)->unnamed_rows, damaged_rows = 0;
    REQUIRE(lost > 0 && lost < KEYS / 2);

    OK(mirror_open(&rig));
    COMPARE(stats_of(rig.store).damaged_rows, ==, lost);
    COMPARE(scan_around_damage(rig.store, &damaged_rows), ==, KEYS - lost);
    COMPARE(damaged_rows, ==, lost);
    REFUSED(mirror_lookup(&rig, "t", &key, 1, EMBTIER_MISSING_ZEROS), EMBTIER_CORRUPT, "repair");
    REFUSED(mirror_contains(&rig, "t", &key, 1, NULL), EMBTIER_CORRUPT, "repair");
    REFUSED(mirror_upsert(&rig, "t", &key, 1, rig_random_floats(DIM), NULL), EMBTIER_CORRUPT, "");
    rig_upsert("other", keys_run(0, 100));
    OK(mirror_compact(&rig));
    OK(mirror_close(&rig));

    /* No row has been dropped yet, so putting the file back restores the store. */
    REQUIRE(link("aside", path) == 0);
    require_store_holds("store", rig.live);
    REQUIRE(unlink(path) == 0);

    embtier_store *reader = open_reader("store", MIB);
    COMPARE(repair(EMBTIER_NEWEST_COMMIT, EMBTIER_OK, "")->unnamed_rows, ==, lost);
    OK(embtier_refresh(reader));
    OK(embtier_check_health(reader));
    COMPARE(stats_of(reader).rows, ==, KEYS + 100 - lost);
    damaged_rows = 0;
    COMPARE(scan_around_damage(reader, &damaged_rows), ==, KEYS - lost);
    COMPARE(damaged_rows, ==, 0);
    OK(embtier_close(reader));
    verify(EMBTIER_OK);
}

Test(damage, a_reader_stays_at_its_commit_if_the_next_has_lost_keys)
{
    write_and_close();
    struct model *then = model_clone(rig.live);
    embtier_store *reader = open_reader("store", MIB);
    OK(mirror_open(&rig));
    rig_upsert("t", keys_run(0, 10));
    OK(mirror_close(&rig));
    const char *path = flip_in_row(driver_key(0), 0);
    REQUIRE(rename(path, "aside") == 0);
    REFUSED(embtier_refresh(reader), EMBTIER_CORRUPT, name_of(path));
    SAME(then, reader);
    REQUIRE(rename("aside", path) == 0);
    OK(embtier_refresh(reader));
    SAME(rig.live, reader);
    OK(embtier_check_health(reader));
    OK(embtier_close(reader));
    model_free(then);
}

Test(damage, going_back_to_an_older_commit_is_said_and_asked_for)
{
    for (enum harm harm = REMOVE; harm <= FILL_WITH_ZEROS; harm++) {
        write_and_close();
        OK(mirror_open(&rig));
        rig_upsert("t", keys_run(0, 10));
        rig_commit("second");
        struct model *second = model_clone(rig.live);
        rig_upsert("t", keys_run(5, 10));
        rig_commit("third");
        repair(EMBTIER_NEWEST_COMMIT, EMBTIER_LOCKED, "");
        OK(mirror_close(&rig));
        repair(2, EMBTIER_INVALID, "no need");

        harm_files("store/*.manifest", harm);
        REFUSED(mirror_open(&rig), EMBTIER_CORRUPT, "embtier repair");
        repair(EMBTIER_NEWEST_COMMIT, EMBTIER_CORRUPT, "commit 2 (5000 rows, of which 0");
        repair(77, EMBTIER_CORRUPT, "77");
        repair(2, EMBTIER_OK, "");
        require_store_holds("store", second);
        model_free(second);
    }
}

Test(damage, the_commit_that_a_reader_held_is_not_taken_for_the_newest)
{
    write_and_close();
    struct model *first = model_clone(rig.live);
    embtier_store *reader = open_reader("store", MIB);
    OK(mirror_open(&rig));
    rig_upsert("t", keys_run(0, 10));
    OK(mirror_close(&rig));
    OK(embtier_close(reader));
    harm_files("store/*2.manifest", REMOVE);
    REFUSED(mirror_open(&rig), EMBTIER_CORRUPT, "newest manifest is missing");
    repair(EMBTIER_NEWEST_COMMIT, EMBTIER_CORRUPT, "commit 1 (");
    repair(1, EMBTIER_OK, "");
    require_store_holds("store", first);
    model_free(first);
}

Test(damage, a_cached_row_is_written_anew_once_any_read_finds_its_record_damaged)
{
    for (int background = 0; background < 2; background++) {
        write_and_close();
        rig.options.background = background;
        OK(mirror_open(&rig));
        rig_lookup("t", keys_run(100, 1));
        damage_row(driver_key(100));
        uint64_t damaged_rows = 0;
        scan_around_damage(rig.store, &damaged_rows);
        COMPARE(damaged_rows, ==, 1);
        OK(mirror_close(&rig));
        require_store_holds("store", rig.live);
    }
}
