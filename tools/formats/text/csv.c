/* CSV and TSV: a row on each line, below any title and header. */
#include "layout.h"
#include "text_file.h"

#include <inttypes.h>
#include <string.h>

/* This leaves room for other columns beside the widest vector. */
enum { MAX_CELLS = EMBTIER_MAX_DIM + 1024 };

struct csv_reader {
    struct rows *rows;
    struct table_layout layout;
    struct text cells[MAX_CELLS];
};

static void csv_close(struct input *input)
{
    rows_free(((struct csv_reader *)input->reader)->rows);
}

static bool csv_read(struct input *input, size_t capacity, int64_t *keys_out, struct matrix matrix,
                     size_t *count_out)
{
    (void)keys_out;
    struct csv_reader *reader = input->reader;
    struct rows *rows = reader->rows;
    struct source *source = input->source;
    struct selection *selection = &reader->layout.selection;
    size_t count = 0, width = selection->survey.count;
    while (count < capacity && rows_next(rows, source)) {
        if (rows->line < reader->layout.first_line || table_layout_is_header(&reader->layout, rows))
            continue;
        if (rows->count < width || rows->filled > width)
            return source_fail(source, rows->line,
                               "it has %zu cell%s, where the other rows have %zu; mend the row, or "
                               "if the file is cut short copy it again",
                               rows->count, rows->count == 1 ? "" : "s", width);
        selection->survey.columns->has_strings |= rows->begins_with_string;
        for (size_t i = 0; i < width; i++) reader->cells[i] = rows_cell(rows, i);
        if (!selection_read(input, selection, reader->cells, rows->line, matrix, count++))
            return false;
        if (rows->lacks_newline && !selection->is_list)
            cli_note("%s: it ends with no newline; check that it is not cut short", source->name);
    }
    *count_out = count;
    return !source->failed && (!input->word_list || word_list_read(input, count));
}

/* A part of a larger table may have a header and nothing else, or not even that. */
static bool accept_no_rows(struct input *input, struct rows *rows)
{
    size_t count = 0;
    rows->separator = NO_SEPARATOR;
    while (count < 2 && rows_next(rows, input->source)) count++;
    if (count == 2 && strstr(rows->fields[0], "..."))
        return source_fail(input->source, rows->line,
                           "its vectors were shortened to '...' when they were printed; save "
                           "vector.tolist() instead");
    if (count == 2)
        return source_fail(input->source, 0,
                           "its first rows hold no vectors, as columns of numbers or as lists such "
                           "as [0.5, 1.5]; if it holds the ids of another file's rows, give it as "
                           "--words");
    input->is_blank = input->guesses_key_type = true;
    return !input->source->failed;
}

static bool flags_ask_for_table(const struct input_request *request)
{
    return request->format || request->keys || request->name;
}

enum reading { AS_TABLE, AS_WORDS, AS_EITHER };

/* Judges a file with lines such as "1|2 0.5 1.5", which is the word 1|2 and two weights, or the id
 * 1 and a list of three. It is the word if only the first number of each line is an integer. If
 * every line is like "1| 0.5 1.5", nothing tells whether the bar is part of the id. */
static enum reading judge_split_words(const struct input *input, const struct table_layout *layout)
{
    if (input->format || flags_ask_for_table(input->request) || layout->header ||
        !layout->selection.is_list || is_blank(*layout->separator))
        return AS_TABLE;
    struct source preview = source_preview(input->source);
    struct text line;
    size_t lines = 0, fractions = 0, ends_in_split = 0, dim = 0;
    bool end_in_integers = true;
    while (lines < SAMPLE_ROWS && words_take_line(&preview, &line)) {
        if (preview.line < layout->first_line) continue;
        lines++;
        fractions += words_end_in_weight(line);
        if (lines == 1) dim = words_count_numbers(line);
        if (dim == 0 || dim != words_count_numbers(line)) return AS_TABLE;
        for (size_t i = 0; i < dim; i++) text_take_last(&line);
        const char *split = memrchr(line.start, *layout->separator, text_bytes(line));
        if (!split || (split > line.start && is_blank(split[-1]))) return AS_TABLE;
        ends_in_split += split + 1 == line.end;
        end_in_integers &= cell_kind((struct text){split + 1, line.end}, false) == CELL_INTEGER;
    }
    if (ends_in_split > 0) return ends_in_split == lines ? AS_EITHER : AS_WORDS;
    if (dim + 1 != layout->selection.dim) return AS_TABLE;
    if (input->request->dim) return input->request->dim == dim ? AS_WORDS : AS_TABLE;
    return !end_in_integers ? AS_TABLE : 2 * fractions > lines ? AS_WORDS : AS_EITHER;
}

/* Word vectors may hold commas and tabs too. They are told by a first line that ends in a space and
 * a number, and that is not just one of many such rows. */
static bool is_word_vectors(const struct input *input, const struct table_layout *layout,
                            bool is_found)
{
    if (flags_ask_for_table(input->request)) return false;
    struct source preview = source_preview(input->source);
    struct text line, first_cell;
    if (!words_take_line(&preview, &line)) return !input->format;
    if (!layout->separator) return !input->format || words_count_numbers(line) > 0;
    if (layout->header) return false;
    first_cell = (struct text){line.start, memchr(line.start, '\t', text_bytes(line))};
    if (!is_found && first_cell.end && words_end_in_weight(first_cell)) return true;
    if (input->format) return false;
    if (!is_found) return *layout->separator == '\t' || !memchr(line.start, '[', text_bytes(line));
    return words_count_numbers(line) > 0 && (layout->titles > 0 || !layout->is_regular);
}

static void note_guesses(const struct input *input, const struct table_layout *layout)
{
    const char *name = input->source->name;
    if (layout->titles > 0)
        cli_note("%s: what is above line %" PRIu64 " is left out as a title", name,
                 layout->first_line);
    if (layout->header_is_unsure)
        cli_note("%s: line %" PRIu64 " is read as %s; if it is not, give --header %s", name,
                 layout->first_line, layout->header ? "a header" : "a row",
                 layout->header ? "no" : "yes");
}

bool csv_begin(struct input *input)
{
    struct csv_reader *reader = input_allocate(input, 1, sizeof *reader);
    struct table_layout *layout = &reader->layout;
    struct rows *rows = reader->rows = rows_new(MAX_CELLS);
    rows->is_strict_table = true;
    bool is_found = table_layout_find(input, rows, layout), is_named = input->format;
    enum reading reading = is_word_vectors(input, layout, is_found) ? AS_WORDS
                           : is_found ? judge_split_words(input, layout)
                                      : AS_TABLE;
    if (reading == AS_WORDS) {
        rows_free(rows);
        input->format = NULL;
        return words_begin(input);
    }
    input->reader = reader;
    if (layout->separator || !is_named)
        input->format = layout->separator && *layout->separator == '\t' ? &tsv_format : &csv_format;
    if (!is_found && layout->separator) return table_layout_explain(input, rows, layout);
    if (reading == AS_EITHER)
        return source_fail(
            input->source, layout->first_line,
            "the '%s' may be part of the id, or come between the id and its weights; give "
            "--format glove if it is part of the id, and otherwise --format csv",
            layout->separator);
    if (layout->header_could_be_row)
        return source_fail(input->source, layout->first_line,
                           "it may be a header, or an id and its weights; give --header yes or "
                           "--header no");
    if (layout->selection.survey.rows == 0) return accept_no_rows(input, rows);

    /* Tabs between a word and its numbers are one way to write GloVe's format. */
    if (!is_named && input->format == &tsv_format && !layout->header && layout->selection.id == 0) {
        input->has_words = true;
        input->description.key_type = EMBTIER_KEY_TEXT;
    }
    rows->count = 0;
    note_guesses(input, layout);
    return selection_adopt(input, &layout->selection);
}

#define DELIMITED                                                                                  \
    .traits = TEXT_TRAITS | FORMAT_COLUMNS | FORMAT_PARTS, .open = text_file_open,                 \
    .read_rows = csv_read, .close = csv_close, TEXT_EXPORT

const struct format csv_format = {.name = "csv", .extension = ".csv .csv.gz", DELIMITED};
const struct format tsv_format = {.name = "tsv", .extension = ".tsv .tsv.gz", DELIMITED};
