/* The thread pool: every task runs once, failures reach the caller, and callers share a pool. */
#include <criterion/criterion.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/pool.h"

/* A pool that loses a task or a wake-up hangs, so the timeout is one of the checks. */
TestSuite(pool, .timeout = 60);

enum { MAX_TASKS = 1000 };

static const enum pool_kind KINDS[] = {POOL_COMPUTE, POOL_BLOCKING};

static struct pool *make_pool(uint32_t threads, enum pool_kind kind)
{
    struct pool *pool = NULL;
    cr_assert_eq(pool_create(threads, kind, &pool), EMBTIER_OK);
    cr_assert_eq(pool_threads(pool), threads);
    return pool;
}

static void wait_for(const _Atomic size_t *counter, size_t value)
{
    while (*counter < value) usleep(100);
}

static embtier_status count_run(void *context, size_t index)
{
    _Atomic size_t *runs = context;
    if (index % 97 == 1) usleep(50); /* Some tasks outlast the caller's own. */
    runs[index]++;
    return EMBTIER_OK;
}

/* Runs a job, and returns whether exactly its tasks had run, once each, when pool_run returned. */
static bool runs_each_once(struct pool *pool, size_t count)
{
    _Atomic size_t runs[MAX_TASKS + 1] = {0};
    bool good = pool_run(pool, count, count_run, runs) == EMBTIER_OK;
    for (size_t i = 0; i <= MAX_TASKS; i++) good &= runs[i] == (i < count);
    return good;
}

Test(pool, every_task_has_run_once_when_the_call_returns)
{
    static const uint32_t threads[] = {1, 2, 3, 7, 70};
    static const size_t counts[] = {0, 1, 2, 3, 6, 7, 8, 63, 64, 65, 71, MAX_TASKS};
    for (size_t k = 0; k < 2; k++) {
        for (size_t t = 0; t < sizeof threads / sizeof *threads; t++) {
            struct pool *pool = make_pool(threads[t], KINDS[k]);
            for (size_t c = 0; c < sizeof counts / sizeof *counts; c++)
                cr_assert(runs_each_once(pool, counts[c]), "kind %zu, %u threads, %zu tasks", k,
                          threads[t], counts[c]);
            pool_free(pool);
        }
    }
}

/* Tasks that each wait until all of them have started, which takes a thread for each. */
struct meeting {
    size_t count;
    _Atomic size_t arrived, open_to_signals;
    pthread_t caller;
    embtier_status workers_return;
};

static embtier_status meet(void *context, size_t index)
{
    struct meeting *meeting = context;
    (void)index;
    meeting->arrived++;
    wait_for(&meeting->arrived, meeting->count);
    if (pthread_equal(pthread_self(), meeting->caller)) return EMBTIER_OK;
    sigset_t blocked;
    pthread_sigmask(SIG_SETMASK, NULL, &blocked);
    meeting->open_to_signals += !sigismember(&blocked, SIGINT);
    return fail(meeting->workers_return, "a worker failed");
}

Test(pool, sleeping_workers_all_wake_and_take_no_signal)
{
    for (size_t k = 0; k < 2; k++) {
        struct pool *pool = make_pool(4, KINDS[k]);
        usleep(20000); /* Longer than an idle worker spins. */
        struct meeting meeting = {.count = 4, .caller = pthread_self()};
        cr_assert_eq(pool_run(pool, meeting.count, meet, &meeting), EMBTIER_OK);
        cr_assert_eq(meeting.open_to_signals, 0);
        pool_free(pool);
    }
}

Test(pool, a_failure_on_a_worker_reaches_the_caller_with_its_message)
{
    for (size_t k = 0; k < 2; k++) {
        struct pool *pool = make_pool(3, KINDS[k]);
        struct meeting meeting = {
            .count = 3, .caller = pthread_self(), .workers_return = EMBTIER_CORRUPT};
        error_set("an older message");
        cr_assert_eq(pool_run(pool, meeting.count, meet, &meeting), EMBTIER_CORRUPT);
        cr_assert_str_eq(embtier_last_error(), "a worker failed");
        cr_assert(runs_each_once(pool, 10), "the failure outlived its job");
        pool_free(pool);
    }
}

static embtier_status fail_from_the_third_on(void *context, size_t index)
{
    _Atomic size_t *runs = context;
    ++*runs;
    if (index < 2) return EMBTIER_OK;
    return fail(index == 2 ? EMBTIER_IO : EMBTIER_FULL, "task %zu failed", index);
}

Test(pool, tasks_go_on_after_a_failure_and_the_first_is_returned)
{
    _Atomic size_t runs = 0;
    cr_assert_eq(pool_run(NULL, 50, fail_from_the_third_on, &runs), EMBTIER_IO);
    cr_assert_str_eq(embtier_last_error(), "task 2 failed");
    cr_assert_eq(runs, 50);

    struct pool *pool = make_pool(3, POOL_COMPUTE);
    cr_assert_neq(pool_run(pool, 50, fail_from_the_third_on, &runs), EMBTIER_OK);
    cr_assert_eq(runs, 100);
    pool_free(pool);
}

/* A thread that runs jobs on a pool. Only the test's own thread may assert. */
struct caller {
    struct pool *pool;
    size_t jobs;
    _Atomic size_t good_jobs;
    pthread_t thread;
};

static void *run_jobs(void *argument)
{
    struct caller *caller = argument;
    for (size_t job = 0; job < caller->jobs; job++)
        caller->good_jobs += runs_each_once(caller->pool, 2 + job % 20);
    return NULL;
}

Test(pool, concurrent_callers_each_get_their_own_tasks_run)
{
    enum { CALLERS = 4, JOBS = 50 };
    for (size_t k = 0; k < 2; k++) {
        struct pool *pool = make_pool(3, KINDS[k]);
        struct caller callers[CALLERS];
        for (size_t c = 0; c < CALLERS; c++) {
            callers[c] = (struct caller){.pool = pool, .jobs = JOBS};
            cr_assert_eq(thread_start(&callers[c].thread, run_jobs, &callers[c]), EMBTIER_OK);
        }
        for (size_t c = 0; c < CALLERS; c++) pthread_join(callers[c].thread, NULL);
        for (size_t c = 0; c < CALLERS; c++) cr_assert_eq(callers[c].good_jobs, JOBS);
        pool_free(pool);
    }
}

/* A job whose first task starts a second caller, and keeps the pool busy meanwhile. */
struct overlap {
    struct caller second;
    bool waits_for_second;
    size_t jobs_done_meanwhile;
};

static embtier_status keep_busy(void *context, size_t index)
{
    struct overlap *overlap = context;
    if (index > 0) return EMBTIER_OK;
    embtier_status status = thread_start(&overlap->second.thread, run_jobs, &overlap->second);
    if (overlap->waits_for_second)
        wait_for(&overlap->second.good_jobs, 1);
    else
        usleep(100000);
    overlap->jobs_done_meanwhile = overlap->second.good_jobs;
    return status;
}

Test(pool, a_second_caller_works_alone_on_a_compute_pool_and_waits_for_a_blocking_one)
{
    for (size_t k = 0; k < 2; k++) {
        bool computes = KINDS[k] == POOL_COMPUTE;
        struct pool *pool = make_pool(2, KINDS[k]);
        struct overlap overlap = {{.pool = pool, .jobs = 1}, computes, 0};
        cr_assert_eq(pool_run(pool, 2, keep_busy, &overlap), EMBTIER_OK);
        pthread_join(overlap.second.thread, NULL);
        cr_assert_eq(overlap.jobs_done_meanwhile, computes ? 1 : 0);
        cr_assert_eq(overlap.second.good_jobs, 1);
        pool_free(pool);
    }
}
