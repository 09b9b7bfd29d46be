/* Paths, complete reads and writes, syncs and file locks, on top of base/fs.h. */
#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

enum { FILE_NAME_BYTES = 96 };

struct path path_format(const char *format, ...)
{
    struct path path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    return path;
}

embtier_status path_absolute(const char *text, struct path *path_out)
{
    if (!text || !*text) return fail(EMBTIER_INVALID, "the path is empty");
    struct path here;
    if (*text != '/' && !getcwd(here.text, sizeof here.text))
        return fail_io(-errno, "resolve", text);
    *path_out = *text == '/' ? path_format("%s", text) : path_format("%s/%s", here.text, text);
    size_t length = strlen(path_out->text);
    if (length > PATH_MAX - FILE_NAME_BYTES)
        return fail(EMBTIER_INVALID, "the path '%.60s...' is longer than %d bytes", text,
                    PATH_MAX - FILE_NAME_BYTES);
    while (length > 1 && path_out->text[length - 1] == '/') path_out->text[--length] = '\0';
    return EMBTIER_OK;
}

struct path path_parent(const char *path)
{
    int length = (int)(strrchr(path, '/') - path);
    return path_format("%.*s", length ? length : 1, path);
}

int64_t file_read(int fd, void *data, size_t bytes, uint64_t offset)
{
    size_t done = 0;
    while (done < bytes) {
        int64_t result = fs->read(fd, (uint8_t *)data + done, bytes - done, offset + done);
        /* Direct I/O cannot continue from the unaligned end of a truncated file. */
        if (result == 0 || (result == -EINVAL && done > 0)) break;
        if (result < 0) return result;
        done += (size_t)result;
    }
    return (int64_t)done;
}

int64_t file_write(int fd, const void *data, size_t bytes, uint64_t offset)
{
    size_t done = 0;
    while (done < bytes) {
        int64_t result = fs->write(fd, (const uint8_t *)data + done, bytes - done, offset + done);
        if (result <= 0) return result ? result : -ENOSPC;
        done += (size_t)result;
    }
    return (int64_t)done;
}

uint64_t file_free_bytes(const char *path)
{
    int64_t bytes = fs->free_bytes(path);
    return bytes < 0 ? UINT64_MAX : (uint64_t)bytes;
}

uint64_t file_clock_ns(void)
{
    struct timespec now = {0};
    if (fs->native) clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

int file_try_open(const char *path)
{
    int fd = fs->open(path, O_RDONLY);
    if (fd >= 0) fs->close(fd);
    return fd < 0 ? fd : 0;
}

bool is_media_error(int64_t negative_errno)
{
    return negative_errno == -EIO || negative_errno == -EBADMSG || negative_errno == -EILSEQ ||
           negative_errno == -ENODATA || negative_errno == -EUCLEAN;
}

embtier_status file_sync(int fd, const char *path)
{
    int result = fs->sync(fd);
    return result < 0 ? fail_io(result, "sync", path) : EMBTIER_OK;
}

embtier_status directory_open(const char *path, int *fd_out)
{
    int fd = *fd_out = fs->open(path, O_RDONLY | O_DIRECTORY);
    /* A directory that may be entered but not read, such as another user's, cannot be synced. */
    return fd >= 0 || fd == -EACCES ? EMBTIER_OK : fail_io(fd, "open", path);
}

embtier_status directory_sync_and_close(int fd, const char *path)
{
    if (fd < 0) return EMBTIER_OK;
    int result = fs->sync(fd);
    fs->close(fd);
    /* A read-only image, such as a container's root, has no sync and needs none. */
    return result < 0 && result != -EINVAL && result != -EROFS ? fail_io(result, "sync", path)
                                                               : EMBTIER_OK;
}

embtier_status directory_sync(const char *path)
{
    int fd;
    embtier_status status = directory_open(path, &fd);
    return status == EMBTIER_OK ? directory_sync_and_close(fd, path) : status;
}

embtier_status file_publish(const char *from, const char *to, bool *renamed_out)
{
    struct path parent = path_parent(to);
    int fd;
    embtier_status status = directory_open(parent.text, &fd);
    int result = status == EMBTIER_OK ? fs->rename(from, to) : 0;
    *renamed_out = status == EMBTIER_OK && result == 0;
    if (*renamed_out) return directory_sync_and_close(fd, parent.text);
    if (fd >= 0) fs->close(fd);
    return result < 0 ? fail_io(result, "create", to) : status;
}

embtier_status directory_make_parents(const char *path)
{
    for (const char *end = strchr(path + 1, '/'); end; end = strchr(end + 1, '/')) {
        struct path parent = path_format("%.*s", (int)(end - path), path);
        int result = fs->mkdir(parent.text);
        if (result < 0 && result != -EEXIST) return fail_io(result, "create", parent.text);
        /* Sync even if the directory existed: an earlier attempt may have died before its sync. */
        embtier_status status = directory_sync(path_parent(parent.text).text);
        if (status != EMBTIER_OK) return status;
    }
    return EMBTIER_OK;
}

/* Guards held_locks. It is held across a fork, so that the child sees a consistent list. */
static pthread_mutex_t locks_guard = PTHREAD_MUTEX_INITIALIZER;
static struct file_lock *held_locks;
static uint32_t generation;

static void before_fork(void)
{
    pthread_mutex_lock(&locks_guard);
}

static void in_parent(void)
{
    pthread_mutex_unlock(&locks_guard);
}

/* A flock lasts while any copy of its descriptor is open, so a child that outlived a killed parent
 * would keep the store locked. */
static void in_child(void)
{
    for (; held_locks; held_locks = held_locks->next) {
        if (held_locks->fs->native) close(held_locks->fd);
        held_locks->held = false;
    }
    generation++;
    pthread_mutex_unlock(&locks_guard);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(before_fork, in_parent, in_child);
}

uint32_t fork_generation(void)
{
    return generation;
}

int file_lock_acquire(struct file_lock *lock, const char *path, int flags, int operation)
{
    return file_lock_acquire_on(fs, lock, path, flags, operation);
}

int file_lock_acquire_on(const struct fs_ops *ops, struct file_lock *lock, const char *path,
                         int flags, int operation)
{
    pthread_mutex_lock(&locks_guard);
    int fd = ops->open(path, flags);
    int result = fd < 0 ? fd : ops->lock(fd, operation);
    if (result == 0) {
        *lock = (struct file_lock){.held = true, .fd = fd, .fs = ops, .next = held_locks};
        held_locks = lock;
    } else if (fd >= 0) {
        ops->close(fd);
    }
    pthread_mutex_unlock(&locks_guard);
    return result;
}

void file_lock_release(struct file_lock *lock)
{
    if (!lock->held) return;
    pthread_mutex_lock(&locks_guard);
    struct file_lock **link = &held_locks;
    while (*link != lock) link = &(*link)->next;
    *link = lock->next;
    /* Unlock explicitly, since a child that has not yet run in_child, or one made by vfork, still
     * has a copy of the descriptor. */
    lock->fs->lock(lock->fd, LOCK_UN);
    lock->fs->close(lock->fd);
    lock->held = false;
    pthread_mutex_unlock(&locks_guard);
}
