/* Reads the blocks of columns that Python makes: parquet.py of a Parquet file, and embtier.plan of
 * a data frame, which it writes to standard input. Neither looks at the values.
 *
 * A block has a header in JSON, {"rows": N, "bytes": N, "columns": [...]}, and then that many
 * bytes. A column is {"name", "kind", "has_ends", "is_list", "values", "text_bytes"}. Its bytes are
 *   - with has_ends, an int64 for each row: how many of the values belong to rows up to this one;
 *   - 8 bytes for each value: an int64, a uint64, a double, or where its text ends;
 *   - the text, padded to a multiple of 8 bytes.
 * On standard input, a header is a line that begins with MAGIC. */
#include "reader.h"
#include "tools/formats/parquet/python.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/stat.h>

#define MAGIC "\223COLUMNS"
#define MAX_BLOCK_BYTES (4 * GIB)

enum kind {
    KIND_INT64,
    KIND_UINT64,
    KIND_FLOAT16,
    KIND_FLOAT32,
    KIND_FLOAT64,
    KIND_TEXT,
    KIND_BYTES,
    KIND_OTHER
};
static const char *const kind_names[] = {"int64",   "uint64", "float16", "float32",
                                         "float64", "text",   "bytes"};

struct block_column {
    const char *kind_name;
    enum kind kind;
    int has_ends, is_list;
    json_int_t value_count, text_bytes;
    const uint64_t *ends, *values;
    const char *text;
};

struct block {
    json_t *header;
    json_int_t rows, byte_count;
    char *bytes;
    size_t count;
    struct block_column *columns;
    const char **names;
};

static void block_free(struct block *block)
{
    json_decref(block->header);
    free(block->bytes);
    free(block->columns);
    free(block->names);
}

static bool rises_to(const uint64_t *ends, json_int_t count, json_int_t last)
{
    for (json_int_t i = 1; i < count; i++)
        if (ends[i] < ends[i - 1]) return false;
    return count == 0 || ends[count - 1] == (uint64_t)last;
}

static bool is_size(json_int_t size)
{
    return (uint64_t)size <= MAX_BLOCK_BYTES;
}

/* Takes over the header, and makes room for the bytes. */
static bool block_begin(struct block *block, json_t *header)
{
    *block = (struct block){.header = header,
                            .count = json_array_size(json_object_get(header, "columns"))};
    if (json_unpack(header, "{sIsI}", "rows", &block->rows, "bytes", &block->byte_count) != 0 ||
        !is_size(block->rows) || !is_size(block->byte_count))
        return false;
    block->bytes = cli_allocate((size_t)block->byte_count + 1, 1);
    block->columns = cli_allocate(block->count + 1, sizeof *block->columns);
    block->names = cli_allocate(block->count + 1, sizeof *block->names);
    return true;
}

/* Finds each column's arrays in the bytes. Returns whether they are whole. */
static bool block_locate(struct block *block)
{
    json_int_t offset = 0;
    for (size_t i = 0; i < block->count; i++) {
        struct block_column *column = &block->columns[i];
        if (json_unpack(json_array_get(json_object_get(block->header, "columns"), i),
                        "{sssssbsbsIsI}", "name", &block->names[i], "kind", &column->kind_name,
                        "has_ends", &column->has_ends, "is_list", &column->is_list, "values",
                        &column->value_count, "text_bytes", &column->text_bytes) != 0 ||
            !is_size(column->value_count) || !is_size(column->text_bytes))
            return false;
        while (column->kind < KIND_OTHER &&
               strcmp(column->kind_name, kind_names[column->kind]) != 0)
            column->kind++;
        json_int_t end_count = column->has_ends ? block->rows : 0, start = offset;
        offset += 8 * (end_count + column->value_count) + (column->text_bytes + 7) / 8 * 8;
        if (offset > block->byte_count) return false;
        column->ends = (const uint64_t *)(void *)(block->bytes + start);
        column->values = column->ends + end_count;
        column->text = (const char *)(column->values + column->value_count);
        if (column->kind == KIND_OTHER) continue;
        if (column->has_ends ? !rises_to(column->ends, end_count, column->value_count)
                             : column->value_count != block->rows)
            return false;
        if (column->kind >= KIND_TEXT &&
            !rises_to(column->values, column->value_count, column->text_bytes))
            return false;
    }
    return true;
}

static bool add_float(struct reader *reader, struct stream *stream, enum kind kind, uint64_t bits)
{
    double number, exact = kind == KIND_FLOAT64 ? 0x1p53 : kind == KIND_FLOAT32 ? 0x1p24 : 0x1p11;
    memcpy(&number, &bits, sizeof number);
    if (isnan(number)) return true;
    if (number == floor(number) && fabs(number) < exact)
        return ids_add_integer(reader, stream, (uint64_t)(int64_t)number, true);
    return place_fail(
        reader->place,
        "%s holds %.16g, which is a fraction or may have been rounded; keep ids as integers or "
        "text, and pick only the id columns with --columns",
        stream_label(stream).text, number);
}

static bool add_value(struct reader *reader, struct stream *stream,
                      const struct block_column *column, uint64_t at)
{
    uint64_t value = column->values[at];
    if (column->kind <= KIND_UINT64)
        return ids_add_integer(reader, stream, value, column->kind == KIND_INT64);
    if (column->kind <= KIND_FLOAT64) return add_float(reader, stream, column->kind, value);
    struct text text = {column->text + (at ? column->values[at - 1] : 0), column->text + value};
    return (column->is_list || column->kind == KIND_BYTES ? ids_add_text
                                                          : lists_add_cell)(reader, stream, text);
}

static bool add_rows(struct reader *reader, const struct block *block)
{
    for (uint64_t row = 0; row < (uint64_t)block->rows; row++) {
        reader->place.number++;
        for (struct stream *at = reader->streams; at < reader->streams + reader->stream_count;
             at++) {
            const struct block_column *column = &block->columns[at->index];
            if (column->kind == KIND_OTHER)
                return place_fail(reader->place,
                                  "%s holds values of type %.80s, and ids are integers or text; "
                                  "pick only the id columns with --columns",
                                  stream_label(at).text, column->kind_name);
            uint64_t first = !column->has_ends ? row : row ? column->ends[row - 1] : 0;
            uint64_t end = column->has_ends ? column->ends[row] : row + 1;
            for (uint64_t i = first; i < end; i++)
                if (!add_value(reader, at, column, i)) return false;
        }
    }
    return true;
}

static bool fail_block(const struct reader *reader)
{
    return place_fail(reader->place, "a block of columns is cut short or damaged");
}

/* ---- From standard input ---- */

bool blocks_recognise(struct source *source)
{
    return source_peek(source, strlen(MAGIC)) && source_begins_with(source, MAGIC);
}

static bool take_block(struct source *source, struct block *block)
{
    size_t length;
    const char *line = blocks_recognise(source) ? source_take_line(source, &length) : NULL;
    if (!line ||
        !block_begin(block, json_loadb(line + strlen(MAGIC), length - strlen(MAGIC), 0, NULL)))
        return false;
    for (size_t done = 0; done < (size_t)block->byte_count; done += length) {
        length = MIN((size_t)block->byte_count - done, MAX_LINE_BYTES);
        const char *bytes = source_take(source, length);
        if (!bytes) return false;
        memcpy(block->bytes + done, bytes, length);
    }
    return block_locate(block);
}

bool blocks_read(struct reader *reader, struct source *source)
{
    bool ok = true;
    reader->place.unit = "row";
    while (ok && source_peek(source, 1)) {
        struct block block = {0};
        ok = (take_block(source, &block) || fail_block(reader)) &&
             names_match(reader, (struct names){block.names, block.count}) &&
             add_rows(reader, &block);
        block_free(&block);
    }
    return ok && !source->failed;
}

/* ---- From Parquet ----
 *
 * For each file, Python is sent its path, and replies with {"names": [...]}. It is then sent the
 * positions of the picked columns, and replies with blocks of those, the last of which is empty. */

bool parquet_recognise(const char *path)
{
    struct stat status;
    char start[5] = "";
    FILE *file = strcmp(path, "-") != 0 && stat(path, &status) == 0 && S_ISREG(status.st_mode)
                     ? fopen(path, "rbe")
                     : NULL;
    bool is_parquet = file && fread(start, sizeof start, 1, file) == 1 &&
                      memcmp(start, "PAR1", 4) == 0 && start[4] < ' ' && start[4] != '\n';
    if (file) fclose(file);
    return is_parquet;
}

/* An empty part's schema may be a guess, so Python lists no names for it. */
static bool pick_columns(struct reader *reader, struct python *python)
{
    json_t *reply = python_receive(python);
    if (!reply) return false;
    json_t *list = json_object_get(reply, "names"), *picks = json_array();
    size_t count = json_array_size(list);
    const char **names = cli_allocate(count + 1, sizeof *names);
    for (size_t i = 0; i < count; i++) names[i] = json_string_value(json_array_get(list, i));
    bool ok = count == 0 || names_match(reader, (struct names){names, count});
    for (size_t i = 0; count > 0 && i < reader->stream_count; i++) {
        json_array_append_new(picks, cli_json_count(reader->streams[i].index));
        reader->streams[i].index = i;
    }
    ok = ok && python_send_json(python, json_incref(picks));
    json_decref(picks);
    json_decref(reply);
    free(names);
    return ok;
}

static bool receive_blocks(struct reader *reader, struct python *python)
{
    for (;;) {
        struct block block;
        json_t *header = python_receive(python);
        if (!header) return false;
        bool ok =
            (block_begin(&block, header) &&
             python_receive_bytes(python, block.bytes, (size_t)block.byte_count) &&
             block_locate(&block) && (block.rows == 0 || block.count == reader->stream_count)) ||
            fail_block(reader);
        ok = ok && add_rows(reader, &block);
        block_free(&block);
        if (!ok || block.rows == 0) return ok;
    }
}

bool parquet_read(struct reader *reader, const char *const *paths, size_t count)
{
    struct python python = {.paths = paths, .path_count = 1};
    bool ok = python_start(&python, "trace", -1);
    for (; ok && python.paths < paths + count; python.paths++) {
        const char *path = *python.paths;
        reader->place = (struct place){path, "row", 0};
        ok = python_send(&python, path, strlen(path)) && pick_columns(reader, &python) &&
             receive_blocks(reader, &python);
    }
    python_stop(&python);
    return ok;
}
