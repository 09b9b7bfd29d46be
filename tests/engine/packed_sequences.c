/* Seeded random calls on tables that are packed, loaded and that pack themselves. A reader follows
 * the store's commits, and a replica follows its deltas. */
#include "rig.h"
#include "tiers/ssd/format/packed.h"

RIG_SUITE(packed_sequences);

enum { CALLS = 120, CALLS_PER_DELTA = 12 };

/* The reader's cache holds many rows at each refresh, because a comparison looks them all up. */
static void run(embtier_store_options options, struct driver_plan plan, uint64_t seed)
{
    packed_fingerprints_per_key = seed % 3 ? 2 : 171;
    struct driver driver = rig_start_driver(&options, &plan, seed);
    embtier_store_options others = rig_options();
    embtier_store *reader, *replica;
    others.pack_above_rows = options.pack_above_rows;
    others.dram_bytes = 8 * MIB;
    others.readonly = true;
    OK(embtier_open(&others, &reader));
    OK(mirror_snapshot(&rig, "base"));
    OK(embtier_restore("base", "replica"));
    others.path = "replica";
    others.readonly = false;
    OK(embtier_open(&others, &replica));

    uint64_t packed_rows = 0, commit = 0;
    for (int call = 1; call <= rig_length(CALLS); call++) {
        embtier_status status = driver_step(&driver);
        rig_case("seed %" PRIu64 ", call %d (%s)", seed, call, driver.last);
        OK(status);
        if (call % CALLS_PER_DELTA == 0) {
            rig_check();
            OK(mirror_export_delta(&rig, "delta", "base"));
            OK(embtier_apply_delta(replica, "delta"));
            SAME(rig.live, replica);
            tree_remove("base");
            tree_remove("delta");
            OK(mirror_snapshot(&rig, "base"));
        }
        embtier_stats stats = stats_of(rig.store);
        packed_rows += stats.packed_rows;
        if (stats.commit == commit) continue;
        commit = stats.commit;
        OK(embtier_refresh(reader));
        SAME(rig.committed, reader);
    }
    driver_stop(&driver);
    COMPARE(packed_rows, >, 0);
    OK(mirror_check_versions(&rig));
    OK(embtier_check_health(rig.store));
    OK(embtier_close(reader));
    OK(embtier_close(replica));
    OK(mirror_close(&rig));
    require_store_holds("store", rig.committed);
    require_store_holds("replica", rig.committed);
    tree_remove("base");
    tree_remove("replica");
}

static struct driver_plan small_plan(void)
{
    struct driver_plan plan = driver_packing_plan();
    plan.dims[0] = 130;
    plan.key_range = 2500;
    plan.max_keys = 500;
    return plan;
}

Test(packed_sequences, packing_only_when_asked)
{
    run(rig_options(), small_plan(), 1);
}

Test(packed_sequences, packing_only_by_itself)
{
    struct driver_plan plan = small_plan();
    plan.odds[DRIVER_LOAD] = plan.odds[DRIVER_PACK] = 0;
    embtier_store_options options = rig_options();
    options.pack_above_rows = 300;
    for (int background = 0; background < 2; background++) {
        options.background = background;
        run(options, plan, 10 + background);
    }
}

Test(packed_sequences, small_calls_on_small_segments_and_several_stripes)
{
    struct driver_plan plan = small_plan();
    plan.max_keys = 40;
    plan.key_range = 1200;
    embtier_store_options options = rig_options();
    options.pack_above_rows = 300;
    options.segment_bytes = 64 * KIB;
    options.dram_bytes = 16 * MIB;
    run(options, plan, 20);
}

Test(packed_sequences, over_pmem_and_over_no_cache)
{
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_LIBPMEM, MIB, MIB);
    struct driver_plan plan = small_plan();
    plan.odds[DRIVER_REOPEN] = plan.odds[DRIVER_ABANDON] = 8;
    options.pack_above_rows = 1000;
    run(options, plan, 31);
    options = rig_options();
    options.dram_bytes = 0;
    options.pack_above_rows = 1000;
    run(options, plan, 30);
}
