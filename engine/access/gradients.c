/* Finding each key's gradients in a call's features, summing them, and taking their norm. The keys
 * of a bag all point at the bag's gradient, which is never copied. Nothing here takes a stripe's
 * lock. */
#include "engine/access/gradients.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "engine/access/access.h"

size_t features_count_tables(const struct feature *features, size_t count, size_t *keys_out)
{
    size_t tables = 0;
    *keys_out = 0;
    for (size_t f = 0; f < count; f++) {
        tables += f == 0 || features[f].table != features[f - 1].table;
        *keys_out += features[f].count;
    }
    return tables;
}

struct step step_of(const struct feature *feature)
{
    const embtier_table *table = feature->table;
    const embtier_call_options *options = &feature->options;
    const struct table_definition *definition = &table->definition;
    return (struct step){.optimizer = &definition->optimizer,
                         .format = table->format,
                         .number = table->step + 1,
                         .seed = definition->seed,
                         .lr = options->lr == EMBTIER_TABLE_LR ? definition->optimizer.lr
                                                               : options->lr,
                         .scale = options->gradient_scale,
                         .clip_value = options->clip_value,
                         .clip_norm = options->clip_norm,
                         .max_norm = options->max_norm};
}

/* Lists a feature's keys without its padding, with each key's gradient row and, unless factors is
 * NULL, its pooling factor. Returns how many keys it listed. */
static size_t list_feature(const struct feature *feature, int64_t *keys, const float **rows,
                           float *factors)
{
    const embtier_call_options *options = &feature->options;
    const int64_t *offsets = feature->offsets;
    size_t count = feature->count, stride = options->row_stride, kept = 0;
    for (size_t i = 0; !offsets && i < count; i++) rows[i] = feature->gradients + i * stride;
    for (size_t bag = 0; offsets && bag < feature->bag_count; bag++)
        for (int64_t i = offsets[bag]; i < offsets[bag + 1]; i++)
            rows[i] = feature->gradients + bag * stride;
    for (size_t i = 0; options->has_padding_key && i < count; i++)
        if (feature->keys[i] == options->padding_key) rows[i] = NULL;

    if (feature_has_factors(feature))
        feature->table->store->kernels->bag_factors(
            (const void *const *)rows,
            &(struct bags){offsets, feature->bag_count, options->weights, options->combiner},
            factors);
    for (size_t i = 0; factors && !feature_has_factors(feature) && i < count; i++) factors[i] = 1;

    if (count) memcpy(keys, feature->keys, count * sizeof *keys);
    if (!options->has_padding_key) return count;
    for (size_t i = 0; i < count; i++) {
        if (!rows[i]) continue;
        if (factors) factors[kept] = factors[i];
        keys[kept] = keys[i];
        rows[kept++] = rows[i];
    }
    return kept;
}

struct listing_work {
    struct batch *batch;
    struct table_gradients *tables;
};

static embtier_status list_table(void *context, size_t index)
{
    const struct listing_work *work = context;
    struct table_gradients *table = &work->tables[index];
    const struct feature *features = table->features;
    size_t count = table->key_count, dim = features->table->format.dim;
    table->sums = batch_alloc(work->batch, count * sizeof *table->sums);
    if (!table->sums) return fail_memory();
    /* The common case, one packed feature with no bags or padding, uses the caller's arrays in
     * place. */
    if (table->feature_count == 1 && !features->offsets && !features->options.has_padding_key &&
        features->options.row_stride == dim) {
        table->keys = features->keys;
        table->per_key = (struct gradients){.base = features->gradients, .dim = dim};
        return EMBTIER_OK;
    }

    bool factored = false;
    for (size_t f = 0; f < table->feature_count; f++) factored |= feature_has_factors(&features[f]);
    int64_t *keys = batch_alloc(work->batch, count * sizeof *keys);
    const float **rows = batch_alloc(work->batch, count * sizeof *rows);
    float *factors = factored ? batch_alloc(work->batch, count * sizeof *factors) : NULL;
    if (!keys || !rows || (factored && !factors)) return fail_memory();
    count = 0;
    for (size_t f = 0; f < table->feature_count; f++)
        count += list_feature(&features[f], keys + count, rows + count,
                              factors ? factors + count : NULL);
    table->keys = keys;
    table->key_count = count;
    table->per_key = (struct gradients){.rows = rows, .factors = factors, .dim = dim};
    return EMBTIER_OK;
}

embtier_status gradients_list(struct batch *batch, const struct feature *features, size_t count,
                              struct table_gradients *tables_out)
{
    size_t tables = 0;
    for (size_t f = 0; f < count; f += tables_out[tables++].feature_count) {
        tables_out[tables].features = &features[f];
        tables_out[tables].feature_count =
            features_of_table(&features[f], features + count, &tables_out[tables].key_count);
    }
    return pool_run(batch->pool, tables, list_table, &(struct listing_work){batch, tables_out});
}

/* Fails, naming the position and column, if the feature has a gradient for that key that is not
 * finite. */
static embtier_status check_key_gradients(const struct feature *feature, int64_t key)
{
    const int64_t *offsets = feature->offsets;
    for (size_t i = 0, row = 0; i < feature->count; i++) {
        while (offsets && (size_t)offsets[row + 1] <= i) row++;
        if (!offsets) row = i;
        const float *gradient = feature->gradients + row * feature->options.row_stride;
        for (size_t column = 0; feature->keys[i] == key && column < feature->table->format.dim;
             column++)
            if (!isfinite(gradient[column]))
                return fail(
                    EMBTIER_INVALID,
                    "table '%s': the gradient of key %" PRId64
                    " is not finite (%g at %s %zu, column %zu), "
                    "so no row changed; skip this step, or lower the learning rate or loss scale",
                    feature->table->definition.name, key, gradient[column],
                    offsets ? "bag" : "position", row, column);
    }
    return EMBTIER_OK;
}

embtier_status gradients_sum(const struct table_gradients *gradients, struct stripe_batch *stripe,
                             double scale, bool *moderate_out)
{
    const embtier_table *table = stripe->table;
    stripe_batch_dedup(stripe);
    /* A key with a single, unscaled gradient needs no buffer: its sum points at that gradient. */
    size_t buffer_rows = gradients->per_key.factors ? stripe->unique_count : 0;
    for (uint32_t unique = 0; !gradients->per_key.factors && unique < stripe->unique_count;
         unique++)
        buffer_rows += stripe->starts[unique + 1] - stripe->starts[unique] > 1;
    float *sum_buffer = batch_alloc(stripe->table_batch->batch,
                                    buffer_rows * table->format.dim * sizeof *sum_buffer);
    if (!sum_buffer) return fail_memory();
    size_t bad = table->store->kernels->sum(&gradients->per_key, stripe->positions, stripe->starts,
                                            stripe->unique_count, scale, sum_buffer,
                                            gradients->sums + stripe->offset, moderate_out);
    if (bad == stripe->unique_count) return EMBTIER_OK;

    /* Either one of the key's gradients is not finite, or only their sum overflows. */
    int64_t key = table_key(table, stripe->hashes[bad]);
    for (size_t f = 0; f < gradients->feature_count; f++)
        if (check_key_gradients(&gradients->features[f], key) != EMBTIER_OK) return EMBTIER_INVALID;
    return fail(EMBTIER_INVALID,
                "table '%s': the sum of the gradients of key %" PRId64
                "%s is not finite in float32, so no row changed; scale them down",
                table->definition.name, key, scale == 1 ? "" : ", times gradient_scale,");
}

embtier_status fail_overflow(const embtier_table *table, int64_t key)
{
    return fail(EMBTIER_INVALID,
                "table '%s': this step of %s would overflow the row of key %" PRId64
                ", leaving a weight or slot that is not finite, so no row changed; skip this step, "
                "clip the "
                "gradients or lower the learning rate, or upsert the row if it has diverged",
                table->definition.name, optimizer_name(table->definition.optimizer.kind), key);
}

struct norm {
    const struct table_gradients *gradients;
    /* The squared norm of each unique's sum, at its first position. The total is then added in the
     * caller's order, and does not depend on the number of stripes. */
    double *squares;
};

static embtier_status square_sums(struct stripe_batch *stripe)
{
    const struct norm *norm = stripe->table_batch->context;
    const embtier_table *table = stripe->table;
    embtier_status status = gradients_sum(norm->gradients, stripe, 1, &(bool){0});
    double *squares =
        batch_alloc(stripe->table_batch->batch, stripe->unique_count * sizeof *squares);
    if (status != EMBTIER_OK) return status;
    if (!squares) return fail_memory();
    table->store->kernels->squares(row_format(EMBTIER_FLOAT32, table->format.dim),
                                   (const void *const *)norm->gradients->sums + stripe->offset,
                                   stripe->unique_count, squares);
    for (uint32_t unique = 0; unique < stripe->unique_count; unique++)
        norm->squares[stripe->positions[stripe->starts[unique]]] = squares[unique];
    return EMBTIER_OK;
}

embtier_status store_gradient_norm(embtier_store *store, const struct feature *features,
                                   size_t count, double *norm_out)
{
    size_t key_count = 0, table_count = features_count_tables(features, count, &key_count),
           listed = 0;
    struct scratch *scratch = scratch_borrow(&store->scratch);
    struct table_gradients *tables = scratch_alloc(scratch, table_count * sizeof *tables);
    struct norm *norms = scratch_alloc(scratch, table_count * sizeof *norms);
    double *squares = scratch_alloc(scratch, key_count * sizeof *squares), total = 0;
    struct batch batch;
    embtier_status status = batch_begin(&batch, store, scratch, table_count, key_count, false);
    if (status != EMBTIER_OK) goto done;
    status = gradients_list(&batch, features, count, tables);
    if (status != EMBTIER_OK) goto done;

    for (size_t t = 0; t < table_count; listed += tables[t++].key_count) {
        norms[t] = (struct norm){
            &tables[t], memset(squares + listed, 0, tables[t].key_count * sizeof *squares)};
        status = batch_add_table(&batch, (struct table_batch){.table = tables[t].features->table,
                                                              .context = &norms[t],
                                                              .keys = tables[t].keys,
                                                              .count = tables[t].key_count});
        if (status != EMBTIER_OK) goto done;
    }
    batch_sort(&batch, 0);
    status = batch_run(&batch, 0, square_sums);
    if (status != EMBTIER_OK) goto done;

    for (size_t i = 0; i < listed; i++) total += squares[i];
done:
    batch_end(&batch);
    /* A gradient that is not finite is no error here: it makes the norm infinite. */
    *norm_out = status == EMBTIER_OK ? sqrt(total) : INFINITY;
    return status == EMBTIER_INVALID ? EMBTIER_OK : status;
}
