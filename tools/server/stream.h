/* A client's non-blocking socket, with or without TLS. Call these only on the loop thread. */
#ifndef EMBTIER_SERVER_STREAM_H
#define EMBTIER_SERVER_STREAM_H

#include "credentials.h"

#include <sys/types.h>

struct stream {
    int socket;
    SSL *tls;            /* NULL if the stream is not encrypted. */
    bool is_established; /* Its handshake is over, or it needs none. */
    bool input_ended;
    /* The handshake waits for room to send, so stream_read must run when the socket is writable. */
    bool read_needs_room;
    const char *refusal; /* Why the handshake failed, if the client began one. */
};

/* Takes ownership of the socket, and speaks TLS on it unless credentials is NULL. Returns false if
 * memory runs out. Close the stream even then. */
bool stream_open(struct stream *stream, int socket, struct credentials *credentials);
void stream_close(struct stream *stream);

/* These return how many bytes they moved, which may be 0, or -1 if the connection has failed.
 * stream_read needs room for STREAM_RECORD_BYTES or more. After a short stream_write, the next must
 * begin with all the bytes that were left. */
enum { STREAM_RECORD_BYTES = SSL3_RT_MAX_PLAIN_LENGTH };
ssize_t stream_read(struct stream *stream, char *space, size_t capacity);
ssize_t stream_write(struct stream *stream, const char *data, size_t bytes);

/* Tells the client that nothing more will be written. */
void stream_end_output(struct stream *stream);

/* An address as Redis shows it: "127.0.0.1:6379", "[::1]:6379", or a Unix socket's "path:0". */
struct address {
    char text[112];
    bool is_unix;
};

/* Returns the address of a socket's other end, or of its own. Any thread may call this. */
struct address socket_address(int socket, bool of_peer);

#endif
