/* Sizing: how many rows a budget holds, and what budget some rows need. */
#ifndef ENGINE_CATALOG_SIZING_H
#define ENGINE_CATALOG_SIZING_H

#include "engine/core/table.h"

struct table_span {
    embtier_table *const *tables;
    size_t count;
};

/* Needs COMMIT_LOCK. Checks that a max_batch of each added table fits the first tier, beside those
 * of the kept tables. With PMEM, it also checks that both tiers can hold a slab of each. */
embtier_status sizing_check_batches(const embtier_store *store, struct table_span kept,
                                    struct table_span added);

/* Returns how many keys a table of that many rows may have in the log. The share is what leaves
 * room, in 8 bytes a key, for a reader that loads the table anew beside the old one. The limit
 * falls to it gradually, so that no write has to wait while the whole table is packed. */
uint64_t sizing_log_key_limit(const embtier_store_options *options, uint64_t rows);

/* These describe a store that need not exist: see embtier_dram_for_rows and embtier_get_sizing. */
embtier_status sizing_dram_for_rows(const embtier_store_options *options,
                                    const struct table_definition *definition, uint64_t rows,
                                    uint64_t *dram_bytes_out);
embtier_status sizing_describe(const embtier_store_options *options,
                               const struct table_definition *definitions, const uint64_t *rows,
                               size_t table_count, embtier_sizing *sizing_out);

#endif
