/* A client's non-blocking socket, with or without TLS. Call these only on the loop thread. */
#ifndef EMBTIER_SERVER_WIRE_H
#define EMBTIER_SERVER_WIRE_H

#include "credentials.h"

#include <sys/types.h>

struct wire {
    int socket;
    SSL *tls;            /* NULL if there is no encryption. */
    bool is_established; /* Its handshake is over, or it needs none. */
    bool input_ended;
    /* The handshake waits for room to send, so wire_read must run when the socket is writable. */
    bool read_needs_room;
    const char *refusal; /* Why the handshake failed, if the client began one. */
};

/* Takes ownership of the socket, and speaks TLS on it unless credentials is NULL. Returns false if
 * memory runs out. Close the wire even then. */
bool wire_open(struct wire *wire, int socket, struct credentials *credentials);
void wire_close(struct wire *wire);

/* These return how many bytes they moved, which may be 0, or -1 if the connection has failed.
 * wire_read needs room for WIRE_RECORD_BYTES or more. After a short wire_write, the next must
 * begin with all the bytes that were left. */
enum { WIRE_RECORD_BYTES = SSL3_RT_MAX_PLAIN_LENGTH };
ssize_t wire_read(struct wire *wire, char *space, size_t capacity);
ssize_t wire_write(struct wire *wire, const char *data, size_t bytes);

/* Tells the client that nothing more will be written. */
void wire_end_output(struct wire *wire);

/* An address as Redis shows it: "127.0.0.1:6379", "[::1]:6379", or a Unix socket's "path:0". */
struct address {
    char text[112];
    bool is_unix;
};

/* Returns the address of a socket's other end, or of its own. Any thread may call this. */
struct address socket_address(int socket, bool of_peer);

#endif
