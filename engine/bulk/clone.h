/* Cloning, which the manual calls a warm start: filling a new table with the rows of another, which
 * may be in another store. */
#ifndef ENGINE_BULK_CLONE_H
#define ENGINE_BULK_CLONE_H

#include "engine/core/table.h"

/* Checks that a table of that definition can take the source's rows. */
embtier_status clone_check(const struct table_definition *definition, const embtier_table *source);
/* The table_fill of store_create_table. It copies the optimizer's state and the step too, if both
 * optimizers keep the same state. */
embtier_status clone_rows(embtier_table *table, void *source_table);

#endif
