/* The catalog: a store's list of tables, and each table's life. A table is made, listed, dropped,
 * and freed once nothing holds it (H2). */
#ifndef ENGINE_CATALOG_CATALOG_H
#define ENGINE_CATALOG_CATALOG_H

#include "engine/core/table.h"

/* ---- The calls that take their own locks. A table_out gets a handle. ---- */

/* Fills a new table from source. It is called with COMMIT_LOCK held, and the table listed unless it
 * is attached. */
typedef embtier_status table_fill(embtier_table *table, void *source);

/* With a NULL source the table starts empty, and fill is not called. If fill fails, the table is
 * dropped again. */
embtier_status store_create_table(embtier_store *store, struct table_definition *definition,
                                  bool exist_ok, table_fill *fill, void *source,
                                  embtier_table **table_out);
embtier_status store_open_table(embtier_store *store, const char *name, embtier_table **table_out);
size_t store_list_tables(embtier_store *store, embtier_table **tables_out, size_t capacity);
embtier_status store_drop_table(embtier_store *store, const char *name);
/* Frees the tables that are not listed and no longer needed. No lock may be held. If COMMIT_LOCK is
 * busy, it leaves the work to a later call. */
void store_collect_tables(embtier_store *store);

/* ---- The steps, for tables that come from a manifest or a delta ---- */

/* Needs COMMIT_LOCK. Makes a table that is not yet listed. Unless it is listed by the time that
 * lock is released, store_collect_tables frees it. */
embtier_status table_make_stored(embtier_store *store, const struct manifest_table *stored,
                                 embtier_table **table_out);
/* Both need COMMIT_LOCK, and CATALOG_LOCK exclusively. A hidden table is listed right after its
 * own table. A table that was never listed can be dropped too. */
void table_list(embtier_table *table);
void table_drop(embtier_table *table);
/* Needs COMMIT_LOCK, and CATALOG_LOCK exclusively. Drops each listed table that the manifest
 * lacks. */
void store_drop_tables_except(embtier_store *store, const struct manifest *manifest);

/* Frees every table and handle, after the log has been freed. */
void catalog_free(embtier_store *store);

#endif
