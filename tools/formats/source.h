/* A buffered reader of bytes and lines, from a file or standard input. It decodes gzip and UTF-16
 * transparently. */
#ifndef EMBTIER_FORMATS_SOURCE_H
#define EMBTIER_FORMATS_SOURCE_H

#include "tools/common/cli.h"

#include <iconv.h>
#include <zlib.h>

enum { MAX_LINE_BYTES = 1 << 20 };

struct source {
    const char *name;
    char *buffer;
    char *next, *end; /* The buffered bytes that are not yet consumed. */
    uint64_t line;    /* The number of the last line taken. */
    bool ended;       /* No bytes follow those in the buffer. */
    bool failed;
    bool is_preview;
    bool is_utf16;
    gzFile file;
    iconv_t from_utf16;
    char *utf16; /* Bytes that wait to be converted. */
    size_t utf16_bytes;
};

/* Opens path, or standard input for "-". Close the source even if this fails. */
bool source_open(struct source *source, const char *path);
void source_close(struct source *source);

/* Returns a source over bytes in memory. Do not close it. */
struct source source_of_bytes(const char *name, char *bytes, size_t byte_count);

/* Returns a source over the complete lines already buffered, for looking ahead in a pipe. It
 * consumes nothing from the original, and its failures are silent. Do not close it. */
struct source source_preview(const struct source *source);

/* Consumes that many bytes, at most MAX_LINE_BYTES. Returns them, valid until the next read, or
 * NULL if there are too few. */
const char *source_take(struct source *source, size_t bytes);
/* Returns whether that many bytes are available. If so, they start at source->next. */
bool source_peek(struct source *source, size_t bytes);

/* Returns whether the buffered bytes start with magic. */
bool source_begins_with(const struct source *source, const char *magic);

/* Fails if the bytes start with any magics[i][0], and reports that the file is magics[i][1]. */
bool source_refuse_magics(struct source *source, const char *const magics[][2], size_t count);
/* Consumes a line and returns it without its LF, CRLF or CR. Returns NULL at the end, or on an
 * error, which sets failed. */
const char *source_take_line(struct source *source, size_t *length_out);

/* Reports the source's first failure, with its name and, unless it is 0, the line. Returns
 * false. */
bool source_fail(struct source *source, uint64_t line, const char *format, ...) CLI_PRINTF(3);

#endif
