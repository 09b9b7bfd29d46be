/* Turns the files of a trace into keys, in one pass and bounded memory.
 * docs/reference/tierbench.md has the rules. */
#ifndef EMBTIER_WORKLOAD_TRACE_TRACE_H
#define EMBTIER_WORKLOAD_TRACE_TRACE_H

#include "columns.h"
#include "tools/common/cli.h"

enum trace_ids { TRACE_IDS_AUTO, TRACE_IDS_DECIMAL, TRACE_IDS_HEX, TRACE_IDS_TEXT };

struct trace_options {
    struct cli_texts paths;           /* Files and folders, in order. "-" is standard input. */
    const char *path;                 /* The first of them, or NULL if there is no trace. */
    struct columns *columns;          /* With no column picked, the trace is one stream of ids. */
    const char *separator;            /* NULL to infer it from the first rows. */
    struct cli_texts list_separators; /* Each is S or COLUMN=S. */
    enum trace_ids ids;
    bool has_skip; /* If false, a title and a header are detected. */
    uint64_t skip_lines;
    bool has_padding; /* Whether ids equal to padding are dropped. */
    uint64_t padding;
};

struct trace_id {
    int64_t key;   /* Its key in the table, which keeps the table's key spaces apart. */
    int64_t value; /* The id's number, or the hash of its text. */
    size_t table;
    size_t column; /* Its position in columns->picked, or 0 if none is picked. */
};

/* Receives the next id. Returns false after printing the reason. */
typedef bool trace_consumer(void *context, const struct trace_id *id);

/* Passes each id of the trace to consume: row by row, and within a row in the order in which the
 * columns were picked. Returns false after printing the reason. */
bool trace_read(const struct trace_options *options, trace_consumer *consume, void *context);

#endif
