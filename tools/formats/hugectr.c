/* HugeCTR's sparse model: a folder with key (int64) and emb_vector (float32). */
#include "folder.h"
#include "output.h"

#include <string.h>

static bool hugectr_parse_name(const char *file, struct shard *shard)
{
    (void)shard;
    return strcmp(file, "key") == 0 || strcmp(file, "emb_vector") == 0;
}

static bool hugectr_open(struct input *input, const struct folder *folder)
{
    enum value_type type;
    input->parts.items = input_allocate(input, 1, sizeof *input->parts.items);
    return folder_describe(input, input_text(input, "%s/embtier.json", folder->path), &type) &&
           folder_add_part(input, &input->parts, input_text(input, "%s/key", folder->path),
                           input_text(input, "%s/emb_vector", folder->path), type);
}

static bool hugectr_holds_state(const embtier_optimizer *optimizer)
{
    (void)optimizer;
    return false;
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
    .traits = FORMAT_FOLDER | FORMAT_NO_PLAIN_ROWS,
    .system = "HugeCTR",
    .parse_name = hugectr_parse_name,
    .open_folder = hugectr_open,
    .refused_row_types = ~(1U << EMBTIER_FLOAT32),
    .holds_state = hugectr_holds_state,
    .begin_export = hugectr_begin,
};
