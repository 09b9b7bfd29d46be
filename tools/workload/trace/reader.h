/* The reader of each trace format, and where they put ids. Each gives false after saying why. */
#ifndef EMBTIER_WORKLOAD_TRACE_READER_H
#define EMBTIER_WORKLOAD_TRACE_READER_H

#include "columns.h"
#include "tools/formats/npy.h"
#include "tools/formats/source.h"
#include "trace.h"

struct sink {
    const struct trace_options *options;
    trace_consumer *consume;
    void *context;
    uint64_t id_count;
};

/* column_position is the column's place in --columns, so the file's own order does not matter. */
bool sink_add(struct sink *sink, size_t column_position, uint64_t value);

bool npy_read(struct source *source, const struct trace_options *options, struct sink *sink);
bool text_read(struct source *source, const struct trace_options *options, struct sink *sink);

#endif
