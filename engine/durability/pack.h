/* Packing: moving a table's rows from the log, where each key costs 17 bytes of RAM, to its base.
 * tiers/ssd/packer.h has the mechanism. This module decides what to pack and when, and takes the
 * locks.
 *
 * A large table keeps about a seventh of its keys in the log. When it has more, the range of hashes
 * with the most of them is packed, which rewrites that range of the base. The ranges take turns, so
 * each is packed with twice the average. Tables of counts are never packed, since removing a key
 * from one must not fail. */
#ifndef ENGINE_DURABILITY_PACK_H
#define ENGINE_DURABILITY_PACK_H

#include "engine/core/store.h"

/* Returns the most keys that a refresh or a delta may index beside a table of that many rows. */
uint64_t overlay_limit(const embtier_store *store, uint64_t rows);

/* Needs COMPACT_LOCK. Rewrites the hashed segments in a range without their dead records, and takes
 * every empty segment out of the base. */
embtier_status pack_rewrite(embtier_table *table, uint64_t first_hash, uint64_t last_hash);

/* The rest take PACK_LOCK. A failure of the first two shows in the store's health. */

/* Packs one range of each table that has too many keys in the log. After a failure, a table waits
 * for more keys, unless retries is set. */
void pack_large_tables(embtier_store *store, bool retries);
/* For a writer: packs the table for as long as the background thread is too far behind. */
void pack_if_behind(embtier_table *table);
/* See embtier_pack. It takes COMMIT_LOCK too. */
embtier_status store_pack(embtier_store *store);

#endif
