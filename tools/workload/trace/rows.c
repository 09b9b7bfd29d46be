/* Feeds libcsv a line at a time, so that each row knows its line and none grows without bound. */
#include "rows.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct rows *rows_new(void)
{
    struct rows *rows = cli_allocate(1, sizeof *rows);
    csv_init(&rows->parser, 0);
    return rows;
}

void rows_free(struct rows *rows)
{
    csv_free(&rows->parser);
    free(rows);
}

static void on_field(void *field, size_t length, void *context)
{
    struct rows *rows = context;
    const char *text = field;
    /* Skip the extra spaces that align columns. */
    if (length == 0 && rows->separator[0] == ' ') return;
    if (rows->count++ >= MAX_COLUMNS) return;
    while (length > 0 && text[length - 1] == ' ') length--;
    for (; length > 0 && *text == ' '; length--) text++;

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

static void begin_row(struct rows *rows, bool has_quoting)
{
    csv_set_opts(&rows->parser, CSV_STRICT);
    csv_fini(&rows->parser, NULL, NULL, NULL);
    csv_set_opts(&rows->parser, CSV_STRICT | CSV_REPALL_NL);
    csv_set_quote(&rows->parser, has_quoting ? '"' : '\0');
    csv_set_delim(&rows->parser, rows->separator[1] ? NO_SEPARATOR[0] : rows->separator[0]);
    rows->count = rows->filled = rows->text_bytes = 0;
    rows->complete = false;
}

static bool feed(struct rows *rows, const char *text, size_t length)
{
    return csv_parse(&rows->parser, text, length, on_field, on_row_end, rows) == length;
}

static bool feed_line(struct rows *rows, const char *line, size_t length)
{
    /* libcsv takes only one-byte separators, so "::" is replaced with one. */
    for (const char *at; rows->separator[1] && (at = memmem(line, length, "::", 2));) {
        size_t before = (size_t)(at - line);
        if (!feed(rows, line, before) || !feed(rows, NO_SEPARATOR, 1)) return false;
        line += before + 2;
        length -= before + 2;
    }
    return feed(rows, line, length) && feed(rows, "\n", 1);
}

static size_t count_fields(const char *line, size_t length, const char *separator)
{
    size_t count = 1, step = strlen(separator);
    for (const char *end = line + length;
         (line = memmem(line, (size_t)(end - line), separator, step)); line += step)
        count++;
    return count;
}

static bool read_row(struct rows *rows, struct source *source)
{
    size_t length;
    const char *line = source_take_line(source, &length);
    if (!line) return false;
    rows->line = source->line;
    begin_row(rows, true);
    if (!feed_line(rows, line, length)) {
        /* Logs often have no quoting. Parse again, with a quote as in 5" taken as an ordinary
         * character. */
        begin_row(rows, false);
        if (!feed_line(rows, line, length)) return source_fail(source, rows->line, "out of memory");
    }
    size_t first_fields = rows->complete ? 0 : count_fields(line, length, rows->separator);
    for (size_t row_bytes = length; !rows->complete;) {
        line = source_take_line(source, &length);
        row_bytes += length + 1;
        if (!line || row_bytes > MAX_LINE_BYTES || !feed_line(rows, line, length))
            return source_fail(source, rows->line,
                               "a quote opens here and is not closed within 1 MiB, at the end of "
                               "a field; close or remove it");
    }
    /* Stray quotes may have joined two rows. Comma and semicolon files are exempt, because their
     * writers quote properly and those characters are common in text. */
    if (first_fields == rows->count && first_fields && !strchr(",;", rows->separator[0]) &&
        count_fields(line, length, rows->separator) == rows->count)
        return source_fail(source, rows->line,
                           "a quote opens here and closes in line %" PRIu64
                           ", but both look like whole rows; remove the quotes",
                           source->line);
    if (rows->count > MAX_COLUMNS)
        return source_fail(source, rows->line, "it has %zu fields, and the limit is %d",
                           rows->count, MAX_COLUMNS);
    return true;
}

bool rows_next(struct rows *rows, struct source *source)
{
    while (read_row(rows, source))
        if (rows->filled > 0) return true;
    return false;
}
