/* Drawing random calls and their arguments. */
#include "driver.h"

#include "arithmetic.h"
#include "compare.h"
#include "scan_check.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FEATURES = 5, SAMPLE_ROWS = 12 };

struct driver_plan driver_default_plan(void)
{
    return (struct driver_plan){
        .odds = {[DRIVER_LOOKUP] = 30,       [DRIVER_CONTAINS] = 6,     [DRIVER_APPLY] = 30,
                 [DRIVER_TRAIN] = 30,        [DRIVER_PREFETCH] = 6,     [DRIVER_UPSERT] = 30,
                 [DRIVER_INSERT] = 10,       [DRIVER_REMOVE] = 12,      [DRIVER_RESTRICT] = 3,
                 [DRIVER_EXPIRE] = 2,        [DRIVER_REMOVE_SMALL] = 2, [DRIVER_SET_STEP] = 2,
                 [DRIVER_WARM_START] = 2,    [DRIVER_SCAN] = 16,        [DRIVER_CREATE] = 12,
                 [DRIVER_DROP] = 1,          [DRIVER_COMMIT] = 10,      [DRIVER_COMPACT] = 2,
                 [DRIVER_REOPEN] = 2,        [DRIVER_ABANDON] = 2,      [DRIVER_TAG] = 5,
                 [DRIVER_KEEP] = 1,          [DRIVER_UNTAG] = 2,        [DRIVER_ROLLBACK] = 5,
                 [DRIVER_CHECK_VERSIONS] = 1},
        .dims = {67, 3, 32},
        .key_range = 6000,
        .max_keys = 1500,
        .min_features = 1,
        .prefix = "table"};
}

struct driver_plan driver_packing_plan(void)
{
    struct driver_plan plan = driver_default_plan();
    plan.odds[DRIVER_LOAD] = 8;
    plan.odds[DRIVER_PACK] = 6;
    return plan;
}

void driver_init(struct driver *driver, struct mirror *mirror, const struct driver_plan *plan,
                 uint64_t seed)
{
    *driver = (struct driver){.mirror = mirror, .plan = *plan, .rng = {seed}, .last = "none"};
}

void driver_stop(struct driver *driver)
{
    scan_check_close(driver->scan);
    driver->scan = NULL;
}

int64_t driver_key(uint64_t number)
{
    static const int64_t special[] = {0, -1, -2, INT64_MIN, INT64_MAX};
    if (number < 5) return special[number];
    if (number % 4 == 0) return (int64_t)number;
    if (number % 4 == 1) return (int64_t)(number << 32); /* These keys have the same low 32 bits. */
    return (int64_t)rng_next(&(struct rng){number});
}

static float *draw_floats(struct rng *rng, size_t count)
{
    float *values = model_allocate(count, sizeof *values);
    rng_fill(rng, values, count);
    return values;
}

/* Draws between 0 and most keys: a run of neighbours, a skewed draw with repeats, or a uniform
 * draw. */
static struct model_feature draw_keys(struct driver *driver, const struct model_table *table,
                                      size_t most)
{
    struct rng *rng = &driver->rng;
    size_t range = driver->plan.key_range;
    size_t count = rng_below(rng, (rng_one_in(rng, 5) && most > 4 ? 4 : most) + 1);
    int64_t *keys = model_allocate(count, sizeof *keys);
    int32_t *short_keys = rng_one_in(rng, 6) ? model_allocate(count, sizeof *short_keys) : NULL;
    uint64_t shape = rng_below(rng, 3);
    uint64_t first = rng_below(rng, range);
    for (size_t i = 0; i < count; i++) {
        uint64_t number = shape == 0 ? (first + i) % range : rng_below(rng, range);
        if (shape == 1) number >>= rng_below(rng, 12);
        keys[i] = driver_key(number);
        if (short_keys)
            keys[i] = short_keys[i] = (int32_t)driver_key(number < 5 ? number : number / 4 * 4);
    }
    struct model_feature feature = model_feature(table->spec.name, keys, count);
    feature.options.int32_keys = short_keys;
    return feature;
}

static void free_feature(const struct model_feature *feature)
{
    const embtier_call_options *options = &feature->options;
    const void *const arrays[] = {feature->keys,    feature->offsets,    feature->gradients,
                                  options->weights, options->int32_keys, options->slots,
                                  options->counts,  options->timestamps};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) free((void *)arrays[i]);
}

/* Some bags are empty, and one may hold all the keys. Some weights are 0, and some bags' weights
 * add up to 0. */
static void draw_bags(struct rng *rng, struct model_feature *feature)
{
    size_t count = feature->key_count;
    size_t longest = rng_one_in(rng, 4) ? 2 * count + 1 : 1 + rng_below(rng, 12);
    size_t most = 2 * count + 2;
    int64_t *offsets = model_allocate(most + 1, sizeof *offsets);
    size_t bags = 0;
    for (size_t at = 0; bags < most && (at < count || rng_one_in(rng, 2));) {
        at += rng_below(rng, longest + 1);
        if (at > count || bags + 1 == most) at = count;
        offsets[++bags] = (int64_t)at;
    }
    feature->offsets = offsets;
    feature->bag_count = bags;
    feature->options.combiner = (embtier_combiner)rng_below(rng, 3);
    if (rng_one_in(rng, 2)) return;
    float *weights = draw_floats(rng, count);
    bool whole = rng_one_in(rng, 4);
    for (size_t i = 0; i < count; i++)
        weights[i] = whole ? (float)rng_below(rng, 4) - 1 : 1 + weights[i] / 2;
    feature->options.weights = weights;
}

/* The options of a step are drawn from step_seed, so that features can agree on them. */
static struct model_feature draw_feature(struct driver *driver, const struct model_table *table,
                                         size_t most, uint64_t step_seed)
{
    struct rng *rng = &driver->rng;
    struct model_feature feature = draw_keys(driver, table, most);
    embtier_call_options *options = &feature.options;
    if (rng_one_in(rng, 4)) options->missing = EMBTIER_MISSING_ZEROS;
    if (rng_one_in(rng, 4)) options->row_stride = table->spec.dim + rng_below(rng, 20);
    options->has_padding_key = rng_one_in(rng, 4);
    int64_t key = feature.key_count ? feature.keys[rng_below(rng, feature.key_count)] : 0;
    if (options->has_padding_key) options->padding_key = key;
    if (is_plain(&table->spec)) return feature;

    double usual_norm = sqrt(table->spec.dim / 3.0);
    if (rng_one_in(rng, 3)) draw_bags(rng, &feature);
    struct rng step = {step_seed};
    if (rng_one_in(&step, 4)) options->lr = (double)rng_below(&step, 4) * 0.03;
    if (rng_one_in(&step, 6)) options->gradient_scale = 0.3;
    if (rng_one_in(&step, 6)) options->clip_value = 0.7;
    if (rng_one_in(&step, 6)) options->clip_norm = usual_norm;
    if (rng_one_in(&step, 6)) options->max_norm = usual_norm / (double)(1 + rng_below(&step, 12));
    return feature;
}

/* Applies random gradients to those of the features whose tables can be trained. */
static embtier_status apply(struct driver *driver, struct model_feature *features, size_t count)
{
    struct mirror *mirror = driver->mirror;
    struct model_feature taken[MAX_FEATURES];
    size_t taken_count = 0;
    embtier_status status = EMBTIER_OK;
    for (struct model_feature *feature = features; feature < features + count; feature++) {
        const struct model_table *table = model_find(mirror->live, feature->name);
        if (is_plain(&table->spec)) continue;
        feature->gradients =
            draw_floats(&driver->rng, model_row_count(feature) * model_stride(table, feature));
        if (feature->offsets && status == EMBTIER_OK && rng_one_in(&driver->rng, 3))
            status = mirror_weight_gradients(mirror, feature);
        if (is_trained(&table->spec)) taken[taken_count++] = *feature;
    }
    if (status == EMBTIER_OK && rng_one_in(&driver->rng, 8))
        status = mirror_gradient_norm(mirror, taken, taken_count);
    return status == EMBTIER_OK ? mirror_apply_many(mirror, taken, taken_count) : status;
}

static embtier_status call_on_features(struct driver *driver, enum driver_call call, size_t first)
{
    struct mirror *mirror = driver->mirror;
    struct rng *rng = &driver->rng;
    struct model_feature features[MAX_FEATURES];
    size_t count = driver->plan.min_features;
    if (rng_one_in(rng, 2)) count += rng_below(rng, MAX_FEATURES - count + 1);
    uint64_t step_seed = rng_next(rng);
    for (size_t f = 0; f < count; f++) {
        size_t table = (first + f) % mirror->live->table_count;
        features[f] = draw_feature(driver, mirror->live->tables[table],
                                   driver->plan.max_keys / (count > 1 ? 2 : 1), step_seed + table);
    }
    embtier_status status = EMBTIER_OK;
    if (call == DRIVER_PREFETCH || (call == DRIVER_TRAIN && rng_one_in(rng, 3)))
        status = mirror_prefetch_many(mirror, features, count);
    if (status == EMBTIER_OK && (call == DRIVER_LOOKUP || call == DRIVER_TRAIN))
        status = mirror_lookup_many(mirror, features, count);
    if (status == EMBTIER_OK && (call == DRIVER_APPLY || call == DRIVER_TRAIN))
        status = apply(driver, features, count);
    for (size_t f = 0; f < count; f++) free_feature(&features[f]);
    return status;
}

/* Draws slots, counts and timestamps. Each of the three is left out independently. */
static void draw_state(struct rng *rng, const struct model_table *table, size_t count,
                       embtier_call_options *options)
{
    if (rng_one_in(rng, 3)) {
        size_t floats = count * table->slot_floats;
        options->slots = draw_floats(rng, floats);
        /* A negative accumulator would give NaNs, whose bits differ between CPUs. */
        for (size_t i = 0; i < floats; i++) options->slots[i] = 0.5F + options->slots[i] / 4;
    }
    if (rng_one_in(rng, 3)) {
        options->counts = model_allocate(count, sizeof *options->counts);
        for (size_t i = 0; i < count; i++) options->counts[i] = (uint32_t)rng_below(rng, 9) - 3;
    }
    if (rng_one_in(rng, 3)) {
        options->timestamps = model_allocate(count, sizeof *options->timestamps);
        for (size_t i = 0; i < count; i++) options->timestamps[i] = rng_below(rng, table->step + 2);
    }
}

static embtier_status call_on_keys(struct driver *driver, enum driver_call call,
                                   const struct model_table *table)
{
    struct mirror *mirror = driver->mirror;
    struct model_feature batch = draw_keys(driver, table, driver->plan.max_keys);
    size_t count = batch.key_count;
    embtier_status status;
    if (call == DRIVER_CONTAINS) {
        status = mirror_contains(mirror, batch.name, batch.keys, count, &batch.options);
    } else if (call == DRIVER_REMOVE) {
        status = mirror_remove(mirror, batch.name, batch.keys, count, &batch.options);
    } else {
        float *rows = draw_floats(&driver->rng, count * table->width);
        draw_state(&driver->rng, table, count, &batch.options);
        status = (call == DRIVER_UPSERT ? mirror_upsert : mirror_insert)(
            mirror, batch.name, batch.keys, count, rows, &batch.options);
        free(rows);
    }
    free_feature(&batch);
    return status;
}

/* Loads a run of consecutive keys, then scattered ones. Either part may be missing. */
static embtier_status load(struct driver *driver, const struct model_table *table)
{
    struct rng *rng = &driver->rng;
    if (!driver->mirror->options.path) return EMBTIER_OK;
    size_t range = driver->plan.key_range;
    size_t run = rng_one_in(rng, 3) ? 0 : rng_below(rng, range);
    size_t count = run + (run && rng_one_in(rng, 2) ? 0 : rng_below(rng, range));
    int64_t *keys = model_allocate(count, sizeof *keys);
    for (size_t i = 0; i < count; i++)
        keys[i] = i < run ? (int64_t)i - 2 : driver_key(rng_below(rng, range));
    struct model_feature batch = model_feature(table->spec.name, keys, count);
    float *rows = draw_floats(rng, count * table->width);
    draw_state(rng, table, count, &batch.options);
    embtier_status status = mirror_load(driver->mirror, batch.name, keys, count, rows,
                                        &batch.options, 1 + rng_below(rng, driver->plan.max_keys));
    free(rows);
    free_feature(&batch);
    return status;
}

/* The pruning limits come from a sample of the rows, so that some rows go and most stay. */
static embtier_status prune(struct driver *driver, enum driver_call call,
                            const struct model_table *table)
{
    struct rng *rng = &driver->rng;
    const char *name = table->spec.name;
    uint64_t oldest = table->step;
    double least_norm = 1e9;
    for (int i = 0; i < SAMPLE_ROWS && table->row_count;) {
        const struct model_row *row = table->rows[rng_below(rng, table->capacity)];
        if (!row) continue;
        if (row->timestamp < oldest) oldest = row->timestamp;
        least_norm = fmin(least_norm, sqrt(dot(row->values, row->values, table->width)));
        i++;
    }
    if (call == DRIVER_RESTRICT)
        return mirror_restrict(driver->mirror, name,
                               table->row_count - rng_below(rng, table->row_count / 4 + 1),
                               (embtier_ranking)rng_below(rng, 2));
    uint64_t age = table->step - oldest;
    if (call == DRIVER_EXPIRE)
        return mirror_expire(driver->mirror, name, age - (age && rng_one_in(rng, 2)));
    if (is_plain(&table->spec)) return EMBTIER_OK;
    return mirror_remove_small(driver->mirror, name, least_norm * 1.000001);
}

/* The new step is usually a little ahead, but may also go back or need more than 32 bits. */
static uint64_t draw_step(struct rng *rng, uint64_t step)
{
    if (rng_one_in(rng, 4)) return step / 2;
    return step + rng_below(rng, rng_one_in(rng, 4) ? (uint64_t)1 << 40 : 4);
}

static embtier_optimizer draw_optimizer(struct rng *rng)
{
    embtier_optimizer_kind kind =
        (embtier_optimizer_kind)rng_below(rng, list_length(EMBTIER_LIST_OPTIMIZERS));
    embtier_optimizer optimizer = model_spec("", 1, kind).optimizer;
    bool first = rng_one_in(rng, 2), second = rng_one_in(rng, 2);
    if (kind != EMBTIER_FTRL && rng_one_in(rng, 3)) optimizer.weight_decay = 0.02;
    if (first && (kind == EMBTIER_SGD || kind == EMBTIER_RMSPROP)) optimizer.momentum = 0.8;
    if (first && (kind == EMBTIER_ADAGRAD || kind == EMBTIER_ROWWISE_ADAGRAD))
        optimizer.initial_accumulator = 0.1;
    if (second && kind == EMBTIER_ADAGRAD) optimizer.lr_decay = 0.01;
    if (first && kind == EMBTIER_FTRL) {
        optimizer.l1 = 0.05;
        optimizer.l2 = 0.02;
        optimizer.l2_shrinkage = 0.03;
        optimizer.beta = 0.04;
    }
    if (second && kind == EMBTIER_FTRL) optimizer.lr_power = 0;
    optimizer.nesterov = kind == EMBTIER_SGD && first && second;
    optimizer.amsgrad = (kind == EMBTIER_ADAM || kind == EMBTIER_ADAMW) && second;
    optimizer.centered = kind == EMBTIER_RMSPROP && second;
    return optimizer;
}

static struct model_spec draw_spec(struct driver *driver, const char *name, uint32_t dim,
                                   embtier_row_type type)
{
    struct rng *rng = &driver->rng;
    struct model_spec spec = model_spec(name, dim, EMBTIER_SGD);
    spec.row_type = type;
    spec.seed = rng_next(rng);
    if (is_trained(&spec)) spec.optimizer = draw_optimizer(rng);
    if (is_trained(&spec) && rng_one_in(rng, 3)) spec.admit_after = 2 + (uint32_t)rng_below(rng, 2);
    spec.initializer.kind =
        is_plain(&spec) ? EMBTIER_CONSTANT : (embtier_initializer_kind)rng_below(rng, 4);
    if (spec.initializer.kind == EMBTIER_CONSTANT)
        spec.initializer.value = is_plain(&spec) ? -3 : 0.3;
    if (spec.initializer.kind >= EMBTIER_NORMAL) spec.initializer.mean = 0.02;
    struct rng bounds = {spec.seed};
    if (rng_one_in(&bounds, 4))
        spec.max_rows = 1 + rng_below(&bounds, driver->plan.key_range / 2 + 1);
    if (is_trained(&spec) && rng_one_in(&bounds, 4)) spec.expire_after = 1 + rng_below(&bounds, 40);
    if (rng_one_in(&bounds, 4)) spec.key_type = EMBTIER_KEY_TEXT;
    return spec;
}

static embtier_status drop(struct driver *driver, const char *name)
{
    bool scanned = strcmp(name, driver->scan_table) == 0;
    embtier_status status = mirror_drop(driver->mirror, name);
    if (status == EMBTIER_OK && scanned) driver_stop(driver);
    return status;
}

static embtier_status warm_start(struct driver *driver, const struct model_table *source)
{
    struct rng *rng = &driver->rng;
    char name[32];
    (void)snprintf(name, sizeof name, "%s copy", driver->plan.prefix);
    bool is_copy = strcmp(source->spec.name, name) == 0;
    embtier_status status =
        model_find(driver->mirror->live, name) ? drop(driver, name) : EMBTIER_OK;
    if (status != EMBTIER_OK || is_copy) return status;

    /* float16 is left out: its range may be too narrow for the trained weights. */
    static const embtier_row_type types[] = {EMBTIER_FLOAT32, EMBTIER_BFLOAT16, EMBTIER_INT8};
    bool same_type = is_plain(&source->spec) || rng_one_in(rng, 2);
    struct model_spec spec =
        draw_spec(driver, name, source->spec.dim,
                  same_type ? source->spec.row_type : types[rng_below(rng, 3)]);
    if (is_trained(&spec) && rng_one_in(rng, 2)) spec.optimizer = source->spec.optimizer;
    spec.key_type = source->spec.key_type;
    embtier_table *table;
    status = embtier_table_open(driver->mirror->store, source->spec.name, &table);
    return status == EMBTIER_OK ? mirror_create_from(driver->mirror, &spec, table, source) : status;
}

embtier_status driver_call_on(struct driver *driver, enum driver_call call, size_t table)
{
    const struct model *live = driver->mirror->live;
    const struct model_table *model = live->tables[table];
    if (call == DRIVER_WARM_START) return warm_start(driver, model);
    if (call == DRIVER_SET_STEP)
        return mirror_set_step(driver->mirror, model->spec.name,
                               draw_step(&driver->rng, model->step));
    embtier_status status = call <= DRIVER_PREFETCH ? call_on_features(driver, call, table)
                            : call <= DRIVER_REMOVE ? call_on_keys(driver, call, model)
                            : call == DRIVER_LOAD   ? load(driver, model)
                                                    : prune(driver, call, model);
    bool wrote = call != DRIVER_LOOKUP && call != DRIVER_PREFETCH && call != DRIVER_CONTAINS;
    if (wrote && driver->scan) scan_check_note(driver->scan, model_find(live, driver->scan_table));
    return status;
}

static embtier_status scan(struct driver *driver)
{
    struct mirror *mirror = driver->mirror;
    embtier_status status = EMBTIER_OK;
    if (!driver->scan) {
        const struct model_table *model =
            mirror->live->tables[rng_below(&driver->rng, mirror->live->table_count)];
        embtier_table *table;
        memcpy(driver->scan_table, model->spec.name, sizeof driver->scan_table);
        status = embtier_table_open(mirror->store, model->spec.name, &table);
        return status == EMBTIER_OK ? scan_check_open(model, table, &driver->scan) : status;
    }
    bool to_the_end = rng_one_in(&driver->rng, 3);
    bool ended = false;
    const char *wrong = NULL;
    do {
        size_t capacity = 1 + rng_below(&driver->rng, driver->plan.max_keys);
        status = scan_check_next(driver->scan, capacity, &ended, &wrong);
    } while (to_the_end && status == EMBTIER_OK && !ended && !wrong);
    if (ended) driver_stop(driver);
    return status == EMBTIER_OK ? mirror_judge(mirror, wrong) : status;
}

/* Creates the first table of the plan that is missing. A recreated table gets new options. */
static embtier_status create(struct driver *driver)
{
    struct rng *rng = &driver->rng;
    const uint32_t *dims = driver->plan.dims;
    for (size_t i = 0; i < sizeof driver->plan.dims / sizeof *dims && dims[i]; i++) {
        char name[32];
        (void)snprintf(name, sizeof name, "%s %zu", driver->plan.prefix, i);
        if (model_find(driver->mirror->live, name)) continue;
        uint64_t types = i == 0               ? 1
                         : rng_one_in(rng, 2) ? EMBTIER_BFLOAT16 + 1
                                              : EMBTIER_FLOAT64 + 1;
        struct model_spec spec =
            draw_spec(driver, name, dims[i], (embtier_row_type)rng_below(rng, types));
        if (i == 0) spec.max_rows = spec.expire_after = 0; /* One table must outgrow the cache. */
        return mirror_create(driver->mirror, &spec);
    }
    return EMBTIER_OK;
}

static embtier_status commit(struct driver *driver)
{
    uint64_t meta[4];
    for (size_t i = 0; i < 4; i++) meta[i] = rng_next(&driver->rng);
    return mirror_commit(driver->mirror, meta, rng_below(&driver->rng, sizeof meta + 1));
}

static embtier_status reopen(struct driver *driver, bool abandon)
{
    embtier_status status = EMBTIER_OK;
    driver_stop(driver);
    if (abandon)
        mirror_abandon(driver->mirror);
    else
        status = mirror_close(driver->mirror);
    return status == EMBTIER_OK ? mirror_open(driver->mirror) : status;
}

/* There are few names, so tags often move one. */
static embtier_status tag(struct driver *driver)
{
    struct rng *rng = &driver->rng;
    const char name[] = {(char)('a' + rng_below(rng, 3)), 0};
    const struct model_version *old = model_find_version(driver->mirror->versions.known, name);
    uint64_t meta = rng_next(rng);
    embtier_tag_options options;
    embtier_tag_options_init(&options, sizeof options);
    options.commit = rng_one_in(rng, 2);
    options.before = options.commit && rng_one_in(rng, 4);
    options.temporary = (!old || old->temporary) && rng_one_in(rng, 2);
    if (rng_one_in(rng, 2)) {
        options.meta = &meta;
        options.meta_bytes = rng_below(rng, sizeof meta + 1);
    }
    return mirror_tag(driver->mirror, name, &options);
}

/* A scan goes on across a rollback, unless that drops its table. */
static embtier_status roll_back(struct driver *driver, const struct model_version *version)
{
    struct mirror *mirror = driver->mirror;
    const char *tables[4];
    size_t count = 0;
    bool some = rng_one_in(&driver->rng, 2);
    for (size_t t = 0; some && t < version->state->table_count && count < 4; t++)
        if (rng_one_in(&driver->rng, 2)) tables[count++] = version->state->tables[t]->spec.name;
    struct model_spec scanned = {0};
    if (driver->scan) scanned = model_find(mirror->live, driver->scan_table)->spec;
    embtier_status status = mirror_rollback(mirror, version->name, count ? tables : NULL, count);
    const struct model_table *now = model_find(mirror->live, driver->scan_table);
    if (!now || !model_same_options(&now->spec, &scanned)) driver_stop(driver);
    if (driver->scan) scan_check_note(driver->scan, now);
    return status;
}

static embtier_status call_on_versions(struct driver *driver, enum driver_call call)
{
    struct mirror *mirror = driver->mirror;
    const struct model_version *version = mirror->versions.known;
    if (!mirror->options.path) return EMBTIER_OK;
    if (call == DRIVER_TAG || !version) return tag(driver);
    while (version->newer && rng_one_in(&driver->rng, 2)) version = version->newer;
    return call == DRIVER_KEEP       ? mirror_keep_version(mirror, version->name)
           : call == DRIVER_UNTAG    ? mirror_untag(mirror, version->name)
           : call == DRIVER_ROLLBACK ? roll_back(driver, version)
                                     : mirror_check_versions(mirror);
}

embtier_status driver_call(struct driver *driver, enum driver_call call)
{
    static const char *const names[DRIVER_CALL_KINDS] = {
        "lookup",  "apply",  "train",    "prefetch", "contains",     "upsert",        "insert",
        "remove",  "load",   "restrict", "expire",   "remove_small", "set_step",      "warm start",
        "scan",    "create", "drop",     "commit",   "compact",      "pack",          "reopen",
        "abandon", "tag",    "keep",     "untag",    "rollback",     "check versions"};
    driver->calls++;
    if (!driver->mirror->store) {
        driver->last = "open";
        return mirror_open(driver->mirror);
    }
    const struct model *live = driver->mirror->live;
    if (live->table_count == 0 && call < DRIVER_TAG) call = DRIVER_CREATE;
    size_t table = live->table_count ? rng_below(&driver->rng, live->table_count) : 0;
    driver->last = names[call];
    switch (call) {
    case DRIVER_SCAN:
        return scan(driver);
    case DRIVER_CREATE:
        return create(driver);
    case DRIVER_DROP:
        return drop(driver, live->tables[table]->spec.name);
    case DRIVER_COMMIT:
        return commit(driver);
    case DRIVER_COMPACT:
        return mirror_compact(driver->mirror);
    case DRIVER_PACK:
        return mirror_pack(driver->mirror);
    case DRIVER_REOPEN:
    case DRIVER_ABANDON:
        return reopen(driver, call == DRIVER_ABANDON);
    default:
        return call >= DRIVER_TAG ? call_on_versions(driver, call)
                                  : driver_call_on(driver, call, table);
    }
}

embtier_status driver_step(struct driver *driver)
{
    const uint32_t *odds = driver->plan.odds;
    uint64_t total = 0;
    for (int call = 0; call < DRIVER_CALL_KINDS; call++) total += odds[call];
    uint64_t draw = rng_below(&driver->rng, total);
    int call = 0;
    while (draw >= odds[call]) draw -= odds[call++];
    return driver_call(driver, (enum driver_call)call);
}
