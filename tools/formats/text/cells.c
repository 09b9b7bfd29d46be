/* Reads rows out of the cells of the selected columns. */
#include "selection.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <strings.h>

/* Larger floats do not tell neighbouring integers apart. */
#define MAX_EXACT 0x1p53

void selection_note_unused(struct input *input, const struct selection *selection, const char *file)
{
    const struct survey *survey = &selection->survey;
    bool *is_used = input_allocate(input, survey->count, sizeof *is_used);
    for (size_t i = 0; i < selection->vector_count; i++) is_used[selection->vector[i]] = true;
    struct name_list unused = {0};
    for (size_t i = 0; i < survey->count; i++) {
        const struct sampled_column *column = &survey->columns[i];
        bool has_name = column->name && *column->name;
        bool counts_rows = id_name(column->name) == NAME_OF_INDEX && !column->skips;
        if (!is_used[i] && i != selection->id && !counts_rows &&
            (has_name || column_kind(column) != CELL_MISSING))
            name_list_add(&unused, has_name ? column->name : cli_count(i + 1).text);
    }
    if (unused.count == 0) return;
    cli_note("%s: the ids are %s%s, and the vector begins in %s; left out: %s", file,
             selection->id == NO_COLUMN ? "not in it" : "in ",
             selection->id == NO_COLUMN ? "" : column_label(survey, selection->id).text,
             column_label(survey, selection->vector[0]).text, unused.text);
}

bool selection_adopt(struct input *input, struct selection *selection)
{
    const struct input_request *request = input->request;
    bool is_first = input->description.dim == 0 || input->files_opened == 1;
    if (!input_set_dim(input, input->source->name, selection->dim)) return false;
    if (is_first) selection_note_unused(input, selection, input->source->name);
    if (request->words) return word_list_open(input);
    input->is_numbered = selection->id == NO_COLUMN;
    input->guesses_key_type = !input->is_numbered && !input->has_words;
    if (input->is_numbered) return true;

    const struct sampled_column *ids = &selection->survey.columns[selection->id];
    selection->has_float_ids =
        ids->cells[CELL_WHOLE] > 0 && !request->wants_text && !ids->has_strings &&
        input->description.key_type != EMBTIER_KEY_TEXT &&
        ids->cells[CELL_WHOLE] + ids->cells[CELL_INTEGER] + ids->cells[CELL_MISSING] ==
            selection->survey.rows;
    /* 1.0 beside 1 may be two ids. */
    if (ids->cells[CELL_INTEGER] > 0) selection->has_float_ids = false;
    if (selection->has_float_ids && is_first)
        cli_note("%s: the ids are whole numbers written as floats, and are read as integers; "
                 "--key-type text keeps them as they are written",
                 input->source->name);
    return true;
}

/* A spreadsheet shows a long integer as 1.23457E+18, and saves it so. */
static bool is_rounded(struct text id)
{
    double number;
    return memmem(id.start, text_bytes(id), "E+", 2) && memchr(id.start, '.', text_bytes(id)) &&
           text_to_number(id, VALUE_FLOAT64, &number) && fabs(number) >= 1e11;
}

static bool read_id(struct input *input, struct selection *selection, struct text id, uint64_t line)
{
    struct source *source = input->source;
    const struct sampled_column *column = &selection->survey.columns[selection->id];
    bool has_text = input->request->wants_text || column->has_strings || column->cells[CELL_TEXT];
    if (id.start == id.end) {
        if (selection->took_empty_id || !has_text)
            return source_fail(source, line, "it has no id in %s; fill it in, or remove the row%s",
                               column_label(&selection->survey, selection->id).text,
                               selection->took_empty_id
                                   ? ""
                                   : "; if the id is the empty string, give --key-type text");
        cli_note("%s, line %" PRIu64 ": the id is the empty string", source->name, line);
        selection->took_empty_id = true;
    }
    if (!has_text && is_rounded(id))
        return source_fail(source, line,
                           "the id '%.*s' has lost digits, as in a spreadsheet; save the ids as "
                           "text, or if that is the id give --key-type text",
                           SHOWN(id));
    if (!input->has_words && !text_is_utf8(id))
        return source_fail(source, line, "the id '%.*s' is not UTF-8; save the file as UTF-8",
                           SHOWN(id));
    char digits[24];
    /* Among other integers, R writes 100000 as 1e+05. */
    if (selection->has_float_ids || (!has_text && memmem(id.start, text_bytes(id), "e+", 2) &&
                                     cell_kind(id, false) == CELL_WHOLE)) {
        double number;
        if (!cell_to_number(id, selection->survey.has_decimal_comma, VALUE_FLOAT64, &number) ||
            number != floor(number) || fabs(number) >= MAX_EXACT)
            return source_fail(source, line,
                               "the id '%.*s' is not a whole number that a float holds exactly; "
                               "write the ids as integers, or give --key-type text",
                               SHOWN(id));
        id = (struct text){digits, digits + sprintf(digits, "%" PRId64, (int64_t)number)};
    }
    return input_add_id(input, source, line, id);
}

static bool read_list(struct input *input, const struct selection *selection, struct text cell,
                      uint64_t line, struct matrix rows, size_t row)
{
    size_t length = text_to_list(cell, rows, row, selection->dim);
    if (length == selection->dim) return true;
    struct column_label label = column_label(&selection->survey, selection->vector[0]);
    if (length > 0)
        return source_fail(input->source, line,
                           "the list in %s has %zu number%s, but the dim is %zu; mend the row",
                           label.text, length, length == 1 ? "" : "s", selection->dim);
    return source_fail(input->source, line,
                       "%s has '%.*s', not a list of %zu numbers; mend or remove the row",
                       label.text, SHOWN(cell), selection->dim);
}

/* Recognizes the row of sums that a spreadsheet may end in. */
static bool is_total(struct selection *selection, struct text id, struct matrix rows, size_t row)
{
    const void *values = (const char *)rows.values + row * rows.row_bytes;
    double weight = rows.type == VALUE_FLOAT64 ? *(const double *)values : *(const float *)values;
    double sum = selection->first_weights;
    selection->first_weights += weight;
    return text_bytes(id) >= 5 && strncasecmp(id.end - 5, "total", 5) == 0 &&
           fabs(weight - sum) < 1e-4 * fabs(sum) && selection->survey.rows > 3;
}

bool selection_read(struct input *input, struct selection *selection, const struct text *cells,
                    uint64_t line, struct matrix rows, size_t row)
{
    if (selection->is_list &&
        !read_list(input, selection, cells[selection->vector[0]], line, rows, row))
        return false;
    for (size_t i = 0; !selection->is_list && i < selection->dim; i++) {
        struct text cell = cells[selection->vector[i]];
        double number;
        if (!cell_to_number(cell, selection->survey.has_decimal_comma, rows.type, &number))
            return source_fail(input->source, line,
                               "%s has '%.*s', not a number; mend or remove the row, or pick the "
                               "vector's columns with --name",
                               column_label(&selection->survey, selection->vector[i]).text,
                               SHOWN(cell));
        matrix_put(rows, row, i, number);
    }
    if (selection->id == NO_COLUMN) return true;
    return (!is_total(selection, cells[selection->id], rows, row) ||
            source_fail(input->source, line, "it is the total of the rows above; remove it")) &&
           read_id(input, selection, cells[selection->id], line);
}
