/* Keeping a table within its max_rows and expire_after. Both functions need the table locked for
 * writing, and cost only a few comparisons when there is nothing to remove. */
#ifndef ENGINE_BULK_BOUNDS_H
#define ENGINE_BULK_BOUNDS_H

#include "engine/core/table.h"

/* Prunes the table after a write that succeeded, if its step or its number of rows calls for that.
 * stepped says whether the write was an apply. The write cannot be undone, so the caller may ignore
 * a failure: it is counted, and left for bounds_retry. */
embtier_status bounds_enforce(embtier_table *table, bool stepped);

/* Repeats the table's last pruning if that failed. Call it before a write that can add rows. */
embtier_status bounds_retry(embtier_table *table);

#endif
