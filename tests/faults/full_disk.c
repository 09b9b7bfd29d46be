/* A disk that fills during an append, a commit or a compaction; and one that refuses O_DIRECT. */
#include <string.h>

#include "harness.h"
#include "workload.h"

static void run_steps(struct workload *workload, const enum step *step)
{
    for (; *step != STEP_END; step++) check_ok(workload_step(workload, *step));
}

static void check_reopens_right(struct mirror *store)
{
    mirror_abandon(store);
    check_ok(mirror_open(store));
    check(mirror_check(store) == EMBTIER_OK, "%s", store->wrong);
}

static void fill_disk_during(enum step step)
{
    set_replay("# step %d", step);
    struct workload workload;
    workload_init(&workload, 1, false);
    run_steps(&workload, (enum step[]){STEP_OPEN, STEP_CREATE, STEP_FILL, STEP_COMMIT, STEP_REMOVE,
                                       STEP_COMMIT, STEP_END});
    if (step == STEP_COMMIT) check_ok(workload_step(&workload, STEP_APPLY));
    workload.disk->capacity_bytes = disk_used_bytes(workload.disk) + 8192;

    /* An append is buffered, so the failure may show only in the next call. */
    embtier_status status = workload_step(&workload, step);
    for (int i = 0; i < 2 && step == STEP_FILL && status == EMBTIER_OK; i++)
        status = workload_step(&workload, step);
    check(status == EMBTIER_IO && strstr(embtier_last_error(), "space"), "status %d: %s", status,
          embtier_last_error());
    check_ok(look_up_all(workload.store.store, workload.store.live, workload.store.intended));

    check_reopens_right(&workload.store);
    workload.disk->capacity_bytes = UINT64_MAX;
    check_reopens_right(&workload.store);
    run_steps(&workload, (enum step[]){STEP_APPLY, STEP_COMPACT, STEP_COMMIT, STEP_END});
    check_reopens_right(&workload.store);
    workload_free(&workload);
}

static void blame_the_disk_and_not_an_empty_target(void)
{
    set_replay("# an empty target");
    struct workload workload;
    workload_init(&workload, 1, false);
    run_steps(&workload, (enum step[]){STEP_OPEN, STEP_CREATE, STEP_SNAPSHOT, STEP_END});
    disk_put_directory(REPLICA_PATH);
    disk_arm(workload.disk, FAULT_FULL, 0);
    embtier_status status = embtier_restore(SNAPSHOT_PATH, REPLICA_PATH);
    check(status == EMBTIER_IO && strstr(embtier_last_error(), "free some disk space"),
          "status %d: %s", status, embtier_last_error());
    workload_free(&workload);
}

static void show_direct_io(uint32_t alignment)
{
    set_replay("# alignment %u", alignment);
    struct workload workload;
    workload_init(&workload, 1, false);
    workload.disk->alignment = alignment;
    run_steps(&workload, workload_script);
    check_reopens_right(&workload.store);
    embtier_stats stats;
    check_ok(embtier_get_stats(workload.store.store, &stats, sizeof stats));
    check(stats.direct_io == (alignment != 0) &&
              (workload.disk->direct_opens > 0) == stats.direct_io,
          "the stats say direct_io = %d", stats.direct_io);
    workload_free(&workload);
}

int main(void)
{
    fill_disk_during(STEP_FILL);
    fill_disk_during(STEP_COMMIT);
    fill_disk_during(STEP_COMPACT);
    blame_the_disk_and_not_an_empty_target();
    show_direct_io(0);
    show_direct_io(512);
    show_direct_io(4096);
    return 0;
}
