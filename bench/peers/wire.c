/* A server of the Redis protocol in a process of its own, and a load on it over loopback. The load
 * shares the machine, so it does little: it knows each reply's length beforehand. */
#include "wire.h"
#include "tools/common/cli.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_ARGUMENTS = 32, KEY_BYTES = 64 };

static const char *failure(struct wire *wire, const char *what)
{
    snprintf(wire->message, sizeof wire->message, "cannot %s: %s", what, strerror(errno));
    return wire->message;
}

/* ---- The server ---- */

/* A program beside this one comes before one on the PATH. */
static pid_t start(char *const *arguments)
{
    char self[PATH_MAX] = "", beside[2 * PATH_MAX] = "";
    if (readlink("/proc/self/exe", self, sizeof self - 1) > 0)
        snprintf(beside, sizeof beside, "%s/%s", dirname(self), arguments[0]);
    pid_t child = fork();
    if (child != 0) return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO);
    execv(beside, arguments);
    execvp(arguments[0], arguments);
    _exit(127);
}

bool redis_installed(void)
{
    int status = 1;
    pid_t child = start((char *[]){"redis-server", "--version", NULL});
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

static bool find_free_port(struct sockaddr_in *address)
{
    socklen_t bytes = sizeof *address;
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    bool found = probe >= 0 && bind(probe, (struct sockaddr *)address, bytes) == 0 &&
                 getsockname(probe, (struct sockaddr *)address, &bytes) == 0;
    if (probe >= 0) close(probe);
    return found;
}

static pid_t start_on(const char *const *command, unsigned port)
{
    char port_text[8];
    const char *arguments[MAX_ARGUMENTS + 3] = {command[0]};
    size_t count = 1;
    for (; command[count] && count < MAX_ARGUMENTS; count++) arguments[count] = command[count];
    snprintf(port_text, sizeof port_text, "%u", port);
    arguments[count] = "--port";
    arguments[count + 1] = port_text;
    return start((char *const *)arguments);
}

static const char *connect_line(struct wire *wire, struct line *line, struct sockaddr_in address)
{
    for (;; usleep(10000)) {
        line->socket = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (connect(line->socket, (struct sockaddr *)&address, sizeof address) == 0) break;
        if (errno != ECONNREFUSED) return failure(wire, "connect");
        if (waitpid(wire->server, NULL, WNOHANG) != 0) {
            wire->server = 0;
            return "its server did not start";
        }
        close(line->socket);
    }
    setsockopt(line->socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    struct epoll_event event = {EPOLLIN, {.ptr = line}};
    if (epoll_ctl(wire->poller, EPOLL_CTL_ADD, line->socket, &event) != 0)
        return failure(wire, "watch a socket");
    line->reply = malloc(WIRE_KEYS * (wire->row_bytes + KEY_BYTES));
    return line->reply ? NULL : "out of memory";
}

const char *wire_open(struct wire *wire, const char *const *command, size_t line_count,
                      uint32_t dim)
{
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    *wire = (struct wire){.poller = epoll_create1(EPOLL_CLOEXEC), .row_bytes = dim * sizeof(float)};
    wire->lines = calloc(line_count, sizeof *wire->lines);
    wire->request = malloc(WIRE_KEYS * (wire->row_bytes + KEY_BYTES));
    if (!wire->lines || !wire->request) return "out of memory";
    /* It would make our server ask for a password. */
    unsetenv("EMBTIER_PASSWORD");
    if (wire->poller < 0 || !find_free_port(&address) ||
        (wire->server = start_on(command, ntohs(address.sin_port))) < 0)
        return failure(wire, "start its server");
    const char *error = NULL;
    while (!error && wire->line_count < line_count)
        error = connect_line(wire, &wire->lines[wire->line_count++], address);
    return error;
}

void wire_close(struct wire *wire)
{
    if (wire->server > 0 && kill(wire->server, SIGKILL) == 0) waitpid(wire->server, NULL, 0);
    for (size_t i = 0; i < wire->line_count; i++) {
        close(wire->lines[i].socket);
        free(wire->lines[i].reply);
    }
    if (wire->poller > 0) close(wire->poller);
    free(wire->lines);
    free(wire->request);
}

uint64_t wire_server_bytes(const struct wire *wire)
{
    return wire->server > 0 ? cli_process_bytes(wire->server, "VmRSS:") : 0;
}

/* ---- Requests and replies ---- */

/* It writes backwards from end, and gives the start. */
static char *put_digits(char *end, uint64_t number)
{
    for (; number >= 100; number /= 100) {
        unsigned pair = (unsigned)(number % 100);
        *--end = (char)('0' + pair % 10);
        *--end = (char)('0' + pair / 10);
    }
    do *--end = (char)('0' + number % 10);
    while (number /= 10);
    return end;
}

static char *put_key(char *at, int64_t key)
{
    char text[2 * KEY_BYTES], *end = text + KEY_BYTES / 2;
    char *start = put_digits(end, key < 0 ? -(uint64_t)key : (uint64_t)key);
    if (key < 0) *--start = '-';
    *--start = ':';
    *--start = 't';
    size_t bytes = (size_t)(end - start);
    *--start = '\n';
    *--start = '\r';
    start = put_digits(start, bytes);
    *--start = '$';
    end = mempcpy(end, "\r\n", 2);
    memcpy(at, start, KEY_BYTES / 2);
    return at + (end - start);
}

static char *put_bytes(char *at, const void *data, size_t bytes)
{
    return mempcpy(mempcpy(at + sprintf(at, "$%zu\r\n", bytes), data, bytes), "\r\n", 2);
}

/* What comes before the first row of a reply, and before each row. */
struct form {
    char first[32], each[32];
    size_t first_bytes, each_bytes, rows, row_bytes;
};

static struct form form_of(const struct wire *wire, const struct line *line)
{
    bool packed = line->command == WIRE_PACKED;
    struct form form = {.rows = packed ? 1 : line->key_count,
                        .row_bytes = wire->row_bytes * (packed ? line->key_count : 1)};
    if (line->command == WIRE_MSET) return (struct form){"+OK\r\n", .first_bytes = 5};
    if (!packed) form.first_bytes = (size_t)sprintf(form.first, "*%zu\r\n", form.rows);
    form.each_bytes = (size_t)sprintf(form.each, "$%zu\r\n", form.row_bytes);
    return form;
}

const char *wire_ask(struct wire *wire, struct line *line, enum wire_command command,
                     const int64_t *keys, size_t count, const float *rows)
{
    char *at = wire->request;
    if (command == WIRE_PACKED) {
        at = put_bytes(stpcpy(at, "*3\r\n$10\r\nEMB.LOOKUP\r\n$1\r\nt\r\n"), keys,
                       count * sizeof *keys);
    } else {
        at +=
            sprintf(at, "*%zu\r\n$4\r\n%s\r\n", 1 + (rows ? 2 : 1) * count, rows ? "MSET" : "MGET");
        for (size_t i = 0; i < count; i++) {
            at = put_key(at, keys[i]);
            if (rows) at = put_bytes(at, (const char *)rows + i * wire->row_bytes, wire->row_bytes);
        }
    }
    line->command = command;
    line->key_count = count;
    line->got_bytes = 0;
    struct form form = form_of(wire, line);
    line->wanted_bytes = form.first_bytes + form.rows * (form.each_bytes + form.row_bytes + 2);
    bool sent = send(line->socket, wire->request, (size_t)(at - wire->request), MSG_NOSIGNAL) ==
                at - wire->request;
    return sent ? NULL : failure(wire, "send a request");
}

const char *wire_wait(struct wire *wire, int timeout_ms, struct line **line_out)
{
    struct epoll_event event;
    for (*line_out = NULL;
         !*line_out && TEMP_FAILURE_RETRY(epoll_wait(wire->poller, &event, 1, timeout_ms)) == 1;) {
        struct line *line = event.data.ptr;
        ssize_t bytes = recv(line->socket, line->reply + line->got_bytes,
                             line->wanted_bytes - line->got_bytes, 0);
        if (bytes <= 0) return "its server hung up, or sent too much";
        line->got_bytes += (size_t)bytes;
        if (line->got_bytes == line->wanted_bytes) *line_out = line;
        if (line->reply[0] != '-') continue;
        snprintf(wire->message, sizeof wire->message, "%.*s", (int)line->got_bytes, line->reply);
        return wire->message;
    }
    return NULL;
}

const char *wire_take(const struct wire *wire, const struct line *line, float *rows_out)
{
    struct form form = form_of(wire, line);
    const char *at = line->reply + form.first_bytes;
    bool right = memcmp(line->reply, form.first, form.first_bytes) == 0;
    for (size_t i = 0; i < form.rows; i++, at += form.each_bytes + form.row_bytes + 2) {
        right &= memcmp(at, form.each, form.each_bytes) == 0;
        memcpy((char *)rows_out + i * form.row_bytes, at + form.each_bytes, form.row_bytes);
    }
    return right ? NULL : "a reply has the wrong form";
}
