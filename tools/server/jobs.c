/* Builds jobs from requests, runs them in batches, and commits their writes. */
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

size_t request_estimate_bytes(const struct server *server, const struct request *request,
                              size_t text_bytes)
{
    enum { OVERHEAD_BYTES = 64, REPORT_BYTES = 4096 };
    const struct command *command = request->command;
    size_t rows = 0;
    if (command->lane == LANE_LOOKUP)
        rows = command->traits & PACKED ? text_bytes / sizeof(int64_t) : request->count - 1;
    return text_bytes + rows * server->widest_row_bytes +
           (command->lane == LANE_READ && !command->run_many ? REPORT_BYTES : OVERHEAD_BYTES);
}

void job_add(struct job *job, const struct request *request, size_t text_bytes, size_t estimate)
{
    const struct command *command = request->command;
    buffer_add(&job->text, request->text, text_bytes);
    buffer_add(&job->spans, request->spans, request->count * sizeof *request->spans);
    buffer_add(&job->entries, &(struct entry){command, text_bytes, request->count},
               sizeof(struct entry));
    job->reply.failed |= job->text.failed || job->spans.failed || job->entries.failed;
    job->count++;
    job->estimated_bytes += estimate;
    if (command->lane > job->lane) job->lane = command->lane;
    job->isolated |= (command->traits & ISOLATED && keys_of(request) > 1) ||
                     (job->transaction && job->lane == LANE_WRITE);
    job->no_rerun |= command->traits & OWN_JOB;
    job->many_calls |= job->transaction;
    job->adds_rows |= command->lane == LANE_WRITE && !(command->traits & ADDS_NO_ROWS);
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
        taken += job->estimated_bytes;
        if (first && (taken > BATCH_BYTES || job->isolated != first->isolated)) return;
        STAILQ_REMOVE_HEAD(from, link);
        STAILQ_INSERT_TAIL(batch_out, job, link);
    }
}

/* ---- Running ---- */

/* While commits fail, allows only the writes that add no rows. A transaction is refused entirely,
 * because running only its removals would break its atomicity. */
static bool may_write(struct context *context, const struct request *request)
{
    const struct job *job = request->job;
    if (request->command->run == run_once) return true; /* Its write may have run already. */
    bool adds_rows = job->transaction ? job->adds_rows : !(request->command->traits & ADDS_NO_ROWS);
    return !adds_rows || !context->refusal[0] || context_fail(context, "%s", context->refusal);
}

/* Runs requests in one call. After a failure it bisects, which isolates the failing requests and
 * keeps the others in few calls. */
static void run_together(struct context *context, const struct request *requests, size_t count)
{
    const struct command *command = requests->command;
    bool ok = (command->lane == LANE_WRITE ? may_write(context, requests)
                                           : context_may_reply(context, requests, 0)) &&
              (command->run ? command->run(context, requests)
                            : command->run_many(context, requests, count));
    context_clear(context);
    if (ok || context->would_wait) return;
    if (count > 1) {
        run_together(context, requests, count / 2);
        if (!context->would_wait) run_together(context, requests + count / 2, count - count / 2);
        return;
    }
    requests->job->many_calls = true; /* A new commit may have just replaced its table. */
    context->server->counters.errors++;
    resp_error(&requests->job->reply, context->error);
}

static bool can_coalesce(const struct request *a, const struct request *b)
{
    return a->command->run_many && a->command->run_many == b->command->run_many;
}

/* Runs the jobs from first up to end, discarding any earlier replies. A job whose reply ran out of
 * memory is skipped, and its client will be dropped. */
static void run_range(struct context *context, struct job *first, const struct job *end)
{
    size_t count = 0;
    for (const struct job *job = first; job != end; job = STAILQ_NEXT(job, link))
        count += job->count;
    if (first->lane != LANE_LOOP) keys_list_tables(context);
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
    for (size_t begin = 0, next = 1; begin < count && !context->would_wait; begin = next++) {
        while (next < count && can_coalesce(&requests[begin], &requests[next])) next++;
        run_together(context, requests + begin, next - begin);
    }
    free(requests);
}

/* Sequence counters, as in a seqlock. changes and reopens cover everything that can fall between
 * two engine calls. isolated_writes covers the writes that a single call might see half of. */
struct change_counts {
    uint64_t changes, reopens, isolated_writes;
};

static struct change_counts read_change_counts(const struct server *server)
{
    embtier_stats stats = {0};
    if (!server->options.writable) embtier_get_stats(server->store, &stats, sizeof stats);
    return (struct change_counts){2 * stats.commit + server->writes, stats.reopens,
                                  server->isolated_writes};
}

static bool has_changed(struct change_counts before, struct change_counts after)
{
    return before.changes != after.changes || before.reopens != after.reopens;
}

/* Runs reads optimistically without a lock, because they may wait long for the SSD. A job that may
 * have seen half of a change runs again under change_lock, with its rows now cached. Only a move to
 * another commit can overtake it there too. */
static void run_reading(struct context *context, struct job *first)
{
    struct server *server = context->server;
    struct change_counts before = read_change_counts(server);
    run_range(context, first, NULL);
    struct change_counts after = read_change_counts(server);
    bool changed = has_changed(before, after) || before.changes % 2;
    bool torn = before.isolated_writes != after.isolated_writes || before.isolated_writes % 2;
    /* A new table may own keys that the job took for absent, or for another table's. */
    torn |= changed && keys_list_tables(context);
    for (struct job *job = first; job; job = STAILQ_NEXT(job, link)) {
        if (job->no_rerun || !(torn || (changed && job->many_calls))) continue;
        pthread_mutex_lock(&server->change_lock);
        do {
            before = read_change_counts(server);
            run_range(context, job, STAILQ_NEXT(job, link));
        } while (has_changed(before, read_change_counts(server)));
        pthread_mutex_unlock(&server->change_lock);
    }
}

/* After a failed commit, retries it before any write that needs space. If it fails again, such
 * writes are refused and change nothing, rather than adding to the data that is not durable. Needs
 * write_lock. */
static void choose_refusal(struct context *context, const struct job *first)
{
    struct server *server = context->server;
    bool adds_rows = false;
    for (const struct job *job = first; job; job = STAILQ_NEXT(job, link))
        adds_rows |= job->adds_rows;
    context->refusal[0] = '\0';
    if (adds_rows && server->commit_failed && !server->options.defers_commits &&
        !context_ok_or(context, server_commit(server), "nothing was written, since commits fail: "))
        memcpy(context->refusal, context->error, sizeof context->refusal);
}

static void run_writing(struct context *context, struct job *first)
{
    struct server *server = context->server;
    pthread_mutex_lock(&server->write_lock);
    choose_refusal(context, first);
    pthread_mutex_lock(&server->change_lock);
    server->writes++;
    server->isolated_writes += first->isolated;
    run_range(context, first, NULL);
    server->isolated_writes += first->isolated;
    server->writes++;
    pthread_mutex_unlock(&server->change_lock);
    pthread_mutex_unlock(&server->write_lock);
}

/* Tries a batch of lookups on the loop thread. While change_lock is held and the store is not
 * moving to another commit, nothing locks the store exclusively, so the engine's calls cannot block
 * on its locks. */
static bool run_unless_waiting(struct context *context, struct job *first)
{
    if (pthread_mutex_trylock(&context->server->change_lock) != 0) return false;
    context->would_wait = context->server->moving;
    if (!context->would_wait) run_range(context, first, NULL);
    pthread_mutex_unlock(&context->server->change_lock);
    bool done = !context->would_wait;
    context->would_wait = false;
    return done;
}

bool jobs_run(struct context *context, struct jobs *jobs)
{
    struct job *first = STAILQ_FIRST(jobs);
    if (first->lane == LANE_LOOP)
        run_range(context, first, NULL);
    else if (!context->may_wait)
        return run_unless_waiting(context, first);
    else if (first->lane == LANE_WRITE)
        run_writing(context, first);
    else
        run_reading(context, first);
    return true;
}

/* ---- Committing ---- */

/* Replaces each reply that acknowledges a write with the error. */
static void replace_acknowledgements(struct server *server, struct job *job, const char *error)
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

/* A write that changed nothing also waits for the commit, because its reply may depend on other
 * clients' uncommitted changes. */
void jobs_commit(struct context *context, struct jobs *jobs)
{
    struct server *server = context->server;
    struct job *first = STAILQ_FIRST(jobs);
    while (first && !waits_for_commit(server, first)) first = STAILQ_NEXT(first, link);
    if (!first) return;
    pthread_mutex_lock(&server->write_lock);
    embtier_status status = server_commit(server);
    pthread_mutex_unlock(&server->write_lock);
    if (context_ok(context, status)) return;

    char cause[TASK_ERROR_BYTES], unsaved[sizeof context->error];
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
        if (waits_for_commit(server, job))
            replace_acknowledgements(server, job, job->saves ? context->error : unsaved);
}
