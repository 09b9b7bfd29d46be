/* A lookup that fails, or a try_lookup that gives up, counts in no statistic of calls or keys. With
 * WITH_GPU_TIER, the same tests run on a store that has a GPU tier. */
#ifdef WITH_GPU_TIER
#include "gpu/device_arrays.h"
#else
#include "rig.h"
#endif

#include <glob.h>
#include <math.h>
#include <unistd.h>

RIG_SUITE(failed_calls);

enum { KEYS = 200, DIM = 8 };

/* Returns a feature of more than max_batch keys, with cached rows, rows on the SSD, and absent
 * keys. */
static embtier_feature start(void)
{
#ifdef WITH_GPU_TIER
    embtier_store_options options = gpu_options();
#else
    embtier_store_options options = rig_options();
#endif
    options.background = false;
    rig_start(&options);
    struct model_spec spec = model_spec("t", DIM, EMBTIER_ADAGRAD);
    spec.max_batch = 20;
    rig_create_as(&spec);
    rig_upsert("t", keys_run(0, KEYS / 2));
    rig_reopen();
    rig_lookup("t", keys_run(0, 10));
    rig_upsert("t", keys_run(10, 10));
    return (embtier_feature){.size = sizeof(embtier_feature),
                             .table = rig_table("t"),
                             .keys = keys_run(0, KEYS).at,
                             .key_count = KEYS,
                             .rows_out = rig_memory(KEYS, sizeof(float[DIM]))};
}

/* Counters only rise, so their sum changes if any one of them does. */
static double counted(bool with_seconds)
{
    embtier_stats stats = stats_of(rig.store);
    double sum = (double)(stats.lookups + stats.absent + stats.misses + stats.oversized_calls +
                          stats.prefetched_rows);
    for (embtier_tier tier = 0; tier <= EMBTIER_TIER_GPU; tier++) {
        embtier_tier_stats each = {0};
        embtier_get_tier_stats(rig.store, tier, &each, sizeof each);
        sum += (double)each.hits + (with_seconds ? each.seconds : 0);
    }
    return sum;
}

Test(failed_calls, a_try_that_is_not_done_counts_nothing)
{
    embtier_feature feature = start();
    double before = counted(true);
    bool done = true;
    OK(embtier_try_lookup_many(rig.store, &feature, 1, &done));
    REQUIRE(!done);
    COMPARE(stats_of(rig.store).oversized_calls, ==, 0);
    COMPARE(counted(true), ==, before);
    OK(embtier_lookup_many(rig.store, &feature, 1));
    COMPARE(stats_of(rig.store).oversized_calls, ==, 1);
}

Test(failed_calls, a_lookup_prefetch_or_apply_that_fails_counts_no_call_and_no_key)
{
    embtier_feature feature = start();
    glob_t segments;
    REQUIRE(glob("store/*.segment", 0, NULL, &segments) == 0);
    for (size_t i = 0; i < segments.gl_pathc; i++) REQUIRE(truncate(segments.gl_pathv[i], 0) == 0);
    globfree(&segments);
    double before = counted(false);
    REFUSED(embtier_lookup_many(rig.store, &feature, 1), EMBTIER_CORRUPT, "");
    COMPARE(counted(false), ==, before);
    embtier_prefetch_many(rig.store, &feature, 1);
    COMPARE(counted(false), ==, before);
    feature.gradients = feature.rows_out = rig_memory(KEYS, sizeof(float[DIM]));
    REFUSED(embtier_apply_many(rig.store, &feature, 1), EMBTIER_CORRUPT, "");
    *(float *)feature.rows_out = NAN;
    REFUSED(embtier_apply_many(rig.store, &feature, 1), EMBTIER_INVALID, "not finite");
    COMPARE(counted(false), ==, before);
}
