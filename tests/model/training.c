/* The model's lookups and applies with all their options, written from embtier.h and
 * docs/reference/rows.md.
 */
#include "arithmetic.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

struct model_feature model_feature(const char *name, const int64_t *keys, size_t key_count)
{
    struct model_feature feature = {.name = name, .keys = keys, .key_count = key_count};
    embtier_call_options_init(&feature.options, sizeof feature.options);
    return feature;
}

size_t model_stride(const struct model_table *table, const struct model_feature *feature)
{
    size_t stride = feature->options.row_stride;
    return stride ? stride * (table->width / table->spec.dim) : table->width;
}

size_t model_row_count(const struct model_feature *feature)
{
    return feature->offsets ? feature->bag_count : feature->key_count;
}

static bool is_padding(const struct model_feature *feature, size_t i)
{
    return feature->options.has_padding_key && feature->keys[i] == feature->options.padding_key;
}

static float weight_of(const struct model_feature *feature, size_t i)
{
    return feature->offsets && feature->options.weights ? feature->options.weights[i] : 1;
}

/* A key that is not pooled is a bag of its own. */
struct bag {
    size_t begin, end;
    float divisor;
};

static struct bag bag_of(const struct model_feature *feature, size_t b)
{
    if (!feature->offsets) return (struct bag){b, b + 1, 1};
    struct bag bag = {(size_t)feature->offsets[b], (size_t)feature->offsets[b + 1], 1};
    double sum = 0, squares = 0;
    for (size_t i = bag.begin; i < bag.end; i++) {
        double weight = is_padding(feature, i) ? 0 : weight_of(feature, i);
        sum += weight;
        squares += weight * weight;
    }
    if (feature->options.combiner == EMBTIER_MEAN) bag.divisor = (float)sum;
    if (feature->options.combiner == EMBTIER_SQRTN) bag.divisor = (float)sqrt(squares);
    return bag;
}

/* Returns whether the key is present. */
static bool read_row(const struct model_table *table, const struct model_feature *feature, size_t i,
                     float *row_out)
{
    uint8_t found;
    embtier_call_options options = {.missing = feature->options.missing, .found = &found};
    model_lookup(table, &feature->keys[i], 1, row_out, &options);
    limit_norm(row_out, table->width, (float)feature->options.max_norm);
    return found;
}

void model_lookup_feature(const struct model_table *table, const struct model_feature *feature,
                          float *rows_out, uint8_t *found_out)
{
    size_t width = table->width;
    float *row = model_allocate(width, sizeof *row);
    for (size_t b = 0; b < model_row_count(feature); b++) {
        struct bag bag = bag_of(feature, b);
        float *out = memset(rows_out + b * model_stride(table, feature), 0, width * sizeof *out);
        size_t terms = 0;
        for (size_t i = bag.begin; i < bag.end; i++) {
            bool counts = !is_padding(feature, i);
            found_out[i] = counts && read_row(table, feature, i, feature->offsets ? row : out);
            if (!counts || !feature->offsets || bag.divisor == 0) continue;
            float weight = weight_of(feature, i);
            for (size_t j = 0; j < width; j++)
                out[j] = terms ? out[j] + weight * row[j] : weight * row[j];
            terms++;
        }
        for (size_t j = 0; terms && j < width; j++) out[j] /= bag.divisor;
    }
    free(row);
}

void model_weight_gradients(const struct model_table *table, const struct model_feature *feature,
                            float *gradients_out)
{
    float *row = model_allocate(table->width, sizeof *row);
    embtier_combiner combiner = feature->options.combiner;
    memset(gradients_out, 0, feature->key_count * sizeof *gradients_out);
    for (size_t b = 0; b < feature->bag_count; b++) {
        struct bag bag = bag_of(feature, b);
        const float *gradient = feature->gradients + b * model_stride(table, feature);
        double sum = 0, divisor = bag.divisor;
        if (divisor == 0) continue;
        for (size_t i = bag.begin; i < bag.end; i++) {
            if (is_padding(feature, i)) continue;
            read_row(table, feature, i, row);
            gradients_out[i] = (float)dot(row, gradient, table->width);
            sum += (double)weight_of(feature, i) * gradients_out[i];
        }
        for (size_t i = bag.begin; i < bag.end && combiner != EMBTIER_SUM; i++) {
            double share = combiner == EMBTIER_MEAN ? 1 : weight_of(feature, i) / divisor;
            if (!is_padding(feature, i))
                gradients_out[i] = (float)((gradients_out[i] - share * (sum / divisor)) / divisor);
        }
    }
    free(row);
}

static void add_gradients(struct model_table *sums, const struct model_feature *feature)
{
    for (size_t b = 0; b < model_row_count(feature); b++) {
        struct bag bag = bag_of(feature, b);
        const float *gradient = feature->gradients + b * model_stride(sums, feature);
        for (size_t i = bag.begin; i < bag.end; i++) {
            if (is_padding(feature, i)) continue;
            float factor = bag.divisor == 0 ? 0 : weight_of(feature, i) / bag.divisor;
            /* The row may be changed in place, since no clone shares it. */
            struct model_row *sum = (struct model_row *)model_get(sums, feature->keys[i]);
            bool first = !sum;
            if (first) model_put(sums, sum = model_new_row(sums, feature->keys[i]));
            for (size_t j = 0; j < sums->width; j++)
                sum->values[j] =
                    first ? factor * gradient[j] : sum->values[j] + factor * gradient[j];
        }
    }
}

/* Returns a model of one table, whose rows are the summed gradients of the features that name the
 * given table. *options_out is NULL if no feature names it. */
static struct model *sum_gradients(const struct model_table *table,
                                   const struct model_feature *features, size_t count,
                                   const embtier_call_options **options_out)
{
    struct model *sums = model_new();
    model_create(sums, &(struct model_spec){.dim = table->spec.dim});
    *options_out = NULL;
    for (size_t f = 0; f < count; f++) {
        if (strcmp(features[f].name, table->spec.name) != 0) continue;
        add_gradients(sums->tables[0], &features[f]);
        *options_out = &features[f].options;
    }
    return sums;
}

/* Returns the row that an apply starts from, or NULL if the key is only counted. */
static struct model_row *admit(struct model_table *table, int64_t key)
{
    const struct model_row *old = model_get(table, key);
    const struct model_row *counted = old || !table->waiting ? old : model_get(table->waiting, key);
    uint32_t count = counted ? counted->count + (counted->count < UINT32_MAX) : 1;
    bool waits = !old && count < table->spec.admit_after;
    struct model_row *row = model_new_row(waits ? table->waiting : table, key);
    row->count = count;
    row->timestamp = table->step;
    if (waits) {
        model_put(table->waiting, row);
        return NULL;
    }
    if (old)
        memcpy(row->values, old->values, (table->width + table->slot_floats) * sizeof(float));
    else
        initial_weights(&table->spec, key, row->values);
    return row;
}

static bool take_step(struct model_table *table, const struct model_feature *features, size_t count)
{
    const struct model_spec *spec = &table->spec;
    const embtier_call_options *options;
    struct model *sums = sum_gradients(table, features, count, &options);
    table->step += options != NULL;
    size_t floats = spec->dim + table->slot_floats;
    float *before = model_allocate(floats, sizeof *before);
    bool overflows = false;
    for (size_t i = 0; options && i < sums->tables[0]->capacity; i++) {
        struct model_row *sum = sums->tables[0]->rows[i];
        struct model_row *row = sum ? admit(table, sum->key) : NULL;
        if (!row) continue;
        float scale = (float)options->gradient_scale, most = (float)options->clip_value;
        for (size_t j = 0; j < spec->dim; j++) {
            float scaled = sum->values[j] * scale;
            sum->values[j] = scaled > most ? most : scaled < -most ? -most : scaled;
        }
        limit_norm(sum->values, spec->dim, options->clip_norm);
        limit_norm(row->values, spec->dim, (float)options->max_norm);
        memcpy(before, row->values, floats * sizeof *before);
        optimize(spec, options->lr == EMBTIER_TABLE_LR ? spec->optimizer.lr : options->lr,
                 table->step, sum->values, row->values);
        for (size_t j = 0; j < floats; j++)
            overflows |= isfinite(before[j]) && !isfinite(row->values[j]);
        round_stochastically(spec, row->key, table->step, row->values);
        model_put(table, row);
    }
    if (options) model_enforce_bounds(table, true);
    free(before);
    model_free(sums);
    return overflows;
}

bool model_apply(struct model_table *table, const int64_t *keys, size_t key_count,
                 const float *gradients, const embtier_call_options *options)
{
    struct model_feature feature = model_feature(table->spec.name, keys, key_count);
    feature.gradients = gradients;
    if (options) feature.options = *options;
    return take_step(table, &feature, 1);
}

bool model_apply_many(struct model *model, const struct model_feature *features, size_t count)
{
    bool overflows = false;
    for (size_t t = 0; t < model->table_count; t++)
        overflows |= take_step(model->tables[t], features, count);
    return overflows;
}

double model_gradient_norm(const struct model *model, const struct model_feature *features,
                           size_t count)
{
    double squares = 0;
    for (size_t t = 0; t < model->table_count; t++) {
        const embtier_call_options *options;
        struct model *sums = sum_gradients(model->tables[t], features, count, &options);
        for (size_t i = 0; i < sums->tables[0]->capacity; i++) {
            const struct model_row *sum = sums->tables[0]->rows[i];
            if (sum) squares += dot(sum->values, sum->values, sums->tables[0]->width);
        }
        model_free(sums);
    }
    return sqrt(squares);
}
