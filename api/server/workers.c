/* The threads that run the jobs which may wait. Jobs pile up while they work, so batches grow with
 * the load. */
#include "workers.h"

#include <stdlib.h>

/* Several batches of reads at once keep the SSD's queue full while one is copied out. */
enum { READERS = 4, THREADS = READERS + 1 };

struct queue {
    struct jobs jobs;
    pthread_cond_t filled;
};

struct worker {
    struct workers *workers;
    struct queue *queue;
    struct work *work;
    pthread_t thread;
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

/* With the lock held, which it lets go meanwhile: run a batch, add it to ran, and give its weight.
 */
static size_t run_batch(const struct worker *worker, struct jobs *ran)
{
    struct queue *queue = worker->queue;
    struct jobs batch;
    jobs_take(&queue->jobs, &batch);
    if (!STAILQ_EMPTY(&queue->jobs)) pthread_cond_signal(&queue->filled);
    pthread_mutex_unlock(&worker->workers->lock);
    jobs_run(worker->work, &batch);
    size_t bytes = 0;
    for (const struct job *job = STAILQ_FIRST(&batch); job; job = STAILQ_NEXT(job, link))
        bytes += job->weight_bytes;
    STAILQ_CONCAT(ran, &batch);
    pthread_mutex_lock(&worker->workers->lock);
    return bytes;
}

/* The same for a group: all the writes that wait, or that arrive as those run, and one commit. */
static void run_group(const struct worker *worker, struct jobs *ran)
{
    bool gathers = !worker->work->server->options.defers_commits;
    size_t bytes = 0;
    do bytes += run_batch(worker, ran);
    while (gathers && bytes < GROUP_BYTES && !STAILQ_EMPTY(&worker->queue->jobs));
    pthread_mutex_unlock(&worker->workers->lock);
    jobs_commit(worker->work, ran);
    pthread_mutex_lock(&worker->workers->lock);
}

static void *work_on(void *argument)
{
    const struct worker *worker = argument;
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
            run_batch(worker, &ran);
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
    pthread_cond_init(&workers->writes.filled, NULL);
    STAILQ_INIT(&workers->reads.jobs);
    STAILQ_INIT(&workers->writes.jobs);
    STAILQ_INIT(&workers->done);
    workers->on_done = on_done;
    for (; workers->count < THREADS; workers->count++) {
        struct worker *worker = &workers->each[workers->count];
        worker->workers = workers;
        worker->queue = workers->count < READERS ? &workers->reads : &workers->writes;
        worker->work = work_new(server, true);
        if (worker->work && pthread_create(&worker->thread, NULL, work_on, worker) == 0) continue;
        free(worker->work);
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
        free(workers->each[i].work);
    }
    STAILQ_CONCAT(&workers->done, &workers->reads.jobs);
    STAILQ_CONCAT(&workers->done, &workers->writes.jobs);
    for (struct job *job; (job = STAILQ_FIRST(&workers->done)); job_free(job))
        STAILQ_REMOVE_HEAD(&workers->done, link);
    free(workers);
}
