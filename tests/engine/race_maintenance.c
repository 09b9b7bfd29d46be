/* Pruning, deltas, rollbacks and a disk that keeps failing, beside lookups and commits. In each
 * round a window of keys moves on, and every weight of its rows becomes the round's number. */
#include "race_rig.h"
#include "scratch.h"

#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

enum { DIM = 64, WINDOW = 6000, STRIDE = 500, ROUNDS = 9, SAMPLE = 128 };

static embtier_store *source, *replica;
static embtier_table *source_table, *replica_table;
static atomic_bool done;
static int failed_calls;

/* Files cannot grow past their first page while the limit holds. */
static void limit_files(bool limited)
{
    struct rlimit limit;
    REQUIRE(getrlimit(RLIMIT_FSIZE, &limit) == 0);
    limit.rlim_cur = limited ? 4096 : limit.rlim_max;
    REQUIRE(setrlimit(RLIMIT_FSIZE, &limit) == 0);
}

/* Repeats a call until it succeeds. Another thread's write may still be failing as the limit is
 * lifted, so that can take a few tries. */
#define UNTIL_OK(call)                                                                             \
    for (embtier_status status; (status = (call)) != EMBTIER_OK; limit_files(false))               \
    REQUIRE(status == EMBTIER_IO && ++failed_calls < 100 * ROUNDS)

/* A lookup on the replica must see all its rows from one round. On the source, each row must be
 * from some round. */
static void *look_up(void *table)
{
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.missing = EMBTIER_MISSING_ZEROS;
    for (int64_t turn = 0; !done; turn++) {
        int64_t keys[SAMPLE];
        float rows[SAMPLE][DIM], newest = 0;
        for (int i = 0; i < SAMPLE; i++) keys[i] = (turn + i * 83) % (WINDOW + ROUNDS * STRIDE);
        OK(embtier_lookup(table, keys, SAMPLE, rows, &options));
        for (int i = 0; i < SAMPLE; i++) newest = rows[i][0] > newest ? rows[i][0] : newest;
        for (int i = 0; i < SAMPLE; i++) {
            int64_t place = keys[i] - (int64_t)newest * STRIDE;
            REQUIRE(rows[i][0] == rows[i][DIM - 1]);
            REQUIRE(table != replica_table ||
                    rows[i][0] == (place >= 0 && place < WINDOW ? newest : 0));
        }
    }
    return NULL;
}

static void *commit(void *unused)
{
    for (; !done; usleep(2000)) {
        embtier_status status = embtier_commit(source, NULL, 0, NULL);
        REQUIRE(status == EMBTIER_OK || status == EMBTIER_IO);
        REQUIRE(embtier_check_health(source) != EMBTIER_CORRUPT);
    }
    return unused;
}

struct name {
    char text[PATH_MAX];
};

static struct name name_of(const char *kind, int round)
{
    struct name name;
    (void)snprintf(name.text, sizeof name.text, "%s/%s-%d", race_directory, kind, round);
    return name;
}

/* A rollback that fails leaves the rows that the disk refused, and the next one discards them. */
static void undo_a_write(const int64_t *keys, const float *rows)
{
    static float other[WINDOW * DIM], found[WINDOW * DIM];
    OK(embtier_tag(source, "round", NULL));
    OK(embtier_upsert(source_table, keys, WINDOW, other, NULL));
    limit_files(true);
    REQUIRE(embtier_rollback(source, "round", NULL, 0) == EMBTIER_IO);
    OK(embtier_lookup(source_table, keys, WINDOW, found, NULL));
    for (int i = 0; i < WINDOW * DIM; i++) REQUIRE(found[i] == 0);
    UNTIL_OK(embtier_rollback(source, "round", NULL, 0));
    OK(embtier_lookup(source_table, keys, WINDOW, found, NULL));
    for (int i = 0; i < WINDOW * DIM; i++) REQUIRE(found[i] == rows[i]);
}

static void run_round(int round)
{
    static int64_t keys[WINDOW];
    static float rows[WINDOW * DIM];
    for (int i = 0; i < WINDOW; i++) keys[i] = round * STRIDE + i;
    for (int i = 0; i < WINDOW * DIM; i++) rows[i] = (float)round;
    OK(embtier_set_step(source_table, round));
    limit_files(round % 3 == 1);
    UNTIL_OK(embtier_upsert(source_table, keys, WINDOW, rows, NULL));
    uint64_t removed = 0;
    OK(embtier_expire(source_table, 0, &removed));
    REQUIRE(removed == (round > 1 ? STRIDE : 0));
    if (round % 3 == 0) undo_a_write(keys, rows);
    UNTIL_OK(embtier_export_delta(source, name_of("delta", round).text,
                                  name_of("base", round - 1).text));
    UNTIL_OK(embtier_snapshot(source, name_of("base", round).text));
    limit_files(round % 3 == 2);
    UNTIL_OK(embtier_apply_delta(replica, name_of("delta", round).text));

    embtier_table_info info;
    OK(embtier_get_table_info(replica_table, &info, sizeof info));
    REQUIRE(info.rows == WINDOW);
    OK(embtier_lookup(replica_table, keys, WINDOW, rows, NULL));
    for (int i = 0; i < WINDOW * DIM; i++) REQUIRE(rows[i] == (float)round);
}

int main(void)
{
    embtier_store_options options = race_begin("maintenance");
    options.dram_bytes = EMBTIER_MIN_DRAM_BYTES;
    embtier_table_options table_options;
    embtier_table_options_init(&table_options, sizeof table_options);
    table_options.dim = DIM;
    REQUIRE(signal(SIGXFSZ, SIG_IGN) != SIG_ERR);
    struct name copy = name_of("replica", 0);
    OK(embtier_open(&options, &source));
    OK(embtier_table_create(source, "t", &table_options, &source_table));
    OK(embtier_snapshot(source, name_of("base", 0).text));
    OK(embtier_snapshot(source, copy.text));
    options.path = copy.text;
    OK(embtier_open(&options, &replica));
    OK(embtier_table_open(replica, "t", &replica_table));

    pthread_t threads[3];
    REQUIRE(pthread_create(&threads[0], NULL, look_up, source_table) == 0);
    REQUIRE(pthread_create(&threads[1], NULL, look_up, replica_table) == 0);
    REQUIRE(pthread_create(&threads[2], NULL, commit, NULL) == 0);
    for (int round = 1; round <= ROUNDS; round++) run_round(round);
    done = true;
    for (size_t i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    REQUIRE(failed_calls >= 2 * ROUNDS / 3);
    OK(embtier_close(source));
    OK(embtier_close(replica));
    OK(embtier_verify(copy.text, NULL));
    scratch_clear();
    return 0;
}
