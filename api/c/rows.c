/* The other public calls on a table's rows: writing them whole, scanning and pruning. */
#include <inttypes.h>
#include <math.h>

#include "api/c/options.h"

enum action { CONTAINS, UPSERT, INSERT, REMOVE };

static embtier_status run(embtier_table *table, enum action action, const int64_t *keys,
                          size_t count, void *array, size_t *count_out,
                          const embtier_call_options *options)
{
    embtier_status status = action == CONTAINS ? table_enter(table) : table_enter_writing(table);
    if (status != EMBTIER_OK) return status;
    if (action == CONTAINS) {
        status = table_contains(table, keys, count, array);
        table_leave(table);
        return status;
    }
    /* An insert changes no row that is present, and the GPU has no other. */
    if (action != INSERT) status = gpu_stage_evict(table, keys, count);
    if (status != EMBTIER_OK) return table_leave_writing(table, status);
    if (action == UPSERT) status = table_upsert(table, keys, count, array, options);
    if (action == INSERT) status = table_insert(table, keys, count, array, options, count_out);
    size_t removed = action == REMOVE ? table_remove(table, keys, count) : 0;
    if (action == REMOVE && count_out) *count_out = removed;
    return table_leave_writing(table, status);
}

static embtier_status read_whole_row_options(const embtier_call_options *options,
                                             embtier_call_options *out)
{
    embtier_status status = read_call_options(options, out);
    if (status != EMBTIER_OK || !out->row_stride) return status;
    return fail(EMBTIER_INVALID,
                "row_stride is %" PRIu64
                ", but only lookups and applies take one; pack the rows, and leave it 0",
                out->row_stride);
}

/* These calls run on the host, so device arrays are copied there, and the mask back. */
static embtier_status run_on_copies(embtier_table *table, enum action action, const int64_t *keys,
                                    size_t count, void *array, size_t *count_out,
                                    embtier_call_options options, struct scratch **scratch)
{
    struct device_copies copies = {table->store, options.stream, scratch, EMBTIER_OK};
    keys = device_stand_in(&copies, "keys", keys, count * sizeof *keys, true);
    options.int32_keys =
        device_stand_in(&copies, "int32_keys", options.int32_keys, count * sizeof(int32_t), true);
    uint8_t *mask = action == CONTAINS ? array : action == INSERT ? options.found : NULL;
    options.found = device_stand_in(&copies, "found", mask, count, false);
    if (action == CONTAINS) array = options.found;
    if (action == UPSERT || action == INSERT) {
        size_t row_bytes = options.stored_rows
                               ? table->weight_bytes
                               : (size_t)table->format.dim * table->format.value_bytes;
        array = device_stand_in(&copies, "rows", array, count * row_bytes, true);
        options.slots =
            device_stand_in(&copies, "slots", options.slots, count * table->state_bytes, true);
        options.counts =
            device_stand_in(&copies, "counts", options.counts, count * sizeof(uint32_t), true);
        options.timestamps = device_stand_in(&copies, "timestamps", options.timestamps,
                                             count * sizeof(uint64_t), true);
    }
    options.memory = EMBTIER_MEMORY_HOST;
    embtier_status status = copies.status;
    if (status == EMBTIER_OK) status = read_keys(table, &keys, count, &options, scratch);
    if (status == EMBTIER_OK) status = run(table, action, keys, count, array, count_out, &options);
    return status == EMBTIER_OK ? device_write_out(&copies, mask, options.found, count) : status;
}

/* array is the call's rows, or its mask. */
static embtier_status call(embtier_table *handle, enum action action, const int64_t *keys,
                           size_t count, const void *array, size_t *count_out,
                           const embtier_call_options *options)
{
    embtier_table *table = NULL;
    embtier_status status = handle_hold(handle, &table);
    if (status != EMBTIER_OK) return status;
    embtier_call_options checked;
    struct scratch *scratch = NULL;
    status = read_whole_row_options(options, &checked);
    if (status == EMBTIER_OK) status = device_check_tier(table->store, &checked);
    if (status == EMBTIER_OK) status = read_keys(table, &keys, count, &checked, &scratch);
    if (status == EMBTIER_OK && action != REMOVE && count && !array)
        status = fail(EMBTIER_INVALID, "%s is NULL, but key_count is %zu",
                      action == CONTAINS ? "found_out" : "rows", count);
    if (status == EMBTIER_OK)
        status = checked.memory == EMBTIER_MEMORY_HOST
                     ? run(table, action, keys, count, (void *)array, count_out, &checked)
                     : run_on_copies(table, action, keys, count, (void *)array, count_out, checked,
                                     &scratch);
    scratch_return(&table->store->scratch, scratch);
    table_release(table);
    return status;
}

embtier_status embtier_contains(embtier_table *table, const int64_t *keys, size_t key_count,
                                uint8_t *found_out, const embtier_call_options *options)
{
    return call(table, CONTAINS, keys, key_count, found_out, NULL, options);
}

embtier_status embtier_upsert(embtier_table *table, const int64_t *keys, size_t key_count,
                              const void *rows, const embtier_call_options *options)
{
    return call(table, UPSERT, keys, key_count, rows, NULL, options);
}

embtier_status embtier_insert(embtier_table *table, const int64_t *keys, size_t key_count,
                              const void *rows, size_t *inserted_out,
                              const embtier_call_options *options)
{
    return call(table, INSERT, keys, key_count, rows, inserted_out, options);
}

embtier_status embtier_remove(embtier_table *table, const int64_t *keys, size_t key_count,
                              size_t *removed_out, const embtier_call_options *options)
{
    return call(table, REMOVE, keys, key_count, NULL, removed_out, options);
}

embtier_status embtier_scan_open(embtier_table *table, embtier_scan **scan_out)
{
    embtier_status status = given(scan_out);
    if (status != EMBTIER_OK) return status;
    *scan_out = NULL;
    status = handle_hold(table, &table);
    if (status != EMBTIER_OK) return status;
    status = scan_open(table, scan_out);
    table_release(table);
    return status;
}

embtier_status embtier_scan_next(embtier_scan *scan, size_t capacity, int64_t *keys_out,
                                 void *rows_out, size_t *count_out,
                                 const embtier_call_options *options)
{
    embtier_call_options checked;
    embtier_status status = given(count_out);
    if (status != EMBTIER_OK) return status;
    *count_out = 0;
    status = capacity
                 ? given(scan)
                 : fail(EMBTIER_INVALID,
                        "capacity is 0, which could not be told from the end; make it at least 1");
    if (status == EMBTIER_OK) status = given(keys_out);
    if (status == EMBTIER_OK) status = read_whole_row_options(options, &checked);
    if (status == EMBTIER_OK && checked.memory != EMBTIER_MEMORY_HOST)
        status = fail(EMBTIER_UNSUPPORTED, "a scan reads the host's tiers; give it host arrays");
    return status == EMBTIER_OK ? scan_next(scan, capacity, keys_out, rows_out, count_out, &checked)
                                : status;
}

void embtier_scan_close(embtier_scan *scan)
{
    if (scan) scan_close(scan);
}

/* Turn the caller's handle into its table, and enter that to write. */
static embtier_status enter(embtier_table **table)
{
    embtier_status status = handle_hold(*table, table);
    if (status != EMBTIER_OK) return status;
    status = table_enter_writing(*table);
    if (status != EMBTIER_OK) table_release(*table);
    return status;
}

static embtier_status leave(embtier_table *table, embtier_status status)
{
    status = table_leave_writing(table, status);
    table_release(table);
    return status;
}

embtier_status embtier_set_step(embtier_table *table, uint64_t step)
{
    if (step > MAX_TIMESTAMP)
        return fail(EMBTIER_INVALID, "step is %" PRIu64 "; it must be below 2^56", step);
    embtier_status status = enter(&table);
    if (status != EMBTIER_OK) return status;
    table_set_step(table, step);
    return leave(table, EMBTIER_OK);
}

/* Pruning sees only the host's rows, and does not say which it removed. */
static embtier_status enter_pruning(embtier_table **table)
{
    embtier_status status = enter(table);
    if (status != EMBTIER_OK) return status;
    status = gpu_stage_flush((*table)->store, *table);
    return status == EMBTIER_OK ? status : leave(*table, status);
}

static embtier_status leave_pruned(embtier_table *table, uint64_t rows_before,
                                   uint64_t *removed_out, embtier_status status)
{
    if (removed_out) *removed_out = rows_before - table->rows;
    if (table->rows != rows_before) gpu_stage_clear(table);
    return leave(table, status);
}

embtier_status embtier_restrict(embtier_table *table, uint64_t rows, embtier_ranking by,
                                uint64_t *removed_out)
{
    if (by != EMBTIER_BY_FREQUENCY && by != EMBTIER_BY_TIMESTAMP)
        return fail(EMBTIER_INVALID, "the ranking %d is unknown; rank by frequency or by timestamp",
                    (int)by);
    embtier_status status = enter_pruning(&table);
    if (status != EMBTIER_OK) return status;
    uint64_t before = table->rows;
    return leave_pruned(table, before, removed_out, table_restrict(table, rows, by));
}

embtier_status embtier_expire(embtier_table *table, uint64_t older_than, uint64_t *removed_out)
{
    embtier_status status = enter_pruning(&table);
    if (status != EMBTIER_OK) return status;
    uint64_t before = table->rows;
    return leave_pruned(table, before, removed_out, table_expire(table, older_than));
}

embtier_status embtier_remove_small(embtier_table *table, double min_norm, uint64_t *removed_out)
{
    if (!isfinite(min_norm) || min_norm < 0)
        return fail(EMBTIER_INVALID, "min_norm is %g; it must be finite and at least 0", min_norm);
    embtier_status status = enter_pruning(&table);
    if (status != EMBTIER_OK) return status;
    if (row_type_is_plain(table->format.type))
        return leave(table, fail(EMBTIER_INVALID,
                                 "table '%s': rows of %s are plain values, with no norm; scan and "
                                 "remove them instead",
                                 table->definition.name, row_type_name(table->format.type)));
    uint64_t before = table->rows;
    return leave_pruned(table, before, removed_out, table_remove_small(table, min_norm));
}
