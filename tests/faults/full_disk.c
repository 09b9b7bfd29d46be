/* A full disk only pauses writes: nothing is lost, and dropping, pruning, compacting, rolling back
 * or untagging frees the space to go on. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/bits.h"
#include "base/file.h"
#include "harness.h"
#include "model/driver.h"
#include "workload.h"

enum { DIM = 64, CALL_KEYS = 256 };

static void check_reopens_right(struct mirror *store)
{
    mirror_abandon(store);
    check_ok(mirror_open(store));
    check_agrees(store);
}

static void check_is_full(embtier_status status)
{
    check(status == EMBTIER_IO && strstr(embtier_last_error(), "space"), "status %d: %s", status,
          embtier_last_error());
}

static void resume_after_filling_during(enum step step)
{
    set_replay("# step %d", step);
    struct workload workload;
    workload_init(&workload, 1, false);
    workload_run(&workload,
                 (enum step[]){STEP_OPEN, STEP_CREATE, STEP_FILL, STEP_COMMIT, STEP_END});
    if (step == STEP_COMMIT)
        workload_run(&workload, (enum step[]){STEP_CREATE, STEP_APPLY, STEP_END});
    workload.disk->capacity_bytes = disk_used_bytes(workload.disk) + 8192;

    /* An append is buffered, so the failure may show only in a later call. */
    embtier_status status = workload_step(&workload, step);
    for (int i = 0; i < 2 && step == STEP_FILL && status == EMBTIER_OK; i++)
        status = workload_step(&workload, step);
    check_is_full(status);
    check_agrees(&workload.store);
    embtier_stats stats;
    check_ok(embtier_get_stats(workload.store.store, &stats, sizeof stats));
    check(stats.writes_paused && !stats.refusing_writes, "the stats show no pause");
    check_is_full(embtier_check_health(workload.store.store));

    workload.disk->capacity_bytes = UINT64_MAX;
    check_ok(workload_step(&workload, STEP_COMMIT));
    check_ok(embtier_check_health(workload.store.store));
    check_reopens_right(&workload.store);
    workload_free(&workload);
}

/* ---- Ways out ---- */

enum way {
    WAY_DROP,
    WAY_DROP_ANOTHER,
    WAY_RESTRICT,
    WAY_RESTRICT_A_LITTLE,
    WAY_EXPIRE,
    WAY_REMOVE,
    WAY_ROLL_BACK,
    WAY_ROLL_BACK_ONE,
    WAY_UNTAG,
    WAYS
};

struct training {
    struct mirror store;
    struct rng rng;
    size_t key_count;
};

/* Takes one training step, in which half of the keys are new. */
static embtier_status train(struct training *training, const char *name)
{
    static float gradients[CALL_KEYS * DIM];
    int64_t keys[CALL_KEYS];
    for (size_t i = 0; i < CALL_KEYS; i++)
        keys[i] = driver_key(i % 2 ? rng_below(&training->rng, training->key_count)
                                   : training->key_count++);
    rng_fill(&training->rng, gradients, COUNT_OF(gradients));
    return mirror_apply(&training->store, name, keys, CALL_KEYS, gradients, NULL);
}

static void train_until_full(struct training *training, uint64_t commit_every)
{
    embtier_status status = EMBTIER_OK;
    for (uint64_t step = 1; status == EMBTIER_OK; step++) {
        status = train(training, step % 8 ? "large" : "small");
        if (status == EMBTIER_OK && step % commit_every == 0)
            status = mirror_commit(&training->store, &step, sizeof step);
    }
    check_is_full(status);
    model_free(training->store.attempted);
    training->store.attempted = NULL;
    check_agrees(&training->store);
}

/* A store that never committed its growth has no reserve for the other table's changes. The
 * rollback may then fail, but its remedy must work. */
static void roll_back_one(struct mirror *store, bool has_commits)
{
    const char *const tables[] = {"large"};
    if (mirror_rollback(store, "early", tables, 1) == EMBTIER_OK) return;
    check(!has_commits && strstr(embtier_last_error(), "first drop"), "%s", embtier_last_error());
    check_agrees(store);
    check_ok(mirror_drop(store, "large"));
    check_ok(mirror_rollback(store, "early", tables, 1));
}

static void make_room(struct training *training, enum way way, bool has_commits)
{
    struct mirror *store = &training->store;
    const struct model_table *table = model_find(store->live, "large");
    if (way == WAY_DROP) check_ok(mirror_drop(store, "large"));
    if (way == WAY_DROP_ANOTHER) check_ok(mirror_drop(store, "idle"));
    if (way == WAY_RESTRICT)
        check_ok(mirror_restrict(store, "large", table->row_count / 10, EMBTIER_BY_FREQUENCY));
    if (way == WAY_RESTRICT_A_LITTLE)
        check_ok(mirror_restrict(store, "large", table->row_count * 2 / 3, EMBTIER_BY_FREQUENCY));
    if (way == WAY_EXPIRE) check_ok(mirror_expire(store, "large", 1));
    if (way == WAY_ROLL_BACK) check_ok(mirror_rollback(store, "early", NULL, 0));
    if (way == WAY_ROLL_BACK_ONE) roll_back_one(store, has_commits);
    if (way == WAY_UNTAG) check_ok(mirror_untag(store, "early"));
    for (size_t i = 0; way == WAY_REMOVE && i < training->key_count; i++)
        if (i % 4) check_ok(mirror_remove(store, "large", &(int64_t){driver_key(i)}, 1, NULL));
}

/* Puts the store in the state in which format 1 leaves it after filling the disk: it has no
 * reserve, and part of the failed write follows a committed segment. */
static void lose_reserve(struct mirror *store, struct disk *disk)
{
    check_reopens_right(store);
    mirror_abandon(store);
    for (size_t i = 0, tails = 0; disk_entry("/store", i); i++) {
        struct path path = path_format("/store/%s", disk_entry("/store", i));
        bool is_reserve = strstr(path.text, ".store") != NULL;
        if (!is_reserve && (!strstr(path.text, ".segment") || tails++)) continue;
        int fd = fs->open(path.text, O_RDWR);
        disk->capacity_bytes = UINT64_MAX;
        check(fs->resize(fd, is_reserve ? 0 : (uint64_t)fs->size(fd) + 32 * KIB) == 0, "no resize");
        fs->close(fd);
    }
    disk->capacity_bytes = disk_used_bytes(disk);
}

enum start { START_OPEN, START_UNCOMMITTED, START_REOPENED, START_WITH_NO_RESERVE };

static void find_way_out(uint64_t seed, enum way way, enum start start, bool packs)
{
    set_replay("# seed %" PRIu64 ", way %d, start %d, packs %d", seed, way, start, packs);
    struct disk *disk = disk_create(seed);
    struct training training = {.rng = {seed}};
    embtier_store_options options = small_store_options("/store");
    options.segment_bytes = 0;
    /* With a cache this large, only the store's own limit keeps the dirty rows within the
     * reserve. */
    if (way == WAY_DROP_ANOTHER) options.dram_bytes = 16 * MIB;
    if (packs) options.pack_above_rows = 1000;
    disk->capacity_bytes = (way == WAY_DROP_ANOTHER ? 9 : 6) * MIB + rng_below(&training.rng, MIB);
    mirror_init(&training.store, &options);
    training.store.may_fill_disk = true;
    check_ok(mirror_open(&training.store));
    struct model_spec large = model_spec("large", DIM, EMBTIER_SGD),
                      small = model_spec("small", DIM, EMBTIER_SGD);
    check_ok(mirror_create(&training.store, &large));
    check_ok(mirror_create(&training.store, &small));

    if (way == WAY_DROP_ANOTHER || way == WAY_UNTAG) {
        struct model_spec idle = model_spec("idle", DIM, EMBTIER_SGD);
        check_ok(mirror_create(&training.store, &idle));
        for (int step = 0; step < (way == WAY_UNTAG ? 80 : 150); step++)
            check_ok(train(&training, "idle"));
        check_ok(mirror_commit(&training.store, "idle", 4));
    }
    if (way >= WAY_ROLL_BACK) {
        check_ok(train(&training, "large"));
        check_ok(mirror_tag(&training.store, "early", NULL));
    }
    if (way == WAY_UNTAG) {
        check_ok(mirror_drop(&training.store, "idle"));
        check_ok(mirror_commit(&training.store, "held", 4));
    }
    bool commits = start != START_UNCOMMITTED;
    train_until_full(&training, commits ? 2 + rng_below(&training.rng, 12) : UINT64_MAX);
    embtier_stats stats;
    check_ok(embtier_get_stats(training.store.store, &stats, sizeof stats));
    check(packs == (stats.packed_rows > 0), "%" PRIu64 " rows are packed", stats.packed_rows);
    if (start == START_WITH_NO_RESERVE) lose_reserve(&training.store, disk);
    if (start >= START_REOPENED) check_reopens_right(&training.store);
    /* Another program takes whatever is left. */
    if (start >= START_REOPENED) disk->capacity_bytes = disk_used_bytes(disk);
    make_room(&training, way, commits);
    check_ok(seed % 2 ? mirror_commit(&training.store, "out", 3) : mirror_compact(&training.store));
    check_ok(embtier_check_health(training.store.store));
    for (int step = 0; step < 4; step++) {
        check_ok(train(&training, "small"));
        check_ok(mirror_commit(&training.store, "on", 2));
    }
    check_reopens_right(&training.store);
    check(mirror_check_versions(&training.store) == EMBTIER_OK, "%s", training.store.wrong);
    mirror_free(&training.store);
    disk_free(disk);
}

static void pack_once_there_is_room(void)
{
    set_replay("# packing");
    struct workload workload;
    workload_init(&workload, 1, false);
    workload_run(&workload,
                 (enum step[]){STEP_OPEN, STEP_CREATE, STEP_FILL, STEP_COMMIT, STEP_END});
    workload.disk->capacity_bytes = disk_used_bytes(workload.disk) + 8192;
    check_is_full(workload_step(&workload, STEP_PACK));
    check_is_full(workload_step(&workload, STEP_LOAD_PACKED));
    check_agrees(&workload.store);
    workload.disk->capacity_bytes = UINT64_MAX;
    workload_run(&workload, (enum step[]){STEP_PACK, STEP_CLOSE, STEP_OPEN, STEP_END});
    check(workload.packed_rows, "no row was packed");
    check_agrees(&workload.store);
    workload_free(&workload);
}

static void blame_the_disk_and_not_an_empty_target(void)
{
    set_replay("# an empty target");
    struct workload workload;
    workload_init(&workload, 1, false);
    workload_run(&workload, (enum step[]){STEP_OPEN, STEP_CREATE, STEP_SNAPSHOT, STEP_END});
    disk_put_directory(REPLICA_PATH);
    disk_arm(workload.disk, FAULT_FULL, 0);
    check_is_full(embtier_restore(SNAPSHOT_PATH, REPLICA_PATH));
    workload_free(&workload);
}

int main(int argc, char **argv)
{
    (void)argc;
    require_known_arguments(argv, "seed seeds ");
    resume_after_filling_during(STEP_FILL);
    resume_after_filling_during(STEP_COMMIT);
    pack_once_there_is_room();
    blame_the_disk_and_not_an_empty_target();
    uint64_t first = number_argument(argv, "seed", 1), seeds = number_argument(argv, "seeds", 2);
    check(seeds > 0, "there is no seed to try");
    for (uint64_t seed = first; seed < first + seeds; seed++) {
        for (enum way way = 0; way < WAYS; way++) {
            find_way_out(seed, way, START_REOPENED, false);
            if (way == WAY_DROP) find_way_out(seed, way, START_WITH_NO_RESERVE, false);
            find_way_out(seed, way, START_OPEN, false);
            find_way_out(seed, way, START_UNCOMMITTED, false);
            /* Packing leaves room for the whole cache, which for this way is more than the disk. */
            if (way != WAY_DROP_ANOTHER)
                find_way_out(seed, way, seed % 2 ? START_OPEN : START_REOPENED, true);
        }
    }
    return 0;
}
