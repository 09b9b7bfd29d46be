/* Where an export's rows go. A format makes its files and says which pieces of each row go where;
 * the rows then stream there. Each call that can fail gives false after saying why. */
#ifndef EMBTIER_FORMATS_OUTPUT_H
#define EMBTIER_FORMATS_OUTPUT_H

#include "column.h"
#include "format.h"
#include "tools/common/description.h"

#include <limits.h>

enum { MAX_OUTPUT_FIELDS = 8 };
/* The two files that every folder format makes first. */
enum { KEYS_FILE, ROWS_FILE };

/* Something that each row has, and where a batch of them lies in memory. */
struct output_field {
    const char *name;
    enum value_type type;
    size_t width; /* 0 for one number that is not in a list. */
    const char *data;
    size_t row_bytes;
    float factor; /* Unless it is 0, float32 values are multiplied by it. */
};

/* Pieces that are written together, row after row. */
struct stream {
    int file;
    uint64_t offset;
    size_t field_count;
    struct output_field fields[MAX_OUTPUT_FIELDS];
};

struct output {
    const struct format *format;
    const char *target, *staged; /* The user's path, and where it is built. */
    const char *name, *slot_prefix;
    struct description description;
    uint64_t row_count;
    bool is_dense;
    /* All that a file of arrays gets; and four by name, of which slots may have no bytes. */
    struct output_field fields[MAX_OUTPUT_FIELDS], keys, rows, slots, timestamps;
    size_t field_count;

    struct stream streams[2 * MAX_OUTPUT_FIELDS];
    int files[2 * MAX_OUTPUT_FIELDS];
    char names[2 * MAX_OUTPUT_FIELDS][NAME_MAX + 1]; /* Of the files in a folder. */
    size_t stream_count, file_count;
};

size_t field_bytes(const struct output_field *field);

/* Make the file, or with a name one in the folder. Gives -1 after saying why. */
int output_create(struct output *output, const char *name);
bool output_put(struct output *output, int file, uint64_t offset, const void *bytes,
                size_t byte_count);
void output_stream(struct output *output, int file, uint64_t offset,
                   const struct output_field *fields, size_t field_count);

/* Make a file in the folder that holds one piece, or a JSON object, which is released. */
bool output_raw(struct output *output, struct output_field field, const char *name_format, ...)
    CLI_PRINTF(3);
bool output_json(struct output *output, json_t *json, const char *name_format, ...) CLI_PRINTF(3);

/* The description as one line of JSON, to be freed; or with the type of the rows' values. */
char *output_description(const struct output *output);
json_t *output_folder_description(const struct output *output);

/* Refuse a folder in which files of an earlier save would pass for part of this one. */
bool output_check_folder(const struct output *output);

/* Write the batch that the pieces point at. */
bool output_write(struct output *output, size_t row_count);
/* Close the files, durably if all is well so far. */
bool output_close(struct output *output, bool ok);

#endif
