/* What is fixed about a table, and how manifests and deltas store it. */
#ifndef TIERS_SSD_DEFINITION_H
#define TIERS_SSD_DEFINITION_H

#include "base/stream.h"

struct table_definition {
    uint64_t id; /* Random: a table that is dropped and made again is another table. */
    char name[EMBTIER_MAX_NAME_BYTES + 1];
    uint32_t dim;
    embtier_row_type row_type;
    embtier_optimizer optimizer;
    embtier_initializer initializer;
    uint64_t seed, max_batch;
    uint32_t admit_after; /* Above 1, the table of its counts follows it. That one has 0. */
};

/* The hidden table in which a table counts the applies of keys that it has not admitted. */
struct table_definition definition_of_counts(const struct table_definition *table, uint64_t id);

static inline bool definition_is_counts(const struct table_definition *definition)
{
    return definition->admit_after == 0;
}

/* The sizes of one row of a table. */
struct row_layout {
    uint32_t weight_bytes; /* Its weights, as they are stored. */
    uint32_t state_bytes;  /* The optimizer's state, which follows them. */
    uint32_t row_bytes;    /* Weights and state: what a cache holds. */
    uint32_t record_bytes; /* The row with its head and checksum: what the log holds. */
};

struct row_layout definition_row_layout(const struct table_definition *definition);

/* Refuse a bad name or option with EMBTIER_INVALID. */
embtier_status definition_check_name(const char *name);
embtier_status definition_check(const struct table_definition *definition);

/* Refuse another with EMBTIER_EXISTS, naming the first option that differs. The id is no option. */
embtier_status definition_check_same(const struct table_definition *stored,
                                     const struct table_definition *other);

void definition_put(struct stream *stream, const struct table_definition *definition);
/* Gives whether the stream is still good, and so the definition valid. */
bool definition_get(struct stream *stream, struct table_definition *definition_out);

#endif
