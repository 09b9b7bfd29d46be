/* What the writer and the reader of a delta file agree on; docs/internals/format.md has the layout.
 */
#ifndef ENGINE_DURABILITY_DELTA_H
#define ENGINE_DURABILITY_DELTA_H

#include "engine/core/store.h"

#define DELTA_MAGIC "embtdelt"

/* The most keys in one chunk, and the most bytes of rows, unless it is a single row. */
enum { DELTA_CHUNK_KEYS = 16384, DELTA_CHUNK_BYTES = 1 << 20 };

#endif
