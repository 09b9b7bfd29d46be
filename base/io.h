/* Many reads or writes in flight at once: on io_uring, or on threads where that is denied. */
#ifndef BASE_IO_H
#define BASE_IO_H

#include "base/error.h"

/* A read up to this size needs no buffer from the caller. */
enum { IO_LENT_BYTES = 16384 };

struct io_request {
    int fd;
    uint32_t bytes;
    uint64_t offset;
    void *data; /* NULL to borrow a buffer until the callback returns. */
};

/* Called once for each request, perhaps on several threads at once. result is the bytes moved,
 * short only at the end of a file, or -errno. */
typedef embtier_status io_done(void *context, size_t index, const void *data, int64_t result);

/* Work for the caller's thread to do while it would only wait. Each step is short, does no I/O, and
 * gives whether there is more. Any number of them may run, down to none.
 *
 * Other callers may be waiting for this one's ring. So neither a step nor a callback may take a
 * lock that is ever held across I/O. */
struct io_idle_hook {
    bool (*step)(void *context);
    void *context;
};

struct io;

/* Without threads, the pread path takes one request at a time. */
embtier_status io_create(embtier_io_path path, bool threads, struct io **io_out);
void io_free(struct io *io);
const char *io_name(const struct io *io);

/* Return when none is in flight, with the first failure of a callback. */
embtier_status io_read(struct io *io, const struct io_request *requests, size_t count,
                       io_done *done, void *context, struct io_idle_hook idle_hook);
embtier_status io_write(struct io *io, const struct io_request *requests, size_t count,
                        io_done *done, void *context);

#endif
