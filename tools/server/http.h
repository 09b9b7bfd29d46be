/* The routes /metrics and /ready, on a port and a thread of their own. */
#ifndef EMBTIER_SERVER_HTTP_H
#define EMBTIER_SERVER_HTTP_H

#include "server.h"

/* NULL if memory or a thread is refused. */
struct http *http_start(struct server *server);
/* NULL is allowed. */
void http_stop(struct http *http);

#endif
