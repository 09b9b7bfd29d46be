/* Reads the ids of a text trace: one a line, or picked columns of CSV, TSV and the like. */
#include "layout.h"
#include "number.h"
#include "reader.h"

#include <embtier.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* In a column with this many numbers per word, the words are taken for damage, NaNs or a second
 * header, not for ids. */
enum { NUMBERS_PER_STRAY = 100 };

/* What a picked column has held so far. */
struct column_stats {
    size_t index;
    uint64_t numbers, words;
    bool has_hashes;
    uint64_t first_word_line;
    char first_word[44];
};

struct text_reader {
    struct source *source;
    const struct trace_options *options;
    struct rows *rows, *ahead;
    struct layout layout;
    struct column_stats *column_stats;
    size_t column_count;
};

static bool check_stray_words(struct source *source, const struct column_stats *stats)
{
    if (stats->words == 0 || stats->numbers / stats->words < NUMBERS_PER_STRAY) return true;
    return source_fail(source, stats->first_word_line,
                       "'%s' is not a whole number, unlike the other ids in column %zu; fix the "
                       "line, or add --ids text",
                       stats->first_word, stats->index + 1);
}

static uint64_t hash_field(const char *field)
{
    return (uint64_t)embtier_hash_text(field, strlen(field));
}

static bool read_any_id(struct text_reader *reader, struct column_stats *stats, uint64_t *value_out)
{
    const char *field = reader->rows->fields[stats->index];
    if (number_parse(field, value_out)) {
        stats->numbers++;
        return true;
    }
    *value_out = hash_field(field);
    /* Hex hashes without zero padding can be short, so accept any hex once the column has had a
     * hash. */
    uint64_t hex;
    if (number_is_hash(field) || (stats->has_hashes && number_parse_hex(field, &hex))) {
        stats->has_hashes = true;
        stats->numbers++;
        return true;
    }
    if (number_is_rounded(field))
        return source_fail(reader->source, reader->rows->line,
                           "'%.40s' in column %zu has an exponent, so ids may have lost digits; "
                           "save them as whole numbers, or add --ids text",
                           field, stats->index + 1);
    if (stats->words++ == 0) {
        stats->first_word_line = reader->rows->line;
        snprintf(stats->first_word, sizeof stats->first_word, "%.40s", field);
    }
    return check_stray_words(reader->source, stats);
}

static bool read_id(struct text_reader *reader, struct column_stats *stats, uint64_t *value_out)
{
    const char *field = reader->rows->fields[stats->index];
    enum trace_ids ids = reader->options->ids;
    if (ids == TRACE_IDS_AUTO) return read_any_id(reader, stats, value_out);
    if (ids == TRACE_IDS_TEXT) {
        *value_out = hash_field(field);
        return true;
    }
    if ((ids == TRACE_IDS_HEX ? number_parse_hex : number_parse_decimal)(field, value_out))
        return true;
    return source_fail(reader->source, reader->rows->line,
                       "'%.40s' in column %zu is not a %s number of at most 64 bits; fix the "
                       "line, or use --ids text",
                       field, stats->index + 1, ids == TRACE_IDS_HEX ? "hex" : "decimal");
}

/* Rejects a line with several fields. It would be hashed as one text id, and nearly every id would
 * be distinct. */
static bool check_is_one_id(const struct text_reader *reader)
{
    const char *line = reader->rows->fields[0];
    uint64_t value;
    char first[24] = "";
    bool numbers_apart =
        strchr(line, ' ') && sscanf(line, "%23s", first) == 1 && number_parse(first, &value);
    if (!strpbrk(line, ",;|\t") && !strstr(line, "::") && !numbers_apart) return true;
    return source_fail(reader->source, reader->rows->line,
                       "'%.60s' has several fields; pick the ids with --columns, or add --ids "
                       "text if each line is one id",
                       line);
}

static bool check_row(const struct text_reader *reader)
{
    const struct rows *rows = reader->rows;
    if (rows->count < reader->layout.min_fields || rows->filled > reader->layout.max_fields)
        return source_fail(reader->source, rows->line,
                           "it has %zu field%s where the table has %zu; fix or remove the line",
                           rows->count, rows->count == 1 ? "" : "s", reader->layout.max_fields);
    bool is_one_stream = reader->options->columns->count == 0;
    return !is_one_stream || reader->options->ids == TRACE_IDS_TEXT || check_is_one_id(reader);
}

static bool read_row(struct text_reader *reader, struct sink *sink)
{
    const struct rows *rows = reader->rows;
    if (!check_row(reader)) return false;
    for (size_t i = 0; i < reader->column_count; i++) {
        struct column_stats *stats = &reader->column_stats[i];
        uint64_t value;
        if (stats->index >= reader->layout.max_fields)
            return source_fail(reader->source, rows->line,
                               "there is no column %zu, for the table has %zu; check --columns, "
                               "or give --separator",
                               stats->index + 1, reader->layout.max_fields);
        if (stats->index >= rows->count || !rows->fields[stats->index][0]) continue;
        if (!read_id(reader, stats, &value) || !sink_add(sink, i, value)) return false;
    }
    return true;
}

/* Returns whether the row starts with a label such as "Total", as a spreadsheet's row of sums
 * does. */
static bool is_labelled_total(const struct text_reader *reader)
{
    static const char *const labels[] = {"total", "totals", "grand total", "sum"};
    if (reader->layout.max_fields == 1) return false;
    const char *const *field = reader->rows->fields;
    while (!**field) field++;
    size_t length = strlen(*field);
    length -= (*field)[length - 1] == ':';
    for (size_t i = 0; i < COUNT_OF(labels); i++)
        if (strlen(labels[i]) == length && strncasecmp(*field, labels[i], length) == 0) return true;
    return false;
}

/* Reads the data rows. A row of totals is dropped only if it is last; elsewhere its label is an
 * ordinary word. */
static bool read_body(struct text_reader *reader, struct sink *sink)
{
    struct source *source = reader->source;
    reader->ahead->separator = reader->rows->separator;
    while (rows_next(reader->rows, source)) {
        while (is_labelled_total(reader)) {
            struct rows *labelled = reader->rows;
            if (!rows_next(reader->ahead, source)) {
                if (source->failed) return false;
                cli_note("%s, line %" PRIu64 ": left out, as a row of totals", source->name,
                         labelled->line);
                return true;
            }
            if (!read_row(reader, sink)) return false;
            reader->rows = reader->ahead;
            reader->ahead = labelled;
        }
        if (!read_row(reader, sink)) return false;
    }
    return !source->failed;
}

static bool read_rows(struct text_reader *reader, struct sink *sink)
{
    struct source *source = reader->source;
    const struct columns *columns = reader->options->columns;
    if (!layout_find(source, reader->rows, reader->options, &reader->layout)) return false;
    for (size_t i = 0; i < columns->count; i++)
        reader->column_stats[i].index = columns->picked[i].index;

    if (!read_body(reader, sink)) return false;

    for (size_t i = 0; i < reader->column_count; i++) {
        const struct column_stats *stats = &reader->column_stats[i];
        if (!check_stray_words(source, stats)) return false;
        if (stats->words > 0 && stats->words < stats->numbers)
            cli_note("%s, line %" PRIu64 ": '%s' is read as a text id, though most of column %zu "
                     "is numbers; if that is right, add --ids text",
                     source->name, stats->first_word_line, stats->first_word, stats->index + 1);
    }
    return true;
}

bool text_read(struct source *source, const struct trace_options *options, struct sink *sink)
{
    size_t column_count = options->columns->count ? options->columns->count : 1;
    struct text_reader reader = {.source = source,
                                 .options = options,
                                 .rows = rows_new(MAX_COLUMNS),
                                 .ahead = rows_new(MAX_COLUMNS),
                                 .column_stats =
                                     cli_allocate(column_count, sizeof(struct column_stats)),
                                 .column_count = column_count};
    bool ok = read_rows(&reader, sink);
    rows_free(reader.rows);
    rows_free(reader.ahead);
    free(reader.column_stats);
    return ok;
}
