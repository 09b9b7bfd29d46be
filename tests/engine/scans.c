/* Scans: what they return beside writes, and what they leave unchanged. */
#include "model/scan_check.h"
#include "rig.h"

RIG_SUITE(scans);

enum { KEYS = 12000 };

/* Starts a table that has cold, clean and dirty rows. */
static embtier_table *start_with_mixed_rows(void)
{
    rig_start(NULL);
    rig_create("t", 16, EMBTIER_ADAGRAD);
    rig_apply("t", keys_run(0, KEYS - 500));
    rig_reopen();
    rig_lookup("t", keys_every(0, 500, 7));
    rig_apply("t", keys_run(KEYS - 1000, 1000));
    return rig_table("t");
}

static bool read_on(struct scan_check *check, size_t capacity)
{
    bool ended;
    const char *wrong;
    OK(scan_check_next(check, capacity, &ended, &wrong));
    OK(mirror_judge(&rig, wrong));
    return !ended;
}

Test(scans, any_capacity_gives_each_key_once_and_the_end_stays_the_end)
{
    const size_t capacities[] = {1, 7, KEYS, KEYS + 1};
    embtier_table *table = start_with_mixed_rows();
    for (size_t i = 0; i < COUNT_OF(capacities); i++) {
        struct scan_check *check;
        OK(scan_check_open(rig.live->tables[0], table, &check));
        while (read_on(check, capacities[i])) continue;
        REQUIRE(!read_on(check, capacities[i]));
        scan_check_close(check);
    }
}

Test(scans, keys_alone_may_be_asked_for)
{
    embtier_scan *scan;
    OK(embtier_scan_open(start_with_mixed_rows(), &scan));
    struct model_table *unseen = model_table_clone(rig.live->tables[0]);
    int64_t keys[1000];
    for (size_t count = 1; count;) {
        OK(embtier_scan_next(scan, COUNT_OF(keys), keys, NULL, &count, NULL));
        COMPARE(model_remove(unseen, keys, count), ==, count);
    }
    COMPARE(unseen->row_count, ==, 0);
    model_table_free(unseen);
    embtier_scan_close(scan);
}

Test(scans, a_scan_outlasts_evictions_removals_commits_and_compaction)
{
    embtier_table *table = start_with_mixed_rows();
    const struct model_table *model = rig.live->tables[0];
    struct scan_check *check;
    OK(scan_check_open(model, table, &check));
    while (read_on(check, KEYS / 8)) {
        rig_apply("t", keys_random(KEYS / 2, KEYS + 500));
        scan_check_note(check, model);
        rig_remove("t", keys_random(300, KEYS));
        scan_check_note(check, model);
        OK(mirror_compact(&rig));
    }
    scan_check_close(check);
    COMPARE(stats_of(rig.store).compacted_segments, >, 0);
}

Test(scans, a_scan_of_memory_alone_outlasts_removals_and_growth)
{
    embtier_store_options options = rig_options();
    options.path = NULL;
    options.dram_bytes = 64 * MIB;
    rig_start(&options);
    embtier_table *table = rig_create("t", 4, EMBTIER_SGD);
    rig_apply("t", keys_run(0, KEYS));
    const struct model_table *model = rig.live->tables[0];
    struct scan_check *check;
    OK(scan_check_open(model, table, &check));
    for (size_t turn = 1; read_on(check, KEYS / 8); turn++) {
        if (turn > 6) continue; /* A scan may follow new keys for as long as they come. */
        rig_remove("t", keys_random(1000, KEYS));
        scan_check_note(check, model);
        rig_apply("t", keys_run(turn * KEYS, KEYS));
        scan_check_note(check, model);
    }
    scan_check_close(check);
}

Test(scans, a_scan_leaves_the_cache_as_it_is)
{
    struct scan_check *check;
    embtier_table *table = start_with_mixed_rows();
    uint64_t cached = tier_of(rig.store, EMBTIER_TIER_DRAM).rows;
    OK(scan_check_open(rig.live->tables[0], table, &check));
    while (read_on(check, 1000)) continue;
    scan_check_close(check);
    COMPARE(tier_of(rig.store, EMBTIER_TIER_DRAM).rows, ==, cached);
    COMPARE(rows_read_by_lookup(rig.store, "t", keys_every(0, 500, 7)), ==, 0);
}

Test(scans, closing_the_store_closes_its_scans_and_frees_their_files)
{
    embtier_scan *scans[2];
    embtier_table *table = start_with_mixed_rows();
    for (size_t i = 0; i < COUNT_OF(scans); i++) OK(embtier_scan_open(table, &scans[i]));
    uint64_t full_bytes = tree_of("store").bytes;
    rig_remove("t", keys_run(100, KEYS));
    OK(mirror_compact(&rig));
    rig_reopen();
    COMPARE(tree_of("store").bytes, <, full_bytes / 10);
    rig_check();
}
