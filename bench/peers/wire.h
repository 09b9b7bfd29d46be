/* A server of the Redis protocol in a process of its own, and a load on it over loopback. A call
 * returns NULL, or a message that is valid until the next call. */
#ifndef BENCH_PEERS_WIRE_H
#define BENCH_PEERS_WIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum { WIRE_KEYS = 256 }; /* The most in a request. */
enum wire_command { WIRE_MGET, WIRE_PACKED, WIRE_MSET };

/* A connection, with at most one request under way. */
struct line {
    int socket;
    enum wire_command command;
    size_t key_count, got_bytes, wanted_bytes;
    char *reply;
};

struct wire {
    pid_t server;
    int poller;
    size_t row_bytes, line_count;
    struct line *lines;
    char *request;
    char message[256];
};

/* Run the command, with "--port" and a free port after it, and connect. A program beside this one
 * comes before one on the PATH. The wire needs closing even if this fails. */
const char *wire_open(struct wire *wire, const char *const *command, size_t line_count,
                      uint32_t dim);
void wire_close(struct wire *wire);

/* Send a request on the table "t". Every key must have a row. rows is for WIRE_MSET. */
const char *wire_ask(struct wire *wire, struct line *line, enum wire_command command,
                     const int64_t *keys, size_t count, const float *rows);

/* Wait for a whole reply. line_out gets NULL if none comes in time. */
const char *wire_wait(struct wire *wire, int timeout_ms, struct line **line_out);

/* Check the form of the line's reply, and copy out its rows. */
const char *wire_take(const struct wire *wire, const struct line *line, float *rows_out);

/* The server's resident size. */
uint64_t wire_server_bytes(const struct wire *wire);

bool redis_installed(void);

#endif
