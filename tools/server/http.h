/* The HTTP routes /metrics and /ready. This file owns their thread and event loop. */
#ifndef EMBTIER_SERVER_HTTP_H
#define EMBTIER_SERVER_HTTP_H

#include "server.h"

/* Starts the HTTP thread. Returns NULL if memory or a thread is unavailable. */
struct http *http_start(struct server *server);
/* Stops and joins the HTTP thread. It accepts NULL. */
void http_stop(struct http *http);

#endif
