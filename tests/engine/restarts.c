/* Warm restarts: from persistent PMEM, whose stale rows must never be trusted, and from a hot set
 * file. */
#include "rig.h"
#include "skew.h"

#include <sys/stat.h>
#include <unistd.h>

RIG_SUITE(restarts);

#define PMEM_FILE "pmem/embtier.pmem"
enum { DIM = 64, KEYS = 100000, FEW = 3000 };

/* Returns the steady-state hit rate. */
static double warm_up(embtier_store_options options)
{
    rig_start(&options);
    skew_fill("t", DIM, KEYS);
    skew_run(rig.store, "t", KEYS, 600);
    return skew_run(rig.store, "t", KEYS, 20);
}

Test(restarts, libpmem_has_the_hit_rate_at_once)
{
    double before = warm_up(rig_pmem_options(EMBTIER_PMEM_LIBPMEM, 2 * MIB, 8 * MIB));
    rig_apply("t", keys_run(0, 1000));
    for (int turn = 0; turn < 3; turn++) {
        rig_case("turn %d", turn);
        rig.options.readonly = turn > 0;
        rig.options.dram_bytes = turn == 2 ? 4 * MIB : 2 * MIB;
        rig_reopen();
        COMPARE(skew_run(rig.store, "t", KEYS, 2), >, 0.9 * before);
        COMPARE(rows_read_by_lookup(rig.store, "t", keys_run(0, 1000)), ==, 0);
        skew_run(rig.store, "t", KEYS, 200);
        COMPARE(tier_of(rig.store, EMBTIER_TIER_DRAM).rows, >, 3000);
    }
    rig_check();
}

Test(restarts, a_small_hot_table_that_lived_in_dram_is_there_too)
{
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_LIBPMEM, MIB, 2 * MIB);
    rig_start(&options);
    skew_fill("small", 200, 100);
    skew_fill("t", DIM, 20000);
    for (int pass = 0; pass < 50; pass++) {
        rig_lookup("small", keys_run(0, 100));
        skew_run(rig.store, "t", 20000, 1);
    }
    rig_reopen();
    COMPARE(rows_read_by_lookup(rig.store, "small", keys_run(0, 100)), ==, 0);
}

/* Starts a committed store with every row in PMEM. */
static void start_small(void)
{
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_LIBPMEM, 0, 2 * MIB);
    options.segment_bytes = 64 * KIB;
    rig_start(&options);
    skew_fill("t", DIM, FEW);
    rig_commit("start");
}

/* Requires that the open restored that many rows into the cache. The lookup checks every row
 * against the model. */
static void require_restored(uint64_t rows)
{
    COMPARE(cached_rows(rig.store), ==, rows);
    COMPARE(rows_read_by_lookup(rig.store, "t", keys_run(0, FEW)), ==,
            stats_of(rig.store).rows - rows);
    rig_check();
}

Test(restarts, after_a_crash_only_committed_rows_are_restored)
{
    start_small();
    rig_apply("t", keys_run(0, 500));
    rig_upsert("t", keys_run(500, 200));
    rig_upsert("t", keys_run(FEW, 200));
    /* This call writes the dirty rows to the log and checksums their PMEM copies, but commits
     * nothing. */
    OK(embtier_remove_small(rig_table("t"), 1e-30, NULL));
    rig_apply("t", keys_run(700, 100));
    rig_abandon_and_open();
    require_restored(FEW - 800);
}

Test(restarts, rows_that_changed_while_the_tier_was_away_are_not_restored)
{
    start_small();
    embtier_store_options with_pmem = rig.options;
    rig.options = rig_options();
    rig_reopen();
    /* An upsert leaves the count and the timestamp as they were. */
    rig_upsert("t", keys_run(0, 300));
    rig_remove("t", keys_run(300, 100));
    rig.options = with_pmem;
    rig_reopen();
    require_restored(FEW - 400);
}

Test(restarts, compaction_and_refresh_keep_rows_restored)
{
    start_small();
    embtier_store_options options = rig.options;
    options.readonly = true;
    options.pmem_path = "other";
    REQUIRE(mkdir("other", 0777) == 0);
    embtier_store *reader;
    OK(embtier_open(&options, &reader));
    skew_look_up(reader, "t", keys_run(0, FEW));

    rig_apply("t", keys_every(0, FEW / 3, 3));
    OK(mirror_compact(&rig));
    COMPARE(stats_of(rig.store).compacted_rows, >, FEW / 2);
    rig_abandon_and_open();
    require_restored(FEW);

    OK(embtier_refresh(reader));
    embtier_abandon(reader);
    OK(embtier_open(&options, &reader));
    COMPARE(rows_read_by_lookup(reader, "t", keys_run(0, FEW)), ==, FEW / 3);
    embtier_abandon(reader);
}

Test(restarts, another_stores_file_is_not_restored)
{
    start_small();
    /* This store has the same names, keys, counts and timestamps, with other values. */
    start_small();
    OK(mirror_close(&rig));
    size_t bytes;
    const uint8_t *foreign = load_file(PMEM_FILE, &bytes);
    start_small();
    OK(mirror_close(&rig));
    save_file(PMEM_FILE, foreign, bytes);
    OK(mirror_open(&rig));
    require_restored(0);
}

Test(restarts, a_copy_that_went_its_own_way_shares_only_what_it_kept)
{
    start_small();
    OK(embtier_snapshot(rig.store, "copy"));
    struct model *copied = model_clone(rig.live);
    rig_upsert("t", keys_run(0, 1000));
    OK(mirror_close(&rig));
    embtier_store_options options = rig.options;
    options.path = "copy";
    embtier_store *copy;
    OK(embtier_open(&options, &copy));
    COMPARE(cached_rows(copy), ==, FEW - 1000);
    SAME(copied, copy);
    embtier_abandon(copy);
    model_free(copied);
}

Test(restarts, a_torn_file_gives_the_right_rows)
{
    enum { FLIP, OLD_SECTORS, MISPLACED, NOISE, CUT, KINDS };
    start_small();
    OK(mirror_close(&rig));
    size_t bytes;
    const uint8_t *old = load_file(PMEM_FILE, &bytes);
    OK(mirror_open(&rig));
    rig_apply("t", keys_every(0, FEW / 2, 2));
    OK(mirror_close(&rig));
    const uint8_t *good = load_file(PMEM_FILE, &bytes);
    uint8_t *torn = rig_memory(bytes, 1);
    struct rng rng = {rig_seed(5)};
    uint64_t restored[KINDS] = {0};
    for (int trial = 0; trial < 10 * KINDS; trial++) {
        int kind = trial % KINDS;
        memcpy(torn, good, bytes);
        for (int i = 0; i < 400; i++) {
            size_t at = rng_below(&rng, bytes / 512) * 512;
            size_t from = rng_below(&rng, bytes / 4096) * 4096;
            if (kind == FLIP) torn[rng_below(&rng, bytes)] ^= 1 << rng_below(&rng, 8);
            if (kind == OLD_SECTORS) memcpy(torn + at, old + at, 512);
            if (kind == MISPLACED && i < 40) memcpy(torn + at / 4096 * 4096, good + from, 4096);
            if (kind == NOISE) rng_fill(&rng, (float *)(torn + at), 128);
        }
        save_file(PMEM_FILE, torn, kind == CUT ? rng_below(&rng, bytes) : bytes);
        rig_case("trial %d", trial);
        OK(mirror_open(&rig));
        uint64_t rows = cached_rows(rig.store);
        restored[kind] += rows;
        COMPARE(rows, <=, FEW);
        require_restored(rows);
        mirror_abandon(&rig);
    }
    for (int kind = 0; kind < CUT; kind++)
        REQUIRE(restored[kind] > (uint64_t)5 * FEW && restored[kind] < (uint64_t)10 * FEW);
}

Test(restarts, another_size_starts_cold_and_an_open_file_is_not_resized)
{
    start_small();
    embtier_store_options options = rig.options;
    options.readonly = true;
    options.pmem_bytes = MIB;
    REFUSED(try_open(&options), EMBTIER_LOCKED, "a pmem_path of its own");
    COMPARE(tree_of(PMEM_FILE).bytes, ==, 2 * MIB);
    for (uint64_t size = 3 * MIB; size >= 2 * MIB; size -= MIB) {
        rig.options.pmem_bytes = size;
        rig_reopen();
        require_restored(0);
        COMPARE(tree_of(PMEM_FILE).bytes, ==, size);
    }
}

Test(restarts, a_mistyped_path_leaves_the_file_warm)
{
    start_small();
    OK(mirror_close(&rig));
    embtier_store_options options = rig.options;
    options.path = "stroe";
    options.readonly = true;
    options.dram_bytes = 64 * MIB;
    REFUSED(try_open(&options), EMBTIER_NOT_FOUND, "stroe");
    OK(mirror_open(&rig));
    require_restored(FEW);
}

Test(restarts, less_dram_and_more_threads_keep_most_rows)
{
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_LIBPMEM, 4 * MIB, 4 * MIB);
    rig_start(&options);
    skew_fill("t", DIM, 40000);
    rig_reopen();
    uint64_t rows = cached_rows(rig.store);
    rig.options.dram_bytes = 0;
    rig.options.threads = 16;
    rig_reopen();
    REQUIRE(rows > 12000 && cached_rows(rig.store) > rows * 9 / 10);
    rig_check();
}

/* ---- Hot sets ---- */

static embtier_store_options hot_set_options(void)
{
    embtier_store_options options = rig_options();
    options.dram_bytes = 8 * MIB;
    options.hot_set_path = "hot";
    return options;
}

static void await_reload(void)
{
    while (stats_of(rig.store).reloading) usleep(1000);
}

Test(restarts, a_hot_set_is_reloaded_hottest_first)
{
    double before = warm_up(hot_set_options());
    rig.options.readonly = true;
    rig_reopen();
    await_reload();
    embtier_stats stats = stats_of(rig.store);
    COMPARE(stats.reloaded_rows, ==, cached_rows(rig.store));
    REQUIRE(stats.misses == 0 && stats.ssd_rows_read == 0 && stats.evictions == 0);
    COMPARE(skew_run(rig.store, "t", KEYS, 4), >, 0.95 * before);

    rig.options.dram_bytes = MIB;
    rig.options.background = false;
    rig_reopen();
    REQUIRE(!stats_of(rig.store).reloading);
    COMPARE(rows_read_by_lookup(rig.store, "t", keys_run(0, 500)), ==, 0);
}

Test(restarts, a_reload_reads_neighbouring_rows_together)
{
    enum { ROWS = 40000 };
    embtier_store_options options = hot_set_options();
    options.dram_bytes = 16 * MIB;
    options.background = false;
    rig_start(&options);
    rig_create("t", 4, EMBTIER_SGD);
    rig_upsert("t", keys_run(0, ROWS));
    rig_lookup("t", keys_run(0, ROWS));
    rig_reopen();
    COMPARE(stats_of(rig.store).reloaded_rows, ==, ROWS);
    COMPARE(stats_of(rig.store).ssd_bytes_read, <, 2 * tier_of(rig.store, EMBTIER_TIER_SSD).bytes);
}

Test(restarts, writes_beside_a_reload_are_kept)
{
    warm_up(hot_set_options());
    rig_reopen();
    for (size_t at = 0; at < 8000; at += 200) {
        rig_upsert("t", keys_run(at, 150));
        rig_remove("t", keys_run(at + 150, 50));
    }
    await_reload();
    rig_lookup("t", keys_run(0, 8000));
}

Test(restarts, a_hot_set_file_is_only_a_hint)
{
    embtier_store_options options = hot_set_options();
    options.background = false;
    rig_start(&options);
    skew_fill("t", DIM, FEW);
    rig_lookup("t", keys_run(0, FEW));
    rig_reopen();
    require_restored(FEW);
    OK(mirror_close(&rig));
    size_t bytes;
    const uint8_t *whole = load_file("hot", &bytes);
    for (size_t kept = bytes / 2; kept > 0; kept /= 16) {
        save_file("hot", whole, kept);
        rig_abandon_and_open();
        require_restored(0);
    }

    save_file("hot", whole, bytes);
    rig_start(&options);
    COMPARE(stats_of(rig.store).reloaded_rows, ==, 0);
}

Test(restarts, a_hot_set_never_replaces_another_kind_of_file)
{
    embtier_store_options options = hot_set_options();
    save_file("hot", "a user's notes, which are longer than a header", 46);
    REFUSED(try_open(&options), EMBTIER_EXISTS, "is not a hot set file");
    options.hot_set_path = "absent/hot";
    REFUSED(try_open(&options), EMBTIER_NOT_FOUND, "directory of the hot set");
    REQUIRE(!path_exists("store"));
    options.path = NULL;
    REFUSED(try_open(&options), EMBTIER_INVALID, "needs the path of a store");
}
