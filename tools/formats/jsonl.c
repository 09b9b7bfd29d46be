/* JSON Lines: an object for each row. The objects may also span lines, or stand in one array.
 *
 * This file only finds where each value begins and ends. Jansson decodes the strings, but cannot
 * read the rest: it refuses the NaN that Python writes, and ids from 2^63 up. */
#include "selection.h"
#include "text_file.h"

#include <string.h>

enum { MAX_MEMBERS = EMBTIER_MAX_DIM + 1024, MAX_DEPTH = 4 };

/* A member of a nested object is named by its path, as in "features.values". */
struct member {
    struct text name, value;
};

struct jsonl_reader {
    struct selection selection;
    bool in_array;
    uint64_t line; /* That on which the current object begins. */
    size_t count, used_bytes;
    struct member members[MAX_MEMBERS];
    struct text cells[MAX_MEMBERS];
    char decoded[2 * MAX_LINE_BYTES]; /* Holds paths, and strings that had escapes. */
};

static bool is_json_space(char byte)
{
    return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

static const char *skip_spaces(const char *at, const char *end)
{
    while (at < end && is_json_space(*at)) at++;
    return at;
}

/* Returns the end of the value that starts here, or NULL if it does not end before end. */
static const char *skip_value(const char *at, const char *end)
{
    static const bool matters[256] = {['"'] = 1, ['['] = 1, [']'] = 1, ['{'] = 1, ['}'] = 1};
    if (at < end && !matters[(unsigned char)*at]) {
        while (at < end && !is_json_space(*at) && *at != ',' && !matters[(unsigned char)*at]) at++;
        return at;
    }
    for (ptrdiff_t depth = 0; at < end; at++) {
        if (!matters[(unsigned char)*at]) continue;
        if (*at != '"')
            depth += *at == '[' || *at == '{' ? 1 : -1;
        else
            for (at++; at < end && *at != '"';) at += *at == '\\' && at + 1 < end ? 2 : 1;
        if (at == end) break;
        if (depth <= 0) return depth == 0 ? at + 1 : NULL;
    }
    return NULL;
}

static bool keep(struct jsonl_reader *reader, const char *bytes, size_t count)
{
    if (count > sizeof reader->decoded - reader->used_bytes) return false;
    memcpy(reader->decoded + reader->used_bytes, bytes, count);
    reader->used_bytes += count;
    return true;
}

/* Replaces a JSON string with its contents. Other values stay as they are. */
static bool decode(struct jsonl_reader *reader, struct text *value)
{
    if (value->start == value->end || *value->start != '"') return true;
    if (!memchr(value->start, '\\', text_bytes(*value))) {
        *value = (struct text){value->start + 1, value->end - 1};
        return true;
    }
    json_t *json =
        json_loadb(value->start, text_bytes(*value), JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    const char *start = reader->decoded + reader->used_bytes;
    bool ok = json && keep(reader, json_string_value(json), json_string_length(json));
    json_decref(json);
    if (ok) *value = (struct text){start, reader->decoded + reader->used_bytes};
    return ok;
}

static bool add_members(struct jsonl_reader *reader, struct text object, struct text path,
                        int depth)
{
    const char *end = object.end - 1, *at = skip_spaces(object.start + 1, end);
    if (*end != '}') return false;
    while (at < end) {
        struct text name = {at, skip_value(at, end)};
        if (*at != '"' || !name.end || *(at = skip_spaces(name.end, end)) != ':') return false;
        at = skip_spaces(at + 1, end);
        struct text value = {at, skip_value(at, end)};
        if (!value.end || value.end == at || !decode(reader, &name)) return false;
        at = skip_spaces(value.end, end);
        if (at < end && *at != ',') return false;
        if (at < end) at = skip_spaces(at + 1, end);

        if (depth > 0) {
            const char *start = reader->decoded + reader->used_bytes;
            if (!keep(reader, path.start, text_bytes(path)) || !keep(reader, ".", 1) ||
                !keep(reader, name.start, text_bytes(name)))
                return false;
            name = (struct text){start, reader->decoded + reader->used_bytes};
        }
        if (*value.start == '{' && depth < MAX_DEPTH) {
            if (!add_members(reader, value, name, depth + 1)) return false;
        } else {
            if (reader->count == MAX_MEMBERS) return false;
            reader->members[reader->count++] = (struct member){name, value};
        }
    }
    return true;
}

/* Consumes what stands between two objects. Returns whether another follows. */
static bool skip_to_object(struct jsonl_reader *reader, struct source *source)
{
    for (; source_peek(source, 1); source->next++) {
        char byte = *source->next;
        if (byte == '{') return true;
        source->line += byte == '\n';
        if (byte == (reader->in_array ? ']' : '['))
            reader->in_array = !reader->in_array;
        else if (!is_json_space(byte) && byte != ',')
            return source_fail(source, source->line + 1,
                               "it is not a JSON object such as {\"id\": \"a\", \"vector\": [0.5, "
                               "1.5]}; mend or remove it");
    }
    return reader->in_array &&
           source_fail(source, 0, "its array is not closed, so it is cut short; copy it again");
}

/* Reads the next object into reader->members. Returns false at the end, or on an error. */
static bool take_object(struct jsonl_reader *reader, struct source *source)
{
    if (!skip_to_object(reader, source)) return false;
    reader->line = source->line + 1;
    reader->count = reader->used_bytes = 0;
    source_peek(source, MAX_LINE_BYTES);
    size_t available = (size_t)(source->end - source->next);
    const char *end = source->next + (available < MAX_LINE_BYTES ? available : MAX_LINE_BYTES);
    struct text object = {source->next, skip_value(source->next, end)};
    if (!object.end)
        return source_fail(source, reader->line,
                           "the object is not closed within 1 MiB; mend it, or if the file is cut "
                           "short copy it again");
    if (!add_members(reader, object, (struct text){0}, 0))
        return source_fail(source, reader->line, "the object is not valid JSON; mend or remove it");
    for (const char *at = object.start; (at = memchr(at, '\n', (size_t)(object.end - at))); at++)
        source->line++;
    source->next += text_bytes(object);
    return !source->failed;
}

static bool is_named(struct text name, const char *wanted)
{
    return strlen(wanted) == text_bytes(name) && memcmp(name.start, wanted, text_bytes(name)) == 0;
}

/* Returns the current object's member for a column, or NULL. Most objects list them in one order.
 */
static const struct member *member_of(const struct jsonl_reader *reader, size_t column)
{
    const char *name = reader->selection.survey.columns[column].name;
    for (size_t i = 0; i < reader->count; i++) {
        const struct member *member = &reader->members[(column + i) % reader->count];
        if (is_named(member->name, name)) return member;
    }
    return NULL;
}

static bool take_cell(struct jsonl_reader *reader, struct source *source, size_t column)
{
    const struct member *member = member_of(reader, column);
    const char *name = reader->selection.survey.columns[column].name;
    if (!member || is_named(member->value, "null"))
        return source_fail(source, reader->line, "it has no value for '%s'; mend or remove the row",
                           name);
    reader->cells[column] = member->value;
    return decode(reader, &reader->cells[column]) ||
           source_fail(source, reader->line, "the string of '%s' has a bad escape; mend it", name);
}

static bool jsonl_read(struct input *input, size_t capacity, int64_t *keys_out, struct matrix rows,
                       size_t *count_out)
{
    (void)keys_out;
    struct jsonl_reader *reader = input->reader;
    struct selection *selection = &reader->selection;
    struct source *source = input->source;
    size_t count = 0;
    for (; count < capacity && take_object(reader, source); count++) {
        if (selection->id != NO_COLUMN && !take_cell(reader, source, selection->id)) return false;
        for (size_t i = 0; i < selection->vector_count; i++)
            if (!take_cell(reader, source, selection->vector[i])) return false;
        if (!selection_read(input, selection, reader->cells, reader->line, rows, count))
            return false;
    }
    *count_out = count;
    return !source->failed && (!input->word_list || word_list_read(input, count));
}

/* The columns are the members of the first object, and those that later ones add. */
static void survey_object(struct input *input, struct jsonl_reader *reader)
{
    struct survey *survey = &reader->selection.survey;
    for (size_t i = 0; i < reader->count; i++) {
        struct member member = reader->members[i];
        size_t column = i < survey->count && is_named(member.name, survey->columns[i].name) ? i : 0;
        if (survey->rows == 0) column = survey->count;
        while (column < survey->count && !is_named(member.name, survey->columns[column].name))
            column++;
        if (column == MAX_MEMBERS) continue;
        if (column == survey->count)
            survey->columns[survey->count++].name =
                input_text(input, "%.*s", (int)text_bytes(member.name), member.name.start);
        survey->columns[column].has_strings |= *member.value.start == '"';
        decode(reader, &member.value);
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
    survey->columns = input_allocate(input, MAX_MEMBERS, sizeof *survey->columns);
    /* The preview does not stop at a line's end, since an array may be one long line. */
    struct source preview = source_preview(input->source);
    preview.end = input->source->end;
    while (survey->rows < SAMPLE_ROWS && take_object(reader, &preview))
        survey_object(input, reader);
    reader->in_array = false;
    if (survey->rows == 0) {
        input->is_blank = input->guesses_key_type = true;
        return take_object(reader, input->source)
                   ? source_fail(input->source, reader->line, "remove the blank space above it")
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

bool jsonl_detect(const struct source *source)
{
    const char *end = source->end, *at = skip_spaces(source->next, end);
    if (at < end && *at == '[') at = skip_spaces(at + 1, end);
    if (at == end || *at != '{') return false;
    at = skip_spaces(at + 1, end);
    if (at == end || *at != '"' || !(at = skip_value(at, end))) return false;
    at = skip_spaces(at, end);
    return at < end && *at == ':';
}

const struct format jsonl_format = {
    .name = "jsonl",
    .traits = TEXT_TRAITS | FORMAT_COLUMNS | FORMAT_PARTS,
    .extension = ".jsonl .jsonl.gz .ndjson .ndjson.gz .json .json.gz",
    .open = text_file_open,
    .read_rows = jsonl_read,
    TEXT_EXPORT,
};
