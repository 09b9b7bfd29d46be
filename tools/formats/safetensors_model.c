/* Gathers a model's tensors. A large model is saved as several safetensors files, its shards, and
 * an index: JSON whose weight_map names the shard of each tensor. */
#include "safetensors.h"

#include <libgen.h>
#include <string.h>

static const struct column *find_tensor(struct arrays tensors, const char *name)
{
    for (size_t i = 0; i < tensors.count; i++)
        if (strcmp(tensors.items[i].name, name) == 0) return &tensors.items[i];
    return NULL;
}

/* Adds the tensors that the map assigns to one shard, and removes them from the map. */
static bool take_shard(struct input *input, json_t *map, const char *shard, struct arrays *tensors)
{
    const char *index = input->request->path, *name;
    const char *path = input_text(input, "%s/%s", dirname(input_text(input, "%s", index)), shard);
    struct safetensors file;
    if (file_is_absent(path))
        return REFUSE("%s: its shard '%s' is missing; fetch it, or name the shard that holds the "
                      "table",
                      index, shard);
    if (!safetensors_list(input, path, &file)) return false;
    json_t *value;
    void *next;
    json_object_foreach_safe(map, next, name, value)
    {
        if (!json_is_string(value) || strcmp(json_string_value(value), shard) != 0) continue;
        const struct column *tensor = find_tensor(file.tensors, name);
        if (!tensor)
            return REFUSE("%s: it lacks '%s', which the index says it has; the files are from "
                          "different saves",
                          path, name);
        tensors->items[tensors->count++] = *tensor;
        json_object_del(map, name);
    }
    return true;
}

static bool open_index(struct input *input)
{
    const char *path = input->request->path;
    json_error_t error;
    json_t *index = json_load_file(path, 0, &error), *map = json_object_get(index, "weight_map");
    struct arrays tensors = {input_allocate(input, json_object_size(map), sizeof(struct column)),
                             0};
    bool ok = json_is_object(map) || REFUSE("%s: it is not a safetensors index: %s", path,
                                            index ? "it has no weight_map" : error.text);
    while (ok && json_object_size(map) > 0) {
        const char *shard = json_string_value(json_object_iter_value(json_object_iter(map)));
        ok = shard ? take_shard(input, map, input_text(input, "%s", shard), &tensors)
                   : REFUSE("%s: its weight_map is damaged; copy it again", path);
    }
    json_decref(index);
    return ok && arrays_take(input, tensors);
}

static bool open_file(struct input *input, const struct safetensors *file)
{
    const char *picked = input->request->name;
    bool is_described = file->description && (!picked || strcmp(picked, "rows") == 0);
    json_t *description = is_described ? json_loads(file->description, 0, NULL) : NULL;
    bool ok = !is_described || input_describe(input, description, input->request->path);
    json_decref(description);
    return ok && arrays_take(input, file->tensors);
}

bool safetensors_open(struct input *input)
{
    const char *path = input->request->path, *extension = strrchr(path, '.');
    if (extension && strcmp(extension, ".json") == 0) return open_index(input);
    struct safetensors file;
    return safetensors_list(input, path, &file) && open_file(input, &file);
}
