/* Kills a real training process with SIGKILL, again and again, and compares each reopen with the
 * model at the step that the commit's meta names. The calls follow from the seed; the timing
 * cannot.
 *
 *   test_kills [kills=20] [seed=1] [io=uring] [pmem=1]
 *
 * The store is made in the current directory, and kept if the test fails. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"
#include "model/compare.h"
#include "model/driver.h"
#include "scratch.h"

enum { TABLES = 2, WIDE_DIM = 250, KEY_RANGE = 1500, STEP_KEYS = 192, MAX_STEPS_A_LIFE = 24 };

static struct model_spec specs[TABLES];
static embtier_store_options options;
static uint64_t seed;

/* What the trainer tells its killer, through a pipe. */
struct event {
    enum { STEPPED, COMMITTING, COMMITTED } kind;
    uint32_t step;
};

struct batch {
    int64_t keys[STEP_KEYS];
    float gradients[STEP_KEYS * WIDE_DIM];
    size_t removed; /* How many of the first keys are removed after the apply. */
};

static const struct batch *batch_of(uint32_t step, size_t table)
{
    static struct batch batch;
    struct rng rng = {seed << 32 ^ step << 1 ^ table};
    for (size_t i = 0; i < STEP_KEYS; i++) batch.keys[i] = driver_key(rng_below(&rng, KEY_RANGE));
    rng_fill(&rng, batch.gradients, (size_t)STEP_KEYS * specs[table].dim);
    batch.removed = rng_below(&rng, 16);
    return &batch;
}

static void tell(int pipe_fd, struct event event)
{
    check(write(pipe_fd, &event, sizeof event) == sizeof event, "the killer is gone");
}

static uint32_t committed_step(embtier_store *store)
{
    uint32_t step = 0;
    size_t bytes;
    check_ok(embtier_get_meta(store, &step, sizeof step, &bytes));
    return step;
}

static _Noreturn void train(int pipe_fd, struct rng *rng)
{
    static float rows[STEP_KEYS * WIDE_DIM];
    embtier_store *store;
    check_ok(embtier_open(&options, &store));
    for (uint32_t step = committed_step(store) + 1;; step++) {
        for (size_t t = 0; t < TABLES; t++) {
            const struct batch *batch = batch_of(step, t);
            embtier_table_options table_options = model_table_options(&specs[t]);
            embtier_table *table;
            table_options.exist_ok = true;
            check_ok(embtier_table_create(store, specs[t].name, &table_options, &table));
            check_ok(embtier_lookup(table, batch->keys, STEP_KEYS, rows, NULL));
            check_ok(embtier_apply(table, batch->keys, STEP_KEYS, batch->gradients, NULL));
            check_ok(embtier_remove(table, batch->keys, batch->removed, NULL, NULL));
        }
        tell(pipe_fd, (struct event){STEPPED, step});
        if (!rng_one_in(rng, 4)) continue;
        tell(pipe_fd, (struct event){COMMITTING, step});
        check_ok(embtier_commit(store, &step, sizeof step, NULL));
        tell(pipe_fd, (struct event){COMMITTED, step});
        if (rng_one_in(rng, 8)) check_ok(embtier_compact(store));
    }
}

/* Starts a trainer and kills it. Reports the steps of the last commit that returned, and of the
 * last that began. */
static void train_and_kill(struct rng *rng, uint32_t *returned, uint32_t *begun)
{
    int ends[2];
    check(pipe(ends) == 0, "no pipe");
    pid_t trainer = fork();
    check(trainer >= 0, "no fork");
    if (trainer == 0) {
        close(ends[0]);
        train(ends[1], &(struct rng){rng_next(rng)});
    }
    close(ends[1]);

    /* Waiting for events, not for a time, spreads the kills alike on fast and slow machines. */
    uint64_t wait = rng_below(rng, MAX_STEPS_A_LIFE);
    struct event event;
    for (uint64_t heard = 0;; heard++) {
        if (heard == wait) {
            usleep((useconds_t)rng_below(rng, 4000));
            kill(trainer, SIGKILL);
        }
        if (read(ends[0], &event, sizeof event) != sizeof event) break;
        if (event.kind == COMMITTING) *begun = event.step;
        if (event.kind == COMMITTED) *returned = event.step;
    }
    close(ends[0]);
    int status;
    check(waitpid(trainer, &status, 0) == trainer && WIFSIGNALED(status) &&
              WTERMSIG(status) == SIGKILL,
          "the trainer ended by itself, with wait status %d", status);
}

static void advance(struct model *model, uint32_t from, uint32_t to)
{
    for (uint32_t step = from + 1; step <= to; step++) {
        for (size_t t = 0; t < TABLES; t++) {
            const struct batch *batch = batch_of(step, t);
            struct model_table *table =
                step == 1 ? model_create(model, &specs[t]) : model->tables[t];
            model_apply(table, batch->keys, STEP_KEYS, batch->gradients, NULL);
            model_remove(table, batch->keys, batch->removed);
        }
        model_set_meta(model, &step, sizeof step);
    }
}

int main(int argc, char **argv)
{
    (void)argc;
    require_known_arguments(argv, "kills io seed pmem ");
    uint64_t kills = number_argument(argv, "kills", 20), in_commits = 0, restored = 0;
    const char *io = text_argument(argv, "io", "auto");
    seed = number_argument(argv, "seed", 1);
    bool has_pmem = number_argument(argv, "pmem", 0);
    set_replay("kills=%" PRIu64 " seed=%" PRIu64 " io=%s pmem=%d", kills, seed, io, has_pmem);
    char path[] = "kills-XXXXXX";
    char pmem_path[] = "kills-pmem-XXXXXX";
    check(mkdtemp(path) && mkdtemp(pmem_path), "cannot make a directory here");

    specs[0] = model_spec("wide", WIDE_DIM, EMBTIER_ADAGRAD);
    specs[1] = model_spec("narrow", 17, EMBTIER_SGD);
    specs[1].row_type = EMBTIER_BFLOAT16;
    specs[1].admit_after = 2;
    embtier_store_options_init(&options, sizeof options);
    options.path = path;
    options.dram_bytes = EMBTIER_MIN_DRAM_BYTES;
    options.segment_bytes = 262144;
    options.threads = 2;
    options.io_path = strcmp(io, "uring") == 0 ? EMBTIER_IO_URING : EMBTIER_IO_AUTO;
    if (has_pmem) {
        options.pmem_bytes = EMBTIER_MIN_PMEM_BYTES;
        options.pmem_path = pmem_path;
        options.pmem_kind = EMBTIER_PMEM_LIBPMEM;
    }

    struct model *model = model_new();
    struct rng rng = {seed};
    uint32_t step = 0;
    embtier_stats stats = {0};
    for (uint64_t i = 0; i < kills; i++) {
        uint32_t returned = step, begun = step;
        train_and_kill(&rng, &returned, &begun);
        in_commits += begun != returned;

        /* A reader leaves the recovery to the next trainer, where a kill may interrupt it. */
        embtier_store_options checker = options;
        embtier_store *store;
        checker.readonly = returned > 0 && rng_one_in(&rng, 2);
        check_ok(embtier_open(&checker, &store));
        embtier_tier_stats pmem = {0};
        embtier_get_tier_stats(store, EMBTIER_TIER_PMEM, &pmem, sizeof pmem);
        restored += pmem.rows;
        uint32_t found = committed_step(store);
        check(found == returned || found == begun, "%s is at step %u, not %u or %u", path, found,
              returned, begun);
        advance(model, step, found);
        step = found;
        const char *wrong = model_compare(model, store);
        check(!wrong, "%s at step %u: %s", path, step, wrong);
        check_ok(embtier_get_stats(store, &stats, sizeof stats));
        embtier_abandon(store);
    }
    check(step > 0, "no trainer lived to commit");
    check(!has_pmem || restored, "PMEM never kept a row");
    check_ok(embtier_verify(path, NULL));
    printf("%" PRIu64 " real kills on %s, %" PRIu64 " of them inside a commit, over %u steps\n",
           kills, stats.io_path, in_commits, step);
    model_free(model);
    tree_remove(path);
    tree_remove(pmem_path);
    return path_exists(path) || path_exists(pmem_path);
}
