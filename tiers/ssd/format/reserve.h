/* The store's own file, <id>.store. Its name tells the store from any other in the same directory.
 * Its bytes mean nothing: they hold disk space back for a commit that frees space on a full disk.
 */
#ifndef TIERS_SSD_FORMAT_RESERVE_H
#define TIERS_SSD_FORMAT_RESERVE_H

#include "tiers/ssd/format/directory.h"

/* Whether a reserve is near enough to the bytes wanted to be left as it is. */
static inline bool reserve_suffices(uint64_t held_bytes, uint64_t bytes)
{
    return held_bytes >= bytes && held_bytes <= bytes + bytes / 4;
}

/* Make the file if it is missing, and give it that many bytes, or as many as the disk has room for.
 * held_out, unless it is NULL, gets its size. */
embtier_status reserve_resize(const char *directory, uint64_t store_id, uint64_t bytes,
                              _Atomic uint64_t *held_out);

#endif
