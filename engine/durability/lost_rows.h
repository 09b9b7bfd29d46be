/* Rows whose records cannot be read. The key index still knows their keys, and the cache may still
 * have their contents. */
#ifndef ENGINE_DURABILITY_LOST_ROWS_H
#define ENGINE_DURABILITY_LOST_ROWS_H

#include "engine/core/table.h"
#include "tiers/ssd/record_set.h"

/* Visits the keys that lead to a set's records, by a pass over the whole key index. It reads only
 * the packed records, and skips those whose keys are lost. No stripe is held during a visit. */
typedef embtier_status key_visit(void *context, int64_t key, uint64_t address);
embtier_status table_find_keys(embtier_table *table, const struct record_set *set, key_visit *visit,
                               void *context);

/* Needs COMPACT_LOCK. Call it after a segment's readable rows have moved. Each remaining row is
 * rewritten from the host's cache. An uncached row is replaced by a lost-row marker if its record
 * has a bit in damaged; otherwise it stays, since a later read may succeed. marked_out and
 * unread_out count those two kinds. */
embtier_status lost_rows_replace(embtier_table *table, struct segment *segment,
                                 const uint64_t *damaged, uint64_t *marked_out,
                                 uint64_t *unread_out);
/* Rewrites the cached rows whose records have been found lost since the last call, before the cache
 * evicts them. It takes COMPACT_LOCK. */
embtier_status lost_rows_rescue(embtier_store *store);

#endif
