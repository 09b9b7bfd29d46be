/* The work that no client asks for: following commits or deltas, and committing at an interval. */
#include "upkeep.h"

#include <string.h>
#include <unistd.h>

enum { TICK_US = 50000, RETRY_S = 1 };

struct upkeep {
    struct server *server;
    double due_s;
    char failure[512]; /* The last, which is not said again. */
};

/* Note how a try went, and when the next is due. */
static void conclude(struct upkeep *upkeep, embtier_status status, const char *what, double wait_s)
{
    bool failed = status != EMBTIER_OK && status != EMBTIER_INTERRUPTED;
    const char *failure = failed ? embtier_last_error() : "";
    if (failed && strncmp(failure, upkeep->failure, sizeof upkeep->failure - 1) != 0)
        cli_note("cannot %s: %s", what, failure);
    snprintf(upkeep->failure, sizeof upkeep->failure, "%s", failure);
    upkeep->server->counters.upkeep_errors += failed;
    upkeep->due_s = cli_seconds() + (failed && wait_s < RETRY_S ? RETRY_S : wait_s);
}

static void follow(struct upkeep *upkeep)
{
    struct server *server = upkeep->server;
    pthread_mutex_lock(&server->changing);
    embtier_status status = embtier_refresh(server->store);
    pthread_mutex_unlock(&server->changing);
    conclude(upkeep, status, "move to the newest commit, so the last is still served", 0);
    server_measure_rows(server);
}

static void commit(struct upkeep *upkeep)
{
    struct server *server = upkeep->server;
    pthread_mutex_lock(&server->changing);
    embtier_status status = server_commit(server);
    pthread_mutex_unlock(&server->changing);
    conclude(upkeep, status, "commit", server->options.commit_every_s);
}

static bool is_stopping(void *server)
{
    return ((struct server *)server)->stopping;
}

void *upkeep_run(void *argument)
{
    struct server *server = argument;
    const struct server_options *options = &server->options;
    struct upkeep upkeep = {.server = server};
    embtier_set_interrupt_check(is_stopping, server);
    while (!server->stopping) {
        bool applied = server->deltas && deltas_apply_next(server->deltas, server);
        bool due = cli_seconds() >= upkeep.due_s;
        if (due && options->follow) follow(&upkeep);
        if (due && options->writable && options->commit_every_s > 0) commit(&upkeep);
        cursors_expire(server->cursors);
        if (!applied) usleep(TICK_US);
    }
    return NULL;
}
