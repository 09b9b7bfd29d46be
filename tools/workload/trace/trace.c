/* Goes through the files of a trace, and picks the reader for each by its content. */
#include "reader.h"
#include "tools/formats/arrays/npy.h"
#include "tools/formats/input.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>

static void report(struct place place, bool fails, const char *format, va_list arguments)
{
    char cause[2048], where[48] = "";
    vsnprintf(cause, sizeof cause, format, arguments);
    if (place.number) snprintf(where, sizeof where, ", %s %" PRIu64, place.unit, place.number);
    if (fails)
        cli_fail("%s%s: %s", place.file, where, cause);
    else
        cli_note("%s%s: %s", place.file, where, cause);
}

bool place_fail(struct place place, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    report(place, true, format, arguments);
    va_end(arguments);
    return false;
}

void place_note(struct place place, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    report(place, false, format, arguments);
    va_end(arguments);
}

struct example example_of(const struct reader *reader, struct text text)
{
    struct example example = {.place = reader->place};
    snprintf(example.text, sizeof example.text, "%.*s", SHOWN(text));
    return example;
}

struct label stream_label(const struct stream *stream)
{
    struct label label;
    if (*stream->name)
        snprintf(label.text, sizeof label.text, "column '%.100s'", stream->name);
    else
        snprintf(label.text, sizeof label.text, "column %zu", stream->picked->index + 1);
    return label;
}

static bool read_file(struct reader *reader, const char *path)
{
    struct source source;
    bool ok = source_open(&source, path);
    reader->place = (struct place){source.name, "line", 0};
    for (size_t i = 0; i < reader->stream_count; i++)
        reader->streams[i].index = reader->streams[i].picked->index;
    if (ok)
        ok = (npy_recognise(&source)       ? npy_read
              : blocks_recognise(&source)  ? blocks_read
              : json_recognise(&source)    ? json_read
              : monitor_recognise(&source) ? monitor_read
                                           : text_read)(reader, &source);
    source_close(&source);
    return ok;
}

static bool read_files(struct reader *reader, const char *const *paths, size_t count)
{
    while (reader->files_read < count) {
        const char *const *next = paths + reader->files_read;
        size_t parquets = 0;
        while (next + parquets < paths + count && parquet_recognise(next[parquets])) parquets++;
        reader->is_untyped = false;
        if (!(parquets ? parquet_read(reader, next, parquets) : read_file(reader, *next)))
            return false;
        reader->files_read += parquets ? parquets : 1;
    }
    for (size_t i = 0; i < reader->stream_count; i++)
        if (!lists_finish(&reader->streams[i]) || !ids_finish(&reader->streams[i])) return false;
    if (!monitor_finish(reader)) return false;
    reader->place.number = 0;
    for (size_t i = 0; reader->id_count > 0 && i < reader->stream_count; i++)
        if (reader->streams[i].ids == 0)
            cli_note("%s holds no ids", stream_label(&reader->streams[i]).text);
    return reader->id_count > 0 ||
           place_fail(reader->place, "it holds no ids%s",
                      reader->options->columns->count ? " in those columns" : "");
}

bool trace_read(const struct trace_options *options, trace_consumer *consume, void *context)
{
    size_t count = options->columns->count ? options->columns->count : 1;
    struct reader reader = {.options = options,
                            .consume = consume,
                            .context = context,
                            .streams = cli_allocate(count, sizeof *reader.streams),
                            .stream_count = count};
    for (size_t i = 0; i < count; i++)
        reader.streams[i] = (struct stream){.picked = &options->columns->picked[i],
                                            .fewest_digits = SIZE_MAX,
                                            .lists = lists_new()};
    struct files files = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < options->paths.count; i++)
        ok = files_add_logs(&files, options->paths.items[i]);
    ok = ok && read_files(&reader, (const char *const *)files.paths, files.count);
    files_free(&files);
    for (size_t i = 0; i < count; i++) lists_free(reader.streams[i].lists);
    free(reader.streams);
    return ok;
}
