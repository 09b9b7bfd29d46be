/* File systems that are not a sound local one: without O_DIRECT, read-only, NFS, or with a sector
 * that cannot be read. */
#include <inttypes.h>
#include <string.h>

#include "base/file.h"
#include "harness.h"
#include "model/compare.h"
#include "workload.h"

static void show_direct_io(uint32_t alignment)
{
    set_replay("# alignment %u", alignment);
    struct workload workload;
    workload_init(&workload, 1, false);
    workload.disk->alignment = alignment;
    workload_run(&workload, workload_script);
    workload_run(&workload, (enum step[]){STEP_ABANDON, STEP_OPEN, STEP_END});
    check_agrees(&workload.store);
    embtier_stats stats;
    check_ok(embtier_get_stats(workload.store.store, &stats, sizeof stats));
    check(stats.direct_io == (alignment != 0) &&
              (workload.disk->direct_opens > 0) == stats.direct_io,
          "the stats say direct_io = %d", stats.direct_io);
    workload_free(&workload);
}

static void refuse_a_writer_that_cannot_write(void)
{
    set_replay("# read-only");
    struct workload workload;
    workload_init(&workload, 1, false);
    workload_run(&workload,
                 (enum step[]){STEP_OPEN, STEP_CREATE, STEP_APPLY, STEP_CLOSE, STEP_END});
    workload.disk->is_read_only = true;
    check(mirror_open(&workload.store) == EMBTIER_IO && strstr(embtier_last_error(), "readonly"),
          "a writer opened: %s", embtier_last_error());
    check_ok(workload_step(&workload, STEP_READ));
    workload_free(&workload);
}

static void keep_one_writer_and_free_space_on_nfs(void)
{
    set_replay("# NFS");
    struct workload workload;
    workload_init(&workload, 1, false);
    workload.disk->is_nfs = true;
    workload_run(&workload,
                 (enum step[]){STEP_OPEN, STEP_CREATE, STEP_FILL, STEP_COMMIT, STEP_END});
    uint64_t first_bytes = disk_used_bytes(workload.disk);
    for (int i = 0; i < 6; i++)
        workload_run(&workload, (enum step[]){STEP_FILL, STEP_COMMIT, STEP_END});
    check(disk_used_bytes(workload.disk) < 2 * first_bytes, "%" PRIu64 " B grew to %" PRIu64,
          first_bytes, disk_used_bytes(workload.disk));
    check_ok(embtier_check_health(workload.store.store));

    /* The files of a reader's commit must outlive later commits. */
    workload_run(&workload,
                 (enum step[]){STEP_READ, STEP_FILL, STEP_COMMIT, STEP_COMMIT, STEP_END});
    const char *wrong = model_compare(workload.reader_state, workload.reader);
    check(!wrong, "the reader: %s", wrong);

    embtier_store_options options = small_store_options(STORE_PATH);
    embtier_store *other = NULL;
    workload.disk->host = 1;
    check(embtier_open(&options, &other) == EMBTIER_LOCKED, "another host's writer opened");
    check_ok(workload_step(&workload, STEP_CLOSE));
    check_ok(workload_step(&workload, STEP_OPEN));
    workload_free(&workload);
}

static void note_loss(void *model, const embtier_damage *damage)
{
    /* A record takes 4,028 B, so a page touches two at most. */
    check(damage->key_count + damage->unnamed_rows <= 2, "a page cost %zu rows", damage->key_count);
    model_remove(model_find(model, damage->table), damage->keys, damage->key_count);
}

static void repair_around_a_bad_sector(void)
{
    set_replay("# a bad sector");
    struct workload workload;
    workload_init(&workload, 1, false);
    workload_run(&workload, (enum step[]){STEP_OPEN, STEP_CREATE, STEP_FILL, STEP_CLOSE, STEP_END});
    size_t entry = 0;
    while (!strstr(disk_entry(STORE_PATH, entry), ".segment")) entry++;
    struct path path = path_format("%s/%s", STORE_PATH, disk_entry(STORE_PATH, entry));
    workload.disk->bad_path = path.text;
    workload.disk->bad_offset = 10000;
    check(embtier_verify(STORE_PATH, NULL) == EMBTIER_CORRUPT, "verify found nothing");
    check(embtier_restore(STORE_PATH, REPLICA_PATH) == EMBTIER_IO, "a restore passed it on");

    struct model *model = workload.store.committed;
    size_t rows = model->tables[0]->row_count;
    embtier_repair_options options;
    embtier_repair_options_init(&options, sizeof options);
    options.context = model;
    options.on_damage = note_loss;
    check_ok(embtier_repair(STORE_PATH, &options));
    check(model->tables[0]->row_count < rows && !disk_exists(path.text), "the file stayed");
    check_ok(workload_step(&workload, STEP_OPEN));
    check_agrees(&workload.store);
    workload_free(&workload);
}

int main(void)
{
    show_direct_io(0);
    show_direct_io(512);
    show_direct_io(4096);
    refuse_a_writer_that_cannot_write();
    keep_one_writer_and_free_space_on_nfs();
    repair_around_a_bad_sector();
    return 0;
}
