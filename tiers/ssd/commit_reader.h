/* A stored commit, open for reading its records but with no index of its keys. */
#ifndef TIERS_SSD_COMMIT_READER_H
#define TIERS_SSD_COMMIT_READER_H

#include "tiers/ssd/record_set.h"

/* Zero is closed. It must not move while open. */
struct archive {
    struct file_lock lock; /* The pin on the commit. */
    bool salvages_media;   /* Set before opening: as in struct log. */
    struct manifest manifest;
    struct log *log;
    struct log_table *tables; /* In the manifest's order. */
};

/* These need archive_close even if they fail. For the first, the caller keeps the commit's files.
 * The second pins the newest commit, and refuses a directory of mixed stores. */
embtier_status archive_open(struct archive *archive, const char *directory, uint64_t number,
                            struct io *io);
embtier_status archive_open_newest(struct archive *archive, const char *directory, struct io *io);
void archive_close(struct archive *archive);

#endif
