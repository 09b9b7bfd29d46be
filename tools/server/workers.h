/* The worker pool. It owns the read workers, the write worker and their queues. Only the loop
 * thread calls these functions, which take the pool's lock themselves. */
#ifndef EMBTIER_SERVER_WORKERS_H
#define EMBTIER_SERVER_WORKERS_H

#include "commands.h"

#include <event2/event.h>

/* Starts the threads. on_done is activated whenever there are jobs to collect. Returns NULL if a
 * thread cannot start. */
struct workers *workers_start(struct server *server, struct event *on_done);

/* workers_submit queues a whole list of jobs, and workers_collect takes all the finished ones. */
void workers_submit(struct workers *workers, struct jobs *jobs);
void workers_collect(struct workers *workers, struct jobs *done_out);

/* Finishes the running jobs, joins the threads, and frees all uncollected jobs. It accepts NULL. */
void workers_stop(struct workers *workers);

#endif
