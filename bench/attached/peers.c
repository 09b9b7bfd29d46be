/* The mmap and pread readers, and the threads that they share. */
#include "peers.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { ADVICE_ROWS = 512 };

/* One lookup at a time. Threads take its items, which are rows or groups of rows, in turn. */
static struct job {
    const struct table_file *file;
    const int64_t *keys;
    size_t key_count, item_count;
    char *rows_out;
    size_t *misses;
    void (*run)(size_t item);
    atomic_size_t next_item;
    atomic_int busy_threads;
    sem_t start, done;
} job;

static int own_pidfd = -1;

static void run_items(void)
{
    for (size_t item; (item = job.next_item++) < job.item_count;) job.run(item);
}

static void *work(void *unused)
{
    while (sem_wait(&job.start) == 0) {
        run_items();
        if (--job.busy_threads == 0) sem_post(&job.done);
    }
    return unused;
}

static void run_on_threads(int threads, void (*run)(size_t item), size_t item_count)
{
    int others = (item_count < (size_t)threads ? (int)item_count : threads) - 1;
    job.run = run, job.item_count = item_count;
    job.next_item = 0;
    job.busy_threads = others;
    for (int i = 0; i < others; i++) sem_post(&job.start);
    run_items();
    if (others > 0) sem_wait(&job.done);
}

bool peers_open(struct table_file *file, const char *path, uint64_t rows, size_t row_bytes)
{
    struct stat status;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    void *map = fd >= 0 && fstat(fd, &status) == 0
                    ? mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, fd, 0)
                    : MAP_FAILED;
    if (map == MAP_FAILED) return REFUSE("cannot map '%s': %s", path, strerror(errno));
    *file =
        (struct table_file){fd, map, status.st_size, status.st_size - rows * row_bytes, row_bytes};
    /* The kernel's own readahead would fill the cache with neighbours that nobody wants. */
    madvise(map, file->bytes, MADV_RANDOM);
    posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
    own_pidfd = (int)syscall(SYS_pidfd_open, getpid(), 0);
    sem_init(&job.start, 0, 0);
    sem_init(&job.done, 0, 0);
    for (int i = 1; i < MAX_PEER_THREADS; i++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, work, NULL) != 0) return REFUSE("cannot start a thread");
    }
    return true;
}

static size_t group_end(size_t group)
{
    return (group + 1) * ADVICE_ROWS < job.key_count ? (group + 1) * ADVICE_ROWS : job.key_count;
}

static void advise_group(size_t group)
{
    struct iovec ranges[ADVICE_ROWS];
    size_t count = 0;
    for (size_t i = group * ADVICE_ROWS; i < group_end(group); i++) {
        uint64_t offset = row_offset(job.file, job.keys[i]), lead = offset % PAGE_BYTES;
        ranges[count++] =
            (struct iovec){(void *)(job.file->map + offset - lead), lead + job.file->row_bytes};
    }
    /* This is one system call for the whole group. Older kernels allow it only to root. */
    if (syscall(SYS_process_madvise, own_pidfd, ranges, count, MADV_WILLNEED, 0) >= 0) return;
    for (size_t i = 0; i < count; i++)
        madvise(ranges[i].iov_base, ranges[i].iov_len, MADV_WILLNEED);
}

static void copy_group(size_t group)
{
    size_t bytes = job.file->row_bytes;
    for (size_t i = group * ADVICE_ROWS; i < group_end(group); i++)
        memcpy(job.rows_out + i * bytes, job.file->map + row_offset(job.file, job.keys[i]), bytes);
}

void mmap_lookup(const struct table_file *file, int threads, const int64_t *keys, size_t count,
                 char *rows_out)
{
    job.file = file, job.keys = keys, job.key_count = count, job.rows_out = rows_out;
    size_t groups = (count + ADVICE_ROWS - 1) / ADVICE_ROWS;
    run_on_threads(threads, advise_group, groups);
    run_on_threads(threads, copy_group, groups);
}

static bool read_row(size_t index, int flags)
{
    struct iovec row = {job.rows_out + index * job.file->row_bytes, job.file->row_bytes};
    off_t offset = (off_t)row_offset(job.file, job.keys[index]);
    return preadv2(job.file->fd, &row, 1, offset, flags) == (ssize_t)row.iov_len;
}

static void read_miss(size_t item)
{
    if (!read_row(job.misses[item], 0)) exit(cli_fail("a pread failed"));
}

static void read_any(size_t item)
{
    if (!read_row(item, 0)) exit(cli_fail("a pread failed"));
}

void pread_lookup(const struct table_file *file, int threads, const int64_t *keys, size_t count,
                  char *rows_out)
{
    job.file = file, job.keys = keys, job.key_count = count, job.rows_out = rows_out;
    /* A prompt has work for every thread. For a token, waking them would cost more than a hit. */
    if (count > ADVICE_ROWS) return run_on_threads(threads, read_any, count);
    static size_t misses[ADVICE_ROWS];
    size_t miss_count = 0;
    for (size_t i = 0; i < count; i++)
        if (!read_row(i, RWF_NOWAIT)) misses[miss_count++] = i;
    job.misses = misses;
    run_on_threads(threads, read_miss, miss_count);
}
