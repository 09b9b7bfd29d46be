/* The public calls on versions. */
#include "api/c/options.h"
#include "ops/ops.h"

static embtier_status check_arguments(const embtier_store *store, const char *name)
{
    return store ? check_name("version", name) : given(store);
}

embtier_status embtier_tag(embtier_store *store, const char *name,
                           const embtier_tag_options *options)
{
    embtier_tag_options checked;
    embtier_status status = check_arguments(store, name);
    if (status == EMBTIER_OK) status = read_tag_options(options, &checked);
    if (status == EMBTIER_OK && checked.before && !checked.commit)
        return fail(EMBTIER_INVALID, "before keeps the commit that this call replaces, so it needs "
                                     "commit; set that, or clear before");
    return status == EMBTIER_OK ? engine_tag(store, name, &checked) : status;
}

embtier_status embtier_keep_version(embtier_store *store, const char *name)
{
    embtier_status status = check_arguments(store, name);
    return status == EMBTIER_OK ? engine_keep_version(store, name) : status;
}

embtier_status embtier_untag(embtier_store *store, const char *name)
{
    embtier_status status = check_arguments(store, name);
    return status == EMBTIER_OK ? engine_untag(store, name) : status;
}

embtier_status embtier_list_versions(embtier_store *store,
                                     void (*on_version)(void *context,
                                                        const embtier_version_info *version),
                                     void *context)
{
    embtier_status status = store ? given(on_version) : given(store);
    return status == EMBTIER_OK ? engine_list_versions(store, on_version, context) : status;
}

embtier_status embtier_rollback(embtier_store *store, const char *name, const char *const *tables,
                                size_t table_count)
{
    embtier_status status = check_arguments(store, name);
    if (status != EMBTIER_OK) return status;
    if ((tables != NULL) != (table_count > 0) || table_count > EMBTIER_MAX_TABLES)
        return fail(
            EMBTIER_INVALID,
            "tables %s, and table_count is %zu; name 1 to %d tables, or give NULL and 0 for all",
            tables ? "is given" : "is NULL", table_count, EMBTIER_MAX_TABLES);
    for (size_t t = 0; t < table_count && status == EMBTIER_OK; t++)
        status = check_name("table", tables[t]);
    return status == EMBTIER_OK ? engine_rollback(store, name, tables, table_count) : status;
}

embtier_status embtier_publish(embtier_store *store, const char *build_path,
                               const embtier_publish_options *options)
{
    embtier_publish_options checked;
    embtier_status status = store ? read_publish_options(options, &checked) : given(store);
    return status == EMBTIER_OK ? engine_publish(store, build_path, &checked) : status;
}

static bool is_filled(const embtier_table_info *info)
{
    return info->size >= offsetof(embtier_table_info, key_type) + sizeof info->key_type &&
           info->name && row_type_name(info->row_type) &&
           (unsigned)info->key_type <= EMBTIER_KEY_UINT64;
}

embtier_status embtier_check_replacement(const embtier_table_info *present,
                                         const embtier_table_info *next, uint64_t nonfinite_rows,
                                         int64_t nonfinite_key)
{
    if (!next) return given(next);
    if (!is_filled(next) || (present && !is_filled(present)))
        return fail(EMBTIER_INVALID,
                    "a table's info is not valid; fill it with embtier_get_table_info");
    return engine_check_replacement(present, next, nonfinite_rows, nonfinite_key);
}
