/* Turns a table's options into JSON, and JSON and flags into options. */
#include "description.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

const char *const describe_row_types[] = {"float32", "float16", "bfloat16", "int8",
                                          "int32",   "int64",   "float64",  NULL};
static const char *const initializer_names[] = {"constant", "uniform", "normal", "truncated_normal",
                                                NULL};

struct option {
    const char *name;
    size_t offset;
    bool is_switch;
    unsigned kinds; /* For an initializer: a bit for each kind that has the option. */
};

#define NUMBER(field)                                                                              \
    {                                                                                              \
        .name = #field, .offset = offsetof(embtier_optimizer, field)                               \
    }
#define SWITCH(field)                                                                              \
    {                                                                                              \
        .name = #field, .offset = offsetof(embtier_optimizer, field), .is_switch = true            \
    }
static const struct option optimizer_options[] = {
    NUMBER(lr),           NUMBER(eps),      NUMBER(initial_accumulator),
    NUMBER(weight_decay), NUMBER(momentum), NUMBER(lr_decay),
    NUMBER(beta1),        NUMBER(beta2),    NUMBER(alpha),
    NUMBER(lr_power),     NUMBER(l1),       NUMBER(l2),
    NUMBER(l2_shrinkage), NUMBER(beta),     SWITCH(nesterov),
    SWITCH(amsgrad),      SWITCH(centered), {0}};

#define USED_BY(field, bits)                                                                       \
    {                                                                                              \
        .name = #field, .offset = offsetof(embtier_initializer, field), .kinds = (bits)            \
    }
enum { NORMALS = 1 << EMBTIER_NORMAL | 1 << EMBTIER_TRUNCATED_NORMAL };
static const struct option initializer_options[] = {USED_BY(value, 1 << EMBTIER_CONSTANT),
                                                    USED_BY(low, 1 << EMBTIER_UNIFORM),
                                                    USED_BY(high, 1 << EMBTIER_UNIFORM),
                                                    USED_BY(mean, NORMALS),
                                                    USED_BY(std, NORMALS),
                                                    {0}};

static bool has_option(const struct option *option, int kind)
{
    return option->kinds == 0 || option->kinds >> kind & 1;
}

static double get_option(const void *object, const struct option *option)
{
    const void *field = (const char *)object + option->offset;
    return option->is_switch ? *(const bool *)field : *(const double *)field;
}

static void set_option(void *object, const struct option *option, double value)
{
    void *field = (char *)object + option->offset;
    if (option->is_switch)
        *(bool *)field = value != 0;
    else
        *(double *)field = value;
}

bool row_type_is_plain(embtier_row_type type)
{
    return type >= EMBTIER_INT32;
}

enum value_type row_type_in_calls(embtier_row_type type)
{
    return row_type_is_plain(type) ? name_index(value_names, describe_row_types[type])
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
                               .optimizer = *info->optimizer,
                               .initializer = *info->initializer,
                               .has_initializer = true,
                               .has_seed = true,
                               .seed = info->seed,
                               .max_batch = info->max_batch,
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
    options.optimizer = &description->optimizer;
    if (description->has_initializer) options.initializer = &description->initializer;
    options.has_seed = description->has_seed;
    options.seed = description->seed;
    options.max_batch = description->max_batch;
    options.admit_after = description->admit_after;
    return options;
}

void description_drop_state(struct description *description)
{
    description->optimizer = description_default().optimizer;
    description->admit_after = 1;
    description->max_batch = description->step = 0;
}

bool description_set_row_type(struct description *description, embtier_row_type type)
{
    embtier_row_type old = description->row_type;
    if (type == old) return true;
    if (type == EMBTIER_INT32 || (type == EMBTIER_INT64 && old != EMBTIER_INT32))
        return REFUSE("%s values cannot become rows of %s; import or export them as floats",
                      describe_row_types[old], describe_row_types[type]);
    if (row_type_is_plain(type) && description->initializer.kind != EMBTIER_CONSTANT)
        description->has_initializer = false;
    description->row_type = type;
    return true;
}

/* An optimizer's options that are 0 are left out, for it may not use them. */
static json_t *options_json(const void *object, const struct option *options,
                            const char *const *kinds, int kind)
{
    json_t *json = json_pack("{s:s}", "kind", kinds[kind]);
    for (const struct option *option = options; option->name; option++) {
        double value = get_option(object, option);
        if (option->kinds ? has_option(option, kind) : value != 0 || option == options)
            json_object_set_new(json, option->name,
                                option->is_switch ? json_true() : json_real(value));
    }
    return json;
}

json_t *description_json(const struct description *description)
{
    const embtier_optimizer *optimizer = &description->optimizer;
    const embtier_initializer *initializer = &description->initializer;
    const struct cli_field fields[] = {
        {"dim", cli_json_count(description->dim)},
        {"dtype", json_string(describe_row_types[description->row_type])},
        {"admit_after", cli_json_count(description->admit_after)},
        {"step", cli_json_count(description->step)},
        {"max_batch", cli_json_count(description->max_batch)},
        /* Text, for many JSON readers cannot hold an unsigned 64-bit number. */
        {"seed", json_sprintf("%" PRIu64, description->seed)},
        {"optimizer", options_json(optimizer, optimizer_options, cli_optimizers, optimizer->kind)},
        {"initializer",
         description->has_initializer
             ? options_json(initializer, initializer_options, initializer_names, initializer->kind)
             : json_null()},
        {0}};
    return cli_json_object(fields);
}

static void read_options(const json_t *json, void *object, const struct option *options, int kind)
{
    for (const struct option *option = options; option->name; option++) {
        const json_t *value = json_object_get(json, option->name);
        if (has_option(option, kind))
            set_option(object, option, json_is_true(value) ? 1 : json_number_value(value));
    }
}

static int kind_in(const json_t *json, const char *const *kinds)
{
    return name_index(kinds, json_string_value(json_object_get(json, "kind")));
}

bool description_read(const json_t *json, const char *path, struct description *description)
{
    json_int_t dim = 0, admit_after = 0, step = 0, max_batch = 0;
    const char *row_type = NULL, *seed = "";
    json_t *optimizer = NULL, *initializer = NULL;
    bool ok =
        json_unpack((json_t *)json, "{s:I,s:s,s:I,s:I,s:I,s:s,s:o,s:o}", "dim", &dim, "dtype",
                    &row_type, "admit_after", &admit_after, "step", &step, "max_batch", &max_batch,
                    "seed", &seed, "optimizer", &optimizer, "initializer", &initializer) == 0;
    int type = name_index(describe_row_types, row_type), kind = kind_in(optimizer, cli_optimizers);
    int initializer_kind = kind_in(initializer, initializer_names);
    bool has_initializer = initializer_names[initializer_kind];
    if (!ok || !describe_row_types[type] || !cli_optimizers[kind] ||
        !(has_initializer || json_is_null(initializer)) || dim < 1 || dim > EMBTIER_MAX_DIM ||
        admit_after < 0 || admit_after > UINT32_MAX || step < 0 || max_batch < 0)
        return REFUSE("%s: its description of the table is damaged, or is from a newer embtier",
                      path);

    *description = (struct description){.dim = (uint32_t)dim,
                                        .admit_after = (uint32_t)admit_after,
                                        .row_type = type,
                                        .has_initializer = has_initializer,
                                        .has_seed = true,
                                        .seed = strtoull(seed, NULL, 10),
                                        .max_batch = (uint64_t)max_batch,
                                        .step = (uint64_t)step};
    embtier_optimizer_init(&description->optimizer, sizeof description->optimizer, kind);
    read_options(optimizer, &description->optimizer, optimizer_options, kind);
    embtier_initializer_init(&description->initializer, sizeof description->initializer,
                             has_initializer ? initializer_kind : EMBTIER_NORMAL);
    if (has_initializer)
        read_options(initializer, &description->initializer, initializer_options, initializer_kind);
    return true;
}

static bool is_word(const char *text, size_t length, const char *word)
{
    return strlen(word) == length && strncasecmp(text, word, length) == 0;
}

static int parse_kind(const char *flag, const char *text, const char *const *kinds)
{
    char names[128] = "";
    for (int kind = 0; kinds[kind]; kind++) {
        if (is_word(text, strcspn(text, ","), kinds[kind])) return kind;
        snprintf(strchr(names, '\0'), sizeof names - strlen(names), " %s,", kinds[kind]);
    }
    cli_usage_error("--%s begins with one of%s not '%s'", flag, names, text);
}

static void parse_options(const char *flag, const char *text, void *object,
                          const struct option *options, int kind)
{
    while ((text = strchr(text, ','))) {
        text += 1 + strspn(text + 1, " ");
        size_t length = strcspn(text, ",=");
        const struct option *option = options;
        while (option->name && !is_word(text, length, option->name)) option++;
        if (!option->name || !has_option(option, kind))
            cli_usage_error("--%s: it has no option '%.*s'", flag, (int)length, text);
        const char *number = text[length] == '=' ? text + length + 1 : option->is_switch ? "1" : "";
        char *end;
        double value = strtod(number, &end);
        if (end == number || (*end && *end != ',') || !isfinite(value))
            cli_usage_error("--%s: %s takes a number, as in %s=1", flag, option->name,
                            option->name);
        set_option(object, option, value);
    }
}

void description_set_optimizer(struct description *description, const char *text)
{
    embtier_optimizer *optimizer = &description->optimizer;
    embtier_optimizer_kind kind = parse_kind("optimizer", text, cli_optimizers);
    embtier_optimizer fresh;
    embtier_optimizer_init(&fresh, sizeof fresh, kind);
    /* Adam and AdamW differ only in their decay. */
    if (kind != optimizer->kind) optimizer->weight_decay = fresh.weight_decay;
    if (!optimizers_share_slots(kind, optimizer->kind)) *optimizer = fresh;
    optimizer->kind = kind;
    parse_options("optimizer", text, optimizer, optimizer_options, kind);
}

void description_set_initializer(struct description *description, const char *text)
{
    embtier_initializer *initializer = &description->initializer;
    embtier_initializer_kind kind = parse_kind("initializer", text, initializer_names);
    if (kind != initializer->kind) embtier_initializer_init(initializer, sizeof *initializer, kind);
    parse_options("initializer", text, initializer, initializer_options, kind);
    description->has_initializer = true;
}

struct slots description_slots(const struct description *description)
{
    const embtier_optimizer *optimizer = &description->optimizer;
    const char *momentum = optimizer->momentum != 0 ? "momentum" : NULL;
    const char *vhat = optimizer->amsgrad ? "vhat" : NULL;
    const char *const names[][MAX_SLOTS] = {
        [EMBTIER_SGD] = {momentum},
        [EMBTIER_ADAGRAD] = {"accumulator"},
        [EMBTIER_ROWWISE_ADAGRAD] = {"accumulator"},
        [EMBTIER_ADAM] = {"m", "v", vhat},
        [EMBTIER_ADAMW] = {"m", "v", vhat},
        [EMBTIER_RMSPROP] = {"rms", optimizer->centered ? "mg" : NULL, momentum},
        [EMBTIER_FTRL] = {"accumulator", "linear"}};
    struct slots slots = {.width =
                              optimizer->kind == EMBTIER_ROWWISE_ADAGRAD ? 1 : description->dim,
                          .first_value = (float)optimizer->initial_accumulator};
    for (size_t i = 0; i < MAX_SLOTS; i++)
        if (names[optimizer->kind][i]) slots.names[slots.count++] = names[optimizer->kind][i];
    slots.floats = slots.count * slots.width;
    return slots;
}

bool optimizers_share_slots(embtier_optimizer_kind a, embtier_optimizer_kind b)
{
    return (a == EMBTIER_ADAMW ? EMBTIER_ADAM : a) == (b == EMBTIER_ADAMW ? EMBTIER_ADAM : b);
}

json_t *description_with_size(const embtier_table_info *table)
{
    const struct cli_field fields[] = {{"name", cli_json_text(table->name)},
                                       {"rows", cli_json_count(table->rows)},
                                       {"waiting_keys", cli_json_count(table->waiting_keys)},
                                       {0}};
    struct description description = description_of(table);
    json_t *json = cli_json_object(fields), *options = description_json(&description);
    bool ok = json_object_update(json, options) == 0;
    json_decref(options);
    if (!ok) json_decref(json);
    return ok ? json : NULL;
}
