/* Keeping the rows in persistent PMEM from one open to the next. With any other kind of cache,
 * these calls do nothing. */
#ifndef ENGINE_WRITEBACK_PMEM_RESTORE_H
#define ENGINE_WRITEBACK_PMEM_RESTORE_H

#include "engine/core/table.h"

/* Needs the stripe exclusively. Records that these rows now equal their keys' records. */
enum { CHECKSUM_ROWS = WRITE_BACK_ROWS };
void pmem_checksum_rows(struct table_cache *cache, const uint32_t *slots, size_t count);
/* Needs the stripe exclusively. Renews the checksum of a key whose record has moved, if its row is
 * cached and clean. */
void pmem_checksum_moved_row(embtier_table *table, int64_t key);

/* Both need the store to themselves, with no row dirty. An open restores, and a close saves. */
void pmem_restore(embtier_store *store);
embtier_status pmem_save(embtier_store *store);

#endif
