/* Splits JSON Lines into objects, and each object into its members. The objects may also span
 * lines, or stand in one array. */
#ifndef EMBTIER_FORMATS_JSON_ROWS_H
#define EMBTIER_FORMATS_JSON_ROWS_H

#include "text.h"
#include "tools/formats/source.h"

enum { JSON_MAX_MEMBERS = EMBTIER_MAX_DIM + 1024 };

/* A member of a nested object is named by its path, as in "features.values". */
struct json_member {
    struct text name, value;
};

/* A zeroed struct is ready for a file. */
struct json_rows {
    bool in_array;
    uint64_t line; /* That on which the current object begins. */
    size_t count, used_bytes;
    struct json_member members[JSON_MAX_MEMBERS];
    char decoded[2 * MAX_LINE_BYTES]; /* Holds paths, and strings that had escapes. */
};

bool json_rows_detect(const struct source *source);
/* Reads the next object. Returns false at the end, or on an error, which sets source->failed. */
bool json_rows_next(struct json_rows *rows, struct source *source);
/* Removes the first object from a member's list of objects, and appends that object's members to
 * the current ones, under the member's name. Returns false at the end of the list, which is then
 * empty, or before anything but a valid object. */
bool json_rows_enter(struct json_rows *rows, struct json_member *list);
/* Replaces a JSON string with its contents. Other values stay as they are. Returns false for a bad
 * escape. */
bool json_rows_decode(struct json_rows *rows, struct text *value);

#endif
