/* Reads Parquet through parquet.py. Each message to it gets one reply:
 *
 *   1. The paths, each followed by a NUL. The reply lists the columns of all the files.
 *   2. The columns that each array is to be made of. The reply says where those arrays lie in the
 *      window, a file in memory.
 *   3. An empty message for each batch, which the script then puts in the window. The reply counts
 *      its rows, and is 0 at the end.
 *
 * So the window looks like an export's file of arrays, and is loaded as one. */
#include "parquet.h"

#include "python.h"
#include "tools/formats/text/selection.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct reader {
    struct python python;
    int window;
};

static const char *text_in(const json_t *object, const char *name)
{
    const char *text = json_string_value(json_object_get(object, name));
    return text ? text : "";
}

static uint64_t count_in(const json_t *object, const char *name)
{
    return (uint64_t)json_integer_value(json_object_get(object, name));
}

static bool send_paths(struct input *input, struct python *python)
{
    const struct files *files = &input->files;
    size_t bytes = 0;
    for (size_t i = 0; i < files->count; i++) {
        uint64_t file_bytes;
        const struct format *format = format_of_extension(files->paths[i]);
        if (!file_size(files->paths[i], &file_bytes)) return false;
        if (files->count > 1 && format && format != input->format && !input->request->format)
            return REFUSE("%s: it is %s, and other files are parquet; import it with --merge",
                          files->paths[i], format->name);
        bytes += strlen(files->paths[i]) + 1;
    }
    char *paths = input_allocate(input, bytes, 1), *end = paths;
    for (size_t i = 0; i < files->count; i++) end = stpcpy(end, files->paths[i]) + 1;
    return python_send(python, paths, bytes);
}

/* A schema says for certain what a sample of a text file's rows only suggests. */
static struct survey survey_of(struct input *input, const json_t *columns)
{
    static const char *const kinds[] = {[CELL_MISSING] = "other",
                                        [CELL_TEXT] = "text",
                                        [CELL_LIST] = "list",
                                        [CELL_INTEGER] = "integer",
                                        [CELL_WHOLE] = "",
                                        [CELL_FRACTION] = "float",
                                        NULL};
    struct survey survey = {.count = json_array_size(columns), .rows = SAMPLE_ROWS};
    survey.columns = input_allocate(input, survey.count + 1, sizeof *survey.columns);
    for (size_t i = 0; i < survey.count; i++) {
        const json_t *json = json_array_get(columns, i);
        struct sampled_column *column = &survey.columns[i];
        column->name = text_in(json, "name");
        column->cells[name_index(kinds, text_in(json, "kind")) % CELL_KINDS] = survey.rows;
        column->varies = true;
        column->distinct = json_is_true(json_object_get(json, "repeats")) ? 1 : survey.rows;
        column->skips = !json_is_true(json_object_get(json, "counts_up"));
    }
    return survey;
}

static bool has_column(const struct survey *survey, const char *name)
{
    for (size_t i = 0; i < survey->count; i++)
        if (strcmp(survey->columns[i].name, name) == 0) return true;
    return false;
}

/* A data frame's named index holds the ids, unless another column's name says so more strongly. */
static const char *telling_index(const struct survey *survey, const char *index)
{
    if (!*index) return NULL;
    for (size_t i = 0; i < survey->count; i++) {
        enum id_name name = id_name(survey->columns[i].name);
        if (name > NAME_OF_LABEL && name > id_name(index)) return NULL;
    }
    return index;
}

/* Takes the description, if the files are exports and their rows are the ones asked for. */
static bool describe(struct input *input, const struct survey *survey, const json_t *descriptions)
{
    const struct input_request *request = input->request;
    const char *text = json_string_value(json_array_get(descriptions, 0));
    if (!has_column(survey, "rows") || (request->name && strcmp(request->name, "rows") != 0))
        return true;
    if (json_array_size(descriptions) > 1 && !request->drops_state)
        return REFUSE("%s: the files are not exports of one table at one step; import them one by "
                      "one with --merge, or import the weights alone with --no-state",
                      request->path);
    if (!text || !*text) return true;
    json_t *json = json_loads(text, 0, NULL);
    bool ok = input_describe(input, json, request->path);
    json_decref(json);
    input->description.key_type = EMBTIER_KEY_INT64; /* The id column's type decides this. */
    return ok;
}

static bool select_columns(struct input *input, struct selection *selection, const char *index)
{
    struct input_request *request = input->request, given = *request;
    const struct survey *survey = &selection->survey;
    struct source report = source_of_bytes(request->path, NULL, 0);
    if (input->is_described) request->name = "rows";
    if (!request->keys && !request->is_dense) request->keys = telling_index(survey, index);
    bool ok = selection_make(input, selection, &report);
    *request = given;
    if (!ok) return false;
    /* A stray number, such as a score, must not pass for a vector that cannot be read. */
    if (!request->name && !selection->is_list && selection->dim == 1 && request->dim != 1 &&
        survey->count > 2)
        return REFUSE("%s: no column holds lists of numbers; write the vectors as such lists, or "
                      "if %s alone is the vector, give --dim 1",
                      request->path, column_label(survey, *selection->vector).text);
    /* The ids may be floats or dates, or be in the names of a partitioned data set's folders. */
    if (selection->id == NO_COLUMN && !request->is_dense &&
        (selection->vector_count < survey->count || strchr(request->path, '=')))
        return REFUSE("%s: no column of it holds integers or text that could be the ids; name one "
                      "with --keys, or number the rows with --dense",
                      request->path);
    if (!input->is_described) selection_note_unused(input, selection, request->path);
    return true;
}

/* Returns the second message. */
static json_t *choice_of(const struct input *input, const struct selection *selection)
{
    static const char *const companions[] = {"scale", "bias", "slots", "counts", "timestamps"};
    const struct survey *survey = &selection->survey;
    json_t *vector = json_array(), *ids = json_array(),
           *arrays = json_pack("{s:o}", "rows", vector);
    for (size_t i = 0; arrays && i < selection->vector_count; i++)
        json_array_append_new(vector, json_string(survey->columns[selection->vector[i]].name));
    size_t count = !input->is_described          ? 0
                   : input->request->drops_state ? 2
                                                 : COUNT_OF(companions);
    for (size_t i = 0; i < count; i++)
        if (has_column(survey, companions[i]))
            json_object_set_new(arrays, companions[i], json_pack("[s]", companions[i]));
    if (selection->id != NO_COLUMN)
        json_array_append_new(ids, json_string(survey->columns[selection->id].name));
    return json_pack("{s:o,s:o,s:i}", "arrays", arrays, "ids", ids, "dim",
                     (int)input->description.dim);
}

/* The arrays have no rows until the first batch arrives. */
static bool take_window(struct input *input, const json_t *layout)
{
    struct input_request *request = input->request, given = *request;
    struct arrays arrays = {input_allocate(input, json_array_size(layout), sizeof(struct column)),
                            json_array_size(layout)};
    for (size_t i = 0; i < arrays.count; i++) {
        const json_t *json = json_array_get(layout, i);
        struct shape shape = {count_in(json, "dimensions"), 0, count_in(json, "width")};
        struct column *array = &arrays.items[i];
        *array = column_packed(request->path, name_index(value_names, text_in(json, "type")),
                               count_in(json, "offset"), shape);
        array->name = input_text(input, "%s", text_in(json, "name"));
        array->descriptor = ((struct reader *)input->reader)->window;
        if (count_in(json, "column_bytes") == 0) continue;
        array->row_bytes = array->value_step_bytes;
        array->value_step_bytes = count_in(json, "column_bytes");
    }
    /* These flags name the files' columns, and the window's arrays have an export's names. */
    request->name = "rows";
    request->keys = request->words = NULL;
    bool ok = arrays_take(input, arrays);
    *request = given;
    return ok;
}

static bool take_schema(struct input *input, struct python *python, const json_t *schema)
{
    struct selection selection = {.survey = survey_of(input, json_object_get(schema, "columns"))};
    bool has_numbers = false;
    for (size_t i = 0; i < selection.survey.count; i++)
        has_numbers |= column_kind(&selection.survey.columns[i]) >= CELL_LIST;
    if (!has_numbers && count_in(schema, "rows") == 0)
        return REFUSE("%s: it has no rows; check the job that wrote it", input->request->path);
    if (!describe(input, &selection.survey, json_object_get(schema, "descriptions")) ||
        !select_columns(input, &selection, text_in(schema, "index")) ||
        !python_send_json(python, choice_of(input, &selection)))
        return false;
    json_t *reply = python_receive(python);
    bool ok = reply && take_window(input, json_object_get(reply, "arrays"));
    json_decref(reply);
    input->parts.rows = count_in(schema, "rows");
    return ok;
}

static bool parquet_open(struct input *input)
{
    struct reader *reader = input->reader = input_allocate(input, 1, sizeof *reader);
    struct python *python = &reader->python;
    python->paths = (const char *const *)input->files.paths;
    python->path_count = input->files.count;
    reader->window = memfd_create("parquet", 0);
    if (reader->window < 0) return REFUSE("cannot start Python: %s", strerror(errno));
    json_t *schema = python_start(python, "read", reader->window) && send_paths(input, python)
                         ? python_receive(python)
                         : NULL;
    bool ok = schema && take_schema(input, python, schema);
    json_decref(schema);
    return ok;
}

static bool parquet_refill(struct input *input, struct part *part)
{
    struct python *python = &((struct reader *)input->reader)->python;
    json_t *reply = python_send(python, "", 0) ? python_receive(python) : NULL;
    part->rows.shape.rows = count_in(reply, "rows");
    part->id_bytes.shape.rows = count_in(reply, "id_bytes");
    json_decref(reply);
    if (part->rows.shape.rows == 0) python_stop(python);
    return reply != NULL;
}

static void parquet_close(struct input *input)
{
    struct reader *reader = input->reader;
    python_stop(&reader->python);
    if (reader->window >= 0) close(reader->window);
}

/* A text may begin with these letters too, but not go on with a control character. */
static bool parquet_detect(const char start[FORMAT_MAGIC_BYTES])
{
    return memcmp(start, "PAR1\x15", 5) == 0;
}

const struct format parquet_format = {
    .name = "parquet",
    .traits = FORMAT_COLUMNS | FORMAT_PARTS | FORMAT_OPENS_ALL_FILES | FORMAT_HOLDS_IDS |
              FORMAT_WIDENS_BFLOAT16,
    .extension = ".parquet .parq .pq .parquet.gzip .parquet.snappy",
    .detect = parquet_detect,
    .open = parquet_open,
    .refill = parquet_refill,
    .close = parquet_close,
    .begin_export = parquet_begin,
    .write_rows = parquet_write_rows,
    .end_export = parquet_end,
};
