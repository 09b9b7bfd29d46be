/* A load generator for the Redis protocol (RESP). It owns a server in a child process and the
 * loopback connections to it. Each function returns NULL, or an error message that is valid until
 * the next call. */
#ifndef EMBTIER_BENCH_PEERS_RESP_CLIENT_H
#define EMBTIER_BENCH_PEERS_RESP_CLIENT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum { REQUEST_KEYS = 256 }; /* The maximum number of keys in a request. */
enum request_kind { REQUEST_MGET, REQUEST_PACKED, REQUEST_MSET };

/* A connection has at most one request in flight. */
struct connection {
    int socket;
    enum request_kind command;
    size_t key_count, got_bytes, wanted_bytes;
    char *reply;
};

struct resp_client {
    pid_t server;
    int poller;
    size_t row_bytes, connection_count;
    struct connection *connections;
    char *request;
    bool writes_text_ids; /* A key's id is its 16 hexadecimal digits, and not its decimal ones. */
    char message[256];
};

/* Runs the command with "--port" and a free port appended, and connects to it. A program in this
 * program's directory is preferred to one on the PATH. Close the client even if this fails. */
const char *resp_client_open(struct resp_client *client, const char *const *command,
                             size_t connection_count, uint32_t dim);
void resp_client_close(struct resp_client *client);

/* Sends a request on the table "t". Every key looked up must have a row. Only REQUEST_MSET uses
 * rows. */
const char *resp_client_send(struct resp_client *client, struct connection *connection,
                             enum request_kind command, const int64_t *keys, size_t count,
                             const float *rows);

/* Waits for a complete reply. connection_out receives NULL on a timeout. */
const char *resp_client_wait(struct resp_client *client, int timeout_ms,
                             struct connection **connection_out);

/* Checks the framing of the connection's reply, and copies out its rows. */
const char *resp_client_read_reply(const struct resp_client *client,
                                   const struct connection *connection, float *rows_out);

/* Returns the server's resident size. */
uint64_t resp_client_server_bytes(const struct resp_client *client);

bool redis_installed(void);

#endif
