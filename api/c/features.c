/* The public lookups, applies and prefetches. Each is a call of one or many features. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api/c/options.h"

enum action { LOOKUP, TRY_LOOKUP, WEIGHT_GRADIENTS, PREFETCH, APPLY, NORM };

#define MAX_ROW_STRIDE (UINT64_C(1) << 28)

static embtier_status check_offsets(const struct feature *feature)
{
    const int64_t *offsets = feature->offsets;
    size_t bags = feature->bag_count;
    if (bags > EMBTIER_MAX_CALL_KEYS)
        return fail(EMBTIER_INVALID, "bag_count is %zu, but a call takes at most %d bags; split it",
                    bags, EMBTIER_MAX_CALL_KEYS);
    if (feature_is_on_gpu(feature)) return EMBTIER_OK; /* A kernel checks those, and the weights. */
    if (offsets[0] != 0 || offsets[bags] != (int64_t)feature->count)
        return fail(EMBTIER_INVALID,
                    "offsets run from %" PRId64 " to %" PRId64
                    ", but must run from 0 to key_count, which is %zu; "
                    "give where each bag starts, and then key_count",
                    offsets[0], offsets[bags], feature->count);
    for (size_t bag = 0; bag < bags; bag++)
        if (offsets[bag + 1] < offsets[bag])
            return fail(EMBTIER_INVALID,
                        "offsets[%zu] is %" PRId64 ", below the %" PRId64
                        " before it; offsets must never fall",
                        bag + 1, offsets[bag + 1], offsets[bag]);
    return EMBTIER_OK;
}

static embtier_status check_type(const struct feature *feature, enum action action)
{
    embtier_row_type type = feature->table->format.type;
    if (action >= APPLY && !row_type_is_trained(type))
        return fail(
            EMBTIER_INVALID,
            "rows of %s take no gradients; upsert them, or train float32, float16 or bfloat16 rows",
            row_type_name(type));
    if (row_type_is_plain(type) && (feature->offsets || feature->options.max_norm < INFINITY))
        return fail(EMBTIER_INVALID,
                    "rows of %s are plain values, with no %s; look them up as they are",
                    row_type_name(type), feature->offsets ? "pooling" : "max_norm");
    return EMBTIER_OK;
}

static embtier_status check_arrays(const struct feature *feature, enum action action)
{
    const embtier_call_options *options = &feature->options;
    size_t rows = feature->offsets ? feature->bag_count : feature->count;
    const char *count_name = feature->offsets ? "bag_count" : "key_count";
    if (action <= TRY_LOOKUP && rows && !feature->out)
        return fail(EMBTIER_INVALID, "rows_out is NULL, but %s is %zu", count_name, rows);
    if (action > TRY_LOOKUP && rows && !feature->gradients)
        return fail(EMBTIER_INVALID, "gradients is NULL, but %s is %zu", count_name, rows);
    if (action == WEIGHT_GRADIENTS && feature->count && !feature->out)
        return fail(EMBTIER_INVALID, "weight_gradients_out is NULL, but key_count is %zu",
                    feature->count);
    if (options->row_stride < feature->table->format.dim || options->row_stride > MAX_ROW_STRIDE)
        return fail(EMBTIER_INVALID,
                    "row_stride is %" PRIu64 "; it must be 0, or from dim, which is %u, to 2^28",
                    options->row_stride, feature->table->format.dim);
    if (options->weights && !feature->offsets)
        return fail(EMBTIER_INVALID, "weights need bags; give offsets, or leave the weights out");
    if (feature_is_on_gpu(feature)) return device_check_feature(feature);
    for (size_t i = 0; action == APPLY && options->weights && i < feature->count; i++)
        if (!isfinite(options->weights[i]) && !feature_pads(feature, feature->keys[i]))
            return fail(
                EMBTIER_INVALID,
                "weights[%zu] is %g, which is not finite, so no row changed; skip this step", i,
                options->weights[i]);
    return EMBTIER_OK;
}

static embtier_status read_feature(const embtier_feature *given, enum action action,
                                   struct scratch **scratch, struct feature *out)
{
    *out = (struct feature){.table = given->table, .keys = given->keys, .count = given->key_count};
    embtier_status status = read_call_options(given->options, &out->options);
    if (status == EMBTIER_OK) status = device_check_tier(given->table->store, &out->options);
    if (status == EMBTIER_OK)
        status = read_keys(given->table, &out->keys, out->count, &out->options, scratch);
    if (status != EMBTIER_OK) return status;
    if (action == PREFETCH) return feature_is_on_gpu(out) ? device_check_feature(out) : EMBTIER_OK;
    out->offsets = given->offsets;
    out->bag_count = given->offsets ? given->bag_count : 0;
    out->out = action < APPLY ? given->rows_out : NULL;
    out->gradients = action <= TRY_LOOKUP ? NULL : given->gradients;
    if (!out->options.row_stride) out->options.row_stride = given->table->format.dim;
    if (given->bag_count && !given->offsets)
        return fail(EMBTIER_INVALID, "offsets is NULL, but bag_count is %zu", given->bag_count);
    status = check_type(out, action);
    if (status == EMBTIER_OK && out->offsets) status = check_offsets(out);
    return status == EMBTIER_OK ? check_arrays(out, action) : status;
}

static embtier_status check_streams(const struct feature *features, size_t count)
{
    const struct feature *first = NULL;
    for (const struct feature *feature = features; feature < features + count; feature++) {
        if (!feature_is_on_gpu(feature)) continue;
        if (first && first->options.stream != feature->options.stream)
            return fail(EMBTIER_INVALID,
                        "the features name different streams, but a call runs on one");
        first = feature;
    }
    return EMBTIER_OK;
}

static embtier_status run_on_gpu(embtier_store *store, const struct feature *features, size_t count,
                                 enum action action, double *norm_out)
{
    embtier_status status = check_streams(features, count);
    if (status == EMBTIER_OK)
        status = action == APPLY ? store_enter_writing(store, features, count)
                                 : store_lock_tables(store, features, count);
    if (status != EMBTIER_OK) return status;
    if (action == APPLY)
        return store_leave_writing(store, features, count, gpu_stage_apply(store, features, count));
    status = action == PREFETCH ? gpu_stage_prefetch(store, features, count)
             : action == NORM   ? gpu_stage_gradient_norm(store, features, count, norm_out)
                                : gpu_stage_lookup(store, features, count, false);
    store_unlock_tables(store, features, count);
    return status;
}

static embtier_status run(embtier_store *store, const struct feature *features, size_t count,
                          enum action action, double *norm_out)
{
    if (action == TRY_LOOKUP) return store_try_lookup(store, features, count);
    if (store->gpu_stage) return run_on_gpu(store, features, count, action, norm_out);
    embtier_status status = action == APPLY ? store_enter_writing(store, features, count)
                                            : store_enter(store, features, count);
    if (status != EMBTIER_OK) return status;
    if (action == APPLY)
        return store_leave_writing(store, features, count, store_apply(store, features, count));
    status = action == PREFETCH ? store_prefetch(store, features, count)
             : action == NORM   ? store_gradient_norm(store, features, count, norm_out)
                                : store_lookup(store, features, count, CALL_LOOKUP);
    store_leave(store);
    return status;
}

static embtier_status call_one(embtier_feature arguments, enum action action)
{
    embtier_status status = handle_hold(arguments.table, &arguments.table);
    if (status != EMBTIER_OK) return status;
    embtier_store *store = arguments.table->store;
    struct scratch *scratch = NULL;
    struct feature feature;
    status = read_feature(&arguments, action, &scratch, &feature);
    if (status == EMBTIER_OK)
        status = run(store, &feature, 1, action, NULL);
    else
        error_set("table '%s': %s", arguments.table->definition.name, embtier_last_error());
    scratch_return(&store->scratch, scratch);
    table_release(arguments.table);
    return status;
}

/* Without offsets it would be taken for a feature that is not pooled. */
static embtier_status call_pooled(embtier_feature arguments, enum action action)
{
    return arguments.offsets
               ? call_one(arguments, action)
               : fail(EMBTIER_INVALID, "offsets is NULL; even no bags have the offset 0");
}

static embtier_status check_agreement(const struct feature *a, const struct feature *b)
{
    const embtier_call_options *x = &a->options, *y = &b->options;
    const char *option = x->lr != y->lr                           ? "lr"
                         : x->gradient_scale != y->gradient_scale ? "gradient_scale"
                         : x->clip_value != y->clip_value         ? "clip_value"
                         : x->clip_norm != y->clip_norm           ? "clip_norm"
                                                                  : NULL;
    if (a->table != b->table || !option) return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "table '%s' takes one step, but its features differ in %s; give them the same",
                a->table->definition.name, option);
}

/* order gets each feature's table's serial, above its number. The tables of the first held_out
 * features are held, also after a failure. */
static embtier_status read_features(embtier_store *store, const embtier_feature *given,
                                    size_t count, enum action action, struct scratch **scratch,
                                    struct feature *features_out, uint64_t *order, size_t *held_out)
{
    size_t size = count ? given->size : 0, keys = 0;
    for (size_t f = 0; f < count; f++) {
        embtier_feature arguments = {0};
        embtier_status status =
            read_feature_struct((const char *)given + f * size, size, &arguments);
        if (status == EMBTIER_OK && (!arguments.table || handle_store(arguments.table) != store))
            status = fail(EMBTIER_INVALID, "its table %s",
                          arguments.table ? "belongs to another store" : "is NULL");
        if (status == EMBTIER_OK) status = handle_hold(arguments.table, &arguments.table);
        if (status != EMBTIER_OK) return fail(status, "feature %zu: %s", f, embtier_last_error());
        *held_out = f + 1;
        status = read_feature(&arguments, action, scratch, &features_out[f]);
        if (status != EMBTIER_OK)
            return fail(status, "feature %zu, of table '%s': %s", f,
                        arguments.table->definition.name, embtier_last_error());
        order[f] = arguments.table->serial * EMBTIER_MAX_FEATURES + f;
        keys += arguments.key_count;
    }
    if (keys <= EMBTIER_MAX_CALL_KEYS) return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "the features have %zu keys, but a call takes at most %d; split it", keys,
                EMBTIER_MAX_CALL_KEYS);
}

static embtier_status call_many(embtier_store *store, const embtier_feature *given, size_t count,
                                enum action action, double *norm_out)
{
    if (!store || (count && !given))
        return fail(EMBTIER_INVALID, "%s is NULL", store ? "features" : "store");
    if (count > EMBTIER_MAX_FEATURES)
        return fail(EMBTIER_INVALID, "feature_count is %zu, but a call takes at most %d; split it",
                    count, EMBTIER_MAX_FEATURES);
    embtier_status status = store_check_process(store);
    if (status != EMBTIER_OK) return status;
    struct feature *features = malloc(count * (2 * sizeof *features + sizeof(uint64_t)) + 1);
    if (!features) return fail_memory();
    struct feature *unsorted = features + count;
    uint64_t *order = (uint64_t *)(unsorted + count);
    struct scratch *scratch = NULL;
    size_t held = 0;
    status = read_features(store, given, count, action, &scratch, unsorted, order, &held);
    if (status == EMBTIER_OK) qsort(order, count, sizeof *order, compare_u64);
    for (size_t f = 0; f < count && status == EMBTIER_OK; f++) {
        features[f] = unsorted[order[f] % EMBTIER_MAX_FEATURES];
        if (action == APPLY && f > 0) status = check_agreement(&features[f - 1], &features[f]);
    }
    if (status == EMBTIER_OK) status = run(store, features, count, action, norm_out);
    scratch_return(&store->scratch, scratch);
    for (size_t f = 0; f < held; f++) table_release(unsorted[f].table);
    free(features);
    return status;
}

embtier_status embtier_lookup(embtier_table *table, const int64_t *keys, size_t key_count,
                              void *rows_out, const embtier_call_options *options)
{
    return call_one((embtier_feature){0, table, keys, key_count, NULL, 0, rows_out, NULL, options},
                    LOOKUP);
}

embtier_status embtier_apply(embtier_table *table, const int64_t *keys, size_t key_count,
                             const float *gradients, const embtier_call_options *options)
{
    return call_one((embtier_feature){0, table, keys, key_count, NULL, 0, NULL, gradients, options},
                    APPLY);
}

embtier_status embtier_prefetch(embtier_table *table, const int64_t *keys, size_t key_count,
                                const embtier_call_options *options)
{
    return call_one((embtier_feature){0, table, keys, key_count, NULL, 0, NULL, NULL, options},
                    PREFETCH);
}

embtier_status embtier_lookup_pooled(embtier_table *table, const int64_t *keys, size_t key_count,
                                     const int64_t *offsets, size_t bag_count, float *rows_out,
                                     const embtier_call_options *options)
{
    return call_pooled(
        (embtier_feature){0, table, keys, key_count, offsets, bag_count, rows_out, NULL, options},
        LOOKUP);
}

embtier_status embtier_apply_pooled(embtier_table *table, const int64_t *keys, size_t key_count,
                                    const int64_t *offsets, size_t bag_count,
                                    const float *gradients, const embtier_call_options *options)
{
    return call_pooled(
        (embtier_feature){0, table, keys, key_count, offsets, bag_count, NULL, gradients, options},
        APPLY);
}

embtier_status embtier_weight_gradients(embtier_table *table, const int64_t *keys, size_t key_count,
                                        const int64_t *offsets, size_t bag_count,
                                        const float *gradients, float *weight_gradients_out,
                                        const embtier_call_options *options)
{
    return call_pooled((embtier_feature){0, table, keys, key_count, offsets, bag_count,
                                         weight_gradients_out, gradients, options},
                       WEIGHT_GRADIENTS);
}

embtier_status embtier_lookup_many(embtier_store *store, const embtier_feature *features,
                                   size_t feature_count)
{
    return call_many(store, features, feature_count, LOOKUP, NULL);
}

embtier_status embtier_try_lookup_many(embtier_store *store, const embtier_feature *features,
                                       size_t feature_count, bool *done_out)
{
    if (!done_out) return fail(EMBTIER_INVALID, "done_out is NULL");
    embtier_status status = call_many(store, features, feature_count, TRY_LOOKUP, NULL);
    *done_out = status == EMBTIER_OK;
    return status == WOULD_WAIT ? EMBTIER_OK : status;
}

embtier_status embtier_apply_many(embtier_store *store, const embtier_feature *features,
                                  size_t feature_count)
{
    return call_many(store, features, feature_count, APPLY, NULL);
}

embtier_status embtier_prefetch_many(embtier_store *store, const embtier_feature *features,
                                     size_t feature_count)
{
    return call_many(store, features, feature_count, PREFETCH, NULL);
}

embtier_status embtier_gradient_norm(embtier_store *store, const embtier_feature *features,
                                     size_t feature_count, double *norm_out)
{
    return norm_out ? call_many(store, features, feature_count, NORM, norm_out)
                    : fail(EMBTIER_INVALID, "norm_out is NULL");
}
