/* Letting a caller stop its long calls. */
#ifndef BASE_INTERRUPT_H
#define BASE_INTERRUPT_H

#include "base/error.h"

/* For long work to call between steps, where it can still fail with no change. Gives
 * EMBTIER_INTERRUPTED if this thread's check says so. */
embtier_status interrupt_poll(void);

/* A steady clock. */
int64_t now_ns(void);

#endif
