/* A table's definition: its fixed properties, and how manifests and deltas store them. */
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
    uint32_t admit_after; /* 0 marks a hidden table. */
    embtier_key_type key_type;
    uint64_t max_rows, expire_after; /* Each is 0 for no limit. */
    uint64_t tensor_id;              /* The tensor_map_id of an attached table, and otherwise 0. */
};

enum { MAX_HIDDEN_TABLES = 2 };

/* A table is followed by its hidden tables, which have its name. With admit_after, one counts the
 * applies of keys that are not yet admitted. Then, with text keys, one holds the texts. This writes
 * their definitions, with no ids, and returns their number. */
size_t definition_hidden_tables(const struct table_definition *table,
                                struct table_definition hidden_out[MAX_HIDDEN_TABLES]);

static inline const char *key_type_name(embtier_key_type type)
{
    return type == EMBTIER_KEY_TEXT ? "text" : type == EMBTIER_KEY_UINT64 ? "uint64" : "int64";
}

/* Returns whether each id has the same key in tables of these two types. */
static inline bool key_types_read_alike(embtier_key_type a, embtier_key_type b)
{
    return (a == EMBTIER_KEY_TEXT) == (b == EMBTIER_KEY_TEXT);
}

static inline bool definition_is_hidden(const struct table_definition *definition)
{
    return definition->admit_after == 0;
}

static inline bool definition_is_counts(const struct table_definition *definition)
{
    return definition_is_hidden(definition) && definition->key_type == EMBTIER_KEY_INT64;
}

static inline bool definition_is_texts(const struct table_definition *definition)
{
    return definition_is_hidden(definition) && definition->key_type == EMBTIER_KEY_TEXT;
}

/* The sizes of one row of a table. */
struct row_layout {
    uint32_t weight_bytes; /* Its weights, as they are stored. */
    uint32_t state_bytes;  /* The optimizer's state, which follows them. */
    uint32_t row_bytes;    /* Weights and state: what a cache holds. */
    uint32_t record_bytes; /* The row with its head and checksum: what the log holds. */
};

struct row_layout definition_row_layout(const struct table_definition *definition);

/* Both return EMBTIER_INVALID, for a bad name and for a bad option respectively. */
embtier_status check_name(const char *what, const char *name);
embtier_status definition_check(const struct table_definition *definition);

/* Returns EMBTIER_EXISTS if the definitions differ, naming the first option that does. It ignores
 * their ids. */
embtier_status definition_check_same(const struct table_definition *stored,
                                     const struct table_definition *other);

void definition_put(struct stream *stream, const struct table_definition *definition);
/* Reads and validates a definition. Returns false if the stream has failed. */
bool definition_get(struct stream *stream, struct table_definition *definition_out);

#endif
