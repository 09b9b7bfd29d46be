/* A load builds a hidden set of records, all packed, and then swaps it for the table's own.
 *
 * While the keys are consecutive, they are written as dense segments, a few at a time. From the
 * first call that breaks the run, all go through one external sort into hashed segments. */
#include "engine/bulk/load.h"

#include "engine/access/access.h"
#include "engine/bulk/load_texts.h"
#include "engine/core/locks.h"
#include "engine/durability/table_update.h"
#include "tiers/ssd/packer.h"

/* A load replaces the table's rows and texts, and empties its counts. */
enum { ROWS, COUNTS, TEXTS, UPDATES };

struct embtier_loader {
    embtier_table *table, *handle;
    const embtier_load_options *options;
    struct table_update updates[UPDATES];
    struct load_texts texts;
    struct packer *packer;
    enum segment_kind kind;
    uint64_t run_first, run_rows; /* The sort keys of the dense segments. */
    uint64_t step, rows_added, rows_written;
    bool reports;
    struct failure failure;
};

embtier_table *loader_handle(const embtier_loader *loader)
{
    return loader->handle;
}

embtier_status loader_keep(embtier_loader *loader, embtier_status status)
{
    failure_keep(&loader->failure, status);
    return status;
}

static void note_written(void *context, uint64_t rows)
{
    embtier_loader *loader = context;
    const embtier_load_options *options = loader->options;
    loader->rows_written += rows;
    if (loader->reports && options->on_progress)
        options->on_progress(options->context, loader->rows_written, loader->rows_added);
}

static embtier_status write_added(embtier_loader *loader)
{
    embtier_status status =
        loader->packer ? packer_finish(loader->packer, note_written, loader) : EMBTIER_OK;
    packer_free(loader->packer);
    loader->packer = NULL;
    return status;
}

static embtier_status add_record(embtier_loader *loader, const struct ssd_record *record)
{
    struct ssd_table *ssd = loader->updates->ssd;
    const embtier_load_options *options = loader->options;
    bool repeats_dense = dense_sort_key(record->head.key) - loader->run_first < loader->run_rows;
    if (repeats_dense && options->keeps_first) return EMBTIER_OK;
    if (!loader->packer)
        loader->packer = packer_create(&(struct packer_options){
            ssd, &loader->table->store->scratch, loader->kind, 0, UINT64_MAX,
            .has_heads = options->takes_counts_and_timestamps, .has_state = options->takes_slots,
            .keeps_first = options->keeps_first});
    embtier_status status = loader->packer ? packer_add(loader->packer, record, 1) : fail_memory();
    if (status != EMBTIER_OK) return status;
    loader->rows_added++;
    if (loader->kind == SEGMENT_DENSE) {
        if (loader->run_rows++ == 0) loader->run_first = dense_sort_key(record->head.key);
        return packer_room(loader->packer) ? EMBTIER_OK : write_added(loader);
    }
    /* There is no hashed segment yet, so any address is the key's own, in a dense one. */
    if (repeats_dense)
        ssd_discard(ssd, &(struct ssd_record){.address = ssd_address(ssd, record->head.key)}, 1);
    return EMBTIER_OK;
}

static bool continues_run(const embtier_loader *loader, const int64_t *keys, size_t count)
{
    uint64_t first = loader->run_rows ? loader->run_first : dense_sort_key(keys[0]);
    for (size_t i = 0; i < count; i++)
        if (dense_sort_key(keys[i]) < first ||
            dense_sort_key(keys[i]) - first != loader->run_rows + i)
            return false;
    return true;
}

static embtier_status check_taken(const embtier_loader *loader, const embtier_call_options *options)
{
    const char *unset =
        options->slots && !loader->options->takes_slots ? "takes_slots"
        : (options->counts || options->timestamps) && !loader->options->takes_counts_and_timestamps
            ? "takes_counts_and_timestamps"
            : NULL;
    return unset
               ? fail(EMBTIER_INVALID, "these rows need %s; set it in embtier_load_options", unset)
               : EMBTIER_OK;
}

embtier_status loader_add(embtier_loader *loader, const int64_t *keys, size_t count,
                          const void *rows, const embtier_call_options *options)
{
    const embtier_table *table = loader->table;
    struct row_layout layout = table->layout;
    embtier_status status = failure_raise(&loader->failure);
    if (status == EMBTIER_OK) status = check_taken(loader, options);
    if (status != EMBTIER_OK || count == 0) return status;
    struct scratch *scratch = scratch_borrow(&table->store->scratch);
    status = table_encode_rows(table, keys, count, &rows, options, scratch);
    if (status == EMBTIER_OK) status = load_texts_add(&loader->texts, options);
    if (status == EMBTIER_OK && loader->kind == SEGMENT_DENSE &&
        !continues_run(loader, keys, count)) {
        status = write_added(loader);
        loader->kind = SEGMENT_HASHED;
    }
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++)
        status = add_record(
            loader,
            &(struct ssd_record){
                .head = {keys[i], options->timestamps ? options->timestamps[i] : loader->step,
                         options->counts ? options->counts[i] : 0, 0},
                .weights = (uint8_t *)rows + i * layout.weight_bytes,
                .state =
                    options->slots ? (uint8_t *)options->slots + i * layout.state_bytes : NULL});
    scratch_return(&table->store->scratch, scratch);
    return status;
}

/* Needs COMMIT_LOCK. */
static embtier_status begin(embtier_loader *loader)
{
    embtier_table *tables[] = {loader->table, loader->table->counts, loader->table->texts};
    embtier_status status = table_lock_reading(loader->table);
    if (status != EMBTIER_OK) return status;
    table_unlock_reading(loader->table);
    loader->handle = handle_of(loader->table);
    loader->step = loader->table->step;
    for (size_t t = 0; t < UPDATES && status == EMBTIER_OK; t++) {
        if (!tables[t]) continue;
        const struct manifest_table head = {.definition = tables[t]->definition,
                                            .hash_seed = tables[t]->hash_seed};
        status = table_update_begin(&loader->updates[t], loader->table->store, &head, true);
        if (status == EMBTIER_OK) ssd_set_hidden(loader->updates[t].ssd, true);
    }
    loader->texts = (struct load_texts){.table = loader->table, .ssd = loader->updates[TEXTS].ssd};
    return status;
}

/* Needs COMMIT_LOCK. Swaps the records in if status is EMBTIER_OK, and drops whichever are left
 * over. */
static embtier_status end(embtier_loader *loader, embtier_status status)
{
    embtier_store *store = loader->table->store;
    rwlock_lock_exclusive(&store->write_barrier);
    mutex_lock(&store->compact_lock);
    rwlock_lock_exclusive(&store->catalog_lock);
    if (status == EMBTIER_OK && loader->table->dropped)
        status = fail(EMBTIER_NOT_FOUND, "table '%s' was dropped", loader->table->definition.name);
    for (size_t t = 0; t < UPDATES && status == EMBTIER_OK; t++) {
        struct table_update *update = &loader->updates[t];
        if (!update->table) continue;
        ssd_stamp_base(update->ssd);
        update->rolled_back = update->table->rolled_back;
        ssd_set_hidden(update->ssd, false);
        table_mark_changed(update->table);
        if (update->table->rows) table_mark_removal(update->table);
        table_update_publish(update, t == TEXTS ? loader->texts.step : update->table->step);
    }
    rwlock_unlock(&store->catalog_lock);
    for (size_t t = 0; t < UPDATES; t++) table_update_end(&loader->updates[t]);
    mutex_unlock(&store->compact_lock);
    rwlock_unlock(&store->write_barrier);
    log_sweep(store->log);
    return status;
}

embtier_status table_load(embtier_table *table, const embtier_load_options *options)
{
    embtier_store *store = table->store;
    embtier_loader loader = {.table = table, .options = options, .kind = SEGMENT_DENSE};
    mutex_lock(&store->commit_lock);
    embtier_status status = begin(&loader);
    const embtier_table *hidden[] = {loader.updates[COUNTS].table, loader.updates[TEXTS].table};
    for (size_t h = 0; h < MAX_HIDDEN_TABLES; h++)
        if (hidden[h]) table_hold(hidden[h]);
    mutex_unlock(&store->commit_lock);
    if (status == EMBTIER_OK) {
        error_set("the load of table '%s' was ended by its caller", table->definition.name);
        status = options->produce(options->context, &loader);
    }
    loader_keep(&loader, status);
    loader.reports = true;
    if (loader.failure.status == EMBTIER_OK) loader_keep(&loader, write_added(&loader));
    packer_free(loader.packer);
    if (loader.failure.status == EMBTIER_OK) loader_keep(&loader, load_texts_write(&loader.texts));
    load_texts_free(&loader.texts);
    mutex_lock(&store->commit_lock);
    status = end(&loader, failure_raise(&loader.failure));
    for (size_t h = 0; h < MAX_HIDDEN_TABLES; h++)
        if (hidden[h]) table_release(hidden[h]);
    mutex_unlock(&store->commit_lock);
    return status;
}
