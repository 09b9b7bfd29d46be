/* The file system interface, implemented by the kernel's calls. */
#include "base/fs.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/bits.h"

static int64_t or_errno(int64_t result)
{
    return result < 0 ? -errno : result;
}

#define RETRIED(call) or_errno(TEMP_FAILURE_RETRY(call))

static int posix_open(const char *path, int flags)
{
    return (int)RETRIED(open(path, flags | O_CLOEXEC, 0666));
}

static void posix_close(int fd)
{
    close(fd);
}

static int64_t posix_read(int fd, void *data, size_t bytes, uint64_t offset)
{
    return RETRIED(pread(fd, data, bytes, (off_t)offset));
}

static int64_t posix_write(int fd, const void *data, size_t bytes, uint64_t offset)
{
    return RETRIED(pwrite(fd, data, bytes, (off_t)offset));
}

static int posix_sync(int fd)
{
    return (int)RETRIED(fsync(fd));
}

static int64_t posix_size(int fd)
{
    struct stat status;
    return fstat(fd, &status) < 0 ? -errno : status.st_size;
}

static uint64_t ns_of(struct timespec time)
{
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static int posix_stamp(int fd, struct file_stamp *stamp_out)
{
    struct stat status;
    if (fstat(fd, &status) < 0) return -errno;
    *stamp_out = (struct file_stamp){(uint64_t)status.st_size, ns_of(status.st_mtim),
                                     ns_of(status.st_ctim), status.st_ino, status.st_nlink};
    return 0;
}

static int posix_resize(int fd, uint64_t bytes)
{
    int64_t size = posix_size(fd);
    if (size < 0) return (int)size;
    if (bytes <= (uint64_t)size) return (int)RETRIED(ftruncate(fd, (off_t)bytes));
    return -posix_fallocate(fd, size, (off_t)bytes - size);
}

static int posix_lock(int fd, int operation)
{
    return (int)RETRIED(flock(fd, operation | LOCK_NB));
}

static bool posix_is_at(int fd, const char *path)
{
    struct stat held, named;
    return fstat(fd, &held) == 0 && stat(path, &named) == 0 && held.st_dev == named.st_dev &&
           held.st_ino == named.st_ino;
}

static uint32_t posix_alignment(int fd)
{
#ifdef STATX_DIOALIGN
    struct statx status;
    if (statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 &&
        (status.stx_mask & STATX_DIOALIGN) && status.stx_dio_offset_align)
        return (uint32_t)max_u64(status.stx_dio_offset_align, status.stx_dio_mem_align);
#endif
    (void)fd;
    return 4096;
}

static int posix_rename(const char *from, const char *to)
{
    return (int)or_errno(rename(from, to));
}

static int posix_link(const char *from, const char *to)
{
    return (int)or_errno(link(from, to));
}

static int posix_remove(const char *path)
{
    return (int)or_errno(remove(path));
}

static int posix_mkdir(const char *path)
{
    return (int)or_errno(mkdir(path, 0777));
}

static int posix_list(const char *path, void (*visit)(void *context, const char *name),
                      void *context)
{
    DIR *directory = opendir(path);
    if (!directory) return -errno;
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(directory);
        if (!entry) break;
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            visit(context, entry->d_name);
    }
    int result = -errno;
    closedir(directory);
    return result;
}

static int64_t posix_free_bytes(const char *path)
{
    struct statvfs status;
    if (statvfs(path, &status) < 0) return -errno;
    /* A file system that keeps no count, such as some under FUSE, reports zeros. */
    return status.f_blocks ? (int64_t)(status.f_bavail * status.f_frsize) : -ENOSYS;
}

static uint64_t posix_random(void)
{
    uint64_t value = 0;
    (void)RETRIED(getrandom(&value, sizeof value, 0));
    return value;
}

const struct fs_ops fs_posix = {
    .native = true,
    .open = posix_open,
    .close = posix_close,
    .read = posix_read,
    .write = posix_write,
    .sync = posix_sync,
    .size = posix_size,
    .stamp = posix_stamp,
    .resize = posix_resize,
    .lock = posix_lock,
    .is_at = posix_is_at,
    .alignment = posix_alignment,
    .rename = posix_rename,
    .link = posix_link,
    .remove = posix_remove,
    .mkdir = posix_mkdir,
    .list = posix_list,
    .free_bytes = posix_free_bytes,
    .random = posix_random,
};

const struct fs_ops *fs = &fs_posix;
