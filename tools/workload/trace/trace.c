/* Picks the reader for a trace by its content, and turns its ids into keys. */
#include "trace.h"

#include "reader.h"
#include "tools/common/cli.h"
#include "tools/workload/zipf.h"

bool sink_add(struct sink *sink, size_t column_position, uint64_t value)
{
    if (sink->options->has_padding && value == sink->options->padding) return true;
    const struct picked_column *column = &sink->options->columns->picked[column_position];
    /* A random-looking mask keeps user 7 apart from item 7. */
    int64_t mask = column->space == 0 ? 0 : zipf_key(column->space);
    struct trace_id id = {(int64_t)value ^ mask, (int64_t)value, column->table, column_position};
    if (++sink->id_count % 65536 == 0) cli_progress("Reading ids", sink->id_count, 0);
    return sink->consume(sink->context, &id);
}

bool trace_read(const struct trace_options *options, trace_consumer *consume, void *context)
{
    struct sink sink = {options, consume, context, 0};
    bool ok = true;
    for (size_t i = 0; ok && i < options->paths.count; i++) {
        struct source source;
        ok = source_open(&source, options->paths.items[i]);
        if (ok) ok = (npy_recognise(&source) ? npy_read : text_read)(&source, options, &sink);
        if (ok && sink.id_count == 0)
            ok = source_fail(&source, 0, "it holds no ids%s",
                             options->columns->count ? " in those columns" : "");
        source_close(&source);
    }
    return ok;
}
