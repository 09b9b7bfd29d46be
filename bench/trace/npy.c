/* Reads the ids of a NumPy .npy file: arrays of integers with one or two dimensions, one after
 * another. */
#include "reader.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { MAGIC_BYTES = 6, MAX_HEADER_BYTES = 10000 };

struct array {
    bool is_big_endian, is_signed;
    size_t item_bytes;
    uint64_t rows, width;
};

bool npy_recognise(const struct source *source)
{
    return source->end - source->next >= MAGIC_BYTES &&
           memcmp(source->next, "\x93NUMPY", MAGIC_BYTES) == 0;
}

static uint64_t decode(const char *item, const struct array *array)
{
    uint64_t value = 0;
    for (size_t i = 0; i < array->item_bytes; i++) {
        unsigned char byte = item[array->is_big_endian ? i : array->item_bytes - 1 - i];
        if (i == 0 && array->is_signed && byte >= 0x80) value = UINT64_MAX;
        value = value << 8 | byte;
    }
    return value;
}

static bool fail_header(struct source *source)
{
    return source_fail(source, 0, "its .npy header is cut short or damaged; save it again");
}

/* The header is a Python dict, such as {'descr': '<i8', 'fortran_order': False, 'shape': (9,)}. */
static bool take_header(struct source *source, char *header_out)
{
    const char *bytes = source_take(source, MAGIC_BYTES + 2);
    if (!bytes) return fail_header(source);
    int version = (unsigned char)bytes[MAGIC_BYTES];
    if (version < 1 || version > 3)
        return source_fail(source, 0, "it is .npy version %d; only 1 to 3 are known", version);

    struct array length_type = {.item_bytes = version == 1 ? 2 : 4};
    bytes = source_take(source, length_type.item_bytes);
    if (!bytes) return fail_header(source);
    uint64_t length = decode(bytes, &length_type);
    bytes = length <= MAX_HEADER_BYTES ? source_take(source, length) : NULL;
    if (!bytes) return fail_header(source);
    memcpy(header_out, bytes, length);
    header_out[length] = '\0';
    return true;
}

static const char *value_of(const char *header, const char *key)
{
    const char *at = strstr(header, key);
    return at ? at + strlen(key) + strspn(at + strlen(key), "'\": ") : "";
}

static bool parse_type(struct source *source, const char *type, struct array *array)
{
    char order, kind, size;
    int length = (int)strcspn(type, "'\"");
    if (length == 0) return fail_header(source);
    if (length != 3 || sscanf(type, "%c%c%c", &order, &kind, &size) != 3 || !strchr("<>|", order) ||
        !strchr("iu", kind) || !strchr("1248", size))
        return source_fail(source, 0,
                           "its dtype is %.*s, and ids must be integers; save "
                           "array.astype('int64'), or write text ids one a line",
                           *type == '[' ? 10 : length, *type == '[' ? "structured" : type);
    array->is_big_endian = order == '>';
    array->is_signed = kind == 'i';
    array->item_bytes = (size_t)(size - '0');
    return true;
}

static bool parse_shape(struct source *source, const char *shape, struct array *array)
{
    uint64_t sizes[2] = {1, 1}, ids;
    size_t dimensions = 0;
    if (*shape++ != '(') return fail_header(source);
    for (char *end; isdigit((unsigned char)*shape); shape = end + strspn(end, "L, ")) {
        uint64_t size = strtoull(shape, &end, 10);
        if (dimensions < 2) sizes[dimensions] = size;
        dimensions++;
    }
    if (*shape != ')' || __builtin_mul_overflow(sizes[0], sizes[1], &ids))
        return fail_header(source);
    if (dimensions > 2)
        return source_fail(source, 0, "it has %zu dimensions, not 1 or 2; save array.reshape(-1)",
                           dimensions);
    array->rows = sizes[0];
    array->width = sizes[1];
    return true;
}

static bool check_columns(struct source *source, const struct columns *columns, uint64_t width)
{
    if (columns->has_names)
        return source_fail(source, 0, ".npy columns have no names; give --columns numbers from 1");
    if (columns->count > 0 && width > MAX_COLUMNS)
        return source_fail(source, 0, "it has %s columns, and the limit with --columns is %d",
                           cli_count(width).text, MAX_COLUMNS);
    for (size_t i = 0; i < columns->count; i++)
        if (columns->picked[i].index >= width)
            return source_fail(source, 0, "there is no column %zu, for the array has %s",
                               columns->picked[i].index + 1, cli_count(width).text);
    return true;
}

static bool read_items(struct source *source, const struct array *array,
                       const struct columns *columns, struct sink *sink)
{
    uint64_t total = array->rows * array->width;
    size_t step = columns->count ? array->width : 1, picked = columns->count ? columns->count : 1;
    for (uint64_t done = 0; done < total; done += step) {
        const char *row = source_take(source, step * array->item_bytes);
        if (!row)
            return source_fail(source, 0, "it is cut short after %s of %s values; copy it again",
                               cli_count(done).text, cli_count(total).text);
        for (size_t i = 0; i < picked; i++) {
            size_t index = columns->count ? columns->picked[i].index : 0;
            if (!sink_add(sink, i, decode(row + index * array->item_bytes, array))) return false;
        }
    }
    return true;
}

static bool read_array(struct source *source, const struct trace_options *options,
                       struct sink *sink)
{
    char header[MAX_HEADER_BYTES + 1] = "";
    struct array array = {0};
    if (!take_header(source, header) || !parse_type(source, value_of(header, "descr"), &array) ||
        !parse_shape(source, value_of(header, "shape"), &array) ||
        !check_columns(source, options->columns, array.width))
        return false;

    if (array.rows > 1 && array.width > 1) {
        if (*value_of(header, "fortran_order") == 'T')
            return source_fail(source, 0,
                               "it is in Fortran order, which cannot be streamed by row; save "
                               "numpy.ascontiguousarray(array)");
        if (options->columns->count == 0 && sink->id_count == 0)
            cli_note("%s: its %s columns are read as one stream of ids; if each is a feature of "
                     "its own, pick them with --columns",
                     source->name, cli_count(array.width).text);
    }
    return read_items(source, &array, options->columns, sink);
}

bool npy_read(struct source *source, const struct trace_options *options, struct sink *sink)
{
    if (options->separator || options->has_skip)
        return source_fail(source, 0, "it is .npy; --separator and --skip are for text");
    do
        if (!read_array(source, options, sink)) return false;
    while (source_peek(source, MAGIC_BYTES) && npy_recognise(source));
    if (source_peek(source, 1))
        return source_fail(source, 0,
                           "more data follows the array, and is not .npy; save it again");
    return !source->failed;
}
