/* Write-back: moving dirty rows from the host's cache to the log, and refusing writes whose rows
 * the disk could not take. The calls on a store or table need COMMIT_LOCK or CATALOG_LOCK, and no
 * stripe held. */
#ifndef ENGINE_WRITEBACK_WRITEBACK_H
#define ENGINE_WRITEBACK_WRITEBACK_H

#include "engine/core/table.h"

/* Needs the stripe exclusively. Appends the dirty ones among up to WRITE_BACK_ROWS rows to the log,
 * and marks them clean. A failure changes nothing. It is placement's write_back. */
embtier_status cache_write_back(struct table_cache *cache, const uint32_t *slots, size_t count);
/* Returns false while the table is being pruned, or the log cannot write. It is placement's
 * can_write_back. */
bool table_can_write_back(const struct table_placement *placement);

/* Writes back about that many dirty rows of one table, or with NULL of all, in one pass. The rows
 * stay cached. In place of a number, ONE_PASS takes all that one pass finds, and UNTIL_CLEAN makes
 * as many passes as it takes, which needs writes held off. The rows are only appended to the log:
 * they may still be in its memory afterwards, and nothing is synced. */
#define ONE_PASS (UINT64_MAX - 1)
#define UNTIL_CLEAN UINT64_MAX
embtier_status store_flush(embtier_store *store, const embtier_table *table, uint64_t rows);

/* Runs a promotion pass if one is due, and then throttles for the rows that it evicted. */
void table_promote(embtier_table *table);

/* ---- backpressure.c ---- */

/* Returns the most that the dirty rows and the log's unwritten blocks will take on the disk. */
uint64_t writeback_pending_bytes(embtier_store *store);
/* Call before a write of up to that many keys. Returns EMBTIER_IO if the log is paused, or if the
 * disk has no room for the rows that are dirty already. */
embtier_status writeback_admit(embtier_table *table, size_t key_count);

#endif
