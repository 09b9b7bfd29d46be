/* Jobs: packing a client's requests into one, and running many as one batch. */
#include "commands.h"

#include <stdlib.h>
#include <string.h>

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
    job->grows |= command->lane == LANE_WRITE && !(command->traits & FREES);
    job->saves |= command->run == run_save;
}

size_t job_bytes(const struct job *job)
{
    size_t bytes = 0;
    for (; job; job = job->next)
        bytes += buffer_size(&job->text) + buffer_size(&job->spans) + buffer_size(&job->entries) +
                 buffer_size(&job->trailer);
    return bytes;
}

void job_free(struct job *job)
{
    if (!job) return;
    buffer_free(&job->text);
    buffer_free(&job->spans);
    buffer_free(&job->entries);
    buffer_free(&job->reply);
    buffer_free(&job->trailer);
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

/* While commits fail, only the writes that free space run. A transaction is refused whole, since
 * to run its removals alone would tear it. */
static bool may_write(struct work *work, const struct request *request)
{
    const struct job *job = request->job;
    bool grows = job->transaction ? job->grows : !(request->command->traits & FREES);
    return !grows || !work->refusal[0] || work_fail(work, "%s", work->refusal);
}

/* Halving finds the requests that fail, and keeps the others in few calls. */
static void run_together(struct work *work, const struct request *requests, size_t count)
{
    const struct command *command = requests->command;
    bool ok =
        (command->lane == LANE_WRITE ? may_write(work, requests)
                                     : work_may_reply(work, requests, 0)) &&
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

/* After a failed commit, a write that needs space runs only if that commit now succeeds. Its
 * client then gets an error that changed nothing, rather than one more write that is not durable.
 */
static void choose_refusal(struct work *work, const struct job *first)
{
    struct server *server = work->server;
    bool grows = false;
    for (const struct job *job = first; job; job = STAILQ_NEXT(job, link)) grows |= job->grows;
    work->refusal[0] = '\0';
    if (grows && server->commit_failed && !server->options.defers_commits &&
        !work_ok_or(work, server_commit(server), "nothing was written, since commits fail: "))
        memcpy(work->refusal, work->error, sizeof work->refusal);
}

static void run_writing(struct work *work, struct job *first)
{
    struct server *server = work->server;
    pthread_mutex_lock(&server->writing);
    choose_refusal(work, first);
    pthread_mutex_lock(&server->changing);
    server->writes++;
    server->isolated_writes += first->isolated;
    run_range(work, first, NULL);
    server->isolated_writes += first->isolated;
    server->writes++;
    pthread_mutex_unlock(&server->changing);
    pthread_mutex_unlock(&server->writing);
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

/* ---- Committing ---- */

/* Put the error in place of each reply that acknowledges a write. */
static void retract(struct server *server, struct job *job, const char *error)
{
    const char *at = buffer_front(&job->reply);
    if (!at || job->reply.failed) return;
    struct buffer replies = {0};
    const struct entry *entries = buffer_front(&job->entries);
    if (job->transaction) resp_number(&replies, '*', (int64_t)job->count);
    at += buffer_size(&replies);
    for (size_t i = 0; i < job->count && !replies.failed; i++) {
        size_t bytes = resp_reply_bytes(at);
        bool acknowledges = entries[i].command->lane == LANE_WRITE && *at != '-';
        if (acknowledges)
            resp_error(&replies, error);
        else
            buffer_add(&replies, at, bytes);
        server->counters.errors += acknowledges;
        at += bytes;
    }
    buffer_free(&job->reply);
    job->reply = replies;
}

static bool waits_for_commit(const struct server *server, const struct job *job)
{
    return job->saves || !server->options.defers_commits;
}

/* A write that changed nothing waits for the others' changes too, since its reply rests on them. */
void jobs_commit(struct work *work, struct jobs *jobs)
{
    struct server *server = work->server;
    struct job *first = STAILQ_FIRST(jobs);
    while (first && !waits_for_commit(server, first)) first = STAILQ_NEXT(first, link);
    if (!first) return;
    pthread_mutex_lock(&server->writing);
    embtier_status status = server_commit(server);
    pthread_mutex_unlock(&server->writing);
    if (work_ok(work, status)) return;

    char cause[TROUBLE_BYTES], unsaved[sizeof work->error];
    snprintf(cause, sizeof cause, "%s", embtier_last_error());
    embtier_stats stats = {0};
    embtier_get_stats(server->store, &stats, sizeof stats);
    snprintf(unsaved, sizeof unsaved,
             "UNSAVED the write took effect, but its commit failed, %s: %s",
             stats.refusing_writes
                 ? "and the server must be restarted, which may undo it"
                 : "so a crash may undo it until the server has committed; do not send it again",
             cause);
    for (struct job *job = first; job; job = STAILQ_NEXT(job, link))
        if (waits_for_commit(server, job)) retract(server, job, job->saves ? work->error : unsaved);
}
