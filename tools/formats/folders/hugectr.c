/* HugeCTR's two layouts. A sparse model is a folder with key (int64) and emb_vector (float32). An
 * embedding collection is a folder with meta_data, and keyN and weightN for each table number N. */
#include "folder.h"
#include "tools/formats/output.h"

#include <stdlib.h>
#include <string.h>

/* meta_data begins with this. Three lists follow, with an entry for each table: its number (int32),
 * its rows (uint64) and its dim (int32). */
struct collection_header {
    uint32_t table_count, has_int64_keys, unused[3];
};

/* A collection's other files begin with their kind and their table's number, as two int32s. */
enum { FILE_HEADER_BYTES = 128, KIND_KEYS = 1, KIND_WEIGHTS = 2 };

/* A collection's tables are named by their numbers, and a sparse model's has no name. */
static bool hugectr_parse_name(const char *file, struct shard *shard)
{
    unsigned long number;
    if (strcmp(file, "key") == 0 || strcmp(file, "emb_vector") == 0) return true;
    if (!(parse_numbered(&file, "key", &number) || parse_numbered(&file, "weight", &number)))
        return false;
    snprintf(shard->table, sizeof shard->table, "%lu", number);
    return *file == '\0';
}

static bool find_table(const char *path, uint32_t number, enum value_type *key_type_out,
                       struct shape *shape_out)
{
    struct collection_header header;
    uint64_t bytes;
    if (!file_size(path, &bytes) || !file_read(path, 0, &header, sizeof header)) return false;
    uint64_t count = header.table_count, lists = sizeof header;
    if (bytes != lists + 16 * count || header.has_int64_keys > 1)
        return REFUSE("%s: it is cut short or damaged; copy it again", path);
    *key_type_out = header.has_int64_keys ? VALUE_INT64 : VALUE_UINT32;
    *shape_out = (struct shape){.dimensions = 2};
    for (uint64_t i = 0; i < count; i++) {
        uint32_t listed;
        if (!file_read(path, lists + 4 * i, &listed, 4)) return false;
        if (listed == number)
            return file_read(path, lists + 4 * count + 8 * i, &shape_out->rows, 8) &&
                   file_read(path, lists + 12 * count + 4 * i, &shape_out->width, 4);
    }
    return REFUSE("%s: it does not list table %u; dump all of the model's tables to a new folder",
                  path, number);
}

static bool check_file(const struct column *column, uint32_t kind, uint32_t number)
{
    uint32_t start[2];
    uint64_t bytes, wanted;
    if (!file_size(column->path, &bytes) || !file_read(column->path, 0, start, sizeof start))
        return false;
    if (start[0] != kind || start[1] != number)
        return REFUSE("%s: it does not begin as HugeCTR's %s of table %u do; copy it again",
                      column->path, kind == KIND_KEYS ? "keys" : "weights", number);
    return (!__builtin_mul_overflow(column->shape.rows, column->row_bytes, &wanted) &&
            bytes >= FILE_HEADER_BYTES && bytes - FILE_HEADER_BYTES == wanted) ||
           REFUSE("%s: its %s bytes are not a header and the %s rows of %s %s that meta_data "
                  "states; it is cut short, or from another dump",
                  column->path, cli_count(bytes).text, cli_count(column->shape.rows).text,
                  cli_count(column->shape.width).text, value_names[column->type]);
}

/* The weights are float32, even if meta_data says that the model computes in float16. */
static bool open_collection(struct input *input, const struct folder *folder)
{
    const char *table = folder_pick(input, folder, NULL);
    if (!table) return false;
    const char *meta = input_text(input, "%s/meta_data", folder->path);
    uint32_t number = (uint32_t)strtoul(table, NULL, 10);
    enum value_type key_type;
    struct shape shape;
    if (!find_table(meta, number, &key_type, &shape) || !input_set_dim(input, meta, shape.width))
        return false;

    struct part *part = input->parts.items;
    part->keys = column_packed(input_text(input, "%s/key%u", folder->path, number), key_type,
                               FILE_HEADER_BYTES, (struct shape){1, shape.rows, 1});
    part->rows = column_packed(input_text(input, "%s/weight%u", folder->path, number),
                               VALUE_FLOAT32, FILE_HEADER_BYTES, shape);
    input->parts.count = 1;
    input->parts.rows = shape.rows;
    return check_file(&part->keys, KIND_KEYS, number) &&
           check_file(&part->rows, KIND_WEIGHTS, number);
}

static bool hugectr_open(struct input *input, const struct folder *folder)
{
    enum value_type type;
    input->parts.items = input_allocate(input, 1, sizeof *input->parts.items);
    if (*folder->shards->table) return open_collection(input, folder);
    if (input->request->name)
        return REFUSE("%s: it holds one table, to which --name does not apply", folder->path);
    return folder_describe(input, input_text(input, "%s/embtier.json", folder->path), &type) &&
           folder_add_part(input, &input->parts, input_text(input, "%s/key", folder->path),
                           input_text(input, "%s/emb_vector", folder->path), type);
}

static bool hugectr_begin(struct output *output)
{
    char slot_ids[PATH_MAX];
    snprintf(slot_ids, sizeof slot_ids, "%s/slot_id", output->target);
    if (!file_is_absent(slot_ids))
        return REFUSE("'%s' would not match the new rows; export to a new folder", slot_ids);
    return output_raw(output, output->keys, "key") &&
           output_raw(output, output->rows, "emb_vector") &&
           output_json(output, output_folder_description(output), "embtier.json");
}

const struct format hugectr_format = {
    .name = "hugectr",
    .traits = FORMAT_FOLDER | FORMAT_MANY_TABLES | FORMAT_NO_PLAIN_ROWS,
    .system = "HugeCTR",
    .parse_name = hugectr_parse_name,
    .open_folder = hugectr_open,
    .refused_row_types = ~(1U << EMBTIER_FLOAT32),
    .holds_state = format_holds_no_state,
    .begin_export = hugectr_begin,
};
