/* The reader of each trace format, and the sink that receives their ids. A function that returns
 * false has printed the reason. */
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

/* Emits one id. column_position is the column's position in --columns, so the file's own order does
 * not affect the keys. */
bool sink_add(struct sink *sink, size_t column_position, uint64_t value);

bool npy_read(struct source *source, const struct trace_options *options, struct sink *sink);
bool text_read(struct source *source, const struct trace_options *options, struct sink *sink);

#endif
