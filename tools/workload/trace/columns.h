/* The columns of a trace that hold ids, and the table that each of them feeds. A column is picked
 * by its name, or by its number from 1. All functions exit on a usage error. */
#ifndef EMBTIER_WORKLOAD_TRACE_COLUMNS_H
#define EMBTIER_WORKLOAD_TRACE_COLUMNS_H

#include <embtier.h>
#include <stdbool.h>
#include <stddef.h>

enum { MAX_COLUMNS = 4096, MAX_COLUMN_LIST_BYTES = 65536 };

/* A zeroed struct picks no column. */
struct columns {
    size_t count;
    bool has_names;
    struct picked_column {
        const char *name; /* NULL if it was picked by number. */
        size_t index;     /* That number, counting from 0. */
        size_t table;
        size_t space; /* Equal ids are one key if their columns have the same table and space. */
        embtier_key_type key_type;
        bool is_implied; /* Its table names no columns, and so reads the one of its own name. */
    } picked[MAX_COLUMNS];
    size_t name_bytes;
    char names[MAX_COLUMN_LIST_BYTES];
};

/* Adds a column to a table: a name, which is copied, a number, or a range such as 15-40. All the
 * columns that are added to one table share its keys, and a column may feed several tables. */
void columns_add(struct columns *columns, const char *item, size_t table,
                 embtier_key_type key_type);

/* Parses --columns, whose columns all feed table 0. Each has a key space of its own, unless it is
 * joined to others with '+'. */
void columns_parse(struct columns *columns, const char *list);

#endif
