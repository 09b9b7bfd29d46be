/* Room for some rows of a table, with their state. */
#ifndef EMBTIER_FORMATS_BATCH_H
#define EMBTIER_FORMATS_BATCH_H

#include "column.h"
#include "tools/common/description.h"

struct batch {
    embtier_table *table;
    embtier_table_info info;
    size_t capacity, count;
    int64_t *keys;
    struct matrix rows; /* As calls give and take them. There is room for stored rows too. */
    embtier_call_options state; /* It points at slots, counts and timestamps. */
};

/* Free the batch even if this fails, which it does after saying why. */
bool batch_init(struct batch *batch, embtier_table *table);
void batch_free(struct batch *batch);

/* Add a table that the caller drops before the store commits. Dropping NULL is allowed. */
bool scratch_table(embtier_store *store, const embtier_table_options *options, size_t number,
                   embtier_table **table_out);
bool drop_table(embtier_store *store, embtier_table *table);

/* The options of a store that rows only pass through. With a table's, they let it be added. */
bool transfer_store_options(const char *path, const struct description *description,
                            embtier_store_options *options_out);

#endif
