/* A store's identity: its id, its history of commits, and the refusal of another store's files. */
#include "rig.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "tiers/ssd/format/directory.h"

RIG_SUITE(identity);

/* Copies the files as cp -r FROM/. TO/ does. */
static void copy_into(const char *from, const char *to)
{
    char path[PATH_MAX];
    glob_t files;
    (void)snprintf(path, sizeof path, "%s/*", from);
    REQUIRE(glob(path, 0, NULL, &files) == 0);
    mkdir(to, 0777);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        size_t bytes;
        const uint8_t *data = load_file(files.gl_pathv[i], &bytes);
        (void)snprintf(path, sizeof path, "%s/%s", to, strrchr(files.gl_pathv[i], '/') + 1);
        save_file(path, data, bytes);
    }
    globfree(&files);
}

static void change_and_commit(int commits)
{
    for (int i = 0; i < commits; i++) {
        rig_upsert("t", keys_random(20, 100));
        rig_commit("");
    }
}

static void start_with_commits(int commits)
{
    rig_start(NULL);
    rig_create("t", 4, EMBTIER_SGD);
    change_and_commit(commits);
}

static void require_mixed(void)
{
    uint64_t digest = tree_of("store").digest;
    embtier_store_options options = rig_options();
    REFUSED(try_open(&options), EMBTIER_CORRUPT, "two stores");
    options.readonly = true;
    REFUSED(try_open(&options), EMBTIER_CORRUPT, "two stores");
    REFUSED(embtier_verify("store", NULL), EMBTIER_CORRUPT, "two stores");
    REFUSED(embtier_restore("store", "restored"), EMBTIER_CORRUPT, "two stores");
    REFUSED(embtier_repair("store", NULL), EMBTIER_CORRUPT, "which commit to keep");
    REQUIRE(tree_of("store").digest == digest);
}

static void keep_commit(uint64_t number, const struct model *model)
{
    embtier_repair_options options;
    embtier_repair_options_init(&options, sizeof options);
    options.to_commit = number;
    OK(embtier_repair("store", &options));
    require_store_holds("store", model);
}

Test(identity, the_id_lasts_and_a_snapshot_has_its_own)
{
    start_with_commits(1);
    uint64_t id = stats_of(rig.store).store_id;
    OK(mirror_snapshot(&rig, "snapshot"));
    rig_reopen();
    change_and_commit(1);
    embtier_store *snapshot = open_reader("snapshot", MIB);
    REQUIRE(id && stats_of(rig.store).store_id == id);
    REQUIRE(stats_of(snapshot).store_id && stats_of(snapshot).store_id != id);
    OK(embtier_close(snapshot));
}

Test(identity, another_store_copied_in_is_refused_until_one_of_them_is_chosen)
{
    for (int commits = 2; commits <= 6; commits += 2) {
        rig_case("%d commits over 4", commits);
        tree_remove("build");
        start_with_commits(commits);
        struct model *build = model_clone(rig.live);
        OK(mirror_close(&rig));
        REQUIRE(rename("store", "build") == 0);
        start_with_commits(4);
        OK(mirror_close(&rig));
        embtier_store *reader = open_reader("store", MIB);

        copy_into("build", "store");
        require_mixed();
        REFUSED(embtier_refresh(reader), EMBTIER_CORRUPT, "two stores");
        keep_commit((uint64_t)commits, build);
        OK(embtier_close(reader));
        model_free(build);
    }
}

Test(identity, a_snapshot_or_a_plain_copy_put_back_over_its_store_is_refused)
{
    for (int i = 0; i < 2 * 6; i++) {
        bool is_snapshot = i % 2;
        rig_case("snapshot %d, %d commits later", is_snapshot, 1 + i / 2);
        tree_remove("copy");
        start_with_commits(3);
        struct model *then = model_clone(rig.live);
        if (is_snapshot)
            OK(mirror_snapshot(&rig, "copy"));
        else
            copy_into("store", "copy");
        if (i % 4 < 2) rig_reopen();
        change_and_commit(1 + i / 2);
        OK(mirror_close(&rig));
        copy_into("copy", "store");
        require_mixed();
        keep_commit(3, then);
        model_free(then);
    }
}

Test(identity, a_writer_does_not_commit_among_the_files_of_another_store)
{
    start_with_commits(9);
    OK(mirror_close(&rig));
    REQUIRE(rename("store", "build") == 0);
    start_with_commits(2);
    copy_into("build", "store");
    uint64_t digest = tree_of("store").digest;
    REFUSED(embtier_commit(rig.store, NULL, 0, NULL), EMBTIER_CORRUPT, "two stores");
    REFUSED(embtier_check_health(rig.store), EMBTIER_CORRUPT, "two stores");
    REQUIRE(tree_of("store").digest == digest);
}

Test(identity, commit_numbers_pass_32_bits_and_deltas_and_readers_stay_right)
{
    start_with_commits(0);
    OK(mirror_close(&rig));
    char directory[PATH_MAX];
    struct manifest manifest = {0};
    REQUIRE(realpath("store", directory));
    OK(manifest_load(directory, 1, NULL, &manifest));
    manifest.epochs[manifest.epoch_count - 1].last_commit = manifest.number = manifest.base =
        UINT32_MAX - 2;
    OK(manifest_write(&manifest, directory));
    manifest_free(&manifest);

    OK(mirror_open(&rig));
    rig_upsert("t", keys_run(0, 5000));
    OK(mirror_snapshot(&rig, "base"));
    embtier_store *reader = open_reader("store", MIB);
    SAME(rig.live, reader);
    change_and_commit(4);
    OK(mirror_compact(&rig));
    COMPARE(stats_of(rig.store).commit, >, UINT32_MAX);
    OK(embtier_refresh(reader));
    SAME(rig.live, reader);
    OK(embtier_close(reader));

    OK(mirror_export_delta(&rig, "delta", "base"));
    COMPARE(tree_of("delta").bytes, <, 8 * KIB);
    embtier_store *copy = open_writer("base");
    OK(embtier_apply_delta(copy, "delta"));
    SAME(rig.live, copy);
    OK(embtier_close(copy));
}

Test(identity, a_delta_reaches_back_over_more_than_a_thousand_opens)
{
    start_with_commits(1);
    rig_upsert("t", keys_run(0, 5000));
    OK(mirror_snapshot(&rig, "base"));
    OK(mirror_close(&rig));
    char directory[PATH_MAX];
    struct manifest manifest = {0};
    REQUIRE(realpath("store", directory));
    OK(manifest_load(directory, 2, NULL, &manifest));
    manifest.epochs =
        realloc(manifest.epochs, (manifest.epoch_count + 2000) * sizeof *manifest.epochs);
    for (int run = 0; run < 2000; run++) {
        manifest.base = ++manifest.number;
        manifest.epochs[manifest.epoch_count++] =
            (struct writer_epoch){manifest.number, manifest.number};
    }
    OK(manifest_write(&manifest, directory));
    manifest_free(&manifest);

    /* These commits write a chain of incremental manifests, which leave out the older writer
     * epochs. */
    for (int run = 0; run < 3; run++) {
        OK(mirror_open(&rig));
        change_and_commit(1);
        OK(mirror_close(&rig));
    }
    OK(mirror_open(&rig));
    OK(mirror_export_delta(&rig, "delta", "base"));
}
