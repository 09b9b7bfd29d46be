/* DynamicEmb's dump format. Each rank has a file TABLE_emb_keys.rank_0.world_size_2, and like-named
 * files for values, scores and opt_values. TABLE_opt_args.json describes the optimizer. */
#include "folder.h"
#include "tools/formats/output.h"

#include <string.h>

#define ONE_RANK ".rank_0.world_size_1"

static const struct {
    const char *name;
    embtier_optimizer_kind kind;
} optimizers[] = {{"sgd", EMBTIER_SGD},
                  {"exact_sgd", EMBTIER_SGD},
                  {"exact_adagrad", EMBTIER_ADAGRAD},
                  {"exact_row_wise_adagrad", EMBTIER_ROWWISE_ADAGRAD},
                  {"adam", EMBTIER_ADAM},
                  {"ftrl", EMBTIER_FTRL}};

/* Returns where one of our slots lies in DynamicEmb's state. Its FTRL has the linear term first. */
static size_t slot_position(const embtier_optimizer *optimizer, size_t slot)
{
    return optimizer->kind == EMBTIER_FTRL ? 1 - slot : slot;
}

static bool dynamicemb_parse_name(const char *file, struct shard *shard)
{
    static const char *const marks[] = {"_emb_keys.", "_emb_values.", "_emb_scores.",
                                        "_emb_opt_values."};
    for (size_t i = 0; i < COUNT_OF(marks); i++) {
        const char *mark = strstr(file, marks[i]);
        if (!mark) continue;
        const char *rest = mark + strlen(marks[i]);
        shard->names_rank = true;
        snprintf(shard->table, sizeof shard->table, "%.*s", (int)(mark - file), file);
        return parse_numbered(&rest, "rank_", &shard->rank) &&
               parse_numbered(&rest, ".world_size_", &shard->ranks) && *rest == '\0';
    }
    return false;
}

static const char *dynamicemb_shard_label(struct input *input, const struct shard *shard)
{
    return input_text(input, "rank_%lu", shard->rank);
}

static const char *text_in(const json_t *meta, const char *name, const char *otherwise)
{
    const char *text = json_string_value(json_object_get(meta, name));
    return text ? text : otherwise;
}

static void take_number(const json_t *meta, const char *name, double *number)
{
    if (json_is_number(json_object_get(meta, name)))
        *number = json_number_value(json_object_get(meta, name));
}

/* DynamicEmb adds its L2 strength to the denominator once, and Keras's rule, which is ours, adds it
 * twice. Returns false for a power that we do not have. */
static bool take_ftrl(embtier_optimizer *optimizer, const json_t *meta)
{
    take_number(meta, "initial_accumulator_value", &optimizer->initial_accumulator);
    take_number(meta, "learning_rate_power", &optimizer->lr_power);
    take_number(meta, "ftrl_beta", &optimizer->beta);
    take_number(meta, "l1_reg", &optimizer->l1);
    take_number(meta, "l2_reg", &optimizer->l2);
    optimizer->l2 /= 2;
    return optimizer->lr_power == -0.5 || optimizer->lr_power == 0;
}

static bool take_optimizer(struct description *description, const json_t *meta)
{
    size_t i = 0;
    while (i < COUNT_OF(optimizers) &&
           strcmp(optimizers[i].name, text_in(meta, "opt_type", "")) != 0)
        i++;
    if (i == COUNT_OF(optimizers)) return false;

    /* DynamicEmb's Adam uses decoupled weight decay, which is our AdamW. */
    embtier_optimizer *optimizer = &description->optimizer;
    embtier_optimizer_kind kind = optimizers[i].kind;
    bool is_adam = kind == EMBTIER_ADAM;
    if (is_adam && json_number_value(json_object_get(meta, "weight_decay")) != 0)
        kind = EMBTIER_ADAMW;
    embtier_optimizer_init(optimizer, sizeof *optimizer, kind);
    take_number(meta, "lr", &optimizer->lr);
    if (kind == EMBTIER_SGD) return true;
    if (kind == EMBTIER_FTRL) return take_ftrl(optimizer, meta);
    take_number(meta, "eps", &optimizer->eps);
    if (is_adam) {
        take_number(meta, "beta1", &optimizer->beta1);
        take_number(meta, "beta2", &optimizer->beta2);
        take_number(meta, "weight_decay", &optimizer->weight_decay);
        description->step = (uint64_t)json_integer_value(json_object_get(meta, "iters"));
    } else {
        take_number(meta, "initial_accumulator_value", &optimizer->initial_accumulator);
    }
    return true;
}

static bool add_slots(struct input *input, struct part *part, const char *path,
                      enum value_type type)
{
    struct slots slots = description_slots(&input->description);
    uint64_t bytes, rows = part->rows.shape.rows, width = slots.floats;
    if (!file_size(path, &bytes)) return false;
    /* Older dumps pad row-wise Adagrad's one number to 16 bytes. */
    if (input->description.optimizer.kind == EMBTIER_ROWWISE_ADAGRAD && bytes == 16 * rows)
        width = 16 / value_bytes(type);
    if (bytes != rows * width * value_bytes(type))
        return REFUSE("%s: it has %s bytes, but the %s state of %s keys takes %s; copy it again, "
                      "or import the weights alone with --no-state",
                      path, cli_count(bytes).text,
                      cli_optimizer_name(input->description.optimizer.kind), cli_count(rows).text,
                      cli_count(rows * width * value_bytes(type)).text);
    struct column all = column_packed(path, type, 0, (struct shape){2, rows, width});
    for (size_t i = 0; i < slots.count; i++)
        part->slots[i] = column_slice(
            all, slot_position(&input->description.optimizer, i) * slots.width, slots.width);
    return true;
}

static char *shard_path(struct input *input, const struct folder *folder, const struct shard *shard,
                        const char *item)
{
    return input_text(input, "%s/%s_emb_%s.rank_%lu.world_size_%lu", folder->path, shard->table,
                      item, shard->rank, shard->ranks);
}

static bool add_shards(struct input *input, const struct folder *folder, const char *table,
                       const json_t *meta, const char *meta_path)
{
    struct shard *shards;
    size_t count;
    if (!folder_shards(input, folder, table, &shards, &count)) return false;
    if (count > 1 && strcmp(text_in(meta, "dist_type", ""), "continuous") == 0)
        return REFUSE("%s: with dist_type 'continuous' each rank numbers its keys anew, so they "
                      "cannot be told apart in one table",
                      meta_path);

    const json_t *dim = json_object_get(meta, "embedding_dim"),
                 *ours = json_object_get(meta, "embtier");
    enum value_type type = input->request->value_type;
    if (type == VALUE_OTHER)
        type = name_index(value_names, text_in(meta, "embedding_dtype", "float32"));
    enum value_type slot_type =
        name_index(value_names, text_in(meta, "optim_state_dtype", "float32"));
    if ((ours && !input_describe(input, ours, meta_path)) ||
        (dim && !input_set_dim(input, meta_path, (uint64_t)json_integer_value(dim))) ||
        !input_set_type(input, meta_path, type))
        return false;

    bool is_known =
        (ours || take_optimizer(&input->description, meta)) && value_is_float(slot_type);
    if (!is_known && !ours) description_drop_state(&input->description);
    bool has_state = false;
    for (size_t i = 0; i < count && !input->request->drops_state; i++)
        has_state |= !file_is_absent(shard_path(input, folder, &shards[i], "opt_values"));
    if (has_state && !is_known)
        return REFUSE(
            "%s: %s, so the optimizer's state cannot be read; import the weights alone "
            "with --no-state",
            meta_path,
            meta ? "its opt_type, optim_state_dtype or learning_rate_power is not supported"
                 : "it is missing");
    input->has_slots = has_state && description_slots(&input->description).count > 0;

    struct parts *parts = &input->parts;
    parts->items = input_allocate(input, count, sizeof *parts->items);
    for (const struct shard *shard = shards; shard < shards + count; shard++) {
        size_t index = parts->count;
        if (!folder_add_part(input, parts, shard_path(input, folder, shard, "keys"),
                             shard_path(input, folder, shard, "values"), type) ||
            (input->has_slots && parts->count > index &&
             !add_slots(input, &parts->items[index], shard_path(input, folder, shard, "opt_values"),
                        slot_type)))
            return false;
    }
    return true;
}

static bool dynamicemb_open(struct input *input, const struct folder *folder)
{
    json_t *meta;
    const char *table = folder_pick(input, folder, NULL);
    if (!table) return false;
    const char *path = input_text(input, "%s/%s_opt_args.json", folder->path, table);
    bool ok = folder_read_json(path, &meta) && add_shards(input, folder, table, meta, path);
    json_decref(meta);
    return ok;
}

static const char *optimizer_name(const embtier_optimizer *optimizer)
{
    for (size_t i = 0; i < COUNT_OF(optimizers); i++)
        if (optimizers_share_slots(optimizers[i].kind, optimizer->kind)) return optimizers[i].name;
    return NULL;
}

static bool dynamicemb_holds_state(const embtier_optimizer *optimizer)
{
    return optimizer_name(optimizer) && optimizer->momentum == 0 && !optimizer->amsgrad &&
           optimizer->l2_shrinkage == 0;
}

static json_t *parameters_of(const struct description *description)
{
    const embtier_optimizer *optimizer = &description->optimizer;
    if (optimizer->kind == EMBTIER_SGD) return json_object();
    if (optimizer->kind == EMBTIER_FTRL)
        return json_pack("{s:f,s:f,s:f,s:f,s:f}", "learning_rate_power", optimizer->lr_power,
                         "ftrl_beta", optimizer->beta, "initial_accumulator_value",
                         optimizer->initial_accumulator, "l1_reg", optimizer->l1, "l2_reg",
                         2 * optimizer->l2);
    if (optimizers_share_slots(optimizer->kind, EMBTIER_ADAM))
        return json_pack("{s:f,s:f,s:f,s:f,s:I}", "eps", optimizer->eps, "beta1", optimizer->beta1,
                         "beta2", optimizer->beta2, "weight_decay", optimizer->weight_decay,
                         "iters", (json_int_t)description->step);
    return json_pack("{s:f,s:f}", "eps", optimizer->eps, "initial_accumulator_value",
                     optimizer->initial_accumulator);
}

/* Naming the eviction strategy makes DynamicEmb refuse the scores where they would not be ages. */
static json_t *meta_of(const struct output *output)
{
    const struct description *description = &output->description;
    const embtier_optimizer *optimizer = &description->optimizer;
    json_t *meta =
        json_pack("{s:s,s:f,s:s,s:i,s:s,s:s,s:o}", "opt_type", optimizer_name(optimizer), "lr",
                  optimizer->lr, "embedding_dtype", value_names[output->rows.type], "embedding_dim",
                  (int)description->dim, "optim_state_dtype", "float32", "evict_strategy",
                  "EvictStrategy.KLru", "embtier", description_json(description));
    json_object_update_new(meta, parameters_of(description));
    return meta;
}

/* Without slots, opt_values is an empty file, as DynamicEmb's own SGD writes it. */
static bool write_slots(struct output *output)
{
    struct slots slots = description_slots(&output->description);
    struct output_field fields[MAX_SLOTS];
    for (size_t i = 0; i < slots.count; i++) {
        struct output_field *field = &fields[slot_position(&output->description.optimizer, i)];
        *field = output->slots;
        field->width = slots.width;
        field->data += i * slots.width * sizeof(float);
    }
    if (!output_raw(output, (struct output_field){0}, "%s_emb_opt_values" ONE_RANK, output->name))
        return false;
    if (slots.count > 0)
        output_stream(output, output->files[output->file_count - 1], 0, fields, slots.count);
    return true;
}

/* Under its default strategy, LRU, a score in a file is the time since the row's last use. */
static bool write_ages(struct output *output)
{
    if (!output_raw(output, output->timestamps, "%s_emb_scores" ONE_RANK, output->name))
        return false;
    output->streams[output->stream_count - 1].holds_ages = true;
    return true;
}

static bool dynamicemb_begin(struct output *output)
{
    const char *name = output->name;
    return output_raw(output, output->keys, "%s_emb_keys" ONE_RANK, name) &&
           output_raw(output, output->rows, "%s_emb_values" ONE_RANK, name) && write_ages(output) &&
           write_slots(output) && output_json(output, meta_of(output), "%s_opt_args.json", name) &&
           output_check_folder(output);
}

const struct format dynamicemb_format = {
    .name = "dynamicemb",
    .traits = FORMAT_FOLDER | FORMAT_MANY_TABLES | FORMAT_NAMES_TABLE | FORMAT_NO_PLAIN_ROWS,
    .system = "DynamicEmb",
    .parse_name = dynamicemb_parse_name,
    .shard_label = dynamicemb_shard_label,
    .open_folder = dynamicemb_open,
    .refused_row_types = 1U << EMBTIER_INT8,
    .holds_state = dynamicemb_holds_state,
    .begin_export = dynamicemb_begin,
};
