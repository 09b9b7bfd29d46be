/* The gradients that each table gets from a call's features. These calls need no stripe's lock. */
#ifndef ENGINE_ACCESS_GRADIENTS_H
#define ENGINE_ACCESS_GRADIENTS_H

#include "engine/access/batch.h"

struct table_gradients {
    const struct feature *features;
    size_t feature_count;
    /* The keys of all the features, in order and without padding. per_key has their gradients. */
    const int64_t *keys;
    size_t key_count;
    struct gradients per_key;
    const float **sums; /* One for each unique, from its stripe_batch's offset on. */
};

/* Returns the parameters of the next optimizer step of the feature's table. */
struct step step_of(const struct feature *feature);

/* Returns how many tables the features have. keys_out gets their total number of keys. */
size_t features_count_tables(const struct feature *features, size_t count, size_t *keys_out);

/* Fills one entry of tables_out for each table of the features. */
embtier_status gradients_list(struct batch *batch, const struct feature *features, size_t count,
                              struct table_gradients *tables_out);

/* Dedups the stripe's keys, and sums the gradients of each unique. Returns EMBTIER_INVALID if a
 * sum, or its product with scale, is not finite. moderate_out gets whether all of those products
 * are moderate (O1). */
embtier_status gradients_sum(const struct table_gradients *gradients, struct stripe_batch *stripe,
                             double scale, bool *moderate_out);

/* Returns the error for a step that would overflow the key's row. */
embtier_status fail_overflow(const embtier_table *table, int64_t key);

#endif
