/* File helpers on top of base/fs.h: paths, complete reads and writes, syncs and file locks. They
 * may be called from any thread. */
#ifndef BASE_FILE_H
#define BASE_FILE_H

#include <limits.h>

#include "base/error.h"
#include "base/fs.h"

struct path {
    char text[PATH_MAX];
};

/* Makes a user's path absolute, so that a later chdir is harmless. Fails if the path leaves no room
 * to append the store's file names. */
embtier_status path_absolute(const char *text, struct path *path_out);
__attribute__((format(printf, 1, 2))) struct path path_format(const char *format, ...);
struct path path_parent(const char *path);

/* Both retry short transfers, and return the bytes moved or -errno. A read is short only at the end
 * of the file. */
int64_t file_read(int fd, void *data, size_t bytes, uint64_t offset);
int64_t file_write(int fd, const void *data, size_t bytes, uint64_t offset);

/* Returns the space left on path's file system, or UINT64_MAX if that is not known. */
uint64_t file_free_bytes(const char *path);

/* Returns the time since 1970 UTC, to be written into a file. On a simulated disk it is 0, because
 * the files must be the same on every run. */
uint64_t file_clock_ns(void);

/* Returns 0 if path can be opened for reading, or -errno. */
int file_try_open(const char *path);

/* Returns whether a read's -errno blames the stored bytes, rather than a shortage that may pass. */
bool is_media_error(int64_t negative_errno);

embtier_status file_sync(int fd, const char *path);
embtier_status directory_sync(const char *path);

/* directory_sync in two steps, for a caller that must tell a failed sync from a failed open. The
 * second step closes the descriptor. */
embtier_status directory_open(const char *path, int *fd_out);
embtier_status directory_sync_and_close(int fd, const char *path);

/* Renames a file within one directory, then syncs the directory. If it fails with *renamed_out
 * true, only the sync failed. */
embtier_status file_publish(const char *from, const char *to, bool *renamed_out);

/* Creates the directory that holds path, and those above it, where they are missing. */
embtier_status directory_make_parents(const char *path);

/* A flock that a forked child does not keep. A zeroed struct is not held. A held lock is on a
 * process-wide list, so the struct must not move. */
struct file_lock {
    bool held;
    int fd;
    const struct fs_ops *fs;
    struct file_lock *next;
};

/* Opens path with flags, and applies flock's operation without waiting. Returns 0 or -errno. */
int file_lock_acquire(struct file_lock *lock, const char *path, int flags, int operation);
/* Locks a file through the given operations instead of the global fs. A memory-mapped file needs
 * the real kernel even when a test simulates the disk. */
int file_lock_acquire_on(const struct fs_ops *ops, struct file_lock *lock, const char *path,
                         int flags, int operation);
void file_lock_release(struct file_lock *lock);

/* Returns a number that differs between a process and the children that it forks later. */
uint32_t fork_generation(void);

#endif
