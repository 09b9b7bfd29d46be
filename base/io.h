/* Batched I/O with many requests in flight: on io_uring, or on threads that call pread and pwrite
 * where io_uring is denied. A struct io owns its rings or threads, and several threads may use it
 * at once. */
#ifndef BASE_IO_H
#define BASE_IO_H

#include "base/error.h"
#include "base/pool.h"

/* A read up to this size needs no buffer from the caller. */
enum { IO_LENT_BYTES = 16384 };
/* A thread's least share of a transfer. Waking one costs about as much as a dozen requests. */
enum { IO_REQUESTS_PER_THREAD = 64 };

struct io_request {
    int fd;
    uint32_t bytes;
    uint64_t offset;
    void *data; /* NULL to borrow a buffer until the callback returns. */
};

/* The completion callback. It is called once for each request, perhaps on several threads at once.
 * result is the bytes moved, which is short only at the end of a file, or -errno. */
typedef embtier_status io_done(void *context, size_t index, const void *data, int64_t result);

/* The idle work and the thread pool that a caller offers to its reads. A zeroed struct has neither.
 */
struct io_caller {
    /* Optional work for one thread to do while it waits for the disk. Each step must be short and
     * do no I/O, and returns whether more work remains. The caller cannot rely on any step being
     * run.
     *
     * Other callers may be waiting for this caller's ring. So neither a step nor a completion
     * callback may take a lock that is ever held across I/O. */
    bool (*idle_step)(void *context);
    void *context;
    /* Threads that share many requests, with a ring each. One thread cannot keep a fast disk busy.
     */
    struct pool *pool;
};

struct io;

/* If threads is false, the pread path runs one request at a time on the caller's thread. */
embtier_status io_create(embtier_io_path path, bool threads, struct io **io_out);
void io_free(struct io *io);
const char *io_name(const struct io *io);

/* Both run every request, wait until none is in flight, and return the first failure of a
 * callback. */
embtier_status io_read(struct io *io, const struct io_request *requests, size_t count,
                       io_done *done, void *context, struct io_caller caller);
embtier_status io_write(struct io *io, const struct io_request *requests, size_t count,
                        io_done *done, void *context);

#endif
