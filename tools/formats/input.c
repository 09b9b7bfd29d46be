/* Opens an input: detects its format, and provides the helpers that the formats' readers share. */
#include "folder.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

struct allocation {
    struct allocation *next;
    max_align_t bytes[];
};

void *input_allocate(struct input *input, size_t count, size_t item_bytes)
{
    struct allocation *block = cli_allocate(1, sizeof *block + count * item_bytes);
    block->next = input->allocations;
    input->allocations = block;
    return block->bytes;
}

char *input_text(struct input *input, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t bytes = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = input_allocate(input, bytes, 1);
    va_start(arguments, format);
    vsnprintf(text, bytes, format, arguments);
    va_end(arguments);
    return text;
}

void input_close(struct input *input)
{
    words_close(input->words);
    for (struct allocation *next; input->allocations; input->allocations = next) {
        next = input->allocations->next;
        free(input->allocations);
    }
}

void name_list_add(struct name_list *list, const char *name)
{
    enum { SHOWN = 8 };
    size_t used = strlen(list->text), free_bytes = sizeof list->text - used;
    if (list->count < SHOWN)
        snprintf(list->text + used, free_bytes, "%s'%.120s'", used ? ", " : "", name);
    if (list->count++ == SHOWN) snprintf(list->text + used, free_bytes, " and more");
}

bool input_set_dim(struct input *input, const char *path, uint64_t dim)
{
    uint32_t known = input->description.dim;
    if (dim < 1 || dim > EMBTIER_MAX_DIM)
        return REFUSE("%s: its rows have %s values, and a table's have 1 to %s", path,
                      cli_count(dim).text, cli_count(EMBTIER_MAX_DIM).text);
    if (known && dim != known && input->request->dim)
        return REFUSE("%s: its rows have %u values, but --dim is %u; correct it, or leave it out",
                      path, (unsigned)dim, known);
    if (known && dim != known)
        return REFUSE("%s: its rows have %u values, but its description says %u", path,
                      (unsigned)dim, known);
    input->description.dim = (uint32_t)dim;
    return true;
}

bool input_describe(struct input *input, const json_t *json, const char *path)
{
    struct description description;
    if (!description_read(json, path, &description) || !input_set_dim(input, path, description.dim))
        return false;
    input->description = description;
    input->is_described = true;
    return true;
}

bool input_set_type(struct input *input, const char *path, enum value_type type)
{
    struct description *description = &input->description;
    const char *const *row_types = embtier_names(EMBTIER_LIST_ROW_TYPES);
    int row_type = name_index(row_types, value_names[type]);
    if (!row_types[row_type] || row_type == EMBTIER_INT8)
        return REFUSE("%s: its rows are %s; save them as float32, float16, bfloat16, float64, "
                      "int32 or int64",
                      path,
                      value_names[type] ? value_names[type] : "of a type that cannot be read");
    if (input->is_described)
        return !value_is_integer(row_type_in_calls(description->row_type)) ||
               row_type == (int)description->row_type ||
               REFUSE("%s: its rows are %s, but its description says %s", path, value_names[type],
                      cli_row_type_name(description->row_type));
    /* NumPy's default type is float64, but such a table cannot be trained or pooled. */
    description->row_type = row_type == EMBTIER_FLOAT64 ? EMBTIER_FLOAT32 : row_type;
    return true;
}

/* Detects the format of a regular file. Pipes and gzip data stay undetected, because only word
 * vectors can be read from them. */
static bool recognise_file(struct input *input)
{
    const char *path = input->request->path;
    char start[FORMAT_MAGIC_BYTES] = "";
    struct stat status;
    if (strcmp(path, "-") == 0 || stat(path, &status) != 0 || !S_ISREG(status.st_mode)) return true;
    if (status.st_size >= (off_t)sizeof start && !file_read(path, 0, start, sizeof start))
        return false;
    input->format = format_of_file(path, start);
    return true;
}

/* Rejects flags that do not apply to the format. Ignoring one would silently import other keys or
 * rows than the user asked for. */
static bool check_flags(const struct input *input)
{
    const struct input_request *request = input->request;
    unsigned traits = input->format->traits;
    const struct {
        const char *name;
        bool is_given, applies;
    } flags[] = {
        {"name", request->name, traits & FORMAT_MANY_TABLES},
        {"keys", request->keys, traits & FORMAT_ARRAYS},
        {"words", request->words, traits & FORMAT_ARRAYS},
        {"dense", request->is_dense, traits & FORMAT_ARRAYS},
        {"key-type", request->key_type != VALUE_OTHER, traits & FORMAT_FOLDER},
        {"value-type", request->value_type != VALUE_OTHER, traits & FORMAT_FOLDER},
        {"integer-words", request->has_integer_words, request->words || traits & FORMAT_WORDS}};
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        if (flags[i].is_given && !flags[i].applies)
            return REFUSE("%s: it is %s, to which --%s does not apply", request->path,
                          input->format->name, flags[i].name);
    return true;
}

bool input_open(struct input *input, const struct input_request *request)
{
    *input = (struct input){
        .request = request, .format = request->format, .description = description_default()};
    input->description.dim = (uint32_t)request->dim;

    bool ok = true, is_folder = false;
    if (!input->format || input->format->open_folder) ok = folder_open(input, &is_folder);
    if (ok && !is_folder && !input->format) ok = recognise_file(input);
    if (ok && !is_folder) ok = input->format ? input->format->open(input) : words_open(input);
    if (!ok || !check_flags(input)) return false;
    if (request->drops_state) {
        description_drop_state(&input->description);
        input->has_slots = false;
    }
    return input->description.dim > 0 ||
           REFUSE("%s: it has no rows to tell the dim by; give --dim", request->path);
}
