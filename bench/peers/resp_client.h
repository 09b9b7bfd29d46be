/* A server of the Redis protocol in a process of its own, and a load on it over loopback. A call
 * returns NULL, or a message that is valid until the next call. */
#ifndef EMBTIER_BENCH_PEERS_RESP_CLIENT_H
#define EMBTIER_BENCH_PEERS_RESP_CLIENT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum { REQUEST_KEYS = 256 }; /* The most in a request. */
enum request_kind { REQUEST_MGET, REQUEST_PACKED, REQUEST_MSET };

/* A connection, with at most one request under way. */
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
    char message[256];
};

/* Run the command, with "--port" and a free port after it, and connect. A program beside this one
 * comes before one on the PATH. The wire needs closing even if this fails. */
const char *resp_client_open(struct resp_client *client, const char *const *command,
                             size_t connection_count, uint32_t dim);
void resp_client_close(struct resp_client *client);

/* Send a request on the table "t". Every key must have a row. rows is for WIRE_MSET. */
const char *resp_client_send(struct resp_client *client, struct connection *connection,
                             enum request_kind command, const int64_t *keys, size_t count,
                             const float *rows);

/* Wait for a whole reply. line_out gets NULL if none comes in time. */
const char *resp_client_wait(struct resp_client *client, int timeout_ms,
                             struct connection **connection_out);

/* Check the form of the line's reply, and copy out its rows. */
const char *resp_client_read_reply(const struct resp_client *client,
                                   const struct connection *connection, float *rows_out);

/* The server's resident size. */
uint64_t resp_client_server_bytes(const struct resp_client *client);

bool redis_installed(void);

#endif
