/* Threads that share the tasks of one call with its caller. */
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

/* threads counts the caller. */
embtier_status pool_create(uint32_t threads, enum pool_kind kind, struct pool **pool_out);
void pool_free(struct pool *pool);
uint32_t pool_threads(const struct pool *pool);

/* Run task for every index below count, even after one fails, and give the first failure. With a
 * NULL pool the caller runs them in order. */
embtier_status pool_run(struct pool *pool, size_t count, pool_task *task, void *context);

/* Start a thread that takes none of the program's signals. */
embtier_status thread_start(pthread_t *thread_out, void *(*run)(void *), void *argument);

#endif
