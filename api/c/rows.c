/* The public calls on whole rows: testing, writing and removing them, scanning and pruning. */
#include <inttypes.h>
#include <math.h>

#include "api/c/device.h"
#include "api/c/options.h"
#include "ops/ops.h"
#include "tiers/dram/types.h"

/* Reads the options of a call whose rows must be contiguous. */
static embtier_status read_whole_row_options(const embtier_call_options *options,
                                             embtier_call_options *out)
{
    embtier_status status = read_call_options(options, out);
    if (status != EMBTIER_OK || !out->row_stride) return status;
    return fail(EMBTIER_INVALID,
                "row_stride is %" PRIu64
                ", but only lookups and applies take one; make the rows contiguous, and leave it 0",
                out->row_stride);
}

/* The arguments of contains, upsert, insert or remove. After row_call_begin, all its arrays are on
 * the host. */
struct row_call {
    /* The caller sets these, and zeroes the rest. */
    const int64_t *keys;
    size_t count;
    bool takes_rows;
    const void *rows;
    /* Where the call takes its mask of found keys: nowhere, in an argument, or in the options. */
    enum { MASK_NONE, MASK_ARGUMENT, MASK_OPTION } mask;
    uint8_t *found;

    embtier_table *table; /* Held, unless it is NULL. */
    embtier_call_options options;
    struct scratch *scratch;
    struct device_copies copies;
    uint8_t *device_found; /* The caller's device array that gets a copy of found, or NULL. */
};

/* These calls run on the host, so device arrays are copied there. */
static embtier_status copy_from_device(struct row_call *call)
{
    struct device_copies *copies = &call->copies;
    embtier_call_options *options = &call->options;
    size_t count = call->count;
    copies->stream = options->stream;
    copies->scratch = &call->scratch;
    call->keys = device_host_copy(copies, "keys", call->keys, count * sizeof(int64_t), true);
    options->int32_keys =
        device_host_copy(copies, "int32_keys", options->int32_keys, count * sizeof(int32_t), true);
    call->device_found = call->found;
    options->found = call->found = device_host_copy(copies, "found", call->found, count, false);
    if (call->takes_rows) {
        const struct table_definition *table = engine_definition(call->table);
        struct row_layout layout = definition_row_layout(table);
        size_t row_bytes =
            options->stored_rows
                ? layout.weight_bytes
                : (size_t)table->dim * row_format(table->row_type, table->dim).value_bytes;
        call->rows = device_host_copy(copies, "rows", call->rows, count * row_bytes, true);
        options->slots =
            device_host_copy(copies, "slots", options->slots, count * layout.state_bytes, true);
        options->counts =
            device_host_copy(copies, "counts", options->counts, count * sizeof(uint32_t), true);
        options->timestamps = device_host_copy(copies, "timestamps", options->timestamps,
                                               count * sizeof(uint64_t), true);
    }
    options->memory = EMBTIER_MEMORY_HOST;
    if (copies->status != EMBTIER_OK) return copies->status;
    return read_keys(copies->store, engine_definition(call->table)->key_type, &call->keys, count,
                     options, &call->scratch);
}

/* Holds the table, and checks the arguments. Call row_call_end even if this fails. */
static embtier_status row_call_begin(struct row_call *call, embtier_table *handle,
                                     const embtier_call_options *options)
{
    embtier_status status = engine_hold_table(handle, &call->table);
    if (status != EMBTIER_OK) return status;
    embtier_store *store = call->copies.store = engine_store_of_handle(handle);
    status = read_whole_row_options(options, &call->options);
    if (status == EMBTIER_OK) status = device_check_tier(store, &call->options);
    if (status == EMBTIER_OK)
        status = read_keys(store, engine_definition(call->table)->key_type, &call->keys,
                           call->count, &call->options, &call->scratch);
    if (status != EMBTIER_OK) return status;
    if (call->count &&
        ((call->takes_rows && !call->rows) || (call->mask == MASK_ARGUMENT && !call->found)))
        return fail(EMBTIER_INVALID, "%s is NULL, but key_count is %zu",
                    call->takes_rows ? "rows" : "found_out", call->count);
    if (call->mask == MASK_OPTION) call->found = call->options.found;
    return call->options.memory == EMBTIER_MEMORY_HOST ? EMBTIER_OK : copy_from_device(call);
}

/* Copies the mask back to the device if the call succeeded, and releases what row_call_begin
 * took. */
static embtier_status row_call_end(struct row_call *call, embtier_status status)
{
    if (status == EMBTIER_OK)
        status = device_write_out(&call->copies, call->device_found, call->found, call->count);
    if (call->scratch) scratch_return(engine_scratch(call->copies.store), call->scratch);
    if (call->table) engine_release_table(call->table);
    return status;
}

static struct feature feature_of(const struct row_call *call)
{
    return (struct feature){call->table, call->keys, call->count, .rows = call->rows,
                            .options = call->options};
}

embtier_status embtier_contains(embtier_table *table, const int64_t *keys, size_t key_count,
                                uint8_t *found_out, const embtier_call_options *options)
{
    struct row_call call = {.keys = keys, .count = key_count, .mask = MASK_ARGUMENT};
    call.found = found_out;
    embtier_status status = row_call_begin(&call, table, options);
    if (status == EMBTIER_OK)
        status = engine_contains(call.table, call.keys, key_count, call.found);
    return row_call_end(&call, status);
}

embtier_status embtier_upsert(embtier_table *table, const int64_t *keys, size_t key_count,
                              const void *rows, const embtier_call_options *options)
{
    struct row_call call = {.keys = keys, .count = key_count, .takes_rows = true, .rows = rows};
    embtier_status status = row_call_begin(&call, table, options);
    struct feature feature = feature_of(&call);
    if (status == EMBTIER_OK) status = engine_upsert(call.copies.store, &feature, 1);
    return row_call_end(&call, status);
}

embtier_status embtier_insert(embtier_table *table, const int64_t *keys, size_t key_count,
                              const void *rows, size_t *inserted_out,
                              const embtier_call_options *options)
{
    struct row_call call = {
        .keys = keys, .count = key_count, .takes_rows = true, .rows = rows, .mask = MASK_OPTION};
    embtier_status status = row_call_begin(&call, table, options);
    if (status == EMBTIER_OK)
        status =
            engine_insert(call.table, call.keys, key_count, call.rows, &call.options, inserted_out);
    return row_call_end(&call, status);
}

embtier_status embtier_remove(embtier_table *table, const int64_t *keys, size_t key_count,
                              size_t *removed_out, const embtier_call_options *options)
{
    struct row_call call = {.keys = keys, .count = key_count};
    embtier_status status = row_call_begin(&call, table, options);
    struct feature feature = feature_of(&call);
    if (status == EMBTIER_OK) status = engine_remove(call.copies.store, &feature, 1, removed_out);
    return row_call_end(&call, status);
}

embtier_status embtier_get_texts(embtier_table *table, const int64_t *keys, size_t key_count,
                                 char *texts_out, size_t capacity, int64_t *offsets_out,
                                 size_t *unnamed_out)
{
    struct row_call call = {.keys = keys, .count = key_count};
    embtier_status status = row_call_begin(&call, table, NULL);
    if (status == EMBTIER_OK) status = given(offsets_out);
    if (status == EMBTIER_OK && capacity) status = given(texts_out);
    if (status == EMBTIER_OK && engine_definition(call.table)->key_type != EMBTIER_KEY_TEXT)
        status = fail(EMBTIER_INVALID, "table '%s' has integer keys, and so no texts",
                      engine_definition(call.table)->name);
    if (status == EMBTIER_OK)
        status = engine_get_texts(call.table, keys, key_count, texts_out, capacity, offsets_out,
                                  unnamed_out ? unnamed_out : &(size_t){0});
    return row_call_end(&call, status);
}

embtier_status embtier_scan_open(embtier_table *table, embtier_scan **scan_out)
{
    embtier_status status = given(scan_out);
    if (status != EMBTIER_OK) return status;
    *scan_out = NULL;
    status = engine_hold_table(table, &table);
    if (status != EMBTIER_OK) return status;
    status = engine_scan_open(table, scan_out);
    engine_release_table(table);
    return status;
}

static embtier_status check_scan(const embtier_scan *scan, size_t capacity, const int64_t *keys_out,
                                 size_t *count_out, const embtier_call_options *options,
                                 embtier_call_options *checked)
{
    embtier_status status = given(count_out);
    if (status != EMBTIER_OK) return status;
    *count_out = 0;
    if (capacity == 0)
        return fail(EMBTIER_INVALID,
                    "capacity is 0, which could not be told from the end; make it at least 1");
    status = given(scan);
    if (status == EMBTIER_OK) status = given(keys_out);
    if (status == EMBTIER_OK) status = read_whole_row_options(options, checked);
    if (status != EMBTIER_OK) return status;
    if (checked->out_type != EMBTIER_FLOAT32)
        return fail(EMBTIER_INVALID, "only a lookup can return bfloat16; leave out_type out");
    if (checked->memory != EMBTIER_MEMORY_HOST)
        return fail(EMBTIER_UNSUPPORTED, "a scan reads the host's tiers; give it host arrays");
    return EMBTIER_OK;
}

embtier_status embtier_scan_next(embtier_scan *scan, size_t capacity, int64_t *keys_out,
                                 void *rows_out, size_t *count_out,
                                 const embtier_call_options *options)
{
    embtier_call_options checked;
    embtier_status status = check_scan(scan, capacity, keys_out, count_out, options, &checked);
    if (status != EMBTIER_OK) return status;
    return engine_scan_next(scan, capacity, keys_out, rows_out, count_out, &checked);
}

embtier_status embtier_scan_next_texts(embtier_scan *scan, size_t capacity, int64_t *keys_out,
                                       void *rows_out, const char **texts_out,
                                       const int64_t **offsets_out, size_t *count_out,
                                       const embtier_call_options *options)
{
    embtier_call_options checked;
    embtier_status status = check_scan(scan, capacity, keys_out, count_out, options, &checked);
    if (status == EMBTIER_OK) status = given(texts_out);
    if (status == EMBTIER_OK) status = given(offsets_out);
    if (status != EMBTIER_OK) return status;
    return engine_scan_next_texts(scan, capacity, keys_out, rows_out, texts_out, offsets_out,
                                  count_out, &checked);
}

void embtier_scan_close(embtier_scan *scan)
{
    if (scan) engine_scan_close(scan);
}

static embtier_status release_and_return(const embtier_table *table, embtier_status status)
{
    engine_release_table(table);
    return status;
}

embtier_status embtier_load(embtier_table *table, const embtier_load_options *options)
{
    embtier_load_options checked;
    embtier_status status = read_load_options(options, &checked);
    if (status == EMBTIER_OK) status = engine_hold_table(table, &table);
    return status == EMBTIER_OK ? release_and_return(table, engine_load(table, &checked)) : status;
}

embtier_status embtier_loader_add(embtier_loader *loader, const int64_t *keys, size_t key_count,
                                  const void *rows, const embtier_call_options *options)
{
    if (!loader) return given(loader);
    struct row_call call = {.keys = keys, .count = key_count, .takes_rows = true, .rows = rows};
    embtier_status status = row_call_begin(&call, engine_loader_handle(loader), options);
    return row_call_end(
        &call, engine_loader_add(loader, call.keys, key_count, call.rows, &call.options, status));
}

embtier_status embtier_set_step(embtier_table *table, uint64_t step)
{
    if (step > MAX_TIMESTAMP)
        return fail(EMBTIER_INVALID, "step is %" PRIu64 "; it must be below 2^56", step);
    embtier_status status = engine_hold_table(table, &table);
    return status == EMBTIER_OK ? release_and_return(table, engine_set_step(table, step)) : status;
}

embtier_status embtier_restrict(embtier_table *table, uint64_t rows, embtier_ranking by,
                                uint64_t *removed_out)
{
    if (by != EMBTIER_BY_FREQUENCY && by != EMBTIER_BY_TIMESTAMP)
        return fail(EMBTIER_INVALID, "the ranking %d is unknown; rank by frequency or by timestamp",
                    (int)by);
    embtier_status status = engine_hold_table(table, &table);
    if (status != EMBTIER_OK) return status;
    return release_and_return(table, engine_restrict(table, rows, by, removed_out));
}

embtier_status embtier_expire(embtier_table *table, uint64_t older_than, uint64_t *removed_out)
{
    embtier_status status = engine_hold_table(table, &table);
    if (status != EMBTIER_OK) return status;
    return release_and_return(table, engine_expire(table, older_than, removed_out));
}

embtier_status embtier_remove_small(embtier_table *table, double min_norm, uint64_t *removed_out)
{
    if (!isfinite(min_norm) || min_norm < 0)
        return fail(EMBTIER_INVALID, "min_norm is %g; it must be finite and at least 0", min_norm);
    embtier_status status = engine_hold_table(table, &table);
    if (status != EMBTIER_OK) return status;
    return release_and_return(table, engine_remove_small(table, min_norm, removed_out));
}
