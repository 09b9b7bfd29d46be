/* The reference store: plain maps from key to row, written from embtier.h and the docs. It shares
 * no code with the engine, checks no arguments, and aborts if it runs out of memory. */
#ifndef TESTS_MODEL_MODEL_H
#define TESTS_MODEL_MODEL_H

#include <embtier.h>

struct model_spec {
    char name[EMBTIER_MAX_NAME_BYTES + 1];
    uint32_t dim;
    embtier_row_type row_type;
    embtier_optimizer optimizer;
    embtier_initializer initializer;
    uint64_t seed;
    uint64_t max_batch;
    uint32_t admit_after;
    uint64_t max_rows, expire_after;
    embtier_key_type key_type; /* In a text table, each key has the text of 8 bytes. */
};

/* Clones of a model share their rows, so a write makes a new row. */
struct model_row {
    int64_t key;
    uint64_t timestamp;
    uint32_t count;
    uint32_t references;
    float values[]; /* The weights as a lookup returns them, then the slots. */
};

struct model_table {
    struct model_spec spec;
    uint32_t width; /* The floats that a row's weights take up; an 8-byte value takes two. */
    uint32_t slot_floats;
    uint64_t step;
    /* With admit_after, the keys that wait for admission, as rows that have only a count. */
    struct model_table *waiting;
    size_t row_count;
    size_t capacity;
    struct model_row **rows; /* Open addressing: capacity places, NULL where empty. */
};

struct model {
    struct model_table **tables; /* Oldest first. */
    size_t table_count;
    void *meta;
    size_t meta_bytes;
};

/* The arguments of one lookup or apply. */
struct model_feature {
    const char *name;
    const int64_t *keys;
    size_t key_count;
    const int64_t *offsets; /* NULL if it is not pooled. */
    size_t bag_count;
    const float *gradients;
    embtier_call_options options; /* When int32_keys is set, keys holds the same values. */
};

/* Returns zeroed memory for count items, never NULL. */
void *model_allocate(size_t count, size_t item_bytes);

/* Returns a spec with a learning rate of 0.1, uniform initial values and a seed that follows from
 * dim. */
struct model_spec model_spec(const char *name, uint32_t dim, embtier_optimizer_kind kind);

/* Returns the options that create the spec's table in a real store. They point into spec. */
embtier_table_options model_table_options(const struct model_spec *spec);

struct model *model_new(void);
struct model *model_clone(const struct model *model); /* Copies a pointer for each row. */
void model_free(struct model *model);                 /* NULL is allowed. */
void model_set_meta(struct model *model, const void *meta, size_t meta_bytes);

struct model_table *model_create(struct model *model, const struct model_spec *spec);
struct model_table *model_find(const struct model *model, const char *name); /* NULL if absent. */
void model_add_clone(struct model *model, const struct model_table *table);
void model_drop(struct model *model, const char *name);
struct model_table *model_table_clone(const struct model_table *table);
void model_table_free(struct model_table *table);

/* Returns NULL if the key is absent. */
const struct model_row *model_get(const struct model_table *table, int64_t key);

/* Returns a row with zero weights, fresh slots, a count of 0 and the table's step. model_put takes
 * ownership of it. */
struct model_row *model_new_row(const struct model_table *table, int64_t key);
void model_put(struct model_table *table, struct model_row *row);

/* These calls mean what those of embtier.h mean. options may be NULL. model_lookup reads only the
 * options found and missing. */
void model_lookup(const struct model_table *table, const int64_t *keys, size_t key_count,
                  float *rows_out, const embtier_call_options *options);
void model_upsert(struct model_table *table, const int64_t *keys, size_t key_count,
                  const float *rows, const embtier_call_options *options);
void model_load(struct model_table *table, const int64_t *keys, size_t key_count, const float *rows,
                const embtier_call_options *options);
size_t model_insert(struct model_table *table, const int64_t *keys, size_t key_count,
                    const float *rows, const embtier_call_options *options);
size_t model_remove(struct model_table *table, const int64_t *keys, size_t key_count);
size_t model_restrict(struct model_table *table, uint64_t rows, embtier_ranking by);
size_t model_expire(struct model_table *table, uint64_t older_than);
size_t model_remove_small(struct model_table *table, double min_norm);
/* Prunes a table to its bounds, as the end of a write does. stepped says that it was an apply. */
void model_enforce_bounds(struct model_table *table, bool stepped);
struct model_table *model_create_from(struct model *model, const struct model_spec *spec,
                                      const struct model_table *source);

/* ---- training.c ---- */

/* Returns a feature with the default options. */
struct model_feature model_feature(const char *name, const int64_t *keys, size_t key_count);

/* The stride in floats of a feature's output rows or gradients, and the number of those rows. */
size_t model_stride(const struct model_table *table, const struct model_feature *feature);
size_t model_row_count(const struct model_feature *feature);

void model_lookup_feature(const struct model_table *table, const struct model_feature *feature,
                          float *rows_out, uint8_t *found_out);
void model_weight_gradients(const struct model_table *table, const struct model_feature *feature,
                            float *gradients_out);
/* Both applies take the step even if it overflows, and return whether it did. A real store must
 * refuse such a step. */
bool model_apply(struct model_table *table, const int64_t *keys, size_t key_count,
                 const float *gradients, const embtier_call_options *options);
bool model_apply_many(struct model *model, const struct model_feature *features, size_t count);
double model_gradient_norm(const struct model *model, const struct model_feature *features,
                           size_t count);

#endif
