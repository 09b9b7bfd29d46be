/* The safetensors format: a length, a JSON header with each tensor's type, shape and offsets, and
 * then the tensors without gaps. An export puts the table's description in the header's
 * metadata. */
#include "safetensors.h"

#include "output.h"

#include <stdlib.h>
#include <string.h>

enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100000000 };

static bool take_tensor(struct input *input, const char *path, const char *name, json_t *json,
                        uint64_t start, struct column *tensor, uint64_t *end_out)
{
    const char *dtype = NULL;
    json_t *sizes = NULL;
    json_int_t from = 0, to = 0;
    struct shape shape = {0, 1, 1};
    bool ok = json_unpack(json, "{s:s,s:o,s:[II!]}", "dtype", &dtype, "shape", &sizes,
                          "data_offsets", &from, &to) == 0 &&
              json_is_array(sizes) && 0 <= from && from <= to;
    for (size_t i = 0; ok && i < json_array_size(sizes); i++) {
        const json_t *size = json_array_get(sizes, i);
        ok = json_is_integer(size) && shape_add(&shape, (uint64_t)json_integer_value(size));
    }
    enum value_type type = name_index(value_tensor_names, dtype);
    if (!ok || (type != VALUE_OTHER &&
                shape.rows * shape.width * value_bytes(type) != (uint64_t)(to - from)))
        return REFUSE("%s: the header's entry for '%s' is damaged; copy or save it again", path,
                      name);
    *tensor = column_packed(path, type, start + (uint64_t)from, shape);
    tensor->name = input_text(input, "%s", name);
    if (start + (uint64_t)to > *end_out) *end_out = start + (uint64_t)to;
    return true;
}

static bool take_header(struct input *input, const char *path, json_t *header, uint64_t start,
                        uint64_t file_bytes, struct safetensors *file_out)
{
    const char *name;
    struct arrays tensors = {input_allocate(input, json_object_size(header), sizeof(struct column)),
                             0};
    uint64_t end = start;
    json_t *entry;
    json_object_foreach (header, name, entry) {
        if (strcmp(name, "__metadata__") != 0 &&
            !take_tensor(input, path, name, entry, start, &tensors.items[tensors.count++], &end))
            return false;
    }
    if (end != file_bytes)
        return REFUSE("%s: it is %s, with %s bytes where its header needs %s; copy it again", path,
                      end > file_bytes ? "cut short" : "too long", cli_count(file_bytes).text,
                      cli_count(end).text);

    const char *text =
        json_string_value(json_object_get(json_object_get(header, "__metadata__"), "embtier"));
    *file_out = (struct safetensors){tensors, text ? input_text(input, "%s", text) : NULL};
    return true;
}

/* The format has no magic number, but the header's length fits 32 bits, and JSON follows it. */
static bool safetensors_detect(const char start[FORMAT_MAGIC_BYTES])
{
    return memcmp(start + 4, "\0\0\0\0{", 5) == 0;
}

bool safetensors_list(struct input *input, const char *path, struct safetensors *file_out)
{
    uint64_t file_bytes, length;
    if (!file_size(path, &file_bytes) || !file_read(path, 0, &length, LENGTH_BYTES)) return false;
    if (length > MAX_HEADER_BYTES)
        return REFUSE("%s: it does not begin as safetensors does; if it is compressed or a Git LFS "
                      "pointer, unpack or fetch it",
                      path);
    if (LENGTH_BYTES + length > file_bytes)
        return REFUSE("%s: it is cut short within its header; copy it again", path);

    char *text = input_allocate(input, length, 1);
    if (!file_read(path, LENGTH_BYTES, text, length)) return false;
    json_error_t error = {.text = ""};
    json_t *header = json_loadb(text, length, JSON_REJECT_DUPLICATES, &error);
    bool ok = json_is_object(header)
                  ? take_header(input, path, header, LENGTH_BYTES + length, file_bytes, file_out)
                  : REFUSE("%s: its header is damaged (%s); copy it again", path, error.text);
    json_decref(header);
    return ok;
}

/* The widest types come first, so that every tensor is aligned. */
static char *make_header(const struct output *output, uint64_t *offsets_out)
{
    char *description = output_description(output);
    json_t *header = json_pack("{s:{s:s}}", "__metadata__", "embtier", description);
    json_int_t offset = 0, rows = (json_int_t)output->row_count;
    bool ok = true;
    for (size_t bytes = 8; bytes > 0; bytes /= 2) {
        for (size_t i = 0; i < output->field_count; i++) {
            const struct output_field *field = &output->fields[i];
            if (value_bytes(field->type) != bytes) continue;
            json_int_t end = offset + rows * (json_int_t)field_bytes(field);
            json_t *shape =
                json_pack(field->width ? "[II]" : "[I]", rows, (json_int_t)field->width);
            ok &= json_object_set_new(header, field->name,
                                      json_pack("{s:s,s:o,s:[II]}", "dtype",
                                                value_tensor_names[field->type], "shape", shape,
                                                "data_offsets", offset, end)) == 0;
            offsets_out[i] = (uint64_t)offset;
            offset = end;
        }
    }
    char *text = ok ? json_dumps(header, JSON_COMPACT) : NULL;
    json_decref(header);
    free(description);
    return text;
}

static bool safetensors_begin(struct output *output)
{
    uint64_t offsets[MAX_OUTPUT_FIELDS] = {0};
    char *text = make_header(output, offsets);
    if (!text) return REFUSE("out of memory");
    uint64_t used = strlen(text), length = (used + 7) / 8 * 8;
    int file = output_create(output, NULL);
    bool ok = file >= 0 && output_put(output, file, 0, &length, LENGTH_BYTES) &&
              output_put(output, file, LENGTH_BYTES, text, used) &&
              output_put(output, file, LENGTH_BYTES + used, "       ", length - used);
    for (size_t i = 0; i < output->field_count; i++)
        output_stream(output, file, LENGTH_BYTES + length + offsets[i], &output->fields[i], 1);
    free(text);
    return ok;
}

const struct format safetensors_format = {
    .name = "safetensors",
    .traits = FORMAT_ARRAYS | FORMAT_MANY_TABLES,
    .extension = ".safetensors",
    .detect = safetensors_detect,
    .open = safetensors_open,
    .begin_export = safetensors_begin,
};
