/* A stored commit, open for reading its records but with no index of its keys. */
#ifndef TIERS_SSD_ARCHIVE_H
#define TIERS_SSD_ARCHIVE_H

#include "tiers/ssd/view.h"

/* Zero is closed. It must not move while open. */
struct archive {
    struct file_lock lock; /* For the caller to pin the commit with, before opening. */
    struct manifest manifest;
    struct log *log;
    struct log_table *tables; /* In the manifest's order. */
};

/* Needs archive_close even if it fails. */
embtier_status archive_open(struct archive *archive, const char *directory, uint64_t number,
                            struct io *io);
void archive_close(struct archive *archive);

#endif
