/* The thread pool. Posting a job issues one ticket for each task. A thread takes a ticket, which
 * entitles it to one task, and then claims a task from the job. */
#include "base/pool.h"

#include <assert.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/interrupt.h"
#include "base/memory.h"

/* How long an idle compute thread spins: enough to bridge the stages of a call, and back-to-back
 * calls. Waking a sleeping thread costs about as much. */
enum { SPIN_NS = 100000 };

/* The tasks are divided into a range for each thread, which steals from others only when its own is
 * empty. So from one job to the next, a stripe or a piece of the output mostly stays in one core's
 * caches. */
enum { MAX_RANGES = 64 };

struct job {
    pool_task *task;
    void *context;
    size_t count, ranges;
    /* For each range, the claims made on it; they may exceed its length. */
    _Atomic size_t *claimed;
    struct failure failure;
};

struct pool {
    /* T2: a thread reads job only while it holds a ticket, and a job outlives its tickets. */
    _Atomic size_t tickets;
    struct job *job;
    char own_line[LINE_BYTES]; /* Keeps tickets and unfinished on different cache lines. */
    _Atomic size_t unfinished;
    _Atomic uint32_t sleepers, started;
    _Atomic bool stopping;
    enum pool_kind kind;
    /* The caller whose job is running holds in_use. sleep_lock goes with the two conditions. */
    pthread_mutex_t in_use, sleep_lock;
    pthread_cond_t posted, finished;
    uint32_t worker_count;
    pthread_t workers[];
};

static bool has_tickets(const struct pool *pool)
{
    return pool->tickets > 0 || pool->stopping;
}

static bool is_finished(const struct pool *pool)
{
    return pool->unfinished == 0;
}

static void wait_until(struct pool *pool, bool (*ready)(const struct pool *),
                       pthread_cond_t *signal)
{
    if (ready(pool)) return;
    if (pool->kind == POOL_COMPUTE) {
        for (int64_t end_ns = now_ns() + SPIN_NS; now_ns() < end_ns;) {
            if (ready(pool)) return;
            sched_yield(); /* The thread that this one waits for may be on the same CPU. */
        }
    }
    pthread_mutex_lock(&pool->sleep_lock);
    /* Count this sleeper before the test: then either the test sees the change, or wake sees the
     * count. */
    pool->sleepers++;
    while (!ready(pool)) pthread_cond_wait(signal, &pool->sleep_lock);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->sleep_lock);
}

static void wake(struct pool *pool, pthread_cond_t *signal)
{
    if (pool->sleepers == 0) return;
    pthread_mutex_lock(&pool->sleep_lock);
    pthread_cond_broadcast(signal);
    pthread_mutex_unlock(&pool->sleep_lock);
}

/* Returns a task's index. The caller's ticket guarantees that some range has a task left. */
static size_t claim_task(struct job *job, size_t thread)
{
    for (size_t tried = 0;; tried++) {
        assert(tried < job->ranges && "T1");
        size_t range = (thread + tried) % job->ranges;
        size_t index = job->count * range / job->ranges + job->claimed[range]++;
        if (index < job->count * (range + 1) / job->ranges) return index;
    }
}

static void work(struct pool *pool, size_t thread)
{
    for (size_t ticket = pool->tickets; ticket > 0;) {
        if (!atomic_compare_exchange_weak(&pool->tickets, &ticket, ticket - 1)) continue;
        struct job *job = pool->job;
        assert(job && pool->unfinished > 0 && "T2");
        failure_keep(&job->failure, job->task(job->context, claim_task(job, thread)));
        if (--pool->unfinished == 0) wake(pool, &pool->finished);
        ticket = pool->tickets;
    }
}

static void *worker_main(void *argument)
{
    struct pool *pool = argument;
    size_t thread = ++pool->started;
    while (!pool->stopping) {
        wait_until(pool, has_tickets, &pool->posted);
        work(pool, thread);
    }
    return NULL;
}

embtier_status thread_start(pthread_t *thread_out, void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread_out, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return fail(EMBTIER_NO_MEMORY, "cannot start a thread; lower threads, or raise ulimit -u");
    return EMBTIER_OK;
}

embtier_status pool_create(uint32_t threads, enum pool_kind kind, struct pool **pool_out)
{
    struct pool *pool = calloc(1, sizeof *pool + threads * sizeof(pthread_t));
    if (!pool) return fail_memory();
    pool->kind = kind;
    pthread_mutex_init(&pool->in_use, NULL);
    pthread_mutex_init(&pool->sleep_lock, NULL);
    pthread_cond_init(&pool->posted, NULL);
    pthread_cond_init(&pool->finished, NULL);
    for (; pool->worker_count + 1 < threads; pool->worker_count++) {
        embtier_status status = thread_start(&pool->workers[pool->worker_count], worker_main, pool);
        if (status != EMBTIER_OK) {
            pool_free(pool);
            return status;
        }
    }
    *pool_out = pool;
    return EMBTIER_OK;
}

void pool_free(struct pool *pool)
{
    if (!pool) return;
    pool->stopping = true;
    wake(pool, &pool->posted);
    for (uint32_t i = 0; i < pool->worker_count; i++) pthread_join(pool->workers[i], NULL);
    free(pool);
}

uint32_t pool_threads(const struct pool *pool)
{
    return pool ? pool->worker_count + 1 : 1;
}

static bool acquire(struct pool *pool)
{
    if (pool->kind == POOL_BLOCKING) return pthread_mutex_lock(&pool->in_use) == 0;
    return pthread_mutex_trylock(&pool->in_use) == 0;
}

embtier_status pool_run(struct pool *pool, size_t count, pool_task *task, void *context)
{
    if (count <= 1) return count ? task(context, 0) : EMBTIER_OK;
    struct job job = {.task = task, .context = context, .count = count};
    if (pool_threads(pool) > 1 && acquire(pool)) {
        _Atomic size_t claimed[MAX_RANGES] = {0};
        job.claimed = claimed;
        job.ranges = min_u64(min_u64(pool_threads(pool), count), MAX_RANGES);
        assert(!pool->job && "T2");
        pool->job = &job;
        pool->unfinished = count;
        pool->tickets = count;
        wake(pool, &pool->posted);
        work(pool, 0);
        wait_until(pool, is_finished, &pool->finished);
        assert(pool->tickets == 0 && pool->unfinished == 0 && "T2");
        pool->job = NULL;
        pthread_mutex_unlock(&pool->in_use);
    } else {
        for (size_t i = 0; i < count; i++) failure_keep(&job.failure, task(context, i));
    }
    return failure_raise(&job.failure);
}
