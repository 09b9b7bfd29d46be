/* Snapshots, and restoring a store from one. */
#include "rig.h"

#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

RIG_SUITE(snapshots);

static void start_with_rows(void)
{
    rig_start(NULL);
    rig_create("wide", 32, EMBTIER_ADAGRAD);
    rig_create("narrow", 3, EMBTIER_SGD);
    rig_create("empty", 1, EMBTIER_SGD);
    rig_apply("wide", keys_run(0, 6000));
    rig_commit("step 1");
    rig_remove("wide", keys_every(0, 500, 7));
    rig_apply("narrow", keys_run(0, 1000));
}

static void overwrite_and_compact(void)
{
    rig_apply("wide", keys_random(9000, 7000));
    rig_apply("narrow", keys_run(500, 1000));
    rig_commit("later");
    OK(mirror_compact(&rig));
}

Test(snapshots, a_snapshot_stays_as_it_was_while_its_store_goes_on_and_goes_away)
{
    start_with_rows();
    OK(mirror_snapshot(&rig, "snapshot"));
    require_store_holds("store", rig.live);
    struct model *then = model_clone(rig.live);
    uint64_t digest = tree_of("snapshot").digest;
    overwrite_and_compact();
    rig_reopen();
    overwrite_and_compact();
    rig_start(NULL);
    REQUIRE(tree_of("snapshot").digest == digest);
    require_store_holds("snapshot", then);
    model_free(then);
}

Test(snapshots, a_snapshot_links_the_rows_and_copies_none)
{
    start_with_rows();
    rig_commit("");
    embtier_stats before = stats_of(rig.store);
    OK(mirror_snapshot(&rig, "snapshot"));
    COMPARE(stats_of(rig.store).ssd_bytes_written - before.ssd_bytes_written, <,
            before.live_bytes / 20);
}

Test(snapshots, a_restored_store_and_a_snapshot_may_be_written_without_harm_to_each_other)
{
    start_with_rows();
    OK(mirror_snapshot(&rig, "snapshot"));
    OK(embtier_restore("snapshot", "restored"));
    struct model *then = model_clone(rig.live);
    const char *const paths[] = {"restored", "snapshot", "store"};
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        rig_case("writing to %s", paths[i]);
        mirror_abandon(&rig);
        model_free(rig.committed);
        rig.committed = model_clone(then);
        rig.options.path = paths[i];
        OK(mirror_open(&rig));
        overwrite_and_compact();
        require_store_holds(paths[i], rig.live);
        for (size_t j = i + 1; j < COUNT_OF(paths); j++) require_store_holds(paths[j], then);
    }
    model_free(then);
}

Test(snapshots, restoring_a_live_store_takes_its_last_commit)
{
    start_with_rows();
    OK(embtier_restore("store", "restored"));
    struct model *then = model_clone(rig.committed);
    overwrite_and_compact();
    require_store_holds("restored", then);
    rig_check();
    model_free(then);
}

Test(snapshots, a_reader_takes_the_commit_that_it_stands_at)
{
    start_with_rows();
    embtier_store *reader = open_reader("store", MIB);
    struct model *then = model_clone(rig.committed);
    overwrite_and_compact();
    OK(embtier_snapshot(reader, "snapshot"));
    OK(embtier_close(reader));
    overwrite_and_compact();
    require_store_holds("snapshot", then);
    model_free(then);
}

Test(snapshots, files_are_copied_across_file_systems)
{
    const char *other = scratch_make("/dev/shm");
    struct stat here;
    struct stat there;
    if (!other || stat(".", &here) || stat(other, &there) || here.st_dev == there.st_dev)
        cr_skip_test("/dev/shm is not a second file system");
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/snapshot", other);
    start_with_rows();
    OK(mirror_snapshot(&rig, path));
    require_store_holds(path, rig.live);
    OK(embtier_restore(path, "restored"));
    require_store_holds("restored", rig.live);

    overwrite_and_compact();
    OK(mirror_export_delta(&rig, "delta", path));
    embtier_store *copy = open_writer(path);
    OK(embtier_apply_delta(copy, "delta"));
    OK(embtier_close(copy));
    require_store_holds(path, rig.live);
}

Test(snapshots, the_target_must_be_absent_or_an_empty_directory)
{
    start_with_rows();
    REQUIRE(mkdir("empty", 0777) == 0 && mkdir("photos", 0777) == 0);
    save_file("photos/cat.jpg", "cat", 3);
    save_file("file", "text", 4);
    OK(mirror_snapshot(&rig, "empty/"));
    require_store_holds("empty", rig.live);
    OK(mirror_close(&rig));
    OK(mirror_open(&rig));

    uint64_t digest = tree_of(".").digest;
    const char *const paths[] = {"empty", "photos", "file", "store"};
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        REFUSED(embtier_snapshot(rig.store, paths[i]), EMBTIER_EXISTS, paths[i]);
        REFUSED(embtier_restore("empty", paths[i]), EMBTIER_EXISTS, paths[i]);
    }
    REFUSED(embtier_restore("nowhere", "restored"), EMBTIER_NOT_FOUND, "nowhere");
    REQUIRE(!path_exists("restored") && tree_of(".").digest == digest);
}

Test(snapshots, a_target_that_no_rename_can_replace_is_refused_with_a_remedy)
{
    start_with_rows();
    REQUIRE(mkdir("empty", 0777) == 0 && symlink("empty", "link") == 0);
    REFUSED(embtier_snapshot(rig.store, "link"), EMBTIER_EXISTS, "a new directory inside it");
    REFUSED(embtier_snapshot(rig.store, "empty/."), EMBTIER_EXISTS, "a new directory inside it");
    OK(mirror_snapshot(&rig, "link/snapshot"));
    require_store_holds("empty/snapshot", rig.live);
}

Test(snapshots, a_writer_whose_directory_was_replaced_commits_nothing_and_harms_neither)
{
    start_with_rows();
    OK(mirror_snapshot(&rig, "snapshot"));
    struct model *then = model_clone(rig.live);
    REQUIRE(rename("store", "moved") == 0);
    OK(embtier_restore("snapshot", "store"));
    rig_upsert("narrow", keys_run(0, 1000));
    REFUSED(embtier_commit(rig.store, NULL, 0, NULL), EMBTIER_IO, "moved, removed or replaced");
    REQUIRE(stats_of(rig.store).refusing_writes);
    require_store_holds("store", then);
    require_store_holds("moved", then);
    model_free(then);
}

Test(snapshots, a_target_that_cannot_be_written_leaves_the_store_working)
{
    start_with_rows();
    save_file("file", "text", 4);
    REQUIRE(mirror_snapshot(&rig, "file/snapshot") != EMBTIER_OK);
    overwrite_and_compact();
    rig_check();
}

Test(snapshots, an_empty_store_has_a_snapshot_too)
{
    rig_start(NULL);
    OK(mirror_snapshot(&rig, "snapshot"));
    OK(embtier_restore("snapshot", "restored"));
    require_store_holds("restored", rig.live);
}
