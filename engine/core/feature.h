/* A feature: one table's keys in a call, with the arrays that go with them. Every lookup, apply and
 * prefetch is a list of features; a call on one table is a list of one. */
#ifndef ENGINE_CORE_FEATURE_H
#define ENGINE_CORE_FEATURE_H

#include <embtier.h>

/* An embtier_feature whose arguments have been checked. A call's features are sorted by their
 * tables' serials, so those of one table are neighbours. */
struct feature {
    embtier_table *table; /* The table itself, and not the caller's handle. */
    const int64_t *keys;
    size_t count;
    const int64_t *offsets; /* Where each bag starts, and then count. NULL if it is not pooled. */
    size_t bag_count;
    /* Where the rows go. If there are gradients too, it gets the gradients of the bags' weights
     * instead. NULL in a prefetch and an apply. */
    void *out;
    const float *gradients;
    const void *rows;             /* What an upsert writes. */
    embtier_call_options options; /* In a lookup or an apply, its row_stride is never 0. */
};

/* The status of a lookup that gave up because it would have had to wait. It has no message. */
#define WOULD_WAIT EMBTIER_INTERRUPTED

/* Returns how many features, from first on, have the same table. keys_out gets their keys. */
static inline size_t features_of_table(const struct feature *first, const struct feature *end,
                                       size_t *keys_out)
{
    const struct feature *feature = first;
    for (*keys_out = 0; feature < end && feature->table == first->table; feature++)
        *keys_out += feature->count;
    return (size_t)(feature - first);
}

/* Returns whether the feature's arrays are in device memory. */
static inline bool feature_is_on_gpu(const struct feature *feature)
{
    return feature->options.memory == EMBTIER_MEMORY_DEVICE;
}

/* Returns whether pooling scales each key's gradient, by a weight or by the combiner's divisor. */
static inline bool feature_has_factors(const struct feature *feature)
{
    return feature->offsets &&
           (feature->options.weights || feature->options.combiner != EMBTIER_SUM);
}

static inline bool feature_pads(const struct feature *feature, int64_t key)
{
    return feature->options.has_padding_key && key == feature->options.padding_key;
}

#endif
