/* restrict, expire and remove_small: which rows go, and what is read to find them. */
#include "rig.h"

RIG_SUITE(pruning);

/* Above 131,072 rows, restrict takes several passes to find its threshold. Here nearly all rows tie
 * with a third of the others, and the keys that break ties are both dense and scattered. */
Test(pruning, restrict_breaks_ties_by_key_in_a_large_table)
{
    enum { ROWS = 300000 };
    struct keys keys = keys_run(0, ROWS);
    embtier_call_options state = call_options();
    state.counts = rig_memory(ROWS, sizeof *state.counts);
    state.timestamps = rig_memory(ROWS, sizeof *state.timestamps);
    for (size_t i = 0; i < ROWS; i++) {
        state.counts[i] = i % 1000 == 0 ? UINT32_MAX : i % 7 != 0;
        state.timestamps[i] = i % 999 == 0 ? ((uint64_t)1 << 56) - 1 : i % 11 == 0;
    }
    embtier_store_options options = rig_options();
    options.segment_bytes = 0;
    for (int on_disk = 0; on_disk < 2; on_disk++) {
        options.path = on_disk ? "store" : NULL;
        options.dram_bytes = (on_disk ? 4 : 32) * MIB;
        rig_start(&options);
        rig_create("t", 1, EMBTIER_SGD);
        OK(mirror_upsert(&rig, "t", keys.at, ROWS, rig_random_floats(ROWS), &state));
        OK(mirror_restrict(&rig, "t", 200001,
                           on_disk ? EMBTIER_BY_FREQUENCY : EMBTIER_BY_TIMESTAMP));
        OK(mirror_contains(&rig, "t", keys.at, ROWS, NULL));
        OK(mirror_restrict(&rig, "t", 50000,
                           on_disk ? EMBTIER_BY_TIMESTAMP : EMBTIER_BY_FREQUENCY));
        if (on_disk) rig_reopen();
        COMPARE(stats_of(rig.store).rows, ==, 50000);
        rig_check();
    }
}

Test(pruning, each_limit_is_where_the_manual_puts_it)
{
    const int64_t keys[] = {INT64_MAX, 5, INT64_MIN, -1, 0};
    embtier_call_options state = call_options();
    state.timestamps = (uint64_t[]){4, 5, 6, 10, 11};
    embtier_store_options options = rig_options();
    for (int on_disk = 0; on_disk < 2; on_disk++) {
        options.path = on_disk ? "store" : NULL;
        rig_start(&options);
        embtier_table *table = rig_create("t", 2, EMBTIER_SGD);
        OK(embtier_upsert(table, keys, 5, (float[]){9, 9, 0, 4.99F, 3, -4, 9, 9, 9, 9}, &state));
        OK(embtier_set_step(table, 10));
        uint64_t removed[6];
        OK(embtier_expire(table, UINT64_MAX, &removed[0]));
        OK(embtier_restrict(table, UINT64_MAX, EMBTIER_BY_TIMESTAMP, &removed[1]));
        OK(embtier_expire(table, 5, &removed[2]));
        OK(embtier_remove_small(table, 5, &removed[3]));
        OK(embtier_restrict(table, 2, EMBTIER_BY_FREQUENCY, &removed[4]));
        uint8_t found[5];
        OK(embtier_contains(table, keys, 5, found, NULL));
        OK(embtier_restrict(table, 0, EMBTIER_BY_FREQUENCY, &removed[5]));
        REQUIRE(memcmp(removed, (uint64_t[]){0, 0, 1, 1, 1, 2}, sizeof removed) == 0);
        REQUIRE(memcmp(found, (uint8_t[]){0, 0, 1, 1, 0}, sizeof found) == 0);
    }
}

Test(pruning, restrict_and_expire_read_footers_and_remove_small_leaves_the_cache_alone)
{
    enum { ROWS = 12000, DIM = 128, ROW_BYTES = 4 * DIM };
    embtier_store_options options = rig_options();
    options.segment_bytes = 0;
    rig_start(&options);
    rig_create("t", DIM, EMBTIER_SGD);
    for (size_t first = 0; first < ROWS; first += ROWS / 10)
        rig_apply("t", keys_run(first, ROWS / 10));
    rig_reopen();
    /* Each call removes too little to start a compaction, which would read rows. */
    uint64_t before = stats_of(rig.store).ssd_bytes_read;
    OK(mirror_restrict(&rig, "t", ROWS - 500, EMBTIER_BY_TIMESTAMP));
    uint64_t restricted = stats_of(rig.store).ssd_bytes_read;
    COMPARE(restricted - before, <, ROWS * ROW_BYTES / 8);
    OK(mirror_expire(&rig, "t", 8));
    COMPARE(stats_of(rig.store).ssd_bytes_read - restricted, <, ROWS * ROW_BYTES / 16);
    COMPARE(stats_of(rig.store).rows, ==, ROWS - ROWS / 10);
    OK(mirror_remove_small(&rig, "t", 0.68));
    COMPARE(stats_of(rig.store).rows, <, ROWS - ROWS / 10);
    COMPARE(tier_of(rig.store, EMBTIER_TIER_DRAM).rows, ==, 0);
    rig_reopen();
    rig_check();
}
