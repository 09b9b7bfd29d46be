/* Makes every kind of call at once, for ThreadSanitizer and to test the guarantees on threads.
 *
 * The keys of the table "trained" fall into groups. Each apply names one whole group, with
 * gradients of 1, so a row is a known function of its count. That exposes a torn or stale row, and
 * a commit of part of a call shows as a group whose rows differ. Meanwhile, two drivers make every
 * kind of call on tables of their own, and compare those with the model. */
#include "model/compare.h"
#include "model/driver.h"
#include "race_rig.h"
#include "scratch.h"
#include "tiers/ssd/format/packed.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    MAX_GROUPS = 32,
    MAX_COUNT = 100000,
    MIN_TURNS = 4,
    CHURN_DIM = 24,
    CHURN_KEYS = 3000,
    DRIVERS = 2,
    MAX_TABLES = 3 + 3 * DRIVERS
};

struct setting {
    const char *name;
    uint64_t dram_bytes, segment_bytes;
    embtier_policy policy;
    embtier_io_path io_path;
    bool background;
    uint32_t dim;
    size_t groups, group_keys;
    uint64_t pause_ms;   /* The longest pause between an actor's turns. */
    uint64_t pmem_bytes; /* The writer's PMEM is from libpmem, and the reader's from memkind. */
    bool packs;
};

static const struct setting *setting;
static embtier_store *store, *reader;
static embtier_table *trained, *churned;
static embtier_table *_Atomic passing;
static float weight_after[MAX_COUNT]; /* By count; it falls as the count rises. */
static atomic_uint applies_begun[MAX_GROUPS], applies_done[MAX_GROUPS];
/* Each key's version, or 0 if it is absent. Only the thread that writes the table uses this. */
static uint32_t churn_versions[CHURN_KEYS];
static struct mirror mirrors[DRIVERS];
static struct driver drivers[DRIVERS];
static atomic_int actors_short_of_turns;
static atomic_bool time_is_up;

static bool all_are(const float *values, size_t count, float value)
{
    for (size_t i = 0; i < count; i++)
        if (values[i] != value) return false;
    return true;
}

static float *filled(size_t count, float value)
{
    float *values = model_allocate(count, sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = value;
    return values;
}

/* The counters are relaxed, so that the test adds no ordering of its own that would hide a race. */
static unsigned peek(atomic_uint *counter)
{
    return atomic_load_explicit(counter, memory_order_relaxed);
}

static void bump(atomic_uint *counter)
{
    REQUIRE(atomic_fetch_add_explicit(counter, 1, memory_order_relaxed) + 1 < MAX_COUNT);
}

static void pause_ms(long ms)
{
    nanosleep(&(struct timespec){.tv_sec = ms / 1000, .tv_nsec = ms % 1000 * 1000000}, NULL);
}

/* Applies a gradient to each key of a group, as one feature or as two that share the table. */
static void train_group(size_t group, bool in_halves)
{
    int64_t *keys = model_allocate(setting->group_keys, sizeof *keys);
    float *gradients = filled(setting->group_keys * setting->dim, 1);
    for (size_t i = 0; i < setting->group_keys; i++)
        keys[i] = (int64_t)(group + i * setting->groups);
    /* As in training, a lookup may come first. Other threads then move the rows that it found. */
    float *rows = filled(setting->group_keys * setting->dim, 0);
    if (in_halves) OK(embtier_lookup(trained, keys, setting->group_keys, rows, NULL));
    free(rows);
    bump(&applies_begun[group]);
    size_t half = setting->group_keys / 2;
    embtier_feature halves[2] = {{.size = sizeof *halves,
                                  .table = trained,
                                  .keys = keys,
                                  .key_count = half,
                                  .gradients = gradients}};
    halves[1] = halves[0];
    halves[1].keys += half;
    OK(in_halves ? embtier_apply_many(store, halves, 2)
                 : embtier_apply(trained, keys, setting->group_keys, gradients, NULL));
    bump(&applies_done[group]);
    free(keys);
    free(gradients);
}

static void train(struct rng *rng)
{
    size_t group = rng_below(rng, setting->groups);
    train_group(group, rng_one_in(rng, 2));
}

/* Looks up random keys. In one call, a reader must show each group at one count. */
static void look_up_in(embtier_store *source, struct rng *rng)
{
    embtier_table *table;
    OK(embtier_table_open(source, "trained", &table));
    size_t count = 1 + rng_below(rng, setting->group_keys);
    int64_t *keys = model_allocate(count, sizeof *keys);
    float *rows = model_allocate(count * setting->dim, sizeof *rows);
    for (size_t i = 0; i < count; i++)
        keys[i] = (int64_t)rng_below(rng, setting->groups * setting->group_keys);
    float ceiling[MAX_GROUPS];
    float seen[MAX_GROUPS] = {0};
    for (size_t group = 0; group < MAX_GROUPS; group++)
        ceiling[group] = weight_after[source == store ? peek(&applies_done[group]) : 1];
    /* Each key is a bag of its own. */
    int64_t *offsets = model_allocate(count + 1, sizeof *offsets);
    for (size_t i = 0; i <= count; i++) offsets[i] = (int64_t)i;
    if (rng_one_in(rng, 2)) OK(embtier_prefetch(table, keys, count, NULL));
    OK(rng_one_in(rng, 2) ? embtier_lookup(table, keys, count, rows, NULL)
                          : embtier_lookup_pooled(table, keys, count, offsets, count, rows, NULL));
    free(offsets);
    for (size_t i = 0; i < count; i++) {
        size_t group = (size_t)keys[i] % setting->groups;
        const float *row = rows + i * setting->dim;
        REQUIRE(all_are(row, setting->dim, row[0]));
        REQUIRE(row[0] <= ceiling[group] && row[0] >= weight_after[peek(&applies_begun[group])]);
        REQUIRE(source == store || seen[group] == 0 || seen[group] == row[0]);
        seen[group] = row[0];
    }
    free(keys);
    free(rows);
}

static void look_up(struct rng *rng)
{
    look_up_in(store, rng);
}

static void look_up_in_reader(struct rng *rng)
{
    look_up_in(reader, rng);
}

/* Checks that the scan returns each key once, with an untorn row. If counts_out is given, the rows
 * of each group must also have one count, and the groups' counts must add up to the table's
 * step. */
static void scan_trained(embtier_store *source, uint32_t *counts_out)
{
    enum { CAPACITY = 500 };
    size_t dim = setting->dim;
    size_t key_count = setting->groups * setting->group_keys;
    int64_t keys[CAPACITY];
    uint32_t counts[CAPACITY];
    float *rows = model_allocate(CAPACITY * dim, sizeof *rows);
    bool *seen = model_allocate(key_count, sizeof *seen);
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.slots = model_allocate(CAPACITY * dim, sizeof *options.slots);
    options.counts = counts;

    embtier_table *table;
    embtier_scan *scan;
    OK(embtier_table_open(source, "trained", &table));
    OK(embtier_scan_open(table, &scan));
    size_t total = 0;
    uint64_t applies = 0;
    for (size_t count = 1; count; total += count) {
        OK(embtier_scan_next(scan, CAPACITY, keys, rows, &count, &options));
        for (size_t i = 0; i < count; i++) {
            REQUIRE((uint64_t)keys[i] < key_count && !seen[keys[i]] && counts[i] < MAX_COUNT);
            seen[keys[i]] = true;
            REQUIRE(all_are(rows + i * dim, dim, weight_after[counts[i]]));
            REQUIRE(all_are(options.slots + i * dim, dim, (float)counts[i]));
            if (!counts_out) continue;
            uint32_t *group_count = &counts_out[(size_t)keys[i] % setting->groups];
            if (!*group_count) applies += *group_count = counts[i];
            REQUIRE(*group_count == counts[i]);
        }
    }
    embtier_scan_close(scan);
    embtier_table_info info;
    OK(embtier_get_table_info(table, &info, sizeof info));
    REQUIRE(total == key_count && info.rows == key_count && (!counts_out || info.step == applies));
    free(rows);
    free(seen);
    free(options.slots);
}

static void scan(struct rng *rng)
{
    scan_trained(store, NULL);
    pause_ms((long)rng_below(rng, 100)); /* No file is freed while a scan is open. */
}

static void refresh_and_check_the_commit(struct rng *rng)
{
    uint32_t counts[MAX_GROUPS] = {0};
    OK(embtier_refresh(reader));
    if (rng_one_in(rng, 2)) scan_trained(reader, counts);
}

/* Every weight of a churned row is its version. */
static void check_churned(embtier_table *table, int64_t first, size_t count, bool by_its_writer)
{
    int64_t keys[CHURN_KEYS];
    uint8_t found[CHURN_KEYS];
    uint8_t contained[CHURN_KEYS];
    float *rows = model_allocate(count * CHURN_DIM, sizeof *rows);
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.found = found;
    for (size_t i = 0; i < count; i++) keys[i] = (first + (int64_t)i) % CHURN_KEYS;
    OK(embtier_lookup(table, keys, count, rows, &options));
    OK(embtier_contains(table, keys, count, contained, NULL));
    for (size_t i = 0; i < count; i++) {
        const float *row = rows + i * CHURN_DIM;
        REQUIRE(all_are(row, CHURN_DIM, row[0]) && found[i] == (row[0] != 0));
        if (by_its_writer)
            REQUIRE(row[0] == (float)churn_versions[keys[i]] && contained[i] == found[i]);
    }
    free(rows);
}

static void churn(struct rng *rng)
{
    int64_t keys[200];
    size_t count = 1 + rng_below(rng, 200);
    uint32_t version = rng_one_in(rng, 3) ? 0 : 1 + (uint32_t)rng_below(rng, 1000000);
    for (size_t i = 0; i < count; i++) {
        keys[i] = (int64_t)rng_below(rng, CHURN_KEYS);
        churn_versions[keys[i]] = version;
    }
    float *rows = filled(count * CHURN_DIM, (float)version);
    OK(version ? embtier_upsert(churned, keys, count, rows, NULL)
               : embtier_remove(churned, keys, count, NULL, NULL));
    free(rows);
    check_churned(churned, keys[0], 300, true);
}

static void look_up_churned(struct rng *rng)
{
    check_churned(churned, (int64_t)rng_below(rng, CHURN_KEYS), 500, false);
}

static void commit(struct rng *rng)
{
    uint64_t meta = rng_next(rng);
    OK(embtier_commit(store, &meta, sizeof meta, NULL));
    pause_ms(20);
}

static void compact_snapshot_or_verify(struct rng *rng)
{
    char path[PATH_MAX];
    char file[PATH_MAX];
    OK(setting->packs && rng_one_in(rng, 2) ? embtier_pack(store) : embtier_compact(store));
    if (rng_one_in(rng, 2)) {
        (void)snprintf(path, sizeof path, "%s/store", race_directory);
        OK(embtier_verify(path, NULL));
    } else {
        (void)snprintf(path, sizeof path, "%s/snapshot", race_directory);
        (void)snprintf(file, sizeof file, "%s/delta", race_directory);
        OK(embtier_snapshot(store, path));
        OK(embtier_export_delta(store, file, path));
        tree_remove(path);
    }
    pause_ms(100);
}

static embtier_table *create(const char *name, uint32_t dim)
{
    struct model_spec spec = model_spec(name, dim, EMBTIER_ADAGRAD);
    spec.initializer.kind = EMBTIER_CONSTANT;
    spec.optimizer.lr = 1;
    embtier_table_options options = model_table_options(&spec);
    embtier_table *table;
    OK(embtier_table_create(store, name, &options, &table));
    return table;
}

static void drop_and_create(struct rng *rng)
{
    pause_ms((long)rng_below(rng, 30));
    OK(embtier_table_drop(store, "passing"));
    passing = create("passing", CHURN_DIM);
}

static void use_a_table_that_may_be_dropped(struct rng *rng)
{
    enum { COUNT = 300 };
    int64_t keys[COUNT];
    float *rows = filled((size_t)COUNT * CHURN_DIM, 1);
    for (size_t i = 0; i < COUNT; i++) keys[i] = (int64_t)rng_below(rng, CHURN_KEYS);
    embtier_status status = rng_one_in(rng, 2) ? embtier_apply(passing, keys, COUNT, rows, NULL)
                                               : embtier_lookup(passing, keys, COUNT, rows, NULL);
    if (status != EMBTIER_NOT_FOUND) OK(status);
    free(rows);
    pause_ms(1);
}

static void start_driver(size_t index)
{
    struct driver_plan plan = driver_default_plan();
    for (int call = DRIVER_COMMIT; call < DRIVER_CALL_KINDS; call++) plan.odds[call] = 0;
    for (int call = DRIVER_RESTRICT; call <= DRIVER_SET_STEP; call++) plan.odds[call] = 10;
    plan.odds[DRIVER_LOAD] = setting->packs ? 10 : 0;
    plan.prefix = index ? "right" : "left";
    plan.dims[0] = 9;
    plan.dims[2] = 0;
    plan.key_range = 800;
    plan.max_keys = 200;
    mirror_init(&mirrors[index], &(embtier_store_options){.path = race_directory});
    mirrors[index].store = store;
    driver_init(&drivers[index], &mirrors[index], &plan, setting->groups + 100 * index);
}

static void drive(size_t index)
{
    for (int call = 0; call < 4; call++) {
        embtier_status status = driver_step(&drivers[index]);
        if (status != EMBTIER_OK) DIE(drivers[index].last, mirror_error(&mirrors[index], status));
    }
}

static void drive_left(struct rng *rng)
{
    (void)rng;
    drive(0);
}

static void drive_right(struct rng *rng)
{
    (void)rng;
    drive(1);
}

static void require_driven_tables(embtier_store *source)
{
    for (size_t index = 0; index < DRIVERS; index++) {
        const struct model *model = mirrors[index].live;
        driver_stop(&drivers[index]);
        for (size_t t = 0; t < model->table_count; t++) {
            embtier_table *table;
            OK(embtier_table_open(source, model->tables[t]->spec.name, &table));
            const char *wrong = model_compare_table(model->tables[t], table);
            if (wrong) DIE("the comparison", wrong);
        }
    }
}

/* Reads every table in one call, while other threads may be pruning or dropping them. */
static void look_up_everywhere(struct rng *rng)
{
    enum { COUNT = 100, ROW_FLOATS = 128 };
    embtier_table *tables[MAX_TABLES];
    embtier_feature features[MAX_TABLES];
    int64_t keys[COUNT];
    size_t count;
    float *rows = model_allocate((size_t)MAX_TABLES * COUNT * ROW_FLOATS, sizeof *rows);
    for (size_t i = 0; i < COUNT; i++) keys[i] = driver_key(rng_below(rng, 800));
    OK(embtier_table_list(store, tables, MAX_TABLES, &count));
    for (size_t t = 0; t < count; t++)
        features[t] = (embtier_feature){.size = sizeof *features,
                                        .table = tables[t],
                                        .keys = keys,
                                        .key_count = COUNT,
                                        .rows_out = rows + t * COUNT * ROW_FLOATS};
    embtier_status status = rng_one_in(rng, 2) ? embtier_lookup_many(store, features, count)
                                               : embtier_prefetch_many(store, features, count);
    if (status != EMBTIER_NOT_FOUND) OK(status);
    free(rows);
}

static void read_stats(struct rng *rng)
{
    embtier_store *source = rng_one_in(rng, 2) ? store : reader;
    embtier_stats stats;
    embtier_tier_stats tier;
    embtier_table *tables[MAX_TABLES];
    size_t count;
    uint64_t meta;
    OK(embtier_get_stats(source, &stats, sizeof stats));
    OK(embtier_get_tier_stats(source, EMBTIER_TIER_SSD, &tier, sizeof tier));
    OK(embtier_get_tier_stats(source, EMBTIER_TIER_DRAM, &tier, sizeof tier));
    REQUIRE(tier.bytes <= setting->dram_bytes && !stats.refusing_writes);
    OK(embtier_table_list(source, tables, MAX_TABLES, &count));
    REQUIRE(count >= 2 && count <= MAX_TABLES);
    OK(embtier_get_meta(source, &meta, sizeof meta, &count));
    pause_ms(2);
}

struct actor {
    void (*turn)(struct rng *rng);
    struct rng rng;
    pthread_t thread;
};

static void *act(void *argument)
{
    struct actor *actor = argument;
    long spare_turns = 0;
    for (int turns = 1; !time_is_up || actors_short_of_turns; turns++) {
        actor->turn(&actor->rng);
        if (turns == MIN_TURNS) actors_short_of_turns--;
        spare_turns += time_is_up && turns >= MIN_TURNS;
        /* A commit waits for compaction, which needs its share of the CPU. Once time is up, the
         * actors pause for longer and longer, so that the slowest ones get their MIN_TURNS. */
        pause_ms((long)rng_below(&actor->rng, setting->pause_ms) * (1 + 4 * spare_turns));
    }
    return NULL;
}

static void run_actors(void)
{
    void (*const turns[])(struct rng *) = {train,
                                           train,
                                           train,
                                           look_up,
                                           look_up,
                                           churn,
                                           look_up_churned,
                                           scan,
                                           commit,
                                           compact_snapshot_or_verify,
                                           drop_and_create,
                                           use_a_table_that_may_be_dropped,
                                           drive_left,
                                           drive_right,
                                           look_up_everywhere,
                                           read_stats,
                                           refresh_and_check_the_commit,
                                           look_up_in_reader};
    enum { ACTORS = sizeof turns / sizeof *turns };
    struct actor actors[ACTORS];
    actors_short_of_turns = ACTORS;
    time_is_up = false;
    for (size_t i = 0; i < ACTORS; i++) {
        actors[i] = (struct actor){.turn = turns[i], .rng = {i}};
        REQUIRE(pthread_create(&actors[i].thread, NULL, act, &actors[i]) == 0);
    }
    const char *ms = getenv("EMBTIER_RACE_MS");
    pause_ms(ms ? strtol(ms, NULL, 10) : 1000);
    time_is_up = true;
    for (size_t i = 0; i < ACTORS; i++) pthread_join(actors[i].thread, NULL);
}

static void require_every_update(embtier_store *source)
{
    uint32_t counts[MAX_GROUPS] = {0};
    scan_trained(source, counts);
    for (size_t group = 0; group < setting->groups; group++)
        REQUIRE(counts[group] == peek(&applies_done[group]));
    embtier_table *table;
    OK(embtier_table_open(source, "churned", &table));
    check_churned(table, 0, CHURN_KEYS, true);
    require_driven_tables(source);
}

static void run(void)
{
    embtier_store_options options = race_begin(setting->name);
    options.dram_bytes = setting->dram_bytes;
    options.segment_bytes = setting->segment_bytes;
    options.policy = setting->policy;
    options.io_path = setting->io_path;
    options.background = setting->background;
    options.threads = 3;
    if (setting->packs) {
        options.pack_above_rows = 500;
        packed_fingerprints_per_key = 2;
    }
    if (setting->pmem_bytes) {
        options.pmem_bytes = setting->pmem_bytes;
        options.pmem_path = race_directory;
        options.pmem_kind = EMBTIER_PMEM_LIBPMEM;
    }
    OK(embtier_open(&options, &store));
    trained = create("trained", setting->dim);
    churned = create("churned", CHURN_DIM);
    passing = create("passing", CHURN_DIM);
    memset(churn_versions, 0, sizeof churn_versions);
    for (size_t group = 0; group < setting->groups; group++) {
        applies_begun[group] = applies_done[group] = 0;
        train_group(group, false);
    }
    OK(embtier_commit(store, NULL, 0, NULL));
    options.readonly = true;
    options.pmem_kind = EMBTIER_PMEM_MEMKIND;
    OK(embtier_open(&options, &reader));
    for (size_t index = 0; index < DRIVERS; index++) start_driver(index);

    run_actors();

    require_every_update(store);
    embtier_stats stats;
    OK(embtier_get_stats(store, &stats, sizeof stats));
    printf("%s: %" PRIu64 " commits, %" PRIu64 " evictions, %" PRIu64 " rows read, %" PRIu64
           " rows compacted\n",
           setting->name, stats.commit, stats.evictions, stats.ssd_rows_read, stats.compacted_rows);
    REQUIRE(stats.evictions && stats.ssd_rows_read && stats.compacted_segments);
    REQUIRE(setting->packs == (stats.packed_rows > 0));
    embtier_tier_stats pmem = {0};
    embtier_get_tier_stats(store, EMBTIER_TIER_PMEM, &pmem, sizeof pmem);
    REQUIRE(!setting->pmem_bytes || pmem.promotions);
    OK(embtier_close(store));
    OK(embtier_refresh(reader));
    require_every_update(reader);
    OK(embtier_close(reader));
    for (size_t index = 0; index < DRIVERS; index++) {
        mirrors[index].store = NULL;
        mirror_free(&mirrors[index]);
    }
    scratch_clear();
}

int main(void)
{
    static const struct setting settings[] = {
        {"smallest budget", 1 << 20, 1 << 18, EMBTIER_POLICY_LFU, EMBTIER_IO_AUTO, true, 32, 16,
         300, 20, 0, false},
        {"pread, no background thread", 1 << 20, 1 << 18, EMBTIER_POLICY_TIMESTAMP,
         EMBTIER_IO_PREAD, false, 32, 2, 3000, 60, 0, false},
        {"several stripes", 8 << 20, 2 << 20, EMBTIER_POLICY_LRU, EMBTIER_IO_AUTO, true, 32, 3,
         12000, 100, 0, false},
        {"with PMEM", 1 << 20, 1 << 18, EMBTIER_POLICY_LFU, EMBTIER_IO_AUTO, true, 32, 16, 500, 20,
         1 << 20, false},
        {"packing", 8 << 20, 1 << 18, EMBTIER_POLICY_LRU, EMBTIER_IO_AUTO, true, 128, 16, 600, 20,
         0, true},
        {"packing, with PMEM", 1 << 20, 1 << 18, EMBTIER_POLICY_LFU, EMBTIER_IO_AUTO, true, 32, 16,
         500, 20, 1 << 20, true}};
    for (size_t count = 1; count < MAX_COUNT; count++)
        weight_after[count] = weight_after[count - 1] - 1 / (sqrtf((float)count) + 1e-10F);
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++) {
        setting = &settings[i];
        run();
    }
    return 0;
}
