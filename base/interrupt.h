/* Interrupting long calls through the check that a thread registers, and the monotonic clock. */
#ifndef BASE_INTERRUPT_H
#define BASE_INTERRUPT_H

#include "base/error.h"

/* Returns EMBTIER_INTERRUPTED if this thread's check asks to stop. Long work calls it between
 * steps, at points where it can still fail without having changed anything. */
embtier_status interrupt_poll(void);

/* Returns the time on the monotonic clock. */
int64_t now_ns(void);

#endif
