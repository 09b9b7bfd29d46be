/* Feeds libcsv a line at a time, so that each row knows its line and none grows without bound. */
#include "rows.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct rows *rows_new(size_t max_fields)
{
    struct rows *rows = cli_allocate(1, sizeof *rows + MAX_LINE_BYTES + max_fields + 4);
    rows->fields = cli_allocate(max_fields, sizeof *rows->fields);
    rows->max_fields = max_fields;
    csv_init(&rows->parser, 0);
    return rows;
}

void rows_free(struct rows *rows)
{
    csv_free(&rows->parser);
    free(rows->fields);
    free(rows);
}

static void on_field(void *field, size_t length, void *context)
{
    struct rows *rows = context;
    const char *text = field;
    /* Skip the extra spaces that align columns. */
    if (length == 0 && rows->separator[0] == ' ') return;
    if (rows->count++ >= rows->max_fields) return;
    while (!rows->keeps_spaces && length > 0 && text[length - 1] == ' ') length--;
    for (; !rows->keeps_spaces && length > 0 && *text == ' '; length--) text++;

    char *copy = rows->text + rows->text_bytes;
    if (length > 0) {
        memcpy(copy, text, length);
        rows->filled = rows->count;
    }
    copy[length] = '\0';
    rows->fields[rows->count - 1] = copy;
    rows->text_bytes += length + 1;
}

static void on_row_end(int terminator, void *context)
{
    (void)terminator;
    ((struct rows *)context)->complete = true;
}

static int is_never_space(unsigned char byte)
{
    (void)byte;
    return 0;
}

static void begin_row(struct rows *rows, bool has_quoting)
{
    csv_set_opts(&rows->parser, CSV_STRICT);
    csv_fini(&rows->parser, NULL, NULL, NULL);
    csv_set_opts(&rows->parser, CSV_STRICT | CSV_REPALL_NL);
    csv_set_space_func(&rows->parser, rows->keeps_spaces ? is_never_space : NULL);
    csv_set_quote(&rows->parser, has_quoting ? '"' : '\0');
    csv_set_delim(&rows->parser, rows->separator[1] ? NO_SEPARATOR[0] : rows->separator[0]);
    rows->count = rows->filled = rows->text_bytes = 0;
    rows->complete = false;
}

static bool feed(struct rows *rows, const char *text, size_t length)
{
    return csv_parse(&rows->parser, text, length, on_field, on_row_end, rows) == length;
}

/* Within quotes, Spark puts a backslash before each quote and backslash, and R before each quote.
 */
static bool feed_unescaping(struct rows *rows, const char *line, size_t length)
{
    bool ok = true, is_quoted = false;
    for (const char *at = line, *end = line + length; ok && at < end; at++) {
        if (is_quoted && *at == '\\' && at + 1 < end && (at[1] == '"' || at[1] == '\\'))
            ok = *++at != '"' || feed(rows, at, 1);
        else
            is_quoted ^= *at == '"';
        ok = ok && feed(rows, at, 1);
    }
    return ok;
}

/* Feeds the line break that the source has just consumed, which a quoted field keeps as it is. */
static bool feed_break(struct rows *rows, const struct source *source, const char *line_end)
{
    rows->lacks_newline = line_end == source->next;
    if (rows->lacks_newline) return feed(rows, "\n", 1);
    return feed(rows, line_end, 1) &&
           (rows->complete || feed(rows, line_end + 1, (size_t)(source->next - line_end - 1)));
}

static bool feed_line(struct rows *rows, const struct source *source, const char *line,
                      size_t length)
{
    /* libcsv takes only one-byte separators, so "::" is replaced with one. */
    const char *end = line + length;
    for (const char *at; rows->separator[1] && (at = memmem(line, (size_t)(end - line), "::", 2));
         line = at + 2)
        if (!feed(rows, line, (size_t)(at - line)) || !feed(rows, NO_SEPARATOR, 1)) return false;
    return feed(rows, line, (size_t)(end - line)) && feed_break(rows, source, end);
}

/* Splits a line whose quotes and spaces are ordinary characters, which is much faster than libcsv.
 */
static void split_plainly(struct rows *rows, const struct source *source, const char *line,
                          size_t length)
{
    char *at = memcpy(rows->text, line, length), *end = at + length;
    *end = rows->separator[0];
    rows->count = rows->filled = 0;
    for (char *stop; at <= end; at = stop + 1) {
        stop = memchr(at, rows->separator[0], (size_t)(end + 1 - at));
        *stop = '\0';
        if (rows->count++ < rows->max_fields) rows->fields[rows->count - 1] = at;
        if (stop > at) rows->filled = rows->count;
    }
    rows->text_bytes = length + 1;
    rows->lacks_newline = line + length == source->next;
    rows->complete = true;
}

static size_t count_fields(const char *line, size_t length, const char *separator)
{
    size_t count = 1, step = strlen(separator);
    for (const char *end = line + length;
         (line = memmem(line, (size_t)(end - line), separator, step)); line += step)
        count++;
    return count;
}

static bool split_first_line(struct rows *rows, const struct source *source, const char *line,
                             size_t length)
{
    size_t usual_count = rows->count;
    rows->has_stray_quote = false;
    if (rows->keeps_spaces && !memchr(line, '"', length)) {
        split_plainly(rows, source, line, length);
        return true;
    }
    begin_row(rows, true);
    bool ok = feed_line(rows, source, line, length);
    if (rows->is_strict_table && (!ok || !rows->complete) && memmem(line, length, "\\\"", 2)) {
        begin_row(rows, true);
        if (feed_unescaping(rows, line, length) && feed_break(rows, source, line + length) &&
            rows->complete)
            return true;
        begin_row(rows, true);
        ok = feed_line(rows, source, line, length);
    }
    /* Logs and TSV often have no quoting. Then a quote as in 5" is an ordinary character, and so is
     * one that is left open in a line that has all its fields. */
    bool is_stray = rows->is_strict_table && !rows->complete && rows->separator[0] == '\t' &&
                    !memmem(line, length, "\t\"", 2) &&
                    count_fields(line, length, "\t") >= (usual_count > 2 ? usual_count : 2) &&
                    (usual_count > 0 || line[1] == '\t');
    if (ok && !is_stray) return true;
    rows->has_stray_quote = true;
    begin_row(rows, false);
    return feed_line(rows, source, line, length);
}

static bool read_row(struct rows *rows, struct source *source)
{
    size_t length;
    const char *line = source_take_line(source, &length);
    if (!line) return false;
    if (rows->skips_marks && length >= 3 && memcmp(line, "\xef\xbb\xbf", 3) == 0)
        line += 3, length -= 3;
    rows->line = source->line;
    rows->begins_with_quote = length > 0 && *line == '"';
    rows->begins_with_string = rows->begins_with_quote && line[length - 1] != '"';
    if (!split_first_line(rows, source, line, length))
        return source_fail(source, rows->line, "out of memory");
    size_t first_fields = rows->complete ? 0 : count_fields(line, length, rows->separator);
    for (size_t row_bytes = length; !rows->complete;) {
        line = source_take_line(source, &length);
        row_bytes += length + 2;
        if (!line || row_bytes > MAX_LINE_BYTES || !feed_line(rows, source, line, length))
            return source_fail(source, rows->line,
                               "a quote opens here and is not closed within 1 MiB, at the end of "
                               "a field; close or remove it");
    }
    /* Stray quotes may have joined two rows. Comma and semicolon files are exempt, because their
     * writers quote properly and those characters are common in text. So is a lone list, which
     * NumPy wraps. */
    bool is_list = rows->count == 1 && memchr(rows->text, '[', rows->text_bytes);
    if (first_fields == rows->count && first_fields && !is_list &&
        !strchr(",;", rows->separator[0]) &&
        count_fields(line, length, rows->separator) == rows->count)
        return source_fail(source, rows->line,
                           "a quote opens here and closes in line %" PRIu64
                           ", but both look like whole rows; remove the quotes",
                           source->line);
    if (rows->count > rows->max_fields)
        return source_fail(source, rows->line, "it has %zu fields, and the limit is %zu",
                           rows->count, rows->max_fields);
    return true;
}

bool rows_next(struct rows *rows, struct source *source)
{
    while (read_row(rows, source))
        if (rows->filled > 1 ||
            (rows->keeps_empty_string && rows->count == 1 && rows->begins_with_quote) ||
            (rows->filled == 1 && text_bytes(text_trim(rows_cell(rows, 0))) > 0))
            return true;
    return false;
}
