/* Converts a table's options to JSON, and JSON and flags to options. */
#include "description.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Returns false past the list's last parameter. */
static bool parameter_at(embtier_list list, size_t index, embtier_parameter *parameter_out)
{
    return embtier_get_parameter(list, index, parameter_out, sizeof *parameter_out) == EMBTIER_OK;
}

/* Every optimizer accepts every parameter here, because the engine's refusal explains more. */
static bool accepts(embtier_list list, int kind, const embtier_parameter *parameter)
{
    return list == EMBTIER_LIST_OPTIMIZERS || parameter->kinds >> kind & 1;
}

static double get_parameter(const void *object, const embtier_parameter *parameter)
{
    const void *field = (const char *)object + parameter->offset;
    return parameter->is_flag ? *(const bool *)field : *(const double *)field;
}

static void set_parameter(void *object, const embtier_parameter *parameter, double value)
{
    void *field = (char *)object + parameter->offset;
    if (parameter->is_flag)
        *(bool *)field = value != 0;
    else
        *(double *)field = value;
}

embtier_row_type_info row_type_info(embtier_row_type type)
{
    embtier_row_type_info info = {0};
    embtier_get_row_type_info(type, &info, sizeof info);
    return info;
}

bool row_type_is_plain(embtier_row_type type)
{
    return row_type_info(type).plain;
}

enum value_type row_type_in_calls(embtier_row_type type)
{
    return row_type_is_plain(type) ? name_index(value_names, cli_row_type_name(type))
                                   : VALUE_FLOAT32;
}

struct description description_default(void)
{
    struct description description = {.admit_after = 1};
    embtier_optimizer_init(&description.optimizer, sizeof description.optimizer, EMBTIER_SGD);
    embtier_initializer_init(&description.initializer, sizeof description.initializer,
                             EMBTIER_NORMAL);
    return description;
}

struct description description_of(const embtier_table_info *info)
{
    struct description copy = {.dim = info->dim,
                               .admit_after = info->admit_after,
                               .row_type = info->row_type,
                               .key_type = info->key_type,
                               .optimizer = *info->optimizer,
                               .initializer = *info->initializer,
                               .has_initializer = true,
                               .has_seed = true,
                               .seed = info->seed,
                               .max_batch = info->max_batch,
                               .max_rows = info->max_rows,
                               .expire_after = info->expire_after,
                               .step = info->step};
    copy.optimizer.size = sizeof copy.optimizer;
    copy.initializer.size = sizeof copy.initializer;
    return copy;
}

embtier_table_options description_options(const struct description *description)
{
    embtier_table_options options;
    embtier_table_options_init(&options, sizeof options);
    options.dim = description->dim;
    options.row_type = description->row_type;
    options.key_type = description->key_type;
    options.optimizer = &description->optimizer;
    if (description->has_initializer) options.initializer = &description->initializer;
    options.has_seed = description->has_seed;
    options.seed = description->seed;
    options.max_batch = description->max_batch;
    options.admit_after = description->admit_after;
    options.max_rows = description->max_rows;
    options.expire_after = description->expire_after;
    return options;
}

void description_drop_state(struct description *description)
{
    description->optimizer = description_default().optimizer;
    description->admit_after = 1;
    description->max_batch = description->step = 0;
    description->max_rows = description->expire_after = 0;
}

bool description_set_row_type(struct description *description, embtier_row_type type)
{
    embtier_row_type old = description->row_type;
    if (type == old) return true;
    if (type == EMBTIER_INT32 || (type == EMBTIER_INT64 && old != EMBTIER_INT32))
        return REFUSE("%s values cannot become rows of %s; import or export them as floats",
                      cli_row_type_name(old), cli_row_type_name(type));
    if (row_type_is_plain(type) && description->initializer.kind != EMBTIER_CONSTANT)
        description->has_initializer = false;
    description->row_type = type;
    return true;
}

/* Returns an optimizer or an initializer as JSON. An optimizer's parameters that are 0 are omitted,
 * except for lr. */
static json_t *parameters_json(embtier_list list, int kind, const void *object)
{
    json_t *json = json_pack("{s:s}", "kind", embtier_names(list)[kind]);
    embtier_parameter parameter;
    for (size_t i = 0; parameter_at(list, i, &parameter); i++) {
        double value = get_parameter(object, &parameter);
        bool is_omitted =
            list == EMBTIER_LIST_OPTIMIZERS && value == 0 && strcmp(parameter.name, "lr") != 0;
        if (accepts(list, kind, &parameter) && !is_omitted)
            json_object_set_new(json, parameter.name,
                                parameter.is_flag ? json_boolean(value) : json_real(value));
    }
    return json;
}

json_t *description_json(const struct description *description)
{
    const embtier_optimizer *optimizer = &description->optimizer;
    const embtier_initializer *initializer = &description->initializer;
    const struct cli_field fields[] = {
        {"dim", cli_json_count(description->dim)},
        {"dtype", json_string(cli_row_type_name(description->row_type))},
        {"key_type", json_string(cli_key_type_name(description->key_type))},
        {"admit_after", cli_json_count(description->admit_after)},
        {"step", cli_json_count(description->step)},
        {"max_batch", cli_json_count(description->max_batch)},
        {"max_rows", cli_json_count(description->max_rows)},
        {"expire_after", cli_json_count(description->expire_after)},
        /* The seed is a string, because many JSON readers cannot hold an unsigned 64-bit number. */
        {"seed", json_sprintf("%" PRIu64, description->seed)},
        {"optimizer", parameters_json(EMBTIER_LIST_OPTIMIZERS, optimizer->kind, optimizer)},
        {"initializer",
         description->has_initializer
             ? parameters_json(EMBTIER_LIST_INITIALIZERS, initializer->kind, initializer)
             : json_null()},
        {0}};
    return cli_json_object(fields);
}

/* Returns false if the object has a member that is neither its kind nor a parameter. */
static bool read_parameters(const json_t *json, embtier_list list, int kind, void *object)
{
    embtier_parameter parameter;
    size_t known = 1;
    for (size_t i = 0; parameter_at(list, i, &parameter); i++) {
        const json_t *value = json_object_get(json, parameter.name);
        known += value != NULL;
        if (accepts(list, kind, &parameter))
            set_parameter(object, &parameter, json_is_true(value) ? 1 : json_number_value(value));
    }
    return known == json_object_size(json);
}

/* Returns the enum value that has this name, or -1. name may be NULL. */
static int value_named(embtier_list list, const char *name)
{
    int index = name_index(embtier_names(list), name);
    return embtier_names(list)[index] ? index : -1;
}

static int kind_in(const json_t *json, embtier_list list)
{
    return value_named(list, json_string_value(json_object_get(json, "kind")));
}

bool description_parse(const json_t *json, struct description *description)
{
    json_int_t dim = 0, admit_after = 0, step = 0, max_batch = 0, max_rows = 0, expire_after = 0;
    const char *row_type = NULL, *seed = "", *key_name = "int64";
    json_t *optimizer = NULL, *initializer = NULL;
    bool ok = json_unpack((json_t *)json, "{s:I,s:s,s:I,s:I,s:I,s:s,s:o,s:o,s?I,s?I,s?s}", "dim",
                          &dim, "dtype", &row_type, "admit_after", &admit_after, "step", &step,
                          "max_batch", &max_batch, "seed", &seed, "optimizer", &optimizer,
                          "initializer", &initializer, "max_rows", &max_rows, "expire_after",
                          &expire_after, "key_type", &key_name) == 0;
    int key_type = value_named(EMBTIER_LIST_KEY_TYPES, key_name);
    int type = value_named(EMBTIER_LIST_ROW_TYPES, row_type);
    int kind = kind_in(optimizer, EMBTIER_LIST_OPTIMIZERS);
    int initializer_kind = kind_in(initializer, EMBTIER_LIST_INITIALIZERS);
    bool has_initializer = initializer_kind >= 0;
    if (!ok || type < 0 || key_type < 0 || kind < 0 ||
        !(has_initializer || json_is_null(initializer)) || dim < 1 || dim > EMBTIER_MAX_DIM ||
        admit_after < 0 || admit_after > UINT32_MAX || step < 0 || max_batch < 0 || max_rows < 0 ||
        expire_after < 0)
        return false;

    *description = (struct description){.dim = (uint32_t)dim,
                                        .admit_after = (uint32_t)admit_after,
                                        .row_type = type,
                                        .key_type = key_type,
                                        .has_initializer = has_initializer,
                                        .has_seed = true,
                                        .seed = strtoull(seed, NULL, 10),
                                        .max_batch = (uint64_t)max_batch,
                                        .max_rows = (uint64_t)max_rows,
                                        .expire_after = (uint64_t)expire_after,
                                        .step = (uint64_t)step};
    embtier_optimizer_init(&description->optimizer, sizeof description->optimizer, kind);
    embtier_initializer_init(&description->initializer, sizeof description->initializer,
                             has_initializer ? initializer_kind : EMBTIER_NORMAL);
    return read_parameters(optimizer, EMBTIER_LIST_OPTIMIZERS, kind, &description->optimizer) &&
           (!has_initializer || read_parameters(initializer, EMBTIER_LIST_INITIALIZERS,
                                                initializer_kind, &description->initializer));
}

bool description_read(const json_t *json, const char *path, struct description *description)
{
    /* Format 1 does not state its number. */
    const json_t *format = json_object_get(json, "format");
    return ((!format || json_integer_value(format) == 1) && description_parse(json, description)) ||
           REFUSE("%s: its description of the table is damaged, or is from a newer embtier", path);
}

static bool is_word(const char *text, size_t length, const char *word)
{
    return strlen(word) == length && strncasecmp(text, word, length) == 0;
}

static int parse_kind(const char *flag, const char *text, embtier_list list)
{
    const char *const *kinds = embtier_names(list);
    char names[512] = "";
    for (int kind = 0; kinds[kind]; kind++) {
        if (is_word(text, strcspn(text, ","), kinds[kind])) return kind;
        snprintf(strchr(names, '\0'), sizeof names - strlen(names), " %s,", kinds[kind]);
    }
    cli_usage_error("--%s begins with one of%s not '%s'", flag, names, text);
}

static void parse_parameters(const char *flag, const char *text, embtier_list list, int kind,
                             void *object)
{
    while ((text = strchr(text, ','))) {
        text += 1 + strspn(text + 1, " ");
        size_t length = strcspn(text, ",=");
        embtier_parameter parameter;
        bool found = false;
        for (size_t i = 0; !found && parameter_at(list, i, &parameter); i++)
            found = is_word(text, length, parameter.name);
        if (!found || !accepts(list, kind, &parameter))
            cli_usage_error("--%s: it has no option '%.*s'", flag, (int)length, text);
        const char *number = text[length] == '=' ? text + length + 1 : parameter.is_flag ? "1" : "";
        char *end;
        double value = strtod(number, &end);
        if (end == number || (*end && *end != ',') || !isfinite(value))
            cli_usage_error("--%s: %s takes a number, as in %s=1", flag, parameter.name,
                            parameter.name);
        set_parameter(object, &parameter, value);
    }
}

void description_set_optimizer(struct description *description, const char *text)
{
    embtier_optimizer *optimizer = &description->optimizer;
    embtier_optimizer_kind kind = parse_kind("optimizer", text, EMBTIER_LIST_OPTIMIZERS);
    embtier_optimizer fresh;
    embtier_optimizer_init(&fresh, sizeof fresh, kind);
    /* A change of kind resets weight_decay, because its default is all that differs between Adam's
     * parameters and AdamW's. */
    if (kind != optimizer->kind) optimizer->weight_decay = fresh.weight_decay;
    if (!optimizers_share_slots(kind, optimizer->kind)) *optimizer = fresh;
    optimizer->kind = kind;
    parse_parameters("optimizer", text, EMBTIER_LIST_OPTIMIZERS, kind, optimizer);
}

bool description_set_optimizer_parameter(struct description *description, const char *name,
                                         const json_t *value)
{
    embtier_parameter parameter;
    for (size_t i = 0; parameter_at(EMBTIER_LIST_OPTIMIZERS, i, &parameter); i++) {
        if (strcasecmp(name, parameter.name) != 0) continue;
        set_parameter(&description->optimizer, &parameter,
                      json_is_true(value) ? 1 : json_number_value(value));
        return json_is_number(value) || json_is_boolean(value);
    }
    return false;
}

void description_set_initializer(struct description *description, const char *text)
{
    embtier_initializer *initializer = &description->initializer;
    embtier_initializer_kind kind = parse_kind("initializer", text, EMBTIER_LIST_INITIALIZERS);
    if (kind != initializer->kind) embtier_initializer_init(initializer, sizeof *initializer, kind);
    parse_parameters("initializer", text, EMBTIER_LIST_INITIALIZERS, kind, initializer);
    description->has_initializer = true;
}

embtier_slot_info optimizer_slot_info(const embtier_optimizer *optimizer)
{
    embtier_slot_info info = {0};
    embtier_get_slot_info(optimizer, &info, sizeof info);
    return info;
}

struct slots description_slots(const struct description *description)
{
    embtier_slot_info info = optimizer_slot_info(&description->optimizer);
    struct slots slots = {.count = info.count,
                          .width = info.row_wise ? 1 : description->dim,
                          .first_value = (float)description->optimizer.initial_accumulator};
    assert(info.count <= MAX_SLOTS);
    for (size_t i = 0; i < info.count; i++) slots.names[i] = info.names[i];
    slots.floats = slots.count * slots.width;
    return slots;
}

static embtier_optimizer_kind family_of(embtier_optimizer_kind kind)
{
    embtier_optimizer optimizer;
    embtier_optimizer_init(&optimizer, sizeof optimizer, kind);
    return optimizer_slot_info(&optimizer).family;
}

bool optimizers_share_slots(embtier_optimizer_kind a, embtier_optimizer_kind b)
{
    return family_of(a) == family_of(b);
}

static json_t *attachment_json(const embtier_table_info *table)
{
    if (table->encoding == EMBTIER_ENCODING_NONE) return json_null();
    const struct cli_field fields[] = {
        {"file", cli_json_text(table->attached_path)},
        {"rows", cli_json_count(table->attached_rows)},
        {"encoding", json_string(embtier_names(EMBTIER_LIST_ENCODINGS)[table->encoding])},
        {0}};
    return cli_json_object(fields);
}

json_t *table_info_json(const embtier_table_info *table)
{
    const struct cli_field fields[] = {{"name", cli_json_text(table->name)},
                                       {"rows", cli_json_count(table->rows)},
                                       {"waiting_keys", cli_json_count(table->waiting_keys)},
                                       {"attached", attachment_json(table)},
                                       {0}};
    struct description description = description_of(table);
    json_t *json = cli_json_object(fields), *options = description_json(&description);
    bool ok = json_object_update(json, options) == 0;
    json_decref(options);
    if (!ok) json_decref(json);
    return ok ? json : NULL;
}
