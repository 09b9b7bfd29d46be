/* The maintenance thread's loop. */
#include "maintenance.h"

#include <unistd.h>

enum { TICK_US = 50000, RETRY_S = 1 };

static void follow(struct server *server)
{
    pthread_mutex_lock(&server->change_lock);
    embtier_status status = embtier_refresh(server->store);
    pthread_mutex_unlock(&server->change_lock);
    server_record_task(server, TASK_FOLLOW, status,
                       "move to the newest commit, so the last is still served");
    server_measure_rows(server);
}

static void commit(struct server *server)
{
    pthread_mutex_lock(&server->write_lock);
    server_commit(server);
    pthread_mutex_unlock(&server->write_lock);
}

static bool is_stopping(void *server)
{
    return ((struct server *)server)->stopping;
}

void *maintenance_run(void *argument)
{
    struct server *server = argument;
    const struct server_options *options = &server->options;
    enum task task = options->follow ? TASK_FOLLOW : TASK_COMMIT;
    double tried_s = cli_seconds();
    embtier_set_interrupt_check(is_stopping, server);
    while (!server->stopping) {
        bool applied = server->deltas && deltas_apply_next(server->deltas, server);
        /* Retry any failed commit here, including the write worker's, so that recovery needs no new
         * write. */
        bool failing = server_task_is_failing(server, task);
        bool scheduled = options->follow || options->commit_every_s > 0;
        if ((failing || scheduled) &&
            cli_seconds() - tried_s >= (failing ? RETRY_S : options->commit_every_s)) {
            (options->follow ? follow : commit)(server);
            tried_s = cli_seconds();
        }
        cursors_expire(server->cursors);
        if (!applied) usleep(TICK_US);
    }
    return NULL;
}
