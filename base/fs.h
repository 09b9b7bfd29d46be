/* The file seam: every file operation of the library passes through one table of calls, so that a
 * test can put a simulated disk in its place. Each call returns -errno on failure. */
#ifndef BASE_FS_H
#define BASE_FS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct fs_ops {
    /* Whether descriptors are the kernel's, which io_uring needs. If not, the calls serve one
     * thread. */
    bool native;

    /* flags are open(2)'s: O_RDONLY or O_RDWR, with O_CREAT | O_EXCL, O_DIRECT or O_DIRECTORY. */
    int (*open)(const char *path, int flags);
    void (*close)(int fd);
    /* These two may be short. A read gives 0 at the end of the file. */
    int64_t (*read)(int fd, void *data, size_t bytes, uint64_t offset);
    int64_t (*write)(int fd, const void *data, size_t bytes, uint64_t offset);
    /* Makes a file's data, or a directory's entries, durable. */
    int (*sync)(int fd);
    int64_t (*size)(int fd);
    /* The number of the file's names. */
    int64_t (*links)(int fd);
    /* Cuts a file, or lengthens it with zeros that take their space on the disk. */
    int (*resize)(int fd, uint64_t bytes);
    /* operation is flock(2)'s, and never waits: -EWOULDBLOCK if another descriptor holds it. */
    int (*lock)(int fd, int operation);
    /* Whether path still leads to the open file. */
    bool (*is_at)(int fd, const char *path);
    /* What the offsets, lengths and buffers of direct I/O on this file must be multiples of. */
    uint32_t (*alignment)(int fd);

    int (*rename)(const char *from, const char *to);
    int (*link)(const char *from, const char *to);
    /* Removes a file or an empty directory. */
    int (*remove)(const char *path);
    int (*mkdir)(const char *path);
    /* Calls visit for each entry but "." and "..". visit makes no file call. */
    int (*list)(const char *path, void (*visit)(void *context, const char *name), void *context);
    int64_t (*free_bytes)(const char *path);

    /* The source of file ids, commit ids and hash seeds. Here so that a simulation replays. */
    uint64_t (*random)(void);
};

extern const struct fs_ops fs_posix;

/* fs_posix, unless a test replaced it while no store was open. */
extern const struct fs_ops *fs;

#endif
