/* Making, finding and dropping tables. */
#include <stdlib.h>
#include <string.h>

#include "engine/core/store.h"

/* A table that is not yet listed, and that the store frees. Needs commit_lock. */
static embtier_status table_make(embtier_store *store, const struct table_definition *definition,
                                 embtier_table **table_out)
{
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
    table->hash_seed =
        store->geometry.persistent ? mix(store->pmem.salt ^ definition->id) : fs->random();
    table->max_batch = definition->max_batch;
    pthread_mutex_init(&table->write_lock, NULL);
    ssd_table_init(&table->log, store->log, &table->definition, table);
    table->format = row_format(definition->row_type, definition->dim);
    table->weight_bytes = table->log.weight_bytes;
    table->state_bytes = table->log.row_bytes - table->weight_bytes;
    table->slot_layout = optimizer_state_layout(&definition->optimizer, definition->dim);
    table->gpu_stage.cache = (struct gpu_cache){.seed = table->hash_seed,
                                                .row_bytes = round_up(table->log.row_bytes, 16)};
    for (uint32_t s = 0; s < store->stripe_count; s++)
        cache_init(&table->caches[s], &store->stripes[s].arena, table->log.row_bytes, table,
                   definition->id);
    table->zero_row = calloc(1, table->log.row_bytes);
    if (!table->zero_row) return fail_memory();
    table->fresh_state = (uint8_t *)table->zero_row + table->weight_bytes;
    optimizer_fresh_state(&definition->optimizer, definition->dim, table->fresh_state);
    *table_out = table;
    return EMBTIER_OK;
}

embtier_status table_make_stored(embtier_store *store, const struct table_definition *definition,
                                 embtier_table **table_out)
{
    embtier_status status = table_make(store, definition, table_out);
    if (status == EMBTIER_OK && store->options.max_batch != EMBTIER_STORED_MAX_BATCH &&
        !definition_is_counts(definition))
        (*table_out)->max_batch = store->options.max_batch;
    return status;
}

void table_list(embtier_table *table)
{
    embtier_store *store = table->store;
    if (definition_is_counts(&table->definition) && store->table_count > 0)
        store->tables[store->table_count - 1]->counts = table;
    store->tables[store->table_count++] = table;
    table->listed = true;
    store->max_batch_total += table->max_batch;
}

void table_drop(embtier_table *table)
{
    embtier_store *store = table->store;
    size_t kept = 0;
    for (size_t t = 0; t < store->table_count; t++) {
        if (store->tables[t]->counts == table) store->tables[t]->counts = NULL;
        if (store->tables[t] != table) store->tables[kept++] = store->tables[t];
    }
    if (table->listed) store->max_batch_total -= table->max_batch;
    store->table_count = kept;
    table->listed = false;
    table->dropped = true;
    handle_revoke(table);
    gpu_stage_free(table, true);
    for (uint32_t s = 0; s < store->stripe_count; s++) cache_clear(&table->caches[s]);
    ssd_table_drop(&table->log);
    free(table->zero_row);
    table->zero_row = NULL;
}

void table_free(embtier_table *table)
{
    gpu_stage_free(table, false);
    for (uint32_t s = 0; s < table->store->stripe_count; s++)
        free(table->caches[s].own_index_pages);
    key_index_clear(&table->log.index);
    free(table->zero_row);
    free(table);
}

static void drop_with_counts(embtier_table *table)
{
    pthread_rwlock_wrlock(&table->store->catalog_lock);
    if (table->counts) table_drop(table->counts);
    table_drop(table);
    pthread_rwlock_unlock(&table->store->catalog_lock);
}

/* If the lock is taken, a later call does the work. */
void store_collect_tables(embtier_store *store)
{
    if (store->fork_generation != fork_generation()) return;
    if (pthread_mutex_trylock(&store->commit_lock) != 0) return;
    for (embtier_table **link = &store->made, *table; (table = *link);) {
        if (!table->listed && !table->dropped) drop_with_counts(table);
        if (table->listed || table_is_held(table) || table->log.segment_count > 0) {
            link = &table->next_made;
            continue;
        }
        *link = table->next_made;
        handle_recycle(table);
        table_free(table);
    }
    pthread_mutex_unlock(&store->commit_lock);
}

/* A table comes before that of its counts, which has the same name. */
embtier_table *table_named(const embtier_store *store, const char *name)
{
    for (size_t t = 0; t < store->table_count; t++)
        if (strcmp(store->tables[t]->definition.name, name) == 0) return store->tables[t];
    return NULL;
}

embtier_table *table_with_id(const embtier_store *store, uint64_t id)
{
    for (size_t t = 0; t < store->table_count; t++)
        if (store->tables[t]->definition.id == id) return store->tables[t];
    return NULL;
}

static embtier_status reuse(embtier_table *table, const struct table_definition *definition,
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

static embtier_status add(embtier_store *store, struct table_definition *definition,
                          embtier_table *source, embtier_table **table_out)
{
    embtier_status status = store_check_writable(store);
    if (status != EMBTIER_OK) return status;
    bool counted = definition->admit_after > 1;
    if (store->table_count + counted >= EMBTIER_MAX_TABLES)
        return fail(EMBTIER_FULL,
                    "the store has %d tables, the most it can, where one with admit_after counts "
                    "twice; drop or merge some",
                    EMBTIER_MAX_TABLES);
    definition->id = fs->random();
    embtier_table *table = NULL, *counts = NULL;
    status = table_make(store, definition, &table);
    if (status == EMBTIER_OK && counted) {
        struct table_definition of_counts = definition_of_counts(definition, fs->random());
        status = table_make(store, &of_counts, &counts);
    }
    if (status == EMBTIER_OK)
        status = sizing_check_batches(store, (struct table_span){store->tables, store->table_count},
                                      (struct table_span){&table, 1});
    if (status != EMBTIER_OK) return status;
    table->tentative = true;
    pthread_rwlock_wrlock(&store->catalog_lock);
    table_list(table);
    if (counts) table_list(counts);
    pthread_rwlock_unlock(&store->catalog_lock);
    if (source) status = clone_rows(table, source);
    if (status != EMBTIER_OK) {
        drop_with_counts(table);
        return status;
    }
    table->tentative = false;
    table_mark_changed(table);
    *table_out = handle_of(table);
    return EMBTIER_OK;
}

embtier_status store_create_table(embtier_store *store, struct table_definition *definition,
                                  bool exist_ok, embtier_table *source, embtier_table **table_out)
{
    embtier_status status = store_check_process(store);
    if (status == EMBTIER_OK && source) status = clone_check(definition, source);
    if (status != EMBTIER_OK) return status;
    pthread_mutex_lock(&store->commit_lock);
    embtier_table *table = table_named(store, definition->name);
    if (table && store->options.readonly && !exist_ok) table = NULL;
    status = table ? reuse(table, definition, exist_ok, table_out)
                   : add(store, definition, source, table_out);
    pthread_mutex_unlock(&store->commit_lock);
    store_collect_tables(store);
    return status;
}

/* Gives how many tables the user sees. */
static size_t list(const embtier_store *store, embtier_table **tables_out, size_t capacity)
{
    size_t count = 0;
    for (size_t t = 0; t < store->table_count; t++)
        if (!definition_is_counts(&store->tables[t]->definition) && count++ < capacity)
            tables_out[count - 1] = handle_of(store->tables[t]);
    return count;
}

static embtier_status fail_unknown(const embtier_store *store, const char *name)
{
    if (store->table_count == 0)
        return fail(EMBTIER_NOT_FOUND, "there is no table '%s': the store has none", name);
    return fail(EMBTIER_NOT_FOUND, "there is no table '%s'; the store has %zu, such as '%s'", name,
                list(store, NULL, 0), store->tables[0]->definition.name);
}

embtier_status store_open_table(embtier_store *store, const char *name, embtier_table **table_out)
{
    embtier_status status = store_check_process(store);
    if (status != EMBTIER_OK) return status;
    pthread_rwlock_rdlock(&store->catalog_lock);
    const embtier_table *table = table_named(store, name);
    *table_out = table ? handle_of(table) : NULL;
    if (!table) status = fail_unknown(store, name);
    pthread_rwlock_unlock(&store->catalog_lock);
    return status;
}

embtier_status store_list_tables(embtier_store *store, embtier_table **tables_out, size_t capacity,
                                 size_t *count_out)
{
    embtier_status status = store_check_process(store);
    if (status != EMBTIER_OK) return status;
    pthread_rwlock_rdlock(&store->catalog_lock);
    *count_out = list(store, tables_out, capacity);
    pthread_rwlock_unlock(&store->catalog_lock);
    return EMBTIER_OK;
}

embtier_status store_drop_table(embtier_store *store, const char *name)
{
    embtier_status status = store_check_writable(store);
    if (status != EMBTIER_OK) return status;
    pthread_mutex_lock(&store->commit_lock);
    embtier_table *table = table_named(store, name);
    if (table) {
        drop_with_counts(table);
        table_mark_changed(table);
    } else {
        status = fail_unknown(store, name);
    }
    pthread_mutex_unlock(&store->commit_lock);
    store_collect_tables(store);
    return status;
}

void table_set_step(embtier_table *table, uint64_t step)
{
    table->step = step;
    if (table->counts) table->counts->step = step;
    table_mark_changed(table);
}
