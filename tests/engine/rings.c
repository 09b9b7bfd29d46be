/* Calls go on when io_uring refuses a ring or a submit. The linker puts the wrappers below in
 * place of liburing's calls. */
#include "base/io.h"
#include "rig.h"

#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

RIG_SUITE(rings);

enum { THREADS = 8, KEYS = 20000, DIM = 64, BATCH = 400 };

static _Atomic int rings_left = 1000, refusals, plain_reads;
static _Atomic int good_submits = INT32_MAX, bad_submits;
static int error_number = ENOMEM;

int __real_io_uring_queue_init(unsigned entries, struct io_uring *ring, unsigned flags);
int __real_io_uring_submit_and_wait(struct io_uring *ring, unsigned count);
int __real_io_uring_submit(struct io_uring *ring);
int64_t __real_file_read(int fd, void *data, size_t bytes, uint64_t offset);

int __wrap_io_uring_queue_init(unsigned entries, struct io_uring *ring, unsigned flags)
{
    if (rings_left > 0) return __real_io_uring_queue_init(entries, ring, flags);
    refusals++;
    return -error_number;
}

int __wrap_io_uring_submit_and_wait(struct io_uring *ring, unsigned count)
{
    if (good_submits-- <= 0 && bad_submits-- > 0) return -error_number;
    if (refusals < THREADS) usleep(200); /* This makes callers overlap, however fast the disk is. */
    return __real_io_uring_submit_and_wait(ring, count);
}

int __wrap_io_uring_submit(struct io_uring *ring)
{
    return good_submits <= 0 && bad_submits > 0 ? -error_number : __real_io_uring_submit(ring);
}

int64_t __wrap_file_read(int fd, void *data, size_t bytes, uint64_t offset)
{
    plain_reads++;
    return __real_file_read(fd, data, bytes, offset);
}

static void start(void)
{
    embtier_store_options options = rig_options();
    rig_start(&options);
    if (strcmp(stats_of(rig.store).io_path, "io_uring") != 0) cr_skip_test("io_uring is denied");
    rig_create("t", DIM, EMBTIER_SGD);
    rig_create("written", DIM, EMBTIER_SGD);
    rig_upsert("t", keys_run(0, KEYS));
    rig_reopen();
    plain_reads = 0;
}

struct reader {
    pthread_t thread;
    embtier_table *table;
    const struct model_table *model;
    size_t first;
    int wrong;
    float rows[BATCH * DIM], expected[BATCH * DIM];
};

static void *read_rows(void *argument)
{
    struct reader *reader = argument;
    for (size_t call = 0; call < 5; call++) {
        int64_t keys[BATCH];
        for (size_t i = 0; i < BATCH; i++)
            keys[i] = driver_key(i * (KEYS / BATCH) + reader->first + call * THREADS);
        model_lookup(reader->model, keys, BATCH, reader->expected, NULL);
        reader->wrong +=
            embtier_lookup(reader->table, keys, BATCH, reader->rows, NULL) != EMBTIER_OK;
        for (size_t i = 0; i < COUNT_OF(reader->rows); i++)
            reader->wrong += reader->rows[i] != reader->expected[i];
    }
    return NULL;
}

static void read_and_write_at_once(void)
{
    struct reader *readers = rig_memory(THREADS, sizeof *readers);
    for (size_t t = 0; t < THREADS; t++) {
        readers[t].table = rig_table("t");
        readers[t].model = model_find(rig.live, "t");
        readers[t].first = t;
        REQUIRE(pthread_create(&readers[t].thread, NULL, read_rows, &readers[t]) == 0);
    }
    for (int commit = 0; commit < 3; commit++) {
        rig_upsert("written", keys_run(0, 3000));
        rig_commit("beside the readers");
    }
    for (size_t t = 0; t < THREADS; t++) pthread_join(readers[t].thread, NULL);
    for (size_t t = 0; t < THREADS; t++) COMPARE(readers[t].wrong, ==, 0);
    REQUIRE(!stats_of(rig.store).refusing_writes);
}

Test(rings, callers_share_the_rings_that_exist)
{
    const int errors[] = {ENOMEM, EMFILE};
    for (size_t e = 0; e < COUNT_OF(errors); e++) {
        start();
        error_number = errors[e];
        rings_left = refusals = 0;
        read_and_write_at_once();
        COMPARE(refusals + 0, >, 0);
        COMPARE(plain_reads + 0, <, BATCH / 2); /* A commit may read a little, but no lookup did. */
        rings_left = 1;
        rig_reopen();
        rig_check();
    }
}

Test(rings, calls_go_on_after_the_last_ring_breaks_and_use_a_ring_again_when_they_can)
{
    start();
    rings_left = 0;
    good_submits = 3;
    bad_submits = 1;
    read_and_write_at_once();
    COMPARE(plain_reads + 0, >, BATCH);
    rings_left = 1;
    plain_reads = 0;
    COMPARE(rows_read_by_lookup(rig.store, "t", keys_run(0, KEYS)), >, KEYS / 2);
    COMPARE(plain_reads + 0, ==, 0);
    rig_reopen();
    rig_check();
}

Test(rings, a_refused_submit_fails_no_read_and_no_commit)
{
    const int errors[] = {ENOMEM, EAGAIN, EBUSY, EPERM};
    start();
    for (int good = 0; good < 8; good++) {
        rig_case("after %d submits", good);
        error_number = errors[good % 4];
        bad_submits = good < 4 ? 1 : INT32_MAX;
        good_submits = good;
        rig_lookup("t", keys_every(good, BATCH, KEYS / BATCH));
        COMPARE(good_submits + 0, <, 0);
        bad_submits = good < 4 ? 1 : INT32_MAX;
        rig_upsert("written", keys_run(0, 1000));
        rig_commit("with no submit");
    }
    bad_submits = 0;
    rig_reopen();
    rig_check();
}

struct meeting {
    pthread_t caller;
    _Atomic int completions[BATCH], on_caller, on_others;
};

/* Each side holds its first completion until the other has one, so neither can finish alone. */
static embtier_status meet(void *context, size_t index, const void *data, int64_t result)
{
    struct meeting *meeting = context;
    meeting->completions[index] += result == 4 && *(const uint32_t *)data == index;
    ++*(pthread_equal(pthread_self(), meeting->caller) ? &meeting->on_caller : &meeting->on_others);
    for (int ms = 0; ms < 20000 && meeting->on_caller + meeting->on_others == 1; ms++) usleep(1000);
    return EMBTIER_OK;
}

Test(rings, the_threads_of_a_call_share_its_reads_even_if_their_rings_break)
{
    uint32_t numbers[BATCH];
    struct io_request requests[BATCH];
    for (uint32_t i = 0; i < BATCH; i++) numbers[i] = i;
    save_file("file", numbers, sizeof numbers);
    int fd = open("file", O_RDONLY);
    for (size_t i = 0; i < BATCH; i++) requests[i] = (struct io_request){fd, 4, 4 * i, NULL};
    struct io *io;
    struct io_caller caller = {0};
    if (io_create(EMBTIER_IO_URING, false, &io) != EMBTIER_OK) cr_skip_test("io_uring is denied");
    OK(pool_create(2, POOL_COMPUTE, &caller.pool));
    for (int broken = 0; broken < 12; broken++) {
        struct meeting meeting = {.caller = pthread_self()};
        good_submits = broken;
        bad_submits = broken % 3;
        OK(io_read(io, requests, BATCH, meet, &meeting, caller));
        for (size_t i = 0; i < BATCH; i++) COMPARE(meeting.completions[i] + 0, ==, 1);
        REQUIRE(meeting.on_caller > 0 && meeting.on_others > 0);
    }
    pool_free(caller.pool);
    io_free(io);
    close(fd);
}

struct nest {
    struct io *io;
    struct io_request request;
    int depth;
};

static embtier_status read_again(void *context, size_t index, const void *data, int64_t result)
{
    struct nest *nest = context;
    REQUIRE(index == 0 && result == 4 && memcmp(data, "data", 4) == 0);
    if (++nest->depth == 3) return EMBTIER_OK;
    return io_read(nest->io, &nest->request, 1, read_again, nest, (struct io_caller){0});
}

Test(rings, a_thread_never_waits_for_its_own_ring)
{
    save_file("file", "data", 4);
    struct nest nest = {.request = {.fd = open("file", O_RDONLY), .bytes = 4}};
    if (io_create(EMBTIER_IO_URING, false, &nest.io) != EMBTIER_OK)
        cr_skip_test("io_uring is denied");
    rings_left = 0;
    OK(io_read(nest.io, &nest.request, 1, read_again, &nest, (struct io_caller){0}));
    COMPARE(nest.depth, ==, 3);
    io_free(nest.io);
    close(nest.request.fd);
}
