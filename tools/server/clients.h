/* The clients' sockets. All of this runs on the loop. */
#ifndef EMBTIER_SERVER_CLIENTS_H
#define EMBTIER_SERVER_CLIENTS_H

#include "server.h"

#include <event2/event.h>

/* NULL if memory or a thread is refused. */
struct clients *clients_new(struct server *server, struct event_base *base);

/* It takes over the socket. */
void clients_add(struct clients *clients, int socket);

/* After each turn of the loop: run the jobs that it brought, as one batch where they fit. Gives
 * whether any was answered without a worker. */
bool clients_run_jobs(struct clients *clients);

/* Take no more requests, and close each connection once its replies are out. */
void clients_drain(struct clients *clients);
bool clients_have_pending_replies(const struct clients *clients);

/* NULL is allowed. */
void clients_free(struct clients *clients);

#endif
