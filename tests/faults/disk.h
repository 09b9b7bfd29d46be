/* A simulated disk behind the file seam, which promises no more than POSIX does.
 *
 * A file's bytes are durable once the file is synced, and a name once its directory is. A rename is
 * atomic. All else may be lost with the power, in any combination. One thread at a time. */
#ifndef FAULTS_DISK_H
#define FAULTS_DISK_H

#include "model/rng.h"

enum fault {
    FAULT_NONE,
    FAULT_EIO,   /* The operation fails. A write may have got part of the way. */
    FAULT_FULL,  /* From this operation on, whatever needs space gives ENOSPC. */
    FAULT_SHORT, /* A read or write does a part of its work. */
    FAULT_SYNC,  /* A sync fails, and no later one saves the file's bytes that it covered. */
    FAULT_HALT,  /* From this operation on nothing changes: the process or the power is gone. */
    /* These fail one operation that can give that error, and then pass. */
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
    LOSS_TORN,      /* Each change of a name, each size and each sector is drawn by itself. */
    LOSS_COUNT
};

struct disk {
    uint32_t alignment; /* Of direct I/O. 0 refuses O_DIRECT. */
    bool refuses_links;
    bool is_read_only; /* Whatever alters it gives EROFS. */
    /* As NFS: an exclusive lock needs a file that is open for writing, and a directory's lock does
     * not reach the descriptors of another host. */
    bool is_nfs;
    int host;
    /* A read that touches this byte of the file gives EIO. */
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
    uint64_t refusals; /* Of space. */
    uint64_t failed_syncs;

    /* Each is called once, when the next such operation is done but has not yet returned. */
    void (*during_read)(void *context); /* A direct one, so of a segment. */
    void (*during_sync)(void *context);
    void *context;

    struct rng rng;
    struct node **nodes; /* The root is the first. */
    size_t node_count;
    struct descriptor *descriptors;
    size_t descriptor_count;
};

/* An empty disk. It takes the place of the file system, as do the two copies below. */
struct disk *disk_create(uint64_t seed);

/* The disk as a new process finds it: what was not synced is there, and still at risk. */
struct disk *disk_after_exit(const struct disk *disk, uint64_t seed);

/* The disk as it is when the power returns. */
struct disk *disk_after_power_loss(const struct disk *disk, enum loss loss, uint64_t seed);

void disk_mount(struct disk *disk);
void disk_free(struct disk *disk);

/* Set the fault, and count its chances from 0. */
void disk_arm(struct disk *disk, enum fault fault, uint64_t at);

uint64_t disk_used_bytes(const struct disk *disk);
size_t disk_open_descriptors(const struct disk *disk);

/* The rest work on the mounted disk, out of the reach of faults and counters. */

bool disk_exists(const char *path);

/* The name of a directory's entry, or NULL past the last. */
const char *disk_entry(const char *directory, size_t index);

/* A file's own bytes, which the caller may damage. */
uint8_t *disk_bytes(const char *path, size_t *bytes_out);

/* Make or replace a directory or a file, durably. */
void disk_put_directory(const char *path);
void disk_put(const char *path, const void *data, size_t bytes);

#endif
