/* The reserve file, <id>.store. Its name distinguishes the store from any other that is copied into
 * its directory. Its bytes mean nothing: they hold disk space back, so that a full disk still has
 * room for a commit that frees space. */
#ifndef TIERS_SSD_FORMAT_RESERVE_H
#define TIERS_SSD_FORMAT_RESERVE_H

#include "tiers/ssd/format/directory.h"

/* Returns whether a reserve is close enough to the wanted size to be left as it is. */
static inline bool reserve_suffices(uint64_t held_bytes, uint64_t bytes)
{
    return held_bytes >= bytes && held_bytes <= bytes + bytes / 4;
}

/* Creates the file if it is missing, and sizes it to bytes, or to as much as the disk has room for.
 * held_out, unless it is NULL, gets the resulting size. */
embtier_status reserve_resize(const char *directory, uint64_t store_id, uint64_t bytes,
                              _Atomic uint64_t *held_out);

#endif
