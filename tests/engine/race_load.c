/* A bulk load beside lookups, commits and compaction. The load's upserts skip the search for
 * existing rows, yet each also overwrites a few watched keys, which the lookups keep bringing into
 * the cache. */
#include "race_rig.h"
#include "scratch.h"

#include <embtier.h>
#include <pthread.h>
#include <stdatomic.h>

enum { DIM = 64, CALL = 256, WATCHED = 8, CALLS = 400, FIRST_CALLS = 40 };

static embtier_store *store;
static embtier_table *table;
static atomic_int calls_done; /* Every weight of a row is the number of the call that wrote it. */

static int calls_so_far(void)
{
    return atomic_load_explicit(&calls_done, memory_order_relaxed);
}

static void check_watched(void)
{
    static const int64_t keys[WATCHED] = {0, 1, 2, 3, 4, 5, 6, 7};
    float rows[WATCHED][DIM];
    float oldest = (float)calls_so_far();
    OK(embtier_lookup(table, keys, WATCHED, rows, NULL));
    for (size_t i = 0; i < WATCHED; i++)
        for (size_t d = 0; d < DIM; d++) REQUIRE(rows[i][d] == rows[i][0] && rows[i][d] >= oldest);
}

static void load_some(void)
{
    static float rows[CALL * DIM];
    int64_t keys[CALL];
    int call = calls_so_far() + 1;
    for (int i = 0; i < CALL; i++) keys[i] = i < WATCHED ? i : call * CALL + i;
    for (int i = 0; i < CALL * DIM; i++) rows[i] = (float)call;
    OK(embtier_upsert(table, keys, CALL, rows, NULL));
    atomic_store_explicit(&calls_done, call, memory_order_relaxed);
    check_watched();
}

static void *look_up(void *unused)
{
    while (calls_so_far() < CALLS) check_watched();
    return unused;
}

static void *compact(void *unused)
{
    while (calls_so_far() < CALLS) OK(embtier_compact(store));
    return unused;
}

static void check_whole(void)
{
    embtier_table_info info;
    OK(embtier_table_open(store, "t", &table));
    OK(embtier_get_table_info(table, &info, sizeof info));
    REQUIRE(info.rows == WATCHED + CALLS * (CALL - WATCHED));
    check_watched();
}

int main(void)
{
    embtier_store_options options = race_begin("bulk load");
    options.dram_bytes = EMBTIER_MIN_DRAM_BYTES;
    embtier_table_options table_options;
    embtier_table_options_init(&table_options, sizeof table_options);
    table_options.dim = DIM;
    OK(embtier_open(&options, &store));
    OK(embtier_table_create(store, "t", &table_options, &table));
    while (calls_so_far() < FIRST_CALLS) load_some();

    void *(*const turns[])(void *) = {look_up, look_up, compact};
    pthread_t threads[3];
    for (size_t i = 0; i < 3; i++) REQUIRE(pthread_create(&threads[i], NULL, turns[i], NULL) == 0);
    while (calls_so_far() < CALLS) load_some();
    for (size_t i = 0; i < 3; i++) pthread_join(threads[i], NULL);

    /* Only an upsert that skipped the search drops a cached row, which a lookup must then read
     * back. So these SSD hits show that the bulk path ran. */
    embtier_stats stats;
    OK(embtier_get_stats(store, &stats, sizeof stats));
    embtier_tier_stats ssd;
    OK(embtier_get_tier_stats(store, EMBTIER_TIER_SSD, &ssd, sizeof ssd));
    REQUIRE(ssd.hits >= WATCHED * CALLS / 2);
    check_whole();
    OK(embtier_close(store));
    OK(embtier_open(&options, &store));
    check_whole();
    OK(embtier_close(store));
    scratch_clear();
    return 0;
}
