/* The file system format of TensorFlow Recommenders Addons (TFRA). Each shard of a variable has the
 * files NAME_mht_1of2_rank0_size1-keys and -values. An optimizer's slot is a separate variable,
 * named TABLE_SLOT or TABLE_SCOPE_SLOT. */
#include "folder.h"
#include "tools/formats/output.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define ONE_SHARD "_mht_1of1_rank0_size1"

/* Each slot's name in Keras's legacy optimizers, and then its other names. */
enum slot { M, V, VHAT, ACCUMULATOR, LINEAR, RMS, MG, MOMENTUM, SLOT_KINDS };
static const char *const slot_names[SLOT_KINDS][3] = {{"m"},
                                                      {"v"},
                                                      {"vhat"},
                                                      {"accumulator", "accum"},
                                                      {"linear"},
                                                      {"rms", "velocity"},
                                                      {"mg", "average_gradient"},
                                                      {"momentum"}};

static bool tfra_parse_name(const char *file, struct shard *shard)
{
    const char *mark = NULL;
    for (const char *at = file; (at = strstr(at, "_mht_")); at++) mark = at;
    const char *rest = mark;
    if (!mark || !parse_numbered(&rest, "_mht_", &shard->index) ||
        !parse_numbered(&rest, "of", &shard->count))
        return false;
    shard->names_rank = *rest == '_';
    if (shard->names_rank && !(parse_numbered(&rest, "_rank", &shard->rank) &&
                               parse_numbered(&rest, "_size", &shard->ranks)))
        return false;
    snprintf(shard->table, sizeof shard->table, "%.*s", (int)(mark - file), file);
    return strcmp(rest, "-keys") == 0 || strcmp(rest, "-values") == 0;
}

static const char *tfra_shard_label(struct input *input, const struct shard *shard)
{
    return input_text(input, "%luof%lu_rank%lu", shard->index, shard->count, shard->rank);
}

static enum slot slot_of(const char *variable)
{
    size_t length = strlen(variable);
    for (enum slot slot = 0; slot < SLOT_KINDS; slot++) {
        for (const char *const *name = slot_names[slot]; *name; name++) {
            size_t ending = strlen(*name) + 1;
            if (length > ending && variable[length - ending] == '_' &&
                strcmp(variable + length - ending + 1, *name) == 0)
                return slot;
        }
    }
    return SLOT_KINDS;
}

static bool is_under(const char *name, const char *table)
{
    size_t length = strlen(table);
    return strncmp(name, table, length) == 0 && name[length] == '_';
}

static const char *tfra_owner(const struct folder *folder, const char *name)
{
    const char *owner = NULL;
    if (slot_of(name) == SLOT_KINDS) return NULL;
    /* The names are sorted, so the last matching prefix is the longest. */
    for (size_t i = 0; i < folder->count; i++) {
        const char *other = folder->shards[i].table;
        if (is_under(name, other)) owner = other;
        /* A variable that has slots is itself a table, such as the "t_linear" of a wide and deep
         * model. */
        if (is_under(other, name) && slot_of(other) != SLOT_KINDS) return NULL;
    }
    return owner;
}

static bool is_table(const struct folder *folder, const char *name)
{
    return !tfra_owner(folder, name);
}

static bool add_variable(struct input *input, const struct folder *folder, const char *name,
                         enum value_type type, struct parts *parts)
{
    struct shard *shards;
    size_t count;
    if (!folder_shards(input, folder, name, &shards, &count)) return false;
    parts->items = input_allocate(input, count, sizeof *parts->items);
    for (const struct shard *shard = shards; shard < shards + count; shard++) {
        const char *start = input_text(
            input, "%s/%s_mht_%luof%lu%s", folder->path, name, shard->index, shard->count,
            shard->names_rank ? input_text(input, "_rank%lu_size%lu", shard->rank, shard->ranks)
                              : "");
        if (!folder_add_part(input, parts, input_text(input, "%s-keys", start),
                             input_text(input, "%s-values", start), type))
            return false;
    }
    return true;
}

/* Returns whether the variables found are exactly the slots of the description's optimizer. */
static bool are_slots_of(const struct description *description, const char *const *variables)
{
    struct slots slots = description_slots(description);
    for (enum slot slot = 0; slot < SLOT_KINDS; slot++)
        if (!variables[slot] != !slots.names[name_index(slots.names, slot_names[slot][0])])
            return false;
    return true;
}

/* Infers the optimizer from its slots, with Keras's default parameters. Momentum has no nonzero
 * default, so 0.9 is assumed. */
static embtier_optimizer guess_optimizer(const char *const *variables)
{
    embtier_optimizer optimizer;
    embtier_optimizer_kind kind = variables[V]             ? EMBTIER_ADAM
                                  : variables[LINEAR]      ? EMBTIER_FTRL
                                  : variables[ACCUMULATOR] ? EMBTIER_ADAGRAD
                                  : variables[RMS]         ? EMBTIER_RMSPROP
                                                           : EMBTIER_SGD;
    embtier_optimizer_init(&optimizer, sizeof optimizer, kind);
    optimizer.lr = kind == EMBTIER_SGD ? 0.01 : 0.001;
    if (optimizer.eps != 0) optimizer.eps = 1e-7;
    if (kind == EMBTIER_ADAGRAD) optimizer.initial_accumulator = 0.1;
    if (kind == EMBTIER_RMSPROP) optimizer.alpha = 0.9;
    if (variables[MOMENTUM]) optimizer.momentum = 0.9;
    optimizer.amsgrad = variables[VHAT];
    optimizer.centered = variables[MG];
    return optimizer;
}

/* Keras folds the learning rate into its momentum slot. Returns that slot as a multiple of ours. */
static float tfra_momentum_factor(const embtier_optimizer *optimizer)
{
    float lr = optimizer->lr != 0 ? (float)optimizer->lr : 1;
    return optimizer->kind == EMBTIER_SGD ? -lr : lr;
}

static bool add_slots(struct input *input, const struct folder *folder, const char *table,
                      enum value_type type)
{
    const char *variables[SLOT_KINDS] = {0}, *last = "";
    struct name_list found = {0}, unread = {0};
    bool has_duplicates = false;
    for (size_t i = 0; i < folder->count; i++) {
        const char *name = folder->shards[i].table;
        if (strcmp(name, last) == 0) continue;
        const char *owner = tfra_owner(folder, last = name);
        if (!owner && is_under(name, table)) name_list_add(&unread, name);
        if (!owner || strcmp(owner, table) != 0) continue;
        has_duplicates |= variables[slot_of(name)] != NULL;
        variables[slot_of(name)] = name;
        name_list_add(&found, name);
    }
    if (found.count == 0 && unread.count > 0)
        cli_note("%s: '%s' has no slots of a known optimizer; these are taken for other tables: %s",
                 folder->path, table, unread.text);
    if (found.count == 0) return true;
    /* Keras's newer SGD names its momentum slot m. A lone m could also be an Adam that lacks its v,
     * so the user must ask for SGD. */
    const char *asked = input->request->optimizer;
    if (found.count == 1 && variables[M] && asked && strncasecmp(asked, "sgd", 3) == 0) {
        variables[MOMENTUM] = variables[M];
        variables[M] = NULL;
    }

    struct description *description = &input->description;
    input->guessed_optimizer = !are_slots_of(description, variables);
    if (input->guessed_optimizer) {
        description->optimizer = guess_optimizer(variables);
        description->step = 0;
    }
    if (has_duplicates || !are_slots_of(description, variables))
        return REFUSE("%s: the slots of '%s' are not those of one known optimizer: %s; copy any "
                      "that are missing, give --optimizer sgd if a lone m is its momentum, or "
                      "import the weights alone with --no-state",
                      folder->path, table, found.text);

    /* Only TensorFlow 1's Momentum optimizer keeps the learning rate out of its slot. */
    if (variables[MOMENTUM] && !strstr(variables[MOMENTUM], "_Momentum_"))
        input->momentum_factor = tfra_momentum_factor;
    input->has_slots = true;
    struct slots slots = description_slots(description);
    for (enum slot slot = 0; slot < SLOT_KINDS; slot++)
        if (variables[slot] &&
            !add_variable(input, folder, variables[slot], type,
                          &input->keyed_slots[name_index(slots.names, slot_names[slot][0])]))
            return false;
    return true;
}

/* Hashes the start of a file. TFRA saves rows in its own order, so that is enough to tell its files
 * from an export's. */
static bool digest(const char *path, json_int_t *digest_out)
{
    enum { DIGEST_BYTES = 1 << 20 };
    uint64_t bytes;
    if (!file_size(path, &bytes)) return false;
    if (bytes > DIGEST_BYTES) bytes = DIGEST_BYTES;
    char *start = cli_allocate(DIGEST_BYTES, 1);
    bool ok = file_read(path, 0, start, bytes);
    /* Keep 53 bits, which survive tools that hold JSON numbers as doubles. */
    *digest_out = (json_int_t)((uint64_t)embtier_hash_text(start, bytes) >> 11);
    free(start);
    return ok;
}

/* Detects a stale description. TFRA may have trained on from an export and overwritten its rows,
 * which leaves the old description in place. */
static bool check_description(struct input *input, const char *path)
{
    json_t *json;
    if (input->parts.count == 0) return true;
    if (!folder_read_json(path, &json)) return false;
    const json_t *recorded = json_object_get(json, "rows_digest");
    json_int_t found = 0;
    bool ok = !recorded || digest(input->parts.items->rows.path, &found);
    input->step_is_stale =
        json && (input->parts.count > 1 || found != json_integer_value(recorded));
    json_decref(json);
    return ok;
}

static int compare_halves(const void *left, const void *right)
{
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

/* Detects int32 keys, which read as int64 would yield half as many rows of twice the dim. The
 * 32-bit halves reveal them: all are distinct, unlike the halves of small or composite ids, and
 * none is large, unlike the halves of hashes. */
static bool check_key_type(const struct input *input)
{
    enum { SAMPLE_KEYS = 512, BEYOND_CHANCE_BITS = 32 };
    if (!input->guessed_dim || input->request->key_type != VALUE_OTHER ||
        input->description.dim % 2 != 0)
        return true;
    const struct column *keys = &input->parts.items->keys;
    uint32_t halves[2 * SAMPLE_KEYS], sizes = 0;
    size_t count = 2 * (keys->shape.rows < SAMPLE_KEYS ? keys->shape.rows : SAMPLE_KEYS);
    if (!file_read(keys->path, 0, halves, count * sizeof *halves)) return false;
    qsort(halves, count, sizeof *halves, compare_halves);
    for (size_t i = 0; i < count; i++) {
        if (i > 0 && halves[i] == halves[i - 1]) return true;
        sizes |= halves[i];
    }
    /* If the keys were hashes, each leading zero bit common to all halves would have a chance of
     * 1/2 per key. */
    if ((size_t)__builtin_clz(sizes | 1) * (count / 2) < BEYOND_CHANCE_BITS) return true;
    return REFUSE("%s: the keys look like int32, with a dim of %u; give --key-type int32, or if "
                  "they are int64, --dim %u",
                  keys->path, input->description.dim / 2, input->description.dim);
}

static bool tfra_open(struct input *input, const struct folder *folder)
{
    enum value_type type;
    const char *table = folder_pick(input, folder, is_table);
    if (!table) return false;
    const char *description = input_text(input, "%s/%s.embtier.json", folder->path, table);
    return folder_describe(input, description, &type) &&
           add_variable(input, folder, table, type, &input->parts) && check_key_type(input) &&
           check_description(input, description) &&
           (input->request->drops_state || add_slots(input, folder, table, type));
}

static bool tfra_holds_state(const embtier_optimizer *optimizer)
{
    return !optimizer_slot_info(optimizer).row_wise;
}

/* A Keras layer calls its variable LAYER-parameter, and puts the slots in a scope of their own. */
static void name_slots(const struct output *output, char prefix_out[PATH_MAX])
{
    const char *name = output->name, *ending = strrchr(name, '-');
    if (!output->slot_prefix && ending && strcmp(ending, "-parameter") == 0)
        snprintf(prefix_out, PATH_MAX, "%s_DynamicEmbedding_%.*s-shadow", name,
                 (int)(ending - name), name);
    else
        snprintf(prefix_out, PATH_MAX, "%s", output->slot_prefix ? output->slot_prefix : name);
}

static bool tfra_begin(struct output *output)
{
    const char *name = output->name;
    char prefix[PATH_MAX];
    name_slots(output, prefix);
    struct slots slots = description_slots(&output->description);
    bool ok = output_raw(output, output->keys, "%s" ONE_SHARD "-keys", name) &&
              output_raw(output, output->rows, "%s" ONE_SHARD "-values", name);
    for (size_t i = 0; ok && i < slots.count; i++) {
        struct output_field slot = output->slots;
        slot.width = slots.width;
        slot.data += i * field_bytes(&slot);
        if (strcmp(slots.names[i], "momentum") == 0)
            slot.factor = tfra_momentum_factor(&output->description.optimizer);
        ok = output_raw(output, output->keys, "%s_%s" ONE_SHARD "-keys", prefix, slots.names[i]) &&
             output_raw(output, slot, "%s_%s" ONE_SHARD "-values", prefix, slots.names[i]);
    }
    return ok && output_check_folder(output);
}

static bool tfra_end(struct output *output)
{
    char path[2 * PATH_MAX];
    json_int_t rows_digest;
    snprintf(path, sizeof path, "%s/%s", output->staged, output->names[ROWS_FILE]);
    if (!digest(path, &rows_digest)) return false;
    json_t *json = output_folder_description(output);
    json_object_set_new(json, "rows_digest", json_integer(rows_digest));
    return output_json(output, json, "%s.embtier.json", output->name);
}

const struct format tfra_format = {
    .name = "tfra",
    .traits = FORMAT_FOLDER | FORMAT_MANY_TABLES | FORMAT_NAMES_TABLE | FORMAT_NAMES_SLOTS,
    .system = "TFRA",
    .parse_name = tfra_parse_name,
    .keys_suffix = "-keys",
    .shard_label = tfra_shard_label,
    .slot_owner = tfra_owner,
    .open_folder = tfra_open,
    .refused_row_types = 1U << EMBTIER_INT8,
    .holds_state = tfra_holds_state,
    .begin_export = tfra_begin,
    .end_export = tfra_end,
};
