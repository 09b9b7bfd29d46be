/* Jobs: packing a client's requests into one, and running many as one batch. */
#include "commands.h"

#include <stdlib.h>

struct entry {
    const struct command *command;
    size_t text_bytes, count;
};

struct job *job_new(struct session *session, int protocol)
{
    struct job *job = calloc(1, sizeof *job);
    if (job)
        *job = (struct job){.session = session, .protocol = protocol, .start_s = cli_seconds()};
    return job;
}

size_t job_weigh(const struct server *server, const struct request *request, size_t text_bytes)
{
    enum { OVERHEAD_BYTES = 64, REPORT_BYTES = 4096 };
    const struct command *command = request->command;
    size_t rows = 0;
    if (command->lane == LANE_LOOKUP)
        rows = command->traits & PACKED ? text_bytes / sizeof(int64_t) : request->count - 1;
    return text_bytes + rows * server->widest_row_bytes +
           (command->lane == LANE_READ && !command->run_many ? REPORT_BYTES : OVERHEAD_BYTES);
}

void job_add(struct job *job, const struct request *request, size_t text_bytes, size_t weight)
{
    const struct command *command = request->command;
    buffer_add(&job->text, request->text, text_bytes);
    buffer_add(&job->spans, request->spans, request->count * sizeof *request->spans);
    buffer_add(&job->entries, &(struct entry){command, text_bytes, request->count},
               sizeof(struct entry));
    job->reply.failed |= job->text.failed || job->spans.failed || job->entries.failed;
    job->count++;
    job->weight_bytes += weight;
    if (command->lane > job->lane) job->lane = command->lane;
    job->isolated |= (command->traits & ISOLATED && keys_of(request) > 1) ||
                     (job->transaction && job->lane == LANE_WRITE);
    job->once |= command->traits & ALONE;
    job->many_calls |= job->transaction;
}

size_t job_bytes(const struct job *job)
{
    return job ? buffer_size(&job->text) + buffer_size(&job->spans) + buffer_size(&job->entries)
               : 0;
}

void job_free(struct job *job)
{
    if (!job) return;
    buffer_free(&job->text);
    buffer_free(&job->spans);
    buffer_free(&job->entries);
    buffer_free(&job->reply);
    free(job);
}

void jobs_take(struct jobs *from, struct jobs *batch_out)
{
    STAILQ_INIT(batch_out);
    size_t taken = 0;
    for (struct job *job; (job = STAILQ_FIRST(from));) {
        const struct job *first = STAILQ_FIRST(batch_out);
        taken += job->weight_bytes;
        if (first && (taken > BATCH_BYTES || job->isolated != first->isolated)) return;
        STAILQ_REMOVE_HEAD(from, link);
        STAILQ_INSERT_TAIL(batch_out, job, link);
    }
}

/* ---- Running ---- */

/* Halving finds the requests that fail, and keeps the others in few calls. */
static void run_together(struct work *work, const struct request *requests, size_t count)
{
    const struct command *command = requests->command;
    bool ok =
        (command->lane == LANE_WRITE || work_may_reply(work, requests, 0)) &&
        (command->run ? command->run(work, requests) : command->run_many(work, requests, count));
    work_clear(work);
    if (ok || work->would_wait) return;
    if (count > 1) {
        run_together(work, requests, count / 2);
        if (!work->would_wait) run_together(work, requests + count / 2, count - count / 2);
        return;
    }
    requests->job->many_calls = true; /* Its table may have been replaced just now. */
    work->server->counters.errors++;
    resp_error(&requests->job->reply, work->error);
}

static bool join(const struct request *a, const struct request *b)
{
    return a->command->run_many && a->command->run_many == b->command->run_many;
}

/* Run the jobs from first up to end. A client whose reply has failed will be dropped. */
static void run_range(struct work *work, struct job *first, const struct job *end)
{
    size_t count = 0;
    for (const struct job *job = first; job != end; job = STAILQ_NEXT(job, link))
        count += job->count;
    struct request *requests = malloc(count * sizeof *requests + 1);
    count = 0;
    for (struct job *job = first; job != end; job = STAILQ_NEXT(job, link)) {
        job->reply.end = job->reply.start;
        job->reply.failed |= !requests;
        if (job->reply.failed) continue;
        if (job->transaction) resp_number(&job->reply, '*', (int64_t)job->count);
        const struct entry *entries = buffer_front(&job->entries);
        const char *text = buffer_front(&job->text);
        const struct span *spans = buffer_front(&job->spans);
        for (size_t i = 0; i < job->count; i++) {
            requests[count++] =
                (struct request){text, spans, entries[i].count, entries[i].command, job};
            text += entries[i].text_bytes;
            spans += entries[i].count;
        }
    }
    for (size_t begin = 0, next = 1; begin < count && !work->would_wait; begin = next++) {
        while (next < count && join(&requests[begin], &requests[next])) next++;
        if (requests[begin].command->lane == LANE_WRITE && requests[begin].command->run != run_save)
            work->server->unsaved = true;
        run_together(work, requests + begin, next - begin);
    }
    free(requests);
}

/* How far the rows have changed. changes counts all that may come between two calls of the engine,
 * and isolated_writes those that one call might see half of. */
struct moment {
    uint64_t changes, isolated_writes;
};

static struct moment moment_now(const struct server *server)
{
    embtier_stats stats = {0};
    if (server->options.follow) embtier_get_stats(server->store, &stats, sizeof stats);
    return (struct moment){2 * stats.commit + server->writes, server->isolated_writes};
}

/* Readers take no lock, since they may wait long for the SSD. A job that may have seen half of a
 * change runs again, with its rows now cached, and this time holds changes off. */
static void run_reading(struct work *work, struct job *first)
{
    struct server *server = work->server;
    struct moment before = moment_now(server);
    run_range(work, first, NULL);
    struct moment after = moment_now(server);
    bool changed = before.changes != after.changes || before.changes % 2;
    bool torn = before.isolated_writes != after.isolated_writes || before.isolated_writes % 2;
    for (struct job *job = first; job; job = STAILQ_NEXT(job, link)) {
        if (job->once || !(torn || (changed && job->many_calls))) continue;
        pthread_mutex_lock(&server->changing);
        run_range(work, job, STAILQ_NEXT(job, link));
        pthread_mutex_unlock(&server->changing);
    }
}

static void run_writing(struct work *work, struct job *first)
{
    struct server *server = work->server;
    pthread_mutex_lock(&server->changing);
    server->writes++;
    server->isolated_writes += first->isolated;
    run_range(work, first, NULL);
    server->isolated_writes += first->isolated;
    server->writes++;
    pthread_mutex_unlock(&server->changing);
}

/* With changes held off, the store's gate stays open, so no call of the engine waits for it. */
static bool run_unless_waiting(struct work *work, struct job *first)
{
    if (pthread_mutex_trylock(&work->server->changing) != 0) return false;
    run_range(work, first, NULL);
    pthread_mutex_unlock(&work->server->changing);
    bool done = !work->would_wait;
    work->would_wait = false;
    return done;
}

bool jobs_run(struct work *work, struct jobs *jobs)
{
    struct job *first = STAILQ_FIRST(jobs);
    if (first->lane == LANE_LOOP)
        run_range(work, first, NULL);
    else if (!work->may_wait)
        return run_unless_waiting(work, first);
    else if (first->lane == LANE_WRITE)
        run_writing(work, first);
    else
        run_reading(work, first);
    return true;
}
