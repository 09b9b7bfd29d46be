/* Reads ids from a NumPy array of strings. */
#include "tools/formats/input.h"

#include <iconv.h>
#include <stdlib.h>

enum { CHUNK_BYTES = 1 << 20 };

/* Adds one id. Returns false if it cannot be written as UTF-8. */
static bool add_string(struct ids *ids, const struct column *strings, iconv_t to_utf8, char *string)
{
    static char id[4 * EMBTIER_MAX_TEXT_BYTES];
    size_t unit = strings->is_unicode ? 4 : 1, bytes = strings->characters * unit;
    while (bytes > 0 && string[bytes - 1] == '\0') bytes--;
    if (!strings->is_unicode) {
        ids_add(ids, string, bytes);
        return true;
    }
    char *end = id;
    size_t free_bytes = sizeof id;
    bytes = (bytes + unit - 1) / unit * unit;
    if (iconv(to_utf8, &string, &bytes, &end, &free_bytes) == (size_t)-1) return false;
    ids_add(ids, id, (size_t)(end - id));
    return true;
}

bool npy_read_strings(struct input *input, const struct part *part, uint64_t first, size_t count)
{
    struct column strings = part->keys;
    if (strings.characters > EMBTIER_MAX_TEXT_BYTES)
        return REFUSE("%s: its strings have room for %s characters, and an id has at most %s bytes",
                      strings.path, cli_count(strings.characters).text,
                      cli_count(EMBTIER_MAX_TEXT_BYTES).text);
    strings.type = strings.is_unicode ? VALUE_UINT32 : VALUE_UINT8;
    strings.value_step_bytes = value_bytes(strings.type);
    strings.shape.width = strings.characters;
    iconv_t to_utf8 = iconv_open("UTF-8", "UCS-4LE");
    if ((intptr_t)to_utf8 == -1) return REFUSE("this system cannot convert NumPy's strings");

    size_t bytes = strings.characters * strings.value_step_bytes, capacity = CHUNK_BYTES / bytes;
    char *chunk = cli_allocate(capacity, bytes);
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        if (i % capacity == 0)
            ok = column_read(&strings, first + i, count - i < capacity ? count - i : capacity,
                             (struct matrix){chunk, strings.type, bytes});
        ok = ok && (add_string(&input->ids, &strings, to_utf8, chunk + i % capacity * bytes) ||
                    REFUSE("%s: the id in row %s is not valid Unicode; save the ids as bytes",
                           strings.path, cli_count(first + i).text));
    }
    free(chunk);
    iconv_close(to_utf8);
    return ok;
}
