/* The value of --columns: a list of names, numbers from 1, and ranges of numbers. */
#ifndef EMBTIER_WORKLOAD_TRACE_COLUMNS_H
#define EMBTIER_WORKLOAD_TRACE_COLUMNS_H

#include <stdbool.h>
#include <stddef.h>

enum { MAX_COLUMNS = 4096, MAX_COLUMN_LIST_BYTES = 65536 };

struct columns {
    size_t count;
    bool has_names;
    struct picked_column {
        const char *name; /* NULL if it was picked by number. */
        size_t index;     /* Counts from 0. For a name, it is set once the header is found. */
    } picked[MAX_COLUMNS];
    char list[MAX_COLUMN_LIST_BYTES]; /* Holds the names. */
};

/* Parses a list into a zeroed struct. Exits on a usage error. */
void columns_parse(struct columns *columns, const char *list);

#endif
