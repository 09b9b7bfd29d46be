/* Filling a new table with the rows of another. */
#include "engine/bulk/clone.h"

#include "base/interrupt.h"
#include "engine/access/access.h"
#include "engine/access/texts.h"
#include "engine/bulk/bounds.h"
#include "engine/bulk/scan.h"
#include "engine/core/locks.h"
#include "engine/durability/background.h"

embtier_status clone_check(const struct table_definition *definition, const embtier_table *source)
{
    const struct table_definition *from = &source->definition;
    if (!key_types_read_alike(definition->key_type, from->key_type))
        return fail(EMBTIER_INVALID,
                    "table '%s' cannot have %s keys, since '%s' has %s ones; leave key_type out",
                    definition->name, key_type_name(definition->key_type), from->name,
                    key_type_name(from->key_type));
    bool plain = row_type_is_plain(definition->row_type) || row_type_is_plain(from->row_type);
    if (definition->dim == from->dim && (!plain || definition->row_type == from->row_type))
        return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "table '%s', of %u x %s, cannot start from '%s', of %u x %s; give it the same %s",
                definition->name, definition->dim, row_type_name(definition->row_type), from->name,
                from->dim, row_type_name(from->row_type),
                definition->dim == from->dim ? "row type" : "dim");
}

/* Upserts one piece of the source's rows, with their texts. */
static embtier_status copy_piece(embtier_table *table, const struct text *texts,
                                 const int64_t *keys, size_t count, const void *rows,
                                 const embtier_call_options *options)
{
    embtier_status status = table_lock_writing(table);
    if (status == EMBTIER_OK) {
        status = texts_store(table, texts, count);
        if (status == EMBTIER_OK) status = table_upsert(table, keys, count, rows, options);
        table_unlock_writing(table);
    }
    return background_catch_up(table, status);
}

/* Upserts all rows of the scan, about 4 MiB at a time, and locks the table for each piece. Rows of
 * the same type are copied as they are stored; others pass through float32. */
static embtier_status copy_rows(embtier_table *table, embtier_table *source, embtier_scan *scan,
                                bool with_state)
{
    bool same_type = table->format.type == source->format.type;
    size_t weight_bytes = (size_t)table->format.dim * table->format.value_bytes;
    if (same_type) weight_bytes = table->layout.weight_bytes;
    size_t capacity = clamp(4 * MIB / (weight_bytes + table->layout.state_bytes), 1, 16384);
    struct scratch *scratch = scratch_borrow(&table->store->scratch);
    int64_t *keys = scratch_alloc(scratch, capacity * sizeof *keys);
    void *rows = scratch_alloc(scratch, capacity * weight_bytes);
    embtier_call_options options = {.counts = scratch_alloc(scratch, capacity * sizeof(uint32_t)),
                                    .stored_rows = same_type};
    if (with_state) {
        options.slots = scratch_alloc(scratch, capacity * table->layout.state_bytes);
        options.timestamps = scratch_alloc(scratch, capacity * sizeof(uint64_t));
    }
    embtier_status status = scratch_failed(scratch) ? fail_memory() : EMBTIER_OK;
    for (size_t count = 1; count > 0 && status == EMBTIER_OK;) {
        status = interrupt_poll();
        struct scanned_texts texts = {0};
        if (status == EMBTIER_OK)
            status = scan_next_texts(scan, capacity, keys, rows, table->texts ? &texts : NULL,
                                     &count, &options);
        if (status == EMBTIER_OK)
            status = copy_piece(table, texts.each, keys, count, rows, &options);
    }
    scratch_return(&table->store->scratch, scratch);
    return status;
}

embtier_status clone_rows(embtier_table *table, void *source_table)
{
    embtier_table *source = source_table;
    bool with_state =
        optimizer_same_state(&table->definition.optimizer, &source->definition.optimizer);
    embtier_scan *scan = NULL;
    embtier_status status = scan_open(source, &scan);
    if (status != EMBTIER_OK) return status;
    status = copy_rows(table, source, scan, with_state);
    scan_close(scan);
    if (with_state) table_set_step(table, source->step);
    /* Pruning waits for the last row, because the order of a scan must not decide what stays. */
    if (status == EMBTIER_OK) status = table_lock_writing(table);
    if (status != EMBTIER_OK) return status;
    status = bounds_enforce(table, false);
    table_unlock_writing(table);
    return status;
}
