/* Each thread's message for its latest failure. */
#ifndef BASE_ERROR_H
#define BASE_ERROR_H

#include <embtier.h>

enum { ERROR_BYTES = 768 };

/* Set this thread's message. The arguments may include the old one. */
__attribute__((format(printf, 1, 2), cold)) void error_set(const char *format, ...);

/* Set the message and give the status, as in: return fail(EMBTIER_INVALID, "dim is %u", dim); */
#define fail(status, ...) (error_set(__VA_ARGS__), (status))

/* The same for a file call that gave -errno. */
__attribute__((cold)) void error_set_io(int64_t negative_errno, const char *verb, const char *path);
#define fail_io(negative_errno, verb, path) (error_set_io(negative_errno, verb, path), EMBTIER_IO)

#define fail_memory() fail(EMBTIER_NO_MEMORY, "out of memory; lower dram or the size of the call")

#ifndef __cplusplus
/* The first failure among several threads, carried to the one that reports it. Zero is empty. */
struct failure {
    _Atomic int status;
    _Atomic bool claimed;
    char message[ERROR_BYTES];
};

/* Keep status, with this thread's message, unless it is EMBTIER_OK or one is kept already. */
void failure_keep(struct failure *failure, embtier_status status);

/* Give the kept status, and make its message this thread's. */
embtier_status failure_raise(const struct failure *failure);
#endif

/* A size for a message, such as "1.5 MiB". */
struct size_text {
    char text[32];
};
struct size_text size_text(uint64_t bytes);

#endif
