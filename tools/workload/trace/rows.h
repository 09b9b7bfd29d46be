/* Splits a source's lines into rows of fields, with CSV quoting. */
#ifndef EMBTIER_WORKLOAD_TRACE_ROWS_H
#define EMBTIER_WORKLOAD_TRACE_ROWS_H

#include "columns.h"
#include "tools/formats/source.h"

#include <csv.h>

/* The ASCII unit separator. Text does not contain it, so as a separator it leaves each line as one
 * field. */
#define NO_SEPARATOR "\x1f"

struct rows {
    const char *separator;           /* One byte, or "::". The caller may change it between rows. */
    uint64_t line;                   /* The line on which the row begins. */
    size_t count;                    /* The number of fields. */
    size_t filled;                   /* The number of fields, excluding trailing empty ones. */
    const char *fields[MAX_COLUMNS]; /* Unquoted, with no spaces around them. */
    bool complete;
    struct csv_parser parser;
    size_t text_bytes;
    char text[MAX_LINE_BYTES + MAX_COLUMNS + 1];
};

struct rows *rows_new(void);
void rows_free(struct rows *rows);

/* Reads the next row that is not blank. Returns false at the end, or on an error, which sets
 * source->failed. */
bool rows_next(struct rows *rows, struct source *source);

#endif
