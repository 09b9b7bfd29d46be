/* Making a table of someone else's tensor, or pointing one at its tensor's new place. */
#include "engine/bulk/attach.h"

#include "engine/catalog/catalog.h"
#include "engine/core/locks.h"
#include "engine/durability/durability.h"
#include "tiers/ssd/attached.h"
#include "tiers/ssd/tensor_files.h"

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
static void follow_files(embtier_store *store, const struct table_definition *definition,
                         struct tensor_map *map)
{
    mutex_lock(&store->commit_lock);
    embtier_table *table = table_named(store, definition->name);
    if (table && table->definition.tensor_id == definition->tensor_id) {
        struct tensor_map *old = ssd_hold_tensor(table->ssd);
        if (!tensor_map_same_files(old, map)) {
            ssd_set_tensor(table->ssd, map);
            store->durability->compacted = true;
        }
        tensor_map_release(old);
        ssd_open_tensor(table->ssd, &store->scratch);
    }
    mutex_unlock(&store->commit_lock);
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
    if (status == EMBTIER_OK)
        status = store_create_table(store, definition, exist_ok, attach_rows, map, table_out);
    if (status == EMBTIER_OK) follow_files(store, definition, map);
    tensor_map_release(map);
    return status;
}
