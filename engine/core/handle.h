/* The handles that callers hold in place of tables.
 *
 * A handle stays valid until its store is freed, but a dropped table's memory must return sooner.
 * So a handle is not a table's address, though it has that type. It is an address within a cell: a
 * small block that serves one table after another, and gives each an address of its own.
 *
 *   H1  A handle leads to its table until the drop, and never to another.
 *   H2  A table is freed only once it is dropped, no one holds it, and the log has none of its
 *       segments. commit_lock or the catalog_lock is enough to use a table that is listed. */
#ifndef ENGINE_CORE_HANDLE_H
#define ENGINE_CORE_HANDLE_H

#include <embtier.h>

struct handles {
    struct handle_cell *cells, *free_cells; /* Under commit_lock. */
    struct intern_page *intern_pages;       /* Under state_lock. */
};

/* Hold the table behind a caller's handle, until table_release. Gives EMBTIER_INVALID for NULL,
 * EMBTIER_FORKED, or EMBTIER_NOT_FOUND if it was dropped. */
embtier_status handle_hold(embtier_table *handle, embtier_table **table_out);
embtier_store *handle_store(const embtier_table *handle);
/* Of a listed table. Needs commit_lock or the catalog_lock. */
embtier_table *handle_of(const embtier_table *table);

/* Keep in memory a table that the caller may use now, even if it is dropped. */
void table_hold(const embtier_table *table);
void table_release(const embtier_table *table);
bool table_is_held(const embtier_table *table);

/* Point a held table's info at copies that last as long as its handle. */
void handle_intern_info(const embtier_table *table, embtier_table_info *info);

/* The stages of a table's life. They need commit_lock, and revoking needs the whole catalog_lock
 * too. */
embtier_status handle_create(embtier_table *table);
void handle_revoke(const embtier_table *table);
void handle_recycle(const embtier_table *table);

void handles_free(struct handles *handles);

#endif
