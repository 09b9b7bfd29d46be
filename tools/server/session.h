/* A client's conversation, apart from its socket: bytes in, jobs out, replies back. */
#ifndef EMBTIER_SERVER_SESSION_H
#define EMBTIER_SERVER_SESSION_H

#include "commands.h"

/* With this much unsent, a client's further requests wait. */
enum { SESSION_BACKLOG_BYTES = 1 << 20 };
/* The most in a request before the password. */
enum { MAX_UNAUTHENTICATED_BYTES = 16 << 10 };

struct session {
    struct buffer input, output;
    struct parser parser;
    uint64_t id;
    char name[64];
    int protocol;
    bool authenticated;
    bool closing;     /* Nothing more is read, and the output is the last. */
    bool needs_input; /* The input holds no whole request. */

    struct job *multi_job; /* From MULTI on. */
    bool multi_failed;     /* A request was refused since then. */
    bool exec_pending;     /* By EXEC. */
};

void session_init(struct session *session, const struct server *server, uint64_t id);
void session_destroy(struct session *session);

/* Answer what needs no store, and give the next job that does, if there is one. A job that writes
 * may have more after it, of which all but the last write too. Call it again only after
 * session_finish has freed each of them, in order. work is the loop's. */
struct job *session_next(struct session *session, struct context *context);
void session_finish(struct session *session, struct server *server, struct job *job);

size_t session_bytes(const struct session *session);

#endif
