/* A bounded cache of open segment files, so that a store may have more than ulimit -n allows. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "tiers/ssd/log/internal.h"

embtier_status descriptors_init(struct descriptors *descriptors)
{
    /* Take an eighth of the limit, to leave room for the program's own files and other stores. */
    struct rlimit limit = {.rlim_cur = 1024};
    getrlimit(RLIMIT_NOFILE, &limit);
    descriptors->limit = (uint32_t)clamp(limit.rlim_cur / 8, 2, 8192);
    pthread_mutex_init(&descriptors->lock, NULL);
    pthread_cond_init(&descriptors->released, NULL);
    descriptors->holders = calloc(descriptors->limit, sizeof(struct segment *));
    return descriptors->holders ? EMBTIER_OK : fail_memory();
}

/* Needs the descriptors' lock. */
static void close_file(struct descriptors *descriptors, struct segment *segment)
{
    fs->close(segment->fd);
    segment->fd = -1;
    descriptors->holders[segment->descriptor] = NULL;
}

/* Returns a free entry, closing a file by the CLOCK algorithm if necessary. It skips acquired
 * files, so in_use must be below the limit. Needs the descriptors' lock. */
static uint32_t evict_entry(struct descriptors *descriptors)
{
    for (;;) {
        uint32_t entry = descriptors->hand;
        descriptors->hand = (entry + 1) % descriptors->limit;
        struct segment *holder = descriptors->holders[entry];
        if (!holder) return entry;
        if (holder->fd_users == 0 && !holder->recently_used) {
            close_file(descriptors, holder);
            return entry;
        }
        holder->recently_used = false;
    }
}

/* Opens a segment's file, and creates it if the segment is new. Needs the descriptors' lock. */
static embtier_status open_file(struct log *log, struct segment *segment)
{
    uint32_t entry = evict_entry(&log->descriptors);
    int flags = !segment->writable ? O_RDONLY
                : segment->on_disk ? O_RDWR
                                   : O_RDWR | O_CREAT | O_EXCL;
    struct path path = segment_path(segment);
    int fd = fs->open(path.text, flags | (log->direct ? O_DIRECT : 0));
    segment->missing = fd == -ENOENT && !(flags & O_CREAT);
    if (segment->missing) return fail_damaged(path.text, "it is missing");
    if (fd < 0) return fail_io(fd, flags & O_CREAT ? "create" : "open", path.text);
    if (flags & O_CREAT) log->directory_unsynced = true;
    segment->on_disk = true;
    segment->fd = fd;
    segment->descriptor = entry;
    log->descriptors.holders[entry] = segment;
    return EMBTIER_OK;
}

embtier_status segment_acquire_fd(struct segment *segment, bool wait)
{
    struct log *log = segment->table->log;
    struct descriptors *descriptors = &log->descriptors;
    assert_not_held(LOG_LOCK); /* L3 */
    pthread_mutex_lock(&descriptors->lock);
    while (wait && segment->fd < 0 && descriptors->in_use == descriptors->limit)
        pthread_cond_wait(&descriptors->released, &descriptors->lock);
    embtier_status status = EMBTIER_OK;
    if (segment->fd < 0)
        status = descriptors->in_use < descriptors->limit ? open_file(log, segment) : EMBTIER_FULL;
    if (status == EMBTIER_OK && segment->fd_users++ == 0) descriptors->in_use++;
    segment->recently_used = true;
    pthread_mutex_unlock(&descriptors->lock);
    return status;
}

embtier_status segment_acquire_fd_to_write(struct segment *segment, bool wait)
{
    struct log *log = segment->table->log;
    embtier_status status = segment_acquire_fd(segment, wait);
    if (status != EMBTIER_CORRUPT) return status;
    log_note_damaged(log, segment->id);
    pthread_mutex_lock(&log->descriptors.lock);
    segment->on_disk = segment->fd >= 0;
    pthread_mutex_unlock(&log->descriptors.lock);
    return segment_acquire_fd(segment, wait);
}

void segment_release_fd(struct segment *segment)
{
    struct descriptors *descriptors = &segment->table->log->descriptors;
    pthread_mutex_lock(&descriptors->lock);
    if (--segment->fd_users == 0 && descriptors->in_use-- == descriptors->limit)
        pthread_cond_broadcast(&descriptors->released);
    pthread_mutex_unlock(&descriptors->lock);
}

void segment_close(struct segment *segment)
{
    struct descriptors *descriptors = &segment->table->log->descriptors;
    pthread_mutex_lock(&descriptors->lock);
    if (segment->fd >= 0) close_file(descriptors, segment);
    pthread_mutex_unlock(&descriptors->lock);
}
