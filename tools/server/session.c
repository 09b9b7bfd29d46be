/* Turns a client's bytes into jobs, and refuses the requests that may not run. */
#include "session.h"

void session_init(struct session *session, struct server *server, int socket)
{
    *session = (struct session){.id = ++server->counters.connections,
                                .peer = socket_address(socket, true),
                                .local = socket_address(socket, false),
                                .socket = socket,
                                .last_command = "NULL",
                                .protocol = 2,
                                .authenticated = !server->options.credentials->has_password,
                                .needs_input = true};
    session->start_s = session->last_input_s = cli_seconds();
    TAILQ_INSERT_TAIL(&server->sessions, session, link);
}

void session_destroy(struct session *session, struct server *server)
{
    TAILQ_REMOVE(&server->sessions, session, link);
    buffer_free(&session->input);
    buffer_free(&session->output);
    buffer_free(&session->parser.spans);
    job_free(session->multi_job);
    session->multi_job = NULL;
}

size_t session_bytes(const struct session *session)
{
    return buffer_size(&session->input) + buffer_size(&session->output) +
           buffer_size(&session->parser.spans) + job_bytes(session->multi_job);
}

static void fail_unknown(struct context *context, const struct request *request)
{
    enum { SHOWN = 128 };
    char shown[2 * SHOWN] = "";
    for (size_t i = 1, length = 0; i < request->count && length < SHOWN; i++) {
        struct word word = request_word(request, i);
        if (word.bytes > SHOWN - length) word.bytes = SHOWN - length;
        length += (size_t)sprintf(shown + length, "'%.*s' ", WORD_SHOWN(word));
    }
    context_fail(context, "ERR unknown command '%.*s', with args beginning with: %s",
                 WORD_SHOWN(request_word(request, 0)), shown);
}

static bool may_run(const struct session *session, struct context *context,
                    const struct request *request)
{
    const struct server_options *options = &context->server->options;
    const struct command *command = request->command;
    if (!command) {
        fail_unknown(context, request);
        return false;
    }
    if (!arity_allows(command->arity, request->count))
        return context_fail_arity(context, command->name);
    if (!session->authenticated && !(command->traits & NO_AUTH))
        return context_fail(context, "NOAUTH Authentication required.");
    if (command->lane == LANE_WRITE && !options->writable)
        return context_fail(context,
                            "READONLY You can't write against a read only replica. This server "
                            "was started without --writable.");
    if (!session->multi_job || command->traits & NEVER_QUEUED) return true;
    if (command->traits & OWN_JOB)
        return context_fail(context, "ERR Command not allowed inside a transaction");
    return job_bytes(session->multi_job) + session->parser.position <= options->max_request_bytes ||
           context_fail(
               context,
               "ERR the transaction is past the limit of %s; split it, or raise --max-request",
               cli_bytes(options->max_request_bytes).text);
}

static void refuse(struct session *session, struct server *server, const char *message)
{
    server->counters.errors++;
    resp_error(&session->output, message);
    session->multi_failed = true;
}

void session_finish(struct session *session, struct server *server, struct job *job)
{
    metrics_record_latency(server, cli_seconds() - job->start_s, job->count);
    buffer_move(&session->output, &job->reply);
    buffer_move(&session->output, &job->trailer);
    job_free(job);
}

static bool parse(struct session *session, const struct server *server, struct request *request_out)
{
    struct parser *parser = &session->parser;
    const char *text = buffer_front(&session->input);
    /* Limit unauthenticated requests, so that nobody can fill memory without the password. */
    size_t limit =
        session->authenticated ? server->options.max_request_bytes : MAX_UNAUTHENTICATED_BYTES;
    enum parse_result result = resp_parse(parser, text, buffer_size(&session->input), limit);
    session->needs_input = result == PARSE_MORE;
    if (result != PARSE_DONE) return false;
    *request_out =
        (struct request){text, (const struct span *)parser->spans.data, .count = parser->count};
    if (parser->count) request_out->command = command_named(request_word(request_out, 0));
    return true;
}

/* Detects an HTTP request. A web page can make a browser send one to loopback, with commands of its
 * choice in the body. */
static bool is_http(const struct request *request)
{
    struct word name = request_word(request, 0);
    return !request->command && (word_is(name, "post") || word_is(name, "host:"));
}

/* Adds the request to the job or to the open transaction, or refuses it. Returns false if the
 * request must wait until the job has run. */
static bool take(struct session *session, struct context *context, const struct request *request,
                 struct job **job)
{
    if (!may_run(session, context, request)) {
        if (*job) return false;
        session->closing = is_http(request);
        if (!session->closing) refuse(session, context->server, context->error);
        return true;
    }
    size_t bytes = session->parser.position,
           estimate = request_estimate_bytes(context->server, request, bytes);
    unsigned traits = request->command->traits;
    session->last_command = request->command->name;
    if (session->multi_job && !(traits & NEVER_QUEUED)) {
        job_add(session->multi_job, request, bytes, estimate);
        resp_status(&session->output, "QUEUED");
        return true;
    }
    if (*job && (traits & OWN_JOB || (*job)->estimated_bytes + estimate > JOB_BYTES)) return false;
    if (!*job) *job = job_new(session, session->protocol);
    if (*job)
        job_add(*job, request, bytes, estimate);
    else
        session->output.failed = true;
    return true;
}

/* Packs pending requests into a job. Returns NULL if no request needs one. */
static struct job *pack(struct session *session, struct context *context)
{
    struct job *job = NULL;
    struct request request;
    while (!session->closing && buffer_size(&session->output) < SESSION_BACKLOG_BYTES &&
           parse(session, context->server, &request)) {
        if (request.count > 0 && !take(session, context, &request, &job)) break;
        context->server->counters.requests += request.count > 0;
        buffer_drop(&session->input, session->parser.position);
        resp_parser_reset(&session->parser);
        if (job && request.command && request.command->traits & OWN_JOB) break;
    }
    if (!job && !session->closing && session->parser.error[0]) {
        refuse(session, context->server,
               session->authenticated ? session->parser.error : "NOAUTH Authentication required.");
        session->closing = true;
    }
    return job;
}

static struct job *next_job(struct session *session, struct context *context)
{
    for (struct job *job; (job = pack(session, context));) {
        while (job && job->lane == LANE_LOOP) {
            struct jobs one = STAILQ_HEAD_INITIALIZER(one);
            STAILQ_INSERT_TAIL(&one, job, link);
            jobs_run(context, &one);
            session_finish(session, context->server, job);
            job = session->exec_pending ? session->multi_job : NULL;
            if (!job) break;
            job->start_s = cli_seconds();
            session->multi_job = NULL;
            session->exec_pending = false;
        }
        if (job) return job;
    }
    return NULL;
}

/* A transaction or a pruning command ends a job. Chaining the following jobs lets a pipeline of
 * them share one commit. */
struct job *session_next(struct session *session, struct context *context)
{
    struct job *first = next_job(session, context);
    size_t bytes = 0;
    for (struct job *job = first; job && job->lane == LANE_WRITE; job = job->next) {
        bytes += job->estimated_bytes;
        if (bytes >= JOB_BYTES || buffer_size(&session->input) == 0) break;
        struct buffer unsent = session->output;
        session->output = (struct buffer){0};
        job->next = next_job(session, context);
        if (job->next) job->next->is_chained = true;
        job->trailer = session->output;
        session->output = unsent;
        bytes += buffer_size(&job->trailer);
    }
    return first;
}
