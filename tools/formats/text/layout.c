/* Tries each separator on a file's first rows, and tells a title and a header from the data. */
#include "layout.h"

#include <string.h>

/* No row of weights counts from 1 to SURE_SERIES by chance. */
enum { MAX_TITLES = 20, SURE_SERIES = 4 };

/* What the sampled rows hold, if they are split by one separator. */
struct sample {
    struct sampled_row {
        size_t count, filled;
        size_t kinds[CELL_KINDS]; /* Of the filled cells after the first. */
        bool has_number, has_id_name, is_padded;
        bool is_series; /* Its numbers are 0, 1, 2 and so on, or 1, 2, 3. */
        bool counts_from_one;
        size_t series_length;
        enum cell_kind first_kind;
        uint64_t line;
    } rows[SAMPLE_ROWS];
    size_t count;
    bool is_misquoted;
    bool is_spaced;        /* Spaces separate the cells, so the rows may also be word vectors. */
    size_t width, votes;   /* The most usual number of cells in a row of numbers, and its rows. */
    size_t points, commas; /* The numbers that have a decimal point, and a decimal comma. */
};

static const char *name_in(const char *cell)
{
    return cell + strspn(cell, "# "); /* NumPy begins a header with "# ". */
}

static void look_at(const struct rows *rows, struct sample *sample)
{
    struct sampled_row *row = &sample->rows[sample->count++];
    *row = (struct sampled_row){rows->count, rows->filled, .is_series = true, .line = rows->line};
    int64_t start = 0, integer;
    for (size_t i = 0; i < rows->filled; i++) {
        struct text cell = rows_cell(rows, i), trimmed = text_trim(cell);
        enum cell_kind kind = cell_kind(cell, false);
        bool is_number = kind >= CELL_LIST;
        if (i == 0)
            row->first_kind = kind;
        else
            row->kinds[kind]++;
        row->has_number |= is_number;
        row->has_id_name |= kind <= CELL_TEXT && id_name(name_in(rows->fields[i])) != NAME_OTHER;
        row->is_padded |=
            i > 0 && text_bytes(trimmed) < text_bytes(cell) && (is_number || *trimmed.start == '"');
        sample->points += i > 0 && kind > CELL_INTEGER && memchr(cell.start, '.', text_bytes(cell));
        sample->commas += kind == CELL_LIST && cell_kind(cell, true) > CELL_INTEGER;
        if (!is_number) continue;
        bool is_integer = kind == CELL_INTEGER && text_to_integer(trimmed, &integer);
        if (is_integer && row->series_length == 0) start = integer == 1;
        row->is_series &= is_integer && integer == start + (int64_t)row->series_length++;
    }
    row->counts_from_one = start == 1;
    if (start == 1 && row->series_length < SURE_SERIES && !row->has_id_name) row->is_series = false;
}

static void take_sample(const struct source *source, struct rows *rows, struct sample *sample)
{
    struct source preview = source_preview(source);
    *sample = (struct sample){.is_spaced = *rows->separator == ' '};
    rows->count = 0;
    while (sample->count < SAMPLE_ROWS && rows_next(rows, &preview)) {
        look_at(rows, sample);
        sample->is_misquoted |= rows->has_stray_quote;
    }
    sample->is_misquoted |= preview.failed;
    for (size_t i = 0; i < sample->count; i++) {
        size_t votes = 0;
        for (size_t j = 0; j < sample->count; j++)
            votes += sample->rows[j].has_number && sample->rows[j].count == sample->rows[i].count;
        if (votes < sample->votes || !sample->rows[i].has_number) continue;
        sample->votes = votes;
        sample->width = sample->rows[i].count;
    }
}

static bool is_all_names(const struct sampled_row *row)
{
    return !row->has_number && (row->kinds[CELL_MISSING] == 0 || row->has_id_name);
}

/* pandas numbers the columns that have no names. Such a header differs from a row only by its name
 * for the ids, or by what the rows below it hold. */
static bool is_numbered_header(const struct sample *sample, size_t at)
{
    const struct sampled_row *row = &sample->rows[at];
    if (row->is_series && row->has_id_name && !sample->is_spaced) return true;
    bool ids_are_integers = row->first_kind == CELL_TEXT, weights_are_floats = true;
    for (const struct sampled_row *below = row + 1; below < sample->rows + sample->count; below++) {
        ids_are_integers &= below->first_kind == CELL_INTEGER;
        weights_are_floats &= below->kinds[CELL_INTEGER] == 0 || below->is_series;
    }
    if (at + 1 == sample->count) return false;
    if (row->has_id_name && !row->is_series) return ids_are_integers;
    return row->is_series && row->series_length >= 2 && (ids_are_integers || weights_are_floats);
}

/* Finds the first row that is as wide as the data, and returns whether it is a header. R and pandas
 * leave out the name of the index, so a header may be one cell short. */
static bool find_top(const struct input *input, const struct sample *sample, size_t *top_out)
{
    /* Beside --words, the flag is about that file. */
    int given = input->request->words ? HEADER_UNKNOWN : input->request->header;
    for (size_t at = 0; at < sample->count; at++) {
        const struct sampled_row *row = &sample->rows[at], *next = row + 1;
        bool is_full = row->count >= sample->width && row->filled <= sample->width &&
                       (row->filled > 1 || sample->width == 1 || row->has_number);
        bool may_be_header = is_full || (row->count + 1 == sample->width && row->count > 1);
        *top_out = at;
        if (given == HEADER_NO ? is_full : given == HEADER_YES && may_be_header)
            return given == HEADER_YES;
        if (given != HEADER_UNKNOWN || !may_be_header) continue;
        bool is_title = at + 1 < sample->count && next->count >= sample->width &&
                        !(is_full && row->has_id_name) &&
                        (is_all_names(next) || (next->is_series && next->has_id_name));
        if (is_all_names(row) && is_title) continue;
        if (is_all_names(row) || is_numbered_header(sample, at)) return true;
        if (is_full) return false;
    }
    return false;
}

/* Returns whether a header may as well be an id and its weights. Numbered columns are taken for a
 * header, except a few from 1 in a file that may hold word vectors, as in "item 1 2". So is
 * a line that begins with "id" in a file that is named as a table. */
static bool could_be_row(const struct input *input, const struct sample *sample,
                         const struct table_layout *layout)
{
    const struct sampled_row *top = &sample->rows[layout->titles];
    if (input->request->header != HEADER_UNKNOWN || !layout->header || !top->has_number ||
        top->filled != sample->width || top->kinds[CELL_TEXT] + top->kinds[CELL_MISSING] > 0)
        return false;
    if (input->format && id_name(layout->selection.survey.columns->name) == NAME_OF_ID)
        return false;
    bool may_be_words = !input->format && !layout->is_quoted && is_blank(*layout->separator);
    return !top->is_series ||
           (may_be_words && top->counts_from_one && top->series_length < SURE_SERIES);
}

bool table_layout_is_header(const struct table_layout *layout, const struct rows *rows)
{
    return layout->header && rows->text_bytes == layout->header_bytes &&
           memcmp(rows->text, layout->header, rows->text_bytes) == 0;
}

static void take_header(struct input *input, const struct rows *rows, size_t shift,
                        struct table_layout *layout)
{
    struct survey *survey = &layout->selection.survey;
    layout->header_bytes = rows->text_bytes;
    layout->header =
        memcpy(input_allocate(input, rows->text_bytes, 1), rows->text, rows->text_bytes);
    for (size_t i = 0; i < survey->count; i++) {
        survey->columns[i].name = "";
        if (i < shift || i - shift >= rows->count) continue;
        struct text name = text_trim(rows_cell(rows, i - shift));
        survey->columns[i].name =
            name_in(input_text(input, "%.*s", (int)text_bytes(name), name.start));
    }
}

static void survey_rows(struct input *input, struct rows *rows, const struct sample *sample,
                        bool has_header, struct table_layout *layout)
{
    struct survey *survey = &layout->selection.survey;
    survey->count = sample->width;
    survey->columns = input_allocate(input, survey->count, sizeof *survey->columns);
    survey->has_decimal_comma = sample->commas > 0 && sample->points == 0 &&
                                !(sample->width <= 2 && input->request->dim == 2);
    size_t filled = 0;
    for (size_t i = layout->titles + 1; i < sample->count; i++)
        if (sample->rows[i].filled > filled) filled = sample->rows[i].filled;

    struct source preview = source_preview(input->source);
    rows->count = 0;
    layout->is_regular = layout->is_quoted = true;
    for (size_t at = 0; at < sample->count && rows_next(rows, &preview); at++) {
        if (at == layout->titles && has_header)
            take_header(input, rows, rows->count < sample->width && filled >= sample->width,
                        layout);
        if (at < layout->titles || table_layout_is_header(layout, rows)) continue;
        layout->is_regular &= rows->count == survey->count;
        layout->is_quoted &= rows->begins_with_quote;
        survey->columns->has_strings |= rows->begins_with_string;
        if (rows->count < survey->count || rows->filled > survey->count) continue;
        for (size_t i = 0; i < survey->count; i++) survey_add(survey, i, rows_cell(rows, i));
        survey->rows++;
    }
}

/* Returns false with the layout's separator unset if the separator does not fit at all. */
static bool try_separator(struct input *input, struct rows *rows, const char *separator,
                          struct source *report, struct table_layout *layout)
{
    struct sample sample;
    *layout = (struct table_layout){0};
    rows->separator = separator;
    rows->keeps_spaces = *separator != ' ';
    take_sample(input->source, rows, &sample);
    size_t padded = 0;
    for (size_t i = 0; i < sample.count; i++) padded += sample.rows[i].is_padded;
    if (padded > 0 && 2 * padded >= sample.count) {
        rows->keeps_spaces = false;
        take_sample(input->source, rows, &sample);
    }
    if (sample.votes == 0 || (sample.width == 1 && strcmp(separator, NO_SEPARATOR) != 0))
        return false;
    bool has_header = find_top(input, &sample, &layout->titles);
    if (layout->titles > MAX_TITLES ||
        2 * sample.votes < sample.count - layout->titles - has_header)
        return false;

    const struct sampled_row *top = &sample.rows[layout->titles];
    layout->separator = separator;
    layout->is_padded = !rows->keeps_spaces;
    layout->is_misquoted = sample.is_misquoted;
    layout->first_line = top->line;
    layout->header_is_unsure = input->request->header == HEADER_UNKNOWN &&
                               (top->is_series ? top->series_length >= 2 && !top->has_id_name
                                               : has_header && top->has_number);
    for (const struct sampled_row *title = sample.rows; title < top && !has_header; title++)
        if (title->filled > 1 && title->kinds[CELL_TEXT] + title->kinds[CELL_MISSING] == 0)
            return source_fail(report, title->line,
                               "it has %zu cells, where the other rows have %zu; mend or remove it",
                               title->count, sample.width);
    survey_rows(input, rows, &sample, has_header, layout);
    layout->header_could_be_row = could_be_row(input, &sample, layout);
    struct selection *selection = &layout->selection;
    if (selection->survey.rows == 0) return true;
    if (!selection_make(input, selection, report)) return false;
    if (!has_header && !input->request->keys && selection->id == 0 &&
        selection->survey.columns->ending_in_weight == selection->survey.rows)
        return source_fail(report, 0,
                           "every id ends in what may be its first weight; use one separator "
                           "throughout, or if those are the ids give --keys 1");
    return selection->dim > 1 || !selection->survey.has_decimal_comma || input->request->dim ||
           source_fail(report, 0,
                       "a cell such as 1,5 may be one number or two; say which with --dim");
}

/* Spaces also separate word vectors, and the words of a title. So they make a table only with
 * quoted ids, as R writes them, under a header that names the ids or lacks only their name, or with
 * a flag about the ids. A single column of lists needs the file's name, or --format, to say that it
 * is a table. */
static bool is_marked_as_table(const struct input *input, const struct table_layout *layout)
{
    const struct survey *survey = &layout->selection.survey;
    if (survey->rows == 0) return false;
    const char *name = survey->columns->name;
    if (survey->count == 1) return input->format && !(name && strchr(name, ' '));
    const struct input_request *request = input->request;
    return layout->is_quoted || id_name(name) > NAME_OF_INDEX ||
           (name && !*name && layout->is_regular) || request->is_dense || request->words ||
           request->keys;
}

static bool explains_every_row(const struct table_layout *layout)
{
    return layout->titles == 0 && layout->is_regular && !layout->is_misquoted;
}

/* The ids of a comma's file may hold tabs and semicolons. Split at those, the file's other rows
 * look like titles, or its quotes look stray. */
static bool fits_better(const struct table_layout *later, const struct table_layout *earlier)
{
    return !explains_every_row(earlier) && later->is_regular && !later->is_misquoted &&
           later->selection.survey.rows + earlier->is_misquoted > earlier->selection.survey.rows;
}

/* A tab is the least likely to be part of a cell. A semicolon comes before a comma, because it goes
 * with decimal commas. */
bool table_layout_find(struct input *input, struct rows *rows, struct table_layout *layout_out)
{
    static const char *const separators[] = {"\t", ";", ",", "|", NO_SEPARATOR, " "};
    struct table_layout best = {0}, layout;
    bool is_found = false;
    for (size_t i = 0; i < COUNT_OF(separators) && !(is_found && explains_every_row(&best)); i++) {
        struct source silent = source_preview(input->source);
        bool is_last_resort = *separators[i] == ' ' || *separators[i] == *NO_SEPARATOR;
        if (best.separator && is_last_resort) break;
        bool has_rival = is_found || (best.separator && *best.separator == '\t');
        if (try_separator(input, rows, separators[i], &silent, &layout) &&
            (!is_last_resort || is_marked_as_table(input, &layout)) &&
            (!has_rival || fits_better(&layout, &best))) {
            best = layout;
            is_found = true;
        } else if (!best.separator && !is_last_resort) {
            best = layout;
        }
    }
    *layout_out = best;
    if (is_found) {
        rows->separator = best.separator;
        rows->keeps_spaces = !best.is_padded;
    }
    return is_found;
}

bool table_layout_explain(struct input *input, struct rows *rows, struct table_layout *layout)
{
    return try_separator(input, rows, layout->separator, input->source, layout);
}
