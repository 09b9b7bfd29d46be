/* Picks the reader for a trace by its content, and spools the keys. */
#include "trace.h"

#include "cli.h"
#include "reader.h"
#include "zipf.h"

#include <errno.h>
#include <string.h>

static bool fail_spool(void)
{
    cli_fail("cannot write the trace's keys (8 B an id): %s; name another place with --dir",
             strerror(errno));
    return false;
}

bool sink_add(struct sink *sink, size_t column_position, uint64_t value)
{
    /* A random-looking mask for each column keeps user 7 apart from item 7. */
    uint64_t key = column_position == 0 ? value : value ^ (uint64_t)zipf_key(column_position);
    if (fwrite_unlocked(&key, sizeof key, 1, sink->spool) != 1) return fail_spool();
    if (++sink->id_count % 65536 == 0) cli_progress("Reading ids", sink->id_count, 0);
    return true;
}

bool trace_read(const struct trace_options *options, FILE *spool, uint64_t *id_count_out)
{
    struct source source;
    struct sink sink = {.spool = spool};
    bool ok = source_open(&source, options->path);
    if (ok) ok = (npy_recognise(&source) ? npy_read : text_read)(&source, options, &sink);
    if (ok && sink.id_count == 0)
        ok = source_fail(&source, 0, "it holds no ids%s",
                         options->columns->count ? " in those columns" : "");
    if (ok && fflush(spool) != 0) ok = fail_spool();
    source_close(&source);
    *id_count_out = sink.id_count;
    return ok;
}
