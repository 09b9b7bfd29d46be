/* Turns a trace file into keys, in one pass and bounded memory. docs/reference/tierbench.md has the
 * rules. */
#ifndef EMBTIER_WORKLOAD_TRACE_TRACE_H
#define EMBTIER_WORKLOAD_TRACE_TRACE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum trace_ids { TRACE_IDS_AUTO, TRACE_IDS_DECIMAL, TRACE_IDS_HEX, TRACE_IDS_TEXT };

struct trace_options {
    const char *path;        /* "-" is standard input. */
    struct columns *columns; /* With no column picked, the file is one stream of ids. */
    const char *separator;   /* NULL to infer it from the first rows. */
    enum trace_ids ids;
    bool has_skip; /* If false, a title and a header are detected. */
    uint64_t skip_lines;
    bool has_padding; /* Whether ids equal to padding are dropped. */
    uint64_t padding;
};

/* Returns a column's random-looking mask. A key is its value XOR the mask, which keeps user 7 apart
 * from item 7. */
uint64_t trace_column_mask(size_t column_position);

/* Receives the next key and its column's position in --columns. Returns false after printing the
 * reason. */
typedef bool trace_consumer(void *context, size_t column_position, int64_t key);

/* Passes each key of the trace to consume. Returns false after printing the reason. */
bool trace_read(const struct trace_options *options, trace_consumer *consume, void *context);

#endif
