/* The worker threads, which run the jobs that may block. Jobs queue up while the workers are busy,
 * so batches grow with the load. */
#include "workers.h"

#include <math.h>
#include <stdlib.h>

/* Several concurrent batches of reads keep the SSD's queue full while one batch is being copied
 * out. */
enum { READERS = 4, THREADS = READERS + 1 };

/* Group commit: the next commit waits for more clients for this share of the last commit's
 * duration, up to a limit. */
#define GROUP_WAIT_SHARE 0.5
#define MAX_GROUP_WAIT_S 5e-3

struct queue {
    struct jobs jobs;
    pthread_cond_t filled;
};

struct worker {
    struct workers *workers;
    struct queue *queue;
    struct context *context;
    pthread_t thread;
    /* Only the write worker uses these two fields, in group_has_more. */
    size_t expected_clients;
    double wait_until_s;
};

struct workers {
    pthread_mutex_t lock;
    struct queue reads, writes;
    struct jobs done;
    struct event *on_done;
    bool stopping;
    size_t count;
    struct worker each[THREADS];
};

struct group {
    size_t clients, estimated_bytes;
};

static void add_to_group(struct group *group, const struct jobs *jobs)
{
    for (const struct job *job = STAILQ_FIRST(jobs); job; job = STAILQ_NEXT(job, link)) {
        group->clients += !job->is_chained;
        group->estimated_bytes += job->estimated_bytes;
    }
}

/* Runs one batch and appends it to ran. Needs workers->lock, and releases it while the batch
 * runs. */
static void run_batch(const struct worker *worker, struct jobs *ran, struct group *group)
{
    struct queue *queue = worker->queue;
    struct jobs batch;
    jobs_take(&queue->jobs, &batch);
    if (!STAILQ_EMPTY(&queue->jobs)) pthread_cond_signal(&queue->filled);
    pthread_mutex_unlock(&worker->workers->lock);
    jobs_run(worker->context, &batch);
    if (group) add_to_group(group, &batch);
    STAILQ_CONCAT(ran, &batch);
    pthread_mutex_lock(&worker->workers->lock);
}

/* Returns whether another batch should join this commit. Needs workers->lock.
 *
 * The clients of the last commit are about to write again. If the next commit started without them,
 * the clients would split into two sets that alternate, at half the throughput. So the worker waits
 * briefly for as many clients as the last commit had. A lone client never waits. */
static bool group_has_more(const struct worker *worker, const struct group *group)
{
    struct queue *queue = worker->queue;
    if (worker->context->server->options.defers_commits || group->estimated_bytes >= GROUP_BYTES)
        return false;
    double seconds, fraction = modf(worker->wait_until_s, &seconds);
    const struct timespec until = {(time_t)seconds, (long)(fraction * 1e9)};
    while (STAILQ_EMPTY(&queue->jobs) && group->clients < worker->expected_clients &&
           pthread_cond_timedwait(&queue->filled, &worker->workers->lock, &until) == 0)
        continue;
    return !STAILQ_EMPTY(&queue->jobs);
}

/* Runs the pending writes, and commits once for all of them. Needs workers->lock, and releases it
 * while running and committing. */
static void run_group(struct worker *worker, struct jobs *ran)
{
    struct group group = {0};
    do run_batch(worker, ran, &group);
    while (group_has_more(worker, &group));
    pthread_mutex_unlock(&worker->workers->lock);
    double start_s = cli_seconds();
    jobs_commit(worker->context, ran);
    double end_s = cli_seconds();
    worker->wait_until_s = end_s + fmin(GROUP_WAIT_SHARE * (end_s - start_s), MAX_GROUP_WAIT_S);
    pthread_mutex_lock(&worker->workers->lock);
    add_to_group(&group, &worker->queue->jobs);
    worker->expected_clients = group.clients;
}

static void *worker_main(void *argument)
{
    struct worker *worker = argument;
    struct workers *workers = worker->workers;
    struct queue *queue = worker->queue;
    pthread_mutex_lock(&workers->lock);
    while (!workers->stopping) {
        if (STAILQ_EMPTY(&queue->jobs)) {
            pthread_cond_wait(&queue->filled, &workers->lock);
            continue;
        }
        struct jobs ran = STAILQ_HEAD_INITIALIZER(ran);
        if (queue == &workers->writes)
            run_group(worker, &ran);
        else
            run_batch(worker, &ran, NULL);
        STAILQ_CONCAT(&workers->done, &ran);
        pthread_mutex_unlock(&workers->lock);
        event_active(workers->on_done, 0, 0);
        pthread_mutex_lock(&workers->lock);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

struct workers *workers_start(struct server *server, struct event *on_done)
{
    struct workers *workers = calloc(1, sizeof *workers);
    if (!workers) return NULL;
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->reads.filled, NULL);
    pthread_condattr_t monotonic; /* cli_seconds uses this clock too. */
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&workers->writes.filled, &monotonic);
    pthread_condattr_destroy(&monotonic);
    STAILQ_INIT(&workers->reads.jobs);
    STAILQ_INIT(&workers->writes.jobs);
    STAILQ_INIT(&workers->done);
    workers->on_done = on_done;
    for (; workers->count < THREADS; workers->count++) {
        struct worker *worker = &workers->each[workers->count];
        worker->workers = workers;
        worker->queue = workers->count < READERS ? &workers->reads : &workers->writes;
        worker->context = context_new(server, true);
        if (worker->context && pthread_create(&worker->thread, NULL, worker_main, worker) == 0)
            continue;
        free(worker->context);
        workers_stop(workers);
        return NULL;
    }
    return workers;
}

void workers_submit(struct workers *workers, struct jobs *jobs)
{
    bool reads = false, writes = false;
    pthread_mutex_lock(&workers->lock);
    for (struct job *job; (job = STAILQ_FIRST(jobs));) {
        STAILQ_REMOVE_HEAD(jobs, link);
        struct queue *queue = job->lane == LANE_WRITE ? &workers->writes : &workers->reads;
        STAILQ_INSERT_TAIL(&queue->jobs, job, link);
        *(job->lane == LANE_WRITE ? &writes : &reads) = true;
    }
    pthread_mutex_unlock(&workers->lock);
    if (reads) pthread_cond_signal(&workers->reads.filled);
    if (writes) pthread_cond_signal(&workers->writes.filled);
}

void workers_collect(struct workers *workers, struct jobs *done_out)
{
    STAILQ_INIT(done_out);
    pthread_mutex_lock(&workers->lock);
    STAILQ_CONCAT(done_out, &workers->done);
    pthread_mutex_unlock(&workers->lock);
}

void workers_stop(struct workers *workers)
{
    if (!workers) return;
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    pthread_cond_broadcast(&workers->reads.filled);
    pthread_cond_broadcast(&workers->writes.filled);
    pthread_mutex_unlock(&workers->lock);
    for (size_t i = 0; i < workers->count; i++) {
        pthread_join(workers->each[i].thread, NULL);
        free(workers->each[i].context);
    }
    STAILQ_CONCAT(&workers->done, &workers->reads.jobs);
    STAILQ_CONCAT(&workers->done, &workers->writes.jobs);
    for (struct job *job; (job = STAILQ_FIRST(&workers->done)); job_free(job))
        STAILQ_REMOVE_HEAD(&workers->done, link);
    free(workers);
}
