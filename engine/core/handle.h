/* The handles that callers hold in place of tables.
 *
 * A handle stays valid until its store is freed, but a dropped table's memory must return sooner.
 * So a handle is not a table's address, though it has that type. It is an address within a cell: a
 * small block that serves one table after another, and gives each an address of its own.
 *
 *   H1  A handle leads to its table until the drop, and never to another.
 *   H2  A table is freed only once it is dropped, no one holds it, and the log has none of its
 *       segments. COMMIT_LOCK or CATALOG_LOCK is enough to use a table that is listed. */
#ifndef ENGINE_CORE_HANDLE_H
#define ENGINE_CORE_HANDLE_H

#include <embtier.h>

struct handles {
    struct handle_cell *cells, *free_cells; /* Under COMMIT_LOCK. */
    struct intern_page *intern_pages;       /* Under STATE_LOCK. */
};

/* Holds the table behind a caller's handle, until table_release. Returns EMBTIER_INVALID for NULL,
 * EMBTIER_FORKED in a forked child, or EMBTIER_NOT_FOUND if the table was dropped. It takes
 * STATE_LOCK to report a drop. */
embtier_status handle_hold(embtier_table *handle, embtier_table **table_out);
/* Needs no lock, and works even after the table was dropped. */
embtier_store *handle_store(const embtier_table *handle);
/* Needs COMMIT_LOCK or CATALOG_LOCK. Returns the handle of a listed table. */
embtier_table *handle_of(const embtier_table *table);

/* A hold keeps a table's struct in memory, even if it is dropped. table_hold needs the table to be
 * held already, or safe to use by H2. */
void table_hold(const embtier_table *table);
void table_release(const embtier_table *table);
bool table_is_held(const embtier_table *table);

/* Points a held table's info at copies that last as long as its handle. It takes STATE_LOCK. */
void handle_intern_info(const embtier_table *table, embtier_table_info *info);
/* Returns a copy of a path that lasts as long as the store, or NULL. It takes STATE_LOCK. */
const char *handle_intern_path(const embtier_table *table, const char *path);

/* These three need COMMIT_LOCK. They are called as a table is made, dropped and freed.
 * handle_revoke also needs CATALOG_LOCK exclusively. */
embtier_status handle_create(embtier_table *table);
void handle_revoke(const embtier_table *table);
void handle_recycle(const embtier_table *table);

void handles_free(struct handles *handles);

#endif
