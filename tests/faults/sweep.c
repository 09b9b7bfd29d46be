/* Runs the workload once for each operation that a fault can strike, and checks what follows.
 *
 *   test_sweep fault=crash|eio|full|short|sync|emfile|enomem|enospc|memory|capacity
 *              [seed=1] [seeds=1]
 *              [every=1]    try one operation in so many, starting where the seed says
 *              [pmem=1]     give the store persistent PMEM, which outlives each crash
 *              [gpu=1]      give the store a simulated GPU
 *              [versions=1] run the script of tags and rollbacks
 *              [packing=1]  run the script of packing and loads
 *              [at=N]       try that operation alone
 *              [crashes=N]  go on to further seeds until there have been that many crashes */
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "harness.h"
#include "memory.h"
#include "model/compare.h"
#include "recovery.h"
#include "tiers/ssd/format/packed.h"

/* Two faults beyond those of disk.h: a refused allocation, and a disk of N times
 * CAPACITY_STEP_BYTES. */
enum { FAULT_MEMORY = FAULT_COUNT, FAULT_CAPACITY, CAPACITY_STEP_BYTES = 32768 };

/* A run takes a small part of a second. */
enum { HANG_SECONDS = 60 };

static const char *const fault_names[] = {
    [FAULT_NONE] = "none",     [FAULT_EIO] = "eio",           [FAULT_FULL] = "full",
    [FAULT_SHORT] = "short",   [FAULT_SYNC] = "sync",         [FAULT_HALT] = "crash",
    [FAULT_MEMORY] = "memory", [FAULT_CAPACITY] = "capacity", [FAULT_EMFILE] = "emfile",
    [FAULT_ENOMEM] = "enomem", [FAULT_ENOSPC] = "enospc",
};

static uint64_t failed_calls;
static bool has_pmem, has_gpu, has_versions, has_packing, must_load;

static void arm(struct workload *workload, int fault, uint64_t at)
{
    memory.refused = false;
    memory.refuse_at = fault == FAULT_MEMORY ? memory.requests + at : UINT64_MAX;
    workload->disk->capacity_bytes =
        fault == FAULT_CAPACITY ? at * CAPACITY_STEP_BYTES : UINT64_MAX;
    disk_arm(workload->disk, fault < FAULT_COUNT ? (enum fault)fault : FAULT_NONE, at);
}

static bool is_refusing(embtier_store *store)
{
    embtier_stats stats;
    check_ok(embtier_get_stats(store, &stats, sizeof stats));
    return stats.refusing_writes;
}

static void check_writes_refused(const struct mirror *mirror)
{
    static const float row[EMBTIER_MAX_DIM];
    const int64_t key = 0;
    embtier_table *table = NULL;
    size_t count;
    check_ok(embtier_table_list(mirror->store, &table, 1, &count));
    check(embtier_commit(mirror->store, NULL, 0, NULL) == EMBTIER_IO, "a commit was not refused");
    check(!count || (embtier_upsert(table, &key, 1, row, NULL) == EMBTIER_IO &&
                     embtier_apply(table, &key, 1, row, NULL) == EMBTIER_IO &&
                     embtier_insert(table, &key, 1, row, NULL, NULL) == EMBTIER_IO &&
                     embtier_restrict(table, 0, EMBTIER_BY_FREQUENCY, NULL) == EMBTIER_IO &&
                     embtier_set_step(table, 0) == EMBTIER_IO &&
                     embtier_remove(table, &key, 1, NULL, NULL) == EMBTIER_IO),
          "a write was not refused");
}

/* After a failed call, a store must be unchanged, or else refuse writes because a sync failed. This
 * runs while the disk is still as the fault left it. */
static void check_unchanged_or_refusing(struct mirror *mirror, bool sync_failed)
{
    if (!mirror->store) return;
    if (is_refusing(mirror->store)) {
        check(sync_failed, "writes are refused, though no sync failed");
        check_writes_refused(mirror);
        check_ok(look_up_all(mirror->store, mirror->live, mirror->intended));
        return;
    }
    const char *wrong = model_compare(mirror->live, mirror->store);
    check(!wrong, "the store still takes writes, but has changed: %s", wrong);
    model_free(mirror->attempted);
    mirror->attempted = NULL;
    mirror_end_attempt(mirror, false);
    check(mirror_check_versions(mirror) == EMBTIER_OK, "the versions have changed: %s",
          mirror->wrong);
}

static void reopen_if_refusing(struct mirror *mirror)
{
    if (!mirror->store || !is_refusing(mirror->store)) return;
    check(embtier_close(mirror->store) == EMBTIER_IO, "a close hid the loss of its commit");
    mirror->store = NULL;
    embtier_status status = mirror_open(mirror);
    if (status == EMBTIER_OK) status = mirror_check(mirror);
    if (status == EMBTIER_OK) status = mirror_check_versions(mirror);
    check(status == EMBTIER_OK, "the reopen: %s", mirror_error(mirror, status));
}

static bool is_fitting(int fault, enum step step, embtier_status status)
{
    if (fault == FAULT_MEMORY) return status == EMBTIER_NO_MEMORY;
    /* embtier_verify reports a footer or a manifest copy that cannot be read as damaged. */
    if (fault == FAULT_EIO && step == STEP_VERIFY && status == EMBTIER_CORRUPT) return true;
    return fault != FAULT_SHORT && status == EMBTIER_IO;
}

/* A call that fails must leave no file that would block a retry. */
static void check_no_artifact(enum step step)
{
    const char *path = step == STEP_SNAPSHOT  ? SNAPSHOT_PATH
                       : step == STEP_EXPORT  ? DELTA_PATH
                       : step == STEP_RESTORE ? REPLICA_PATH
                                              : NULL;
    check(!path || !disk_exists(path), "%s is there, though its call failed", path);
}

/* Checks what a fault has left, then clears the fault, so that the script can go on. */
static void survive(struct workload *workload, int fault, enum step step, embtier_status status)
{
    if (status != EMBTIER_OK) {
        check(is_fitting(fault, step, status), "step %d gave status %d: %s", step, status,
              embtier_last_error());
        failed_calls++;
    }
    bool sync_failed = workload->disk->failed_syncs > 0;
    check_unchanged_or_refusing(&workload->store, sync_failed);
    check_unchanged_or_refusing(&workload->replica, sync_failed);
    if (status != EMBTIER_OK && !sync_failed) check_no_artifact(step);
    const char *wrong =
        workload->reader ? model_compare(workload->reader_state, workload->reader) : NULL;
    check(!wrong, "the reader has changed: %s", wrong);

    arm(workload, FAULT_NONE, 0);
    if (fault != FAULT_MEMORY) check_power_loss(workload, LOSS_TORN);
    reopen_if_refusing(&workload->store);
    reopen_if_refusing(&workload->replica);
    /* Try the step again, unless the reopen found the delta applied. */
    if (status == EMBTIER_OK || (step == STEP_APPLY_DELTA &&
                                 !model_compare(workload->delta.state, workload->replica.store)))
        return;
    check_ok(workload_step(workload, step == STEP_CLOSE ? STEP_OPEN : step));
}

static void crash(struct workload *workload)
{
    for (enum loss loss = LOSS_ALL; loss < LOSS_COUNT; loss++) check_power_loss(workload, loss);
    check_power_loss_and_work(workload, LOSS_NONE);
    check_power_loss_and_work(workload, LOSS_TORN);
    check_exit_and_work(workload);
}

/* A small disk may refuse a write, or the library may see that there is no room for one. */
static bool has_struck(const struct workload *workload, int fault, embtier_status status)
{
    if (fault == FAULT_CAPACITY) return status != EMBTIER_OK || workload->disk->refusals;
    return workload->disk->struck || memory.refused;
}

/* Returns whether the fault struck, which it does not if the workload has too few operations. */
static bool run(int fault, uint64_t seed, uint64_t at)
{
    set_replay("fault=%s seed=%" PRIu64 " at=%" PRIu64 " pmem=%d gpu=%d versions=%d packing=%d",
               fault_names[fault], seed, at, has_pmem, has_gpu, has_versions, has_packing);
    alarm(HANG_SECONDS);
    int64_t blocks = memory.blocks, mapped_bytes = memory.mapped_bytes;
    struct workload workload;
    workload_init(&workload, seed, has_pmem);
    if (has_gpu) workload.store.options.gpu_bytes = EMBTIER_MIN_GPU_BYTES;
    if (has_packing) workload_pack_early(&workload);
    arm(&workload, fault, at);
    /* The store may take any failed commit for a full disk, and retry it under a new number. */
    workload.store.may_fill_disk = fault != FAULT_HALT && fault != FAULT_MEMORY;

    bool struck = false;
    for (const enum step *step = has_packing    ? workload_packing_script
                                 : has_versions ? workload_versions_script
                                                : workload_script;
         *step != STEP_END; step++) {
        embtier_status status = workload_step(&workload, *step);
        if (struck || !has_struck(&workload, fault, status)) {
            check(status == EMBTIER_OK, "step %d: %s", *step, embtier_last_error());
            continue;
        }
        struck = true;
        if (fault == FAULT_HALT) break;
        survive(&workload, fault, *step, status);
    }
    check(struck || !has_packing || workload.packed_rows, "no row was packed");
    check(struck || !has_gpu || workload.gpu_hits, "no row was found on the GPU");
    if (!struck && !has_versions && !has_packing) {
        check(workload.evictions && workload.compacted_rows && workload.pruned_rows &&
                  workload.waiting_keys && workload.delta.promised,
              "the workload is too small: %" PRIu64 " evictions, %" PRIu64
              " rows compacted, %" PRIu64 " pruned, %" PRIu64 " keys waiting",
              workload.evictions, workload.compacted_rows, workload.pruned_rows,
              workload.waiting_keys);
        check(workload.loaded ||
                  (!must_load && workload.store.options.policy != EMBTIER_POLICY_LFU),
              "no call was taken for a bulk load");
    }
    if (!struck) arm(&workload, FAULT_NONE, 0);
    if (fault == FAULT_HALT)
        crash(&workload);
    else
        check_power_loss(&workload, LOSS_ALL);
    workload_free(&workload);
    check(memory.blocks == blocks && memory.mapped_bytes == mapped_bytes,
          "leaked %" PRId64 " blocks and %" PRId64 " mapped bytes", memory.blocks - blocks,
          memory.mapped_bytes - mapped_bytes);
    return struck;
}

int main(int argc, char **argv)
{
    (void)argc;
    require_known_arguments(argv,
                            "fault seed seeds every crashes pmem gpu versions packing loads at ");
    const char *name = text_argument(argv, "fault", "");
    int fault = FAULT_EIO;
    while (fault <= FAULT_CAPACITY && strcmp(name, fault_names[fault]) != 0) fault++;
    if (fault > FAULT_CAPACITY) {
        fprintf(stderr, "give fault=crash, eio, full, short, sync, emfile, enomem, enospc, memory "
                        "or capacity\n");
        return 2;
    }
    uint64_t first = number_argument(argv, "seed", 1), seed = first;
    uint64_t seeds = number_argument(argv, "seeds", 1), every = number_argument(argv, "every", 1);
    uint64_t crashes = number_argument(argv, "crashes", 0), faults = 0;
    has_pmem = number_argument(argv, "pmem", 0);
    has_gpu = number_argument(argv, "gpu", 0);
    has_versions = number_argument(argv, "versions", 0);
    has_packing = number_argument(argv, "packing", 0);
    if (has_packing) packed_fingerprints_per_key = 2;
    must_load = number_argument(argv, "loads", 0);
    /* Each run frees megabytes that the next takes again, and page faults would cost the most. */
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 256 << 20);
    memory.recycles = true;

    if (text_argument(argv, "at", NULL)) {
        check(run(fault, seed++, number_argument(argv, "at", 0)), "there is no such operation");
        faults++;
    } else {
        for (; seed < first + seeds || crash_count < crashes; seed++)
            for (uint64_t at = seed % every; run(fault, seed, at); at += every) faults++;
        check(faults && (failed_calls || fault == FAULT_SHORT || fault == FAULT_HALT),
              "no fault had any effect");
        check(!has_pmem || restored_rows, "PMEM never kept a row through a crash");
    }
    printf("%s, seeds %" PRIu64 " to %" PRIu64 ": %" PRIu64 " faults, %" PRIu64
           " failed calls, %" PRIu64 " simulated crashes\n",
           name, first, seed - 1, faults, failed_calls, crash_count);
    return 0;
}
