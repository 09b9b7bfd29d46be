/* Defaults and checks for option structs, which callers built against any version may pass. A
 * struct must never end in padding, or its size would not reveal a field that is added there. */
#include "api/c/options.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "ops/ops.h"
#include "tiers/dram/geometry.h"

enum { MAX_STRUCT_BYTES = 4096 };

void write_struct(void *out, size_t size, const void *ours, size_t our_size)
{
    if (!out || size < sizeof size) return;
    memset(out, 0, size);
    memcpy(out, ours, min_u64(size, our_size));
    memcpy(out, &size, sizeof size);
}

embtier_status check_output(const void *out, size_t size)
{
    if (out && size >= sizeof size) return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "the struct to fill is %s, with size %zu; pass its address and sizeof",
                out ? "given" : "NULL", size);
}

/* Copies the caller's struct over the defaults in out. A longer struct, from a newer header, is
 * accepted if its extra bytes are zero. */
static embtier_status read_struct(const void *given, void *out, size_t our_size, const char *name)
{
    if (!given) return EMBTIER_OK;
    size_t size;
    memcpy(&size, given, sizeof size);
    if (size <= sizeof size || size > MAX_STRUCT_BYTES)
        return fail(EMBTIER_INVALID, "%s has size %zu; fill it with %s_init first", name, size,
                    name);
    for (size_t i = our_size; i < size; i++)
        if (((const uint8_t *)given)[i])
            return fail(
                EMBTIER_UNSUPPORTED,
                "%s of size %zu sets a field that embtier %s does not have; upgrade embtier", name,
                size, EMBTIER_VERSION);
    memcpy(out, given, min_u64(size, our_size));
    memcpy(out, &our_size, sizeof our_size);
    return EMBTIER_OK;
}

void embtier_store_options_init(embtier_store_options *options, size_t size)
{
    embtier_store_options defaults = engine_default_options();
    write_struct(options, size, &defaults, sizeof defaults);
}

void embtier_optimizer_init(embtier_optimizer *optimizer, size_t size, embtier_optimizer_kind kind)
{
    embtier_optimizer defaults = optimizer_defaults(kind);
    write_struct(optimizer, size, &defaults, sizeof defaults);
}

void embtier_initializer_init(embtier_initializer *initializer, size_t size,
                              embtier_initializer_kind kind)
{
    embtier_initializer defaults = initializer_defaults(kind);
    write_struct(initializer, size, &defaults, sizeof defaults);
}

void embtier_table_options_init(embtier_table_options *options, size_t size)
{
    write_struct(options, size, &(embtier_table_options){.admit_after = 1}, sizeof *options);
}

static const embtier_call_options CALL_DEFAULTS = {.size = sizeof CALL_DEFAULTS,
                                                   .max_norm = INFINITY,
                                                   .lr = EMBTIER_TABLE_LR,
                                                   .gradient_scale = 1,
                                                   .clip_value = INFINITY,
                                                   .clip_norm = INFINITY};

void embtier_call_options_init(embtier_call_options *options, size_t size)
{
    write_struct(options, size, &CALL_DEFAULTS, sizeof *options);
}

void embtier_tag_options_init(embtier_tag_options *options, size_t size)
{
    write_struct(options, size, &(embtier_tag_options){.commit = true}, sizeof *options);
}

void embtier_attach_options_init(embtier_attach_options *options, size_t size)
{
    write_struct(options, size, &(embtier_attach_options){0}, sizeof *options);
}

void embtier_publish_options_init(embtier_publish_options *options, size_t size)
{
    write_struct(options, size, &(embtier_publish_options){.pack_above_rows = 65536},
                 sizeof *options);
}

void embtier_load_options_init(embtier_load_options *options, size_t size)
{
    write_struct(options, size, &(embtier_load_options){0}, sizeof *options);
}

void embtier_verify_options_init(embtier_verify_options *options, size_t size)
{
    write_struct(options, size, &(embtier_verify_options){0}, sizeof *options);
}

void embtier_repair_options_init(embtier_repair_options *options, size_t size)
{
    write_struct(options, size, &(embtier_repair_options){.to_commit = EMBTIER_NEWEST_COMMIT},
                 sizeof *options);
}

void embtier_reshard_options_init(embtier_reshard_options *options, size_t size)
{
    write_struct(options, size, &(embtier_reshard_options){0}, sizeof *options);
}

static embtier_status check_range(const char *name, uint64_t value, uint64_t low, uint64_t high)
{
    if (value >= low && value <= high) return EMBTIER_OK;
    return fail(EMBTIER_INVALID, "%s is %" PRIu64 "; it must be from %" PRIu64 " to %" PRIu64, name,
                value, low, high);
}

static embtier_status check_size(const char *name, uint64_t bytes, uint64_t low, uint64_t high)
{
    if (bytes >= low && bytes <= high) return EMBTIER_OK;
    return fail(EMBTIER_INVALID, "%s is %" PRIu64 "; it must be from %s to %s", name, bytes,
                size_text(low).text, size_text(high).text);
}

static embtier_status check_choice(const char *name, uint64_t value, embtier_list list)
{
    const char *const *names = embtier_names(list);
    size_t last = 0;
    while (names[last + 1]) last++;
    return check_range(name, value, 0, last);
}

/* The checks that store_options.def names. Each tests the variables `name` and `value`. */
#define ANY ((void)name, (void)value, EMBTIER_OK)
#define CHOICE(list) check_choice(name, value, list)
#define NUMBER(low, high) check_range(name, value, low, high)
#define SIZE(low, high) check_size(name, value, low, high)
#define UNLESS(condition, check) ((condition) ? EMBTIER_OK : (check))

static embtier_status check_each_option(const embtier_store_options *options)
{
    embtier_status status = EMBTIER_OK;
#define STORE_OPTION(field, initial, check)                                                        \
    if (status == EMBTIER_OK) {                                                                    \
        const char *name = #field;                                                                 \
        uint64_t value = (uint64_t)options->field;                                                 \
        status = (check);                                                                          \
    }
#include "engine/store_options.def"
    return status;
}

static embtier_status check_combinations(const embtier_store_options *options)
{
    if (!options->gpu_bytes && options->gpu_device && options->gpu_device != EMBTIER_CURRENT_GPU)
        return fail(EMBTIER_INVALID, "gpu_device needs a size for gpu");
    if (!options->pmem_bytes && (options->pmem_path || options->pmem_kind))
        return fail(EMBTIER_INVALID, "pmem_path and pmem_kind need a size for pmem");
    if (options->pmem_kind == EMBTIER_PMEM_LIBPMEM && !options->pmem_path)
        return fail(EMBTIER_INVALID, "libpmem needs a directory for its file; give a pmem_path");
    if (options->hot_set_path && !options->path)
        return fail(EMBTIER_INVALID, "a hot set needs the path of a store to reload from");
    if (options->readonly && !options->path)
        return fail(EMBTIER_INVALID, "readonly needs the path of a store");
    if (options->readonly && options->mode != EMBTIER_OPEN_RESUME)
        return fail(EMBTIER_INVALID,
                    "a reader can neither start a new store nor overwrite one; leave the mode out");
    if (options->version) return check_name("version", options->version);
    return EMBTIER_OK;
}

embtier_status read_store_options(const embtier_store_options *given, embtier_store_options *out)
{
    /* The defaults read the cgroup's files, so they are found only for a struct that needs them. */
    *out = (embtier_store_options){0};
    if (!given || given->size < sizeof *out) embtier_store_options_init(out, sizeof *out);
    embtier_status status = read_struct(given, out, sizeof *out, "embtier_store_options");
    if (status == EMBTIER_OK && out->version && !out->path)
        return fail(EMBTIER_INVALID, "a version needs the path of a store");
    if (out->version) out->readonly = true;
    if (status == EMBTIER_OK) status = check_each_option(out);
    return status == EMBTIER_OK ? check_combinations(out) : status;
}

embtier_status read_optimizer(const embtier_optimizer *given, embtier_optimizer *out)
{
    *out = optimizer_defaults(given ? given->kind : EMBTIER_SGD);
    return read_struct(given, out, sizeof *out, "embtier_optimizer");
}

static embtier_status check_limit(const char *name, double value)
{
    if (value >= 0) return EMBTIER_OK;
    return fail(EMBTIER_INVALID, "%s is %g; it must be at least 0, or INFINITY for none", name,
                value);
}

embtier_status read_call_options(const embtier_call_options *given, embtier_call_options *out)
{
    *out = CALL_DEFAULTS;
    if (!given) return EMBTIER_OK;
    embtier_status status = read_struct(given, out, sizeof *out, "embtier_call_options");
    if (status == EMBTIER_OK) status = check_range("memory", out->memory, 0, EMBTIER_MEMORY_DEVICE);
    if (status == EMBTIER_OK)
        status = check_range("missing", out->missing, 0, EMBTIER_MISSING_ZEROS);
    if (status == EMBTIER_OK && out->lr != EMBTIER_TABLE_LR &&
        !(out->lr >= 0 && out->lr <= FLT_MAX))
        status = fail(EMBTIER_INVALID, "lr is %g; it must be finite and at least 0", out->lr);
    if (status == EMBTIER_OK && !(fabs(out->gradient_scale) <= FLT_MAX))
        status = fail(EMBTIER_INVALID, "gradient_scale is %g; it must be a finite float32",
                      out->gradient_scale);
    if (status == EMBTIER_OK) status = check_range("combiner", out->combiner, 0, EMBTIER_SQRTN);
    if (status == EMBTIER_OK && out->out_type != EMBTIER_FLOAT32 &&
        (out->out_type != EMBTIER_BFLOAT16 || out->memory != EMBTIER_MEMORY_HOST))
        status =
            fail(EMBTIER_INVALID, "out_type is %d; it must be float32 or, in host memory, bfloat16",
                 (int)out->out_type);
    out->has_padding_key |= out->padding_key != 0;
    if (status == EMBTIER_OK && out->max_norm == 0)
        status = fail(EMBTIER_INVALID, "max_norm is 0, which would make every row zeros; fill the "
                                       "options with embtier_call_options_init");
    if (status == EMBTIER_OK)
        status = check_range("text_count", out->text_count, 0, EMBTIER_MAX_CALL_KEYS);
    if (status == EMBTIER_OK) status = check_texts(out->texts, out->text_offsets, out->text_count);
    if (status == EMBTIER_OK) status = check_limit("max_norm", out->max_norm);
    if (status == EMBTIER_OK) status = check_limit("clip_value", out->clip_value);
    return status == EMBTIER_OK ? check_limit("clip_norm", out->clip_norm) : status;
}

embtier_status read_feature_struct(const void *given, size_t size, embtier_feature *out)
{
    size_t own_size;
    memcpy(&own_size, given, sizeof own_size);
    if (own_size == size && size > offsetof(embtier_feature, options) && size <= MAX_STRUCT_BYTES)
        return read_struct(given, out, sizeof *out, "embtier_feature");
    return fail(EMBTIER_INVALID, "its size is %zu; set it to sizeof(embtier_feature)", own_size);
}

embtier_status check_texts(const char *texts, const int64_t *offsets, size_t count)
{
    if (count && !offsets)
        return fail(EMBTIER_INVALID, "offsets is NULL, but text_count is %zu", count);
    for (size_t i = 0; i < count; i++)
        if (offsets[i] < 0 || offsets[i + 1] < offsets[i])
            return fail(EMBTIER_INVALID,
                        "text %zu runs from %" PRId64 " to %" PRId64
                        "; offsets must be at least 0, and never fall",
                        i, offsets[i], offsets[i + 1]);
    if (count && !texts && offsets[count] > 0)
        return fail(EMBTIER_INVALID, "texts is NULL, but offsets are not all 0");
    return EMBTIER_OK;
}

embtier_status read_keys(embtier_store *store, embtier_key_type key_type, const int64_t **keys,
                         size_t count, const embtier_call_options *options,
                         struct scratch **scratch)
{
    if (count > EMBTIER_MAX_CALL_KEYS)
        return fail(EMBTIER_INVALID, "key_count is %zu, but a call takes at most %d keys; split it",
                    count, EMBTIER_MAX_CALL_KEYS);
    if (*keys && options->int32_keys)
        return fail(EMBTIER_INVALID, "both keys and int32_keys are given; pass NULL for one");
    if (*keys || count == 0) return EMBTIER_OK;
    bool on_device = options->memory == EMBTIER_MEMORY_DEVICE;
    if (!options->int32_keys && (!options->text_count || on_device))
        return fail(EMBTIER_INVALID, "keys is NULL, but key_count is %zu", count);
    if (!options->int32_keys && options->text_count != count)
        return fail(EMBTIER_INVALID, "keys is NULL, so text_count, which is %zu, must be %zu",
                    options->text_count, count);
    if (on_device) return EMBTIER_OK;
    if (!*scratch) *scratch = scratch_borrow(engine_scratch(store));
    int64_t *wide = scratch_alloc(*scratch, count * sizeof *wide);
    if (!wide) return fail_memory();
    *keys = wide;
    if (!options->int32_keys)
        return embtier_keys_of_ids(key_type, options->texts, options->text_offsets, count, wide);
    for (size_t i = 0; i < count; i++) wide[i] = options->int32_keys[i];
    return EMBTIER_OK;
}

embtier_status check_meta(const void *meta, size_t meta_bytes)
{
    if (meta_bytes && !meta) return fail(EMBTIER_INVALID, "meta is NULL");
    if (meta_bytes <= EMBTIER_MAX_META_BYTES) return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "meta_bytes is %zu, but a commit holds at most %s; keep the rest in a file",
                meta_bytes, size_text(EMBTIER_MAX_META_BYTES).text);
}

embtier_status read_tag_options(const embtier_tag_options *given, embtier_tag_options *out)
{
    embtier_tag_options_init(out, sizeof *out);
    embtier_status status = read_struct(given, out, sizeof *out, "embtier_tag_options");
    return status == EMBTIER_OK ? check_meta(out->meta, out->meta_bytes) : status;
}

embtier_status read_attach_options(const embtier_attach_options *given, embtier_attach_options *out,
                                   embtier_table_options *table_out)
{
    embtier_attach_options_init(out, sizeof *out);
    embtier_table_options_init(table_out, sizeof *table_out);
    embtier_status status = read_struct(given, out, sizeof *out, "embtier_attach_options");
    if (status != EMBTIER_OK) return status;
    if (!out->block_rows != !out->block_columns)
        return fail(EMBTIER_INVALID, "give both block_rows and block_columns, or neither");
    return read_struct(out->table, table_out, sizeof *table_out, "embtier_table_options");
}

embtier_status read_publish_options(const embtier_publish_options *given,
                                    embtier_publish_options *out)
{
    embtier_publish_options_init(out, sizeof *out);
    return read_struct(given, out, sizeof *out, "embtier_publish_options");
}

embtier_status read_load_options(const embtier_load_options *given, embtier_load_options *out)
{
    embtier_load_options_init(out, sizeof *out);
    embtier_status status = read_struct(given, out, sizeof *out, "embtier_load_options");
    if (status != EMBTIER_OK || out->produce) return status;
    return fail(EMBTIER_INVALID, "produce is NULL; a load needs it to add the rows");
}

embtier_status read_verify_options(const embtier_verify_options *given, embtier_verify_options *out)
{
    embtier_verify_options_init(out, sizeof *out);
    embtier_status status = read_struct(given, out, sizeof *out, "embtier_verify_options");
    return status == EMBTIER_OK && out->version ? check_name("version", out->version) : status;
}

embtier_status read_repair_options(const embtier_repair_options *given, embtier_repair_options *out)
{
    embtier_repair_options_init(out, sizeof *out);
    return read_struct(given, out, sizeof *out, "embtier_repair_options");
}

embtier_status read_reshard_options(const embtier_reshard_options *given,
                                    embtier_reshard_options *out)
{
    embtier_reshard_options_init(out, sizeof *out);
    return read_struct(given, out, sizeof *out, "embtier_reshard_options");
}

/* Returns a table's defaults. With a source table, its optimizer and initializer are the defaults
 * if the new row type allows them. */
static struct table_definition table_defaults(const char *name, embtier_row_type type,
                                              const struct table_definition *source)
{
    struct table_definition defaults = {
        .optimizer = optimizer_defaults(EMBTIER_SGD),
        .initializer =
            initializer_defaults(row_type_is_plain(type) ? EMBTIER_CONSTANT : EMBTIER_NORMAL),
        .seed = (uint64_t)embtier_hash_text(name, strlen(name))};
    if (!source) return defaults;
    defaults.dim = source->dim;
    defaults.seed = source->seed;
    if (row_type_is_trained(type)) defaults.optimizer = source->optimizer;
    if (row_type_is_plain(type) == row_type_is_plain(source->row_type))
        defaults.initializer = source->initializer;
    return defaults;
}

embtier_status read_table_options(const char *name, const embtier_table_options *given,
                                  const struct table_definition *source,
                                  struct table_definition *definition_out, bool *exist_ok_out)
{
    embtier_table_options options;
    embtier_table_options_init(&options, sizeof options);
    if (source && !given) {
        options.row_type = source->row_type;
        options.max_batch = source->max_batch;
        options.admit_after = source->admit_after;
        options.max_rows = source->max_rows;
        options.expire_after = source->expire_after;
    }
    embtier_status status = check_name("table", name);
    if (status == EMBTIER_OK)
        status = read_struct(given, &options, sizeof options, "embtier_table_options");
    if (status != EMBTIER_OK) return status;

    struct table_definition *out = definition_out;
    *out = table_defaults(name, options.row_type, source);
    if (options.dim) out->dim = options.dim;
    if (options.initializer) out->initializer = initializer_defaults(options.initializer->kind);
    if (options.has_seed || options.seed) out->seed = options.seed;
    out->row_type = options.row_type;
    out->max_batch = options.max_batch;
    out->admit_after = (uint32_t)max_u64(options.admit_after, 1);
    out->max_rows = options.max_rows;
    out->expire_after = options.expire_after;
    out->key_type = source && !options.key_type ? source->key_type : options.key_type;
    memcpy(out->name, name, strlen(name) + 1);
    *exist_ok_out = options.exist_ok;
    if (options.optimizer) status = read_optimizer(options.optimizer, &out->optimizer);
    if (status == EMBTIER_OK)
        status = read_struct(options.initializer, &out->initializer, sizeof out->initializer,
                             "embtier_initializer");
    return status == EMBTIER_OK ? definition_check(out) : status;
}
