/* The public calls on stores and tables: each checks its arguments and hands over to the engine. */
#include "api/c/options.h"

embtier_status embtier_open(const embtier_store_options *options, embtier_store **store_out)
{
    embtier_store_options checked;
    embtier_status status = given(store_out);
    if (status != EMBTIER_OK) return status;
    *store_out = NULL;
    status = read_store_options(options, &checked);
    return status == EMBTIER_OK ? engine_open(&checked, store_out) : status;
}

embtier_status embtier_close(embtier_store *store)
{
    return store ? engine_close(store) : EMBTIER_OK;
}

void embtier_abandon(embtier_store *store)
{
    if (store) engine_abandon(store);
}

/* source is NULL, or the held table to clone. */
static embtier_status create(embtier_store *store, const char *name,
                             const embtier_table_options *options, embtier_table *source,
                             embtier_table **table_out)
{
    struct table_definition definition;
    bool exist_ok = false;
    embtier_status status = given(table_out);
    if (status != EMBTIER_OK) return status;
    *table_out = NULL;
    status = given(store);
    if (status == EMBTIER_OK)
        status = read_table_options(name, options, source ? engine_definition(source) : NULL,
                                    &definition, &exist_ok);
    return status == EMBTIER_OK
               ? engine_create_table(store, &definition, exist_ok, source, table_out)
               : status;
}

embtier_status embtier_table_create(embtier_store *store, const char *name,
                                    const embtier_table_options *options, embtier_table **table_out)
{
    return create(store, name, options, NULL, table_out);
}

embtier_status embtier_table_create_from(embtier_store *store, const char *name,
                                         const embtier_table_options *options,
                                         embtier_table *source, embtier_table **table_out)
{
    if (table_out) *table_out = NULL;
    embtier_status status = source ? engine_hold_table(source, &source) : given(source);
    if (status != EMBTIER_OK) return status;
    status = create(store, name, options, source, table_out);
    engine_release_table(source);
    return status;
}

embtier_status embtier_table_open(embtier_store *store, const char *name, embtier_table **table_out)
{
    embtier_status status = given(store);
    if (status == EMBTIER_OK) status = given(table_out);
    if (status == EMBTIER_OK) status = check_name("table", name);
    return status == EMBTIER_OK ? engine_open_table(store, name, table_out) : status;
}

embtier_status embtier_table_list(embtier_store *store, embtier_table **tables_out, size_t capacity,
                                  size_t *count_out)
{
    embtier_status status = given(store);
    if (status == EMBTIER_OK) status = given(count_out);
    if (status == EMBTIER_OK && capacity) status = given(tables_out);
    return status == EMBTIER_OK ? engine_list_tables(store, tables_out, capacity, count_out)
                                : status;
}

embtier_status embtier_table_drop(embtier_store *store, const char *name)
{
    embtier_status status = given(store);
    if (status == EMBTIER_OK) status = check_name("table", name);
    return status == EMBTIER_OK ? engine_drop_table(store, name) : status;
}

embtier_status embtier_get_table_info(embtier_table *table, embtier_table_info *info_out,
                                      size_t size)
{
    embtier_table_info info;
    embtier_status status = given(table);
    if (status == EMBTIER_OK) status = check_output(info_out, size);
    if (status == EMBTIER_OK) status = engine_hold_table(table, &table);
    if (status != EMBTIER_OK) return status;
    status = engine_table_info(table, &info);
    if (status == EMBTIER_OK) write_struct(info_out, size, &info, sizeof info);
    engine_release_table(table);
    return status;
}

embtier_status embtier_get_table_stats(embtier_table *table, embtier_table_stats *stats_out,
                                       size_t size)
{
    embtier_table_stats stats;
    embtier_status status = given(table);
    if (status == EMBTIER_OK) status = check_output(stats_out, size);
    if (status == EMBTIER_OK) status = engine_hold_table(table, &table);
    if (status != EMBTIER_OK) return status;
    status = engine_table_stats(table, &stats);
    if (status == EMBTIER_OK) write_struct(stats_out, size, &stats, sizeof stats);
    engine_release_table(table);
    return status;
}

embtier_status embtier_commit(embtier_store *store, const void *meta, size_t meta_bytes,
                              uint64_t *number_out)
{
    embtier_status status = store ? check_meta(meta, meta_bytes) : given(store);
    /* To the engine a NULL meta means the last commit's, but here it means an empty one. */
    return status == EMBTIER_OK ? engine_commit(store, meta ? meta : "", meta_bytes, number_out)
                                : status;
}

embtier_status embtier_get_meta(embtier_store *store, void *meta_out, size_t capacity,
                                size_t *meta_bytes_out)
{
    embtier_status status = given(store);
    if (status == EMBTIER_OK) status = given(meta_bytes_out);
    if (status == EMBTIER_OK && capacity) status = given(meta_out);
    return status == EMBTIER_OK ? engine_get_meta(store, meta_out, capacity, meta_bytes_out)
                                : status;
}

embtier_status embtier_compact(embtier_store *store)
{
    return store ? engine_compact(store) : given(store);
}

embtier_status embtier_pack(embtier_store *store)
{
    return store ? engine_pack(store) : given(store);
}

embtier_status embtier_refresh(embtier_store *store)
{
    return store ? engine_refresh(store, /*reopens=*/false) : given(store);
}

embtier_status embtier_reopen(embtier_store *store)
{
    return store ? engine_refresh(store, /*reopens=*/true) : given(store);
}

embtier_status embtier_snapshot(embtier_store *store, const char *path)
{
    return store ? engine_snapshot(store, path) : given(store);
}

embtier_status embtier_restore(const char *snapshot_path, const char *path)
{
    return engine_restore(snapshot_path, path);
}

embtier_status embtier_export_delta(embtier_store *store, const char *file, const char *since_path)
{
    return store ? engine_export_delta(store, file, since_path) : given(store);
}

embtier_status embtier_apply_delta(embtier_store *store, const char *file)
{
    return store ? engine_apply_delta(store, file) : given(store);
}

embtier_status embtier_verify(const char *path, const embtier_verify_options *options)
{
    embtier_verify_options checked;
    embtier_status status = read_verify_options(options, &checked);
    return status == EMBTIER_OK ? engine_verify(path, &checked) : status;
}

embtier_status embtier_repair(const char *path, const embtier_repair_options *options)
{
    embtier_repair_options checked;
    embtier_status status = read_repair_options(options, &checked);
    return status == EMBTIER_OK ? engine_repair(path, &checked) : status;
}

embtier_status embtier_check_health(embtier_store *store)
{
    return store ? engine_check_health(store) : given(store);
}

embtier_status embtier_get_stats(embtier_store *store, embtier_stats *stats_out, size_t size)
{
    embtier_stats stats;
    embtier_status status = store ? check_output(stats_out, size) : given(store);
    if (status == EMBTIER_OK) status = engine_stats(store, &stats);
    if (status == EMBTIER_OK) write_struct(stats_out, size, &stats, sizeof stats);
    return status;
}

embtier_status embtier_get_tier_stats(embtier_store *store, embtier_tier tier,
                                      embtier_tier_stats *stats_out, size_t size)
{
    embtier_tier_stats stats;
    embtier_status status = store ? check_output(stats_out, size) : given(store);
    if (status == EMBTIER_OK) status = engine_tier_stats(store, tier, &stats);
    if (status == EMBTIER_OK) write_struct(stats_out, size, &stats, sizeof stats);
    return status;
}
