/* A session owns one client's protocol state, apart from its socket: it turns input bytes into
 * jobs, and finished jobs into output bytes. Call these functions only on the loop thread. */
#ifndef EMBTIER_SERVER_SESSION_H
#define EMBTIER_SERVER_SESSION_H

#include "commands.h"
#include "wire.h"

/* While this much output is unsent, a client's further requests wait. */
enum { SESSION_BACKLOG_BYTES = 1 << 20 };
/* The size limit of a request before authentication. */
enum { MAX_UNAUTHENTICATED_BYTES = 16 << 10 };

struct session {
    struct buffer input, output;
    struct parser parser;
    TAILQ_ENTRY(session) link;
    uint64_t id;
    struct address peer, local;
    int socket; /* It is here only to be shown. */
    char name[64], library_name[128], library_version[64];
    const char *last_command;
    double start_s, last_input_s;
    int protocol;
    bool authenticated;
    bool closing;     /* No more requests are read; the connection closes after its output. */
    bool needs_input; /* The input holds no complete request. */

    struct job *multi_job; /* The transaction that is queued since MULTI, or NULL. */
    bool multi_failed;     /* A request was refused since MULTI, so EXEC must fail. */
    bool exec_pending;     /* EXEC has released multi_job to run. */
};

/* The session is in server->sessions between these two calls. */
void session_init(struct session *session, struct server *server, int socket);
void session_destroy(struct session *session, struct server *server);

/* Answers the requests that need no store, and returns the next job that does, or NULL. A write job
 * may have more jobs chained to it, of which all except the last are writes. Call this again only
 * after session_finish has freed each of them, in order. context is the loop thread's. */
struct job *session_next(struct session *session, struct context *context);
void session_finish(struct session *session, struct server *server, struct job *job);

size_t session_bytes(const struct session *session);

#endif
