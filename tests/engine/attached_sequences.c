/* Seeded random calls on an attached table, and on a float32 copy of it in the same store. The two
 * must have the same bits throughout: in the writer, in a reader that follows its commits, and in
 * replicas that follow its deltas. */
#include <stdio.h>

#include "tensors.h"
#include "tiers/ssd/format/packed.h"

RIG_SUITE(attached_sequences);

enum { DIM = 96, ROWS = 2500, KEY_RANGE = ROWS + 100, MAX_KEYS = 400 };
enum { CALLS = 60, CALLS_PER_DELTA = 10 };

static const char *const NAMES[] = {"attached", "copy"};

/* All that a scan returns, by key. */
struct contents {
    uint64_t count;
    struct {
        uint64_t present, timestamp, count;
        float weights[DIM], slots[DIM];
    } rows[KEY_RANGE];
};

static embtier_table *table_of(embtier_store *store, const char *name)
{
    embtier_table *table;
    OK(embtier_table_open(store, name, &table));
    return table;
}

static void scan_all(embtier_table *table, bool only_changed, struct contents *out)
{
    static int64_t keys[MAX_KEYS];
    static uint32_t counts[MAX_KEYS];
    static uint64_t timestamps[MAX_KEYS];
    static float weights[MAX_KEYS][DIM], slots[MAX_KEYS][DIM];
    embtier_call_options options = call_options();
    options.slots = slots[0];
    options.counts = counts;
    options.timestamps = timestamps;
    options.only_changed = only_changed;
    memset(out, 0, sizeof *out);
    embtier_scan *scan;
    OK(embtier_scan_open(table, &scan));
    for (size_t count = 1; count > 0; out->count += count) {
        OK(embtier_scan_next(scan, MAX_KEYS, keys, weights, &count, &options));
        for (size_t i = 0; i < count; i++) {
            REQUIRE(!out->rows[keys[i]].present++);
            out->rows[keys[i]].timestamp = timestamps[i];
            out->rows[keys[i]].count = counts[i];
            memcpy(out->rows[keys[i]].weights, weights[i], sizeof *weights);
            memcpy(out->rows[keys[i]].slots, slots[i], sizeof *slots);
        }
    }
    embtier_scan_close(scan);
}

/* Compares the attached table of one store with the copy in another. */
static void require_same(embtier_store *store, embtier_store *reference)
{
    static struct contents actual, expected;
    static float weights[KEY_RANGE][DIM];
    static uint8_t found[KEY_RANGE], contained[KEY_RANGE];
    static int64_t keys[KEY_RANGE];
    embtier_table *table = table_of(store, NAMES[0]);
    scan_all(table_of(reference, NAMES[1]), false, &expected);
    scan_all(table, false, &actual);
    REQUIRE(memcmp((void *)&actual, (void *)&expected, sizeof actual) == 0);
    embtier_table_info info = info_of(table);
    COMPARE(info.rows, ==, expected.count);

    for (int64_t key = 0; key < KEY_RANGE; key++) keys[key] = key;
    embtier_call_options options = call_options();
    options.found = found;
    OK(embtier_lookup(table, keys, KEY_RANGE, weights, &options));
    OK(embtier_contains(table, keys, KEY_RANGE, contained, NULL));
    scan_all(table, true, &actual);
    for (size_t key = 0; key < KEY_RANGE; key++) {
        REQUIRE(found[key] == expected.rows[key].present && contained[key] == found[key]);
        REQUIRE(memcmp((void *)weights[key], (void *)expected.rows[key].weights, sizeof *weights) ==
                0);
        /* Every write here leaves a count above 0. */
        COMPARE(actual.rows[key].present, ==, expected.rows[key].count > 0);
    }
}

enum call { APPLY, UPSERT = APPLY + 6, INSERT, REMOVE, PRUNE, TABLE_CALLS };
enum { COMMIT = TABLE_CALLS, COMPACT, PACK, REOPEN, TAG, ROLL_BACK, ALL_CALLS };

static void call_table(embtier_table *table, unsigned call, const int64_t *given, size_t count,
                       const float *rows)
{
    int64_t keys[MAX_KEYS];
    uint32_t ones[MAX_KEYS];
    uint8_t found[MAX_KEYS];
    size_t present = 0;
    OK(embtier_contains(table, given, count, found, NULL));
    for (size_t i = 0; i < count; i++) {
        ones[i] = 1;
        if (found[i]) keys[present++] = given[i];
    }
    embtier_call_options options = call_options();
    options.counts = ones;
    embtier_table_info info = info_of(table);
    if (call < UPSERT) OK(embtier_apply(table, keys, present, rows, NULL));
    if (call == UPSERT) OK(embtier_upsert(table, given, count, rows, &options));
    if (call == INSERT) OK(embtier_insert(table, given, count, rows, NULL, &options));
    if (call == REMOVE) OK(embtier_remove(table, given, count / 4, NULL, NULL));
    if (call == PRUNE)
        OK(embtier_restrict(table, info.rows - info.rows / 50, EMBTIER_BY_FREQUENCY, NULL));
}

static void make_call(embtier_store **store, const embtier_store_options *options, struct rng *rng)
{
    unsigned call = (unsigned)rng_below(rng, ALL_CALLS);
    int64_t keys[MAX_KEYS];
    size_t count = 1 + rng_below(rng, MAX_KEYS);
    for (size_t i = 0; i < count; i++) keys[i] = (int64_t)rng_below(rng, KEY_RANGE);
    const float *rows = rig_random_floats(count * DIM);
    for (size_t t = 0; t < 2 && call < TABLE_CALLS; t++)
        call_table(table_of(*store, NAMES[t]), call, keys, count, rows);
    if (call == COMMIT) OK(embtier_commit(*store, NULL, 0, NULL));
    if (call == COMPACT) OK(embtier_compact(*store));
    if (call == PACK) OK(embtier_pack(*store));
    if (call == TAG && count % 2) OK(embtier_tag(*store, "version", NULL));
    if (call == ROLL_BACK) OK(embtier_rollback(*store, "version", NULL, 0));
    if (call != REOPEN) return;
    OK(embtier_close(*store));
    OK(embtier_open(options, store));
}

/* Sends a store's changes since its snapshot at base to a replica, and renews the snapshot. */
static void replicate(embtier_store *store, const char *base, embtier_store *replica)
{
    OK(embtier_export_delta(store, "delta", base));
    OK(embtier_apply_delta(replica, "delta"));
    tree_remove(base);
    OK(embtier_snapshot(store, base));
}

static void run(embtier_store_options options, embtier_encoding encoding, uint64_t seed)
{
    packed_fingerprints_per_key = 2;
    struct test_tensor *tensor = tensor_write(encoding, DIM, ROWS, (struct scaling){0}, true);
    struct tree file = tree_of("a");
    struct rng rng = {rig_seed(seed)};
    embtier_store *store;
    OK(embtier_open(&options, &store));
    OK(embtier_snapshot(store, "base"));
    OK(embtier_restore("base", "replica"));
    OK(embtier_restore("base", "second"));
    embtier_store *replica = open_writer("replica"), *second = open_writer("second");
    embtier_store *reader = open_reader("store", 8 * MIB);
    OK(embtier_snapshot(replica, "replica-base"));

    embtier_table *table;
    OK(tensor_attach(store, NAMES[0], &tensor->attachment, &table));
    require_tensor(table, tensor);
    REFUSED(embtier_lookup(table, &(int64_t){ROWS}, 1, (float[DIM]){0}, NULL), EMBTIER_INVALID,
            "outside");
    REFUSED(embtier_apply(table, &(int64_t){ROWS}, 1, tensor->weights, NULL), EMBTIER_INVALID,
            "outside");
    OK(embtier_table_create_from(store, NAMES[1], NULL, table, &table));
    require_tensor(table, tensor);
    OK(embtier_tag(store, "version", NULL));
    for (int call = 0; call <= rig_length(CALLS); call++) {
        rig_case("seed %" PRIu64 ", call %d", seed, call);
        if (call > 0) make_call(&store, &options, &rng);
        /* With an odd seed, the first delta brings a table that is trained already. */
        if (call % CALLS_PER_DELTA || (call == 0 && seed % 2)) continue;
        require_same(store, store);
        replicate(store, "base", replica);
        replicate(replica, "replica-base", second);
        OK(embtier_refresh(reader));
        require_same(reader, store);
        require_same(replica, store);
        require_same(second, store);
    }
    OK(embtier_check_health(store));
    embtier_store *stores[] = {reader, second, replica, store};
    for (size_t s = 0; s < COUNT_OF(stores); s++) OK(embtier_close(stores[s]));
    OK(embtier_verify("store", NULL));
    OK(embtier_verify("base", NULL));
    REQUIRE(tree_of("a").digest == file.digest);
}

#ifdef WITH_GPU_TIER

Test(attached_sequences, through_the_gpu)
{
    embtier_store_options options = rig_options();
    options.gpu_bytes = MIB;
    run(options, EMBTIER_ENCODING_Q4_0, 5);
}

#else

Test(attached_sequences, with_a_small_cache)
{
    run(rig_options(), EMBTIER_ENCODING_BFLOAT16, 2);
}

Test(attached_sequences, packing_by_itself_over_no_cache)
{
    embtier_store_options options = rig_options();
    options.dram_bytes = 0;
    options.pack_above_rows = 300;
    run(options, EMBTIER_ENCODING_Q8_0, 3);
}

Test(attached_sequences, over_persistent_pmem)
{
    run(rig_pmem_options(EMBTIER_PMEM_LIBPMEM, MIB, MIB), EMBTIER_ENCODING_FLOAT8_E4M3FN, 4);
}

/* Pruning reads no file, and a table with no row left must not get them back. */
Test(attached_sequences, an_emptied_table_stays_empty)
{
    struct test_tensor *tensor =
        tensor_write(EMBTIER_ENCODING_FLOAT16, DIM, ROWS, (struct scaling){0}, true);
    embtier_store *store = open_writer("store");
    OK(embtier_snapshot(store, "base"));
    OK(embtier_restore("base", "replica"));
    embtier_table *table;
    OK(tensor_attach(store, NAMES[0], &tensor->attachment, &table));
    REQUIRE(remove("a") == 0);
    OK(embtier_restrict(table, 0, EMBTIER_BY_TIMESTAMP, NULL));
    OK(embtier_upsert(table, keys_up_to(1), 1, tensor->weights, NULL));
    OK(embtier_pack(store));
    OK(embtier_compact(store));
    embtier_store *replica = open_writer("replica");
    replicate(store, "base", replica);
    COMPARE(stats_of(replica).rows, ==, 1);
    OK(embtier_close(replica));
    OK(embtier_close(store));
}

#endif
