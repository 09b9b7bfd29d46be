/* Starts a RESP server as a child process, and sends it requests over loopback. The client shares
 * the machine with the server, so it saves CPU by computing each reply's length instead of parsing
 * it. */
#include "resp_client.h"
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

static const char *failure(struct resp_client *client, const char *what)
{
    snprintf(client->message, sizeof client->message, "cannot %s: %s", what, strerror(errno));
    return client->message;
}

/* ---- The server ---- */

/* Starts a program, preferring one in this program's directory to one on the PATH. */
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

static const char *connect_one(struct resp_client *client, struct connection *connection,
                               struct sockaddr_in address)
{
    for (;; usleep(10000)) {
        connection->socket = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (connect(connection->socket, (struct sockaddr *)&address, sizeof address) == 0) break;
        if (errno != ECONNREFUSED) return failure(client, "connect");
        if (waitpid(client->server, NULL, WNOHANG) != 0) {
            client->server = 0;
            return "its server did not start";
        }
        close(connection->socket);
    }
    setsockopt(connection->socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    struct epoll_event event = {EPOLLIN, {.ptr = connection}};
    if (epoll_ctl(client->poller, EPOLL_CTL_ADD, connection->socket, &event) != 0)
        return failure(client, "watch a socket");
    connection->reply = malloc(REQUEST_KEYS * (client->row_bytes + KEY_BYTES));
    return connection->reply ? NULL : "out of memory";
}

const char *resp_client_open(struct resp_client *client, const char *const *command,
                             size_t connection_count, uint32_t dim)
{
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    *client = (struct resp_client){.poller = epoll_create1(EPOLL_CLOEXEC),
                                   .row_bytes = dim * sizeof(float)};
    client->connections = calloc(connection_count, sizeof *client->connections);
    client->request = malloc(REQUEST_KEYS * (client->row_bytes + KEY_BYTES));
    if (!client->connections || !client->request) return "out of memory";
    /* If this variable were set, embtier serve would ask for a password. */
    unsetenv("EMBTIER_PASSWORD");
    if (client->poller < 0 || !find_free_port(&address) ||
        (client->server = start_on(command, ntohs(address.sin_port))) < 0)
        return failure(client, "start its server");
    const char *error = NULL;
    while (!error && client->connection_count < connection_count)
        error = connect_one(client, &client->connections[client->connection_count++], address);
    return error;
}

void resp_client_close(struct resp_client *client)
{
    if (client->server > 0 && kill(client->server, SIGKILL) == 0) waitpid(client->server, NULL, 0);
    for (size_t i = 0; i < client->connection_count; i++) {
        close(client->connections[i].socket);
        free(client->connections[i].reply);
    }
    if (client->poller > 0) close(client->poller);
    free(client->connections);
    free(client->request);
}

uint64_t resp_client_server_bytes(const struct resp_client *client)
{
    return client->server > 0 ? cli_process_bytes(client->server, "VmRSS:") : 0;
}

/* ---- Requests and replies ---- */

/* Writes the digits backwards from end, and returns their start. */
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

/* Writes eight hexadecimal digits at once, with each in a byte of one word. */
static char *put_hex(char *at, uint32_t number)
{
    const uint64_t ones = 0x0101010101010101;
    uint64_t digits = number;
    digits = (digits | digits << 16) & 0x0000ffff0000ffff;
    digits = (digits | digits << 8) & 0x00ff00ff00ff00ff;
    digits = (digits | digits << 4) & 15 * ones;
    digits += '0' * ones + ('a' - '9' - 1) * ((digits + 6 * ones) >> 4 & ones);
    return mempcpy(at, &(uint64_t){__builtin_bswap64(digits)}, 8);
}

static char *put_text_key(char *at, int64_t key)
{
    at = put_hex(stpcpy(at, "$18\r\nt:"), (uint32_t)((uint64_t)key >> 32));
    return mempcpy(put_hex(at, (uint32_t)key), "\r\n", 2);
}

static char *put_bytes(char *at, const void *data, size_t bytes)
{
    return mempcpy(mempcpy(at + sprintf(at, "$%zu\r\n", bytes), data, bytes), "\r\n", 2);
}

/* The layout of a reply: the bytes before the first row, and those before each row. */
struct reply_layout {
    char first[32], each[32];
    size_t first_bytes, each_bytes, rows, row_bytes;
};

static struct reply_layout reply_layout_of(const struct resp_client *client,
                                           const struct connection *connection)
{
    bool packed = connection->command == REQUEST_PACKED;
    struct reply_layout layout = {.rows = packed ? 1 : connection->key_count,
                                  .row_bytes =
                                      client->row_bytes * (packed ? connection->key_count : 1)};
    if (connection->command == REQUEST_MSET)
        return (struct reply_layout){"+OK\r\n", .first_bytes = 5};
    if (!packed) layout.first_bytes = (size_t)sprintf(layout.first, "*%zu\r\n", layout.rows);
    layout.each_bytes = (size_t)sprintf(layout.each, "$%zu\r\n", layout.row_bytes);
    return layout;
}

const char *resp_client_send(struct resp_client *client, struct connection *connection,
                             enum request_kind command, const int64_t *keys, size_t count,
                             const float *rows)
{
    char *at = client->request;
    if (command == REQUEST_PACKED) {
        at = put_bytes(stpcpy(at, "*3\r\n$10\r\nEMB.LOOKUP\r\n$1\r\nt\r\n"), keys,
                       count * sizeof *keys);
    } else {
        at +=
            sprintf(at, "*%zu\r\n$4\r\n%s\r\n", 1 + (rows ? 2 : 1) * count, rows ? "MSET" : "MGET");
        for (size_t i = 0; i < count; i++) {
            at = client->writes_text_ids ? put_text_key(at, keys[i]) : put_key(at, keys[i]);
            if (rows)
                at = put_bytes(at, (const char *)rows + i * client->row_bytes, client->row_bytes);
        }
    }
    connection->command = command;
    connection->key_count = count;
    connection->got_bytes = 0;
    struct reply_layout layout = reply_layout_of(client, connection);
    connection->wanted_bytes =
        layout.first_bytes + layout.rows * (layout.each_bytes + layout.row_bytes + 2);
    bool sent = send(connection->socket, client->request, (size_t)(at - client->request),
                     MSG_NOSIGNAL) == at - client->request;
    return sent ? NULL : failure(client, "send a request");
}

const char *resp_client_wait(struct resp_client *client, int timeout_ms,
                             struct connection **connection_out)
{
    struct epoll_event event;
    for (*connection_out = NULL;
         !*connection_out &&
         TEMP_FAILURE_RETRY(epoll_wait(client->poller, &event, 1, timeout_ms)) == 1;) {
        struct connection *connection = event.data.ptr;
        ssize_t bytes = recv(connection->socket, connection->reply + connection->got_bytes,
                             connection->wanted_bytes - connection->got_bytes, 0);
        if (bytes <= 0) return "its server hung up, or sent too much";
        connection->got_bytes += (size_t)bytes;
        if (connection->got_bytes == connection->wanted_bytes) *connection_out = connection;
        if (connection->reply[0] != '-') continue;
        snprintf(client->message, sizeof client->message, "%.*s", (int)connection->got_bytes,
                 connection->reply);
        return client->message;
    }
    return NULL;
}

const char *resp_client_read_reply(const struct resp_client *client,
                                   const struct connection *connection, float *rows_out)
{
    struct reply_layout layout = reply_layout_of(client, connection);
    const char *at = connection->reply + layout.first_bytes;
    bool right = memcmp(connection->reply, layout.first, layout.first_bytes) == 0;
    for (size_t i = 0; i < layout.rows; i++, at += layout.each_bytes + layout.row_bytes + 2) {
        right &= memcmp(at, layout.each, layout.each_bytes) == 0;
        memcpy((char *)rows_out + i * layout.row_bytes, at + layout.each_bytes, layout.row_bytes);
    }
    return right ? NULL : "a reply has the wrong form";
}
