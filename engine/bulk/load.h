/* Loading a table's rows straight into packed segments: see embtier_load. */
#ifndef ENGINE_BULK_LOAD_H
#define ENGINE_BULK_LOAD_H

#include "engine/core/store.h"

/* table_load takes its own locks. The table must be held, and its store a writer with a directory.
 */
embtier_status table_load(embtier_table *table, const embtier_load_options *options);

/* The load's produce callback makes these calls, which need no lock. */
embtier_table *loader_handle(const embtier_loader *loader);
embtier_status loader_add(embtier_loader *loader, const int64_t *keys, size_t count,
                          const void *rows, const embtier_call_options *options);
/* Makes the load fail, unless status is EMBTIER_OK. Returns status. */
embtier_status loader_keep(embtier_loader *loader, embtier_status status);

#endif
