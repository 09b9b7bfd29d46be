/* The PMEM tier: where rows go, and what an open refuses. */
#include "rig.h"
#include "skew.h"

#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

RIG_SUITE(pmem);

enum { DIM = 64, KEYS = 120000 };

static double hit_rate_of(embtier_store_options options, uint64_t *rows_out)
{
    rig_start(&options);
    skew_fill("t", DIM, KEYS);
    skew_run(rig.store, "t", KEYS, 600);
    *rows_out = cached_rows(rig.store);
    return skew_run(rig.store, "t", KEYS, 100);
}

Test(pmem, two_tiers_hit_as_one_of_as_many_rows)
{
    struct model_spec spec = model_spec("t", DIM, EMBTIER_SGD);
    embtier_table_options table = model_table_options(&spec);
    for (uint32_t policy = 0; policy < list_length(EMBTIER_LIST_POLICIES); policy++) {
        embtier_store_options both = rig_pmem_options(EMBTIER_PMEM_MEMKIND, MIB, 4 * MIB);
        embtier_store_options one = rig_options();
        uint64_t rows, same_rows;
        both.policy = one.policy = (embtier_policy)policy;
        rig_case("policy %u", policy);
        double rate = hit_rate_of(both, &rows);
        COMPARE(rows, >, 5 * MIB * 8 / 10 / 288); /* The capacities of the tiers add up. */
        OK(embtier_dram_for_rows(&one, &table, rows, &one.dram_bytes));
        COMPARE(fabs(hit_rate_of(one, &same_rows) - rate), <, 0.01);
        COMPARE(fabs((double)same_rows / (double)rows - 1), <, 0.03);
    }
}

static double share_in_dram(const char *name, struct keys keys)
{
    uint64_t before = tier_of(rig.store, EMBTIER_TIER_DRAM).hits;
    rig_lookup(name, keys);
    return (double)(tier_of(rig.store, EMBTIER_TIER_DRAM).hits - before) / (double)keys.count;
}

static bool files_here_are_dax(void)
{
    struct statx file;
    save_file("probe", "", 0);
    REQUIRE(statx(AT_FDCWD, "probe", 0, 0, &file) == 0);
    return file.stx_attributes & STATX_ATTR_DAX;
}

/* The table is stored coldest row first, so DRAM starts with the wrong rows. */
Test(pmem, the_hottest_rows_rise_to_dram)
{
    enum { ROWS = 20000 };
    for (int variant = 0; variant < 4; variant++) {
        embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_MEMKIND, 2 * MIB, 6 * MIB);
        options.policy = variant % 2 ? EMBTIER_POLICY_LRU : EMBTIER_POLICY_LFU;
        if (variant / 2) options.path = NULL;
        rig_case("variant %d", variant);
        rig_start(&options);
        skew_fill("t", DIM, ROWS);
        COMPARE(share_in_dram("t", keys_run(0, 500)), <, 0.1);
        skew_run(rig.store, "t", ROWS, 600);
        COMPARE(share_in_dram("t", keys_run(0, 500)), >, variant % 2 ? 0.75 : 0.97);
        COMPARE(share_in_dram("t", keys_run(ROWS - 5000, 5000)), <, variant % 2 ? 0.15 : 0.03);

        embtier_tier_stats dram = tier_of(rig.store, EMBTIER_TIER_DRAM);
        embtier_tier_stats pmem = tier_of(rig.store, EMBTIER_TIER_PMEM);
        COMPARE(dram.rows + pmem.rows, ==, ROWS);
        COMPARE(dram.hits + pmem.hits, ==, stats_of(rig.store).lookups);
        REQUIRE(pmem.promotions > 500 && dram.demotions > 500 && dram.promotions == 0);
        REQUIRE(pmem.emulated == (options.pmem_path && !files_here_are_dax()));
        REQUIRE(!dram.emulated && dram.seconds > 0 && pmem.seconds > 0);
        rig_check();
    }
}

Test(pmem, dram_goes_to_the_table_with_the_traffic)
{
    const uint32_t dims[] = {DIM, 200, 700}; /* Their slabs take one page or several. */
    const char *const names[] = {"a", "b", "c"};
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_MEMKIND, 2 * MIB, 7 * MIB);
    rig_start(&options);
    for (size_t t = 0; t < 3; t++) skew_fill(names[t], dims[t], 700000 / dims[t]);
    for (size_t turn = 1; turn < 5; turn++) {
        size_t t = turn % 3, hot = 250000 / dims[t];
        rig_case("turn %zu", turn);
        for (int pass = 0; pass < 400; pass++) skew_look_up(rig.store, names[t], keys_run(0, hot));
        COMPARE(share_in_dram(names[t], keys_run(0, hot)), >, 0.9);
    }
    rig_check();
}

Test(pmem, every_move_is_counted)
{
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_LIBPMEM, MIB, 2 * MIB);
    rig_start(&options);
    skew_fill("t", DIM, 30000);
    OK(mirror_close(&rig));
    tree_remove("pmem/embtier.pmem");
    OK(mirror_open(&rig));
    skew_run(rig.store, "t", 30000, 100);
    embtier_stats stats = stats_of(rig.store);
    embtier_tier_stats ssd = tier_of(rig.store, EMBTIER_TIER_SSD);
    COMPARE(ssd.promotions, ==, stats.ssd_rows_read);
    COMPARE(ssd.promotions - stats.evictions, ==, cached_rows(rig.store));
    COMPARE(tier_of(rig.store, EMBTIER_TIER_PMEM).demotions, >, stats.evictions / 2);
    REQUIRE(ssd.seconds > 0 && ssd.demotions == 0 && stats.pmem_budget_bytes == 2 * MIB);
}

static struct model_spec wide_spec(void)
{
    struct model_spec spec = model_spec("wide", 512, EMBTIER_ADAGRAD);
    spec.max_batch = 1280;
    return spec;
}

Test(pmem, dim_512_trains_in_batches_of_1280_over_memkind)
{
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_MEMKIND, 8 * MIB, 32 * MIB);
    struct model_spec spec = wide_spec();
    options.path = NULL;
    rig_start(&options);
    rig_create_as(&spec);
    for (int step = 0; step < 15; step++) {
        struct keys keys = keys_random(1280, 7000);
        rig_lookup("wide", keys);
        rig_apply("wide", keys);
    }
    COMPARE(tier_of(rig.store, EMBTIER_TIER_PMEM).rows, >, 4000);
    rig_check();
}

/* The test also checks that the budget that the message advises is enough. */
Test(pmem, a_first_tier_too_small_for_a_batch_is_refused_with_its_numbers)
{
    struct model_spec spec = wide_spec();
    for (int alone = 0; alone < 2; alone++) {
        embtier_store_options options =
            rig_pmem_options(EMBTIER_PMEM_MEMKIND, alone ? 0 : 2 * MIB, (alone ? 2 : 32) * MIB);
        rig_start(&options);
        REFUSED(mirror_create(&rig, &spec), EMBTIER_FULL,
                alone ? "pmem = 2 MiB holds " : "dram = 2 MiB holds ");
        REQUIRE(strstr(embtier_last_error(), "rows of 4096 B, but max_batch is 1280"));
        *(alone ? &rig.options.pmem_bytes : &rig.options.dram_bytes) =
            strtoull(strstr(embtier_last_error(), "at least ") + 9, NULL, 10) * MIB;
        rig_reopen();
        rig_create_as(&spec);
    }
}

Test(pmem, a_tier_too_small_for_any_row_is_refused)
{
    struct model_spec spec = model_spec("t", 16384, EMBTIER_ADAGRAD);
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_MEMKIND, 256 * MIB, MIB);
    rig_start(&options);
    REFUSED(mirror_create(&rig, &spec), EMBTIER_FULL, "holds 0 rows of 131072 B; raise pmem to");
    options = rig_pmem_options(EMBTIER_PMEM_MEMKIND, MIB, 256 * MIB);
    rig_start(&options);
    REFUSED(mirror_create(&rig, &spec), EMBTIER_FULL, "holds 0 rows of 131072 B; raise dram to");
}

/* The free pages of the two tiers may add up to a slab, although neither tier can hold one. */
Test(pmem, wide_rows_fill_both_tiers_and_then_spill)
{
    for (uint32_t dim = 700; dim < 3000; dim += 162) {
        embtier_store_options options =
            rig_pmem_options(EMBTIER_PMEM_MEMKIND, MIB, MIB + (uint64_t)dim * 64);
        rig_case("dim %u", dim);
        rig_start(&options);
        skew_fill("t", dim, 600000 / dim);
        skew_run(rig.store, "t", 600000 / dim, 5);
        rig_check();
    }
}

Test(pmem, a_full_store_with_no_log_says_so_and_loses_nothing)
{
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_MEMKIND, MIB, MIB);
    options.path = NULL;
    rig_start(&options);
    skew_fill("t", DIM, 6000);
    struct keys more = keys_run(6000, 2000);
    REFUSED(
        mirror_upsert(&rig, "t", more.at, more.count, rig_random_floats(more.count * DIM), NULL),
        EMBTIER_FULL, "dram + pmem = 2 MiB is full at 6000 rows");
    skew_run(rig.store, "t", 6000, 100);
    rig_check();
}

Test(pmem, a_tier_that_cannot_be_had_is_an_error_that_leaves_no_file)
{
    for (int kind = 0; kind < 2; kind++) {
        embtier_store_options options = rig_pmem_options((embtier_pmem_kind)kind, MIB, 4 * MIB);
        options.pmem_path = "absent";
        REFUSED(try_open(&options), EMBTIER_NOT_FOUND, "absent' is not a directory");
        options.pmem_path = "pmem";
        options.readonly = true;
        REFUSED(try_open(&options), EMBTIER_NOT_FOUND, "store");
        options.readonly = false;
        options.pmem_bytes = MIB - 1;
        REFUSED(try_open(&options), EMBTIER_INVALID, "pmem_bytes is 1048575");
        options.pmem_bytes = 0;
        REFUSED(try_open(&options), EMBTIER_INVALID, "need a size");
    }
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_LIBPMEM, MIB, 4 * MIB);
    options.pmem_path = NULL;
    REFUSED(try_open(&options), EMBTIER_INVALID, "give a pmem_path");
    REQUIRE(tree_of(".").files == 0 && !path_exists("store") && !path_exists("absent"));
}

Test(pmem, an_absent_kmem_node_is_named)
{
    if (path_exists("/sys/bus/dax/drivers/kmem/dax0.0")) cr_skip_test("this machine has one");
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_MEMKIND, MIB, 4 * MIB);
    options.pmem_path = NULL;
    REFUSED(try_open(&options), EMBTIER_UNSUPPORTED, "needs a KMEM or CXL memory node");
}

Test(pmem, a_file_system_without_the_room_is_an_error_at_open)
{
    struct statvfs disk;
    REQUIRE(statvfs(".", &disk) == 0);
    uint64_t bytes = disk.f_blocks * disk.f_frsize + 64 * MIB;
    if (bytes > 3900 * MIB * KIB) cr_skip_test("this disk has room for the largest tier");
    for (int kind = 0; kind < 2; kind++) {
        embtier_store_options options = rig_pmem_options((embtier_pmem_kind)kind, 0, bytes);
        REFUSED(try_open(&options), EMBTIER_IO, "free; lower pmem");
        REQUIRE(tree_of("pmem").files == 0 && !path_exists("store"));
    }
}
