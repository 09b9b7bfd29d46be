/* A table as NumPy saves it: .npy arrays one after another, or in an .npz.
 * An export is an array of records, or a matrix, and then a string with the table's description.
 * A text table's ids follow that. */
#include "npy.h"
#include "npz.h"
#include "tools/formats/input.h"
#include "tools/formats/output.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_ARRAYS = 1024, MAX_DESCRIPTION_BYTES = 4096 };

struct walk {
    struct input *input;
    struct place place;
    struct arrays arrays;
    char window[NPY_MAX_HEADER_BYTES];
};

/* Returns a source over the next bytes at the walk's offset. */
static struct source peek(struct walk *walk)
{
    uint64_t left = walk->place.offset < walk->place.file_bytes
                        ? walk->place.file_bytes - walk->place.offset
                        : 0;
    size_t bytes = left < sizeof walk->window ? left : sizeof walk->window;
    bool ok = place_read(&walk->place, walk->window, bytes);
    struct source source = source_of_bytes(walk->place.path, walk->window, ok ? bytes : 0);
    source.failed = !ok;
    return source;
}

static bool take_description(struct walk *walk, size_t bytes)
{
    char text[MAX_DESCRIPTION_BYTES];
    if (!place_read(&walk->place, text, bytes)) return false;
    json_t *json = json_loadb(text, bytes, 0, NULL);
    bool ok = input_describe(walk->input, json, walk->place.path);
    json_decref(json);
    return ok;
}

static bool add_columns(struct walk *walk, const struct npy_header *header, const char *name)
{
    if (walk->arrays.count + header->field_count > MAX_ARRAYS)
        return REFUSE("%s: it holds over %d arrays; save the table alone", walk->place.path,
                      MAX_ARRAYS);
    if (header->is_structured && header->shape.dimensions != 1)
        return REFUSE("%s: its records must be a list; save array.reshape(-1)", walk->place.path);
    for (size_t i = 0; i < header->field_count; i++) {
        const struct npy_field *field = &header->fields[i];
        struct shape shape = header->is_structured ? field->shape : header->shape;
        shape.rows = header->shape.rows;
        struct column column =
            column_packed(walk->place.path, field->type, walk->place.offset + field->offset, shape);
        column.name = input_text(walk->input, "%s", header->is_structured ? field->name : name);
        column.is_big_endian = field->dtype[0] == '>';
        column.descriptor = walk->place.descriptor;
        column.is_unicode = field->dtype[1] == 'U';
        if (column.is_unicode || field->dtype[1] == 'S')
            column.characters = strtoull(field->dtype + 2, NULL, 10);
        if (header->is_structured || column.characters) {
            column.row_bytes = header->item_bytes;
        } else if (header->is_fortran && shape.rows > 1) {
            column.row_bytes = value_bytes(field->type);
            column.value_step_bytes *= shape.rows;
        }
        walk->arrays.items[walk->arrays.count++] = column;
    }
    return true;
}

static bool take_array(struct walk *walk, const char *name)
{
    struct npy_header header;
    struct source source = peek(walk);
    if (!npy_take_header(&source, &header)) return false;
    walk->place.offset += (uint64_t)(source.next - walk->window);

    const char *dtype = header.fields[0].dtype;
    uint64_t bytes, left = walk->place.file_bytes - walk->place.offset;
    for (size_t i = 0; i < header.field_count; i++)
        if (header.fields[i].dtype[1] == 'O')
            return REFUSE(
                "%s: it holds pickled Python objects; save arrays of numbers, and text ids as "
                "ids.astype(str)",
                walk->place.path);
    if (__builtin_mul_overflow(header.shape.rows * header.shape.width, header.item_bytes, &bytes))
        bytes = UINT64_MAX;
    if (bytes > left)
        return REFUSE("%s: it is cut short, with %s of an array's %s bytes; copy it again",
                      walk->place.path, cli_count(left).text, cli_count(bytes).text);
    bool describes = !*name && walk->arrays.count > 0 && header.shape.dimensions == 0 &&
                     dtype[1] == 'S' && bytes <= MAX_DESCRIPTION_BYTES;
    if (!*name) name = input_text(walk->input, "arr_%zu", walk->arrays.count);
    bool ok = describes ? take_description(walk, bytes) : add_columns(walk, &header, name);
    walk->place.offset += bytes;
    return ok;
}

static bool take_member(void *context, const char *name, struct place *member)
{
    struct walk *walk = context;
    walk->place = *member;
    bool ok = take_array(walk, name);
    *member = walk->place;
    return ok;
}

bool npy_list(struct input *input, const char *path, struct arrays *arrays_out)
{
    struct walk walk = {.input = input, .place.path = path};
    walk.arrays.items = input_allocate(input, MAX_ARRAYS, sizeof *walk.arrays.items);
    if (!file_size(path, &walk.place.file_bytes)) return false;
    struct source source = peek(&walk);
    bool ok = true;
    if (source_begins_with(&source, "PK\3\4")) {
        ok = npz_walk(input, walk.place, take_member, &walk);
    } else {
        do {
            source = peek(&walk);
            if (!npy_recognise(&source))
                return source_fail(
                    &source, 0,
                    walk.place.offset
                        ? "more data follows the array, and is not .npy; save it again"
                        : "it does not begin as .npy does; copy it again, or unpack it");
            ok = take_array(&walk, "");
        } while (ok && walk.place.offset < walk.place.file_bytes);
    }
    *arrays_out = walk.arrays;
    return ok;
}

static bool npy_detect(const char start[FORMAT_MAGIC_BYTES])
{
    return memcmp(start, NPY_MAGIC, 6) == 0 || memcmp(start, "PK\3\4", 4) == 0;
}

static bool npy_open(struct input *input)
{
    struct arrays arrays = {0};
    return npy_list(input, input->request->path, &arrays) && arrays_take(input, arrays);
}

static void describe_records(const struct output *output, char *descr, size_t capacity)
{
    size_t used = 0;
    for (size_t i = 0; i < output->field_count; i++) {
        const struct output_field *field = &output->fields[i];
        char shape[32] = "";
        if (field->width) snprintf(shape, sizeof shape, ", (%zu,)", field->width);
        used += (size_t)snprintf(descr + used, capacity - used, "%s('%s', '<%s'%s)%s",
                                 i ? ", " : "[", field->name, value_npy_names[field->type], shape,
                                 i + 1 == output->field_count ? "]" : "");
    }
}

static size_t make_ids_header(const struct output *output, char header_out[NPY_MAX_HEADER_BYTES])
{
    return npy_make_header(header_out, "[('id_bytes', '|u1')]",
                           (struct shape){1, output->id_bytes_written, 1});
}

static bool npy_begin(struct output *output)
{
    char header[NPY_MAX_HEADER_BYTES], descr[64 * MAX_OUTPUT_FIELDS];
    struct shape shape = {1, output->row_count, output->description.dim};
    if (output->field_count == 1) {
        shape.dimensions = 2;
        snprintf(descr, sizeof descr, "'<%s'", value_npy_names[output->rows.type]);
    } else {
        describe_records(output, descr, sizeof descr);
    }
    int file = output_create(output, NULL);
    uint64_t offset = npy_make_header(header, descr, shape);
    if (file < 0 || !output_put(output, file, 0, header, offset)) return false;
    output_stream(output, file, offset, output->fields, output->field_count);
    /* Omit the description, so that any .npy reader can load the file. */
    if (output->is_dense) return true;

    char *text = output_description(output);
    if (!text) return false;
    for (size_t i = 0; i < output->field_count; i++)
        offset += output->row_count * field_bytes(&output->fields[i]);
    snprintf(descr, sizeof descr, "'|S%zu'", strlen(text));
    size_t header_bytes = npy_make_header(header, descr, (struct shape){0});
    bool ok = output_put(output, file, offset, header, header_bytes) &&
              output_put(output, file, offset + header_bytes, text, strlen(text));
    output->ids_offset = offset + header_bytes + strlen(text) + make_ids_header(output, header);
    free(text);
    return ok;
}

static bool npy_end(struct output *output)
{
    char header[NPY_MAX_HEADER_BYTES];
    size_t bytes = make_ids_header(output, header);
    return !output->has_ids ||
           output_put(output, output->files[0], output->ids_offset - bytes, header, bytes);
}

const struct format npy_format = {
    .name = "npy",
    .label = "npy (or .npz)",
    .traits = FORMAT_ARRAYS | FORMAT_MANY_TABLES | FORMAT_WIDENS_BFLOAT16 | FORMAT_HOLDS_IDS,
    .extension = ".npy",
    .detect = npy_detect,
    .open = npy_open,
    .begin_export = npy_begin,
    .end_export = npy_end,
};
