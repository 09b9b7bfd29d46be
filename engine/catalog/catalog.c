/* Making, finding and dropping tables. */
#include "engine/catalog/catalog.h"

#include <stdlib.h>

#include "engine/catalog/sizing.h"
#include "engine/core/locks.h"
#include "engine/gpu/gpu_stage.h"

/* Needs COMMIT_LOCK. The store owns the table from the start, so a failure leaks nothing. */
static embtier_status table_make(embtier_store *store, const struct table_definition *definition,
                                 uint64_t hash_seed, uint64_t max_batch, embtier_table **table_out)
{
    assert_held(COMMIT_LOCK);
    embtier_table *table = calloc(1, sizeof *table + store->stripe_count * sizeof *table->caches);
    if (!table) return fail_memory();
    table->store = store;
    embtier_status status = handle_create(table);
    if (status != EMBTIER_OK) {
        free(table);
        return status;
    }
    table->serial = store->made ? store->made->serial + 1 : 0;
    table->next_made = store->made;
    store->made = table;

    table->definition = *definition;
    table->hash_seed = hash_seed;
    table->max_batch = max_batch;
    table->format = table->cached_format = row_format(definition->row_type, definition->dim);
    table->layout = definition_row_layout(definition);
    table->state_layout = optimizer_state_layout(&definition->optimizer, definition->dim);
    mutex_init(&table->write_lock, TABLE_WRITE_LOCK);
    table->gpu_stage.cache = (struct gpu_cache){.seed = table->hash_seed,
                                                .row_bytes = round_up(table->layout.row_bytes, 16)};
    table->placement = (struct table_placement){.placement = &store->placement,
                                                .caches = table->caches,
                                                .step = &table->step,
                                                .max_batch = max_batch,
                                                .record_bytes = table->layout.record_bytes};
    table_placement_init(&table->placement, table->layout.row_bytes, definition->id);
    table->ssd = ssd_table_create(store->log, definition, table->hash_seed, table);
    table->zero_row = calloc(1, (size_t)table->layout.row_bytes + table->layout.weight_bytes);
    if (!table->ssd || !table->zero_row) return fail_memory();
    table->fresh_state = (uint8_t *)table->zero_row + table->layout.weight_bytes;
    table->cached_zero_row = (uint8_t *)table->zero_row + table->layout.row_bytes;
    optimizer_fresh_state(&definition->optimizer, definition->dim, table->fresh_state);
    *table_out = table;
    return EMBTIER_OK;
}

embtier_status table_make_stored(embtier_store *store, const struct manifest_table *stored,
                                 embtier_table **table_out)
{
    const struct table_definition *definition = &stored->definition;
    bool replaced =
        store->options.max_batch != EMBTIER_STORED_MAX_BATCH && !definition_is_hidden(definition);
    return table_make(store, definition, stored->hash_seed,
                      replaced ? store->options.max_batch : definition->max_batch, table_out);
}

void table_list(embtier_table *table)
{
    assert_held(COMMIT_LOCK);
    assert_held_exclusively(CATALOG_LOCK);
    embtier_store *store = table->store;
    if (definition_is_hidden(&table->definition) && store->table_count > 0) {
        embtier_table *last = store->tables[store->table_count - 1];
        embtier_table *owner = table->owner = last->owner ? last->owner : last;
        *(definition_is_counts(&table->definition) ? &owner->counts : &owner->texts) = table;
        owner->owned_tables++;
    }
    store->tables[store->table_count++] = table;
    table->listed = true;
    placement_add_table(&table->placement);
}

void table_drop(embtier_table *table)
{
    assert_held(COMMIT_LOCK);
    assert_held_exclusively(CATALOG_LOCK);
    embtier_store *store = table->store;
    size_t kept = 0;
    for (size_t t = 0; t < store->table_count; t++)
        if (store->tables[t] != table) store->tables[kept++] = store->tables[t];
    if (table->owner && table->owner->counts == table) table->owner->counts = NULL;
    if (table->owner && table->owner->texts == table) table->owner->texts = NULL;
    store->table_count = kept;
    table->listed = false;
    table->dropped = true;
    handle_revoke(table);
    gpu_stage_free(table);
    placement_remove_table(&table->placement);
    ssd_evict_base(table->ssd);
    ssd_table_drop(table->ssd);
    free(table->zero_row);
    table->zero_row = NULL;
}

void store_drop_tables_except(embtier_store *store, const struct manifest *manifest)
{
    for (size_t t = store->table_count; t-- > 0;)
        if (!manifest_find_table(manifest, store->tables[t]->definition.id))
            table_drop(store->tables[t]);
}

/* Frees the records that rollbacks have replaced, once their segments are gone. No scan of the
 * table may be open. */
static void free_old_ssds(embtier_table *table)
{
    for (struct old_ssd **link = &table->old_ssds, *old; (old = *link);) {
        if (ssd_table_has_segments(old->ssd)) {
            link = &old->next;
            continue;
        }
        *link = old->next;
        ssd_table_free(old->ssd);
        free(old);
    }
}

static void table_free(embtier_table *table)
{
    if (table->owner) table->owner->owned_tables--;
    free_old_ssds(table);
    gpu_stage_free(table);
    last_lookup_free(&table->last_lookup);
    table_placement_free(&table->placement);
    ssd_table_free(table->ssd);
    free(table->zero_row);
    free(table);
}

void catalog_free(embtier_store *store)
{
    while (store->made) {
        embtier_table *table = store->made;
        store->made = table->next_made;
        table_free(table);
    }
    handles_free(&store->handles);
    free(store->tables);
}

/* Needs COMMIT_LOCK. It takes CATALOG_LOCK exclusively. */
static void drop_with_hidden(embtier_table *table)
{
    rwlock_lock_exclusive(&table->store->catalog_lock);
    if (table->texts) table_drop(table->texts);
    if (table->counts) table_drop(table->counts);
    table_drop(table);
    rwlock_unlock(&table->store->catalog_lock);
}

void store_collect_tables(embtier_store *store)
{
    if (store->fork_generation != fork_generation()) return;
    if (!mutex_try_lock(&store->commit_lock)) return;
    for (embtier_table **link = &store->made, *table; (table = *link);) {
        /* A table that was made but never listed is left over from a failure. */
        if (!table->listed && !table->dropped) drop_with_hidden(table);
        if (!table_is_held(table)) free_old_ssds(table);
        if (table->listed || table_is_held(table) || table->old_ssds || table->owned_tables ||
            ssd_table_has_segments(table->ssd)) {
            link = &table->next_made;
            continue;
        }
        *link = table->next_made;
        handle_recycle(table);
        table_free(table);
    }
    mutex_unlock(&store->commit_lock);
}

/* Needs COMMIT_LOCK. */
static embtier_status open_existing(embtier_table *table, const struct table_definition *definition,
                                    bool exist_ok, embtier_table **table_out)
{
    if (!exist_ok)
        return fail(EMBTIER_EXISTS,
                    "table '%s' exists; open it, pass exist_ok, or choose another name",
                    definition->name);
    embtier_status status = definition_check_same(&table->definition, definition);
    if (status == EMBTIER_OK) *table_out = handle_of(table);
    return status;
}

/* Needs COMMIT_LOCK. Makes and lists a table, with any hidden tables that it needs. If it
 * fails, store_collect_tables frees what it made. */
static embtier_status create_table(embtier_store *store, struct table_definition *definition,
                                   table_fill *fill, void *source, embtier_table **table_out)
{
    embtier_status status = store_check_writable(store);
    if (status != EMBTIER_OK) return status;
    struct table_definition of_hidden[MAX_HIDDEN_TABLES];
    size_t hidden_count = definition_hidden_tables(definition, of_hidden);
    if (store->table_count + hidden_count >= EMBTIER_MAX_TABLES)
        return fail(EMBTIER_FULL,
                    "the store has %d tables, the most it can, where admit_after and text keys "
                    "each count as one more; drop or merge some",
                    EMBTIER_MAX_TABLES);
    definition->id = fs->random();
    embtier_table *table = NULL, *hidden[MAX_HIDDEN_TABLES] = {NULL};
    status = table_make(store, definition, fs->random(), definition->max_batch, &table);
    /* With the same seed, a scan of packed rows meets their texts in order. */
    for (size_t h = 0; h < hidden_count && status == EMBTIER_OK; h++) {
        of_hidden[h].id = fs->random();
        status = table_make(store, &of_hidden[h], table->hash_seed, 0, &hidden[h]);
    }
    if (status == EMBTIER_OK)
        status = sizing_check_batches(store, (struct table_span){store->tables, store->table_count},
                                      (struct table_span){&table, 1});
    /* A write to an attached table must not come before the rows that it would hide. */
    if (status == EMBTIER_OK && definition->tensor_id) status = fill(table, source);
    if (status != EMBTIER_OK) return status;
    table->tentative = true;
    rwlock_lock_exclusive(&store->catalog_lock);
    table_list(table);
    for (size_t h = 0; h < hidden_count; h++) table_list(hidden[h]);
    rwlock_unlock(&store->catalog_lock);
    if (source && !definition->tensor_id) status = fill(table, source);
    if (status != EMBTIER_OK) {
        drop_with_hidden(table);
        return status;
    }
    table->tentative = false;
    table_mark_changed(table);
    *table_out = handle_of(table);
    return EMBTIER_OK;
}

embtier_status store_create_table(embtier_store *store, struct table_definition *definition,
                                  bool exist_ok, table_fill *fill, void *source,
                                  embtier_table **table_out)
{
    mutex_lock(&store->commit_lock);
    embtier_table *table = table_named(store, definition->name);
    /* A reader is told that it cannot create tables, and not that this one exists. */
    if (table && store->options.readonly && !exist_ok) table = NULL;
    embtier_status status = table ? open_existing(table, definition, exist_ok, table_out)
                                  : create_table(store, definition, fill, source, table_out);
    mutex_unlock(&store->commit_lock);
    store_collect_tables(store);
    return status;
}

/* Needs COMMIT_LOCK or CATALOG_LOCK. Writes up to capacity handles, and returns how many tables the
 * user sees. */
static size_t list_visible(const embtier_store *store, embtier_table **tables_out, size_t capacity)
{
    size_t count = 0;
    for (size_t t = 0; t < store->table_count; t++)
        if (!definition_is_hidden(&store->tables[t]->definition) && count++ < capacity)
            tables_out[count - 1] = handle_of(store->tables[t]);
    return count;
}

/* Needs COMMIT_LOCK or CATALOG_LOCK. */
static embtier_status fail_unknown(const embtier_store *store, const char *name)
{
    if (store->table_count == 0)
        return fail(EMBTIER_NOT_FOUND, "there is no table '%s': the store has none", name);
    return fail(EMBTIER_NOT_FOUND, "there is no table '%s'; the store has %zu, such as '%s'", name,
                list_visible(store, NULL, 0), store->tables[0]->definition.name);
}

embtier_status store_open_table(embtier_store *store, const char *name, embtier_table **table_out)
{
    rwlock_lock_shared(&store->catalog_lock);
    const embtier_table *table = table_named(store, name);
    *table_out = table ? handle_of(table) : NULL;
    embtier_status status = table ? EMBTIER_OK : fail_unknown(store, name);
    rwlock_unlock(&store->catalog_lock);
    return status;
}

size_t store_list_tables(embtier_store *store, embtier_table **tables_out, size_t capacity)
{
    rwlock_lock_shared(&store->catalog_lock);
    size_t count = list_visible(store, tables_out, capacity);
    rwlock_unlock(&store->catalog_lock);
    return count;
}

embtier_status store_drop_table(embtier_store *store, const char *name)
{
    embtier_status status = EMBTIER_OK;
    mutex_lock(&store->commit_lock);
    embtier_table *table = table_named(store, name);
    if (table) {
        drop_with_hidden(table);
        table_mark_changed(table);
    } else {
        status = fail_unknown(store, name);
    }
    mutex_unlock(&store->commit_lock);
    store_collect_tables(store);
    return status;
}
