/* Memory use stays flat in a loop that could run for ever, and a handle outlives its table. */
#include "rig.h"

#include <glob.h>
#include <malloc.h>
#include <stdio.h>
#include <unistd.h>

RIG_SUITE(lifetimes);

enum { DIM = 4, ROWS = 40 };

static embtier_store *writer, *reader;
static int64_t keys[ROWS];
static float rows[ROWS * DIM];

#ifdef SANITIZED
size_t __sanitizer_get_current_allocated_bytes(void); /* NOLINT: the sanitizers' own name. */
#endif

/* Returns the bytes in use, as the allocator counts them. */
static double heap_bytes(void)
{
#ifdef SANITIZED
    return (double)__sanitizer_get_current_allocated_bytes();
#else
    struct mallinfo2 info = mallinfo2();
    return (double)(info.uordblks + info.hblkhd);
#endif
}

/* The heap may grow by bytes_each in each round. The slack covers the free blocks that malloc
 * caches, which it counts as in use. */
static void require_level(void (*round)(int), int rounds, double bytes_each)
{
    enum { WARM_UP = 10, SLACK_BYTES = 32 * 1024 };
    size_t descriptors = 0;
    double before = 0;
    for (int i = 0; i < WARM_UP + rounds; i++) {
        if (i == WARM_UP) {
            descriptors = tree_of("/proc/self/fdinfo").files;
            before = heap_bytes();
        }
        round(i);
    }
    COMPARE(heap_bytes() - before, <=, rounds * bytes_each + SLACK_BYTES);
    COMPARE(tree_of("/proc/self/fdinfo").files, <=, descriptors + 4);
}

/* The store gets no threads of its own, so that no work is pending when the heap is measured. */
static embtier_store *open_store(const char *path, bool readonly)
{
    embtier_store_options options = rig_options();
    options.path = path;
    options.readonly = readonly;
    options.background = false;
    options.threads = 1;
    embtier_store *store;
    OK(embtier_open(&options, &store));
    for (int i = 0; i < ROWS; i++) keys[i] = i;
    return store;
}

static embtier_table_options table_options(void)
{
    embtier_table_options options;
    embtier_table_options_init(&options, sizeof options);
    options.dim = DIM;
    options.admit_after = 2; /* This adds a hidden table of counts. */
    return options;
}

static embtier_table *create(embtier_store *store, const char *name)
{
    embtier_table_options options = table_options();
    embtier_table *table;
    OK(embtier_table_create(store, name, &options, &table));
    return table;
}

struct name {
    char text[16];
};

static struct name name_of(int number)
{
    struct name name;
    snprintf(name.text, sizeof name.text, "t%d", number);
    return name;
}

static void create_and_drop(int i)
{
    embtier_table *table = create(writer, name_of(i).text);
    OK(embtier_upsert(table, keys, ROWS, rows, NULL));
    OK(embtier_table_drop(writer, info_of(table).name));
}

Test(lifetimes, a_dropped_table_costs_its_handle_and_its_name)
{
    writer = open_store("store", false);
    require_level(create_and_drop, 10000, 20);
    embtier_abandon(writer);
}

static void fail_to_create(int i)
{
    embtier_table_options options = table_options();
    embtier_table *table;
    options.max_batch = 100000000;
    REFUSED(embtier_table_create(writer, name_of(i).text, &options, &table), EMBTIER_FULL, "");
}

Test(lifetimes, a_failed_create_costs_nothing)
{
    writer = open_store("store", false);
    require_level(fail_to_create, 1000, 0);
    embtier_abandon(writer);
}

static void replace_and_follow(int i)
{
    if (i > 0) OK(embtier_table_drop(writer, "t"));
    embtier_table *table = create(writer, "t");
    OK(embtier_upsert(table, keys, ROWS, rows, NULL));
    OK(embtier_commit(writer, NULL, 0, NULL));
    OK(embtier_refresh(reader));
    if (i % 2) return;
    embtier_scan *scan;
    OK(embtier_table_open(reader, "t", &table));
    OK(embtier_prefetch(table, keys, ROWS, NULL));
    OK(embtier_scan_open(table, &scan));
    embtier_scan_close(scan);
    COMPARE(info_of(table).rows, ==, ROWS);
}

Test(lifetimes, a_table_that_is_replaced_under_a_reader_costs_its_handles)
{
    writer = open_store("store", false);
    reader = open_store("store", true);
    require_level(replace_and_follow, rig_length(60), 20);
    embtier_abandon(reader);
    embtier_abandon(writer);
}

static void fail_to_refresh_or_open(int i)
{
    embtier_store_options options = rig_options();
    options.max_batch = EMBTIER_MAX_CALL_KEYS; /* The open fails once it has loaded the table. */
    REQUIRE(embtier_refresh(reader) != EMBTIER_OK);
    if (i % 4 == 0) REQUIRE(try_open(&options) == EMBTIER_FULL);
}

Test(lifetimes, a_failed_refresh_or_open_costs_nothing)
{
    writer = open_store("store", false);
    reader = open_store("store", true);
    OK(embtier_upsert(create(writer, "t"), keys, ROWS, rows, NULL));
    OK(embtier_close(writer));
    glob_t segments;
    REQUIRE(glob("store/*.segment", 0, NULL, &segments) == 0 && segments.gl_pathc == 1);
    REQUIRE(unlink(segments.gl_pathv[0]) == 0);
    globfree(&segments);
    require_level(fail_to_refresh_or_open, 1000, 0);
    embtier_abandon(reader);
}

static void fail_to_apply(int i)
{
    (void)i;
    REFUSED(embtier_apply_delta(writer, "delta"), EMBTIER_FULL, "max_batch");
}

Test(lifetimes, a_refused_delta_costs_nothing)
{
    embtier_store_options options = rig_options();
    embtier_table_options large = table_options();
    embtier_table *table;
    options.dram_bytes = 64 * MIB;
    large.max_batch = 100000;
    OK(embtier_open(&options, &writer));
    OK(embtier_snapshot(writer, "copy"));
    OK(embtier_table_create(writer, "t", &large, &table));
    OK(embtier_export_delta(writer, "delta", "copy"));
    OK(embtier_close(writer));
    writer = open_store("copy", false);
    require_level(fail_to_apply, 1000, 0);
    embtier_abandon(writer);
}

static void ship_a_replacement(int i)
{
    if (i > 0) OK(embtier_table_drop(writer, "t"));
    OK(embtier_upsert(create(writer, "t"), keys, ROWS, rows, NULL));
    OK(embtier_export_delta(writer, "delta", "base"));
    tree_remove("base");
    OK(embtier_snapshot(writer, "base"));
    OK(embtier_apply_delta(reader, "delta"));
    tree_remove("delta");
}

Test(lifetimes, snapshots_and_deltas_keep_nothing)
{
    writer = open_store("store", false);
    OK(embtier_snapshot(writer, "base"));
    OK(embtier_snapshot(writer, "copy"));
    reader = open_store("copy", false);
    require_level(ship_a_replacement, rig_length(20), 20);
    embtier_abandon(reader);
    embtier_abandon(writer);
}

static void require_dropped(embtier_table *table)
{
    const int64_t offsets[] = {0, ROWS};
    embtier_feature feature = {.size = sizeof feature, .table = table};
    embtier_table *copy;
    embtier_scan *scan;
    embtier_table_info info;
    uint8_t found[ROWS];
    const embtier_status statuses[] = {
        embtier_lookup(table, keys, ROWS, rows, NULL),
        embtier_lookup_pooled(table, keys, ROWS, offsets, 1, rows, NULL),
        embtier_lookup_many(writer, &feature, 1),
        embtier_apply(table, keys, ROWS, rows, NULL),
        embtier_prefetch(table, keys, ROWS, NULL),
        embtier_upsert(table, keys, ROWS, rows, NULL),
        embtier_remove(table, keys, ROWS, NULL, NULL),
        embtier_contains(table, keys, ROWS, found, NULL),
        embtier_scan_open(table, &scan),
        embtier_set_step(table, 1),
        embtier_restrict(table, 0, EMBTIER_BY_FREQUENCY, NULL),
        embtier_expire(table, 0, NULL),
        embtier_remove_small(table, 1, NULL),
        embtier_get_table_info(table, &info, sizeof info),
        embtier_table_create_from(writer, "copy", NULL, table, &copy)};
    for (size_t i = 0; i < COUNT_OF(statuses); i++) COMPARE(statuses[i], ==, EMBTIER_NOT_FOUND);
}

Test(lifetimes, every_old_handle_stays_dead_and_its_info_readable)
{
    enum { TABLES = 700 };
    static embtier_table *tables[TABLES];
    static embtier_table_info infos[TABLES];
    writer = open_store("store", false);
    for (int i = 0; i < TABLES; i++) {
        embtier_table_options options = table_options();
        embtier_optimizer optimizer;
        embtier_optimizer_init(&optimizer, sizeof optimizer, EMBTIER_SGD);
        optimizer.lr = 1 + i / 2.0;
        options.optimizer = &optimizer;
        OK(embtier_table_create(writer, name_of(i % 300).text, &options, &tables[i]));
        infos[i] = info_of(tables[i]);
        if (i > 0) OK(embtier_table_drop(writer, name_of((i - 1) % 300).text));
    }
    for (int i = 0; i < TABLES - 1; i++) {
        rig_case("table %d", i);
        require_dropped(tables[i]);
        REQUIRE(strcmp(infos[i].name, name_of(i % 300).text) == 0);
        COMPARE(infos[i].optimizer->lr, ==, 1 + i / 2.0);
        COMPARE(infos[i].initializer->kind, ==, infos[TABLES - 1].initializer->kind);
    }
    OK(embtier_lookup(tables[TABLES - 1], keys, ROWS, rows, NULL));
    embtier_abandon(writer);
}

Test(lifetimes, a_scan_outlasts_its_table_and_those_after_it)
{
    writer = open_store("store", false);
    embtier_table *table = create(writer, "t");
    embtier_scan *scan;
    size_t count;
    OK(embtier_upsert(table, keys, ROWS, rows, NULL));
    OK(embtier_scan_open(table, &scan));
    OK(embtier_table_drop(writer, "t"));
    for (int i = 0; i < 3; i++) create(writer, name_of(i).text);
    REFUSED(embtier_scan_next(scan, ROWS, keys, rows, &count, NULL), EMBTIER_NOT_FOUND, "'t'");
    embtier_scan_close(scan);
    embtier_abandon(writer);
}
