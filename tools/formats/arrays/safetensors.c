/* The safetensors format: a length, a JSON header with each tensor's type, shape and offsets, and
 * then the tensors without gaps. An export puts the table's description in the header's
 * metadata. */
#include "tensors/checkpoint.h"
#include "tools/formats/input.h"
#include "tools/formats/output.h"

#include <stdlib.h>
#include <string.h>

enum { LENGTH_BYTES = 8 };

struct listing {
    struct arrays tensors;
    const char *description;
};

static bool list_tensors(struct input *input, const char *path, struct listing *listing_out)
{
    struct checkpoint checkpoint;
    bool ok = checkpoint_read_safetensors(&checkpoint, path) || REFUSE("%s", checkpoint.message);
    size_t count = ok ? checkpoint.count : 0;
    struct column *columns = input_allocate(input, count, sizeof *columns);
    for (size_t i = 0; i < count; i++) {
        const struct tensor *tensor = &checkpoint.tensors[i];
        columns[i] = column_packed(input_text(input, "%s", tensor->path),
                                   name_index(value_tensor_names, tensor->type), tensor->offset,
                                   tensor->shape);
        columns[i].name = input_text(input, "%s", tensor->name);
    }
    *listing_out = (struct listing){{columns, count}, NULL};
    if (ok && checkpoint.description)
        listing_out->description = input_text(input, "%s", checkpoint.description);
    checkpoint_free(&checkpoint);
    return ok;
}

static bool shares_a_name(struct arrays a, struct arrays b)
{
    for (size_t i = 0; i < a.count; i++)
        for (size_t j = 0; j < b.count; j++)
            if (strcmp(a.items[i].name, b.items[j].name) == 0) return true;
    return false;
}

/* Several files are a model's shards if no two have a tensor of the same name, and this then adds
 * the others' tensors to the first one's. Otherwise each is a part, with some of the rows. */
static bool gather_shards(struct input *input, struct arrays *tensors)
{
    struct arrays all = *tensors;
    for (size_t i = 1; i < input->files.count; i++) {
        struct listing shard;
        if (!list_tensors(input, input->files.paths[i], &shard)) return false;
        if (shares_a_name(all, shard.tensors)) return true;
        struct column *joined =
            input_allocate(input, all.count + shard.tensors.count, sizeof *joined);
        memcpy(mempcpy(joined, all.items, all.count * sizeof *joined), shard.tensors.items,
               shard.tensors.count * sizeof *joined);
        all = (struct arrays){joined, all.count + shard.tensors.count};
    }
    *tensors = all;
    input->files_opened = input->files.count;
    return true;
}

static bool safetensors_open(struct input *input)
{
    const char *path = input->request->path, *picked = input->request->name;
    struct listing listing;
    if (!list_tensors(input, path, &listing) ||
        (input->files_opened == 1 && !gather_shards(input, &listing.tensors)))
        return false;
    bool is_described = listing.description && (!picked || strcmp(picked, "rows") == 0);
    json_t *description = is_described ? json_loads(listing.description, 0, NULL) : NULL;
    bool ok = !is_described || input_describe(input, description, path);
    json_decref(description);
    return ok && arrays_take(input, listing.tensors);
}

static bool safetensors_detect(const char start[FORMAT_MAGIC_BYTES])
{
    return is_safetensors(start);
}

static bool safetensors_is_main_file(const char *name)
{
    return strcmp(name, "model.safetensors") == 0 || name_ends_with(name, "safetensors.index.json");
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
    json_int_t id_bytes = (json_int_t)output->id_bytes_written;
    if (output->has_ids)
        ok &= json_object_set_new(header, "id_bytes",
                                  json_pack("{s:s,s:[I],s:[II]}", "dtype", "U8", "shape", id_bytes,
                                            "data_offsets", offset, offset + id_bytes)) == 0;
    offsets_out[output->field_count] = (uint64_t)offset;
    char *text = ok ? json_dumps(header, JSON_COMPACT) : NULL;
    json_decref(header);
    free(description);
    return text;
}

/* The header is written last, when the ids' length is known. This leaves room for that length. */
static bool safetensors_begin(struct output *output)
{
    enum { ROOM_FOR_TWO_NUMBERS = 40 };
    uint64_t offsets[MAX_OUTPUT_FIELDS + 1] = {0};
    char *text = make_header(output, offsets);
    if (!text) return REFUSE("out of memory");
    uint64_t length = (strlen(text) + (output->has_ids ? ROOM_FOR_TWO_NUMBERS : 0) + 7) / 8 * 8;
    free(text);
    int file = output_create(output, NULL);
    for (size_t i = 0; i < output->field_count; i++)
        output_stream(output, file, LENGTH_BYTES + length + offsets[i], &output->fields[i], 1);
    output->ids_offset = LENGTH_BYTES + length + offsets[output->field_count];
    return file >= 0;
}

static bool safetensors_end(struct output *output)
{
    uint64_t offsets[MAX_OUTPUT_FIELDS + 1] = {0};
    char *text = make_header(output, offsets);
    if (!text) return REFUSE("out of memory");
    uint64_t length = output->ids_offset - offsets[output->field_count] - LENGTH_BYTES;
    char *padded = cli_allocate(length + 1, 1);
    snprintf(padded, length + 1, "%-*s", (int)length, text);
    bool ok = output_put(output, output->files[0], 0, &length, LENGTH_BYTES) &&
              output_put(output, output->files[0], LENGTH_BYTES, padded, length);
    free(padded);
    free(text);
    return ok;
}

const struct format safetensors_format = {
    .name = "safetensors",
    .traits = FORMAT_ARRAYS | FORMAT_MANY_TABLES | FORMAT_HOLDS_IDS | FORMAT_PARTS,
    .extension = ".safetensors .safetensors.index.json",
    .detect = safetensors_detect,
    .open = safetensors_open,
    .is_main_file = safetensors_is_main_file,
    .begin_export = safetensors_begin,
    .end_export = safetensors_end,
};
