/* The threads that reload a hot set, beside upserts, removals and lookups of the same keys. A row
 * that a reload has read must not come back after its key was written or removed. */
#include "race_rig.h"
#include "scratch.h"

#include <embtier.h>
#include <stdio.h>
#include <unistd.h>

enum { DIM = 4, KEYS = 40000, CALL = 100, ROUNDS = 4, REMOVED = -1 };

static embtier_store *store;
static embtier_table *table;
static int64_t keys[KEYS];
static float rows[KEYS][DIM];
static float written[KEYS]; /* The value of all weights of each row, or REMOVED. */

static embtier_stats stats(void)
{
    embtier_stats now;
    OK(embtier_get_stats(store, &now, sizeof now));
    return now;
}

static void check(const int64_t *some, size_t count)
{
    static uint8_t found[KEYS];
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.found = found;
    OK(embtier_lookup(table, some, count, rows, &options));
    for (size_t i = 0; i < count; i++)
        REQUIRE(written[some[i]] == (found[i] ? rows[i][DIM - 1] : REMOVED));
}

static void write_all(const int64_t *some, size_t count, float value)
{
    for (size_t i = 0; i < count; i++) {
        written[some[i]] = value;
        for (size_t d = 0; d < DIM; d++) rows[i][d] = value;
    }
    OK(value == REMOVED ? embtier_remove(table, some, count, NULL, NULL)
                        : embtier_upsert(table, some, count, rows, NULL));
}

/* Each call's keys are spread over the table, so that some are in the blocks being read. */
static void change_some(int call)
{
    int64_t some[CALL];
    for (int i = 0; i < CALL; i++) some[i] = (call + i * (KEYS / CALL)) % KEYS;
    if (call % 3 == 2)
        check(some, CALL);
    else
        write_all(some, CALL, call % 3 ? REMOVED : (float)call);
}

static void reopen(const embtier_store_options *options)
{
    OK(embtier_close(store));
    OK(embtier_open(options, &store));
    OK(embtier_table_open(store, "t", &table));
}

int main(void)
{
    embtier_store_options options = race_begin("reload");
    char hot_set[4096];
    snprintf(hot_set, sizeof hot_set, "%s/hot", race_directory);
    options.hot_set_path = hot_set;
    options.dram_bytes = 16 << 20;
    options.threads = 3;
    embtier_table_options table_options;
    embtier_table_options_init(&table_options, sizeof table_options);
    table_options.dim = DIM;
    OK(embtier_open(&options, &store));
    OK(embtier_table_create(store, "t", &table_options, &table));
    for (int64_t key = 0; key < KEYS; key++) keys[key] = key;

    for (int round = 0; round <= ROUNDS; round++) {
        while (stats().reloading) usleep(1000);
        write_all(keys, KEYS, (float)round);
        check(keys, KEYS);
        reopen(&options);
        /* The first reload runs alone, and must bring each row once. */
        for (int call = 0; stats().reloading; call++)
            round ? change_some(call) : (void)usleep(1000);
        REQUIRE(round || stats().reloaded_rows == KEYS);
        check(keys, KEYS);
        REQUIRE(round || stats().ssd_rows_read == 0);
    }
    /* A close stops a reload that is under way. */
    reopen(&options);
    reopen(&options);
    check(keys, KEYS);
    OK(embtier_close(store));
    scratch_clear();
    return 0;
}
