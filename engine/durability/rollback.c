/* Rolling back: a new commit in which some tables have a version's contents.
 *
 * Each such table's records are loaded as at an open, into a key index of their own, while lookups
 * go on at the present state. The commit then swaps them in. No row is copied, and a failure before
 * the commit is durable only discards what was loaded. */
#include <stdlib.h>
#include <string.h>

#include "engine/catalog/sizing.h"
#include "engine/core/locks.h"
#include "engine/durability/commit.h"
#include "engine/durability/files.h"
#include "engine/durability/versions.h"
#include "engine/gpu/gpu_stage.h"

struct rollback {
    embtier_store *store;
    struct manifest *version;
    const char *const *names; /* The tables to roll back, or NULL for all. */
    size_t name_count;
    /* The tables of the new commit, oldest first, and the update of each. */
    struct manifest head;
    struct table_update *updates;
    embtier_table **tables;
};

static bool is_chosen(const struct rollback *rollback, const char *name)
{
    for (size_t n = 0; n < rollback->name_count; n++)
        if (strcmp(rollback->names[n], name) == 0) return true;
    return !rollback->names;
}

/* Tables are matched by name and options, and not by id. So a table that was dropped and made again
 * is rolled back in place, and its handles stay valid. */
static bool is_same_table(const embtier_table *table, const struct manifest_table *stored)
{
    return table && stored &&
           definition_check_same(&table->definition, &stored->definition) == EMBTIER_OK;
}

static embtier_status link_records(void *update, struct ssd_record *records, size_t count)
{
    return ssd_link_unseen(((struct table_update *)update)->ssd, records, count);
}

/* Adds a table to the new commit. It is the store's table, or with NULL a new one. It gets stored's
 * records, or with NULL keeps its own. */
static embtier_status add_table(struct rollback *rollback, const embtier_table *table,
                                struct manifest_table *stored)
{
    embtier_store *store = rollback->store;
    size_t t = rollback->head.table_count++;
    struct manifest_table *head = &rollback->head.tables[t];
    struct table_update *update = &rollback->updates[t];
    head->definition = table ? table->definition : stored->definition;
    head->step = stored ? stored->step : table->step;
    /* A reader or a replica may remember the old id, with other contents. */
    if (!table) head->definition.id = fs->random();
    head->hash_seed = stored ? stored->hash_seed : table->hash_seed;
    embtier_status status = table_update_begin(update, store, head, stored != NULL);
    rollback->tables[t] = update->table;
    if (status != EMBTIER_OK || !stored) return status;
    update->rolled_back = store->manifest.number + 1;
    const struct table_load load = {.stored = stored, .visit = link_records, .context = update};
    return log_load_table(update->ssd, &load, &store->scratch);
}

static embtier_status add_with_hidden(struct rollback *rollback, const embtier_table *table,
                                      struct manifest_table *stored)
{
    struct table_definition hidden[MAX_HIDDEN_TABLES];
    size_t count =
        definition_hidden_tables(table ? &table->definition : &stored->definition, hidden);
    if (stored && stored + count >= rollback->version->tables + rollback->version->table_count)
        return fail_damaged(rollback->store->directory.text, "a version lacks a hidden table");
    embtier_status status = add_table(rollback, table, stored);
    for (size_t h = 0; h < count && status == EMBTIER_OK; h++) {
        const embtier_table *own = NULL;
        if (table) own = definition_is_counts(&hidden[h]) ? table->counts : table->texts;
        status = add_table(rollback, own, stored ? stored + 1 + h : NULL);
    }
    return status;
}

/* Lists the tables that stay, in their order, and then those that return. The others are dropped.
 */
static embtier_status stage_tables(struct rollback *rollback)
{
    embtier_store *store = rollback->store;
    const struct manifest *version = rollback->version;
    embtier_status status = EMBTIER_OK;
    for (size_t t = 0; t < store->table_count && status == EMBTIER_OK; t++) {
        const embtier_table *table = store->tables[t];
        struct manifest_table *stored = manifest_table_named(version, table->definition.name);
        if (definition_is_hidden(&table->definition)) continue;
        if (!is_chosen(rollback, table->definition.name))
            status = add_with_hidden(rollback, table, NULL);
        else if (is_same_table(table, stored))
            status = add_with_hidden(rollback, table, stored);
    }
    size_t kept = rollback->head.table_count;
    for (size_t t = 0; t < version->table_count && status == EMBTIER_OK; t++) {
        struct manifest_table *stored = &version->tables[t];
        const char *name = stored->definition.name;
        if (!definition_is_hidden(&stored->definition) && is_chosen(rollback, name) &&
            !is_same_table(table_named(store, name), stored))
            status = add_with_hidden(rollback, NULL, stored);
    }
    if (status != EMBTIER_OK) return status;
    size_t count = rollback->head.table_count;
    if (count > EMBTIER_MAX_TABLES)
        return fail(EMBTIER_FULL,
                    "the store would have %zu tables, and the most is %d; drop some first", count,
                    EMBTIER_MAX_TABLES);
    return sizing_check_batches(store, (struct table_span){rollback->tables, kept},
                                (struct table_span){rollback->tables + kept, count - kept});
}

static bool keeps_its_rows(const struct rollback *rollback, const embtier_table *table)
{
    for (size_t t = 0; t < rollback->head.table_count; t++)
        if (rollback->updates[t].table == table) return !rollback->updates[t].replaces;
    return false;
}

/* Stops writing the rows that the commit will discard, so that it needs no disk for them. Returns
 * the disk that their tables will free. */
static uint64_t hold_leaving_tables(const struct rollback *rollback)
{
    embtier_store *store = rollback->store;
    for (size_t t = 0; t < store->table_count; t++)
        store->tables[t]->leaving = !keeps_its_rows(rollback, store->tables[t]);
    stripes_wait_for_holders(store); /* One of them may be writing such a row back. */
    uint64_t bytes = 0;
    for (size_t t = 0; t < store->table_count; t++)
        if (store->tables[t]->leaving) bytes += log_hold_table(store->tables[t]->ssd);
    return bytes;
}

static void release_tables(embtier_store *store)
{
    log_release_tables(store->log);
    for (size_t t = 0; t < store->table_count; t++) store->tables[t]->leaving = false;
}

/* Needs COMMIT_LOCK. */
static embtier_status stage_and_commit(struct rollback *rollback)
{
    embtier_store *store = rollback->store;
    const struct manifest *version = rollback->version;
    struct commit_request request = {
        .barrier_held = true,
        .staged = &(struct staged_tables){&rollback->head, rollback->updates}};
    if (!rollback->names) {
        request.meta = version->meta ? version->meta : (const void *)"";
        request.meta_bytes = version->meta_bytes;
    }

    struct failure failure = {0};
    rwlock_lock_exclusive(&store->write_barrier);
    mutex_lock(&store->compact_lock);
    failure_keep(&failure, stage_tables(rollback));
    /* The GPU's changed rows move to the host first, while the host can still make room for them.
     */
    if (failure.status == EMBTIER_OK) failure_keep(&failure, gpu_stage_flush(store, NULL));
    if (failure.status == EMBTIER_OK) {
        /* Records come back to life, and segments may be shorter: no chain can express that. */
        store->durability->needs_full_manifest = true;
        failure_keep(&failure,
                     full_disk_commit_staged(store, &request, hold_leaving_tables(rollback)));
    }
    log_unpin_manifest(rollback->version);
    log_keep_versions(store->log, &store->durability->versions);
    for (size_t t = 0; t < rollback->head.table_count; t++) table_update_end(&rollback->updates[t]);
    release_tables(store);
    mutex_unlock(&store->compact_lock);
    rwlock_unlock(&store->write_barrier);
    files_delete_obsolete(store);
    return failure_raise(&failure);
}

embtier_status rollback_to(embtier_store *store, struct manifest *manifest,
                           const char *const *names, size_t name_count, uint64_t state_id,
                           struct origin origin)
{
    size_t capacity = store->table_count + manifest->table_count + 1;
    struct rollback rollback = {.store = store,
                                .version = manifest,
                                .names = names,
                                .name_count = names ? name_count : 0,
                                .head.state_id = state_id,
                                .head.origin = origin,
                                .head.tables = calloc(capacity, sizeof(struct manifest_table)),
                                .updates = calloc(capacity, sizeof(struct table_update)),
                                .tables = calloc(capacity, sizeof(embtier_table *))};
    embtier_status status = rollback.head.tables && rollback.updates && rollback.tables
                                ? stage_and_commit(&rollback)
                                : fail_memory();
    manifest_free(&rollback.head);
    free(rollback.updates);
    free(rollback.tables);
    return status;
}

embtier_status store_rollback(embtier_store *store, const char *name, const char *const *tables,
                              size_t table_count)
{
    const char *directory = store->directory.text;
    struct manifest manifest = {0};
    mutex_lock(&store->commit_lock);
    const struct version *version = versions_find(&store->durability->versions, name);
    embtier_status status =
        version ? manifest_load_version(directory, version->id, &manifest)
                : versions_fail_unknown(&store->durability->versions, directory, name);
    for (size_t n = 0; n < table_count && status == EMBTIER_OK; n++)
        if (!manifest_table_named(&manifest, tables[n]))
            status =
                fail(EMBTIER_NOT_FOUND, "version '%s' has no table '%s'; leave it out, or drop it",
                     name, tables[n]);
    if (status == EMBTIER_OK)
        status = rollback_to(store, &manifest, tables, table_count, fs->random(),
                             tables ? (struct origin){0} : manifest.origin);
    mutex_unlock(&store->commit_lock);
    manifest_free(&manifest);
    return status;
}
