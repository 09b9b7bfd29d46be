/* Which rows each policy keeps, and how tables share the cache. */
#include "rig.h"

RIG_SUITE(policies);

/* Keys go in groups, of which the cache holds four. */
enum { GROUP = 2000, CALL = 250, DIM = 64 };

static void start(embtier_policy policy)
{
    struct model_spec spec = model_spec("t", DIM, EMBTIER_SGD);
    embtier_table_options table_options = model_table_options(&spec);
    embtier_store_options options = rig_options();
    options.policy = policy;
    options.segment_bytes = 0;
    OK(embtier_dram_for_rows(&options, &table_options, (uint64_t)4 * GROUP, &options.dram_bytes));
    rig_case("policy %u", policy);
    rig_start(&options);
    rig_create_as(&spec);
}

static void pass(void (*call)(const char *, struct keys), const char *name, size_t first_group,
                 size_t groups, int times)
{
    while (times--)
        for (size_t at = first_group * GROUP; at < (first_group + groups) * GROUP; at += CALL)
            call(name, keys_run(at, CALL));
}

/* Returns the share of a group that is cached. It looks up only a sample, so that measuring one
 * group hardly disturbs the next. */
static double share_cached(const char *name, size_t group)
{
    struct keys sample = keys_every(group * GROUP, GROUP / 10, 10);
    return 1 - (double)rows_read_by_lookup(rig.store, name, sample) / (double)sample.count;
}

enum { OFTEN_READ, LATELY_READ, IDLE, LATELY_WRITTEN };

/* Fills the cache with the four groups above, then makes it evict a group and a half. */
static void compete(embtier_policy policy)
{
    start(policy);
    pass(rig_apply, "t", OFTEN_READ, 2, 1);
    pass(rig_lookup, "t", OFTEN_READ, 1, 8);
    pass(rig_apply, "t", IDLE, 2, 1);
    pass(rig_lookup, "t", LATELY_READ, 1, 1);
    for (size_t at = (size_t)4 * GROUP; stats_of(rig.store).evictions < GROUP * 3 / 2; at += CALL)
        rig_apply("t", keys_run(at, CALL));
}

Test(policies, lfu_keeps_the_often_read_over_the_lately_written)
{
    compete(EMBTIER_POLICY_LFU);
    COMPARE(share_cached("t", OFTEN_READ), >, 0.95);
    COMPARE(share_cached("t", LATELY_WRITTEN), <, 0.9);
}

Test(policies, lru_keeps_the_lately_read_over_the_often_read)
{
    compete(EMBTIER_POLICY_LRU);
    COMPARE(share_cached("t", LATELY_READ), >, 0.9);
    COMPARE(share_cached("t", OFTEN_READ), <, 0.25);
}

Test(policies, timestamp_keeps_the_lately_written_whatever_was_read)
{
    compete(EMBTIER_POLICY_TIMESTAMP);
    COMPARE(share_cached("t", LATELY_WRITTEN), >, 0.9);
    COMPARE(share_cached("t", OFTEN_READ), <, 0.25);
    COMPARE(share_cached("t", LATELY_READ), <, 0.7);
}

Test(policies, a_sweep_of_cold_keys_leaves_lfu_its_hot_set)
{
    start(EMBTIER_POLICY_LFU);
    pass(rig_upsert, "t", 0, 14, 1);
    rig_reopen();
    pass(rig_lookup, "t", 0, 2, 8);
    pass(rig_lookup, "t", 2, 12, 1);
    COMPARE(share_cached("t", 0), >, 0.9);
}

Test(policies, lfu_forgets_a_hot_set_that_has_gone_cold)
{
    start(EMBTIER_POLICY_LFU);
    pass(rig_upsert, "t", 0, 7, 1);
    pass(rig_lookup, "t", 0, 4, 40);
    pass(rig_lookup, "t", 4, 3, 20);
    for (size_t group = 4; group < 7; group++) COMPARE(share_cached("t", group), >, 0.9);
}

static size_t scan_all(embtier_table *table)
{
    static int64_t keys[CALL];
    static float rows[CALL * DIM];
    embtier_scan *scan;
    size_t total = 0;
    OK(embtier_scan_open(table, &scan));
    for (size_t count = 1; count > 0; total += count)
        OK(embtier_scan_next(scan, CALL, keys, rows, &count, NULL));
    embtier_scan_close(scan);
    return total;
}

Test(policies, reading_out_a_table_leaves_any_policy_its_hot_set)
{
    for (uint32_t policy = 0; policy < list_length(EMBTIER_LIST_POLICIES); policy++) {
        start((embtier_policy)policy);
        pass(rig_upsert, "t", 0, 10, 1);
        tree_remove("base");
        OK(embtier_snapshot(rig.store, "base"));
        rig_apply("t", keys_every(0, 5 * GROUP, 2));
        rig_reopen();
        pass(rig_lookup, "t", 0, 3, 1);
        COMPARE(scan_all(rig_table("t")), ==, 10 * GROUP);
        OK(mirror_compact(&rig));
        tree_remove("delta");
        OK(embtier_export_delta(rig.store, "delta", "base"));
        COMPARE(stats_of(rig.store).compacted_rows, >, GROUP);
        COMPARE(rows_read_by_lookup(rig.store, "t", keys_run(0, 3 * GROUP)), ==, 0);
    }
}

static void train(const char *name, struct keys keys)
{
    rig_lookup(name, keys);
    rig_apply(name, keys);
}

Test(policies, memory_follows_traffic_between_tables)
{
    for (uint32_t policy = 0; policy < list_length(EMBTIER_LIST_POLICIES); policy++) {
        start((embtier_policy)policy);
        rig_create("u", DIM / 2 - 1, EMBTIER_ADAGRAD);
        for (int turn = 0; turn < 3; turn++) {
            const char *name = turn % 2 ? "u" : "t";
            rig_case("policy %u, turn %d", policy, turn);
            pass(train, name, 0, 3, 12);
            for (size_t group = 0; group < 3; group++) COMPARE(share_cached(name, group), >, 0.9);
        }
    }
}

Test(policies, a_sweep_of_one_table_leaves_lfu_the_hot_set_of_another)
{
    start(EMBTIER_POLICY_LFU);
    rig_create("swept", DIM, EMBTIER_SGD);
    pass(rig_apply, "t", 0, 2, 1);
    for (size_t group = 0; group < 12; group++) {
        pass(rig_lookup, "t", 0, 2, 1);
        pass(rig_apply, "swept", group, 1, 1);
    }
    COMPARE(share_cached("t", 0), >, 0.9);
}

Test(policies, evicting_clean_rows_writes_nothing)
{
    start(EMBTIER_POLICY_LRU);
    pass(rig_upsert, "t", 0, 8, 1);
    rig_reopen();
    uint64_t written = stats_of(rig.store).ssd_bytes_written;
    pass(rig_lookup, "t", 0, 8, 2);
    embtier_stats stats = stats_of(rig.store);
    COMPARE(stats.evictions, >, 8 * GROUP);
    COMPARE(stats.dirty_bytes, ==, 0);
    COMPARE(stats.ssd_bytes_written, ==, written);
}
