/* The prefetcher: a queue of lookups that return nothing, and the thread that runs them. */
#include "engine/access/prefetch.h"

#include <stdlib.h>
#include <string.h>

#include "engine/access/access.h"
#include "engine/core/locks.h"

enum {
    MAX_WAITING_KEYS = 1 << 20,
    MAX_WAITING_JOBS = 2 * EMBTIER_MAX_TABLES,
    FILTER_BITS_PER_KEY = 16,
    /* A lookup waits for a job if this many of its misses, evenly spaced, all pass the job's
     * filter. With fewer misses than that, reading them twice costs less than a wait for the wrong
     * job. */
    SAMPLE_KEYS = 32
};

/* One queued prefetch. Its features, their keys and the filter follow it in one allocation. */
struct prefetch_job {
    struct prefetch_job *next;
    uint64_t number; /* Identifies the job to a waiter, since its address may be reused. */
    /* The thread that runs a job already holds CATALOG_LOCK, so other holders can wait for it
     * without deadlock. */
    bool running;
    size_t key_count, feature_count;
    uint64_t *filter; /* A Bloom filter of the keys, with one hash function. */
    struct feature features[];
};

struct prefetcher {
    prefetch_done *done;
    struct mutex lock; /* PREFETCH_LOCK. It guards the fields below. */
    pthread_cond_t changed;
    struct prefetch_job *jobs;   /* Oldest first, including those under way. */
    struct prefetch_task *tasks; /* Oldest first. They run when no job is waiting. */
    size_t job_count, key_count;
    uint64_t jobs_made;
    pthread_t thread;
    bool started, stopping;
};

embtier_status prefetcher_create(embtier_store *store, prefetch_done *done)
{
    struct prefetcher *prefetcher = store->prefetcher = calloc(1, sizeof *prefetcher);
    if (!prefetcher) return fail_memory();
    prefetcher->done = done;
    mutex_init(&prefetcher->lock, PREFETCH_LOCK);
    pthread_cond_init(&prefetcher->changed, NULL);
    return EMBTIER_OK;
}

static size_t filter_bit(const struct prefetch_job *job, const embtier_table *table, int64_t key)
{
    return (size_t)((__uint128_t)table_hash(table, key) * job->key_count * FILTER_BITS_PER_KEY >>
                    64);
}

/* Copies the features' keys, and holds their tables until job_free. Returns NULL if memory is
 * short. */
static struct prefetch_job *job_make(const struct feature *features, size_t count, size_t key_count)
{
    size_t words = bitmap_words(key_count * FILTER_BITS_PER_KEY);
    struct prefetch_job *job =
        malloc(sizeof *job + count * sizeof *features + (key_count + words) * sizeof(int64_t));
    if (!job) return NULL;
    int64_t *keys = (int64_t *)(job->features + count);
    *job = (struct prefetch_job){.key_count = key_count,
                                 .feature_count = count,
                                 .filter = memset(keys + key_count, 0, words * sizeof(uint64_t))};
    for (size_t f = 0; f < count; keys += features[f++].count) {
        job->features[f] =
            (struct feature){.table = features[f].table, .keys = keys, .count = features[f].count};
        table_hold(features[f].table);
        for (size_t i = 0; i < features[f].count; i++) {
            keys[i] = features[f].keys[i];
            bit_set(job->filter, filter_bit(job, features[f].table, keys[i]));
        }
    }
    return job;
}

static void job_free(struct prefetch_job *job)
{
    for (size_t f = 0; job && f < job->feature_count; f++) table_release(job->features[f].table);
    free(job);
}

/* Returns whether to read the job's rows into the host's cache. With a GPU, rows that the host's
 * cache cannot hold would only be read twice. */
static bool should_read_to_host(const embtier_store *store, const struct prefetch_job *job)
{
    uint64_t bytes = 0;
    for (size_t f = 0; f < job->feature_count; f++)
        bytes += job->features[f].count * job->features[f].table->layout.record_bytes;
    return store->log && (!store->gpu_stage ||
                          2 * bytes <= store->options.dram_bytes + store->options.pmem_bytes);
}

/* Needs CATALOG_LOCK, and PREFETCH_LOCK, which it releases during the read. Runs a job, unlinks it,
 * and returns it for the caller to free. A failure is ignored: a prefetch is only a hint. */
static struct prefetch_job *job_run(embtier_store *store, struct prefetch_job *job)
{
    struct prefetcher *prefetcher = store->prefetcher;
    job->running = true;
    mutex_unlock(&prefetcher->lock);
    bool dropped = false;
    for (size_t f = 0; f < job->feature_count; f++) dropped |= job->features[f].table->dropped;
    if (!dropped && should_read_to_host(store, job))
        store_lookup(store, job->features, job->feature_count, CALL_PREFETCH);
    mutex_lock(&prefetcher->lock);
    struct prefetch_job **link = &prefetcher->jobs;
    while (*link != job) link = &(*link)->next;
    *link = job->next;
    prefetcher->key_count -= job->key_count;
    prefetcher->job_count--;
    pthread_cond_broadcast(&prefetcher->changed);
    return job;
}

/* Needs PREFETCH_LOCK. Returns the oldest job that no thread has started, or NULL. */
static struct prefetch_job *first_waiting(const struct prefetcher *prefetcher)
{
    struct prefetch_job *job = prefetcher->jobs;
    while (job && job->running) job = job->next;
    return job;
}

/* Needs PREFETCH_LOCK, which it releases meanwhile. */
static void run_first_task(embtier_store *store, bool cancelled)
{
    struct prefetcher *prefetcher = store->prefetcher;
    struct prefetch_task *task = prefetcher->tasks;
    prefetcher->tasks = task->next;
    mutex_unlock(&prefetcher->lock);
    task->run(store, task, cancelled);
    mutex_lock(&prefetcher->lock);
}

static void *prefetcher_main(void *argument)
{
    embtier_store *store = argument;
    struct prefetcher *prefetcher = store->prefetcher;
    mutex_lock(&prefetcher->lock);
    while (!prefetcher->stopping) {
        if (!first_waiting(prefetcher)) {
            if (prefetcher->tasks)
                run_first_task(store, false);
            else
                pthread_cond_wait(&prefetcher->changed, &prefetcher->lock.raw);
            continue;
        }
        /* CATALOG_LOCK comes first in the lock order. A lookup may take the job meanwhile. */
        mutex_unlock(&prefetcher->lock);
        rwlock_lock_shared(&store->catalog_lock);
        mutex_lock(&prefetcher->lock);
        struct prefetch_job *job =
            first_waiting(prefetcher) ? job_run(store, first_waiting(prefetcher)) : NULL;
        mutex_unlock(&prefetcher->lock);
        rwlock_unlock(&store->catalog_lock);
        if (job && prefetcher->done) prefetcher->done(store, job->features, job->feature_count);
        job_free(job);
        mutex_lock(&prefetcher->lock);
    }
    while (prefetcher->tasks) run_first_task(store, true);
    mutex_unlock(&prefetcher->lock);
    return NULL;
}

/* Needs PREFETCH_LOCK. */
static embtier_status start_thread(embtier_store *store)
{
    struct prefetcher *prefetcher = store->prefetcher;
    if (!store->options.background || prefetcher->started) return EMBTIER_OK;
    embtier_status status = thread_start(&prefetcher->thread, prefetcher_main, store);
    prefetcher->started = status == EMBTIER_OK;
    return status;
}

embtier_status prefetch_defer(embtier_store *store, struct prefetch_task *task)
{
    struct prefetcher *prefetcher = store->prefetcher;
    mutex_lock(&prefetcher->lock);
    embtier_status status = start_thread(store);
    struct prefetch_task **link = &prefetcher->tasks;
    while (*link) link = &(*link)->next;
    task->next = NULL;
    if (status == EMBTIER_OK) *link = task;
    pthread_cond_broadcast(&prefetcher->changed);
    mutex_unlock(&prefetcher->lock);
    return status;
}

embtier_status store_prefetch(embtier_store *store, const struct feature *features, size_t count)
{
    struct prefetcher *prefetcher = store->prefetcher;
    size_t key_count = 0;
    for (size_t f = 0; f < count; f++) key_count += features[f].count;
    if (!(store->log || store->gpu_stage) || key_count == 0) return EMBTIER_OK;
    struct prefetch_job *job = job_make(features, count, key_count);
    if (!job) return fail_memory();

    mutex_lock(&prefetcher->lock);
    embtier_status status = start_thread(store);
    if (status == EMBTIER_OK && prefetcher->key_count < MAX_WAITING_KEYS &&
        prefetcher->job_count < MAX_WAITING_JOBS) {
        struct prefetch_job **link = &prefetcher->jobs;
        while (*link) link = &(*link)->next;
        *link = job;
        job->number = prefetcher->jobs_made++;
        prefetcher->key_count += key_count;
        prefetcher->job_count++;
        pthread_cond_broadcast(&prefetcher->changed);
        if (!store->options.background) job_free(job_run(store, job));
    } else {
        job_free(job);
    }
    mutex_unlock(&prefetcher->lock);
    return status;
}

/* Returns whether a sample of the keys passes the job's filter. */
static bool job_covers(const struct prefetch_job *job, const embtier_table *table,
                       const int64_t *keys, const uint32_t *positions, size_t count)
{
    for (size_t i = 0; i < SAMPLE_KEYS; i++) {
        size_t at = i * count / SAMPLE_KEYS;
        if (!bit_get(job->filter, filter_bit(job, table, keys[positions ? positions[at] : at])))
            return false;
    }
    return true;
}

void prefetch_await(embtier_table *table, const int64_t *keys, const uint32_t *positions,
                    size_t count)
{
    struct prefetcher *prefetcher = table->store->prefetcher;
    if (!table->store->log || count < SAMPLE_KEYS) return;
    mutex_lock(&prefetcher->lock);
    struct prefetch_job *job = prefetcher->jobs;
    while (job && !job_covers(job, table, keys, positions, count)) job = job->next;
    if (job && !job->running) {
        job_free(job_run(table->store, job));
    } else if (job) {
        uint64_t number = job->number;
        do {
            pthread_cond_wait(&prefetcher->changed, &prefetcher->lock.raw);
            for (job = prefetcher->jobs; job && job->number != number;) job = job->next;
        } while (job);
    }
    mutex_unlock(&prefetcher->lock);
}

void prefetcher_free(embtier_store *store)
{
    struct prefetcher *prefetcher = store->prefetcher;
    if (!prefetcher) return;
    mutex_lock(&prefetcher->lock);
    prefetcher->stopping = true;
    pthread_cond_broadcast(&prefetcher->changed);
    mutex_unlock(&prefetcher->lock);
    if (prefetcher->started) pthread_join(prefetcher->thread, NULL);
    while (prefetcher->jobs) {
        struct prefetch_job *job = prefetcher->jobs;
        prefetcher->jobs = job->next;
        job_free(job);
    }
    free(prefetcher);
    store->prefetcher = NULL;
}
