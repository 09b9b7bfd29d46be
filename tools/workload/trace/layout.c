/* Finds a text trace's title, header and first row of ids. */
#include "layout.h"

#include "number.h"
#include "pieces.h"
#include "separator.h"

#include <ctype.h>
#include <inttypes.h>

/* ---- Headings that come again ---- */

/* Returns a hash of the text's words, whatever their order, case and quotes. */
static uint64_t signature_of(struct text text)
{
    uint64_t sum = 0, word = 0;
    for (const char *at = text.start; at <= text.end; at++) {
        unsigned char byte = at < text.end ? (unsigned char)*at : 0;
        bool is_letter = isalnum(byte) || byte >= 0x80;
        if (!is_letter) sum += word ^ word >> 29;
        word = is_letter ? (word + (uint64_t)tolower(byte)) * UINT64_C(0x9e3779b97f4a7c15) : 0;
    }
    return sum;
}

static struct text text_of_row(const struct rows *rows)
{
    return (struct text){rows->text, rows->text + rows->text_bytes};
}

static void add_heading(struct layout *layout, const struct rows *rows)
{
    layout->headings[layout->heading_count++ % MAX_HEADINGS] = signature_of(text_of_row(rows));
    for (size_t i = 0; i < rows->count; i++)
        layout->begins_heading[tolower((unsigned char)*rows->fields[i])] = true;
}

bool layout_is_heading(const struct layout *layout, const struct rows *rows)
{
    if (!layout->begins_heading[tolower((unsigned char)*rows->fields[0])]) return false;
    uint64_t signature = signature_of(text_of_row(rows));
    for (size_t i = 0; i < layout->heading_count && i < MAX_HEADINGS; i++)
        if (layout->headings[i] == signature) return true;
    return false;
}

/* Returns how many fields number the columns from 0, as pandas does for columns that have no names.
 * It is 0 if the row has any other number. */
static size_t count_numbered(const struct rows *rows)
{
    size_t count = 0;
    for (size_t i = 0; i < rows->count; i++) {
        uint64_t value;
        struct text field = rows_cell(rows, i);
        if (number_is_fraction(field)) return 0;
        if (number_parse(field, &value) && value != count++) return 0;
    }
    return count;
}

bool layout_is_filler(const struct layout *layout, const struct rows *rows)
{
    return (layout->has_units && rows->line == layout->header_line + 1 &&
            signature_of(text_of_row(rows)) == layout->units) ||
           (layout->numbered && !strcmp(rows->fields[0], layout->first_name) &&
            count_numbered(rows) == layout->numbered);
}

/* ---- A row of units ---- */

enum field_kind { FIELD_EMPTY, FIELD_WORD, FIELD_CODE, FIELD_NUMBER };

static enum field_kind kind_of(struct text field)
{
    uint64_t value;
    if (text_bytes(field) == 0 || ids_is_missing(field) || text_is(field, "[]")) return FIELD_EMPTY;
    if (number_parse(field, &value) || number_is_fraction(field)) return FIELD_NUMBER;
    return text_has_digit(field) ? FIELD_CODE : FIELD_WORD;
}

/* Returns whether the next row has no number, and only words above the columns that have digits in
 * every later row, as "id,id,ms" has. */
static bool is_above_digits(const struct source *source, struct rows *rows,
                            const struct layout *layout)
{
    enum { FEWEST_FIELDS = 3 }; /* Fewer fields with digits say nothing about their columns. */
    struct source preview = source_preview(source);
    struct {
        uint8_t top, lowest, filled;
    } columns[MAX_COLUMNS] = {{0}};
    if (!rows_next(rows, &preview)) return false;
    size_t count = rows->count, below_words = 0;
    for (size_t i = 0; i < count; i++) columns[i].top = kind_of(rows_cell(rows, i));
    for (size_t row = 0; row < SAMPLE_ROWS && rows_next(rows, &preview); row++) {
        /* Files that were joined repeat the header and this row. */
        if (layout_is_heading(layout, rows)) {
            if (rows_next(rows, &preview)) continue;
            break;
        }
        for (size_t i = 0; i < count && i < rows->count; i++) {
            enum field_kind kind = kind_of(rows_cell(rows, i));
            if (kind != FIELD_EMPTY && (columns[i].filled++ == 0 || kind < columns[i].lowest))
                columns[i].lowest = kind;
        }
    }
    for (size_t i = 0; i < count; i++) {
        if (columns[i].top >= FIELD_CODE && columns[i].top >= columns[i].lowest) return false;
        if (columns[i].top == FIELD_WORD && columns[i].lowest > FIELD_WORD)
            below_words += columns[i].filled;
    }
    return below_words >= FEWEST_FIELDS;
}

/* Consumes a row of units or descriptions, if the header has one below it. */
static void skip_units(const struct reader *reader, struct source *source, struct rows *rows,
                       struct layout *layout)
{
    if (reader->options->has_skip || !is_above_digits(source, rows, layout) ||
        !rows_next(rows, source))
        return;
    layout->has_units = true;
    layout->units = signature_of(text_of_row(rows));
    cli_note("%s, line %" PRIu64 ": left out as a row of units, for it has words where the rows "
             "below have digits; if it holds ids, add --skip %s",
             source->name, rows->line,
             reader->options->columns->has_names ? "0" : cli_count(rows->line - 1).text);
}

/* ---- The header ---- */

bool layout_take_header(struct reader *reader, struct rows *rows, struct layout *layout)
{
    reader->place.number = layout->header_line = rows->line;
    /* Between spaces, the "# " that NumPy puts before a header is a field, but names no column. */
    size_t marks = *rows->separator == ' ' && rows->count > 1 && text_is(rows_cell(rows, 0), "#") &&
                   layout->max_fields < rows->count;
    if (!names_match(reader, (struct names){rows->fields + marks, rows->count - marks}))
        return false;
    for (size_t i = 0; i < reader->stream_count; i++) reader->streams[i].index += layout->unnamed;
    layout->min_fields = rows->filled - marks + layout->unnamed;
    layout->max_fields = rows->count - marks + layout->unnamed;
    return true;
}

/* R and pandas may write an index that the header has no name for. A comma that only ends each row
 * is no such thing. */
static bool has_unnamed_index(const struct source *source, struct rows *rows,
                              const struct layout *layout, size_t names)
{
    struct source preview = source_preview(source);
    size_t sampled = 0, longer = 0;
    bool is_filled = false;
    while (sampled < SAMPLE_ROWS && rows_next(rows, &preview)) {
        if (layout_is_heading(layout, rows)) continue;
        sampled++;
        longer += rows->count == names + 1;
        is_filled |= rows->filled == names + 1;
    }
    return is_filled && 4 * longer > 3 * sampled;
}

/* Consumes that many rows of headings. The last is the header if has_header is set. */
static bool take_headings(struct reader *reader, struct source *source, struct rows *rows,
                          size_t count, bool has_header, struct layout *layout)
{
    struct source below = source_preview(source);
    /* A row of ids may have the same words as a header of numbers, so that is no heading. */
    for (size_t i = 0; i < count && rows_next(rows, &below); i++)
        if (!count_numbered(rows) || reader->options->columns->has_names) add_heading(layout, rows);
    if (has_header) layout->unnamed = has_unnamed_index(&below, rows, layout, rows->count);
    for (size_t i = 0; i < count; i++)
        if (!rows_next(rows, source)) return false;
    if (layout->unnamed && reader->files_read == 0)
        cli_note("%s, line %" PRIu64 ": the header is one name short, so each row's first field is "
                 "its index, and is not counted as a column",
                 source->name, rows->line);
    if (!has_header) return lists_configure(reader);
    if (!layout_take_header(reader, rows, layout)) return false;
    skip_units(reader, source, rows, layout);
    return true;
}

static bool take_named_header(struct reader *reader, struct source *source, struct rows *rows,
                              struct layout *layout)
{
    size_t above = separator_find_header(source, rows, reader->options->columns);
    if (above == SAMPLE_ROWS) {
        /* The widest row is the likeliest header, and the error lists its names. */
        struct source preview = source_preview(source);
        size_t widest = 0;
        for (size_t row = 0; row < SAMPLE_ROWS && rows_next(rows, &preview); row++) {
            if (rows->filled <= widest + (widest > 1)) continue;
            widest = rows->filled;
            above = row;
        }
        if (widest == 0) above = 0;
    }
    return take_headings(reader, source, rows, above + 1, true, layout);
}

/* ---- A header without names to look for ---- */

/* With takes_codes, a code such as N123 counts as a number. */
static bool is_numeric(const char *field, bool takes_codes)
{
    uint64_t value;
    struct text text = text_of(field);
    struct pieces pieces = pieces_of(text);
    return number_parse(text, &value) || number_is_fraction(text) || number_is_hash(text) ||
           brackets_enclose(text) || (pieces.looks_like_list && pieces.kind < PIECE_WORDS) ||
           (takes_codes && pieces_kind(text) == PIECE_CODE);
}

static bool has_number(const struct rows *rows, bool takes_codes)
{
    for (size_t i = 0; i < rows->count; i++)
        if (is_numeric(rows->fields[i], takes_codes)) return true;
    return false;
}

/* Marks the columns that hold numbers, with words only above the first number. Returns whether
 * there is any. */
static bool find_numeric_columns(const struct source *source, struct rows *rows, size_t fields,
                                 bool takes_codes, bool *is_numeric_out)
{
    struct source preview = source_preview(source);
    struct layout above = {0};
    struct {
        uint8_t numbers, words;
        bool is_mixed;
    } seen[MAX_COLUMNS] = {{0}};
    for (size_t row = 0; row < SAMPLE_ROWS && rows_next(rows, &preview); row++) {
        if (row > above.heading_count && layout_is_heading(&above, rows)) continue;
        if (above.heading_count == row && !has_number(rows, takes_codes)) add_heading(&above, rows);
        for (size_t i = 0; rows->count == fields && i < fields; i++) {
            if (is_numeric(rows->fields[i], takes_codes)) {
                seen[i].numbers++;
            } else if (rows->fields[i][0] && !ids_is_missing(text_of(rows->fields[i]))) {
                seen[i].words++;
                seen[i].is_mixed |= seen[i].numbers > 0;
            }
        }
    }
    bool any = false;
    for (size_t i = 0; i < fields; i++) {
        is_numeric_out[i] = !seen[i].is_mixed && seen[i].numbers > seen[i].words;
        any |= is_numeric_out[i];
    }
    return any;
}

/* A title or header row has no number in the columns where later rows have numbers. */
static bool is_heading(const struct rows *rows, size_t fields, bool takes_codes,
                       const bool *is_numeric_column)
{
    bool has_word = false;
    for (size_t i = 0; i < rows->count && i < fields; i++) {
        if (!is_numeric_column[i] || !rows->fields[i][0] ||
            ids_is_missing(text_of(rows->fields[i])))
            continue;
        if (is_numeric(rows->fields[i], takes_codes)) return false;
        has_word = true;
    }
    return has_word || (rows->count == 1 && fields > 1);
}

/* Judges a first row such as "0,1", which pandas writes above columns that have no names. The
 * source is just past it. A short row of that kind may hold ids too, so it gets a note either way.
 */
static bool is_numbered_header(struct reader *reader, struct source below, struct rows *rows,
                               size_t fields, const bool *is_numeric_column, struct layout *layout)
{
    enum { SURE_COUNT = 4 }; /* No row of ids counts so far by chance. */
    size_t numbered = count_numbered(rows), count = rows->count;
    uint64_t line = rows->line, first;
    /* The index may have an empty name, or none. */
    bool is_sure = numbered >= SURE_COUNT || !*rows->fields[0] || count + 1 == fields;
    for (size_t i = 0; i < count && i < fields; i++)
        is_sure |= is_numeric_column[i] && kind_of(rows_cell(rows, i)) == FIELD_WORD;
    if (is_sure) {
        layout->numbered = numbered;
        snprintf(layout->first_name, sizeof layout->first_name, "%s", rows->fields[0]);
    } else if (numbered == 1 && count > 1) {
        return false;
    }

    bool is_header = is_sure || reader->has_numbered_header;
    if (!is_header && reader->files_read == 0 && numbered == rows->filled &&
        rows_next(rows, &below)) {
        /* A sorted list of pairs goes on with 0 or 1, and a lone column may go on with any id. */
        is_header = count == 1 ? !is_numeric(rows->fields[0], false)
                               : !number_parse(rows_cell(rows, 0), &first) || first > 1;
        for (size_t i = 1; i < rows->count; i++)
            is_header |= *rows->fields[i] && !number_parse(rows_cell(rows, i), &first);
    }
    if (reader->files_read == 0 || is_header != reader->has_numbered_header)
        cli_note("%s, line %" PRIu64 ": it counts from 0, as pandas's header of columns without "
                 "names does, and is read as %s; if it is not, add --skip %" PRIu64,
                 below.name, line, is_header ? "a header" : "a row of ids", line - is_header);
    if (reader->files_read == 0) reader->has_numbered_header = is_header;
    return is_header;
}

static bool take_guessed_header(struct reader *reader, struct source *source, struct rows *rows,
                                size_t fields, struct layout *layout)
{
    bool is_numeric_column[MAX_COLUMNS];
    bool takes_codes = !find_numeric_columns(source, rows, fields, false, is_numeric_column);
    /* Names such as C1 and C2 are codes themselves, so only a lone column can tell by codes. */
    bool can_tell = !takes_codes || (fields == 1 && find_numeric_columns(source, rows, fields, true,
                                                                         is_numeric_column));
    struct source preview = source_preview(source);
    uint64_t last = 0;
    size_t count = 0, names = 0, filled = 0;
    for (size_t row = 1; rows_next(rows, &preview); row++) {
        if (filled <= 1 && count_numbered(rows) > 0) {
            if (is_numbered_header(reader, preview, rows, fields, is_numeric_column, layout))
                return take_headings(reader, source, rows, row, fields > 1, layout);
            break;
        }
        /* Below a whole header, a word in place of one number does not make a heading. */
        bool has_code = false;
        for (size_t i = 0; filled == fields && i < rows->count && i < fields; i++)
            has_code |= !is_numeric_column[i] && text_has_digit(rows_cell(rows, i));
        if (!has_code && is_heading(rows, fields, takes_codes, is_numeric_column)) {
            count = row;
            last = preview.line;
            names = rows->count;
            filled = rows->filled;
        } else if (names > 1 || rows->filled > 1 || has_number(rows, takes_codes) ||
                   row == MAX_HEADINGS) {
            /* A lone word with empty fields after it is a title only if a header follows. */
            break;
        }
    }
    if (names == 1 && strchr("| ", *rows->separator) && reader->stream_count == 1 &&
        reader->streams->index == 0)
        return source_fail(
            source, last,
            "it could be a title, or the name of one column of lists; add --skip %" PRIu64
            " for a title, or pick the column by its name",
            last);
    for (size_t i = names + 1; names > 1 && preview.line > last && i < rows->count; i++)
        if (rows->fields[i][0])
            return source_fail(source, preview.line,
                               "it has %zu fields where the header has %zu; fix the header, or add "
                               "--skip %" PRIu64 " to count columns as the rows have them",
                               rows->count, names, last);

    if (reader->files_read == 0 && !can_tell && fields > 1)
        cli_note("%s, line %" PRIu64 ": read as ids; if it is a header, add --skip %" PRIu64,
                 source->name, preview.line, preview.line);
    else if (reader->files_read == 0 && last > 0)
        cli_note("%s: the header ends at line %" PRIu64 "; if there is none, add --skip 0",
                 source->name, last);
    return take_headings(reader, source, rows, count, names > 1, layout);
}

/* ---- The whole layout ---- */

/* The lines that --skip passes over are headings too, if they are few and have no numbers. */
static bool skip_lines(struct source *source, struct rows *rows, uint64_t count,
                       struct layout *layout)
{
    struct source preview = source_preview(source);
    rows->separator = NO_SEPARATOR;
    while (count <= MAX_HEADINGS / 2 && rows_next(rows, &preview) && preview.line <= count) {
        bool is_data = false;
        for (const char *at = rows->text; *at; at++)
            is_data |=
                isdigit((unsigned char)*at) && (at == rows->text || strchr("\t,;|: \"", at[-1]));
        if (is_data) continue;
        add_heading(layout, rows);
        layout->begins_heading[tolower((unsigned char)rows->text[*rows->text == '"'])] = true;
    }
    size_t length;
    while (source->line < count && source_take_line(source, &length)) continue;
    return !source->failed;
}

bool layout_find(struct reader *reader, struct source *source, struct rows *rows,
                 struct layout *layout)
{
    const struct trace_options *options = reader->options;
    struct vote vote;
    *layout = (struct layout){0};
    if (!skip_lines(source, rows, options->skip_lines, layout) ||
        !separator_find(options, source, rows, &vote))
        return false;
    layout->has_ragged_lines = options->columns->count == 0 && separator_is_ragged(source, rows);
    layout->min_fields = layout->max_fields = vote.fields;
    rows->separator = vote.separator;

    /* An empty part is no error. */
    if (options->columns->has_names)
        return take_named_header(reader, source, rows, layout) ||
               (!source->failed && layout->heading_count == 0);
    /* With --ids text and no columns, a word on the first line is an id, not a header. */
    if (options->has_skip || (options->ids == TRACE_IDS_TEXT && options->columns->count == 0))
        return lists_configure(reader);
    return take_guessed_header(reader, source, rows, vote.fields, layout);
}
