/* Batch buffers, and the temporary tables and stores that import and export use. */
#include "batch.h"

#include <stdlib.h>

enum { BATCH_BYTES = 2 << 20, TRANSFER_DRAM_BYTES = 64 << 20 };

bool batch_init(struct batch *batch, embtier_table *table)
{
    *batch = (struct batch){.table = table};
    embtier_table_info *info = &batch->info;
    if (!cli_engine_ok(embtier_get_table_info(table, info, sizeof *info))) return false;
    batch->rows.type = row_type_in_calls(info->row_type);
    batch->rows.row_bytes = info->dim * value_bytes(batch->rows.type);
    size_t max_row_bytes =
        batch->rows.row_bytes > info->stored_bytes ? batch->rows.row_bytes : info->stored_bytes;
    /* The 128 bytes allow for the engine's own scratch memory per key. */
    batch->capacity = BATCH_BYTES / (max_row_bytes + info->slot_floats * sizeof(float) + 128);
    batch->keys = cli_allocate(batch->capacity, sizeof *batch->keys);
    batch->rows.values = cli_allocate(batch->capacity, max_row_bytes);
    embtier_call_options_init(&batch->state, sizeof batch->state);
    batch->state.slots = cli_allocate(batch->capacity, info->slot_floats * sizeof(float));
    batch->state.counts = cli_allocate(batch->capacity, sizeof(uint32_t));
    batch->state.timestamps = cli_allocate(batch->capacity, sizeof(uint64_t));
    return true;
}

void batch_free(struct batch *batch)
{
    free(batch->keys);
    free(batch->rows.values);
    free(batch->state.slots);
    free(batch->state.counts);
    free(batch->state.timestamps);
}

static embtier_status produce_rows(void *context, embtier_loader *loader)
{
    const struct producer *producer = context;
    if (!producer->produce(producer->context, loader)) return EMBTIER_INTERRUPTED;
    cli_progress_wait("Sorting");
    return EMBTIER_OK;
}

static void show_sorting(void *context, uint64_t rows_done, uint64_t rows_total)
{
    (void)context;
    cli_progress("Sorting", rows_done, rows_total);
}

bool load_packed(embtier_table *table, struct producer producer)
{
    embtier_load_options options;
    embtier_load_options_init(&options, sizeof options);
    options.takes_slots = producer.has_slots;
    options.takes_counts_and_timestamps = producer.has_usage;
    options.keeps_first = producer.keeps_first;
    options.context = &producer;
    options.produce = produce_rows;
    options.on_progress = show_sorting;
    /* These programs set no interrupt check, so that status comes only from produce_rows. */
    embtier_status status = embtier_load(table, &options);
    return status != EMBTIER_INTERRUPTED && cli_engine_ok(status);
}

bool scratch_table(embtier_store *store, const embtier_table_options *options, size_t number,
                   embtier_table **table_out)
{
    char name[64];
    snprintf(name, sizeof name, "(embtier's scratch table %zu)", number);
    return cli_engine_ok(embtier_table_create(store, name, options, table_out));
}

bool drop_table(embtier_store *store, embtier_table *table)
{
    embtier_table_info info;
    return !table || (cli_engine_ok(embtier_get_table_info(table, &info, sizeof info)) &&
                      cli_engine_ok(embtier_table_drop(store, info.name)));
}

bool transfer_store_options(const char *path, const struct description *description,
                            embtier_store_options *options)
{
    embtier_store_options_init(options, sizeof *options);
    options->path = path;
    uint64_t min_bytes = 0;
    if (description) {
        embtier_table_options table = description_options(description);
        if (!cli_engine_ok(embtier_dram_for_rows(options, &table, 0, &min_bytes))) return false;
    }
    options->dram_bytes = min_bytes > TRANSFER_DRAM_BYTES ? min_bytes : TRANSFER_DRAM_BYTES;
    options->max_batch = 0;
    return true;
}
