/* The work that no client asks for: following commits or deltas, and committing at an interval. */
#ifndef EMBTIER_SERVER_MAINTENANCE_H
#define EMBTIER_SERVER_MAINTENANCE_H

#include "server.h"

/* A thread's function, given the server. It returns soon after that is stopping. */
void *maintenance_run(void *server);

/* ---- deltas.c ---- */

/* Open the store's writer, for the deltas of a folder. NULL after saying why. */
struct deltas *deltas_open(const struct server_options *options);
/* Apply the next delta that fits the store, and give whether there was one. */
bool deltas_apply_next(struct deltas *deltas, struct server *server);
void deltas_close(struct deltas *deltas);

#endif
