/* Tags and rollbacks beside training, lookups, packing, compaction, scans, snapshots and readers.
 * Each step adds 1 to every weight of every row, so in any state all weights equal the table's
 * step, plus what they started from. An attached table also returns to its file's rows again and
 * again, so that its first write, which changes the form of its cache, meets the other calls. */
#include "race_rig.h"
#include "scratch.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { DIM = 64, ROWS = 5000, SAMPLE = 128, ROUNDS = 6, ATTACHED_START = 3 };

static embtier_store_options options;
static embtier_store *writer;
static embtier_table *table;
static int64_t all_keys[ROWS];
static atomic_bool done;
static atomic_int steps;
static atomic_bool has_packed;
static bool packs, attaches;

/* Returns the rows' common value, or -1 if they differ. No row may be torn. */
static float common_value(const float *rows, size_t count)
{
    float value = rows[0];
    for (size_t i = 0; i < count; i++) {
        REQUIRE(rows[i * DIM] >= 0 && rows[i * DIM] == rows[i * DIM + DIM - 1]);
        if (rows[i * DIM] != value) value = -1;
    }
    return value;
}

static float look_up_sample(embtier_table *source, int64_t turn)
{
    int64_t keys[SAMPLE];
    float rows[SAMPLE * DIM];
    for (int64_t i = 0; i < SAMPLE; i++) keys[i] = (turn * 7 + i * 83) % ROWS;
    embtier_call_options call;
    embtier_call_options_init(&call, sizeof call);
    uint8_t found[SAMPLE];
    call.found = found;
    OK(embtier_prefetch(source, keys + SAMPLE / 2, SAMPLE / 2, NULL));
    OK(embtier_lookup(source, keys, SAMPLE, rows, &call));
    for (int i = 0; i < SAMPLE; i++) REQUIRE(found[i]);
    return common_value(rows, SAMPLE);
}

static uint64_t step_of(embtier_table *source)
{
    embtier_table_info info;
    OK(embtier_get_table_info(source, &info, sizeof info));
    REQUIRE(info.rows == ROWS);
    return info.step + (attaches ? ATTACHED_START : 0);
}

/* A scan must return every key once. With a value that is not negative, every row must have it. */
static void scan_all(embtier_table *source, float value)
{
    embtier_scan *scan;
    bool seen[ROWS] = {0};
    size_t total = 0;
    OK(embtier_scan_open(source, &scan));
    for (size_t count = 1; count; total += count) {
        int64_t keys[SAMPLE];
        float rows[SAMPLE * DIM];
        OK(embtier_scan_next(scan, SAMPLE, keys, rows, &count, NULL));
        REQUIRE(count == 0 || common_value(rows, count) == value || value < 0);
        for (size_t i = 0; i < count; i++) {
            REQUIRE(keys[i] >= 0 && keys[i] < ROWS && !seen[keys[i]]);
            seen[keys[i]] = true;
        }
    }
    embtier_scan_close(scan);
    REQUIRE(total == ROWS);
}

static embtier_store *open_reader(const char *path, const char *version, embtier_table **table_out)
{
    embtier_store_options reading = options;
    reading.path = path;
    reading.readonly = true;
    reading.version = version;
    embtier_store *store;
    OK(embtier_open(&reading, &store));
    OK(embtier_table_open(store, "t", table_out));
    return store;
}

/* Checks that a commit or a version is one whole state, and returns its step. */
static uint64_t check_state(const char *path, const char *version)
{
    embtier_table *source;
    embtier_store *store = open_reader(path, version, &source);
    uint64_t step = step_of(source);
    scan_all(source, (float)step);
    OK(embtier_close(store));
    return step;
}

static void *train(void *unused)
{
    static float gradients[ROWS * DIM];
    for (int i = 0; i < ROWS * DIM; i++) gradients[i] = -1;
    for (; !done; usleep(2000)) {
        OK(embtier_apply(table, all_keys, ROWS, gradients, NULL));
        steps++;
        embtier_stats stats;
        OK(embtier_get_stats(writer, &stats, sizeof stats));
        if (stats.packed_rows) has_packed = true;
    }
    return unused;
}

/* Only a reader promises that the rows of one lookup are from one state. */
static void *look_up(void *source)
{
    for (int64_t turn = 0; !done; turn++, usleep(500))
        REQUIRE(look_up_sample(source, turn) >= 0 || source == table);
    return NULL;
}

static void *scan(void *source)
{
    for (; !done; usleep(5000)) scan_all(source, -1);
    return NULL;
}

static void *follow(void *reader)
{
    embtier_table *source;
    OK(embtier_table_open(reader, "t", &source));
    for (int64_t turn = 0; !done; turn++, usleep(2000)) {
        OK(embtier_refresh(reader));
        REQUIRE(look_up_sample(source, turn) == (float)step_of(source));
    }
    return NULL;
}

static void count_moving(void *count, const embtier_version_info *version)
{
    *(int *)count += version->name[0] == 'm';
}

/* The name "moving" is always on some version, however often it moves. */
static void *read_versions(void *reader)
{
    for (; !done; usleep(2000)) {
        int count = 0;
        OK(embtier_list_versions(reader, count_moving, &count));
        OK(embtier_list_versions(writer, count_moving, &count));
        REQUIRE(count == 2);
        check_state(options.path, "moving");
    }
    return NULL;
}

static void *maintain(void *unused)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/snapshot", race_directory);
    for (; !done; usleep(20000)) {
        OK(packs ? embtier_pack(writer) : embtier_compact(writer));
        OK(embtier_snapshot(writer, path));
        check_state(path, NULL);
        tree_remove(path);
    }
    return unused;
}

static void wait_for_a_step(void)
{
    for (int before = steps; steps < before + 2;) usleep(1000);
}

static void run_round(int round)
{
    embtier_tag_options tag;
    embtier_tag_options_init(&tag, sizeof tag);
    tag.commit = round % 2;
    tag.temporary = round % 3;
    OK(embtier_tag(writer, "round", &tag));
    uint64_t step = check_state(options.path, "round");
    if (round % 3 == 1) OK(embtier_keep_version(writer, "round"));
    wait_for_a_step();
    int before = steps;
    OK(embtier_rollback(writer, "round", round % 4 < 2 ? NULL : (const char *[]){"t"},
                        round % 4 >= 2));
    uint64_t now = step_of(table);
    REQUIRE(now >= step && now <= step + (uint64_t)(steps - before) + 1);
    tag.temporary = false;
    for (int i = 0; i < 3; i++) OK(embtier_tag(writer, "moving", &tag));
    OK(embtier_untag(writer, "round"));
    for (int i = 0; attaches && i < 3; i++) {
        OK(embtier_rollback(writer, "untrained", NULL, 0));
        look_up_sample(table, i);
        wait_for_a_step();
    }
}

/* Attaches a safetensors file of bfloat16 rows. */
static void attach(const embtier_table_options *table_options)
{
    char path[PATH_MAX], header[128];
    (void)snprintf(path, sizeof path, "%s/tensor", race_directory);
    uint64_t length =
        (uint64_t)snprintf(header, sizeof header,
                           "{\"w\":{\"dtype\":\"BF16\",\"shape\":[%d,%d],\"data_offsets\":[0,%d]}}",
                           ROWS, DIM, ROWS * DIM * 2);
    FILE *file = fopen(path, "wb");
    REQUIRE(file && fwrite(&length, sizeof length, 1, file) == 1 && fputs(header, file) >= 0);
    const float start = ATTACHED_START;
    for (int i = 0; i < ROWS * DIM; i++) REQUIRE(fwrite((const char *)&start + 2, 2, 1, file) == 1);
    REQUIRE(fclose(file) == 0);
    embtier_attach_options attach_options = {sizeof attach_options, .table = table_options};
    OK(embtier_attach(writer, "t", path, &attach_options, &table));
    OK(embtier_tag(writer, "untrained", NULL));
}

static void run(void)
{
    options = race_begin(attaches ? "an attached table"
                         : packs  ? "versions and packing"
                                  : "versions");
    done = false;
    if (packs) {
        options.pack_above_rows = ROWS / 10;
        options.segment_bytes = 1 << 18;
    }
    options.dram_bytes = EMBTIER_MIN_DRAM_BYTES;
    options.threads = 2;
    embtier_optimizer optimizer;
    embtier_optimizer_init(&optimizer, sizeof optimizer, EMBTIER_SGD);
    optimizer.lr = 1;
    embtier_table_options table_options;
    embtier_table_options_init(&table_options, sizeof table_options);
    table_options.dim = DIM;
    table_options.optimizer = &optimizer;
    OK(embtier_open(&options, &writer));
    static const float zeros[ROWS * DIM];
    for (int i = 0; i < ROWS; i++) all_keys[i] = i;
    if (attaches) {
        attach(&table_options);
    } else {
        OK(embtier_table_create(writer, "t", &table_options, &table));
        OK(embtier_upsert(table, all_keys, ROWS, zeros, NULL));
    }
    OK(embtier_tag(writer, "moving", NULL));
    embtier_table *followed;
    embtier_store *reader = open_reader(options.path, NULL, &followed);

    const struct {
        void *(*body)(void *);
        void *argument;
    } jobs[] = {{train, NULL},    {look_up, table}, {look_up, followed},     {scan, table},
                {scan, followed}, {follow, reader}, {read_versions, reader}, {maintain, NULL}};
    pthread_t threads[sizeof jobs / sizeof *jobs];
    for (size_t i = 0; i < sizeof jobs / sizeof *jobs; i++)
        REQUIRE(pthread_create(&threads[i], NULL, jobs[i].body, jobs[i].argument) == 0);
    for (int round = 0; round < (attaches ? ROUNDS / 3 : ROUNDS); round++) run_round(round);
    done = true;
    for (size_t i = 0; i < sizeof jobs / sizeof *jobs; i++) pthread_join(threads[i], NULL);
    OK(embtier_close(reader));
    OK(embtier_close(writer));
    OK(embtier_verify(options.path, NULL));
    check_state(options.path, NULL);
    scratch_clear();
    REQUIRE(has_packed == packs);
}

int main(void)
{
    run();
    packs = true;
    run();
    attaches = true;
    run();
    return 0;
}
