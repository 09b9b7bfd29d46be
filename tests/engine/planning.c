/* The sizing and the simulation of a store, compared with a real store of the same options. */
#include "skew.h"

#include <math.h>

RIG_SUITE(planning);

enum { KEYS = 60000, DIM = 32, BATCH = 500 };

static embtier_table_options table_options(void)
{
    static embtier_optimizer sgd;
    embtier_table_options options;
    embtier_optimizer_init(&sgd, sizeof sgd, EMBTIER_SGD);
    embtier_table_options_init(&options, sizeof options);
    options.dim = DIM;
    options.optimizer = &sgd;
    return options;
}

Test(planning, sizing_and_simulation_agree_with_a_real_store)
{
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_MEMKIND, MIB, 2 * MIB);
    embtier_table_options table = table_options();
    embtier_sizing sizing;
    embtier_simulation *simulation;
    OK(embtier_get_sizing(&options, &table, KEYS, &sizing, sizeof sizing));
    OK(embtier_simulation_open(&options, &table, KEYS, 1, &simulation));
    REQUIRE(!path_exists("store"));
    rig_start(&options);
    skew_fill("t", DIM, KEYS);
    rig_reopen();

    /* The rows of a batch are distinct, so that both sides count the same thing. */
    struct rng rng = {3};
    double calls = 400, pmem_hits = 0, misses = 0;
    for (int call = 0; call < calls; call++) {
        int64_t keys[BATCH];
        for (size_t i = 0; i < BATCH; i++)
            keys[i] = driver_key(i + BATCH * rng_below(&rng, 1 + rng_below(&rng, KEYS / BATCH)));
        embtier_simulated counts;
        OK(embtier_simulate_lookup(simulation, keys, BATCH, BATCH, &counts, sizeof counts));
        COMPARE(counts.dram_hits + counts.pmem_hits + counts.misses, ==, BATCH);
        pmem_hits += (double)counts.pmem_hits;
        misses += (double)counts.misses;
        skew_look_up(rig.store, "t", (struct keys){keys, BATCH});
    }
    embtier_simulation_close(simulation);
    embtier_tier_stats dram = tier_of(rig.store, EMBTIER_TIER_DRAM),
                       pmem = tier_of(rig.store, EMBTIER_TIER_PMEM);
    COMPARE(fabs(misses - (double)stats_of(rig.store).misses), <, 0.01 * calls * BATCH);
    COMPARE(fabs(pmem_hits - (double)pmem.hits), <, 0.02 * calls * BATCH);
    COMPARE(fabs((double)dram.rows / (double)sizing.dram_rows - 1), <, 0.05);
    COMPARE(fabs((double)pmem.rows / (double)sizing.pmem_rows - 1), <, 0.05);
    COMPARE(tree_of("store").bytes, <=, sizing.disk_bytes);
    COMPARE(tree_of("store").bytes, >=, (uint64_t)KEYS * sizing.record_bytes);
}

Test(planning, the_gpu_caches_the_misses_of_an_apply)
{
    embtier_store_options options = rig_options();
    embtier_table_options table = table_options();
    embtier_simulation *simulation;
    embtier_simulated counts;
    int64_t keys[3] = {1, 2, 3};
    options.gpu_bytes = MIB;
    OK(embtier_simulation_open(&options, &table, KEYS, 1, &simulation));
    OK(embtier_simulate_lookup(simulation, keys, 1, 1, &counts, sizeof counts));
    OK(embtier_simulate_apply(simulation, keys, 3, 3, &counts, sizeof counts));
    COMPARE(counts.gpu_hits, ==, 1);
    OK(embtier_simulate_lookup(simulation, keys, 3, 3, &counts, sizeof counts));
    COMPARE(counts.gpu_hits, ==, 3);
    embtier_simulation_close(simulation);
}

Test(planning, bad_arguments_are_refused)
{
    embtier_store_options options = rig_options();
    embtier_table_options table = table_options();
    embtier_simulation *simulation;
    embtier_simulated counts;
    int64_t keys[2] = {1, 2};
    options.dram_bytes = MIB << 20;
    REFUSED(embtier_simulation_open(&options, &table, 1 << 30, 1, &simulation), EMBTIER_INVALID,
            "raise one_in");
    REFUSED(embtier_simulation_open(&options, &table, 10, 0, &simulation), EMBTIER_INVALID,
            "one_in");
    OK(embtier_simulation_open(&options, &table, 10, 1, &simulation));
    REFUSED(embtier_simulate_apply(simulation, keys, 2, 1, &counts, sizeof counts), EMBTIER_INVALID,
            "call_keys");
    REFUSED(embtier_simulate_lookup(simulation, NULL, 2, 2, &counts, sizeof counts),
            EMBTIER_INVALID, "");
    embtier_simulation_close(simulation);
    embtier_simulation_close(NULL);
}
