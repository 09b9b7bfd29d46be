/* Splits a source's lines into rows of fields, with CSV quoting. */
#ifndef EMBTIER_WORKLOAD_TRACE_ROWS_H
#define EMBTIER_WORKLOAD_TRACE_ROWS_H

#include "columns.h"
#include "tools/formats/source.h"

#include <csv.h>

/* The ASCII unit separator. As a separator, it leaves each line of a text file whole. */
#define NO_SEPARATOR "\x1f"

struct rows {
    const char *separator;           /* One byte, or "::". The caller may change it between rows. */
    uint64_t line;                   /* Where the row begins. */
    size_t count;                    /* Of its fields. */
    size_t filled;                   /* The same, without the empty fields at its end. */
    const char *fields[MAX_COLUMNS]; /* Unquoted, with no spaces around them. */
    bool complete;
    struct csv_parser parser;
    size_t text_bytes;
    char text[MAX_LINE_BYTES + MAX_COLUMNS + 1];
};

struct rows *rows_new(void);
void rows_free(struct rows *rows);

/* Read the next row that is not blank. Gives false at the end, or with the source failed. */
bool rows_next(struct rows *rows, struct source *source);

#endif
