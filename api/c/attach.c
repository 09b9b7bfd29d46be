/* embtier_attach: checks its arguments, finds the tensor, and hands it to the engine. */
#include "engine/attach/attach.h"
#include "api/c/options.h"

static embtier_status attach_found(embtier_store *store, const char *name,
                                   const struct found_table *found, embtier_table_options options,
                                   embtier_table **table_out)
{
    uint32_t dim = found->attachment.dim;
    if (options.dim && options.dim != dim)
        return fail(EMBTIER_INVALID, "%s: the tensor's rows have %u weights, but dim is %u",
                    found->path, dim, options.dim);
    if (options.row_type != EMBTIER_FLOAT32 || options.key_type != EMBTIER_KEY_INT64)
        return fail(EMBTIER_INVALID, "an attached table has int64 keys and float32 rows, whatever "
                                     "its files hold; leave key_type and row_type as they are");
    options.dim = dim;
    struct table_definition definition;
    bool exist_ok;
    embtier_status status = read_table_options(name, &options, NULL, &definition, &exist_ok);
    return status == EMBTIER_OK
               ? engine_attach(store, &definition, &found->attachment, exist_ok, table_out)
               : status;
}

embtier_status embtier_attach(embtier_store *store, const char *name, const char *path,
                              const embtier_attach_options *options, embtier_table **table_out)
{
    embtier_attach_options checked;
    embtier_table_options table_options;
    embtier_status status = given(table_out);
    if (status != EMBTIER_OK) return status;
    *table_out = NULL;
    status = given(store);
    if (status == EMBTIER_OK) status = given(path);
    if (status == EMBTIER_OK) status = read_attach_options(options, &checked, &table_options);
    if (status != EMBTIER_OK) return status;

    struct found_table found;
    status = find_table(path, &checked, &found);
    found.attachment.has_moved = checked.moved;
    table_options.exist_ok |= checked.moved;
    if (status == EMBTIER_OK) status = attach_found(store, name, &found, table_options, table_out);
    found_table_free(&found);
    return status;
}

embtier_status embtier_check_unattached(embtier_store *store, const char *path)
{
    embtier_status status = given(store);
    if (status == EMBTIER_OK) status = given(path);
    return status == EMBTIER_OK ? engine_check_unattached(store, path) : status;
}
