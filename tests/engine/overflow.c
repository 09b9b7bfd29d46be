/* A step that would overflow a weight or a slot is refused, and no other step is. The mirror checks
 * each verdict against the model's. With WITH_GPU_TIER, the same tests run on a store that has a
 * GPU tier. */
#ifdef WITH_GPU_TIER
#include "gpu/device_arrays.h"
#else
#include "rig.h"
#endif
#include "model/arithmetic.h"

#include <float.h>
#include <math.h>

RIG_SUITE(overflow);

enum { DIM = 19, ROWS = 6, MOST_SLOTS = 3 };

/* Opens a store on the SIMD path variant. Returns false if this CPU lacks that path. */
static bool start(int variant)
{
#ifdef WITH_GPU_TIER
    embtier_store_options options = gpu_options();
    if (variant != EMBTIER_SIMD_AUTO) return false;
#else
    embtier_store_options options = rig_options();
    options.simd_path = (embtier_simd_path)variant;
    options.path = NULL;
    if (try_open(&options) == EMBTIER_UNSUPPORTED) return false;
    options.path = rig_options().path;
#endif
    rig_start(&options);
    return true;
}

/* Takes a step on the first rows of "t". Every gradient is 0 except the last value of the last
 * row. */
static embtier_status step(float gradient, const embtier_call_options *options)
{
    float gradients[ROWS * DIM] = {[ROWS * DIM - 1] = gradient};
    return mirror_apply(&rig, "t", keys_run(0, ROWS).at, ROWS, gradients, options);
}

#define OVERFLOWS(call) REFUSED(call, EMBTIER_INVALID, "would overflow the row of key")

/* Sets every weight and every slot of the rows of "t", and brings the rows into the first tier. */
static void plant(float weight, float slot)
{
    float weights[ROWS * DIM], slots[ROWS * DIM * MOST_SLOTS];
    for (size_t i = 0; i < COUNT_OF(weights); i++) weights[i] = weight;
    for (size_t i = 0; i < COUNT_OF(slots); i++) slots[i] = slot;
    embtier_call_options options = call_options();
    options.slots = slots;
    OK(mirror_upsert(&rig, "t", keys_run(0, ROWS).at, ROWS, weights, &options));
    rig_lookup("t", keys_run(0, ROWS));
}

Test(overflow, a_gradient_whose_square_overflows_is_refused_wherever_the_row_is)
{
    start(EMBTIER_SIMD_AUTO);
    for (unsigned kind = 0; kind < list_length(EMBTIER_LIST_OPTIMIZERS); kind++) {
        struct model_spec spec = model_spec("t", DIM, (embtier_optimizer_kind)kind);
        if (slot_floats_of(&spec) == 0) continue; /* An optimizer with no slots sums no squares. */
        rig_case("optimizer %u", kind);
        rig_create("t", DIM, (embtier_optimizer_kind)kind);
        OVERFLOWS(step(1e21F, NULL)); /* The row is absent. */
        OK(step(1, NULL));
        rig_lookup("t", keys_run(0, ROWS));
        OVERFLOWS(step(-1e21F, NULL)); /* The row is cached. */
        rig_reopen();
        OVERFLOWS(step(1e21F, NULL)); /* The row is on the SSD. */
        OK(step(1, NULL));
        rig_check();
        OK(mirror_drop(&rig, "t"));
    }
}

Test(overflow, a_refusal_changes_no_table_of_the_call)
{
    enum { KEYS = 1500 };
    start(EMBTIER_SIMD_AUTO);
    rig_create("before", DIM, EMBTIER_SGD);
    rig_create("t", DIM, EMBTIER_ADAM);
    rig_create("after", DIM, EMBTIER_ADAGRAD);
    struct model_feature features[] = {rig_feature("before", keys_run(0, KEYS), 0),
                                       rig_feature("t", keys_run(0, KEYS), 0),
                                       rig_feature("after", keys_run(0, KEYS), 3)};
    for (size_t f = 0; f < COUNT_OF(features); f++) {
        rig_apply(features[f].name, keys_run(0, KEYS / 2));
        rig_lookup(features[f].name, keys_run(0, KEYS / 2));
    }
    for (size_t row = 0; row < KEYS; row += KEYS - 1) {
        float *gradient = (float *)features[1].gradients + row * DIM;
        *gradient = 1e21F;
        OVERFLOWS(mirror_apply_many(&rig, features, COUNT_OF(features)));
        rig_check();
        *gradient = 1;
    }
    OK(mirror_apply_many(&rig, features, COUNT_OF(features)));
    rig_reopen();
    rig_check();
}

Test(overflow, the_gradient_is_judged_after_weights_scale_and_clipping)
{
    start(EMBTIER_SIMD_AUTO);
    rig_create("t", DIM, EMBTIER_ADAGRAD);
    plant(1, 0);
    embtier_call_options scaled = call_options(), by_value = scaled, by_norm = scaled;
    scaled.gradient_scale = 1e21;
    OVERFLOWS(step(1, &scaled));
    scaled.gradient_scale = 1e-21;
    by_value.clip_value = by_norm.clip_norm = 5;
    OK(step(1e21F, &scaled));
    OK(step(1e21F, &by_value));
    OK(step(1e21F, &by_norm));
    struct model_feature bags = rig_feature("t", keys_run(0, 2), 2);
    bags.options.combiner = EMBTIER_SUM;
    bags.options.weights = (float[]){1, 1e25F};
    OVERFLOWS(mirror_apply_many(&rig, &bags, 1));
    rig_check();
}

Test(overflow, a_sum_that_grows_is_refused_at_the_step_that_would_overflow_it)
{
    start(EMBTIER_SIMD_AUTO);
    rig_create("t", DIM, EMBTIER_ADAGRAD);
    plant(1, 0);
    for (int i = 0; i < 3; i++) OK(step(1e19F, NULL));
    OVERFLOWS(step(1e19F, NULL));
    OK(step(1, NULL));
    rig_check();
}

/* Every gradient after the first is 0, so only the row's own state can predict the overflow. */
Test(overflow, a_row_that_diverges_by_itself_stops_at_its_last_finite_step)
{
    for (int variant = 0; variant <= EMBTIER_SIMD_NEON; variant++) {
        if (!start(variant)) continue;
        for (int cause = 0; cause < 2; cause++) {
            rig_case("variant %d, cause %d", variant, cause);
            struct model_spec spec = model_spec("t", DIM, EMBTIER_SGD);
            *(cause ? &spec.optimizer.momentum : &spec.optimizer.weight_decay) = 1e4;
            rig_create_as(&spec);
            plant((float)!cause, 0);
            OK(step(1, NULL));
            for (int i = 0; i < (cause ? 9 : 11); i++) OK(step(0, NULL));
            OVERFLOWS(step(0, NULL));
            rig_check();
            OK(mirror_drop(&rig, "t"));
        }
    }
}

Test(overflow, a_rate_that_overflows_a_weight_is_refused)
{
    start(EMBTIER_SIMD_AUTO);
    rig_create("t", DIM, EMBTIER_SGD);
    plant(1, 0);
    embtier_call_options options = call_options();
    options.lr = 1e38;
    OK(step(3, &options));
    OVERFLOWS(step(3, &options));
    OK(step(-3, &options));
    rig_check();
}

Test(overflow, a_row_that_was_given_huge_or_negative_slots_is_judged_too)
{
    start(EMBTIER_SIMD_AUTO);
    struct model_spec spec = model_spec("t", DIM, EMBTIER_SGD);
    spec.optimizer.momentum = 0.9;
    rig_create_as(&spec);
    plant(-FLT_MAX, FLT_MAX);
    OVERFLOWS(step(0, NULL));
    OK(mirror_drop(&rig, "t"));
    rig_create("t", DIM, EMBTIER_ADAGRAD);
    plant(1, -1);
    OVERFLOWS(step(0, NULL));
    rig_reopen();
    OVERFLOWS(step(0, NULL));
    rig_lookup("t", keys_run(0, ROWS));
    OVERFLOWS(step(0, NULL));
    /* A slot that is infinite already does not stop the other rows of a call. */
    plant(1, INFINITY);
    OK(step(1, NULL));
    rig_check();
}

Test(overflow, a_new_row_of_huge_initial_values_is_judged_too)
{
    start(EMBTIER_SIMD_AUTO);
    struct model_spec spec = model_spec("t", DIM, EMBTIER_ADAGRAD);
    spec.optimizer.weight_decay = 1;
    spec.initializer.high = 1e30;
    rig_create_as(&spec);
    OVERFLOWS(step(0, NULL));
    rig_check();
}

#ifndef WITH_GPU_TIER
Test(overflow, a_row_that_pmem_kept_through_a_restart_is_judged_too)
{
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_LIBPMEM, MIB, 4 * MIB);
    rig_start(&options);
    rig_create("t", DIM, EMBTIER_ADAGRAD);
    plant(1, -1);
    rig_reopen();
    COMPARE(tier_of(rig.store, EMBTIER_TIER_PMEM).rows, ==, ROWS);
    OVERFLOWS(step(0, NULL));
}
#endif

/* ---- Random sizes ---- */

/* Draws a magnitude that matters: an ordinary one, one near the 2^48 up to which the kernels assume
 * no overflow, one whose square nearly overflows, or float32's limit. */
static float random_size(struct rng *rng)
{
    static const float sizes[] = {0,       1e-44F,  1e-22F,  1e-3F, 0.5F,  1,     30,     1e6F,
                                  0x1p48F, 0x1p48F, 0x1p49F, 1e19F, 2e19F, 1e30F, FLT_MAX};
    return sizes[rng_below(rng, COUNT_OF(sizes))];
}

static void fill(struct rng *rng, float *values, size_t count, bool either_sign)
{
    float size = random_size(rng);
    for (size_t i = 0; i < count; i++)
        values[i] = rng_below(rng, 4) == 0 ? 0 : either_sign && rng_below(rng, 2) ? 0 - size : size;
}

static double random_option(struct rng *rng, double usual)
{
    return rng_below(rng, 3) ? usual : random_size(rng);
}

static struct model_spec random_spec(struct rng *rng, embtier_optimizer_kind kind)
{
    struct model_spec spec = model_spec("t", 1 + rng_below(rng, DIM), kind);
    embtier_optimizer *o = &spec.optimizer;
    if (rng_below(rng, 3) == 0) spec.row_type = EMBTIER_BFLOAT16;
    if (kind != EMBTIER_FTRL) o->weight_decay = random_option(rng, 0);
    if (o->eps != 0) o->eps = rng_below(rng, 3) ? o->eps : rng_below(rng, 2) * 1e-44;
    if (kind == EMBTIER_SGD || kind == EMBTIER_RMSPROP) o->momentum = random_option(rng, 0);
    o->nesterov = kind == EMBTIER_SGD && o->momentum != 0 && rng_below(rng, 2);
    o->centered = kind == EMBTIER_RMSPROP && rng_below(rng, 2);
    o->amsgrad = o->beta2 != 0 && rng_below(rng, 2);
    if (kind == EMBTIER_FTRL && rng_below(rng, 2)) o->lr_power = 0;
    return spec;
}

static void upsert_randomly(struct rng *rng, const struct model_spec *spec, const int64_t *key)
{
    float weights[DIM], slots[DIM * MOST_SLOTS];
    fill(rng, weights, DIM, true);
    for (size_t i = 0; i < DIM; i++) weights[i] *= spec->row_type == EMBTIER_FLOAT32 ? 1 : 0.5F;
    for (size_t slot = 0; slot < MOST_SLOTS; slot++)
        fill(rng, slots + slot * spec->dim, spec->dim, rng_below(rng, 6) == 0);
    embtier_call_options options = call_options();
    options.slots = slots;
    OK(mirror_upsert(&rig, "t", key, 1, weights, &options));
}

Test(overflow, random_sizes_get_the_verdicts_of_the_model)
{
    enum { STEPS = 8 };
    int kinds = (int)list_length(EMBTIER_LIST_OPTIMIZERS), tables = 40 * kinds;
    for (int variant = 0; variant <= EMBTIER_SIMD_NEON; variant++) {
        if (!start(variant)) continue;
        struct rng rng = {rig_seed(70 + variant)};
        int verdicts[2] = {0};
        for (int t = 0; t < rig_length(tables); t++) {
            rig_case("variant %d, table %d", variant, t);
            struct model_spec spec = random_spec(&rng, t % kinds);
            rig_create_as(&spec);
            struct keys keys = keys_run(0, 1);
            for (int s = 0; s < STEPS; s++) {
                if (rng_below(&rng, 3) == 0) upsert_randomly(&rng, &spec, keys.at);
                rig_lookup("t", keys);
                float gradient[DIM];
                fill(&rng, gradient, DIM, true);
                embtier_call_options options = call_options();
                options.lr = random_option(&rng, 0.1);
                if (rng_below(&rng, 8) == 0) options.clip_norm = 1e10;
                embtier_status status = mirror_apply(&rig, "t", keys.at, 1, gradient, &options);
                if (status != EMBTIER_OK) OVERFLOWS(status);
                verdicts[status == EMBTIER_OK]++;
            }
            rig_check();
            OK(mirror_drop(&rig, "t"));
        }
        COMPARE(verdicts[false], >, tables);
        COMPARE(verdicts[true], >, tables);
    }
}
