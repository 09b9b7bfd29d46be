/* The engine's entries for stores and tables. Each checks the store's state and hands over to the
 * module that does the work. */
#include <string.h>

#include "engine/bulk/attach.h"
#include "engine/bulk/clone.h"
#include "engine/catalog/catalog.h"
#include "engine/catalog/sizing.h"
#include "engine/core/locks.h"
#include "engine/durability/commit.h"
#include "engine/durability/compact.h"
#include "engine/durability/delta.h"
#include "engine/durability/pack.h"
#include "engine/durability/recover.h"
#include "engine/durability/snapshot.h"
#include "engine/durability/verify.h"
#include "engine/durability/versions.h"
#include "engine/engine.h"

/* ---- Stores ---- */

/* Ends a call that may have released the last hold on a dropped table. */
static embtier_status collect_tables(embtier_store *store, embtier_status status)
{
    store_collect_tables(store);
    return status;
}

embtier_status engine_commit(embtier_store *store, const void *meta, size_t meta_bytes,
                             uint64_t *number_out)
{
    const struct commit_request request = {.meta = meta, .meta_bytes = meta_bytes};
    embtier_status status = store_check_writable(store);
    if (status == EMBTIER_OK) status = store_commit(store, &request, number_out);
    return collect_tables(store, status);
}

embtier_status engine_get_meta(embtier_store *store, void *meta_out, size_t capacity,
                               size_t *meta_bytes_out)
{
    embtier_status status = store_check_process(store);
    if (status != EMBTIER_OK) return status;
    mutex_lock(&store->state_lock);
    *meta_bytes_out = store->manifest.meta_bytes;
    if (capacity && *meta_bytes_out)
        memcpy(meta_out, store->manifest.meta, min_u64(capacity, *meta_bytes_out));
    mutex_unlock(&store->state_lock);
    return EMBTIER_OK;
}

/* Damage that stops a rewrite is of the kind that only a repair gets past. */
static embtier_status advise_repair(embtier_status status)
{
    if (status != EMBTIER_CORRUPT || strstr(embtier_last_error(), "embtier repair")) return status;
    return fail(status, "%s; put back a copy of the file, or run 'embtier repair'",
                embtier_last_error());
}

embtier_status engine_compact(embtier_store *store)
{
    embtier_status status = store_check_writable(store);
    return status == EMBTIER_OK ? advise_repair(store_compact(store)) : status;
}

embtier_status engine_pack(embtier_store *store)
{
    embtier_status status = store_check_writable(store);
    return collect_tables(store, status == EMBTIER_OK ? advise_repair(store_pack(store)) : status);
}

embtier_status engine_refresh(embtier_store *store, bool reopens)
{
    embtier_status status = store_check_process(store);
    if (status == EMBTIER_OK && store->options.readonly && !store->version_id)
        status = store_refresh(store, reopens);
    return collect_tables(store, status);
}

embtier_status engine_snapshot(embtier_store *store, const char *path)
{
    embtier_status status = store_check_stored(store, "a snapshot");
    return status == EMBTIER_OK ? store_snapshot(store, path) : status;
}

embtier_status engine_export_delta(embtier_store *store, const char *file, const char *since_path)
{
    embtier_status status = store_check_stored(store, "a delta");
    if (status == EMBTIER_OK && store->version_id)
        return fail(EMBTIER_INVALID,
                    "a delta ends at a commit, but this store is open at a version; export it from "
                    "the writer, or from a reader of the newest commit");
    return status == EMBTIER_OK ? store_export_delta(store, file, since_path) : status;
}

embtier_status engine_apply_delta(embtier_store *store, const char *file)
{
    embtier_status status = store_check_stored(store, "a delta");
    if (status == EMBTIER_OK) status = store_check_writable(store);
    if (status == EMBTIER_OK) status = store_apply_delta(store, file);
    return collect_tables(store, status);
}

embtier_status engine_check_health(embtier_store *store)
{
    return store_check_health(store);
}

/* ---- Versions ---- */

static embtier_status check_can_change_versions(embtier_store *store)
{
    embtier_status status = store_check_stored(store, "a version");
    return status == EMBTIER_OK ? store_check_writable(store) : status;
}

embtier_status engine_tag(embtier_store *store, const char *name,
                          const embtier_tag_options *options)
{
    embtier_status status = check_can_change_versions(store);
    if (status == EMBTIER_OK) status = store_tag(store, name, options);
    return collect_tables(store, status);
}

embtier_status engine_keep_version(embtier_store *store, const char *name)
{
    embtier_status status = check_can_change_versions(store);
    return status == EMBTIER_OK ? store_keep_version(store, name) : status;
}

embtier_status engine_untag(embtier_store *store, const char *name)
{
    embtier_status status = check_can_change_versions(store);
    return status == EMBTIER_OK ? store_untag(store, name) : status;
}

embtier_status engine_list_versions(embtier_store *store,
                                    void (*on_version)(void *context,
                                                       const embtier_version_info *version),
                                    void *context)
{
    embtier_status status = store_check_process(store);
    return status == EMBTIER_OK && store->log ? store_list_versions(store, on_version, context)
                                              : status;
}

embtier_status engine_rollback(embtier_store *store, const char *name, const char *const *tables,
                               size_t table_count)
{
    embtier_status status = check_can_change_versions(store);
    if (status == EMBTIER_OK) status = store_rollback(store, name, tables, table_count);
    return collect_tables(store, status);
}

/* ---- Tables ---- */

embtier_status engine_create_table(embtier_store *store, struct table_definition *definition,
                                   bool exist_ok, embtier_table *source, embtier_table **table_out)
{
    embtier_status status = store_check_process(store);
    if (status == EMBTIER_OK && source) status = clone_check(definition, source);
    if (status != EMBTIER_OK) return status;
    return store_create_table(store, definition, exist_ok, clone_rows, source, table_out);
}

embtier_status engine_attach(embtier_store *store, struct table_definition *definition,
                             const struct attachment *attachment, bool exist_ok,
                             embtier_table **table_out)
{
    embtier_status status = store_check_stored(store, "an attached table");
    return status == EMBTIER_OK ? store_attach(store, definition, attachment, exist_ok, table_out)
                                : status;
}

embtier_status engine_check_unattached(embtier_store *store, const char *path)
{
    embtier_status status = store_check_process(store);
    return status == EMBTIER_OK ? store_check_unattached(store, path) : status;
}

embtier_status engine_open_table(embtier_store *store, const char *name, embtier_table **table_out)
{
    embtier_status status = store_check_process(store);
    return status == EMBTIER_OK ? store_open_table(store, name, table_out) : status;
}

embtier_status engine_list_tables(embtier_store *store, embtier_table **tables_out, size_t capacity,
                                  size_t *count_out)
{
    embtier_status status = store_check_process(store);
    if (status == EMBTIER_OK) *count_out = store_list_tables(store, tables_out, capacity);
    return status;
}

embtier_status engine_drop_table(embtier_store *store, const char *name)
{
    embtier_status status = store_check_writable(store);
    return status == EMBTIER_OK ? store_drop_table(store, name) : status;
}

/* ---- Calls that need no open store ---- */

embtier_status engine_restore(const char *snapshot_path, const char *path)
{
    return store_restore(snapshot_path, path);
}

embtier_status engine_verify(const char *path, const embtier_verify_options *options)
{
    return store_verify(path, options);
}

embtier_status engine_dram_for_rows(const embtier_store_options *options,
                                    const struct table_definition *definition, uint64_t rows,
                                    uint64_t *dram_bytes_out)
{
    return sizing_dram_for_rows(options, definition, rows, dram_bytes_out);
}

embtier_status engine_sizing(const struct planned_store *store, embtier_sizing *sizing_out)
{
    return sizing_describe(&store->options, store->definitions, store->rows, store->table_count,
                           sizing_out);
}

/* ---- What the argument checks need to know ---- */

embtier_status engine_hold_table(embtier_table *handle, embtier_table **table_out)
{
    return handle_hold(handle, table_out);
}

void engine_release_table(const embtier_table *table)
{
    table_release(table);
}

embtier_store *engine_store_of_handle(const embtier_table *handle)
{
    return handle_store(handle);
}

const struct table_definition *engine_definition(const embtier_table *table)
{
    return &table->definition;
}

uint64_t engine_table_serial(const embtier_table *table)
{
    return table->serial;
}

embtier_status engine_check_process(const embtier_store *store)
{
    return store_check_process(store);
}

struct scratch_pool *engine_scratch(embtier_store *store)
{
    return &store->scratch;
}

const struct gpu *engine_gpu(const embtier_store *store)
{
    return store->gpu_stage ? &store->gpu_stage->gpu : NULL;
}
