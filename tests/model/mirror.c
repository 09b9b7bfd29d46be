/* Making each call on a real store and on its model. */
#include "mirror.h"

#include "base/text_key.h"
#include "compare.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static void replace(struct model **place, struct model *model)
{
    model_free(*place);
    *place = model;
}

void mirror_init(struct mirror *mirror, const embtier_store_options *options)
{
    *mirror = (struct mirror){.options = *options, .live = model_new(), .committed = model_new()};
}

void mirror_free(struct mirror *mirror)
{
    mirror_abandon(mirror);
    replace(&mirror->live, NULL);
    replace(&mirror->committed, NULL);
    replace(&mirror->attempted, NULL);
    replace(&mirror->intended, NULL);
    mirror_versions_set(&mirror->versions, NULL);
}

const char *mirror_error(const struct mirror *mirror, embtier_status status)
{
    return status == MIRROR_WRONG ? mirror->wrong : embtier_last_error();
}

embtier_status mirror_judge(struct mirror *mirror, const char *wrong)
{
    mirror->wrong = wrong;
    return wrong ? MIRROR_WRONG : EMBTIER_OK;
}

embtier_status mirror_check(struct mirror *mirror)
{
    return mirror_judge(mirror, model_compare(mirror->live, mirror->store));
}

embtier_status mirror_open(struct mirror *mirror)
{
    embtier_store *store;
    embtier_status status = embtier_open(&mirror->options, &store);
    if (status != EMBTIER_OK) return status;
    mirror->store = store;
    mirror_versions_end_temporary(&mirror->versions);
    if (!mirror->options.path) replace(&mirror->committed, model_new());
    if (mirror->attempted) {
        if (model_compare(mirror->attempted, store)) {
            status = mirror_judge(mirror, model_compare(mirror->committed, store));
            mirror_end_attempt(mirror, false); /* No name moves without the call's commit. */
        } else {
            replace(&mirror->committed, model_clone(mirror->attempted));
        }
        replace(&mirror->attempted, NULL);
    }
    replace(&mirror->live, model_clone(mirror->committed));
    return status;
}

embtier_status mirror_close(struct mirror *mirror)
{
    embtier_status status = embtier_close(mirror->store);
    mirror->store = NULL;
    replace(&mirror->attempted, NULL);
    replace(status == EMBTIER_OK ? &mirror->committed : &mirror->attempted,
            model_clone(mirror->live));
    return status;
}

void mirror_abandon(struct mirror *mirror)
{
    embtier_abandon(mirror->store);
    mirror->store = NULL;
}

embtier_status mirror_create(struct mirror *mirror, const struct model_spec *spec)
{
    embtier_table_options options = model_table_options(spec);
    embtier_table *table;
    embtier_status status = embtier_table_create(mirror->store, spec->name, &options, &table);
    if (status == EMBTIER_OK) model_create(mirror->live, spec);
    return status;
}

embtier_status mirror_create_from(struct mirror *mirror, const struct model_spec *spec,
                                  embtier_table *source, const struct model_table *source_model)
{
    embtier_table_options options = model_table_options(spec);
    embtier_table *table;
    embtier_status status =
        embtier_table_create_from(mirror->store, spec->name, &options, source, &table);
    if (status == EMBTIER_OK) model_create_from(mirror->live, spec, source_model);
    return status;
}

embtier_status mirror_drop(struct mirror *mirror, const char *name)
{
    embtier_status status = embtier_table_drop(mirror->store, name);
    if (status == EMBTIER_OK) model_drop(mirror->live, name);
    return status;
}

/* Returns NULL if there is no such table, so that the call that takes the handle fails. */
static embtier_table *table_of(const struct mirror *mirror, const char *name)
{
    embtier_table *table;
    return embtier_table_open(mirror->store, name, &table) == EMBTIER_OK ? table : NULL;
}

/* An output array starts as junk, which shows any entry that the store skips or wrongly writes. */
static void *junk(size_t count, size_t item_bytes)
{
    return memset(model_allocate(count, item_bytes), 0xaa, count * item_bytes);
}

static const int64_t *keys_unless_int32(const int64_t *keys, const embtier_call_options *options)
{
    return options && options->int32_keys ? NULL : keys;
}

/* Returns a write's options, with the texts of its keys if the table has any. The caller frees
 * their text_offsets. */
static embtier_call_options with_texts(const struct model_table *table, const int64_t *keys,
                                       size_t count, const embtier_call_options *options)
{
    embtier_call_options call = options ? *options : model_feature("", NULL, 0).options;
    if (!table || table->spec.key_type != EMBTIER_KEY_TEXT) return call;
    int64_t *offsets = model_allocate(2 * count + 1, sizeof *offsets);
    char *texts = (char *)(offsets + count + 1);
    for (size_t i = 0; i < count; i++) {
        text_of_key(keys[i], texts + offsets[i]);
        offsets[i + 1] = offsets[i] + 8;
    }
    call.texts = texts;
    call.text_offsets = offsets;
    call.text_count = count;
    return call;
}

/* Returns the model to which a write with this status must be applied, or NULL. */
static struct model *written_model(struct mirror *mirror, embtier_status status)
{
    if (status == EMBTIER_OK) return mirror->live;
    replace(&mirror->intended, status == EMBTIER_IO ? model_clone(mirror->live) : NULL);
    return mirror->intended;
}

static struct model_table *written_table(struct mirror *mirror, const char *name,
                                         embtier_status status)
{
    struct model *model = written_model(mirror, status);
    return model ? model_find(model, name) : NULL;
}

/* A write succeeds even if the pruning at its end fails, and the model's pruning never does. So
 * after a failure this has the store catch up, with an empty write. */
static embtier_status finish_pruning(struct mirror *mirror, const char *name, embtier_status status)
{
    if (status != EMBTIER_OK) return status;
    const struct model_spec *spec = &model_find(mirror->live, name)->spec;
    embtier_stats stats = {0};
    if (spec->max_rows || spec->expire_after)
        embtier_get_stats(mirror->store, &stats, sizeof stats);
    if (stats.pruning_failures == 0) return EMBTIER_OK;
    return embtier_upsert(table_of(mirror, name), NULL, 0, NULL, NULL);
}

static embtier_status judge_count(struct mirror *mirror, embtier_status status, const char *call,
                                  uint64_t actual, uint64_t expected)
{
    if (status != EMBTIER_OK || actual == expected) return status;
    return mirror_judge(
        mirror, model_differs("%s counted %" PRIu64 " keys, not %" PRIu64, call, actual, expected));
}

/* Compares two arrays of count rows of width floats, and frees expected. */
static const char *compare_floats(const char *call, const char *name, const float *actual,
                                  float *expected, size_t count, size_t width)
{
    const char *wrong = NULL;
    bool differs = memcmp(actual, expected, count * width * sizeof *actual) != 0;
    for (size_t i = 0; differs && !wrong; i++)
        if (memcmp(&actual[i], &expected[i], sizeof *actual) != 0)
            wrong = model_differs("table '%s', row %zu of %zu, column %zu: %s gave %.9g, not %.9g",
                                  name, i / width, count, i % width, call, actual[i], expected[i]);
    free(expected);
    return wrong;
}

/* Compares two arrays of found flags, and frees expected. */
static const char *compare_found(const char *name, const int64_t *keys, const uint8_t *actual,
                                 uint8_t *expected, size_t count)
{
    const char *wrong = NULL;
    for (size_t i = 0; i < count && !wrong; i++)
        if (actual[i] != expected[i])
            wrong = model_differs("table '%s', key %" PRId64 " at position %zu: found is %d", name,
                                  keys[i], i, actual[i]);
    free(expected);
    return wrong;
}

static embtier_feature *real_features(const struct mirror *mirror,
                                      const struct model_feature *features, size_t count)
{
    embtier_feature *real = model_allocate(count, sizeof *real);
    for (size_t f = 0; f < count; f++)
        real[f] =
            (embtier_feature){.size = sizeof *real,
                              .table = table_of(mirror, features[f].name),
                              .keys = keys_unless_int32(features[f].keys, &features[f].options),
                              .key_count = features[f].key_count,
                              .offsets = features[f].offsets,
                              .bag_count = features[f].bag_count,
                              .gradients = features[f].gradients,
                              .options = &features[f].options};
    return real;
}

static const char *compare_feature(const struct model_table *model,
                                   const struct model_feature *feature, const embtier_feature *real)
{
    size_t count = model_row_count(feature), stride = model_stride(model, feature);
    float *rows = junk(count, stride * sizeof *rows);
    uint8_t *found = junk(feature->key_count, 1);
    model_lookup_feature(model, feature, rows, found);
    const char *wrong_row = compare_floats(feature->offsets ? "a pooled lookup" : "a lookup",
                                           feature->name, real->rows_out, rows, count, stride);
    const char *wrong = compare_found(feature->name, feature->keys, real->options->found, found,
                                      feature->key_count);
    return wrong ? wrong : wrong_row;
}

embtier_status mirror_lookup_many(struct mirror *mirror, const struct model_feature *features,
                                  size_t count)
{
    embtier_feature *real = real_features(mirror, features, count);
    embtier_call_options *options = model_allocate(count, sizeof *options);
    for (size_t f = 0; f < count; f++) {
        size_t stride = model_stride(model_find(mirror->live, features[f].name), &features[f]);
        options[f] = features[f].options;
        options[f].found = junk(features[f].key_count, 1);
        real[f].options = &options[f];
        real[f].rows_out = junk(model_row_count(&features[f]), stride * sizeof(float));
    }
    embtier_status status =
        count != 1 ? embtier_lookup_many(mirror->store, real, count)
        : real->offsets
            ? embtier_lookup_pooled(real->table, real->keys, real->key_count, real->offsets,
                                    real->bag_count, real->rows_out, options)
            : embtier_lookup(real->table, real->keys, real->key_count, real->rows_out, options);
    for (size_t f = 0; f < count; f++) {
        const struct model_table *model = model_find(mirror->live, features[f].name);
        if (status == EMBTIER_OK)
            status = mirror_judge(mirror, compare_feature(model, &features[f], &real[f]));
        free(options[f].found);
        free(real[f].rows_out);
    }
    free(options);
    free(real);
    return status;
}

embtier_status mirror_apply_many(struct mirror *mirror, const struct model_feature *features,
                                 size_t count)
{
    embtier_feature *real = real_features(mirror, features, count);
    embtier_call_options *options = model_allocate(count, sizeof *options);
    for (size_t f = 0; f < count; f++) {
        options[f] = with_texts(model_find(mirror->live, features[f].name), features[f].keys,
                                features[f].key_count, &features[f].options);
        real[f].options = &options[f];
    }
    embtier_status status =
        count != 1 ? embtier_apply_many(mirror->store, real, count)
        : real->offsets
            ? embtier_apply_pooled(real->table, real->keys, real->key_count, real->offsets,
                                   real->bag_count, real->gradients, real->options)
            : embtier_apply(real->table, real->keys, real->key_count, real->gradients,
                            real->options);
    for (size_t f = 0; f < count; f++) free((void *)options[f].text_offsets);
    free(options);
    struct model *model = written_model(mirror, status);
    if (model && model_apply_many(model, features, count) && status == EMBTIER_OK)
        status = mirror_judge(mirror, "the store took a step that overflows");
    if (status == EMBTIER_INVALID && strstr(embtier_last_error(), "would overflow")) {
        struct model *trial = model_clone(mirror->live);
        if (!model_apply_many(trial, features, count))
            status = mirror_judge(mirror, "the store refused a step that does not overflow");
        model_free(trial);
    }
    for (size_t f = 0; f < count; f++) status = finish_pruning(mirror, features[f].name, status);
    free(real);
    return status;
}

embtier_status mirror_prefetch_many(struct mirror *mirror, const struct model_feature *features,
                                    size_t count)
{
    embtier_feature *real = real_features(mirror, features, count);
    embtier_status status =
        count != 1 ? embtier_prefetch_many(mirror->store, real, count)
                   : embtier_prefetch(real->table, real->keys, real->key_count, real->options);
    free(real);
    return status;
}

embtier_status mirror_gradient_norm(struct mirror *mirror, const struct model_feature *features,
                                    size_t count)
{
    embtier_feature *real = real_features(mirror, features, count);
    double norm = NAN;
    embtier_status status = embtier_gradient_norm(mirror->store, real, count, &norm);
    free(real);
    if (status != EMBTIER_OK) return status;
    /* embtier.h does not fix the order of this sum, so the comparison has a tolerance. */
    double expected = model_gradient_norm(mirror->live, features, count);
    if (fabs(norm - expected) <= 1e-9 * expected) return EMBTIER_OK;
    return mirror_judge(mirror, model_differs("the norm is %.17g, not %.17g", norm, expected));
}

embtier_status mirror_weight_gradients(struct mirror *mirror, const struct model_feature *feature)
{
    size_t count = feature->key_count;
    float *actual = junk(count, sizeof *actual);
    embtier_status status = embtier_weight_gradients(
        table_of(mirror, feature->name), keys_unless_int32(feature->keys, &feature->options), count,
        feature->offsets, feature->bag_count, feature->gradients, actual, &feature->options);
    if (status == EMBTIER_OK) {
        float *expected = junk(count, sizeof *expected);
        model_weight_gradients(model_find(mirror->live, feature->name), feature, expected);
        status = mirror_judge(
            mirror, compare_floats("weight_gradients", feature->name, actual, expected, count, 1));
    }
    free(actual);
    return status;
}

embtier_status mirror_lookup(struct mirror *mirror, const char *name, const int64_t *keys,
                             size_t key_count, embtier_missing missing)
{
    struct model_feature feature = model_feature(name, keys, key_count);
    feature.options.missing = missing;
    return mirror_lookup_many(mirror, &feature, 1);
}

embtier_status mirror_apply(struct mirror *mirror, const char *name, const int64_t *keys,
                            size_t key_count, const float *gradients,
                            const embtier_call_options *options)
{
    struct model_feature feature = model_feature(name, keys, key_count);
    feature.gradients = gradients;
    if (options) feature.options = *options;
    return mirror_apply_many(mirror, &feature, 1);
}

embtier_status mirror_contains(struct mirror *mirror, const char *name, const int64_t *keys,
                               size_t key_count, const embtier_call_options *options)
{
    uint8_t *found = junk(key_count, 1);
    embtier_status status = embtier_contains(
        table_of(mirror, name), keys_unless_int32(keys, options), key_count, found, options);
    if (status == EMBTIER_OK) {
        const struct model_table *model = model_find(mirror->live, name);
        uint8_t *expected = junk(key_count, 1);
        for (size_t i = 0; i < key_count; i++) expected[i] = model_get(model, keys[i]) != NULL;
        status = mirror_judge(mirror, compare_found(name, keys, found, expected, key_count));
    }
    free(found);
    return status;
}

embtier_status mirror_upsert(struct mirror *mirror, const char *name, const int64_t *keys,
                             size_t key_count, const float *rows,
                             const embtier_call_options *options)
{
    embtier_call_options call =
        with_texts(model_find(mirror->live, name), keys, key_count, options);
    embtier_status status = embtier_upsert(table_of(mirror, name), keys_unless_int32(keys, options),
                                           key_count, rows, &call);
    free((void *)call.text_offsets);
    struct model_table *model = written_table(mirror, name, status);
    if (model) model_upsert(model, keys, key_count, rows, options);
    return finish_pruning(mirror, name, status);
}

embtier_status mirror_insert(struct mirror *mirror, const char *name, const int64_t *keys,
                             size_t key_count, const float *rows,
                             const embtier_call_options *options)
{
    embtier_call_options call =
        with_texts(model_find(mirror->live, name), keys, key_count, options);
    uint8_t *found = call.found = junk(key_count, 1);
    size_t inserted = SIZE_MAX;
    embtier_status status = embtier_insert(table_of(mirror, name), keys_unless_int32(keys, options),
                                           key_count, rows, &inserted, &call);
    free((void *)call.text_offsets);
    struct model_table *model = written_table(mirror, name, status);
    if (model) {
        call.found = junk(key_count, 1);
        status = judge_count(mirror, status, "insert", inserted,
                             model_insert(model, keys, key_count, rows, &call));
        const char *wrong = compare_found(name, keys, found, call.found, key_count);
        if (status == EMBTIER_OK) status = mirror_judge(mirror, wrong);
    }
    free(found);
    return finish_pruning(mirror, name, status);
}

struct load {
    const struct model_table *table;
    const int64_t *keys;
    size_t key_count, call_keys;
    const float *rows;
    embtier_call_options options;
};

static embtier_status produce(void *context, embtier_loader *loader)
{
    const struct load *load = context;
    embtier_status status = EMBTIER_OK;
    for (size_t at = 0; at < load->key_count && status == EMBTIER_OK; at += load->call_keys) {
        size_t left = load->key_count - at, count = left < load->call_keys ? left : load->call_keys;
        embtier_call_options options =
            with_texts(load->table, load->keys + at, count, &load->options);
        if (options.int32_keys) options.int32_keys += at;
        if (options.slots) options.slots += at * load->table->slot_floats;
        if (options.counts) options.counts += at;
        if (options.timestamps) options.timestamps += at;
        status = embtier_loader_add(loader, keys_unless_int32(load->keys + at, &options), count,
                                    load->rows + at * load->table->width, &options);
        free((void *)options.text_offsets);
    }
    return status;
}

embtier_status mirror_load(struct mirror *mirror, const char *name, const int64_t *keys,
                           size_t key_count, const float *rows, const embtier_call_options *options,
                           size_t call_keys)
{
    struct load load = {model_find(mirror->live, name),
                        keys,
                        key_count,
                        call_keys,
                        rows,
                        options ? *options : model_feature(name, NULL, 0).options};
    embtier_load_options how;
    embtier_load_options_init(&how, sizeof how);
    how.takes_slots = load.options.slots != NULL;
    how.takes_counts_and_timestamps = load.options.counts || load.options.timestamps;
    how.context = &load;
    how.produce = produce;
    embtier_status status = embtier_load(table_of(mirror, name), &how);
    struct model_table *model = written_table(mirror, name, status);
    if (model) model_load(model, keys, key_count, rows, options);
    return finish_pruning(mirror, name, status);
}

embtier_status mirror_remove(struct mirror *mirror, const char *name, const int64_t *keys,
                             size_t key_count, const embtier_call_options *options)
{
    size_t removed = SIZE_MAX;
    embtier_status status = embtier_remove(table_of(mirror, name), keys_unless_int32(keys, options),
                                           key_count, &removed, options);
    struct model_table *model = written_table(mirror, name, status);
    if (!model) return status;
    return judge_count(mirror, status, "remove", removed, model_remove(model, keys, key_count));
}

embtier_status mirror_restrict(struct mirror *mirror, const char *name, uint64_t rows,
                               embtier_ranking by)
{
    uint64_t removed = UINT64_MAX;
    embtier_status status = embtier_restrict(table_of(mirror, name), rows, by, &removed);
    struct model_table *model = written_table(mirror, name, status);
    if (!model) return status;
    return judge_count(mirror, status, "restrict", removed, model_restrict(model, rows, by));
}

embtier_status mirror_expire(struct mirror *mirror, const char *name, uint64_t older_than)
{
    uint64_t removed = UINT64_MAX;
    embtier_status status = embtier_expire(table_of(mirror, name), older_than, &removed);
    struct model_table *model = written_table(mirror, name, status);
    if (!model) return status;
    return judge_count(mirror, status, "expire", removed, model_expire(model, older_than));
}

embtier_status mirror_remove_small(struct mirror *mirror, const char *name, double min_norm)
{
    uint64_t removed = UINT64_MAX;
    embtier_status status = embtier_remove_small(table_of(mirror, name), min_norm, &removed);
    struct model_table *model = written_table(mirror, name, status);
    if (!model) return status;
    return judge_count(mirror, status, "remove_small", removed,
                       model_remove_small(model, min_norm));
}

embtier_status mirror_set_step(struct mirror *mirror, const char *name, uint64_t step)
{
    embtier_status status = embtier_set_step(table_of(mirror, name), step);
    struct model_table *model = written_table(mirror, name, status);
    if (model) model->step = step;
    return status;
}

uint64_t mirror_commit_number(const struct mirror *mirror)
{
    embtier_stats stats;
    return embtier_get_stats(mirror->store, &stats, sizeof stats) == EMBTIER_OK ? stats.commit : 0;
}

embtier_status mirror_settle(struct mirror *mirror, struct model *state, uint64_t number_before,
                             embtier_status status)
{
    if (status != EMBTIER_OK && mirror_commit_number(mirror) <= number_before) {
        replace(&mirror->attempted, state);
        return status;
    }
    replace(&mirror->attempted, NULL);
    replace(&mirror->committed, state);
    model_set_meta(mirror->live, state->meta, state->meta_bytes);
    return status;
}

embtier_status mirror_commit(struct mirror *mirror, const void *meta, size_t meta_bytes)
{
    struct model *state = model_clone(mirror->live);
    model_set_meta(state, meta, meta_bytes);
    uint64_t before = mirror_commit_number(mirror);
    uint64_t number = 0;
    embtier_status status = mirror_settle(mirror, state, before,
                                          embtier_commit(mirror->store, meta, meta_bytes, &number));
    if (status != EMBTIER_OK || number == before + 1 || (mirror->may_fill_disk && number > before))
        return status;
    return mirror_judge(mirror,
                        model_differs("commit %" PRIu64 " followed %" PRIu64, number, before));
}

embtier_status mirror_compact(struct mirror *mirror)
{
    uint64_t before = mirror_commit_number(mirror);
    embtier_status status = embtier_compact(mirror->store);
    return mirror_settle(mirror, model_clone(mirror->live), before, status);
}

embtier_status mirror_pack(struct mirror *mirror)
{
    uint64_t before = mirror_commit_number(mirror);
    embtier_status status = embtier_pack(mirror->store);
    return mirror_settle(mirror, model_clone(mirror->live), before, status);
}

embtier_status mirror_snapshot(struct mirror *mirror, const char *path)
{
    uint64_t before = mirror_commit_number(mirror);
    embtier_status status = embtier_snapshot(mirror->store, path);
    return mirror_settle(mirror, model_clone(mirror->live), before, status);
}

embtier_status mirror_export_delta(struct mirror *mirror, const char *file, const char *since_path)
{
    uint64_t before = mirror_commit_number(mirror);
    embtier_status status = embtier_export_delta(mirror->store, file, since_path);
    return mirror_settle(mirror, model_clone(mirror->live), before, status);
}
