/* A stored commit, open for reading its records but with no index of its keys. */
#ifndef TIERS_SSD_COMMIT_READER_H
#define TIERS_SSD_COMMIT_READER_H

#include "tiers/ssd/record_set.h"

/* Zero is closed. It must not move while open. */
struct commit_reader {
    struct file_lock lock; /* The pin on the commit. */
    bool salvages_media;   /* Set before opening: as in struct log. */
    struct manifest manifest;
    struct log *log;
    struct ssd_table *tables; /* In the manifest's order. */
};

/* These need commit_reader_close even if they fail. For the first, the caller keeps the commit's
 * files. The second pins the newest commit, and refuses a directory of mixed stores. */
embtier_status commit_reader_open(struct commit_reader *reader, const char *directory,
                                  uint64_t number, struct io *io);
embtier_status commit_reader_open_newest(struct commit_reader *reader, const char *directory,
                                         struct io *io);
void commit_reader_close(struct commit_reader *reader);

#endif
