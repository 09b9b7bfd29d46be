/* The texts of a load. They are sorted beside its rows, and then written as packed pages. */
#ifndef ENGINE_BULK_LOAD_TEXTS_H
#define ENGINE_BULK_LOAD_TEXTS_H

#include "base/sorter.h"
#include "engine/core/table.h"

/* The caller sets the first two fields, and zeroes the rest. */
struct load_texts {
    const embtier_table *table; /* The visible table. */
    struct ssd_table *ssd;      /* The new records of its hidden table, which no one else sees. */
    struct sorter *sorter;
    uint64_t bytes;
    uint64_t step; /* The hidden table's, once the pages are written. */
};

embtier_status load_texts_add(struct load_texts *load, const embtier_call_options *options);
/* Returns EMBTIER_EXISTS if two texts have one hash. */
embtier_status load_texts_write(struct load_texts *load);
void load_texts_free(struct load_texts *load);

#endif
