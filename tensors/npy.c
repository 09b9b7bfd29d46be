/* Reads and writes the header of an .npy array: a Python dict such as
 * {'descr': '<i8', 'fortran_order': False, 'shape': (9,)}. */
#include "npy.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAGIC_BYTES = 6, MAX_DICT_BYTES = 10000, ALIGNMENT = 64, COUNT_DIGITS = 20 };

static size_t dict_offset(const char start[NPY_START_BYTES])
{
    return start[MAGIC_BYTES] == 1 ? MAGIC_BYTES + 4 : MAGIC_BYTES + 6;
}

size_t npy_header_bytes(const char start[NPY_START_BYTES])
{
    uint32_t length = 0;
    memcpy(&length, start + MAGIC_BYTES + 2, dict_offset(start) - MAGIC_BYTES - 2);
    return length >= 2 && length <= MAX_DICT_BYTES ? dict_offset(start) + length : NPY_START_BYTES;
}

/* Each take_ function consumes one token, with the commas and spaces after it. */
static bool take_mark(const char **text, char mark)
{
    if (**text != mark) return false;
    *text += 1 + strspn(*text + 1, ", ");
    return true;
}

static bool take_string(const char **text, char *string_out, size_t capacity)
{
    char quote = **text;
    const char *end = quote == '\'' || quote == '"' ? strchr(*text + 1, quote) : NULL;
    if (!end) return false;
    snprintf(string_out, capacity, "%.*s", (int)(end - *text - 1), *text + 1);
    *text = end;
    return take_mark(text, quote);
}

static bool take_shape(const char **text, struct shape *shape)
{
    if (!take_mark(text, '(')) return false;
    for (char *end; isdigit((unsigned char)**text); *text = end + strspn(end, "L, "))
        if (!shape_add(shape, strtoull(*text, &end, 10))) return false;
    return take_mark(text, ')');
}

static bool take_field(const char **text, struct npy_header *header)
{
    if (header->field_count == NPY_MAX_FIELDS) return false;
    struct npy_field *field = &header->fields[header->field_count++];
    *field = (struct npy_field){.offset = header->item_bytes, .shape = {1, 1, 1}};
    if (header->is_structured &&
        !(take_mark(text, '(') && take_string(text, field->name, sizeof field->name)))
        return false;
    if (!take_string(text, field->dtype, sizeof field->dtype) || strlen(field->dtype) < 2 ||
        !strchr("<>|", field->dtype[0]))
        return false;
    if (header->is_structured &&
        !((**text != '(' || take_shape(text, &field->shape)) && take_mark(text, ')')))
        return false;

    field->type = name_index(value_npy_names, field->dtype + 1);
    uint64_t bytes = strtoull(field->dtype + 2, NULL, 10) * (field->dtype[1] == 'U' ? 4 : 1);
    return (field->type == VALUE_OTHER || bytes == value_bytes(field->type)) &&
           !__builtin_mul_overflow(bytes, field->shape.width, &bytes) &&
           !__builtin_add_overflow(header->item_bytes, bytes, &header->item_bytes);
}

static bool take_entry(const char **text, struct npy_header *header, bool *has_shape)
{
    char key[16];
    if (!take_string(text, key, sizeof key) || !take_mark(text, ':')) return false;
    if (strcmp(key, "shape") == 0)
        return !*has_shape && (*has_shape = take_shape(text, &header->shape));
    if (strcmp(key, "fortran_order") == 0) {
        header->is_fortran = **text == 'T';
        *text += strspn(*text, "TrueFals, ");
        return true;
    }
    if (strcmp(key, "descr") != 0 || header->field_count > 0) return false;
    header->is_structured = take_mark(text, '[');
    do
        if (!take_field(text, header)) return false;
    while (header->is_structured && !take_mark(text, ']'));
    return true;
}

bool npy_parse(const char *bytes, size_t byte_count, struct npy_header *header)
{
    *header = (struct npy_header){
        .shape = {0, 1, 1}, .problem = "its .npy header is cut short or damaged; save it again"};
    if (byte_count < NPY_START_BYTES || memcmp(bytes, NPY_MAGIC, MAGIC_BYTES) != 0) return false;
    int version = (unsigned char)bytes[MAGIC_BYTES];
    if (version < 1 || version > 3) {
        snprintf(header->problem, sizeof header->problem,
                 "it is .npy version %d; only 1 to 3 are known", version);
        return false;
    }
    if (byte_count < npy_header_bytes(bytes)) return false;

    char dict[MAX_DICT_BYTES + 1] = "";
    const char *text = dict;
    bool has_shape = false;
    memcpy(dict, bytes + dict_offset(bytes), npy_header_bytes(bytes) - dict_offset(bytes));
    if (!take_mark(&text, '{')) return false;
    while (*text != '}') {
        if (take_entry(&text, header, &has_shape)) continue;
        if (header->is_structured && !has_shape)
            snprintf(header->problem, sizeof header->problem,
                     "its structured dtype is damaged, nested, or has over %d fields; save only "
                     "the fields that are needed",
                     NPY_MAX_FIELDS);
        return false;
    }
    return has_shape && header->field_count > 0;
}

size_t npy_make_header(char header[NPY_MAX_HEADER_BYTES], const char *descr, struct shape shape)
{
    enum { START = MAGIC_BYTES + 4 };
    char rows[COUNT_DIGITS + 2] = "", width[COUNT_DIGITS + 2] = "";
    if (shape.dimensions > 0) snprintf(rows, sizeof rows, "%" PRIu64 ",", shape.rows);
    if (shape.dimensions > 1) snprintf(width, sizeof width, " %" PRIu64, shape.width);
    size_t used =
        START + (size_t)snprintf(header + START, MAX_DICT_BYTES,
                                 "{'descr': %s, 'fortran_order': False, 'shape': (%s%s), }", descr,
                                 rows, width);
    size_t length = ((used - strlen(rows) + sizeof rows) / ALIGNMENT + 1) * ALIGNMENT;
    const char start[START] = {'\x93',
                               'N',
                               'U',
                               'M',
                               'P',
                               'Y',
                               1,
                               0,
                               (char)(length - START),
                               (char)((length - START) >> 8)};
    memcpy(header, start, START);
    memset(header + used, ' ', length - used);
    header[length - 1] = '\n';
    return length;
}
