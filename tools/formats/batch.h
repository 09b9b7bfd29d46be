/* A buffer for one batch of a table's keys, rows and state. */
#ifndef EMBTIER_FORMATS_BATCH_H
#define EMBTIER_FORMATS_BATCH_H

#include "column.h"
#include "tools/common/description.h"

struct batch {
    embtier_table *table;
    embtier_table_info info;
    size_t capacity, count;
    int64_t *keys;
    struct matrix rows; /* The rows as calls pass them. The buffer also fits them as stored. */
    embtier_call_options state; /* Points at the buffers for slots, counts and timestamps. */
};

/* Returns false after printing the reason. Free the batch either way. */
bool batch_init(struct batch *batch, embtier_table *table);
void batch_free(struct batch *batch);

/* load_packed replaces a table's rows with those that produce adds to the loader, and shows the
 * progress of their sorting. If produce returns false, it has printed the reason. */
struct producer {
    bool (*produce)(void *context, embtier_loader *loader);
    void *context;
    bool has_slots, has_usage, keeps_first; /* Usage is the counts and timestamps. */
};
bool load_packed(embtier_table *table, struct producer producer);

/* scratch_table creates a table that the caller must drop before the store commits. drop_table
 * accepts NULL. */
bool scratch_table(embtier_store *store, const embtier_table_options *options, size_t number,
                   embtier_table **table_out);
bool drop_table(embtier_store *store, embtier_table *table);

/* Fills in the options of a store that is opened only to import or export, with a small cache.
 * Given a description, the cache is large enough to create that table. */
bool transfer_store_options(const char *path, const struct description *description,
                            embtier_store_options *options_out);

#endif
