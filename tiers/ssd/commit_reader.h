/* A stored commit, open for reading its records in the order of the disk. It builds no key index,
 * so it opens at once and takes little memory. Snapshots, deltas, verify and repair use it. */
#ifndef TIERS_SSD_COMMIT_READER_H
#define TIERS_SSD_COMMIT_READER_H

#include "tiers/ssd/record_set.h"

/* A zeroed struct is a closed reader. It must not move while it is open. */
struct commit_reader {
    struct file_lock lock; /* Keeps the writer from removing the commit's files. */
    bool salvages_media;   /* Set this before opening: see struct log_options. */
    uint64_t version_id;   /* Set this before opening, to read that version in place of a commit. */
    const char *directory; /* The caller's string. */
    struct manifest manifest;
    struct log *log;
    struct ssd_table **tables; /* In the manifest's order. */
};

/* Opens a commit whose files the caller keeps. It needs commit_reader_close even if it fails. */
embtier_status commit_reader_open(struct commit_reader *reader, const char *directory,
                                  uint64_t number, struct io *io);
/* Pins and opens the newest commit, and refuses a directory that mixes two stores. It too needs
 * commit_reader_close even if it fails. */
embtier_status commit_reader_open_newest(struct commit_reader *reader, const char *directory,
                                         struct io *io);
void commit_reader_close(struct commit_reader *reader);

/* The caller zeroes the findings, and frees keys. */
struct segment_check {
    /* Gets each batch of live records that has been read. Some may be lost. */
    void (*on_rows)(void *context, const struct ssd_record *records, size_t count);
    void *context;

    struct failure damage; /* The first cause, if the segment is damaged. */
    int64_t *keys;         /* The keys of its lost records. */
    size_t key_count;
    uint64_t unnamed_rows; /* Lost records whose keys are lost too. */
};

/* Reads every live record and every footer of one segment of an open commit. Returns EMBTIER_OK if
 * it could look at everything, whatever it found. The segment must not be attached. */
embtier_status commit_reader_check_segment(const struct manifest_segment *stored,
                                           struct scratch_pool *pool, struct segment_check *check);

#endif
