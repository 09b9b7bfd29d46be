/* Opens an input: detects its format, and provides the helpers that the formats' readers share. */
#include "tools/formats/folders/folder.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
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

static void close_file(struct input *input)
{
    if (input->reader && input->format && input->format->close) input->format->close(input);
    if (input->source) source_close(input->source);
    word_list_close(input->word_list);
    if (input->unpacked) fclose(input->unpacked);
    for (struct allocation *next; input->allocations; input->allocations = next) {
        next = input->allocations->next;
        free(input->allocations);
    }
}

void input_close(struct input *input)
{
    close_file(input);
    files_free(&input->files);
    ids_free(&input->ids);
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
    if (known && dim != known && input->files_opened > 1 && !input->request->dim)
        return REFUSE("%s: its rows have %u values, but those of the files before it have %u", path,
                      (unsigned)dim, known);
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

/* Detects the format of a regular file. Pipes and gzip data stay undetected, because only text
 * can be read from them. */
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
    bool is_text_table = traits & FORMAT_TEXT && traits & FORMAT_COLUMNS;
    const struct {
        const char *name;
        bool is_given, applies;
    } flags[] = {
        {"--name", request->name, traits & (FORMAT_MANY_TABLES | FORMAT_COLUMNS)},
        {"--keys", request->keys, traits & (FORMAT_ARRAYS | FORMAT_COLUMNS)},
        {"--words", request->words, traits & FORMAT_ARRAYS || is_text_table},
        {"--header", request->header,
         request->words || is_text_table ||
             (request->header == HEADER_NO && traits & FORMAT_WORDS)},
        {"--dense", request->is_dense, traits & (FORMAT_ARRAYS | FORMAT_COLUMNS)},
        {"a --key-type other than int64, uint64 or text",
         request->key_type != VALUE_OTHER && request->key_type != VALUE_INT64 &&
             request->key_type != VALUE_UINT64,
         traits & FORMAT_FOLDER},
        {"--value-type", request->value_type != VALUE_OTHER, traits & FORMAT_FOLDER},
        {"--integer-words", request->has_integer_words, request->words || traits & FORMAT_TEXT}};
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        if (flags[i].is_given && !flags[i].applies)
            return REFUSE("%s: it is %s, to which %s does not apply", request->path,
                          input->format->name, flags[i].name);
    return true;
}

/* Closes the current file, and opens the next as one of that dim, or of any if dim is 0. */
static bool open_file(struct input *input, uint32_t dim)
{
    struct input_request *request = input->request;
    close_file(input);
    request->path = input->files.paths[input->files_opened];
    *input = (struct input){.request = request,
                            .files = input->files,
                            .files_opened = input->files_opened + 1,
                            .ids = input->ids,
                            .format = request->format,
                            .description = description_default()};
    input->description.dim = dim;

    bool ok = true, is_folder = false, is_first = input->files_opened == 1;
    if (!input->format || input->format->open_folder) ok = folder_open(input, &is_folder);
    if (ok && !is_folder && !input->format) ok = recognise_file(input);
    if (ok && !is_folder) ok = input->format ? input->format->open(input) : text_file_open(input);
    if (!ok || !check_flags(input)) return false;
    if (request->drops_state) {
        description_drop_state(&input->description);
        input->has_slots = false;
    }
    if (input->parts.count) input->is_numbered = !input->parts.items->keys.path && !input->read_ids;
    if (is_first && input->format->traits & FORMAT_OPENS_ALL_FILES)
        input->files_opened = input->files.count;
    if (is_first && input->files_opened == input->files.count) return true;
    const char *keys_path = input->parts.count ? input->parts.items->keys.path : NULL;
    if (input->files.count > 1 && is_folder)
        return REFUSE("%s: it is of %s, whose files are found by their folder; name only that",
                      request->path, input->format->name);
    if (input->files.count > 1 &&
        (request->words || (keys_path && strcmp(keys_path, request->path) != 0)))
        return REFUSE("a file of keys or words goes with one file of rows, not with %zu; import "
                      "each pair with --merge",
                      input->files.count);
    return is_first || !(input->format->traits & FORMAT_OPENS_ALL_FILES) ||
           REFUSE("%s: it is %s, and the files before it are not; import it with --merge",
                  request->path, input->format->name);
}

bool input_open(struct input *input, struct input_request *request)
{
    *input = (struct input){.request = request, .format = request->format};
    if (!files_list(input)) return false;
    text_file_pair(input);
    do {
        if (!open_file(input, (uint32_t)request->dim)) return false;
    } while (input->description.dim == 0 && input->files_opened < input->files.count);
    return input->description.dim > 0 ||
           REFUSE("%s: it has no rows to tell the dim by; give --dim", request->path);
}

/* Returns what keeps two files from being parts of one table, or NULL. */
static const char *difference_between(const struct input *a, const struct input *b)
{
    const struct description *old = &a->description, *new = &b->description;
    bool shares_reader = a->format->read_rows && a->format->read_rows == b->format->read_rows;
    if (a->format != b->format && !shares_reader) return "format";
    if (a->is_blank || b->is_blank) return NULL;
    if (a->is_numbered != b->is_numbered || (old->key_type != new->key_type && !shares_reader))
        return "kind of keys";
    if (old->row_type != new->row_type) return "type of rows";
    bool shares_state =
        a->has_slots == b->has_slots && old->optimizer.kind ==
                                            new->optimizer.kind &&description_slots(old).floats ==
                                            description_slots(new).floats;
    return shares_state ? NULL : "optimizer state";
}

bool input_open_next(struct input *input)
{
    const struct input last = *input;
    if (!open_file(input, last.description.dim)) return false;
    const char *difference = difference_between(&last, input);
    if (input->is_blank) {
        input->description = last.description;
        input->is_numbered = last.is_numbered;
        input->is_blank = last.is_blank;
    }
    input->guesses_key_type = last.guesses_key_type;
    input->noted_spaces = last.noted_spaces;
    input->has_real_word = last.has_real_word;
    input->words_not_utf8 = last.words_not_utf8;
    input->has_large_key = last.has_large_key;
    input->has_text_id = last.has_text_id;
    input->text_id_is_odd = last.text_id_is_odd;
    memcpy(input->first_text_id, last.first_text_id, sizeof input->first_text_id);
    return !difference ||
           REFUSE("%s: it has another %s than the files before it; import it with --merge",
                  input->request->path, difference);
}
