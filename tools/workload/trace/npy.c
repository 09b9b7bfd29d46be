/* Reads the ids of a NumPy .npy file: arrays of integers with one or two dimensions, one after
 * another. */
#include "tools/formats/arrays/npy.h"
#include "reader.h"

struct array {
    bool is_big_endian, is_signed;
    size_t item_bytes;
    uint64_t rows, width;
};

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

static bool take_array(struct source *source, const struct npy_header *header, struct array *array)
{
    const struct npy_field *field = &header->fields[0];
    if (header->is_structured || !value_is_integer(field->type))
        return source_fail(source, 0,
                           "its dtype is %s, and ids must be integers; save "
                           "array.astype('int64'), or write text ids one a line",
                           header->is_structured ? "structured" : field->dtype);
    if (header->shape.dimensions > 2)
        return source_fail(source, 0, "it has %zu dimensions, not 1 or 2; save array.reshape(-1)",
                           header->shape.dimensions);
    *array = (struct array){.is_big_endian = field->dtype[0] == '>',
                            .is_signed = field->dtype[1] == 'i',
                            .item_bytes = header->item_bytes,
                            .rows = header->shape.rows,
                            .width = header->shape.width};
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

static bool read_items(struct source *source, const struct array *array, struct reader *reader)
{
    const struct columns *columns = reader->options->columns;
    uint64_t total = array->rows * array->width;
    size_t step = columns->count ? array->width : 1, picked = columns->count ? columns->count : 1;
    for (uint64_t done = 0; done < total; done += step) {
        const char *row = source_take(source, step * array->item_bytes);
        if (!row)
            return source_fail(source, 0, "it is cut short after %s of %s values; copy it again",
                               cli_count(done).text, cli_count(total).text);
        for (size_t i = 0; i < picked; i++) {
            size_t index = columns->count ? columns->picked[i].index : 0;
            if (!ids_add_integer(reader, &reader->streams[i],
                                 decode(row + index * array->item_bytes, array), array->is_signed))
                return false;
        }
    }
    return true;
}

static bool read_array(struct reader *reader, struct source *source)
{
    const struct trace_options *options = reader->options;
    struct npy_header header;
    struct array array = {0};
    if (!npy_take_header(source, &header) || !take_array(source, &header, &array) ||
        !check_columns(source, options->columns, array.width))
        return false;

    if (array.rows > 1 && array.width > 1) {
        if (header.is_fortran)
            return source_fail(source, 0,
                               "it is in Fortran order, which cannot be streamed by row; save "
                               "numpy.ascontiguousarray(array)");
        if (options->columns->count == 0 && reader->id_count == 0)
            cli_note("%s: its %s columns are read as one stream of ids; if each is a feature of "
                     "its own, pick them with --columns",
                     source->name, cli_count(array.width).text);
    }
    return read_items(source, &array, reader);
}

bool npy_read(struct reader *reader, struct source *source)
{
    if (reader->options->separator || reader->options->has_skip)
        return source_fail(source, 0, "it is .npy; --separator and --skip are for text");
    do
        if (!read_array(reader, source)) return false;
    while (npy_recognise(source));
    if (source_peek(source, 1))
        return source_fail(source, 0,
                           "more data follows the array, and is not .npy; save it again");
    return !source->failed;
}
