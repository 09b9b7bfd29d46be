/* Damage as a user meets it: verify names the files and keys, and a write repairs them. */
#include "rig.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

RIG_SUITE(damage);

enum { KEYS = 5000, DIM = 16 };

struct findings {
    char files[4096]; /* Each name, then a space. */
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

/* Flips a bit of the key's weights, which are found by their bytes. Gives the file's path. */
static const char *damage_row(int64_t key)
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
        row[5] ^= 4;
        save_file(files.gl_pathv[i], data, bytes);
        (void)snprintf(path, PATH_MAX, "%s", files.gl_pathv[i]);
    }
    globfree(&files);
    REQUIRE(*path);
    return path;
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
    const size_t counts[] = {1, 1000, 60000}; /* The last is several times the cache. */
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

Test(damage, compaction_neither_drops_nor_launders_a_damaged_row)
{
    write_and_close();
    const int64_t key = driver_key(100);
    const char *path = damage_row(key);
    OK(mirror_open(&rig));
    rig_remove("t", keys_every(1, KEYS / 2, 2));
    REFUSED(mirror_compact(&rig), EMBTIER_CORRUPT, "");
    rig_abandon_and_open();
    REFUSED(mirror_lookup(&rig, "t", &key, 1, EMBTIER_MISSING_ZEROS), EMBTIER_CORRUPT, "");
    rig_upsert("t", keys_run(100, 1));
    OK(mirror_compact(&rig));
    REQUIRE(!path_exists(path));
    require_store_holds("store", rig.live);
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

Test(damage, a_missing_file_is_named_by_open_and_by_verify)
{
    write_and_close();
    const char *path = damage_row(driver_key(100));
    REQUIRE(unlink(path) == 0);
    uint64_t digest = tree_of("store").digest;
    REFUSED(mirror_open(&rig), EMBTIER_CORRUPT, name_of(path));
    REQUIRE(tree_of("store").digest == digest);
    const struct findings *findings = verify(EMBTIER_CORRUPT);
    REQUIRE(strstr(findings->files, name_of(path)) && findings->unnamed_rows > 0);
}
