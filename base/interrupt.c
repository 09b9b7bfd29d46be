/* Interrupting long calls, and the monotonic clock. */
#include "base/interrupt.h"

#include <time.h>

#include "base/local.h"

/* The least time between checks. One may be slow: Python's waits for the interpreter's lock. */
enum { POLL_NS = 20000000 };

void embtier_set_interrupt_check(bool (*should_stop)(void *context), void *context)
{
    struct local *local = should_stop ? local_make() : local_find();
    if (local) local->check = (struct interrupt_check){should_stop, context, 0};
}

int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

embtier_status interrupt_poll(void)
{
    struct local *local = local_find();
    if (!local || !local->check.should_stop || now_ns() < local->check.due_ns) return EMBTIER_OK;
    if (local->check.should_stop(local->check.context))
        return fail(EMBTIER_INTERRUPTED, "the call was interrupted, and changed nothing");
    local->check.due_ns = now_ns() + POLL_NS;
    return EMBTIER_OK;
}
