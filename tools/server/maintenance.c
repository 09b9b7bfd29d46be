/* The maintenance thread's loop. */
#include "maintenance.h"

#include <unistd.h>

enum { TICK_US = 50000, RETRY_S = 1 };

embtier_status maintenance_move(struct server *server, const char *delta)
{
    /* The lock waits for a lookup that the loop thread has begun. */
    pthread_mutex_lock(&server->change_lock);
    server->moving = true;
    pthread_mutex_unlock(&server->change_lock);
    embtier_status status =
        delta ? embtier_apply_delta(server->store, delta) : embtier_reopen(server->store);
    server->moving = false;
    if (status == EMBTIER_OK) server_measure_rows(server);
    return status;
}

static void follow(struct server *server)
{
    server_record_task(server, TASK_FOLLOW, maintenance_move(server, NULL),
                       "move to the newest commit, so the last is still served");
}

static void commit(struct server *server)
{
    pthread_mutex_lock(&server->write_lock);
    server_commit(server);
    pthread_mutex_unlock(&server->write_lock);
}

static void note_reload(struct server *server, enum task task)
{
    embtier_stats stats;
    if (!server_task_is_failing(server, task) &&
        embtier_get_stats(server->store, &stats, sizeof stats) == EMBTIER_OK)
        cli_note("SIGHUP: serving commit %s", cli_count(stats.commit).text);
}

static bool is_stopping(void *server)
{
    return ((struct server *)server)->stopping;
}

void *maintenance_run(void *argument)
{
    struct server *server = argument;
    const struct server_options *options = &server->options;
    enum task task = options->store.readonly ? TASK_FOLLOW : TASK_COMMIT;
    double tried_s = cli_seconds();
    embtier_set_interrupt_check(is_stopping, server);
    while (!server->stopping) {
        bool applied = server->deltas && deltas_apply_next(server->deltas, server);
        /* Retry any failed commit here, including the write worker's, so that recovery needs no new
         * write. */
        bool failing = server_task_is_failing(server, task);
        bool scheduled = options->follow || options->commit_every_s > 0;
        bool reloads = atomic_exchange(&server->reload_wanted, false);
        if (reloads) credentials_reload(options->credentials);
        if (reloads || ((failing || scheduled) &&
                        cli_seconds() - tried_s >= (failing ? RETRY_S : options->commit_every_s))) {
            (task == TASK_FOLLOW ? follow : commit)(server);
            tried_s = cli_seconds();
        }
        if (reloads) note_reload(server, task);
        cursors_expire(server->cursors);
        if (!applied) usleep(TICK_US);
    }
    return NULL;
}
