/* Disk space: who holds it, and when it comes back. */
#include "rig.h"

#include <stdio.h>

RIG_SUITE(space);

enum { KEYS = 10000, DIM = 64, FULL_BYTES = KEYS * DIM * 4 };

static embtier_table *start_with_rows(bool background)
{
    embtier_store_options options = rig_options();
    options.background = background;
    options.segment_bytes = 128 * KIB;
    rig_start(&options);
    rig_create("t", DIM, EMBTIER_SGD);
    rig_upsert("t", keys_run(0, KEYS));
    rig_commit("kept");
    return rig_table("t");
}

/* Leaves a tenth of the rows, a few in every file. */
static void thin_out_and_compact(void)
{
    for (size_t i = 1; i < 10; i++) rig_remove("t", keys_every(i, KEYS / 10, 10));
    OK(mirror_compact(&rig));
}

Test(space, compact_gives_space_back_and_keeps_the_meta)
{
    start_with_rows(true);
    thin_out_and_compact();
    COMPARE(tree_of("store").bytes, <, FULL_BYTES / 6);
    COMPARE(tier_of(rig.store, EMBTIER_TIER_SSD).bytes, <, FULL_BYTES / 6);
    COMPARE(stats_of(rig.store).live_bytes, ==, FULL_BYTES / 10);
    require_store_holds("store", rig.live);
}

Test(space, compact_counts_rows_that_are_dirty_in_the_cache_as_dead)
{
    start_with_rows(false);
    rig_apply("t", keys_every(0, KEYS / 5, 5));
    OK(mirror_compact(&rig));
    uint64_t compacted = tree_of("store").bytes;
    OK(mirror_compact(&rig));
    COMPARE(compacted, <, tree_of("store").bytes + 64 * KIB);
}

Test(space, a_dropped_table_gives_its_space_back_at_the_next_commit)
{
    start_with_rows(true);
    OK(mirror_drop(&rig, "t"));
    COMPARE(tree_of("store").bytes, >, FULL_BYTES);
    rig_commit("");
    COMPARE(tree_of("store").bytes, <, 64 * KIB);
}

Test(space, files_are_held_for_a_reader_until_it_refreshes_or_closes)
{
    for (int closes = 0; closes < 2; closes++) {
        start_with_rows(true);
        struct model *then = model_clone(rig.live);
        embtier_store *reader = open_reader("store", MIB);
        thin_out_and_compact();
        rig_reopen();
        COMPARE(tree_of("store").bytes, >, FULL_BYTES);
        SAME(then, reader);
        OK(closes ? embtier_close(reader) : embtier_refresh(reader));
        rig_commit("");
        COMPARE(tree_of("store").bytes, <, FULL_BYTES / 6);
        if (!closes) OK(embtier_close(reader));
        model_free(then);
    }
}

Test(space, files_are_held_for_a_scan_until_it_closes)
{
    embtier_scan *scan;
    OK(embtier_scan_open(start_with_rows(true), &scan));
    thin_out_and_compact();
    COMPARE(tree_of("store").bytes, >, FULL_BYTES);
    embtier_scan_close(scan);
    rig_commit("");
    COMPARE(tree_of("store").bytes, <, FULL_BYTES / 6);
}

/* The bounds allow for each record's key, state and checksum, and for a few files in use. */
Test(space, steady_overwriting_keeps_the_disk_and_the_writes_in_bounds)
{
    for (int background = 0; background < 2; background++) {
        start_with_rows(background);
        for (int step = 1; step <= 150; step++) {
            rig_apply("t", keys_random(1000, KEYS));
            if (step % 10) continue;
            rig_commit("");
            COMPARE(tree_of("store").bytes, <, 2 * (uint64_t)FULL_BYTES + 512 * KIB);
        }
        embtier_stats stats = stats_of(rig.store);
        COMPARE(stats.dirty_bytes, >, 8 * FULL_BYTES);
        COMPARE(stats.ssd_bytes_written, <, 2.5 * (double)stats.dirty_bytes);
    }
}

Test(space, a_run_with_no_commit_does_not_fill_the_disk)
{
    start_with_rows(false);
    for (int step = 0; step < 150; step++) rig_upsert("t", keys_random(1000, KEYS));
    COMPARE(stats_of(rig.store).dirty_bytes, >, 8 * FULL_BYTES);
    COMPARE(tree_of("store").bytes, <, 4 * FULL_BYTES);
    rig_abandon_and_open();
    rig_check();
}

Test(space, compaction_puts_the_rows_of_a_step_in_the_same_pages)
{
    enum { ROWS = 2000, STEPS = 20 };
    embtier_store_options options = rig_options();
    options.dram_bytes = 4 * MIB;
    options.segment_bytes = MIB;
    rig_start(&options);
    rig_create("t", DIM, EMBTIER_SGD);
    /* All rows stay cached, so the commit writes them in this order, with the steps mixed. */
    rig_upsert("t", keys_run(0, ROWS + 1));
    for (size_t step = 0; step < STEPS; step++)
        rig_apply("t", keys_every(step, ROWS / STEPS, STEPS));
    rig_commit("");
    rig_remove("t", keys_run(ROWS, 1));
    OK(mirror_compact(&rig));
    rig_reopen();
    uint64_t before = stats_of(rig.store).ssd_bytes_read;
    rig_lookup("t", keys_every(7, ROWS / STEPS, STEPS));
    COMPARE(stats_of(rig.store).ssd_bytes_read - before, <, 2 * ROWS / STEPS * DIM * 4);
    rig_check();
}

Test(space, many_small_tables_with_a_commit_each_step_stay_near_the_bound)
{
    enum { TABLES = 40, ROWS = 100 };
    embtier_store_options options = rig_options();
    options.dram_bytes = 16 * MIB;
    options.segment_bytes = 0;
    rig_start(&options);
    char names[TABLES][8];
    for (int t = 0; t < TABLES; t++) {
        (void)snprintf(names[t], sizeof names[t], "t%d", t);
        rig_create(names[t], DIM, EMBTIER_SGD);
    }
    for (int step = 0; step < 24; step++) {
        /* Odd tables change entirely, and even ones in part. */
        for (int t = 0; t < TABLES; t++)
            rig_apply(names[t], t % 2 || step == 0 ? keys_run(0, ROWS) : keys_random(30, ROWS));
        rig_commit("");
        COMPARE(tree_of("store").bytes, <, 2 * TABLES * ROWS * DIM * 4 + 2 * MIB);
    }
    require_store_holds("store", rig.live);
}
