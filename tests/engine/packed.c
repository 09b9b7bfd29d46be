/* Packed tables and loads agree with the model. In most of these tests, the index gives nearly half
 * of the absent keys another key's record. */
#include "tiers/ssd/format/packed.h"
#include "rig.h"

#include <pthread.h>
#include <stdio.h>

RIG_SUITE(packed);

enum { KEYS = 3000, DIM = 16 };

static void start(const embtier_store_options *options)
{
    packed_fingerprints_per_key = 2;
    rig_start(options);
    rig_create("t", DIM, EMBTIER_ADAGRAD);
}

static struct keys consecutive(int64_t first, size_t count)
{
    struct keys keys = keys_run(0, count);
    for (size_t i = 0; i < count; i++) keys.at[i] = (int64_t)((uint64_t)first + i);
    return keys;
}

static void load(const char *name, struct keys keys, size_t call_keys)
{
    const float *rows = rig_random_floats(keys.count * model_find(rig.live, name)->width);
    OK(mirror_load(&rig, name, keys.at, keys.count, rows, NULL, call_keys));
}

static void require_all_packed(void)
{
    uint64_t rows = 0;
    for (size_t t = 0; t < rig.live->table_count; t++) rows += rig.live->tables[t]->row_count;
    COMPARE(stats_of(rig.store).packed_rows, ==, rows);
    rig_check();
}

static void pack_and_reopen(void)
{
    OK(mirror_pack(&rig));
    require_all_packed();
    rig_abandon_and_open();
    require_all_packed();
}

/* Only a hashed segment can make an absent key cost a read. */
static bool is_dense(void)
{
    return rows_read_by_lookup(rig.store, "t", keys_every(1000002, 200, 4)) == 0;
}

Test(packed, each_row_type_and_width_with_and_without_optimizer_state)
{
    const uint32_t dims[] = {1, 3, 31, 1025, EMBTIER_MAX_DIM};
    packed_fingerprints_per_key = 2;
    for (size_t d = 0; d < COUNT_OF(dims); d++) {
        embtier_store_options options = rig_options();
        options.dram_bytes = 32 * MIB;
        rig_start(&options);
        size_t count = 3 + 2000 / dims[d];
        for (uint32_t turn = 0; turn < 2 * list_length(EMBTIER_LIST_ROW_TYPES); turn++) {
            char name[16];
            (void)snprintf(name, sizeof name, "%u", turn);
            rig_case("dim %u, table %s", dims[d], name);
            bool trains = turn / 2 <= EMBTIER_BFLOAT16;
            struct model_spec spec =
                model_spec(name, dims[d], trains ? EMBTIER_ADAGRAD : EMBTIER_SGD);
            spec.row_type = (embtier_row_type)(turn / 2);
            spec.initializer.kind = EMBTIER_CONSTANT;
            if (trains) spec.optimizer.initial_accumulator = 0.25;
            rig_create_as(&spec);
            struct keys keys = turn % 2 ? keys_run(0, count) : consecutive(-1, count);
            if (d % 2)
                rig_upsert(name, keys);
            else
                load(name, keys, 100);
        }
        pack_and_reopen();
        for (size_t t = 0; t < 6; t++)
            rig_apply(rig.live->tables[t]->spec.name, consecutive(-1, 1 + count / 2));
        pack_and_reopen();
    }
}

Test(packed, consecutive_keys_need_no_index_and_can_be_trained_and_pruned)
{
    const int64_t firsts[] = {-KEYS / 2, INT64_MIN, INT64_MAX - KEYS + 1};
    for (size_t turn = 0; turn < 2 * COUNT_OF(firsts); turn++) {
        rig_case("turn %zu", turn);
        int64_t first = firsts[turn / 2];
        start(NULL);
        if (turn % 2)
            rig_upsert("t", consecutive(first, KEYS));
        else
            load("t", consecutive(first, KEYS), 700);
        pack_and_reopen();
        REQUIRE(is_dense());
        rig_lookup("t", consecutive((int64_t)((uint64_t)first - 5), KEYS + 10));
        rig_apply("t", consecutive(first + 100, KEYS / 2));
        pack_and_reopen();
        REQUIRE(is_dense());
        rig_apply("t", consecutive(first, 300));
        rig_apply("t", keys_run(0, 300));
        OK(mirror_restrict(&rig, "t", KEYS / 3, EMBTIER_BY_TIMESTAMP));
        rig_check();
        OK(mirror_compact(&rig));
        pack_and_reopen();
        REQUIRE(!is_dense());
    }
}

Test(packed, a_run_that_wraps_from_the_highest_key_to_the_lowest_is_not_dense)
{
    for (size_t call_keys = 5; call_keys <= 20; call_keys += 15) {
        start(NULL);
        load("t", consecutive(INT64_MAX - 9, 20), call_keys);
        pack_and_reopen();
    }
}

Test(packed, the_last_row_of_a_key_counts_in_a_load_whose_run_breaks)
{
    enum { RUN = 4 * KEYS };
    start(NULL);
    rig_apply("t", keys_run(0, 2 * KEYS));
    struct keys keys = consecutive(0, 2 * RUN);
    memcpy(keys.at + RUN, keys_random(RUN, KEYS).at, RUN * sizeof *keys.at);
    load("t", keys, 1000);
    require_all_packed();
    rig_remove("t", keys_every(0, KEYS / 3, 3));
    rig_reopen();
    rig_check();
    load("t", keys_run(0, 0), 1);
    pack_and_reopen();
}

Test(packed, a_load_clears_waiting_keys_keeps_max_rows_and_is_not_committed)
{
    start(NULL);
    struct model_spec spec = model_spec("bounded", DIM, EMBTIER_ADAM);
    spec.admit_after = 2;
    spec.max_rows = KEYS / 2;
    rig_create_as(&spec);
    rig_apply("bounded", keys_run(0, 500));
    rig_apply("bounded", keys_run(0, 100));
    rig_commit("before");
    for (int turn = 0; turn < 2; turn++) {
        load("bounded", keys_run(300, KEYS), 1000);
        require_all_packed();
        rig_apply("bounded", keys_run(0, 2 * KEYS));
        rig_check();
        (turn ? rig_reopen : rig_abandon_and_open)();
        rig_check();
    }
}

/* ---- What happens beside a load ---- */

enum event { COMMIT, ROLLBACK, WRITE, PACK, FAIL, BAD_ROWS, DROP, EVENTS };

static void *run_event(void *argument)
{
    enum event event = *(enum event *)argument;
    if (event == COMMIT) rig_commit("beside");
    if (event == ROLLBACK) OK(mirror_rollback(&rig, "v", NULL, 0));
    if (event == WRITE) rig_upsert("t", keys_run(0, 4 * KEYS));
    if (event == PACK) OK(mirror_pack(&rig));
    if (event == DROP) OK(mirror_drop(&rig, "t"));
    rig_check();
    require_store_holds("store", rig.committed);
    return NULL;
}

static struct keys loaded_keys;
static const float *loaded_rows;

/* Part of the run is in segments by the time of the event. */
static embtier_status produce(void *context, embtier_loader *loader)
{
    enum event event = *(enum event *)context;
    size_t half = loaded_keys.count / 2;
    pthread_t thread;
    OK(embtier_loader_add(loader, loaded_keys.at, half, loaded_rows, NULL));
    REQUIRE(!pthread_create(&thread, NULL, run_event, context) && !pthread_join(thread, NULL));
    if (event == FAIL) return EMBTIER_INTERRUPTED;
    embtier_call_options options = call_options();
    options.counts = event == BAD_ROWS ? rig_memory(half, sizeof *options.counts) : NULL;
    embtier_loader_add(loader, loaded_keys.at + half, half, loaded_rows + half * DIM, &options);
    return EMBTIER_OK;
}

Test(packed, a_load_takes_effect_at_its_end_or_not_at_all)
{
    const embtier_status outcomes[EVENTS] = {
        [FAIL] = EMBTIER_INTERRUPTED, [BAD_ROWS] = EMBTIER_INVALID, [DROP] = EMBTIER_NOT_FOUND};
    loaded_keys = consecutive(-100, 4 * KEYS);
    loaded_rows = rig_random_floats(loaded_keys.count * DIM);
    for (enum event event = 0; event < EVENTS; event++) {
        rig_case("event %d", event);
        start(NULL);
        rig_upsert("t", keys_run(0, 500));
        OK(mirror_tag(&rig, "v", NULL));
        rig_upsert("t", keys_run(400, 500));
        tree_remove("base");
        tree_remove("replica");
        OK(mirror_snapshot(&rig, "base"));
        OK(embtier_restore("base", "replica"));
        embtier_store *reader = open_reader("store", 4 * MIB), *replica = open_writer("replica");
        SAME(rig.live, reader);

        embtier_load_options options;
        embtier_load_options_init(&options, sizeof options);
        options.context = &event;
        options.produce = produce;
        REFUSED(embtier_load(rig_table("t"), &options), outcomes[event], "");
        OK(embtier_refresh(reader));
        SAME(rig.committed, reader);
        if (outcomes[event] == EMBTIER_OK)
            model_load(model_find(rig.live, "t"), loaded_keys.at, loaded_keys.count, loaded_rows,
                       NULL);
        rig_check();

        OK(mirror_export_delta(&rig, "delta", "base"));
        OK(embtier_apply_delta(replica, "delta"));
        OK(embtier_refresh(reader));
        SAME(rig.live, replica);
        SAME(rig.live, reader);
        OK(embtier_close(replica));
        OK(embtier_close(reader));
        OK(mirror_close(&rig));
        require_store_holds("store", rig.committed);
        if (outcomes[event] != EMBTIER_OK) COMPARE(tree_of("store").bytes, <, 600 * KIB);
    }
}

/* ---- Other stores ---- */

Test(packed, many_changes_make_a_delta_rebuild_a_table_and_a_reader_load_it_anew)
{
    start(NULL);
    rig_upsert("t", keys_run(0, KEYS));
    OK(mirror_snapshot(&rig, "base"));
    OK(embtier_restore("base", "replica"));
    embtier_store_options options = rig_options();
    embtier_store *reader, *replica;
    options.pack_above_rows = KEYS;
    options.dram_bytes = 8 * MIB;
    options.readonly = true;
    OK(embtier_open(&options, &reader));
    options.path = "replica";
    options.readonly = false;
    OK(embtier_open(&options, &replica));
    SAME(rig.live, reader);
    SAME(rig.live, replica);

    rig_remove("t", keys_run(100, 500));
    rig_apply("t", keys_run(KEYS / 2, 2 * KEYS));
    OK(mirror_export_delta(&rig, "delta", "base"));
    OK(embtier_apply_delta(replica, "delta"));
    COMPARE(stats_of(replica).packed_rows, ==, rig.live->tables[0]->row_count);
    SAME(rig.live, replica);
    OK(embtier_refresh(reader));
    COMPARE(rows_read_by_lookup(reader, "t", keys_run(0, 100)), ==, 100);
    SAME(rig.live, reader);
    OK(embtier_close(reader));
    OK(embtier_close(replica));
    require_store_holds("replica", rig.live);
}

Test(packed, a_clone_and_a_reshard_keep_every_bit)
{
    start(NULL);
    rig_create("dense", 3, EMBTIER_SGD);
    load("dense", consecutive(0, KEYS), KEYS);
    rig_apply("t", keys_run(0, KEYS));
    OK(mirror_pack(&rig));
    for (size_t t = 0; t < 2; t++) {
        const struct model_table *source = rig.live->tables[t];
        rig_apply(source->spec.name, keys_random(300, 2 * KEYS));
        rig_remove(source->spec.name, keys_random(300, 2 * KEYS));
        struct model_spec spec = source->spec;
        spec.name[0] = '+';
        OK(mirror_create_from(&rig, &spec, rig_table(source->spec.name), source));
    }
    rig_check();
    OK(mirror_close(&rig));
    const char *const shards[] = {"left", "right"};
    OK(embtier_reshard((const char *[]){"store"}, 1, shards, 2, NULL));
    embtier_store *left = open_writer("left");
    OK(embtier_pack(left));
    OK(embtier_close(left));
    OK(embtier_reshard(shards, 2, (const char *[]){"joined"}, 1, NULL));
    require_store_holds("joined", rig.committed);
}

Test(packed, pmem_is_warm_after_packing_and_holds_no_row_from_before_a_load)
{
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_LIBPMEM, 0, 4 * MIB);
    for (int dense = 0; dense < 2; dense++) {
        struct keys keys = dense ? consecutive(0, KEYS) : keys_run(0, KEYS);
        start(&options);
        rig_apply("t", keys);
        for (int turn = 0; turn < 2; turn++) {
            rig_apply("t", (struct keys){keys.at, KEYS / 4});
            OK(mirror_pack(&rig));
            rig_reopen();
            COMPARE(rows_read_by_lookup(rig.store, "t", keys), ==, 0);
        }
        load("t", keys, KEYS);
        rig_lookup("t", keys);
        rig_abandon_and_open();
        require_all_packed();
    }
}
