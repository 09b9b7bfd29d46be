/* An external sort, in bounded memory, of entries of one size that each begin with a uint64_t key.
 * By default, of several entries with one key, only the last that was added comes out.
 *
 * What outgrows the memory is distributed by key into temporary files, and a file that is still too
 * large is distributed again. Each file is deleted as it is read. One thread uses a sorter at a
 * time, and after a failure may only free it. */
#ifndef BASE_SORTER_H
#define BASE_SORTER_H

#include "base/file.h"

struct sorter;

/* Which of several entries with one key come out. All come in the order in which they were added.
 */
enum sorter_keeps { SORTER_KEEPS_LAST, SORTER_KEEPS_FIRST, SORTER_KEEPS_ALL };

struct sorter_options {
    const char *path; /* Each temporary file is made under this name, and unlinked at once. */
    size_t entry_bytes, memory_bytes;
    uint64_t first, last; /* Every key lies in this range. */
    enum sorter_keeps keeps;
};

/* Returns NULL if memory is short. */
struct sorter *sorter_create(const struct sorter_options *options);
void sorter_free(struct sorter *sorter);

/* Returns how many more entries can be added before any must be written to a file. */
size_t sorter_room(const struct sorter *sorter);
/* Adds an entry with that key, for the caller to fill in. Entries are not aligned. */
embtier_status sorter_add(struct sorter *sorter, uint64_t key, uint8_t **entry_out);

/* Points at the lowest entry that is left, or at NULL. It stays valid until the sorter_peek that
 * follows a sorter_pop. Nothing may be added after the first call. */
embtier_status sorter_peek(struct sorter *sorter, const uint8_t **entry_out);
void sorter_pop(struct sorter *sorter);

#endif
