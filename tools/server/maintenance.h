/* The maintenance thread. It follows new commits, applies deltas, commits periodically, reloads on
 * SIGHUP and expires cursors. */
#ifndef EMBTIER_SERVER_MAINTENANCE_H
#define EMBTIER_SERVER_MAINTENANCE_H

#include "server.h"

/* The thread's main function. It takes write_lock to commit and change_lock to follow, and returns
 * soon after server->stopping is set. */
void *maintenance_run(void *server);
/* Applies a delta or, with NULL, moves to the newest commit at the store's path. Lookups go on. */
embtier_status maintenance_move(struct server *server, const char *delta);

/* ---- deltas.c ----  While the maintenance thread runs, only it may use the deltas. */

/* Lists the folder of deltas. Returns NULL after printing the reason. */
struct deltas *deltas_open(const struct server_options *options);
/* Applies the next delta that matches the store's state. Returns whether there was one. */
bool deltas_apply_next(struct deltas *deltas, struct server *server);
void deltas_close(struct deltas *deltas);

#endif
