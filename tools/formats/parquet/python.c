/* Starts Python, and exchanges messages with it over a socket pair. Unlike a pipe, a socket lets a
 * write to a process that has died fail without a signal. */
#include "python.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static const unsigned char script[] = {
#include <parquet_script.inc> /* The build generates it. */
    0};

static const char *interpreter(void)
{
    const char *chosen = getenv("EMBTIER_PYTHON");
    return chosen && *chosen ? chosen : "python3";
}

/* Returns 0 or an errno. */
static int spawn(pid_t *pid_out, char *const *arguments)
{
    /* From Python 3.11, this keeps the current folder off the module path. The script does so for
     * older versions. */
    size_t count = 0;
    while (environ[count]) count++;
    char **environment = cli_allocate(count + 2, sizeof *environment);
    environment[0] = (char *)"PYTHONSAFEPATH=1";
    memcpy(environment + 1, environ, count * sizeof *environment);

    /* Whatever Python prints stays out of our JSON. In a group of its own, it gets no Ctrl-C to
     * print a traceback about. */
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    int error = posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    if (!error)
        error = posix_spawnp(pid_out, *arguments, &actions, &attributes, arguments, environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    free(environment);
    return error;
}

bool python_start(struct python *python, const char *task, int window)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0)
        return REFUSE("cannot start Python: %s", strerror(errno));
    fcntl(ends[0], F_SETFD, FD_CLOEXEC);
    char channel[16], shared[16];
    snprintf(channel, sizeof channel, "%d", ends[1]);
    snprintf(shared, sizeof shared, "%d", window);
    const char *arguments[] = {interpreter(), "-c", (const char *)script, task, channel,
                               shared,        NULL};
    pid_t pid = 0;
    int error = spawn(&pid, (char *const *)arguments);
    close(ends[1]);
    if (error) {
        close(ends[0]);
        return REFUSE("%s: Parquet needs Python with pyarrow, and '%s' cannot be run (%s); run pip "
                      "install 'embtier[parquet]', or set EMBTIER_PYTHON to a Python that has "
                      "pyarrow",
                      *python->paths, interpreter(), strerror(error));
    }
    python->pid = pid;
    python->channel = ends[0];
    return true;
}

/* Returns the process's status, as waitpid gives it. */
static int reap(struct python *python)
{
    int status = 0;
    close(python->channel);
    waitpid(python->pid, &status, 0);
    python->pid = 0;
    return status;
}

void python_stop(struct python *python)
{
    if (python->pid == 0) return;
    kill(python->pid, SIGKILL);
    reap(python);
}

static bool send_all(int channel, const void *bytes, size_t byte_count)
{
    for (size_t done = 0; done < byte_count;) {
        ssize_t sent = send(channel, (const char *)bytes + done, byte_count - done, MSG_NOSIGNAL);
        if (sent < 0) return false;
        done += (size_t)sent;
    }
    return true;
}

bool python_receive_bytes(struct python *python, void *bytes_out, size_t byte_count)
{
    for (size_t done = 0; done < byte_count;) {
        ssize_t got = recv(python->channel, (char *)bytes_out + done, byte_count - done, 0);
        if (got <= 0) return false;
        done += (size_t)got;
    }
    return true;
}

bool python_send(struct python *python, const void *bytes, size_t byte_count)
{
    if (send_all(python->channel, &(uint64_t){byte_count}, sizeof(uint64_t)) &&
        send_all(python->channel, bytes, byte_count))
        return true;
    /* The process has ended, and its last reply says why. */
    shutdown(python->channel, SHUT_WR);
    for (json_t *reply; (reply = python_receive(python));) json_decref(reply);
    return false;
}

bool python_send_json(struct python *python, json_t *json)
{
    char *text = json_dumps(json, JSON_COMPACT);
    bool ok = text ? python_send(python, text, strlen(text)) : REFUSE("out of memory");
    free(text);
    json_decref(json);
    return ok;
}

json_t *python_receive(struct python *python)
{
    uint64_t length;
    json_t *reply = NULL;
    if (python_receive_bytes(python, &length, sizeof length)) {
        char *text = cli_allocate(length, 1);
        if (python_receive_bytes(python, text, length))
            reply = json_loadb(text, length, JSON_ALLOW_NUL, NULL);
        free(text);
    }
    if (!reply) {
        int status = reap(python);
        cli_fail("%s: '%s' ended with %s %d while pyarrow was at work; check that it is Python "
                 "3.10 or later, and that it has enough memory",
                 *python->paths, interpreter(), WIFSIGNALED(status) ? "signal" : "status",
                 WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status));
        return NULL;
    }
    const char *error = json_string_value(json_object_get(reply, "error"));
    if (!error) return reply;
    size_t file = (size_t)json_integer_value(json_object_get(reply, "file"));
    cli_fail("%s: %s", python->paths[file < python->path_count ? file : 0], error);
    json_decref(reply);
    return NULL;
}
