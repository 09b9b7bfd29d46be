/* Deltas: files that hold the difference between two commits. docs/internals/format.md has their
 * layout. These calls take their own locks. */
#ifndef ENGINE_DURABILITY_DELTA_H
#define ENGINE_DURABILITY_DELTA_H

#include "engine/core/store.h"

#define DELTA_MAGIC "embtdelt"

/* The most keys in one chunk, and the most bytes of rows, unless it is a single row. */
enum { DELTA_CHUNK_KEYS = 16384, DELTA_CHUNK_BYTES = 1 << 20 };

embtier_status store_export_delta(embtier_store *store, const char *file, const char *since_path);
embtier_status store_apply_delta(embtier_store *store, const char *file);

#endif
