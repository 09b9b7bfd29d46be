/* The server's main function: it opens the store, starts the threads, runs the event loop, and
 * commits at the end. */
#include "clients.h"
#include "http.h"
#include "listener.h"
#include "maintenance.h"

#include <event2/thread.h>
#include <malloc.h>
#include <sched.h>
#include <signal.h>

/* How long replies may take to go out after a signal. */
enum { DRAIN_S = 3 };

/* After answering, the loop busy-polls for this long, because waking from sleep takes longer than a
 * lookup. */
#define POLL_S 200e-6

static const int SIGNALS[] = {SIGTERM, SIGINT, SIGHUP};
enum { SIGNAL_COUNT = COUNT_OF(SIGNALS) };

struct loop {
    struct server server;
    struct event_base *base;
    struct event *signals[SIGNAL_COUNT];
    struct evconnlistener *listener, *unix_listener; /* Either may be NULL. */
    struct clients *clients;
    struct http *http;
    pthread_t maintenance;
    bool maintenance_started;
};

static void on_accept(struct evconnlistener *listener, int socket, struct sockaddr *address,
                      int address_bytes, void *argument)
{
    (void)address, (void)address_bytes;
    struct loop *loop = argument;
    clients_add(loop->clients, socket,
                listener == loop->listener && loop->server.options.credentials->cert_file);
}

static bool accept_on(struct loop *loop, int socket, struct evconnlistener **listener_out)
{
    return socket < 0 || (*listener_out = listener_new(loop->base, socket, on_accept, loop));
}

static void on_signal(int number, short what, void *argument)
{
    (void)number, (void)what;
    struct loop *loop = argument;
    loop->server.stopping = true;
    if (loop->listener) evconnlistener_disable(loop->listener);
    if (loop->unix_listener) evconnlistener_disable(loop->unix_listener);
    clients_drain(loop->clients);
    event_base_loopexit(loop->base, &(struct timeval){DRAIN_S, 0});
}

/* SIGHUP: the maintenance thread moves a reader to the newest commit, or has a writer commit. */
static void on_hangup(int number, short what, void *argument)
{
    (void)number, (void)what;
    struct loop *loop = argument;
    loop->server.reload_wanted = true;
}

/* how is SIG_BLOCK or SIG_UNBLOCK. */
static void mask_hangups(int how)
{
    sigset_t hangup;
    sigemptyset(&hangup);
    sigaddset(&hangup, SIGHUP);
    pthread_sigmask(how, &hangup, NULL);
}

static bool start(struct loop *loop)
{
    struct server *server = &loop->server;
    if (!server_init(server) || evthread_use_pthreads() != 0 || !(loop->base = event_base_new()) ||
        !(loop->clients = clients_new(server, loop->base)) ||
        !accept_on(loop, server->options.listener, &loop->listener) ||
        !accept_on(loop, server->options.unix_listener, &loop->unix_listener))
        return false;
    for (size_t i = 0; i < SIGNAL_COUNT; i++) {
        loop->signals[i] = evsignal_new(loop->base, SIGNALS[i],
                                        SIGNALS[i] == SIGHUP ? on_hangup : on_signal, loop);
        if (!loop->signals[i] || event_add(loop->signals[i], NULL) != 0) return false;
    }
    if (server->options.metrics_listener >= 0 && !(loop->http = http_start(server))) return false;
    loop->maintenance_started =
        pthread_create(&loop->maintenance, NULL, maintenance_run, server) == 0;
    return loop->maintenance_started;
}

/* Stops the threads and closes the store. The signals stay caught until the final commit is
 * done. */
static int finish(struct loop *loop, int status)
{
    struct server *server = &loop->server;
    server->stopping = true;
    if (loop->listener) evconnlistener_free(loop->listener);
    if (loop->unix_listener) evconnlistener_free(loop->unix_listener);
    clients_free(loop->clients);
    http_stop(loop->http);
    if (loop->maintenance_started) pthread_join(loop->maintenance, NULL);
    server_destroy(server);
    deltas_close(server->deltas);
    if (!cli_engine_ok(embtier_close(server->store))) status = CLI_FAILED;
    for (size_t i = 0; i < SIGNAL_COUNT; i++)
        if (loop->signals[i]) event_free(loop->signals[i]);
    if (loop->base) event_base_free(loop->base);
    return status;
}

int server_run(const struct server_options *options, void (*on_ready)(const struct server *))
{
    struct loop loop = {.server.options = *options};
    struct server *server = &loop.server;
    signal(SIGPIPE, SIG_IGN);
    mask_hangups(SIG_BLOCK); /* One that arrives while the store opens waits for its handler. */
    /* Each request allocates and frees its buffers, so keep malloc from returning them to the
     * kernel each time. */
    mallopt(M_MMAP_THRESHOLD, 4 << 20);
    mallopt(M_TRIM_THRESHOLD, 8 << 20);

    cli_progress_wait("Opening");
    bool opened = (!options->deltas || (server->deltas = deltas_open(options))) &&
                  cli_engine_ok(embtier_open(&options->store, &server->store));
    cli_progress_end();
    if (!opened) return finish(&loop, CLI_FAILED);
    if (!start(&loop))
        return finish(&loop, cli_fail("cannot start: the system refused memory or a thread"));
    mask_hangups(SIG_UNBLOCK);
    on_ready(server);
    double answered_s = 0;
    while (!server->stopping ||
           (clients_have_pending_replies(loop.clients) && !event_base_got_exit(loop.base))) {
        bool polls = cli_seconds() - answered_s < POLL_S;
        if (polls) sched_yield();
        if (event_base_loop(loop.base, EVLOOP_ONCE | (polls ? EVLOOP_NONBLOCK : 0)) < 0)
            return finish(&loop, cli_fail("the event loop failed"));
        if (clients_run_jobs(loop.clients)) answered_s = cli_seconds();
    }
    return finish(&loop, CLI_OK);
}
