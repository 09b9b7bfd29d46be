/* Picks the reader for a trace by its content, and turns its ids into keys. */
#include "trace.h"

#include "reader.h"
#include "tools/common/cli.h"
#include "tools/workload/zipf.h"

uint64_t trace_column_mask(size_t column_position)
{
    return column_position == 0 ? 0 : (uint64_t)zipf_key(column_position);
}

bool sink_add(struct sink *sink, size_t column_position, uint64_t value)
{
    if (sink->options->has_padding && value == sink->options->padding) return true;
    uint64_t key = value ^ trace_column_mask(column_position);
    if (++sink->id_count % 65536 == 0) cli_progress("Reading ids", sink->id_count, 0);
    return sink->consume(sink->context, column_position, (int64_t)key);
}

bool trace_read(const struct trace_options *options, trace_consumer *consume, void *context)
{
    struct source source;
    struct sink sink = {options, consume, context, 0};
    bool ok = source_open(&source, options->path);
    if (ok) ok = (npy_recognise(&source) ? npy_read : text_read)(&source, options, &sink);
    if (ok && sink.id_count == 0)
        ok = source_fail(&source, 0, "it holds no ids%s",
                         options->columns->count ? " in those columns" : "");
    source_close(&source);
    return ok;
}
