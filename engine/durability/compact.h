/* Compaction: copying a segment's live records to the end of the log, so that its file can go at
 * the next commit. It runs beside lookups and writes. It also mends damage, by rewriting damaged
 * segments first.
 *
 * These calls take COMPACT_LOCK. The caller may hold COMMIT_LOCK and WRITE_BARRIER. */
#ifndef ENGINE_DURABILITY_COMPACT_H
#define ENGINE_DURABILITY_COMPACT_H

#include "engine/durability/durability.h"

/* Runs a round that no caller asked for. Its failure shows in the store's health, unless it is only
 * for lack of room. */
embtier_status compact_automatically(embtier_store *store, struct compaction round);
/* Rewrites the damaged segments, and compacts until the log is within COMMIT_PERCENT, as far as
 * that works. */
void compact_for_commit(embtier_store *store);
/* See embtier_compact. It takes COMMIT_LOCK too. */
embtier_status store_compact(embtier_store *store);

/* Between these two, the background thread does not compact. Both take COMPACT_LOCK. */
void compact_pause_background(embtier_store *store);
void compact_resume_background(embtier_store *store);

#endif
