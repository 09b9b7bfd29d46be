/* The threads that run the jobs which may wait. */
#ifndef EMBTIER_SERVER_WORKERS_H
#define EMBTIER_SERVER_WORKERS_H

#include "commands.h"

#include <event2/event.h>

/* on_done is made active when there are jobs to collect. NULL if a thread cannot start. */
struct workers *workers_start(struct server *server, struct event *on_done);

/* These move a whole list, in and out. */
void workers_submit(struct workers *workers, struct jobs *jobs);
void workers_collect(struct workers *workers, struct jobs *done_out);

/* Finish the jobs under way, and free all that were not collected. NULL is allowed. */
void workers_stop(struct workers *workers);

#endif
