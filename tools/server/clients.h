/* This file owns the client connections and the worker pool. Call its functions only on the loop
 * thread. */
#ifndef EMBTIER_SERVER_CLIENTS_H
#define EMBTIER_SERVER_CLIENTS_H

#include "server.h"

#include <event2/event.h>

/* Returns NULL if memory or a thread is unavailable. */
struct clients *clients_new(struct server *server, struct event_base *base);

/* Adds a client, and takes ownership of its socket. */
void clients_add(struct clients *clients, int socket, bool uses_tls);

/* Runs the jobs that the last iteration of the event loop produced, batched where possible. Returns
 * whether any was answered without a worker. */
bool clients_run_jobs(struct clients *clients);

/* Stops taking requests, and closes each connection once its replies are sent. */
void clients_drain(struct clients *clients);
bool clients_have_pending_replies(const struct clients *clients);

/* Closes every connection and stops the workers. It accepts NULL. */
void clients_free(struct clients *clients);

#endif
