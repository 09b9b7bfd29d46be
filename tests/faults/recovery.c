/* Crashes a copy of a workload's disk, and checks that what is left keeps the workload's
 * promises. */
#include "recovery.h"

#include "harness.h"
#include "model/compare.h"

#define TRIAL_PATH "/trial"

/* An open, a write and a commit take about this many operations. */
enum { SECOND_CRASH_RANGE = 24 };

uint64_t crash_count, restored_rows;

/* Opens the store, which must be at an allowed commit; if two are allowed, mirror_open makes the
 * comparison. Returns false if a fault struck the open. */
static bool reopen(struct workload *workload, struct mirror *mirror)
{
    bool compared = mirror->attempted != NULL;
    embtier_status status = mirror_open(mirror);
    if (status == EMBTIER_IO && workload->disk->struck) return false;
    embtier_tier_stats pmem = {0};
    if (status == EMBTIER_OK && !compared && mirror->options.pmem_bytes)
        status = embtier_get_tier_stats(mirror->store, EMBTIER_TIER_PMEM, &pmem, sizeof pmem);
    restored_rows += pmem.rows;
    if (status == EMBTIER_OK && !compared) status = mirror_check(mirror);
    if (status == EMBTIER_OK) status = mirror_check_versions(mirror);
    check(status == EMBTIER_OK, "%s after a crash: %s", mirror->options.path,
          mirror_error(mirror, status));
    return true;
}

static void check_store_holds(const char *path, const char *delta, const struct model *state)
{
    embtier_store_options options = small_store_options(path);
    options.create = false;
    options.readonly = !delta;
    embtier_store *store;
    check_ok(embtier_open(&options, &store));
    if (delta) check_ok(embtier_apply_delta(store, delta));
    const char *wrong = model_compare(state, store);
    check(!wrong, "%s after a crash: %s", delta ? delta : path, wrong);
    embtier_abandon(store);
}

static bool is_there(const char *path, bool promised)
{
    check(disk_exists(path) || !promised, "%s is gone after a crash", path);
    return disk_exists(path);
}

static void check_artifacts(struct workload *after)
{
    if (is_there(SNAPSHOT_PATH, after->snapshot.promised))
        check_store_holds(SNAPSHOT_PATH, NULL, after->snapshot.state);
    if (is_there(REPLICA_PATH, after->replica_promised)) reopen(after, &after->replica);
    /* Until a reshard finishes, its target is an empty directory. */
    if (after->shard_promised || embtier_verify(SHARD_PATH, NULL) != EMBTIER_NOT_FOUND)
        check_store_holds(SHARD_PATH, NULL, after->snapshot.state);
    if (is_there(DELTA_PATH, after->delta.promised)) {
        check_ok(embtier_restore(SNAPSHOT_PATH, TRIAL_PATH));
        check_store_holds(TRIAL_PATH, DELTA_PATH, after->delta.state);
    }
}

static void inherit(struct workload *after, struct workload *before, struct disk *disk)
{
    crash_count++;
    workload_inherit(after, before, disk);
}

static void lose_power(struct workload *after, struct workload *before, enum loss loss)
{
    inherit(after, before, disk_after_power_loss(before->disk, loss, rng_next(&before->rng)));
}

static void finish(struct workload *after, struct workload *before)
{
    workload_free(after);
    disk_mount(before->disk);
}

void check_power_loss(struct workload *workload, enum loss loss)
{
    struct workload after;
    lose_power(&after, workload, loss);
    reopen(&after, &after.store);
    check_artifacts(&after);
    finish(&after, workload);
}

static void check_store_survives(struct workload *workload, enum loss loss)
{
    struct workload after;
    lose_power(&after, workload, loss);
    reopen(&after, &after.store);
    finish(&after, workload);
}

/* Reopens the store, writes and commits, and loses power again. A commit that an open has shown is
 * a promise too: the next crash must not take it back. */
static void work(struct workload *after, bool was_exit, bool halts)
{
    static const enum step lasts[] = {STEP_COMMIT, STEP_COMMIT, STEP_CLOSE, STEP_COMPACT};
    enum step last = lasts[rng_below(&after->rng, COUNT_OF(lasts))];
    const enum step steps[] = {STEP_CREATE, STEP_TRAIN, last};
    if (halts) disk_arm(after->disk, FAULT_HALT, rng_below(&after->rng, SECOND_CRASH_RANGE));

    bool is_open = reopen(after, &after->store);
    if (is_open && was_exit) check_store_survives(after, halts ? LOSS_TORN : LOSS_ALL);
    for (size_t i = 0; is_open && i < COUNT_OF(steps) && !after->disk->struck; i++)
        check(workload_step(after, steps[i]) == EMBTIER_OK || after->disk->struck,
              "step %d after a crash: %s", steps[i], embtier_last_error());
    check_store_survives(after, halts ? (enum loss)rng_below(&after->rng, LOSS_COUNT) : LOSS_ALL);
}

void check_power_loss_and_work(struct workload *workload, enum loss loss)
{
    struct workload after;
    lose_power(&after, workload, loss);
    work(&after, false, !rng_one_in(&after.rng, 4));
    finish(&after, workload);
}

void check_exit_and_work(struct workload *workload)
{
    for (int halts = 0; halts <= 1; halts++) {
        struct workload after;
        inherit(&after, workload, disk_after_exit(workload->disk, rng_next(&workload->rng)));
        work(&after, true, halts);
        finish(&after, workload);
    }
}
