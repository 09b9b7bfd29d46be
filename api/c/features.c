/* The public lookups, applies and prefetches, and the writes to several tables. Each checks its
 * arguments, turns them into a list of features, and holds their tables while the engine runs. The
 * engine takes the locks. */
#include "api/c/feature_checks.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "api/c/device.h"
#include "ops/ops.h"

#define MAX_ROW_STRIDE (UINT64_C(1) << 28)

embtier_status check_offsets(const struct feature *feature)
{
    const int64_t *offsets = feature->offsets;
    size_t bags = feature->bag_count;
    if (bags > EMBTIER_MAX_CALL_KEYS)
        return fail(EMBTIER_INVALID, "bag_count is %zu, but a call takes at most %d bags; split it",
                    bags, EMBTIER_MAX_CALL_KEYS);
    if (feature_is_on_gpu(feature)) return EMBTIER_OK; /* A kernel checks offsets on the device. */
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

embtier_status check_type(const struct feature *feature, struct call_shape shape,
                          embtier_row_type type)
{
    if (shape.has_gradients && !shape.has_output && !row_type_is_trained(type))
        return fail(
            EMBTIER_INVALID,
            "rows of %s take no gradients; upsert them, or train float32, float16 or bfloat16 rows",
            row_type_name(type));
    if (row_type_is_plain(type) && feature->options.out_type != EMBTIER_FLOAT32)
        return fail(EMBTIER_INVALID,
                    "rows of %s are plain values, which are not rounded; leave out_type out",
                    row_type_name(type));
    if (row_type_is_plain(type) && (feature->offsets || feature->options.max_norm < INFINITY))
        return fail(EMBTIER_INVALID,
                    "rows of %s are plain values, with no %s; look them up as they are",
                    row_type_name(type), feature->offsets ? "pooling" : "max_norm");
    return EMBTIER_OK;
}

embtier_status check_arrays(const struct feature *feature, struct call_shape shape, uint32_t dim)
{
    const embtier_call_options *options = &feature->options;
    size_t rows = feature->offsets ? feature->bag_count : feature->count;
    const char *count_name = feature->offsets ? "bag_count" : "key_count";
    if (!shape.has_gradients && rows && !feature->out)
        return fail(EMBTIER_INVALID, "rows_out is NULL, but %s is %zu", count_name, rows);
    if (shape.has_gradients && rows && !feature->gradients)
        return fail(EMBTIER_INVALID, "gradients is NULL, but %s is %zu", count_name, rows);
    if (shape.has_gradients && shape.has_output && feature->count && !feature->out)
        return fail(EMBTIER_INVALID, "weight_gradients_out is NULL, but key_count is %zu",
                    feature->count);
    if (options->row_stride < dim || options->row_stride > MAX_ROW_STRIDE)
        return fail(EMBTIER_INVALID,
                    "row_stride is %" PRIu64 "; it must be 0, or from dim, which is %u, to 2^28",
                    options->row_stride, dim);
    if (options->weights && !feature->offsets)
        return fail(EMBTIER_INVALID, "weights need bags; give offsets, or leave the weights out");
    if (feature_is_on_gpu(feature)) return EMBTIER_OK; /* A kernel checks the weights. */
    for (size_t i = 0; shape.steps && options->weights && i < feature->count; i++)
        if (!isfinite(options->weights[i]) && !feature_pads(feature, feature->keys[i]))
            return fail(
                EMBTIER_INVALID,
                "weights[%zu] is %g, which is not finite, so no row changed; skip this step", i,
                options->weights[i]);
    return EMBTIER_OK;
}

/* Checks a caller's feature, and converts it for the engine. input->table is a held table, and no
 * longer a handle. *scratch is borrowed if the keys need a copy, and the caller returns it. */
static embtier_status read_feature(embtier_store *store, const embtier_feature *input,
                                   struct call_shape shape, struct scratch **scratch,
                                   struct feature *out)
{
    const struct table_definition *table = engine_definition(input->table);
    *out = (struct feature){.table = input->table, .keys = input->keys, .count = input->key_count};
    embtier_status status = read_call_options(input->options, &out->options);
    if (status == EMBTIER_OK) status = device_check_tier(store, &out->options);
    if (status == EMBTIER_OK)
        status = read_keys(store, table->key_type, &out->keys, out->count, &out->options, scratch);
    if (status != EMBTIER_OK) return status;
    if (shape.has_output || shape.has_gradients) {
        out->offsets = input->offsets;
        out->bag_count = input->offsets ? input->bag_count : 0;
        out->out = shape.has_output ? input->rows_out : NULL;
        out->gradients = shape.has_gradients ? input->gradients : NULL;
        if (!out->options.row_stride) out->options.row_stride = table->dim;
        if (input->bag_count && !input->offsets)
            return fail(EMBTIER_INVALID, "offsets is NULL, but bag_count is %zu", input->bag_count);
        status = check_type(out, shape, table->row_type);
        if (status == EMBTIER_OK && out->offsets) status = check_offsets(out);
        if (status == EMBTIER_OK) status = check_arrays(out, shape, table->dim);
    }
    return status == EMBTIER_OK && feature_is_on_gpu(out) ? device_check_feature(store, out)
                                                          : status;
}

/* ---- Calls of one feature ---- */

/* Checks the arguments, and passes them to run while the table is held. A hold is not a lock: it
 * only keeps the table in memory. The size field of arguments is not read, so callers pass 0. */
static embtier_status call_one(embtier_feature arguments, struct call_shape shape,
                               engine_feature_call *run)
{
    embtier_table *handle = arguments.table;
    embtier_status status = engine_hold_table(handle, &arguments.table);
    if (status != EMBTIER_OK) return status;
    embtier_store *store = engine_store_of_handle(handle);
    struct scratch *scratch = NULL;
    struct feature feature;
    status = read_feature(store, &arguments, shape, &scratch, &feature);
    if (status == EMBTIER_OK)
        status = run(store, &feature, 1);
    else
        error_set("table '%s': %s", engine_definition(arguments.table)->name, embtier_last_error());
    if (scratch) scratch_return(engine_scratch(store), scratch);
    engine_release_table(arguments.table);
    return status;
}

/* A pooled call must have offsets, or its feature would be taken for one that is not pooled. */
static embtier_status call_pooled(embtier_feature arguments, struct call_shape shape,
                                  engine_feature_call *run)
{
    return arguments.offsets
               ? call_one(arguments, shape, run)
               : fail(EMBTIER_INVALID, "offsets is NULL; even no bags have the offset 0");
}

/* ---- Calls of many features ---- */

/* Fails if two features of one table differ in the options of its step. */
static embtier_status check_agreement(const struct feature *a, const struct feature *b)
{
    const embtier_call_options *x = &a->options, *y = &b->options;
    const char *option = x->lr != y->lr                           ? "lr"
                         : x->gradient_scale != y->gradient_scale ? "gradient_scale"
                         : x->clip_value != y->clip_value         ? "clip_value"
                         : x->clip_norm != y->clip_norm           ? "clip_norm"
                         : x->max_norm != y->max_norm             ? "max_norm"
                                                                  : NULL;
    if (a->table != b->table || !option) return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "table '%s' takes one step, but its features differ in %s; give them the same",
                engine_definition(a->table)->name, option);
}

/* The checked features of a call. A zeroed struct, with store set, is an empty list. */
struct feature_list {
    embtier_store *store;
    struct feature *sorted;   /* By their tables' serials. Its allocation has all three arrays. */
    struct feature *unsorted; /* In the caller's order. */
    uint64_t *order;          /* Sort keys: the table's serial, then the feature's index. */
    size_t held;              /* How many of the unsorted features have their tables held. */
    struct scratch *scratch;
};

/* Checks each feature, and holds its table. The caller's array has the stride of its first size
 * field, since the caller may have another version of the header. */
static embtier_status read_unsorted(struct feature_list *list, const embtier_feature *input,
                                    size_t count, struct call_shape shape)
{
    size_t size = count ? input->size : 0, keys = 0;
    for (size_t f = 0; f < count; f++) {
        embtier_feature arguments = {0};
        embtier_status status =
            read_feature_struct((const char *)input + f * size, size, &arguments);
        if (status == EMBTIER_OK &&
            (!arguments.table || engine_store_of_handle(arguments.table) != list->store))
            status = fail(EMBTIER_INVALID, "its table %s",
                          arguments.table ? "belongs to another store" : "is NULL");
        if (status == EMBTIER_OK) status = engine_hold_table(arguments.table, &arguments.table);
        if (status != EMBTIER_OK) return fail(status, "feature %zu: %s", f, embtier_last_error());
        list->held = f + 1;
        status = read_feature(list->store, &arguments, shape, &list->scratch, &list->unsorted[f]);
        if (status != EMBTIER_OK)
            return fail(status, "feature %zu, of table '%s': %s", f,
                        engine_definition(arguments.table)->name, embtier_last_error());
        list->order[f] = engine_table_serial(arguments.table) * EMBTIER_MAX_FEATURES + f;
        keys += arguments.key_count;
    }
    if (keys <= EMBTIER_MAX_CALL_KEYS) return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "the features have %zu keys, but a call takes at most %d; split it", keys,
                EMBTIER_MAX_CALL_KEYS);
}

/* Fills the list, sorted by table: the order in which the engine locks tables. The sort is stable.
 * Call feature_list_free even if this fails. */
static embtier_status feature_list_read(struct feature_list *list, const embtier_feature *input,
                                        size_t count, struct call_shape shape)
{
    if (!list->store || (count && !input))
        return fail(EMBTIER_INVALID, "%s is NULL", list->store ? "features" : "store");
    if (count > EMBTIER_MAX_FEATURES)
        return fail(EMBTIER_INVALID, "feature_count is %zu, but a call takes at most %d; split it",
                    count, EMBTIER_MAX_FEATURES);
    embtier_status status = engine_check_process(list->store);
    if (status != EMBTIER_OK) return status;
    list->sorted = malloc(count * (2 * sizeof(struct feature) + sizeof(uint64_t)) + 1);
    if (!list->sorted) return fail_memory();
    list->unsorted = list->sorted + count;
    list->order = (uint64_t *)(list->unsorted + count);
    status = read_unsorted(list, input, count, shape);
    if (status != EMBTIER_OK) return status;

    qsort(list->order, count, sizeof *list->order, compare_u64);
    for (size_t f = 0; f < count && status == EMBTIER_OK; f++) {
        list->sorted[f] = list->unsorted[list->order[f] % EMBTIER_MAX_FEATURES];
        if (shape.steps && f > 0) status = check_agreement(&list->sorted[f - 1], &list->sorted[f]);
    }
    return status;
}

static void feature_list_free(struct feature_list *list)
{
    if (list->scratch) scratch_return(engine_scratch(list->store), list->scratch);
    for (size_t f = 0; f < list->held; f++) engine_release_table(list->unsorted[f].table);
    free(list->sorted);
}

static embtier_status call_many(embtier_store *store, const embtier_feature *input, size_t count,
                                struct call_shape shape, engine_feature_call *run)
{
    struct feature_list list = {.store = store};
    embtier_status status = feature_list_read(&list, input, count, shape);
    if (status == EMBTIER_OK) status = run(store, list.sorted, count);
    feature_list_free(&list);
    return status;
}

/* Works as feature_list_read does, for a call that writes or removes whole rows. */
static embtier_status feature_list_read_distinct(struct feature_list *list,
                                                 const embtier_feature *input, size_t count)
{
    embtier_status status = feature_list_read(list, input, count, KEYS_ONLY);
    for (size_t f = 0; f < count && status == EMBTIER_OK; f++) {
        const struct feature *feature = &list->sorted[f];
        const char *name = engine_definition(feature->table)->name;
        if (f > 0 && feature->table == feature[-1].table)
            return fail(EMBTIER_INVALID, "two features name table '%s'; join their keys", name);
        if (feature_is_on_gpu(feature) || feature->options.row_stride)
            return fail(EMBTIER_INVALID,
                        "table '%s': this call takes contiguous arrays on the host; leave memory "
                        "and row_stride at their defaults",
                        name);
    }
    return status;
}

/* ---- The public calls ---- */

embtier_status embtier_lookup(embtier_table *table, const int64_t *keys, size_t key_count,
                              void *rows_out, const embtier_call_options *options)
{
    return call_one((embtier_feature){0, table, keys, key_count, NULL, 0, rows_out, NULL, options},
                    LOOKUP, engine_lookup);
}

embtier_status embtier_apply(embtier_table *table, const int64_t *keys, size_t key_count,
                             const float *gradients, const embtier_call_options *options)
{
    return call_one((embtier_feature){0, table, keys, key_count, NULL, 0, NULL, gradients, options},
                    APPLY, engine_apply);
}

embtier_status embtier_prefetch(embtier_table *table, const int64_t *keys, size_t key_count,
                                const embtier_call_options *options)
{
    return call_one((embtier_feature){0, table, keys, key_count, NULL, 0, NULL, NULL, options},
                    KEYS_ONLY, engine_prefetch);
}

embtier_status embtier_lookup_pooled(embtier_table *table, const int64_t *keys, size_t key_count,
                                     const int64_t *offsets, size_t bag_count, float *rows_out,
                                     const embtier_call_options *options)
{
    return call_pooled(
        (embtier_feature){0, table, keys, key_count, offsets, bag_count, rows_out, NULL, options},
        LOOKUP, engine_lookup);
}

embtier_status embtier_apply_pooled(embtier_table *table, const int64_t *keys, size_t key_count,
                                    const int64_t *offsets, size_t bag_count,
                                    const float *gradients, const embtier_call_options *options)
{
    return call_pooled(
        (embtier_feature){0, table, keys, key_count, offsets, bag_count, NULL, gradients, options},
        APPLY, engine_apply);
}

embtier_status embtier_weight_gradients(embtier_table *table, const int64_t *keys, size_t key_count,
                                        const int64_t *offsets, size_t bag_count,
                                        const float *gradients, float *weight_gradients_out,
                                        const embtier_call_options *options)
{
    return call_pooled((embtier_feature){0, table, keys, key_count, offsets, bag_count,
                                         weight_gradients_out, gradients, options},
                       WEIGHT_GRADIENTS, engine_lookup);
}

embtier_status embtier_lookup_many(embtier_store *store, const embtier_feature *features,
                                   size_t feature_count)
{
    return call_many(store, features, feature_count, LOOKUP, engine_lookup);
}

embtier_status embtier_try_lookup_many(embtier_store *store, const embtier_feature *features,
                                       size_t feature_count, bool *done_out)
{
    if (!done_out) return fail(EMBTIER_INVALID, "done_out is NULL");
    embtier_status status = call_many(store, features, feature_count, LOOKUP, engine_try_lookup);
    *done_out = status == EMBTIER_OK;
    return status == WOULD_WAIT ? EMBTIER_OK : status;
}

embtier_status embtier_apply_many(embtier_store *store, const embtier_feature *features,
                                  size_t feature_count)
{
    return call_many(store, features, feature_count, APPLY, engine_apply);
}

embtier_status embtier_upsert_many(embtier_store *store, const embtier_feature *features,
                                   size_t feature_count, const void *const *rows)
{
    struct feature_list list = {.store = store};
    embtier_status status = feature_list_read_distinct(&list, features, feature_count);
    for (size_t f = 0; f < feature_count && status == EMBTIER_OK; f++) {
        size_t given = list.order[f] % EMBTIER_MAX_FEATURES;
        list.sorted[f].rows = rows ? rows[given] : NULL;
        if (list.sorted[f].count && !list.sorted[f].rows)
            status = fail(EMBTIER_INVALID, "feature %zu: rows is NULL, but key_count is %zu", given,
                          list.sorted[f].count);
    }
    if (status == EMBTIER_OK) status = engine_upsert(store, list.sorted, feature_count);
    feature_list_free(&list);
    return status;
}

embtier_status embtier_remove_many(embtier_store *store, const embtier_feature *features,
                                   size_t feature_count, size_t *removed_out)
{
    struct feature_list list = {.store = store};
    embtier_status status = feature_list_read_distinct(&list, features, feature_count);
    if (status == EMBTIER_OK)
        status = engine_remove(store, list.sorted, feature_count, removed_out);
    feature_list_free(&list);
    return status;
}

embtier_status embtier_prefetch_many(embtier_store *store, const embtier_feature *features,
                                     size_t feature_count)
{
    return call_many(store, features, feature_count, KEYS_ONLY, engine_prefetch);
}

embtier_status embtier_gradient_norm(embtier_store *store, const embtier_feature *features,
                                     size_t feature_count, double *norm_out)
{
    if (!norm_out) return fail(EMBTIER_INVALID, "norm_out is NULL");
    struct feature_list list = {.store = store};
    embtier_status status = feature_list_read(&list, features, feature_count, NORM);
    if (status == EMBTIER_OK)
        status = engine_gradient_norm(store, list.sorted, feature_count, norm_out);
    feature_list_free(&list);
    return status;
}

embtier_status embtier_table_gradient_norms(embtier_store *store, const embtier_feature *features,
                                            size_t feature_count, double *norms_out)
{
    if (feature_count && !norms_out) return fail(EMBTIER_INVALID, "norms_out is NULL");
    struct feature_list list = {.store = store};
    embtier_status status = feature_list_read(&list, features, feature_count, NORM);
    double *norms = status == EMBTIER_OK ? malloc((feature_count + 1) * sizeof *norms) : NULL;
    if (status == EMBTIER_OK)
        status =
            norms ? engine_table_norms(store, list.sorted, feature_count, norms) : fail_memory();
    for (size_t f = 0, table = 0; norms && status == EMBTIER_OK && f < feature_count; f++) {
        table += f > 0 && list.sorted[f].table != list.sorted[f - 1].table;
        norms_out[list.order[f] % EMBTIER_MAX_FEATURES] = norms[table];
    }
    free(norms);
    feature_list_free(&list);
    return status;
}
