/* Splits a source's lines into rows of fields, with CSV quoting. */
#ifndef EMBTIER_FORMATS_ROWS_H
#define EMBTIER_FORMATS_ROWS_H

#include "text.h"
#include "tools/formats/source.h"

#include <csv.h>

/* The ASCII unit separator. Text does not contain it, so as a separator it leaves each line as one
 * field. */
#define NO_SEPARATOR "\x1f"

struct rows {
    /* The caller may change these five between rows. */
    const char *separator; /* One byte, or "::". */
    bool keeps_spaces;     /* Whether spaces around a field are part of it. */
    /* All rows have the same number of fields, which shows whether a quote opens a field. */
    bool is_strict_table;
    bool keeps_empty_string; /* A line that is only "" is a row, and is not blank. */
    bool skips_marks; /* A line may begin with the byte-order mark of a file that was appended. */

    uint64_t line;       /* The line on which the row begins. */
    size_t count;        /* The number of fields. */
    size_t filled;       /* The number of fields, excluding trailing empty ones. */
    const char **fields; /* They are unquoted, and follow one another in text. */
    bool begins_with_quote, lacks_newline;
    bool begins_with_string; /* The first field is quoted, and the last is not. */
    bool has_stray_quote;    /* Its quotes enclose no fields, and were read as other characters. */

    size_t max_fields;
    bool complete;
    struct csv_parser parser;
    size_t text_bytes;
    char text[];
};

static inline struct text rows_cell(const struct rows *rows, size_t index)
{
    const char *next =
        index + 1 < rows->count ? rows->fields[index + 1] : rows->text + rows->text_bytes;
    return (struct text){rows->fields[index], next - 1};
}

/* A row with more than max_fields is an error. */
struct rows *rows_new(size_t max_fields);
void rows_free(struct rows *rows);

/* Reads the next row that is not blank. Returns false at the end, or on an error, which sets
 * source->failed. */
bool rows_next(struct rows *rows, struct source *source);

#endif
