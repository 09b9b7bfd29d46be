/* The state that the server's threads share. */
#include "server.h"

#include "tools/common/description.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool server_init(struct server *server)
{
    pthread_mutex_init(&server->write_lock, NULL);
    pthread_mutex_init(&server->change_lock, NULL);
    pthread_mutex_init(&server->task_errors_lock, NULL);
    pthread_mutex_init(&server->logins_lock, NULL);
    pthread_mutex_init(&server->shard_lock, NULL);
    TAILQ_INIT(&server->sessions);
    server->start_s = cli_seconds();
    server_measure_rows(server);
    server->cursors = cursors_new();
    uint64_t random = 0;
    if (getentropy(&random, sizeof random) != 0) return false;
    server->run_id = (int64_t)(random >> 2) + 1;
    return server->cursors && (!server->options.writable || server_read_meta(server));
}

bool server_read_meta(struct server *server)
{
    size_t bytes = 0;
    embtier_get_meta(server->store, NULL, 0, &bytes);
    void *meta = realloc(server->meta, bytes + 1);
    if (!meta) return false;
    server->meta = meta;
    return embtier_get_meta(server->store, meta, bytes, &server->meta_bytes) == EMBTIER_OK;
}

void server_destroy(struct server *server)
{
    cursors_free(server->cursors);
    tickets_free(server->tickets);
    free(server->meta);
}

size_t server_row_bytes(const embtier_table_info *info)
{
    return (size_t)info->dim * row_type_info(info->row_type).value_bytes;
}

void server_measure_rows(struct server *server)
{
    embtier_table *tables[EMBTIER_MAX_TABLES];
    embtier_table_info info;
    size_t count = 0, widest = 0;
    embtier_table_list(server->store, tables, EMBTIER_MAX_TABLES, &count);
    for (size_t t = 0; t < count; t++)
        if (embtier_get_table_info(tables[t], &info, sizeof info) == EMBTIER_OK &&
            server_row_bytes(&info) > widest)
            widest = server_row_bytes(&info);
    server->widest_row_bytes = widest;
}

embtier_status server_commit(struct server *server)
{
    if (!server->unsaved) return EMBTIER_OK;
    embtier_status status = embtier_commit(server->store, server->meta, server->meta_bytes, NULL);
    server->unsaved = server->commit_failed = status != EMBTIER_OK;
    /* With --commit-every 0 only SAVE commits, and its client gets the error, so there is nothing
     * to retry. */
    if (!server->options.defers_commits || server->options.commit_every_s > 0)
        server_record_task(server, TASK_COMMIT, status, "commit");
    return status;
}

bool server_set_task_error(struct server *server, enum task task, const char *failure)
{
    pthread_mutex_lock(&server->task_errors_lock);
    bool changed = strncmp(failure, server->task_errors[task], TASK_ERROR_BYTES - 1) != 0;
    if (changed) snprintf(server->task_errors[task], TASK_ERROR_BYTES, "%s", failure);
    pthread_mutex_unlock(&server->task_errors_lock);
    return changed;
}

void server_record_task(struct server *server, enum task task, embtier_status status,
                        const char *what)
{
    if (status == EMBTIER_INTERRUPTED) return;
    bool failed = status != EMBTIER_OK;
    char failure[TASK_ERROR_BYTES] = "";
    if (failed) snprintf(failure, sizeof failure, "cannot %s: %s", what, embtier_last_error());
    server->counters.maintenance_errors += failed;
    if (server_set_task_error(server, task, failure) && failed) cli_note("%s", failure);
}

bool server_task_is_failing(struct server *server, enum task task)
{
    pthread_mutex_lock(&server->task_errors_lock);
    bool is_failing = server->task_errors[task][0] != '\0';
    pthread_mutex_unlock(&server->task_errors_lock);
    return is_failing;
}

bool server_is_ready(struct server *server, char cause_out[TASK_ERROR_BYTES])
{
    embtier_stats stats = {0};
    embtier_get_stats(server->store, &stats, sizeof stats);
    const char *cause = server->stopping ? "stopping" : "";
    pthread_mutex_lock(&server->task_errors_lock);
    for (size_t task = 0; task < TASK_COUNT && !*cause; task++) cause = server->task_errors[task];
    snprintf(cause_out, TASK_ERROR_BYTES, "%s", cause);
    pthread_mutex_unlock(&server->task_errors_lock);
    if (!*cause_out && embtier_check_health(server->store) != EMBTIER_OK)
        snprintf(cause_out, TASK_ERROR_BYTES, "%s", embtier_last_error());
    if (!*cause_out && stats.reloading)
        snprintf(cause_out, TASK_ERROR_BYTES, "reloading the hot set");
    /* A path may hold a line break, and INFO has a line for each field. */
    for (char *at = cause_out; (at = strpbrk(at, "\r\n"));) *at = ' ';
    return !*cause_out;
}

void server_record_failed_login(struct server *server, const char *peer, const char *cause)
{
    enum { PERIOD_S = 60, LINES_PER_PERIOD = 20 };
    server->counters.failed_logins++;
    pthread_mutex_lock(&server->logins_lock);
    double now_s = cli_seconds();
    if (now_s - server->logins_period_start_s >= PERIOD_S) server->logins_in_period = 0;
    if (server->logins_in_period == 0) server->logins_period_start_s = now_s;
    unsigned number = server->logins_in_period < LINES_PER_PERIOD ? ++server->logins_in_period : 0;
    pthread_mutex_unlock(&server->logins_lock);
    if (number > 0) cli_note("failed login from %s: %s", peer, cause);
    if (number == LINES_PER_PERIOD)
        cli_note("further failed logins in this minute are only counted, as failed_logins");
}
