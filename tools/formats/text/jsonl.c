/* Imports JSON Lines, which has an object for each row. */
#include "json_rows.h"
#include "selection.h"
#include "text_file.h"

struct jsonl_reader {
    struct selection selection;
    struct json_rows rows;
    struct text cells[JSON_MAX_MEMBERS];
};

/* Returns the current object's member for a column, or NULL. Most objects list them in one order.
 */
static const struct json_member *member_of(const struct jsonl_reader *reader, size_t column)
{
    const char *name = reader->selection.survey.columns[column].name;
    for (size_t i = 0; i < reader->rows.count; i++) {
        const struct json_member *member = &reader->rows.members[(column + i) % reader->rows.count];
        if (text_is(member->name, name)) return member;
    }
    return NULL;
}

static bool take_cell(struct jsonl_reader *reader, struct source *source, size_t column)
{
    const struct json_member *member = member_of(reader, column);
    const char *name = reader->selection.survey.columns[column].name;
    if (!member || text_is(member->value, "null"))
        return source_fail(source, reader->rows.line,
                           "it has no value for '%s'; mend or remove the row", name);
    reader->cells[column] = member->value;
    return json_rows_decode(&reader->rows, &reader->cells[column]) ||
           source_fail(source, reader->rows.line, "the string of '%s' has a bad escape; mend it",
                       name);
}

static bool jsonl_read(struct input *input, size_t capacity, int64_t *keys_out, struct matrix rows,
                       size_t *count_out)
{
    (void)keys_out;
    struct jsonl_reader *reader = input->reader;
    struct selection *selection = &reader->selection;
    struct source *source = input->source;
    size_t count = 0;
    for (; count < capacity && json_rows_next(&reader->rows, source); count++) {
        if (selection->id != NO_COLUMN && !take_cell(reader, source, selection->id)) return false;
        for (size_t i = 0; i < selection->vector_count; i++)
            if (!take_cell(reader, source, selection->vector[i])) return false;
        if (!selection_read(input, selection, reader->cells, reader->rows.line, rows, count))
            return false;
    }
    *count_out = count;
    return !source->failed && (!input->word_list || word_list_read(input, count));
}

/* The columns are the members of the first object, and those that later ones add. */
static void survey_object(struct input *input, struct jsonl_reader *reader)
{
    struct survey *survey = &reader->selection.survey;
    for (size_t i = 0; i < reader->rows.count; i++) {
        struct json_member member = reader->rows.members[i];
        size_t column = i < survey->count && text_is(member.name, survey->columns[i].name) ? i : 0;
        if (survey->rows == 0) column = survey->count;
        while (column < survey->count && !text_is(member.name, survey->columns[column].name))
            column++;
        if (column == JSON_MAX_MEMBERS) continue;
        if (column == survey->count)
            survey->columns[survey->count++].name =
                input_text(input, "%.*s", (int)text_bytes(member.name), member.name.start);
        survey->columns[column].has_strings |= *member.value.start == '"';
        json_rows_decode(&reader->rows, &member.value);
        survey_add(survey, column, member.value);
    }
    survey->rows++;
}

bool jsonl_begin(struct input *input)
{
    struct jsonl_reader *reader = input->reader = input_allocate(input, 1, sizeof *reader);
    struct selection *selection = &reader->selection;
    struct survey *survey = &selection->survey;
    input->format = &jsonl_format;
    survey->columns = input_allocate(input, JSON_MAX_MEMBERS, sizeof *survey->columns);
    /* The preview does not stop at a line's end, since an array may be one long line. */
    struct source preview = source_preview(input->source);
    preview.end = input->source->end;
    while (survey->rows < SAMPLE_ROWS && json_rows_next(&reader->rows, &preview))
        survey_object(input, reader);
    reader->rows.in_array = false;
    if (survey->rows == 0) {
        input->is_blank = input->guesses_key_type = true;
        return json_rows_next(&reader->rows, input->source)
                   ? source_fail(input->source, reader->rows.line,
                                 "remove the blank space above it")
                   : !input->source->failed;
    }
    size_t lists = 0;
    while (lists < survey->count && column_kind(&survey->columns[lists]) == CELL_LIST) lists++;
    if (lists == survey->count && lists > 1 && lists >= survey->rows && !input->request->name)
        return source_fail(input->source, 0,
                           "its objects seem to map ids to vectors; write an object for each row, "
                           "such as {\"id\": \"a\", \"vector\": [0.5, 1.5]}");
    if (!selection_make(input, selection, input->source)) return false;
    if (selection->id != NO_COLUMN && survey->columns[selection->id].has_strings)
        input->description.key_type = EMBTIER_KEY_TEXT;
    return selection_adopt(input, selection);
}

const struct format jsonl_format = {
    .name = "jsonl",
    .traits = TEXT_TRAITS | FORMAT_COLUMNS | FORMAT_PARTS,
    .extension = ".jsonl .jsonl.gz .ndjson .ndjson.gz .json .json.gz",
    .open = text_file_open,
    .read_rows = jsonl_read,
    TEXT_EXPORT,
};
