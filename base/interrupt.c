/* Letting a caller stop its long calls. */
#include "base/interrupt.h"

#include <time.h>

/* A check may be slow: Python's waits for the interpreter. */
enum { POLL_NS = 20000000 };

static _Thread_local struct check {
    bool (*should_stop)(void *context);
    void *context;
    int64_t due_ns;
} check;

void embtier_set_interrupt_check(bool (*should_stop)(void *context), void *context)
{
    check = (struct check){should_stop, context, 0};
}

int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

embtier_status interrupt_poll(void)
{
    if (!check.should_stop || now_ns() < check.due_ns) return EMBTIER_OK;
    if (check.should_stop(check.context))
        return fail(EMBTIER_INTERRUPTED, "the call was interrupted, and changed nothing");
    check.due_ns = now_ns() + POLL_NS;
    return EMBTIER_OK;
}
