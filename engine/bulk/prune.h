/* Pruning: removing the rows of a table that fail some test. It writes nothing, so it works on a
 * full disk, and a failure removes nothing. It sees only the host's tiers. Each call needs the
 * table locked for writing. */
#ifndef ENGINE_BULK_PRUNE_H
#define ENGINE_BULK_PRUNE_H

#include "engine/core/table.h"

/* Keeps that many rows: the most often or the most recently stepped. */
embtier_status table_restrict(embtier_table *table, uint64_t rows, embtier_ranking by);
/* Removes the rows last written more than older_than steps ago. */
embtier_status table_expire(embtier_table *table, uint64_t older_than);
/* Removes the rows whose L2 norm is below min_norm. */
embtier_status table_remove_small(embtier_table *table, double min_norm);

#endif
