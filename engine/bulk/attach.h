/* Making a table of someone else's tensor. */
#ifndef ENGINE_BULK_ATTACH_H
#define ENGINE_BULK_ATTACH_H

#include "engine/core/table.h"
#include "tiers/ssd/format/attachment.h"

/* Does what engine_attach describes, in a store with a directory. It takes its own locks. */
embtier_status store_attach(embtier_store *store, struct table_definition *definition,
                            const struct attachment *attachment, bool exist_ok,
                            embtier_table **table_out);

/* Does what embtier_check_unattached describes. It takes its own locks. */
embtier_status store_check_unattached(embtier_store *store, const char *path);

#endif
