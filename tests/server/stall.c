/* Preloaded into a server, this is a disk whose reads hang while the file $STALL_FILE exists. Each
 * read that hangs adds a byte to that file. They fail while $FAIL_FILE exists. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Without io_uring, every read comes through pread. */
int io_uring_queue_init(unsigned entries, void *ring, unsigned flags)
{
    (void)entries, (void)ring, (void)flags;
    return -EPERM;
}

ssize_t pread(int fd, void *data, size_t bytes, off_t offset)
{
    const char *path = getenv("STALL_FILE"), *failing = getenv("FAIL_FILE");
    if (failing && access(failing, F_OK) == 0) {
        errno = EIO;
        return -1;
    }
    int stall = path ? open(path, O_WRONLY | O_APPEND) : -1;
    if (stall >= 0 && write(stall, ".", 1) == 1)
        while (access(path, F_OK) == 0) usleep(1000);
    if (stall >= 0) close(stall);
    return syscall(SYS_pread64, fd, data, bytes, offset);
}
