/* Buffers a file's bytes. zlib passes a file that is not gzip through unchanged. */
#include "source.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* UTF-8 takes at most 1.5 times the bytes of UTF-16, so a line and a converted chunk always fit. */
enum { CHUNK_BYTES = 2 * MAX_LINE_BYTES, BUFFER_BYTES = MAX_LINE_BYTES + 2 * CHUNK_BYTES };

bool source_fail(struct source *source, uint64_t line, const char *format, ...)
{
    char cause[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    if (!source->failed && !source->is_preview) {
        if (line > 0)
            cli_fail("%s, line %" PRIu64 ": %s", source->name, line, cause);
        else
            cli_fail("%s: %s", source->name, cause);
    }
    source->failed = true;
    return false;
}

static size_t read_raw(struct source *source, char *to, size_t capacity)
{
    int status, bytes = gzread(source->file, to, (unsigned)capacity);
    gzerror(source->file, &status);
    if (status == Z_ERRNO)
        source_fail(source, 0, "cannot read it: %s", strerror(errno));
    else if (status != Z_OK)
        source_fail(source, 0, "its gzip data is %s; copy or download it again",
                    status == Z_BUF_ERROR ? "cut short" : "damaged");
    source->ended = bytes < (int)capacity;
    return bytes > 0 ? (size_t)bytes : 0;
}

static void convert_utf16(struct source *source)
{
    char *from = source->utf16;
    size_t free_bytes = (size_t)(source->buffer + BUFFER_BYTES - source->end);
    size_t result =
        iconv(source->from_utf16, &from, &source->utf16_bytes, &source->end, &free_bytes);
    /* EINVAL means an incomplete character, which the next chunk completes. */
    if (result == (size_t)-1 && (errno != EINVAL || source->ended))
        source_fail(source, 0,
                    "it begins as UTF-16, but is cut short or damaged; save it as UTF-8");
    memmove(source->utf16, from, source->utf16_bytes);
}

static bool refill(struct source *source)
{
    if (source->ended || source->failed) return false;
    size_t kept = (size_t)(source->end - source->next);
    source->next = memmove(source->buffer, source->next, kept);
    source->end = source->next + kept;
    if (source->is_utf16) {
        source->utf16_bytes += read_raw(source, source->utf16 + source->utf16_bytes,
                                        CHUNK_BYTES - source->utf16_bytes);
        convert_utf16(source);
    } else {
        source->end += read_raw(source, source->end, CHUNK_BYTES);
    }
    return !source->failed;
}

bool source_begins_with(const struct source *source, const char *magic)
{
    return (size_t)(source->end - source->next) >= strlen(magic) &&
           memcmp(source->next, magic, strlen(magic)) == 0;
}

static bool begin_utf16(struct source *source)
{
    source->utf16 = cli_allocate(CHUNK_BYTES, 1);
    source->from_utf16 = iconv_open("UTF-8", "UTF-16");
    source->is_utf16 = (intptr_t)source->from_utf16 != -1;
    if (!source->is_utf16)
        return source_fail(source, 0, "this system cannot convert UTF-16; save it as UTF-8");
    source->utf16_bytes = (size_t)(source->end - source->next);
    memcpy(source->utf16, source->next, source->utf16_bytes);
    source->end = source->next;
    convert_utf16(source);
    return !source->failed;
}

bool source_refuse_magics(struct source *source, const char *const magics[][2], size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (source_begins_with(source, magics[i][0]))
            return source_fail(source, 0, "it is %s", magics[i][1]);
    return true;
}

static bool refuse_other_formats(struct source *source)
{
    static const char *const magics[][2] = {
        {"PK\3\4", "a zip archive (.zip, .npz or .xlsx); unpack it, or save it as text or .npy"},
        {"PAR1\x15", "Parquet, which is read only from a plain file, and not from a pipe or gzip; "
                     "name the file itself"},
        {"Obj\1", "an Avro file; save it as Parquet"},
        {"\x28\xb5\x2f\xfd", "zstd data; pipe it in: zstdcat FILE | COMMAND, with - for the file"},
        {"\3757zXZ", "xz data; pipe it in: xzcat FILE | COMMAND, with - for the file"},
        {"BZh91AY", "bzip2 data; pipe it in: bzcat FILE | COMMAND, with - for the file"}};
    /* Only its NUL tells this mark from an id such as ARROW12. */
    if (source->end - source->next > 6 && memcmp(source->next, "ARROW1", 7) == 0)
        return source_fail(source, 0, "it is an Arrow or Feather file; save it as Parquet");
    return source_refuse_magics(source, magics, COUNT_OF(magics));
}

bool source_open(struct source *source, const char *path)
{
    bool is_input = strcmp(path, "-") == 0;
    *source = (struct source){.name = is_input ? "standard input" : path};
    source->file = is_input ? gzdopen(STDIN_FILENO, "rb") : gzopen(path, "rbe");
    if (!source->file) return source_fail(source, 0, "cannot open it: %s", strerror(errno));
    source->next = source->end = source->buffer = cli_allocate(BUFFER_BYTES, 1);
    if (!refill(source)) return false;

    if (source_begins_with(source, "\xff\xfe") || source_begins_with(source, "\xfe\xff"))
        return begin_utf16(source);
    if (source_begins_with(source, "\xef\xbb\xbf")) source->next += 3;
    return refuse_other_formats(source);
}

void source_close(struct source *source)
{
    if (source->file) gzclose(source->file);
    if (source->is_utf16) iconv_close(source->from_utf16);
    free(source->utf16);
    free(source->buffer);
}

struct source source_of_bytes(const char *name, char *bytes, size_t byte_count)
{
    return (struct source){.name = name, .next = bytes, .end = bytes + byte_count, .ended = true};
}

struct source source_preview(const struct source *source)
{
    struct source preview = *source;
    preview.is_preview = preview.ended = true;
    if (!source->ended)
        while (preview.end > preview.next && preview.end[-1] != '\n' && preview.end[-1] != '\r')
            preview.end--;
    return preview;
}

bool source_peek(struct source *source, size_t bytes)
{
    while ((size_t)(source->end - source->next) < bytes)
        if (!refill(source)) return false;
    return true;
}

const char *source_take(struct source *source, size_t bytes)
{
    if (!source_peek(source, bytes)) return NULL;
    source->next += bytes;
    return source->next - bytes;
}

const char *source_take_line(struct source *source, size_t *length_out)
{
    size_t length = 0, available;
    do {
        const char *text = source->next;
        available = (size_t)(source->end - text);
        while (length < available && text[length] != '\n' && text[length] != '\r' && text[length])
            length++;
        if (length > MAX_LINE_BYTES)
            source_fail(source, source->line + 1, "it is longer than 1 MiB, the limit for a line");
        else if (length < available && text[length] == '\0')
            source_fail(source, source->line + 1,
                        "it has a NUL byte; text must be UTF-8, or UTF-16 with a byte-order mark");
        /* One more byte must be buffered, to tell CRLF from CR. */
    } while (length + 1 >= available && refill(source));
    if (source->failed || available == 0) return NULL;

    const char *line = source->next;
    bool is_crlf = length + 1 < available && line[length] == '\r' && line[length + 1] == '\n';
    source->next += length + (length < available) + is_crlf;
    source->line++;
    *length_out = length;
    return line;
}
