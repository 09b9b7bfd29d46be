/* Opening a directory, committing, and what a reopen finds. */
#include "rig.h"

#include <sys/stat.h>
#include <unistd.h>

RIG_SUITE(commits);

Test(commits, abandon_forgets_writes_that_had_reached_the_log)
{
    rig_start(NULL);
    rig_create("t", 32, EMBTIER_ADAGRAD);
    rig_apply("t", keys_run(0, 8000));
    rig_commit("kept");
    uint64_t committed_bytes = stats_of(rig.store).dirty_bytes;
    rig_remove("t", keys_every(0, 2000, 4));
    for (int i = 0; i < 4; i++) rig_apply("t", keys_random(8000, 12000));
    COMPARE(stats_of(rig.store).dirty_bytes, >, 2 * committed_bytes);
    rig_abandon_and_open();
    rig_check();
    rig_apply("t", keys_run(7000, 2000)); /* A later commit must not adopt the abandoned rows. */
    rig_reopen();
    rig_check();
}

Test(commits, a_store_abandoned_before_its_first_commit_opens_empty)
{
    rig_start(NULL);
    rig_create("t", 32, EMBTIER_ADAGRAD);
    rig_apply("t", keys_run(0, 8000));
    rig_abandon_and_open();
    rig_check();
    COMPARE(stats_of(rig.store).commit, ==, 0);
    COMPARE(tree_of("store").bytes, <, 64 * KIB);
}

Test(commits, close_commits_each_kind_of_change_alone)
{
    rig_start(NULL);
    rig_commit("meta");
    for (int kind = 0; kind < 6; kind++) {
        rig_case("kind %d", kind);
        if (kind == 0) rig_create("t", 4, EMBTIER_SGD);
        if (kind == 1) rig_upsert("t", keys_run(0, 10));
        if (kind == 2) rig_apply("t", keys_run(0, 0));
        if (kind == 3) rig_apply("t", keys_run(0, 1));
        if (kind == 4) rig_remove("t", keys_run(1, 1));
        if (kind == 5) OK(mirror_drop(&rig, "t"));
        rig_reopen();
        rig_check();
        COMPARE(stats_of(rig.store).commit, ==, 2 + kind);
    }
}

Test(commits, opening_reading_and_closing_touch_no_file)
{
    rig_start(NULL);
    rig_create("t", 32, EMBTIER_ADAGRAD);
    rig_apply("t", keys_run(0, 8000));
    OK(mirror_close(&rig));
    uint64_t digest = tree_of("store").digest;
    OK(mirror_open(&rig));
    rig_check();
    OK(mirror_close(&rig));
    REQUIRE(tree_of("store").digest == digest);
}

Test(commits, meta_is_any_bytes_and_may_be_read_in_part)
{
    const size_t bytes = 3 * MIB + 1;
    const uint8_t *meta = (const uint8_t *)rig_random_floats(bytes / sizeof(float) + 1);
    rig_start(NULL);
    OK(mirror_commit(&rig, meta, bytes));
    rig_reopen();
    rig_check();
    uint8_t part[8] = {[7] = 77};
    size_t whole;
    OK(embtier_get_meta(rig.store, part, 7, &whole));
    REQUIRE(whole == bytes && memcmp(part, meta, 7) == 0 && part[7] == 77);
    OK(mirror_commit(&rig, NULL, 0));
    rig_reopen();
    OK(embtier_get_meta(rig.store, NULL, 0, &whole));
    COMPARE(whole, ==, 0);
}

Test(commits, opening_reads_keys_and_a_commit_writes_what_changed)
{
    embtier_store_options options = rig_options();
    options.segment_bytes = 0;
    rig_start(&options);
    rig_create("t", 64, EMBTIER_SGD);
    rig_upsert("t", keys_run(0, 100000));
    rig_reopen();
    embtier_stats opened = stats_of(rig.store);
    /* An uncompressed footer has 24 B for each row. */
    COMPARE(opened.ssd_bytes_read, <, 24 * opened.rows);
    for (int i = 0; i < 20; i++) {
        rig_apply("t", keys_random(10, 100000));
        rig_commit("");
    }
    COMPARE(stats_of(rig.store).ssd_bytes_written - opened.ssd_bytes_written, <, 16 * KIB * 20);
}

Test(commits, a_long_run_of_small_commits_reopens_at_any_point_and_leaves_few_files)
{
    embtier_store_options options = rig_options();
    options.segment_bytes = 0;
    rig_start(&options);
    rig_create("t", 2, EMBTIER_SGD);
    rig_upsert("t", keys_run(0, 5000));
    for (int i = 1; i <= 300; i++) {
        rig_apply("t", keys_random(3, 5000));
        rig_remove("t", keys_random(2, 5000));
        rig_commit("");
        if (i % 70 == 0) require_store_holds("store", rig.committed);
    }
    COMPARE(tree_of("store").files, <, 100);
    rig_abandon_and_open();
    rig_check();
}

Test(commits, no_store_is_made_for_a_reader_or_with_create_off)
{
    embtier_store_options options[] = {rig_options(), rig_options()};
    options[0].create = false;
    options[1].readonly = true;
    for (size_t i = 0; i < 2; i++) REFUSED(try_open(&options[i]), EMBTIER_NOT_FOUND, "store");
    REQUIRE(!path_exists("store") && mkdir("store", 0777) == 0);
    for (size_t i = 0; i < 2; i++) REFUSED(try_open(&options[i]), EMBTIER_NOT_FOUND, "store");
    REFUSED(embtier_verify("store", NULL), EMBTIER_NOT_FOUND, "store");
    COMPARE(tree_of("store").files, ==, 0);
    options[1].readonly = false;
    OK(try_open(&options[1]));
    OK(try_open(&options[0]));
}

Test(commits, a_path_that_holds_something_else_is_left_alone)
{
    REQUIRE(mkdir("photos", 0777) == 0 && mkdir("nested", 0777) == 0);
    REQUIRE(mkdir("nested/inner", 0777) == 0);
    save_file("photos/cat.jpg", "cat", 3);
    save_file("photos/download.tmp", "part", 4);
    save_file("file", "text", 4);
    uint64_t digest = tree_of(".").digest;
    const char *const paths[] = {"photos", "nested", "file"};
    embtier_store_options options = rig_options();
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        options.path = paths[i];
        REFUSED(try_open(&options), EMBTIER_EXISTS, paths[i]);
    }
    REQUIRE(tree_of(".").digest == digest);
}

Test(commits, a_file_of_the_users_inside_a_store_is_kept)
{
    rig_start(NULL);
    rig_create("t", 4, EMBTIER_SGD);
    rig_apply("t", keys_run(0, 100));
    save_file("store/notes.txt", "mine", 4);
    save_file("store/notes.tmp", "mine", 4);
    rig_reopen();
    OK(mirror_compact(&rig));
    OK(embtier_verify("store", NULL));
    REQUIRE(path_exists("store/notes.txt") && path_exists("store/notes.tmp"));
}

Test(commits, a_store_stays_where_it_was_opened_when_the_process_changes_directory)
{
    embtier_store_options options = rig_options();
    options.path = "./store/";
    rig_start(&options);
    rig_create("t", 32, EMBTIER_ADAGRAD);
    REQUIRE(mkdir("elsewhere", 0777) == 0 && chdir("elsewhere") == 0);
    rig_apply("t", keys_run(0, 8000));
    OK(mirror_close(&rig));
    COMPARE(tree_of(".").files, ==, 0);
    require_store_holds("../store", rig.committed);
}
