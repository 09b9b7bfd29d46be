/* A growing list of ids. */
#include "ids.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_DIGITS = 20 };

static void reserve(struct ids *ids, size_t count, size_t byte_count)
{
    if (count >= ids->capacity) {
        ids->capacity = 2 * (count + 1);
        ids->offsets = cli_reallocate(ids->offsets, ids->capacity, sizeof *ids->offsets);
        ids->offsets[0] = 0;
    }
    if (byte_count >= ids->byte_capacity) {
        ids->byte_capacity = 2 * (byte_count + 1);
        ids->bytes = cli_reallocate(ids->bytes, ids->byte_capacity, 1);
    }
}

void ids_add(struct ids *ids, const char *id, size_t id_bytes)
{
    size_t used = ids->count ? (size_t)ids->offsets[ids->count] : 0;
    reserve(ids, ids->count + 1, used + id_bytes);
    memcpy(ids->bytes + used, id, id_bytes);
    ids->offsets[++ids->count] = (int64_t)(used + id_bytes);
}

/* Writes an integer backwards from end, and returns its start. This is several times as fast as
 * snprintf. */
static char *spell(int64_t integer, bool is_unsigned, char *end)
{
    bool is_negative = integer < 0 && !is_unsigned;
    uint64_t rest = is_negative ? -(uint64_t)integer : (uint64_t)integer;
    do *--end = (char)('0' + rest % 10);
    while (rest /= 10);
    if (is_negative) *--end = '-';
    return end;
}

void ids_spell(struct ids *ids, const int64_t *integers, size_t count, bool are_unsigned)
{
    char digits[MAX_DIGITS], *end = digits + sizeof digits;
    for (ids->count = 0; ids->count < count;) {
        const char *start = spell(integers[ids->count], are_unsigned, end);
        ids_add(ids, start, (size_t)(end - start));
    }
}

embtier_status ids_scan(struct ids *ids, embtier_scan *scan, size_t capacity, int64_t *keys_out,
                        void *rows_out, size_t *count_out, const embtier_call_options *options)
{
    if (!ids) return embtier_scan_next(scan, capacity, keys_out, rows_out, count_out, options);
    const char *texts;
    const int64_t *at;
    embtier_status status = embtier_scan_next_texts(scan, capacity, keys_out, rows_out, &texts, &at,
                                                    count_out, options);
    for (ids->count = 0; ids->count < *count_out; at++)
        ids_add(ids, texts + at[0], (size_t)(at[1] - at[0]));
    return status;
}

void ids_free(struct ids *ids)
{
    free(ids->bytes);
    free(ids->offsets);
    *ids = (struct ids){0};
}

size_t ids_first_text(const struct ids *ids, const int64_t *keys)
{
    char digits[MAX_DIGITS], *end = digits + sizeof digits;
    for (size_t i = 0, bytes; i < ids->count; i++) {
        const char *id = ids_at(ids, i, &bytes), *start = spell(keys[i], false, end);
        if (bytes != (size_t)(end - start) || memcmp(id, start, bytes) != 0) return i;
    }
    return ids->count;
}

void ids_pass(const struct ids *ids, embtier_call_options *options)
{
    options->texts = ids->count ? ids->bytes : NULL;
    options->text_offsets = ids->count ? ids->offsets : NULL;
    options->text_count = ids->count;
}
