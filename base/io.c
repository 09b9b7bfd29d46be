/* Batched I/O: a pool of io_uring rings, and the fallback to pread and pwrite on threads. */
#include "base/io.h"

#include <errno.h>
#include <liburing.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/file.h"
#include "base/memory.h"

/* A disk is busiest when its queue is topped up a few requests at a time. RING_DEPTH fits a disk's
 * own queue: further requests would wait for a kernel thread that competes with the caller. So the
 * rings of one transfer divide that depth, down to MIN_DEPTH each. */
enum { RING_DEPTH = 128, MIN_DEPTH = 32, REAP_COUNT = 4 };
enum { PREAD_THREADS = 32, DRAIN_POLL_NS = 100000 };
#define RING_BUFFER_BYTES ((size_t)RING_DEPTH * IO_LENT_BYTES)

/* One caller at a time borrows a ring, and returns it with nothing in flight. So no request
 * outlives its thread. */
struct ring {
    struct io_uring uring;
    uint8_t *buffers;
    struct ring *next;
    bool lent;
    pthread_t borrower;
};

struct io {
    bool uring;
    struct pool *pool;
    pthread_mutex_t lock; /* Guards the list of rings, and who has borrowed each. */
    pthread_cond_t returned;
    struct ring *rings;
};

struct transfer {
    struct io *io;
    bool write;
    const struct io_request *requests;
    size_t count;
    io_done *done;
    void *context;
    struct io_caller caller;
    _Atomic size_t claimed; /* The requests that threads have taken. It may exceed count. */
    _Atomic size_t rings;   /* The rings that have joined in. */
};

/* This count exists for ThreadSanitizer, which cannot see liburing's raw mmap calls. Without the
 * ordering that the atomic adds, it reports a new ring at an old one's address as a race. */
static _Atomic size_t ring_count;

static void ring_free(struct ring *ring)
{
    ring_count--;
    io_uring_queue_exit(&ring->uring);
    pages_unmap(ring->buffers, RING_BUFFER_BYTES);
    free(ring);
}

static embtier_status ring_create(struct ring **ring_out)
{
    struct ring *ring = calloc(1, sizeof *ring);
    if (!ring) return fail_memory();
    int result = -EINVAL;
#ifdef IORING_SETUP_COOP_TASKRUN
    result = io_uring_queue_init(RING_DEPTH, &ring->uring, IORING_SETUP_COOP_TASKRUN);
#endif
    if (result == -EINVAL) result = io_uring_queue_init(RING_DEPTH, &ring->uring, 0);
    if (result < 0) {
        free(ring);
        return fail_io(result, "set up", "io_uring");
    }
    ring_count++;
    io_uring_ring_dontfork(&ring->uring);
    /* This feature came with the plain read and write operations, in Linux 5.6. */
    bool recent = ring->uring.features & IORING_FEAT_RW_CUR_POS;
    ring->buffers = pages_map(RING_BUFFER_BYTES);
    if (!recent || !ring->buffers) {
        ring_free(ring);
        return recent ? fail_memory() : fail_io(-ENOSYS, "set up", "io_uring");
    }
    *ring_out = ring;
    return EMBTIER_OK;
}

/* Completes a request with pread or pwrite, and then calls the callback. moved is the ring's result
 * for it, in bytes or as -errno, or 0 if no ring has run it. */
static embtier_status complete_request(const struct transfer *transfer, size_t index, uint8_t *data,
                                       int64_t moved)
{
    const struct io_request *request = &transfer->requests[index];
    /* These errors mean only that the ring could not run the request, so it is retried here. */
    if (moved == -EAGAIN || moved == -EINTR || moved == -ENOMEM || moved == -ECANCELED) moved = 0;
    if (moved >= 0 && moved < request->bytes) {
        size_t left = request->bytes - (size_t)moved;
        uint64_t offset = request->offset + (uint64_t)moved;
        int64_t result = transfer->write ? file_write(request->fd, data + moved, left, offset)
                                         : file_read(request->fd, data + moved, left, offset);
        /* Direct I/O cannot continue from the unaligned end of a file. */
        if (result == -EINVAL && moved > 0 && !transfer->write) result = 0;
        moved = result < 0 ? result : moved + result;
    }
    return transfer->done(transfer->context, index, data, moved);
}

/* Runs a whole request on this thread, with no ring. */
static embtier_status run_one(void *context, size_t index)
{
    const struct transfer *transfer = context;
    _Alignas(PAGE_BYTES) uint8_t buffer[IO_LENT_BYTES];
    uint8_t *data = transfer->requests[index].data;
    return complete_request(transfer, index, data ? data : buffer, 0);
}

static uint8_t *data_of(const struct ring *ring, const struct io_request *request, size_t buffer)
{
    return request->data ? request->data : ring->buffers + buffer * IO_LENT_BYTES;
}

/* The requests that one thread has queued on its ring. Each has one of the ring's buffers. */
struct flight {
    struct ring *ring;
    size_t requests[RING_DEPTH]; /* For each buffer, the index of its request, or NO_REQUEST. */
    uint16_t free_buffers[RING_DEPTH];
    size_t count, buffers_used;
};

#define NO_REQUEST SIZE_MAX

/* Claims requests and queues them, a few at a time so that other threads get theirs. Returns
 * whether the ring could take more at once. */
static bool top_up(struct flight *flight, struct transfer *transfer)
{
    size_t depth = max_u64(RING_DEPTH / transfer->rings, MIN_DEPTH);
    if (flight->count >= depth) return false;
    size_t wanted = min_u64(depth - flight->count, MIN_DEPTH);
    size_t index = atomic_fetch_add(&transfer->claimed, wanted);
    for (size_t end = min_u64(index + wanted, transfer->count); index < end; index++) {
        const struct io_request *request = &transfer->requests[index];
        size_t idle = flight->buffers_used - flight->count++;
        size_t buffer = idle ? flight->free_buffers[idle - 1] : flight->buffers_used++;
        struct io_uring_sqe *entry = io_uring_get_sqe(&flight->ring->uring);
        io_uring_prep_rw(transfer->write ? IORING_OP_WRITE : IORING_OP_READ, entry, request->fd,
                         data_of(flight->ring, request, buffer), request->bytes, request->offset);
        entry->user_data = buffer;
        flight->requests[buffer] = index;
    }
    return flight->count < depth && index < transfer->count;
}

/* Completes at most that many of the requests that the kernel has finished. */
static void reap(struct flight *flight, const struct transfer *transfer, size_t most,
                 struct failure *failure)
{
    struct io_uring_cqe *completion;
    for (; most > 0 && io_uring_peek_cqe(&flight->ring->uring, &completion) == 0; most--) {
        size_t buffer = completion->user_data, index = flight->requests[buffer];
        uint8_t *data = data_of(flight->ring, &transfer->requests[index], buffer);
        failure_keep(failure, complete_request(transfer, index, data, completion->res));
        io_uring_cqe_seen(&flight->ring->uring, completion);
        flight->requests[buffer] = NO_REQUEST;
        flight->free_buffers[flight->buffers_used - flight->count--] = (uint16_t)buffer;
    }
}

/* Runs requests on io_uring until all are claimed. Returns false if the ring failed and must be
 * discarded. Either way, every request that it claimed is complete. */
static bool run_on_ring(struct ring *ring, struct transfer *transfer, struct failure *failure)
{
    struct flight flight;
    flight.ring = ring;
    flight.count = flight.buffers_used = 0;
    bool has_idle_work = transfer->rings++ == 0 && transfer->caller.idle_step;
    for (;;) {
        bool has_room = top_up(&flight, transfer);
        if (flight.count == 0) return true;
        if (has_idle_work && !has_room && io_uring_submit(&ring->uring) >= 0 &&
            io_uring_cq_ready(&ring->uring) == 0)
            has_idle_work = transfer->caller.idle_step(transfer->caller.context);
        unsigned wanted = has_room ? 0 : (unsigned)min_u64(flight.count, REAP_COUNT);
        int result = io_uring_submit_and_wait(&ring->uring, wanted);
        if (result < 0 && result != -EINTR) break;
        reap(&flight, transfer, wanted, failure);
    }
    /* The requests that the kernel took still complete, though the ring may refuse a wait. */
    while (flight.count > io_uring_sq_ready(&ring->uring)) {
        nanosleep(&(struct timespec){.tv_nsec = DRAIN_POLL_NS}, NULL);
        reap(&flight, transfer, RING_DEPTH, failure);
    }
    for (size_t buffer = 0; buffer < flight.buffers_used; buffer++)
        if (flight.requests[buffer] != NO_REQUEST)
            failure_keep(failure, run_one(transfer, flight.requests[buffer]));
    return false;
}

/* Needs io->lock. Returns NULL if every ring is lent. */
static struct ring *idle_ring(const struct io *io)
{
    struct ring *ring = io->rings;
    while (ring && ring->lent) ring = ring->next;
    return ring;
}

/* Needs io->lock. A thread that already has a ring must not wait, since it could wait for
 * itself. */
static bool may_wait(const struct io *io)
{
    for (const struct ring *ring = io->rings; ring; ring = ring->next)
        if (ring->lent && pthread_equal(ring->borrower, pthread_self())) return false;
    return io->rings != NULL;
}

/* Takes an idle ring, or makes one, or waits for one. Returns NULL if there is none to wait for. */
static struct ring *ring_borrow(struct io *io)
{
    pthread_mutex_lock(&io->lock);
    struct ring *ring = idle_ring(io);
    if (!ring) {
        pthread_mutex_unlock(&io->lock);
        ring_create(&ring);
        pthread_mutex_lock(&io->lock);
        if (ring) {
            ring->next = io->rings;
            io->rings = ring;
        }
    }
    while (!ring && !(ring = idle_ring(io)) && may_wait(io))
        pthread_cond_wait(&io->returned, &io->lock);
    if (ring) {
        ring->lent = true;
        ring->borrower = pthread_self();
    }
    pthread_mutex_unlock(&io->lock);
    return ring;
}

static void ring_return(struct io *io, struct ring *ring, bool broken)
{
    pthread_mutex_lock(&io->lock);
    ring->lent = false;
    for (struct ring **link = &io->rings; broken && *link; link = &(*link)->next) {
        if (*link != ring) continue;
        *link = ring->next;
        break;
    }
    pthread_cond_broadcast(&io->returned);
    pthread_mutex_unlock(&io->lock);
    if (broken) ring_free(ring);
}

/* One thread's part of a transfer. Requests that no ring can take run with none, so a lack of rings
 * fails no call. */
static embtier_status run_share(void *context, size_t thread)
{
    (void)thread;
    struct transfer *transfer = context;
    if (transfer->claimed >= transfer->count) return EMBTIER_OK;
    struct failure failure = {0};
    struct ring *ring = ring_borrow(transfer->io);
    if (ring) ring_return(transfer->io, ring, !run_on_ring(ring, transfer, &failure));
    for (size_t index; (index = transfer->claimed++) < transfer->count;)
        failure_keep(&failure, run_one(transfer, index));
    return failure_raise(&failure);
}

static embtier_status run(struct transfer *transfer)
{
    if (!transfer->io->uring)
        return pool_run(transfer->io->pool, transfer->count, run_one, transfer);
    struct pool *pool = transfer->caller.pool;
    return pool_run(pool, clamp(transfer->count / IO_REQUESTS_PER_THREAD, 1, pool_threads(pool)),
                    run_share, transfer);
}

embtier_status io_read(struct io *io, const struct io_request *requests, size_t count,
                       io_done *done, void *context, struct io_caller caller)
{
    return run(&(struct transfer){io, false, requests, count, done, context, .caller = caller});
}

embtier_status io_write(struct io *io, const struct io_request *requests, size_t count,
                        io_done *done, void *context)
{
    return run(&(struct transfer){io, true, requests, count, done, .context = context});
}

embtier_status io_create(embtier_io_path path, bool threads, struct io **io_out)
{
    struct io *io = calloc(1, sizeof *io);
    if (!io) return fail_memory();
    pthread_mutex_init(&io->lock, NULL);
    pthread_cond_init(&io->returned, NULL);
    embtier_status status = EMBTIER_OK;
    if (path != EMBTIER_IO_PREAD) {
        status = fs->native ? ring_create(&io->rings) : fail_io(-ENOSYS, "set up", "io_uring");
        io->uring = status == EMBTIER_OK;
    }
    if (status == EMBTIER_IO && path == EMBTIER_IO_URING)
        status = fail(EMBTIER_UNSUPPORTED, "%s; allow io_uring, or use the pread path",
                      embtier_last_error());
    if (status == EMBTIER_IO) status = EMBTIER_OK;
    if (status == EMBTIER_OK && !io->uring && threads)
        status = pool_create(PREAD_THREADS, POOL_BLOCKING, &io->pool);
    if (status == EMBTIER_OK)
        *io_out = io;
    else
        io_free(io);
    return status;
}

void io_free(struct io *io)
{
    if (!io) return;
    while (io->rings) {
        struct ring *ring = io->rings;
        io->rings = ring->next;
        ring_free(ring);
    }
    pool_free(io->pool);
    free(io);
}

const char *io_name(const struct io *io)
{
    return io->uring ? "io_uring" : "pread";
}
