/* Infers the separator of a text trace's fields from its first rows, without consuming them. */
#ifndef EMBTIER_WORKLOAD_TRACE_SEPARATOR_H
#define EMBTIER_WORKLOAD_TRACE_SEPARATOR_H

#include "reader.h"
#include "tools/formats/text/rows.h"

enum { SAMPLE_ROWS = 100 };

/* The most common number of fields among the sampled rows, and how many rows have it. */
struct vote {
    const char *separator;
    size_t fields, rows, sampled;
    size_t lengths; /* How many different numbers of fields there are. */
};

/* Returns false after printing the reason. rows is used for scratch. */
bool separator_find(const struct trace_options *options, struct source *source, struct rows *rows,
                    struct vote *vote_out);

/* Returns whether the lines have too many different lengths to be the rows of a table. */
bool separator_is_ragged(const struct source *source, struct rows *rows);

/* Returns how many of the first rows come before one that has all the picked names, or SAMPLE_ROWS
 * if none has them. rows is left with that row. */
size_t separator_find_header(const struct source *source, struct rows *rows,
                             const struct columns *columns);

#endif
