/* The file system interface. Every file operation of the library passes through one table of calls,
 * so that a test can substitute a simulated disk. Each call returns -errno on failure. */
#ifndef BASE_FS_H
#define BASE_FS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What shows that a file has changed. */
struct file_stamp {
    uint64_t bytes, modified_ns;
    uint64_t changed_ns; /* No program can set this back, but a chmod or rename moves it too. */
    uint64_t inode;
    uint64_t links; /* Its count of hard links. */
};

struct fs_ops {
    /* Whether descriptors are the kernel's, which io_uring needs. If they are not, only one thread
     * may make these calls. */
    bool native;

    /* flags are open(2)'s: O_RDONLY or O_RDWR, with O_CREAT | O_EXCL, O_DIRECT or O_DIRECTORY. */
    int (*open)(const char *path, int flags);
    void (*close)(int fd);
    /* read and write may be short. read returns 0 at the end of the file. */
    int64_t (*read)(int fd, void *data, size_t bytes, uint64_t offset);
    int64_t (*write)(int fd, const void *data, size_t bytes, uint64_t offset);
    /* Makes a file's data, or a directory's entries, durable. */
    int (*sync)(int fd);
    int64_t (*size)(int fd);
    int (*stamp)(int fd, struct file_stamp *stamp_out);
    /* Truncates a file, or extends it with zeros whose blocks are allocated. */
    int (*resize)(int fd, uint64_t bytes);
    /* operation is flock(2)'s. Never waits: returns -EWOULDBLOCK if another holds the lock. */
    int (*lock)(int fd, int operation);
    /* Returns whether path still names the open file. */
    bool (*is_at)(int fd, const char *path);
    /* Returns the alignment that direct I/O on this file needs, of offsets, lengths and buffers. */
    uint32_t (*alignment)(int fd);

    int (*rename)(const char *from, const char *to);
    int (*link)(const char *from, const char *to);
    /* Removes a file or an empty directory. */
    int (*remove)(const char *path);
    int (*mkdir)(const char *path);
    /* Calls visit for each entry except "." and "..". visit must make no file call. */
    int (*list)(const char *path, void (*visit)(void *context, const char *name), void *context);
    int64_t (*free_bytes)(const char *path);

    /* The source of file ids, commit ids and hash seeds. It is here so that a simulation can be
     * replayed. */
    uint64_t (*random)(void);
};

extern const struct fs_ops fs_posix;

/* fs_posix, unless a test replaced it while no store was open. */
extern const struct fs_ops *fs;

#endif
