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
    struct columns *columns; /* None picked: the file is one stream of ids. */
    const char *separator;   /* NULL: see what the first rows agree on. */
    enum trace_ids ids;
    bool has_skip; /* If not set, a title and a header are recognised. */
    uint64_t skip_lines;
    bool has_padding; /* Whether ids of that value are left out. */
    uint64_t padding;
};

/* A key is a value XOR this random-looking mask, which keeps user 7 apart from item 7. */
uint64_t trace_column_mask(size_t column_position);

/* Takes the next key, from that place in --columns. Gives false after saying why. */
typedef bool trace_consumer(void *context, size_t column_position, int64_t key);

/* Give each of the trace's keys to take. Gives false after saying why. */
bool trace_read(const struct trace_options *options, trace_consumer *consume, void *context);

#endif
