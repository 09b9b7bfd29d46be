/* An output owns the files of an export. A format creates them and maps each field of a row to a
 * file offset; the rows are then streamed there batch by batch. A function that returns false has
 * printed the reason. */
#ifndef EMBTIER_FORMATS_OUTPUT_H
#define EMBTIER_FORMATS_OUTPUT_H

#include "column.h"
#include "format.h"
#include "ids.h"
#include "tools/common/description.h"

#include <limits.h>

enum { MAX_OUTPUT_FIELDS = 9 };
/* Every folder format creates these two files first. The values index output.files and
 * output.names. */
enum { KEYS_FILE, ROWS_FILE };

/* One field of every row, such as its key or weights, and the buffer that holds a batch of it. */
struct output_field {
    const char *name;
    enum value_type type;
    size_t width; /* The values per row, or 0 for a scalar. */
    const char *data;
    size_t row_bytes;
    float factor; /* Unless it is 0, float32 values are multiplied by it. */
};

/* Fields that are interleaved row by row in one region of a file. */
struct stream {
    int file;
    uint64_t offset;
    bool holds_ages; /* Its one field is the timestamps, and is written as the steps since them. */
    size_t field_count;
    struct output_field fields[MAX_OUTPUT_FIELDS];
};

struct output {
    const struct format *format;
    const char *target, *staged; /* The user's path, and the path where the result is staged. */
    const char *name, *slot_prefix;
    struct description description;
    uint64_t row_count;
    bool is_dense;
    /* fields lists everything that a file of arrays holds. Folder formats use the four named fields
     * instead; slots may have no bytes. */
    struct output_field fields[MAX_OUTPUT_FIELDS], keys, rows, slots, timestamps;
    size_t field_count;

    /* A text table's ids for the current batch, if the format holds them. In a file of arrays, the
     * field id_ends says where each ends, and the ids follow one another from ids_offset. */
    bool has_ids;
    struct ids ids;
    int64_t *id_ends;
    uint64_t ids_offset, id_bytes_written;
    uint64_t text_bytes;     /* The length so far of a file of text. */
    bool noted_spreadsheets; /* The user has been told of an id that a spreadsheet would change. */

    struct stream streams[2 * MAX_OUTPUT_FIELDS];
    int files[2 * MAX_OUTPUT_FIELDS];
    char names[2 * MAX_OUTPUT_FIELDS][NAME_MAX + 1]; /* The files' names, in a folder format. */
    size_t stream_count, file_count;
};

size_t field_bytes(const struct output_field *field);
/* Copies a batch of the field into rows that are to_row_bytes apart. */
void field_pack(const struct output_field *field, size_t row_count, char *to, size_t to_row_bytes);

/* Creates the single output file if name is NULL, or else a file in the output folder. Returns its
 * descriptor, or -1 after printing the reason. */
int output_create(struct output *output, const char *name);
bool output_put(struct output *output, int file, uint64_t offset, const void *bytes,
                size_t byte_count);
void output_stream(struct output *output, int file, uint64_t offset,
                   const struct output_field *fields, size_t field_count);

/* These functions create a file in the output folder. output_raw streams one field to it.
 * output_json writes a JSON object, and releases the object. */
bool output_raw(struct output *output, struct output_field field, const char *name_format, ...)
    CLI_PRINTF(3);
bool output_json(struct output *output, json_t *json, const char *name_format, ...) CLI_PRINTF(3);

/* output_description returns the description as one line of JSON, which the caller frees.
 * output_folder_description returns it as an object that also names the values' type. */
char *output_description(const struct output *output);
json_t *output_folder_description(const struct output *output);

/* Fails if the target folder holds files from an earlier save that would be loaded along with the
 * new ones. */
bool output_check_folder(const struct output *output);

/* Writes the batch that the fields point at. */
bool output_write(struct output *output, size_t row_count);
/* Closes the files, syncing them first if ok is set. Returns whether everything succeeded. */
bool output_close(struct output *output, bool ok);

#endif
