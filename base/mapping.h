/* A read-only view of part of a file, whose pages all processes share.
 *
 * A page that cannot be read, because the file was cut or the disk fails, reads as zeros. So the
 * caller must verify a checksum at each use. That takes a handler for SIGBUS, which is installed at
 * the first mapping, and passes on every fault that is not in one. */
#ifndef BASE_MAPPING_H
#define BASE_MAPPING_H

#include "base/error.h"

/* A zeroed struct is closed. */
struct mapping {
    const uint8_t *data;
    struct mapped_range *range; /* NULL if data is a private copy, as it is for a small part. */
    bool unreadable;            /* Reading the private copy failed with a media error. */
};

/* Returns EMBTIER_NOT_FOUND if there is no such file. */
embtier_status mapping_open(struct mapping *mapping, const char *path, uint64_t offset,
                            size_t bytes);
/* Returns whether zeros stand in for bytes that could not be read. */
bool mapping_was_unreadable(const struct mapping *mapping);
/* Takes the pages out of the process's resident size. They can still be read. */
void mapping_evict(const struct mapping *mapping);
void mapping_close(struct mapping *mapping);

#endif
