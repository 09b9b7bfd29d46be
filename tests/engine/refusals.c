/* A training call with a bad argument is refused with a message that names it, and changes no row
 * of any table. */
#include "rig.h"

#include <float.h>
#include <math.h>

RIG_SUITE(refusals);

enum { DIM = 5, KEYS = 40, BAG_KEYS = 4, BAGS = KEYS / BAG_KEYS };

#define REFUSES(call, name) REFUSED(embtier_##call, EMBTIER_INVALID, name)

/* Half of the keys have rows. In "counted", the other half are one apply short of admission. */
static void start(void)
{
    struct model_spec spec = model_spec("counted", DIM, EMBTIER_ADAM);
    spec.admit_after = 2;
    rig_start(NULL);
    rig_create_as(&spec);
    rig_create("t", DIM, EMBTIER_ADAGRAD);
    rig_apply("counted", keys_run(0, KEYS));
    rig_apply("counted", keys_run(0, KEYS / 2));
    rig_apply("t", keys_run(0, KEYS / 2));
}

static struct model_feature bags(void)
{
    return rig_feature("t", keys_run(0, KEYS), BAG_KEYS);
}

/* The bad feature must be refused by itself, and also after a valid feature of another table. */
static void require_refused(struct model_feature bad, const char *words, bool by_lookup_too)
{
    static float rows[KEYS * DIM];
    const struct model_feature features[] = {rig_feature("counted", keys_run(0, KEYS), 0), bad};
    rig_case("%s", words);
    REFUSED(mirror_apply_many(&rig, &bad, 1), EMBTIER_INVALID, words);
    REFUSED(mirror_apply_many(&rig, features, 2), EMBTIER_INVALID, words);
    if (by_lookup_too)
        REFUSES(lookup_pooled(rig_table(bad.name), bad.keys, bad.key_count, bad.offsets,
                              bad.bag_count, rows, &bad.options),
                words);
    rig_check();
}

Test(refusals, bad_offsets)
{
    const struct {
        size_t at;
        int64_t value;
    } cases[] = {{0, 1},  {0, -1},       {BAGS, KEYS - 1}, {BAGS, KEYS + 1}, {3, 2},
                 {3, -5}, {3, KEYS + 1}, {3, INT64_MAX},   {3, INT64_MIN}};
    start();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct model_feature feature = bags();
        ((int64_t *)feature.offsets)[cases[i].at] = cases[i].value;
        require_refused(feature, "offsets", true);
    }
    struct model_feature feature = bags();
    REFUSES(apply_pooled(rig_table("t"), feature.keys, KEYS, NULL, BAGS, feature.gradients, NULL),
            "offsets");
    feature.bag_count = 0;
    require_refused(feature, "offsets", true);
}

Test(refusals, gradients_and_weights_that_are_not_finite)
{
    const float values[] = {NAN, INFINITY, -INFINITY};
    start();
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        struct model_feature feature = bags();
        ((float *)feature.gradients)[(BAGS * DIM - 1) * i / 2] = values[i];
        require_refused(feature, "finite", false);
        feature = bags();
        float *weights = rig_random_floats(KEYS);
        weights[(KEYS - 1) * i / 2] = values[i];
        feature.options.weights = weights;
        require_refused(feature, "weights[", false);
    }
    /* Each factor is finite, and the product is not. */
    struct model_feature feature = bags();
    ((float *)feature.gradients)[0] = 1e30F;
    feature.options.gradient_scale = 1e30;
    require_refused(feature, "finite", false);
    feature.options.gradient_scale = 1;
    feature.options.weights = (float[KEYS]){1e30F};
    require_refused(feature, "finite", false);

    /* A NaN gradient is refused even for a key that would only be counted. */
    feature = rig_feature("counted", keys_run(1000, 1), 0);
    ((float *)feature.gradients)[0] = NAN;
    require_refused(feature, "finite", false);
}

Test(refusals, sizes_and_strides_that_overflow)
{
    const uint64_t strides[] = {DIM - 1, (uint64_t)1 << 62, UINT64_MAX};
    const size_t counts[] = {(size_t)EMBTIER_MAX_CALL_KEYS + 1, (size_t)1 << 61, SIZE_MAX};
    start();
    for (size_t i = 0; i < 3; i++) {
        struct model_feature feature = bags();
        feature.options.row_stride = strides[i];
        require_refused(feature, "row_stride", true);
        feature = bags();
        feature.bag_count = counts[i];
        require_refused(feature, "bag_count", true);
        feature = bags();
        feature.key_count = counts[i];
        require_refused(feature, "key_count", true);
        REFUSES(prefetch(rig_table("t"), feature.keys, counts[i], NULL), "key_count");
        REFUSES(apply_many(rig.store, &(embtier_feature){0}, counts[i]), "feature_count");
    }
    REFUSED(mirror_set_step(&rig, "t", (uint64_t)1 << 56), EMBTIER_INVALID, "step");
    OK(mirror_set_step(&rig, "t", ((uint64_t)1 << 56) - 1));
    const struct model_feature both[] = {rig_feature("counted", keys_run(0, KEYS), 0), bags()};
    REFUSED(mirror_apply_many(&rig, both, 2), EMBTIER_FULL, "step");
    rig_check();
}

Test(refusals, options_out_of_range)
{
    struct model_feature bad[7];
    start();
    for (size_t i = 0; i < COUNT_OF(bad); i++) bad[i] = bags();
    bad[0].options.combiner = (embtier_combiner)3;
    bad[1].options.max_norm = -1;
    bad[2].options.max_norm = NAN;
    bad[3].options.gradient_scale = NAN;
    bad[4].options.clip_value = -1;
    bad[5].options.clip_norm = NAN;
    bad[6] = rig_feature("t", keys_run(0, KEYS), 0);
    bad[6].options.weights = rig_random_floats(KEYS);
    const char *const names[] = {"combiner",   "max_norm",  "max_norm", "gradient_scale",
                                 "clip_value", "clip_norm", "weights"};
    for (size_t i = 0; i < COUNT_OF(bad); i++) require_refused(bad[i], names[i], i < 3);
    embtier_call_options options = {.size = sizeof options};
    REFUSED(embtier_lookup(rig_table("t"), NULL, 0, NULL, &options), EMBTIER_INVALID, "_init");
    options = call_options();
    options.lr = NAN;
    REFUSED(embtier_apply(rig_table("t"), NULL, 0, NULL, &options), EMBTIER_INVALID, "lr is");
    options = call_options();
    options.row_stride = 100;
    REFUSED(embtier_upsert(rig_table("t"), NULL, 0, NULL, &options), EMBTIER_INVALID, "row_stride");
    REFUSED(mirror_restrict(&rig, "t", 0, (embtier_ranking)2), EMBTIER_INVALID, "ranking");
    REFUSED(mirror_remove_small(&rig, "t", NAN), EMBTIER_INVALID, "min_norm");
    rig_check();
}

Test(refusals, features_that_disagree_or_belong_elsewhere)
{
    const char *const names[] = {"lr", "gradient_scale", "clip_value", "clip_norm", "max_norm"};
    start();
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct model_feature features[] = {bags(), rig_feature("counted", keys_run(0, KEYS), 0),
                                           bags()};
        embtier_call_options *options = &features[2].options;
        *(double *[]){&options->lr, &options->gradient_scale, &options->clip_value,
                      &options->clip_norm, &options->max_norm}[i] = 0.5;
        REFUSED(mirror_apply_many(&rig, features, 3), EMBTIER_INVALID, names[i]);
    }
    embtier_store *other = open_writer("other");
    embtier_feature features[] = {{.size = sizeof *features, .table = rig_table("counted")},
                                  {.size = sizeof *features, .table = rig_table("t")}};
    REFUSES(apply_many(other, features, 2), "another store");
    OK(embtier_close(other));
    OK(mirror_drop(&rig, "t"));
    REFUSED(embtier_apply_many(rig.store, features, 2), EMBTIER_NOT_FOUND, "'t'");
    features[1].table = NULL;
    REFUSES(apply_many(rig.store, features, 2), "table");
    rig_check();
}

Test(refusals, what_a_row_type_cannot_do)
{
    const char *const names[] = {"int8", "int32", "int64", "float64"};
    start();
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct model_spec spec = model_spec("typed", DIM, EMBTIER_ADAM);
        spec.row_type = (embtier_row_type)(EMBTIER_INT8 + i);
        spec.initializer.kind = EMBTIER_CONSTANT;
        REFUSED(mirror_create(&rig, &spec), EMBTIER_INVALID, names[i]);
        spec.optimizer = model_spec("", DIM, EMBTIER_SGD).optimizer;
        spec.dim = EMBTIER_MAX_DIM + 1;
        REFUSED(mirror_create(&rig, &spec), EMBTIER_INVALID, "dim");
        spec.dim = DIM;
        rig_create_as(&spec);
        rig_upsert("typed", keys_run(0, KEYS));
        require_refused(rig_feature("typed", keys_run(0, KEYS), 0), names[i], false);
        require_refused(rig_feature("typed", keys_run(0, KEYS), BAG_KEYS), names[i], i > 0);
        if (i > 0) REFUSED(mirror_remove_small(&rig, "typed", 1), EMBTIER_INVALID, names[i]);
        OK(mirror_drop(&rig, "typed"));
    }
}

Test(refusals, values_that_a_narrow_type_cannot_hold)
{
    const float values[] = {65520, FLT_MAX, NAN};
    const int64_t keys[] = {1, 2, 4242};
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        struct model_spec spec = model_spec("t", 1, EMBTIER_SGD);
        spec.row_type = (embtier_row_type)(EMBTIER_FLOAT16 + i);
        rig_start(NULL);
        rig_create_as(&spec);
        OK(mirror_upsert(&rig, "t", keys, 1, &(float){1}, NULL));
        const float rows[] = {2, 3, values[i]};
        REFUSED(mirror_upsert(&rig, "t", keys, 3, rows, NULL), EMBTIER_INVALID, "4242");
        REFUSED(mirror_insert(&rig, "t", keys, 3, rows, NULL), EMBTIER_INVALID, "4242");
        rig_check();
    }
}

Test(refusals, a_step_on_many_tables_that_does_not_fit_memory_is_taken_on_none)
{
    embtier_store_options options = rig_options();
    options.path = NULL;
    rig_start(&options);
    struct model_spec spec = model_spec("counted", DIM, EMBTIER_SGD);
    spec.admit_after = 2;
    rig_create_as(&spec);
    rig_create("wide", 256, EMBTIER_SGD);
    rig_apply("counted", keys_run(0, KEYS / 2));
    const struct model_feature features[] = {rig_feature("counted", keys_run(0, KEYS), 0),
                                             rig_feature("wide", keys_run(0, 2000), 100)};
    REFUSED(mirror_apply_many(&rig, features, 2), EMBTIER_FULL, "dram");
    rig_check();
    rig_apply("wide", keys_run(0, 700)); /* The refused call has freed the memory that it took. */
}
