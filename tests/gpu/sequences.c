/* With a GPU tier, random sequences of calls agree with the model bit for bit. */
#include "tiers/ssd/format/packed.h"
#include "training.h"

#include <string.h>

static void run(const embtier_store_options *options, const struct driver_plan *plan, uint64_t seed,
                int calls)
{
    struct driver driver = rig_start_driver(options, plan, seed);
    bool packed = false, hit = false, demoted = false, served_below = false;
    for (int call = 1; call <= rig_length(calls); call++) {
        device_arrays = call % 3;
        embtier_status status = driver_step(&driver);
        rig_case("seed %" PRIu64 ", call %d (%s)", seed, call, driver.last);
        OK(status);
        embtier_tier_stats gpu = gpu_stats();
        embtier_stats stats = stats_of(rig.store);
        uint64_t hits = gpu.hits + stats.absent;
        for (embtier_tier tier = 0; tier < EMBTIER_TIER_GPU; tier++) {
            embtier_tier_stats host = {0};
            embtier_get_tier_stats(rig.store, tier, &host, sizeof host);
            hits += host.hits;
            served_below |= host.hits && tier == (options->pmem_bytes ? EMBTIER_TIER_PMEM
                                                  : options->path     ? EMBTIER_TIER_SSD
                                                                      : EMBTIER_TIER_DRAM);
        }
        COMPARE(hits, ==, stats.lookups);
        COMPARE(gpu.bytes, <=, options->gpu_bytes);
        packed |= stats.packed_rows > 0;
        hit |= gpu.hits > 0;
        demoted |= gpu.demotions > 0;
    }
    driver_stop(&driver);
    device_arrays = false;
    rig_check();
    OK(mirror_check_versions(&rig));
    REQUIRE(hit && demoted && served_below && packed == (plan->odds[DRIVER_PACK] > 0));
    OK(mirror_close(&rig));
    if (options->path) require_store_holds("store", rig.committed);
}

/* This plan has more lookups than the default, since only lookups fill the GPU's cache. */
static struct driver_plan plan_of_training(void)
{
    struct driver_plan plan = driver_default_plan();
    plan.odds[DRIVER_TRAIN] = 120;
    /* A version opens with no GPU, so it takes no device arrays. */
    plan.odds[DRIVER_CHECK_VERSIONS] = 0;
    plan.max_keys = 1000;
    return plan;
}

Test(gpu, random_calls_over_all_four_tiers_under_each_policy)
{
    struct driver_plan plan = plan_of_training();
    for (uint32_t policy = 0; policy < list_length(EMBTIER_LIST_POLICIES); policy++) {
        embtier_store_options options = rig_pmem_options((embtier_pmem_kind)(policy % 2), MIB, MIB);
        options.gpu_bytes = gpu_options().gpu_bytes;
        options.policy = (embtier_policy)policy;
        options.background = policy != 1;
        plan.key_range = 12000;
        run(&options, &plan, 300 + policy, 70);
    }
}

Test(gpu, random_calls_over_the_log_alone_and_over_dram_alone)
{
    struct driver_plan plan = plan_of_training();
    embtier_store_options options = gpu_options();
    options.dram_bytes = 0;
    run(&options, &plan, 310, 50);
    options.path = NULL;
    options.dram_bytes = 32 * MIB;
    plan.odds[DRIVER_REOPEN] = plan.odds[DRIVER_ABANDON] = 0;
    run(&options, &plan, 311, 50);
}

Test(gpu, random_calls_over_packed_tables)
{
    struct driver_plan plan = plan_of_training();
    embtier_store_options options = gpu_options();
    plan.odds[DRIVER_LOAD] = plan.odds[DRIVER_PACK] = 12;
    options.pack_above_rows = 1000;
    packed_fingerprints_per_key = 2;
    run(&options, &plan, 315, 120);
}

Test(gpu, random_calls_on_few_keys_of_many_widths)
{
    struct driver_plan plan = plan_of_training();
    const uint32_t dims[] = {600, 1, 2, 16, 17, 128, 5, 130};
    memcpy(plan.dims, dims, sizeof dims);
    plan.key_range = 500;
    plan.max_keys = 250;
    plan.odds[DRIVER_DROP] = 8;
    embtier_store_options options = gpu_options();
    run(&options, &plan, 320, 250);
}
