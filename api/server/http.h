/* The routes /metrics and /ready, on a port and a thread of their own. */
#ifndef EMBTIER_SERVER_HTTP_H
#define EMBTIER_SERVER_HTTP_H

#include "server.h"

#include <event2/listener.h>

/* NULL if memory or a thread is refused. */
struct http *http_start(struct server *server);
/* NULL is allowed. */
void http_stop(struct http *http);

/* A listener over a socket that it does not own. While descriptors run out, it rests rather than
 * spins. */
struct evconnlistener *listener_new(struct event_base *base, int socket,
                                    evconnlistener_cb on_accept, void *context);

#endif
