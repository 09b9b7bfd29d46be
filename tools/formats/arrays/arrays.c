/* Picks a table's rows, keys and state from the arrays of an .npy, .npz or safetensors file. */
#include "tensors/checkpoint.h"
#include "tools/formats/input.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

static const struct column *named(struct arrays arrays, const char *const *names)
{
    for (; *names; names++)
        for (size_t i = 0; i < arrays.count; i++)
            if (strcasecmp(arrays.items[i].name, *names) == 0) return &arrays.items[i];
    return NULL;
}

static bool is_keys(const struct column *array)
{
    return (value_is_integer(array->type) || array->characters > 0) &&
           array->shape.dimensions > 0 && array->shape.width == 1;
}

/* Ids are sometimes saved as floats, so a float vector may be keys unless its name marks it as a
 * model parameter. */
static bool may_be_keys(const struct column *array)
{
    bool is_parameter = value_is_float(array->type) &&
                        (strcasestr(array->name, "bias") || strcasestr(array->name, "scale") ||
                         strcasestr(array->name, "weight"));
    return array->shape.dimensions > 0 && array->shape.width == 1 && !is_parameter;
}

static bool is_matrix(const struct column *array)
{
    return array->shape.dimensions == 2;
}

static bool is_matrix_of_rows(const struct column *array)
{
    return is_matrix(array) && !is_keys(array);
}

static bool is_token_table(const struct column *array)
{
    return is_matrix(array) && is_token_table_name(array->name);
}

/* Returns the only array that passes the test, or NULL if none or several do. */
static const struct column *only(struct arrays arrays, bool (*test)(const struct column *),
                                 struct name_list *choices)
{
    const struct column *found = NULL;
    *choices = (struct name_list){0};
    for (size_t i = 0; i < arrays.count; i++)
        if (test(&arrays.items[i])) name_list_add(choices, (found = &arrays.items[i])->name);
    return choices->count == 1 ? found : NULL;
}

static const struct column *pick_rows(const struct input *input, struct arrays arrays)
{
    const struct input_request *request = input->request;
    struct name_list matrices, tokens;
    const struct column *rows = only(arrays, is_matrix, &matrices);
    if (request->name) {
        for (size_t i = 0; i < arrays.count; i++)
            if (strcmp(arrays.items[i].name, request->name) == 0) return &arrays.items[i];
        cli_fail("%s: it has no array '%s'; its matrices are %s", request->path, request->name,
                 matrices.count ? matrices.text : "none");
        return NULL;
    }
    if (arrays.count == 1) return arrays.items;
    if (!rows) rows = named(arrays, NAMES("rows", "weights", "values", request->table));
    if (!rows) rows = only(arrays, is_matrix_of_rows, &tokens);
    if (!rows && (rows = only(arrays, is_token_table, &tokens)))
        cli_note("%s: of its %zu matrices this takes '%s'; --name picks another", request->path,
                 matrices.count, rows->name);
    if (!rows && matrices.count == 0) cli_fail("%s: it holds no matrix", request->path);
    if (!rows && matrices.count > 0)
        cli_fail("%s: it holds %zu matrices; choose one with --name: %s", request->path,
                 matrices.count, matrices.text);
    return rows;
}

static bool pick_keys(struct input *input, struct arrays arrays, struct part *part)
{
    const struct input_request *request = input->request;
    const struct column *keys =
        named(arrays, request->keys ? NAMES(request->keys) : NAMES("keys", "key", "ids", "id"));
    if (request->is_dense || request->words) return true;
    if (!keys && request->keys) {
        struct arrays others;
        if (file_is_absent(request->keys))
            return REFUSE("--keys '%s' is neither an array in %s nor a file", request->keys,
                          request->path);
        if (!npy_list(input, request->keys, &others)) return false;
        if (others.count != 1) return REFUSE("%s: it must hold one array, of keys", request->keys);
        keys = others.items;
    }
    /* A vector under any other name may still be the keys. */
    for (size_t i = 0; !keys && i < arrays.count; i++) {
        const struct column *array = &arrays.items[i];
        bool must_fit = arrays.count > 2 || value_is_float(array->type);
        if (array->name == part->rows.name || !may_be_keys(array) ||
            (must_fit && array->shape.rows != part->rows.shape.rows))
            continue;
        if (must_fit)
            return REFUSE("%s: '%s' may be the keys; name the keys with --keys, or number the "
                          "rows with --dense",
                          request->path, array->name);
        keys = array;
    }
    if (!keys) return true;
    if (!is_keys(keys))
        return REFUSE("%s: the keys, '%s', are not a list of integers or strings; convert them, or "
                      "give --words, a file with one id a line",
                      keys->path, keys->name);
    part->keys = *keys;
    if (keys->type == VALUE_UINT64 && input->description.key_type != EMBTIER_KEY_TEXT)
        input->description.key_type = EMBTIER_KEY_UINT64;
    if (keys->characters > 0) {
        input->read_ids = npy_read_strings;
        input->description.key_type = EMBTIER_KEY_TEXT;
    }
    return keys->shape.rows == part->rows.shape.rows ||
           REFUSE("%s: there are %s keys for %s rows; name the keys with --keys, or number the "
                  "rows with --dense",
                  keys->path, cli_count(keys->shape.rows).text,
                  cli_count(part->rows.shape.rows).text);
}

/* Picks an optional array that accompanies the rows, by one of its names, and checks its shape. */
static bool take_companion(struct arrays arrays, const char *const *names, enum value_type type,
                           uint64_t width, const struct part *part, struct column *column_out)
{
    const struct column *array = named(arrays, names);
    if (!array) return true;
    *column_out = *array;
    return (array->shape.rows == part->rows.shape.rows && array->shape.width == width &&
            array->shape.dimensions <= 2 && array->type != VALUE_OTHER &&
            value_is_integer(array->type) == value_is_integer(type)) ||
           REFUSE("%s: '%s' should be %s rows of %s %s; --no-state leaves out slots, counts and "
                  "timestamps",
                  array->path, array->name, cli_count(part->rows.shape.rows).text,
                  cli_count(width).text, value_names[type]);
}

static bool take_state(struct input *input, struct arrays arrays, struct part *part)
{
    struct column all = {0};
    /* Without an embedded description, --optimizer says which optimizer the slots belong to. */
    if (!input->is_described && input->request->optimizer)
        description_set_optimizer(&input->description, input->request->optimizer);
    struct slots slots = description_slots(&input->description);
    const struct column *array = named(arrays, NAMES("slots"));
    if (array && array->shape.width > 0 && slots.count == 0)
        return REFUSE("%s: it has slots, and does not say whose; name the --optimizer, or import "
                      "the weights alone with --no-state",
                      array->path);
    if (!take_companion(arrays, NAMES("slots"), VALUE_FLOAT32, slots.floats, part, &all) ||
        !take_companion(arrays, NAMES("counts", "count"), VALUE_UINT32, 1, part, &part->counts) ||
        !take_companion(arrays, NAMES("timestamps", "timestamp"), VALUE_UINT64, 1, part,
                        &part->timestamps))
        return false;
    input->has_slots = all.path && slots.count > 0;
    for (size_t i = 0; i < slots.count; i++)
        part->slots[i] = column_slice(all, i * slots.width, slots.width);
    return true;
}

static bool read_exported_ids(struct input *input, const struct part *part, uint64_t first,
                              size_t count)
{
    int64_t *ends = cli_allocate(count + 1, sizeof *ends);
    size_t lead = first > 0; /* A row's id starts where that of the row before it ends. */
    bool ok = column_read(&part->id_ends, first - lead, count + lead,
                          (struct matrix){ends + 1 - lead, VALUE_INT64, sizeof *ends});
    for (size_t i = 0; ok && i < count; i++)
        ok = (0 <= ends[i] && ends[i] <= ends[i + 1] &&
              ends[i + 1] - ends[i] <= EMBTIER_MAX_TEXT_BYTES &&
              (uint64_t)ends[i + 1] <= part->id_bytes.shape.rows) ||
             REFUSE("%s: 'id_ends' is damaged in row %s; copy or export it again",
                    part->id_ends.path, cli_count(first + i).text);
    size_t byte_count = ok ? (size_t)(ends[count] - ends[0]) : 0;
    char *bytes = cli_allocate(byte_count + 1, 1);
    ok = ok && (byte_count == 0 || column_read(&part->id_bytes, (uint64_t)ends[0], byte_count,
                                               (struct matrix){bytes, VALUE_UINT8, 1}));
    for (size_t i = 0; ok && i < count; i++)
        ids_add(&input->ids, bytes + (ends[i] - ends[0]), (size_t)(ends[i + 1] - ends[i]));
    free(bytes);
    free(ends);
    return ok;
}

/* Takes the ids of a text table's export, unless the flags ask for other keys. */
static bool take_exported_ids(struct input *input, struct arrays arrays, struct part *part)
{
    const struct input_request *request = input->request;
    const struct column *bytes = named(arrays, NAMES("id_bytes"));
    if (request->is_dense) input->description.key_type = EMBTIER_KEY_INT64;
    if (!bytes || !named(arrays, NAMES("id_ends")) || request->keys || request->words ||
        request->is_dense)
        return true;
    if (bytes->type != VALUE_UINT8 || bytes->shape.width != 1)
        return REFUSE("%s: 'id_bytes' should be a list of uint8", bytes->path);
    part->id_bytes = *bytes;
    input->read_ids = read_exported_ids;
    input->description.key_type = EMBTIER_KEY_TEXT;
    return take_companion(arrays, NAMES("id_ends"), VALUE_INT64, 1, part, &part->id_ends);
}

static bool take_type(struct input *input, struct arrays arrays, struct part *part)
{
    if (part->rows.type == VALUE_UINT8 &&
        !(take_companion(arrays, NAMES("scale"), VALUE_FLOAT32, 1, part, &part->scale) &&
          take_companion(arrays, NAMES("bias"), VALUE_FLOAT32, 1, part, &part->bias)))
        return false;
    if (!part->scale.path || !part->bias.path)
        return input_set_type(input, part->rows.path, part->rows.type);
    input->description.row_type = EMBTIER_INT8;
    return true;
}

bool arrays_take(struct input *input, struct arrays arrays)
{
    const struct input_request *request = input->request;
    const struct column *rows = pick_rows(input, arrays);
    if (!rows) return false;
    size_t dimensions = rows->shape.dimensions;
    if (dimensions != 2 && !(dimensions == 1 && request->dim == 1))
        return REFUSE("%s: the array has %zu dimension%s, not 2; save array.reshape(-1, dim)",
                      request->path, dimensions, dimensions == 1 ? "" : "s");

    struct part *part = input_allocate(input, 1, sizeof *part);
    part->rows = *rows;
    input->parts = (struct parts){part, 1, rows->shape.rows};
    bool may_have_state = !request->drops_state && rows == named(arrays, NAMES("rows", "weights"));
    return input_set_dim(input, request->path, rows->shape.width) &&
           take_type(input, arrays, part) && take_exported_ids(input, arrays, part) &&
           (input->read_ids || pick_keys(input, arrays, part)) &&
           (!may_have_state || take_state(input, arrays, part)) &&
           (!request->words || word_list_open(input));
}
