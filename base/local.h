/* All that the library keeps for each thread.
 *
 * The library has no _Thread_local variable. After a dlopen, glibc allocates those at a thread's
 * first use, and ends the process if it cannot. The initial-exec model would avoid that, but then
 * dlopen fails once other libraries have used up the static TLS area. */
#ifndef BASE_LOCAL_H
#define BASE_LOCAL_H

#include "base/error.h"

struct local {
    char last_error[ERROR_BYTES];
    struct interrupt_check {
        bool (*should_stop)(void *context);
        void *context;
        int64_t due_ns;
    } check;
};

/* Returns this thread's data, or NULL if it has none yet. */
struct local *local_find(void);

/* Returns this thread's data, which starts zeroed, or NULL if there is no memory to create it. */
struct local *local_make(void);

#endif
