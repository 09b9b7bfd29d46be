/* A thread pool for parallel loops. The pool owns its worker threads, which share the tasks of one
 * job at a time with the caller. Any thread may call pool_run, with no lock.
 *
 *   T1  Each task of a job runs exactly once.
 *   T2  pool_run returns only after every task has, and no worker reads the job after that. */
#ifndef BASE_POOL_H
#define BASE_POOL_H

#include <pthread.h>

#include "base/error.h"

struct pool;

enum pool_kind {
    POOL_COMPUTE, /* Idle threads spin briefly. A caller who finds the pool busy works alone. */
    POOL_BLOCKING /* For tasks that sleep. A caller who finds the pool busy waits for it. */
};

typedef embtier_status pool_task(void *context, size_t index);

/* threads includes the caller, so the pool starts one fewer. */
embtier_status pool_create(uint32_t threads, enum pool_kind kind, struct pool **pool_out);
void pool_free(struct pool *pool);
uint32_t pool_threads(const struct pool *pool);

/* Runs task for every index below count, even after one fails, and returns the first failure with
 * its message. With a NULL pool the caller runs them in order. */
embtier_status pool_run(struct pool *pool, size_t count, pool_task *task, void *context);

/* Starts a thread with all signals blocked, so that it takes none of the program's. */
embtier_status thread_start(pthread_t *thread_out, void *(*run)(void *), void *argument);

#endif
