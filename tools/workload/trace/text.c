/* Reads the cells of a text trace: one a line, or picked columns of CSV, TSV and the like. */
#include "layout.h"
#include "number.h"
#include "pieces.h"

#include <inttypes.h>
#include <strings.h>

struct text_file {
    struct reader *reader;
    struct source *source;
    struct rows *rows, *ahead;
    struct layout layout;
};

/* With no column picked, rejects a line that may be a row of several fields. */
static bool check_is_one_cell(const struct text_file *file)
{
    const struct trace_options *options = file->reader->options;
    const char *line = file->rows->fields[0], *space = strchr(line, ' ');
    uint64_t value;
    bool numbers_apart = space && number_parse((struct text){line, space}, &value);
    if ((!strpbrk(line, ",;|\t\001") && !strstr(line, "::") && !numbers_apart) ||
        options->ids == TRACE_IDS_TEXT || options->list_separators.count > 0 ||
        brackets_enclose(text_of(line)) || (file->rows->begins_with_quote && *line != '"') ||
        (file->layout.has_ragged_lines && pieces_of(text_of(line)).looks_like_list))
        return true;
    return place_fail(
        file->reader->place,
        "'%.60s' has several fields; pick the ids with --columns, or add --list-separator "
        "if each line is a list of ids, or --ids text if it is one id",
        line);
}

static bool read_row(struct text_file *file)
{
    struct reader *reader = file->reader;
    struct rows *rows = file->rows;
    struct layout *layout = &file->layout;
    const struct columns *columns = reader->options->columns;
    reader->place.number = rows->line;
    if (layout_is_filler(layout, rows)) return true;
    /* In a lone column of words, the header's word may well be an id. */
    if (layout_is_heading(layout, rows) &&
        (layout->max_fields > 1 || reader->streams->plain_words == 0)) {
        bool is_header = *reader->streams->name &&
                         rows->filled + layout->unnamed == layout->min_fields && rows->filled > 1;
        layout->header_line = rows->line;
        return !is_header || layout_take_header(reader, rows, layout);
    }
    bool fits = rows->count >= layout->min_fields && rows->filled <= layout->max_fields;
    /* A later part may have more or fewer columns. */
    if (!fits && columns->has_names &&
        !names_lack(columns, (struct names){rows->fields, rows->count}))
        return layout_take_header(reader, rows, layout);
    if (!fits)
        return place_fail(reader->place,
                          "it has %zu field%s where the table has %zu; fix or remove the line",
                          rows->count, rows->count == 1 ? "" : "s", layout->max_fields);
    if (columns->count == 0 && !check_is_one_cell(file)) return false;
    for (struct stream *at = reader->streams; at < reader->streams + reader->stream_count; at++) {
        if (at->index >= layout->max_fields)
            return place_fail(reader->place,
                              "there is no column %zu, for the table has %zu; check --columns, or "
                              "give --separator",
                              at->index + 1, layout->max_fields);
        if (at->index < rows->count && !lists_add_cell(reader, at, rows_cell(rows, at->index)))
            return false;
    }
    return true;
}

/* Returns whether the row starts with a label such as "Total", as a spreadsheet's row of sums
 * does. */
static bool is_labelled_total(const struct text_file *file)
{
    static const char *const labels[] = {"total", "totals", "grand total", "sum"};
    if (file->layout.max_fields == 1) return false;
    const char *const *field = file->rows->fields;
    while (!**field) field++;
    size_t length = strlen(*field);
    length -= (*field)[length - 1] == ':';
    for (size_t i = 0; i < COUNT_OF(labels); i++)
        if (strlen(labels[i]) == length && strncasecmp(*field, labels[i], length) == 0) return true;
    return false;
}

/* Reads the data rows. A row of totals is dropped only if it is last; elsewhere its label is an
 * ordinary word. */
static bool read_body(struct text_file *file)
{
    struct source *source = file->source;
    file->ahead->separator = file->rows->separator;
    while (rows_next(file->rows, source)) {
        while (is_labelled_total(file)) {
            struct rows *labelled = file->rows;
            if (!rows_next(file->ahead, source)) {
                if (source->failed) return false;
                cli_note("%s, line %" PRIu64 ": left out, as a row of totals", source->name,
                         labelled->line);
                return true;
            }
            if (!read_row(file)) return false;
            file->rows = file->ahead;
            file->ahead = labelled;
        }
        if (!read_row(file)) return false;
    }
    return !source->failed;
}

bool text_read(struct reader *reader, struct source *source)
{
    struct text_file file = {reader, source, .rows = rows_new(MAX_COLUMNS),
                             .ahead = rows_new(MAX_COLUMNS)};
    reader->is_untyped = file.rows->skips_marks = file.ahead->skips_marks = true;
    bool ok = layout_find(reader, source, file.rows, &file.layout) && read_body(&file);
    rows_free(file.rows);
    rows_free(file.ahead);
    return ok;
}
