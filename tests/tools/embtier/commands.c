/* The embtier program, on stores that the tests make and damage. */
#include "program.h"

#include <embtier.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { DIM = 16, ROWS = 2000, FIRST_KEY = -1000 };

#define OK(call) cr_assert_eq(call, EMBTIER_OK, "%s", embtier_last_error())
#define FILES_AND_SUMS "find store -type f | sort | xargs cksum"

TestSuite(cli, .init = sandbox_enter, .fini = sandbox_leave);

static int64_t keys[ROWS];
static float rows[ROWS][DIM];

static embtier_store *open_store(const char *path, uint64_t dram_bytes)
{
    embtier_store *store = NULL;
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.path = path;
    options.dram_bytes = dram_bytes;
    OK(embtier_open(&options, &store));
    return store;
}

/* Every weight of the table is a different number, so a test can find a row in the files. */
static embtier_table *add_table(embtier_store *store, const char *name, uint64_t max_batch)
{
    embtier_table *table = NULL;
    embtier_table_options options;
    embtier_table_options_init(&options, sizeof options);
    options.dim = DIM;
    options.max_batch = max_batch;
    options.has_seed = true;
    options.seed = UINT64_MAX;
    OK(embtier_table_create(store, name, &options, &table));
    for (int i = 0; i < ROWS; i++) {
        keys[i] = FIRST_KEY + i;
        for (int j = 0; j < DIM; j++) rows[i][j] = (float)(i * DIM + j) + 0.5F;
    }
    OK(embtier_upsert(table, keys, ROWS, rows, NULL));
    return table;
}

static void make_store(const char *path, const char *table_name)
{
    embtier_store *store = open_store(path, 16 << 20);
    add_table(store, table_name, 0);
    OK(embtier_close(store));
}

static void expect_rows(const char *path, size_t count)
{
    static float actual[ROWS][DIM];
    embtier_table *table = NULL;
    embtier_store *store = open_store(path, UINT64_C(4) << 30);
    OK(embtier_table_open(store, "users", &table));
    OK(embtier_lookup(table, keys, count, actual, NULL));
    cr_expect_arr_eq(actual, rows, count * sizeof *rows);
    embtier_abandon(store);
}

/* Flips one bit of a row in its segment file, and returns the file's name. */
static const char *damage_row(int index)
{
    static char path[512], bytes[1 << 20];
    cr_assert_eq(sscanf(run("ls -Sd store/*")->out, "%511s", path), 1);
    FILE *file = fopen(path, "r+");
    cr_assert_not_null(file);
    char *row = memmem(bytes, fread(bytes, 1, sizeof bytes, file), rows[index], sizeof *rows);
    cr_assert_not_null(row);
    cr_assert(fseek(file, row - bytes, SEEK_SET) == 0 && fputc(*row ^ 1, file) != EOF);
    cr_assert_eq(fclose(file), 0);
    return strchr(path, '/') + 1;
}

static long disk_kibibytes(void)
{
    return strtol(run("du -sk --apparent-size store")->out, NULL, 10);
}

Test(cli, info_shows_the_last_commit_beside_a_writer)
{
    embtier_store *store = open_store("store", 16 << 20);
    embtier_table *users = add_table(store, "users", 512);
    OK(embtier_apply(users, keys, 3, &rows[0][0], NULL));
    OK(embtier_remove(add_table(store, "items", 0), keys, 5, NULL, NULL));
    uint64_t commit;
    OK(embtier_commit(store, "epoch 3", 7, &commit));
    add_table(store, "not committed", 0);

    const json_t *info = json_of(run("embtier info store --json"));
    cr_expect_eq(count_of(info, "commit"), (int64_t)commit);
    cr_expect_eq(count_of(info, "meta_bytes"), 7);
    cr_expect_eq(count_of(info, "rows"), 3995);
    cr_expect_eq(count_of(info, "live_bytes"), 255680);
    const json_t *tables = json_object_get(info, "tables"), *first = json_array_get(tables, 0);
    cr_expect_eq(json_array_size(tables), 2);
    cr_expect_str_eq(text_of(first, "name"), "users");
    cr_expect_str_eq(text_of(first, "seed"), "18446744073709551615");
    cr_expect_eq(count_of(first, "dim"), DIM);
    cr_expect_eq(count_of(first, "step"), 1);
    cr_expect_eq(count_of(first, "max_batch"), 512);
    cr_expect_eq(real_of(json_object_get(first, "optimizer"), "lr"), 0.001);
    cr_expect_eq(count_of(json_array_get(tables, 1), "rows"), 1995);

    const struct outcome *text = run("embtier info store");
    cr_expect(strstr(text->out, "1,995") && strstr(text->out, "items"), "%s", text->out);
    cr_expect_eq(run("embtier verify store")->status, 0);
    expect_error(run("embtier compact store"), 1, "writer");
    embtier_abandon(store);
}

Test(cli, info_and_verify_change_no_file)
{
    make_store("store", "users");
    const struct outcome *outcome =
        run(FILES_AND_SUMS " > before && embtier info store && "
                           "embtier verify store && " FILES_AND_SUMS " | cmp - before");
    cr_expect_eq(outcome->status, 0, "%s", outcome->err);
    const json_t *report = json_of(run("embtier verify store --json"));
    cr_expect(json_is_true(json_object_get(report, "ok")));
    cr_expect_eq(count_of(report, "rows"), ROWS);
}

Test(cli, verify_names_the_damaged_file_and_key)
{
    make_store("store", "users");
    const char *file = damage_row(223);

    const struct outcome *outcome = run("embtier verify store");
    cr_expect_eq(outcome->status, 1);
    cr_expect(strstr(outcome->out, file) && strstr(outcome->out, "keys: -777\n"), "%s",
              outcome->out);

    outcome = run("embtier verify store --json");
    cr_expect_eq(outcome->status, 1);
    cr_expect(json_is_false(json_object_get(outcome->json, "ok")));
    cr_expect_eq(count_of(outcome->json, "lost_rows"), 1);
    const json_t *damage = json_array_get(json_object_get(outcome->json, "damage"), 0);
    cr_expect_str_eq(text_of(damage, "file"), file);
    cr_expect_str_eq(text_of(damage, "table"), "users");
    cr_expect_eq(json_integer_value(json_array_get(json_object_get(damage, "keys"), 0)), -777);
}

Test(cli, a_damaged_table_is_exported_only_if_asked_and_then_less_that_row)
{
    make_store("store", "users");
    damage_row(223);
    expect_error(run("embtier export store users rows.safetensors"), 1, "--skip-damaged");
    const json_t *report =
        json_of(run("embtier export store users copy --format embtier --skip-damaged --json"));
    cr_expect(count_of(report, "rows") == ROWS - 1 && count_of(report, "damaged_rows") == 1);
    cr_expect_eq(count_of(json_of(run("embtier verify copy --json")), "rows"), ROWS - 1);
    expect_error(run("embtier snapshot store snapshot"), 1, "embtier repair");
}

Test(cli, repair_names_every_lost_key_and_leaves_a_sound_store)
{
    make_store("store", "users");
    for (int row = 0; row < 30; row++) damage_row(200 + row);
    const struct outcome *outcome = run("cp -r store copy && embtier repair store");
    cr_expect_eq(outcome->status, 0, "%s", outcome->err);
    for (int row = 0; row < 30; row++) {
        char key[16];
        (void)snprintf(key, sizeof key, " %d", FIRST_KEY + 200 + row);
        cr_expect(strstr(outcome->out, key), "%s", outcome->out);
    }
    cr_expect_eq(count_of(json_of(run("embtier verify store --json")), "rows"), ROWS - 30);
    cr_expect(strstr(run("embtier repair store")->out, "No damage"));
    cr_expect_eq(count_of(json_of(run("embtier repair copy --json")), "lost_rows"), 30);
}

Test(cli, repair_goes_back_only_when_told_to)
{
    make_store("store", "users");
    make_store("store", "items");
    expect_error(run("rm store/*.manifest && embtier info store"), 1, "embtier repair");
    expect_error(run("embtier repair store"), 1, "commit 1 (2000 rows");
    cr_expect(strstr(run("embtier repair store --to-commit 1")->out, "commit 1"));
    expect_rows("store", ROWS);
}

Test(cli, verify_accounts_for_every_row_of_a_missing_file)
{
    make_store("store", "users");
    const struct outcome *outcome =
        run("rm \"$(ls -Sd store/* | head -n 1)\" && embtier verify store --json");
    cr_expect_eq(outcome->status, 1);
    cr_expect_eq(count_of(outcome->json, "lost_rows"), ROWS);
}

Test(cli, compact_frees_dead_rows_whatever_the_stored_max_batch)
{
    /* This batch is more than the default budget holds. */
    embtier_store *store = open_store("store", UINT64_C(4) << 30);
    embtier_table *table = add_table(store, "users", 20000000);
    OK(embtier_commit(store, NULL, 0, NULL));
    OK(embtier_remove(table, keys + 1400, ROWS - 1400, NULL, NULL));
    OK(embtier_commit(store, "meta", 4, NULL));
    OK(embtier_close(store));

    long before = disk_kibibytes();
    const json_t *report = json_of(run("embtier compact store --json"));
    cr_expect_lt(count_of(report, "disk_bytes"), count_of(report, "disk_bytes_before"));
    cr_expect_leq(disk_kibibytes(), before - 600 * DIM * 4 / 1024);
    cr_expect_eq(count_of(json_of(run("embtier info store --json")), "meta_bytes"), 4);
    expect_rows("store", 1400);
}

Test(cli, no_command_makes_a_store_where_there_is_none)
{
    static const char *const commands[] = {"info %s", "verify %s",       "compact %s",
                                           "pack %s", "snapshot %s new", "restore %s new"};
    static const char *const places[] = {"absent", "empty", "other"};
    run("mkdir empty other && echo precious > other/notes");
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++) {
        for (size_t j = 0; j < sizeof places / sizeof *places; j++) {
            char command[64];
            snprintf(command, sizeof command, commands[i], places[j]);
            const struct outcome *outcome = run("embtier %s --json", command);
            expect_error(outcome, 1, places[j]);
            cr_expect(strstr(text_of(outcome->json, "error"), places[j]));
        }
    }
    cr_expect_str_eq(run("find . | LC_ALL=C sort")->out, ".\n./empty\n./other\n./other/notes\n");
}

Test(cli, a_snapshot_restores_after_its_store_is_gone)
{
    make_store("store", "users");
    json_of(run("embtier snapshot store kept --json"));
    expect_error(run("embtier snapshot store kept"), 1, "kept");
    json_of(run("rm -r store && embtier restore kept again --json"));
    expect_rows("again", ROWS);
}

/* The writer goes on appending to the files that the snapshot has linked. */
Test(cli, a_snapshot_taken_beside_the_writer_is_a_base_for_its_deltas)
{
    embtier_store *store = open_store("store", 16 << 20);
    embtier_table *users = add_table(store, "users", 0);
    OK(embtier_commit(store, NULL, 0, NULL));
    json_of(run("embtier snapshot store base --json"));
    for (int i = 0; i < ROWS / 2; i++) rows[i][0] = -(float)i;
    OK(embtier_upsert(users, keys, ROWS / 2, rows, NULL));
    OK(embtier_remove(users, keys + ROWS - 5, 5, NULL, NULL));
    OK(embtier_export_delta(store, "delta", "base"));
    OK(embtier_close(store));

    store = open_store("base", 16 << 20);
    OK(embtier_apply_delta(store, "delta"));
    OK(embtier_close(store));
    cr_expect_eq(count_of(json_of(run("embtier verify base --json")), "rows"), ROWS - 5);
    expect_rows("base", ROWS - 5);
    expect_rows("store", ROWS - 5);
}

static int64_t rows_of(const char *arguments)
{
    return count_of(json_of(run("embtier %s --json", arguments)), "rows");
}

static const json_t *listed_versions(void)
{
    return json_object_get(json_of(run("embtier versions store --json")), "versions");
}

Test(cli, a_version_is_listed_and_read_beside_a_writer_and_its_disk_returns)
{
    make_store("store", "users");
    cr_expect(strstr(run("embtier versions store")->out, "no versions"));
    time_t before = time(NULL);
    int64_t commit = count_of(json_of(run("embtier tag store monday --json")), "commit");
    embtier_store *store = open_store("store", 16 << 20);
    OK(embtier_table_drop(store, "users"));
    OK(embtier_tag(store, "empty", NULL));

    cr_expect_eq(json_array_size(listed_versions()), 2);
    const json_t *monday = json_array_get(listed_versions(), 0);
    cr_expect_str_eq(text_of(monday, "name"), "monday");
    cr_expect_eq(count_of(monday, "commit"), commit);
    cr_expect_gt(count_of(monday, "bytes_held"), (int64_t)sizeof rows);
    struct tm parts = {0};
    cr_assert(strptime(text_of(monday, "time"), "%Y-%m-%dT%H:%M:%SZ", &parts));
    cr_expect(timegm(&parts) >= before && timegm(&parts) <= time(NULL) + 1);
    cr_expect_eq(rows_of("info store"), 0);
    cr_expect_eq(rows_of("info store --version monday"), ROWS);
    cr_expect_eq(rows_of("verify store --version monday"), ROWS);
    cr_expect_eq(rows_of("export store users u.safetensors --version monday"), ROWS);
    json_of(run("embtier snapshot store copy --version monday --json"));
    expect_rows("copy", ROWS);
    expect_error(run("embtier info store --version tuesday"), 1, "no version 'tuesday'");
    expect_error(run("embtier rollback store monday"), 1, "writer");
    OK(embtier_close(store));

    long held_kibibytes = disk_kibibytes();
    json_of(run("embtier tag store monday --delete --json"));
    cr_expect_lt(disk_kibibytes(), held_kibibytes - (long)sizeof rows / 1024);
    expect_error(run("embtier tag store monday --delete"), 1, "no version 'monday'");
}

Test(cli, rollback_takes_the_named_tables_or_the_whole_store)
{
    embtier_store *store = open_store("store", 16 << 20);
    embtier_table *tables[] = {add_table(store, "users", 0), add_table(store, "items", 0),
                               add_table(store, "ads", 0)};
    OK(embtier_tag(store, "full", NULL));
    for (size_t t = 0; t < 3; t++) OK(embtier_remove(tables[t], keys, (size_t)1 << t, NULL, NULL));
    add_table(store, "newer", 0);
    OK(embtier_close(store));

    expect_error(run("embtier rollback store"), 1, "give the NAME");
    expect_error(run("embtier rollback store full --table ads --table newer"), 1,
                 "no table 'newer'");
    cr_expect_eq(rows_of("info store"), 4 * ROWS - 7);
    const json_t *report =
        json_of(run("embtier rollback store --table users full --table ads --json"));
    cr_expect_eq(json_array_size(json_object_get(report, "tables")), 2);
    cr_expect_eq(rows_of("info store"), 4 * ROWS - 2);
    cr_expect_eq(run("embtier rollback store full")->status, 0);
    cr_expect_eq(rows_of("info store"), 3 * ROWS);
    expect_rows("store", ROWS);
}

Test(cli, rollback_with_no_name_undoes_the_last_replace_that_succeeded)
{
    make_store("store", "users");
    const char *const replace = "embtier import store users - --replace --force";
    cr_expect(strstr(run("echo a 1 2 | %s", replace)->out, "tag STORE previous --delete"));
    json_of(run("embtier rollback store --json"));
    expect_rows("store", ROWS);

    json_of(run("echo a 1 2 | %s --json", replace));
    cr_expect_str_eq(
        text_of(json_of(run("printf 'a 1\\nb 2\\n' | %s --json", replace)), "kept_version"),
        "previous");
    /* These rows fit in the cache, so it is their commit that meets the limit. */
    expect_error(run("seq -f '%%g 1 2' 20000 | (ulimit -f 128; %s)", replace), 1, "too large");
    cr_expect_eq(json_array_size(listed_versions()), 1);
    cr_expect_eq(rows_of("info store"), 2);
    json_of(run("embtier rollback store --json"));
    cr_expect_eq(rows_of("info store"), 1);
}

Test(cli, a_version_name_stays_text)
{
    make_store("store", "users");
    const char *const name = "'a \"b\" %s\xc2\x9b\xff'", *const shown = "a \"b\" %s\\xc2\\x9b\\xff";
    cr_expect(strstr(run("embtier tag store %s", name)->out, shown));
    cr_expect(strstr(run("embtier versions store")->out, shown));
    cr_expect_str_eq(text_of(json_array_get(listed_versions(), 0), "name"),
                     "a \"b\" %s\xc2\x9b\\xff");
    cr_expect(strstr(run("embtier rollback store %s", name)->out, shown));
    expect_error(run("embtier rollback store other"), 1, shown);
    expect_error(run("embtier tag store 'a\033[2J'"), 1, "control character");
}

Test(cli, names_and_paths_are_valid_in_json_and_harmless_on_a_terminal)
{
    make_store("a\033[2J\xff", "\"caf\xc3\xa9\\");
    const json_t *info = json_of(run("embtier info a* --json"));
    cr_expect_str_eq(text_of(info, "store"), "a\033[2J\\xff");
    cr_expect_str_eq(text_of(json_array_get(json_object_get(info, "tables"), 0), "name"),
                     "\"caf\xc3\xa9\\");
    cr_expect(strstr(run("embtier info a*")->out, "a\\x1b[2J\\xff"));
    expect_error(run("embtier info 'b\033[2J\xc2\x9b'"), 1, "b\\x1b[2J\\xc2\\x9b");
}

Test(cli, progress_shows_only_on_a_terminal)
{
    make_store("store", "users");
    const struct outcome *outcome = run_on_terminal("embtier verify store --json");
    json_of(outcome);
    cr_expect(strstr(outcome->err, "Verifying"), "%s", outcome->err);
    cr_expect(strstr(run_on_terminal("embtier compact store")->err, "Compacting"));
    cr_expect_str_empty(run("embtier verify store && embtier compact store")->err);
}

Test(cli, help_has_examples_and_misuse_exits_with_2)
{
    static const char *const commands[] = {"",     "info",     "verify",  "compact",
                                           "pack", "snapshot", "restore", "versions",
                                           "tag",  "rollback"};
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++) {
        const struct outcome *outcome = run("embtier %s --help", commands[i]);
        cr_expect(outcome->status == 0 && strstr(outcome->out, "Examples:\n  embtier "));
        expect_error(run("embtier %s", commands[i]), 2, "--help");
    }
    expect_error(run("embtier inf store"), 2, "'inf' is not a command");
    expect_error(run("embtier info store --fast"), 2, "'--fast' is not a flag");
    expect_error(run("embtier verify store --all"), 2, "write --all-keys in full");
    expect_error(run("embtier export store t file --form npy"), 2, "write --format in full");
    expect_error(run("embtier info store again"), 2, "unexpected argument 'again'");
    expect_error(run("embtier --help > /dev/full"), 1, "cannot write to standard output");
}
