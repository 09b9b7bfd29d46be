/* The gradients that one table gets from a call's features. */
#ifndef ENGINE_ACCESS_GRADIENTS_H
#define ENGINE_ACCESS_GRADIENTS_H

#include "engine/access/batch.h"

struct table_gradients {
    const struct feature *features;
    size_t feature_count;
    /* The features' keys one after another, without padding, and the gradient of each. */
    const int64_t *keys;
    size_t key_count;
    struct gradients per_key;
    const float **sums; /* Of each item; a group's stretch starts at its offset. */
};

static inline bool feature_has_factors(const struct feature *feature)
{
    return feature->offsets &&
           (feature->options.weights || feature->options.combiner != EMBTIER_SUM);
}

/* The next step of the feature's table. */
struct step step_of(const struct feature *feature);

size_t features_count_tables(const struct feature *features, size_t count, size_t *keys_out);

/* Fill one of tables_out for each table of the features. */
embtier_status gradients_list(struct batch *batch, const struct feature *features, size_t count,
                              struct table_gradients *tables_out);

/* Find the group's items, and sum the gradients of each. EMBTIER_INVALID if a sum, or that times
 * scale, is not finite. moderate_out gets whether all of those products are moderate (O1). */
embtier_status gradients_sum(const struct table_gradients *gradients, struct stripe_batch *stripe,
                             double scale, bool *moderate_out);

/* Refuse a step that would overflow the key's row. */
embtier_status fail_overflow(const embtier_table *table, int64_t key);

#endif
