/* Error reporting. A function that fails returns a status and leaves a message with its thread.
 * This module owns those messages, and carries them from one thread to another. */
#ifndef BASE_ERROR_H
#define BASE_ERROR_H

#include <embtier.h>

enum { ERROR_BYTES = 768 };

/* Sets this thread's message. The arguments may include the old message. */
__attribute__((format(printf, 1, 2), cold)) void error_set(const char *format, ...);

/* Sets the message and evaluates to the status: return fail(EMBTIER_INVALID, "dim is %u", dim); */
#define fail(status, ...) (error_set(__VA_ARGS__), (status))

/* fail_io is fail for a file call that returned -errno: "cannot <verb> '<path>': <reason>". */
__attribute__((cold)) void error_set_io(int64_t negative_errno, const char *verb, const char *path);
#define fail_io(negative_errno, verb, path) (error_set_io(negative_errno, verb, path), EMBTIER_IO)

#define fail_memory() fail(EMBTIER_NO_MEMORY, "out of memory; lower dram or the size of the call")

#ifndef __cplusplus
/* The first failure among several threads, kept for the thread that reports it. A zeroed struct
 * holds no failure. It needs no lock. */
struct failure {
    _Atomic int status;
    _Atomic bool claimed;
    char message[ERROR_BYTES];
};

/* Keeps status and this thread's message, unless status is EMBTIER_OK or a failure is kept
 * already. */
void failure_keep(struct failure *failure, embtier_status status);

/* Returns the kept status, or EMBTIER_OK, and makes the kept message this thread's. */
embtier_status failure_raise(const struct failure *failure);
#endif

/* A size for a message, such as "1.5 MiB". */
struct size_text {
    char text[32];
};
struct size_text size_text(uint64_t bytes);

#endif
