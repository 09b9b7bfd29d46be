/* Making a table of someone else's tensor, or pointing one at its tensor's new place. */
#include "engine/bulk/attach.h"

#include "engine/catalog/catalog.h"
#include "engine/core/locks.h"
#include "engine/durability/durability.h"
#include "tiers/ssd/attached.h"
#include "tiers/ssd/tensor_files.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

static embtier_status attach_rows(embtier_table *table, void *map)
{
    embtier_status status = ssd_attach(table->ssd, map, &table->store->scratch);
    if (status != EMBTIER_OK) return status;
    table->rows = ssd_live_records(table->ssd);
    rwlock_lock_exclusive(&table->store->catalog_lock);
    table_cache_as_stored(table, true);
    rwlock_unlock(&table->store->catalog_lock);
    return ssd_open_tensor(table->ssd, &table->store->scratch);
}

/* Gives the table of that definition the map, if it has its tensor somewhere else. That changes no
 * row, so the next commit records it as it does a compaction, and deltas still apply. */
static embtier_status follow_files(embtier_store *store, const struct table_definition *definition,
                                   struct tensor_map *map, bool has_moved)
{
    embtier_status status = EMBTIER_OK;
    mutex_lock(&store->commit_lock);
    embtier_table *table = table_named(store, definition->name);
    if (table && table->definition.tensor_id == definition->tensor_id) {
        struct tensor_map *old = ssd_hold_tensor(table->ssd);
        /* A checkpoint that was fine-tuned may differ in too few rows for the samples to tell. */
        const char *doubted = has_moved ? NULL : tensor_files_in_doubt(old, map);
        if (doubted) {
            status = fail(EMBTIER_EXISTS,
                          "table '%s' exists, and '%s' may be another checkpoint than its own: the "
                          "inode or times differ; if it is a copy, attach it with the option "
                          "'moved', and otherwise drop the table or choose another name",
                          definition->name, doubted);
        } else if (!tensor_map_same_files(old, map)) {
            ssd_set_tensor(table->ssd, map);
            store->durability->compacted = true;
        }
        tensor_map_release(old);
        if (!doubted) ssd_open_tensor(table->ssd, &store->scratch);
    }
    mutex_unlock(&store->commit_lock);
    return status;
}

embtier_status store_attach(embtier_store *store, struct table_definition *definition,
                            const struct attachment *attachment, bool exist_ok,
                            embtier_table **table_out)
{
    struct tensor_map *map = NULL;
    embtier_status status = tensor_map_create(attachment, &map);
    if (status != EMBTIER_OK) return status;
    struct tensor_io io = {store->io, .scratch = scratch_borrow(&store->scratch)};
    status = tensor_files_record(map, &io);
    scratch_return(&store->scratch, io.scratch);

    definition->dim = map->dim;
    definition->initializer = initializer_defaults(EMBTIER_CONSTANT);
    definition->tensor_id = tensor_map_id(map);
    if (status == EMBTIER_OK) status = definition_check(definition);
    embtier_table *table = NULL;
    if (status == EMBTIER_OK)
        status = store_create_table(store, definition, exist_ok, attach_rows, map, &table);
    if (status == EMBTIER_OK) status = follow_files(store, definition, map, attachment->has_moved);
    if (status == EMBTIER_OK) *table_out = table;
    tensor_map_release(map);
    return status;
}

/* Returns whether a file of the map is the one at target, or lies in the folder at target. */
static bool has_file_at(const struct tensor_map *map, const char *target)
{
    char real[PATH_MAX];
    for (size_t f = 0; map && f < map->file_count; f++) {
        const char *path = map->files[f].path;
        if (realpath(path, real) && strcmp(real, target) == 0) return true;
        struct path folder = path_format("%.*s/", (int)(strrchr(path, '/') - path), path);
        if (realpath(folder.text, real) && strcmp(real, target) == 0) return true;
    }
    return false;
}

embtier_status store_check_unattached(embtier_store *store, const char *path)
{
    char target[PATH_MAX];
    if (!realpath(path, target)) return EMBTIER_OK;
    embtier_status status = EMBTIER_OK;
    rwlock_lock_shared(&store->catalog_lock);
    for (size_t t = 0; t < store->table_count && status == EMBTIER_OK; t++) {
        struct tensor_map *map = ssd_hold_tensor(store->tables[t]->ssd);
        if (has_file_at(map, target))
            status =
                fail(EMBTIER_INVALID,
                     "table '%s' has its attached rows in '%s', and would lose them if that were "
                     "written over; write to another path",
                     store->tables[t]->definition.name, path);
        tensor_map_release(map);
    }
    rwlock_unlock(&store->catalog_lock);
    return status;
}
