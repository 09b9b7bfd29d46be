/* The clients' sockets, and the limits on their memory. Everything here runs on the loop thread.
 *
 * If a client does not read its replies, its further requests are not run, but they are still read,
 * because a pipelining client may send everything before it reads anything. Memory is bounded by
 * dropping clients. */
#include "clients.h"

#include "session.h"
#include "workers.h"

#include <stdlib.h>
#include <unistd.h>

enum {
    READ_BYTES = 64 << 10,
    /* After a lookup on the loop finds that it must wait, this many of that client's jobs go
     * straight to the workers. */
    JOBS_BETWEEN_TRIES = 15,
    /* While the server is the slower side, input beyond this much is left in the kernel. */
    READ_AHEAD_BYTES = 1 << 20,
    LOGIN_S = 30,
    LINGER_S = 5,
    STALLED_S = 1
};

struct client {
    struct session session; /* This is first, so that a session can be cast to the client. */
    struct clients *clients;
    struct wire wire;
    struct event *readable, *writable, *deadline;
    struct job *job; /* The first of the client's jobs in flight. */
    size_t counted_bytes;
    unsigned jobs_until_try;
    /* When output was last sent or, if none was waiting, input last arrived. */
    double last_progress_s;
    bool watching_reads, watching_writes, output_ended;
};

struct clients {
    struct server *server;
    struct event_base *base;
    struct event *done;
    struct workers *workers;
    struct context *context;
    struct jobs to_try, to_submit;
};

static struct client *first_client(const struct clients *clients)
{
    return (struct client *)TAILQ_FIRST(&clients->server->sessions);
}

static struct client *next_client(const struct client *client)
{
    return (struct client *)TAILQ_NEXT(&client->session, link);
}

static void client_free(struct client *client)
{
    struct server_counters *counters = &client->clients->server->counters;
    /* The first job and all writes are already queued, and are freed on delivery. A read chained
     * after them is not queued yet, so free it here. */
    for (struct job *next, *job = client->job; job; job = next) {
        next = job->next;
        job->session = NULL;
        if (job != client->job && job->lane != LANE_WRITE) job_free(job);
    }
    counters->queued_bytes -= client->counted_bytes;
    counters->clients--;
    if (client->readable) event_free(client->readable);
    if (client->writable) event_free(client->writable);
    if (client->deadline) event_free(client->deadline);
    wire_close(&client->wire);
    session_destroy(&client->session, client->clients->server);
    free(client);
}

static void send_error(struct wire *wire, const char *message)
{
    struct buffer line = {0};
    resp_error(&line, message);
    wire_write(wire, buffer_front(&line), buffer_size(&line));
    buffer_free(&line);
}

/* Returns whether a client holds memory while it is unauthenticated or stalled. Such clients are
 * dropped before busy ones. */
static bool is_wasting_memory(const struct client *client, double now_s)
{
    const struct session *session = &client->session;
    return client->counted_bytes > 0 &&
           (!session->authenticated ||
            (!client->job && now_s - client->last_progress_s > STALLED_S));
}

static struct client *first_to_drop(const struct clients *clients)
{
    struct client *worst = first_client(clients);
    double now_s = cli_seconds();
    for (struct client *client = worst; client; client = next_client(client)) {
        int lead = is_wasting_memory(client, now_s) - is_wasting_memory(worst, now_s);
        if (lead > 0 || (lead == 0 && client->counted_bytes > worst->counted_bytes)) worst = client;
    }
    return worst;
}

static bool is_past_limit(const struct server *server, size_t more_bytes)
{
    return server->counters.queued_bytes + more_bytes > server->options.max_queued_bytes;
}

static const char TOO_MUCH_WAITS[] =
    "OOM too many bytes are waiting; try again, split the request, or raise --max-queued";

static void drop(struct client *client)
{
    struct server *server = client->clients->server;
    cli_note("dropped a client that had %s waiting, since all together passed --max-queued, %s",
             cli_bytes(client->counted_bytes).text,
             cli_bytes(server->options.max_queued_bytes).text);
    if (buffer_size(&client->session.output) == 0 && !client->job)
        send_error(&client->wire, TOO_MUCH_WAITS);
    server->counters.dropped_clients++;
    client_free(client);
}

/* Updates the total of queued bytes, and drops clients while it is over the limit. This may free
 * any client, including this one. */
static void count_bytes(struct client *client)
{
    struct clients *clients = client->clients;
    size_t bytes = session_bytes(&client->session) + job_bytes(client->job);
    if (bytes == client->counted_bytes) return;
    clients->server->counters.queued_bytes += bytes - client->counted_bytes;
    client->counted_bytes = bytes;
    while (is_past_limit(clients->server, 0)) drop(first_to_drop(clients));
}

/* Replaces a large reply with an error if it would exceed the limit and all clients are busy, so
 * that no client has to be dropped. */
static void fit_reply(const struct clients *clients, struct job *job)
{
    size_t bytes = buffer_size(&job->reply);
    if (bytes <= 2 * (size_t)JOB_BYTES || job->lane == LANE_WRITE || job->no_rerun ||
        (job->count > 1 && !job->transaction) || !is_past_limit(clients->server, bytes) ||
        is_wasting_memory(first_to_drop(clients), cli_seconds()))
        return;
    buffer_free(&job->reply);
    resp_error(&job->reply, TOO_MUCH_WAITS);
    clients->server->counters.errors++;
}

static bool send_output(struct client *client)
{
    struct buffer *output = &client->session.output;
    if (output->failed || client->session.input.failed) return false;
    if (buffer_size(output) == 0) return true;
    ssize_t sent = wire_write(&client->wire, buffer_front(output), buffer_size(output));
    if (sent <= 0) return sent == 0;
    client->clients->server->counters.bytes_out += (uint64_t)sent;
    client->last_progress_s = cli_seconds();
    buffer_drop(output, (size_t)sent);
    return true;
}

static bool wants_input(const struct session *session)
{
    return buffer_size(&session->input) < READ_AHEAD_BYTES || session->needs_input ||
           buffer_size(&session->output) >= SESSION_BACKLOG_BYTES;
}

static void watch(struct event *event, bool *watching, bool wanted)
{
    if (wanted && !*watching) event_add(event, NULL);
    if (!wanted && *watching) event_del(event);
    *watching = wanted;
}

/* Sends pending output, and chooses the events to wait for. This may free any client, including
 * this one. */
static void flush_and_rearm(struct client *client)
{
    struct session *session = &client->session;
    const struct wire *wire = &client->wire;
    bool alive = send_output(client), unsent = buffer_size(&session->output) > 0;
    if (session->closing) buffer_free(&session->input);
    bool unread = !client->job && !session->needs_input && buffer_size(&session->input) > 0;
    if (!session->authenticated &&
        session_bytes(session) > 4 * (size_t)MAX_UNAUTHENTICATED_BYTES + READ_BYTES)
        alive = false;
    if (!alive || (wire->input_ended && !client->job && !unsent && !unread)) {
        client_free(client);
        return;
    }
    /* Half-close and linger: closing a socket with unread input resets it, and the client would
     * lose its last reply. */
    if (session->closing && !client->job && !unsent && !client->output_ended) {
        client->output_ended = true;
        wire_end_output(&client->wire);
        event_add(client->deadline, &(struct timeval){LINGER_S, 0});
    }
    /* Unparsed requests resume on the writable event, so that every other client gets a turn
     * first. */
    watch(client->writable, &client->watching_writes, unsent || unread || wire->read_needs_room);
    /* They also resume on the readable event, because a client whose socket is full may itself be
     * blocked in a send. */
    watch(client->readable, &client->watching_reads,
          !wire->input_ended && !wire->read_needs_room && (wants_input(session) || !client->job));
    count_bytes(client);
}

static void advance(struct client *client)
{
    struct clients *clients = client->clients;
    struct job *job = client->job ? NULL : session_next(&client->session, clients->context);
    if (job) {
        client->job = job;
        bool try = job->lane == LANE_LOOKUP && job->estimated_bytes <= JOB_BYTES &&
                   client->jobs_until_try == 0;
        client->jobs_until_try -= client->jobs_until_try > 0;
        STAILQ_INSERT_TAIL(try ? &clients->to_try : &clients->to_submit, job, link);
        while ((job = job->next) && job->lane == LANE_WRITE)
            STAILQ_INSERT_TAIL(&clients->to_submit, job, link);
    }
    flush_and_rearm(client);
}

static void record_refusal(const struct client *client)
{
    char cause[256];
    snprintf(cause, sizeof cause, "the TLS handshake failed: %s", client->wire.refusal);
    server_record_failed_login(client->clients->server, client->session.peer.text, cause);
}

static void on_readable(int socket, short what, void *argument)
{
    (void)socket, (void)what;
    struct client *client = argument;
    struct buffer *input = &client->session.input;
    if (!wants_input(&client->session) && !client->wire.read_needs_room) {
        advance(client);
        return;
    }
    char *space = buffer_reserve(input, READ_BYTES);
    ssize_t bytes = space ? wire_read(&client->wire, space, input->capacity - input->end) : -1;
    if (bytes < 0) {
        if (client->wire.refusal) record_refusal(client);
        client_free(client);
        return;
    }
    if (bytes > 0) {
        input->end += (size_t)bytes;
        client->session.needs_input = false;
        client->session.last_input_s = cli_seconds();
        if (buffer_size(&client->session.output) == 0)
            client->last_progress_s = client->session.last_input_s;
        client->clients->server->counters.bytes_in += (uint64_t)bytes;
    }
    if (buffer_size(input) == 0) buffer_free(input);
    advance(client);
}

static void on_writable(int socket, short what, void *client)
{
    if (((struct client *)client)->wire.read_needs_room)
        on_readable(socket, what, client);
    else
        advance(client);
}

static bool is_logged_in(const struct client *client)
{
    return client->wire.is_established && client->session.authenticated;
}

static void on_deadline(int socket, short what, void *argument)
{
    (void)socket, (void)what;
    struct client *client = argument;
    if (client->output_ended || !is_logged_in(client)) client_free(client);
}

static void deliver(struct clients *clients, struct jobs *jobs)
{
    for (struct job *job; (job = STAILQ_FIRST(jobs));) {
        STAILQ_REMOVE_HEAD(jobs, link);
        struct client *client = (struct client *)job->session;
        if (!client) {
            job_free(job);
            continue;
        }
        fit_reply(clients, job);
        client->job = job->next;
        if (buffer_size(&client->session.output) == 0) client->last_progress_s = cli_seconds();
        session_finish(&client->session, clients->server, job);
        /* Send consecutive replies together. */
        if (client->job && client->job == STAILQ_FIRST(jobs)) continue;
        if (client->job && client->job->lane != LANE_WRITE)
            STAILQ_INSERT_TAIL(&clients->to_submit, client->job, link);
        flush_and_rearm(client);
    }
}

static void on_done(int socket, short what, void *argument)
{
    (void)socket, (void)what;
    struct clients *clients = argument;
    struct jobs done;
    workers_collect(clients->workers, &done);
    deliver(clients, &done);
}

bool clients_run_jobs(struct clients *clients)
{
    bool answered = false;
    while (!STAILQ_EMPTY(&clients->to_try)) {
        struct jobs batch;
        jobs_take(&clients->to_try, &batch);
        if (jobs_run(clients->context, &batch)) {
            deliver(clients, &batch);
            answered = true;
            continue;
        }
        for (struct job *job = STAILQ_FIRST(&batch); job; job = STAILQ_NEXT(job, link))
            if (job->session) ((struct client *)job->session)->jobs_until_try = JOBS_BETWEEN_TRIES;
        STAILQ_CONCAT(&clients->to_submit, &batch);
    }
    if (!STAILQ_EMPTY(&clients->to_submit)) workers_submit(clients->workers, &clients->to_submit);
    return answered;
}

void clients_add(struct clients *clients, int socket, bool uses_tls)
{
    struct server *server = clients->server;
    bool full = server->counters.clients >= server->options.max_clients;
    struct client *client = full ? NULL : calloc(1, sizeof *client);
    if (!client) {
        server->counters.refused_clients++;
        if (!uses_tls)
            send_error(&(struct wire){.socket = socket}, "ERR max number of clients reached");
        close(socket);
        return;
    }
    session_init(&client->session, server, socket);
    server->counters.clients++;
    client->clients = clients;
    bool opened = wire_open(&client->wire, socket, uses_tls ? server->options.credentials : NULL);
    client->readable = event_new(clients->base, socket, EV_READ | EV_PERSIST, on_readable, client);
    client->writable = event_new(clients->base, socket, EV_WRITE | EV_PERSIST, on_writable, client);
    client->deadline = evtimer_new(clients->base, on_deadline, client);
    client->watching_reads = opened && client->readable && client->writable && client->deadline &&
                             event_add(client->readable, NULL) == 0;
    if (!client->watching_reads)
        client_free(client);
    else if (!is_logged_in(client))
        event_add(client->deadline, &(struct timeval){LOGIN_S, 0});
}

struct clients *clients_new(struct server *server, struct event_base *base)
{
    struct clients *clients = calloc(1, sizeof *clients);
    if (!clients) return NULL;
    clients->server = server;
    clients->base = base;
    STAILQ_INIT(&clients->to_try);
    STAILQ_INIT(&clients->to_submit);
    clients->context = context_new(server, false);
    clients->done = event_new(base, -1, 0, on_done, clients);
    if (clients->context && clients->done) clients->workers = workers_start(server, clients->done);
    if (clients->workers) return clients;
    clients_free(clients);
    return NULL;
}

void clients_drain(struct clients *clients)
{
    for (struct client *client = first_client(clients); client; client = next_client(client))
        client->session.closing = true;
}

bool clients_have_pending_replies(const struct clients *clients)
{
    for (struct client *client = first_client(clients); client; client = next_client(client))
        if (client->job || buffer_size(&client->session.output) > 0) return true;
    return false;
}

void clients_free(struct clients *clients)
{
    if (!clients) return;
    for (struct client *next, *client = first_client(clients); client; client = next) {
        next = next_client(client);
        client_free(client);
    }
    workers_stop(clients->workers);
    if (clients->done) event_free(clients->done);
    free(clients->context);
    free(clients);
}
