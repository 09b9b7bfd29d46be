/* Bytes and lines, from a file or standard input, through gzip and UTF-16. */
#ifndef EMBTIER_FORMATS_SOURCE_H
#define EMBTIER_FORMATS_SOURCE_H

#include "tools/common/cli.h"

#include <iconv.h>
#include <zlib.h>

enum { MAX_LINE_BYTES = 1 << 20 };

struct source {
    const char *name;
    char *buffer;
    char *next, *end; /* The bytes in the buffer that are not yet taken. */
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

/* Close the source even if this fails. */
bool source_open(struct source *source, const char *path);
void source_close(struct source *source);

/* A source over bytes that are already in memory. Do not close it. */
struct source source_of_bytes(const char *name, char *bytes, size_t byte_count);

/* A source over the whole lines that are already in the buffer. Reading it takes nothing from the
 * real one, which a pipe could not give back, and its failures are silent. Do not close it. */
struct source source_preview(const struct source *source);

/* Take that many bytes, at most MAX_LINE_BYTES, or give NULL. They last until the next take. */
const char *source_take(struct source *source, size_t bytes);
/* Whether that many bytes can be had. They are then at next. */
bool source_peek(struct source *source, size_t bytes);

/* Whether the bytes in the buffer begin so. */
bool source_begins_with(const struct source *source, const char *magic);

/* Fail if they begin with one of these marks, each of which is beside what the file then is. */
bool source_refuse_magics(struct source *source, const char *const magics[][2], size_t count);
/* Take a line without its LF, CRLF or CR. Gives NULL at the end, or with failed set. */
const char *source_take_line(struct source *source, size_t *length_out);

/* Report the source's first failure, with its name and the line unless that is 0. Gives false. */
bool source_fail(struct source *source, uint64_t line, const char *format, ...) CLI_PRINTF(3);

#endif
