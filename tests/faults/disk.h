/* A simulated disk behind base/fs.h, which promises no more than POSIX does.
 *
 * A file's bytes are durable once the file is synced, and a name once its directory is. A rename is
 * atomic. All else may be lost with the power, in any combination. Only one thread may use the disk
 * at a time. */
#ifndef FAULTS_DISK_H
#define FAULTS_DISK_H

#include "model/rng.h"

enum fault {
    FAULT_NONE,
    FAULT_EIO,   /* The operation fails. A write may have got part of the way. */
    FAULT_FULL,  /* From this operation on, whatever needs space fails with ENOSPC. */
    FAULT_SHORT, /* A read or write does a part of its work. */
    FAULT_SYNC,  /* A sync fails, and no later one saves the file's bytes that it covered. */
    FAULT_HALT,  /* From this operation on nothing changes: the process or the power is gone. */
    /* Each of these fails a single operation that can have that error. */
    FAULT_EMFILE,
    FAULT_ENOMEM,
    FAULT_ENOSPC,
    FAULT_COUNT
};

/* What a loss of power does to all that was not synced. */
enum loss {
    LOSS_NONE,      /* All of it is kept. */
    LOSS_ALL,       /* All of it is dropped. */
    LOSS_BYTES,     /* The names are kept, and the bytes dropped. */
    LOSS_REORDERED, /* Each directory keeps only its latest change. */
    LOSS_TORN, /* Each change of a name, each size and each sector is kept or dropped at random. */
    LOSS_COUNT
};

struct disk {
    uint32_t alignment; /* The alignment of direct I/O. 0 refuses O_DIRECT. */
    bool refuses_links;
    bool is_read_only; /* Opening a file for writing fails with EROFS. */
    /* Locks behave as on NFS: an exclusive lock needs a file that is open for writing, and a
     * directory's lock does not exclude another host. */
    bool is_nfs;
    int host;
    /* A read that touches this byte of this file fails with EIO. */
    const char *bad_path;
    uint64_t bad_offset;
    uint64_t capacity_bytes;

    /* The fault strikes operation number fault_at, from 0, among those that it can strike. */
    enum fault fault;
    uint64_t fault_at;
    uint64_t chances[FAULT_COUNT]; /* The operations so far that each fault could have struck. */
    bool struck;

    uint64_t changes; /* Calls that tried to alter a file or a directory. */
    uint64_t direct_opens;
    uint64_t refusals; /* Operations that were refused for lack of space. */
    uint64_t failed_syncs;

    /* Each hook is called once, when the next read or sync is done but has not yet returned. Only
     * a direct read counts, which is a read of a segment. */
    void (*during_read)(void *context);
    void (*during_sync)(void *context);
    void *context;

    struct rng rng;
    struct node **nodes; /* The root is the first. */
    size_t node_count;
    struct descriptor *descriptors;
    size_t descriptor_count;
};

/* Makes an empty disk and mounts it in place of the file system. The two calls that copy a disk
 * mount the copy too. */
struct disk *disk_create(uint64_t seed);

/* Copies the disk as a new process finds it: what was not synced is there, and still at risk. */
struct disk *disk_after_exit(const struct disk *disk, uint64_t seed);

/* Copies the disk as it is when the power returns. */
struct disk *disk_after_power_loss(const struct disk *disk, enum loss loss, uint64_t seed);

void disk_mount(struct disk *disk);
void disk_free(struct disk *disk);

/* Set the fault, and count its chances from 0. */
void disk_arm(struct disk *disk, enum fault fault, uint64_t at);

uint64_t disk_used_bytes(const struct disk *disk);
size_t disk_open_descriptors(const struct disk *disk);

/* The calls below work on the mounted disk. No fault strikes them, and no counter counts them. */

bool disk_exists(const char *path);

/* Returns the name of a directory's entry, or NULL past the last. */
const char *disk_entry(const char *directory, size_t index);

/* Returns a file's bytes, which no other disk shares, so the caller may damage them. */
uint8_t *disk_bytes(const char *path, size_t *bytes_out);

/* Make or replace a directory or a file, durably. */
void disk_put_directory(const char *path);
void disk_put(const char *path, const void *data, size_t bytes);

#endif
