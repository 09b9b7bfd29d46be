/* Parses a safetensors file: a length, a JSON header with each tensor's type, shape and offsets,
 * and then the tensors without gaps. */
#include "internal.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100000000 };

/* The format has no magic number, but the header's length fits 32 bits, and JSON follows it. */
bool is_safetensors(const char *start)
{
    return memcmp(start + 4, "\0\0\0\0{", 5) == 0;
}

/* Returns 0 for a type that nothing here reads. */
static size_t type_bytes(const char *type)
{
    enum value_type known = name_index(value_tensor_names, type);
    return known != VALUE_OTHER ? value_bytes(known) : strncmp(type, "F8_", 3) == 0;
}

static bool take_tensor(const struct model_file *file, const char *name, json_t *json,
                        uint64_t start, uint64_t *end_out)
{
    const char *type = NULL;
    json_t *sizes = NULL;
    json_int_t from = 0, to = 0;
    struct shape shape = {0, 1, 1};
    bool ok = json_unpack(json, "{s:s,s:o,s:[II!]}", "dtype", &type, "shape", &sizes,
                          "data_offsets", &from, &to) == 0 &&
              json_is_array(sizes) && 0 <= from && from <= to;
    for (size_t i = 0; ok && i < json_array_size(sizes); i++) {
        const json_t *size = json_array_get(sizes, i);
        ok = json_is_integer(size) && shape_add(&shape, (uint64_t)json_integer_value(size));
    }
    if (!ok ||
        (type_bytes(type) && shape.rows * shape.width * type_bytes(type) != (uint64_t)(to - from)))
        return REFUSE(file, FAULT_DAMAGE,
                      "the header's entry for '%s' is damaged; copy or save it again", name);
    if (start + (uint64_t)to > *end_out) *end_out = start + (uint64_t)to;
    return add_tensor(file, name, type, shape, start + (uint64_t)from);
}

static bool take_header(const struct model_file *file, json_t *header, uint64_t start)
{
    const char *name;
    uint64_t end = start;
    json_t *entry;
    json_object_foreach (header, name, entry) {
        if (strcmp(name, "__metadata__") != 0 && !take_tensor(file, name, entry, start, &end))
            return false;
    }
    const char *description =
        json_string_value(json_object_get(json_object_get(header, "__metadata__"), "embtier"));
    return check_file_bytes(file, end) &&
           (!description ||
            (file->checkpoint->description = keep_text(file->checkpoint, "%s", description)));
}

bool parse_safetensors(const struct model_file *file)
{
    uint64_t length = 0;
    bool has_length = fread(&length, LENGTH_BYTES, 1, file->stream) == 1;
    if (has_length && length > MAX_HEADER_BYTES)
        return REFUSE(file, FAULT_FORMAT,
                      "it does not begin as safetensors does; if it is compressed or a Git LFS "
                      "pointer, unpack or fetch it");
    if (LENGTH_BYTES + length > file->bytes)
        return REFUSE(file, FAULT_DAMAGE, "it is cut short within its header; copy it again");

    char *text = malloc(length + 1);
    if (!text) return REFUSE(file, FAULT_MEMORY, "out of memory");
    json_error_t error = {.text = ""};
    json_t *header =
        json_loadb(text, fread(text, 1, length, file->stream), JSON_REJECT_DUPLICATES, &error);
    free(text);
    bool ok =
        json_is_object(header)
            ? take_header(file, header, LENGTH_BYTES + length)
            : REFUSE(file, FAULT_DAMAGE, "its header is damaged (%s); copy it again", error.text);
    json_decref(header);
    return ok;
}
