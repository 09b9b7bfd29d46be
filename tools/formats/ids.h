/* The ids of one batch of rows, as text, in the layout that the engine's calls take. */
#ifndef EMBTIER_FORMATS_IDS_H
#define EMBTIER_FORMATS_IDS_H

#include "tools/common/cli.h"

/* Id i is bytes[offsets[i]] up to bytes[offsets[i + 1]]. A zeroed struct is an empty list, and
 * setting count to 0 empties it again. */
struct ids {
    char *bytes;
    int64_t *offsets;
    size_t count, capacity, byte_capacity;
};

void ids_add(struct ids *ids, const char *id, size_t id_bytes);
/* Replaces the ids with the decimal digits of these integers. */
void ids_spell(struct ids *ids, const int64_t *integers, size_t count, bool are_unsigned);
/* Does as embtier_scan_next does. Unless ids is NULL, it replaces them with the keys' texts. */
embtier_status ids_scan(struct ids *ids, embtier_scan *scan, size_t capacity, int64_t *keys_out,
                        void *rows_out, size_t *count_out, const embtier_call_options *options);
void ids_free(struct ids *ids);

static inline const char *ids_at(const struct ids *ids, size_t index, size_t *bytes_out)
{
    *bytes_out = (size_t)(ids->offsets[index + 1] - ids->offsets[index]);
    return ids->bytes + ids->offsets[index];
}

/* Returns the first id that would not come back from an int64 table as it is written, such as a
 * word or 007, or ids->count if there is none. keys are the ids' keys in such a table. */
size_t ids_first_text(const struct ids *ids, const int64_t *keys);

/* Makes a write with these options store the ids. */
void ids_pass(const struct ids *ids, embtier_call_options *options);

#endif
