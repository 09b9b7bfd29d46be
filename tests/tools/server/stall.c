/* Preloaded into a server, this is a disk whose faults are files in the directory $FAULTS. While
 * "hang-reads" or "hang-syncs" exists, each such call adds a byte to that file and hangs. While
 * "fail-reads" or "fail-syncs" exists they fail, and while "full" exists writes do. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Without io_uring, every transfer comes through pread and pwrite. */
int io_uring_queue_init(unsigned entries, void *ring, unsigned flags)
{
    (void)entries, (void)ring, (void)flags;
    return -EPERM;
}

static bool fails(const char *fault, int error)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("FAULTS"), fault);
    if (access(path, F_OK) != 0) return false;
    errno = error;
    return true;
}

static void hang(const char *fault)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("FAULTS"), fault);
    int file = open(path, O_WRONLY | O_APPEND);
    if (file >= 0 && write(file, ".", 1) == 1)
        while (access(path, F_OK) == 0) usleep(1000);
    if (file >= 0) close(file);
}

/* Only the reads of rows hang, since a commit reads manifests. */
static bool is_segment(int fd)
{
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".segment");
}

ssize_t pread(int fd, void *data, size_t bytes, off_t offset)
{
    if (is_segment(fd)) hang("hang-reads");
    return fails("fail-reads", EIO) ? -1 : syscall(SYS_pread64, fd, data, bytes, offset);
}

ssize_t pwrite(int fd, const void *data, size_t bytes, off_t offset)
{
    return fails("full", ENOSPC) ? -1 : syscall(SYS_pwrite64, fd, data, bytes, offset);
}

int fsync(int fd)
{
    hang("hang-syncs");
    return fails("fail-syncs", EIO) ? -1 : (int)syscall(SYS_fsync, fd);
}

int fdatasync(int fd)
{
    return fsync(fd);
}
