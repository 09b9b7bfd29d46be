/* The LRU policy against the hit counts of an exact LRU on real traces, read from EMBTIER_DATA. */
#include "rig.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

RIG_SUITE(traces);

/* Rows are wide so that each cache is well above the smallest budget. */
enum { MAX_IDS = 200000, DIM = 192, BATCH = 64 };

static char *read_data(const char *name)
{
    const char *directory = getenv("EMBTIER_DATA");
    if (!directory || !*directory) cr_skip_test("set EMBTIER_DATA to the directory of %s", name);
    char path[PATH_MAX];
    size_t bytes;
    (void)snprintf(path, sizeof path, "%s/%s", directory, name);
    return (char *)load_file(path, &bytes);
}

static void add_id(struct keys *ids, uint64_t column, uint64_t value)
{
    if (!ids->at) ids->at = rig_memory(MAX_IDS, sizeof *ids->at);
    REQUIRE(ids->count < MAX_IDS);
    ids->at[ids->count++] = (int64_t)(column << 48 | value);
}

static void require_hits(struct keys ids, size_t distinct, uint64_t cache_rows, double exact_hits)
{
    struct model_spec spec = model_spec("t", DIM, EMBTIER_SGD);
    embtier_table_options table_options = model_table_options(&spec);
    embtier_store_options options = rig_options();
    options.policy = EMBTIER_POLICY_LRU;
    options.segment_bytes = 0;
    rig_start(&options);
    embtier_table *table = rig_create_as(&spec);
    float *rows = rig_memory(ids.count * DIM, sizeof *rows);
    OK(embtier_upsert(table, ids.at, ids.count, rows, NULL));
    COMPARE(stats_of(rig.store).rows, ==, distinct);

    OK(embtier_dram_for_rows(&options, &table_options, cache_rows, &rig.options.dram_bytes));
    rig_reopen();
    table = rig_table("t");
    for (size_t at = 0; at < ids.count; at += BATCH) {
        size_t count = ids.count - at < BATCH ? ids.count - at : BATCH;
        OK(embtier_lookup(table, ids.at + at, count, rows, NULL));
    }
    /* A key repeated within a batch misses once, as it would if the ids came one at a time. */
    double hits = (double)(ids.count - stats_of(rig.store).misses);
    rig_case("%.0f hits with %" PRIu64 " rows", hits, tier_of(rig.store, EMBTIER_TIER_DRAM).rows);
    COMPARE(fabs(hits - exact_hits) / (double)ids.count, <, 0.02);
}

Test(traces, criteo)
{
    enum { FIRST_ID_COLUMN = 14 };
    struct keys ids = {0};
    char *text = read_data("criteo_8k_train.tsv");
    while (text) {
        char *line = strsep(&text, "\n");
        for (uint64_t column = 0; line; column++) {
            const char *field = strsep(&line, "\t");
            if (column >= FIRST_ID_COLUMN && *field)
                add_id(&ids, column, strtoull(field, NULL, 16));
        }
    }
    COMPARE(ids.count, ==, 165865);
    require_hits(ids, 34431, 3443, 108570);
}

struct rating {
    uint64_t user, movie, time, line;
};

static int by_time_then_line(const void *left, const void *right)
{
    const struct rating *a = left;
    const struct rating *b = right;
    if (a->time != b->time) return a->time < b->time ? -1 : 1;
    return (a->line > b->line) - (a->line < b->line);
}

/* Parses the number at *text, and steps over it and the "::" or newline that follows. */
static uint64_t next_number(char **text)
{
    uint64_t number = strtoull(*text, text, 10);
    *text += strspn(*text, ":\r\n");
    return number;
}

Test(traces, movietweetings)
{
    enum { RATINGS = 100000 };
    char *text = read_data("movietweetings_100k_ratings.dat");
    struct rating *ratings = rig_memory(RATINGS, sizeof *ratings);
    for (size_t i = 0; i < RATINGS; i++) {
        ratings[i].user = next_number(&text);
        ratings[i].movie = next_number(&text);
        next_number(&text);
        ratings[i].time = next_number(&text);
        ratings[i].line = i;
    }
    qsort(ratings, RATINGS, sizeof *ratings, by_time_then_line);
    struct keys ids = {0};
    for (size_t i = 0; i < RATINGS; i++) {
        add_id(&ids, 0, ratings[i].user);
        add_id(&ids, 1, ratings[i].movie);
    }
    require_hits(ids, 27060, 2706, 120843);
}

Test(traces, cloudphysics)
{
    struct keys ids = {0};
    for (char *text = read_data("cloudPhysicsIO.txt"); *text;) add_id(&ids, 0, next_number(&text));
    COMPARE(ids.count, ==, 113872);
    require_hits(ids, 48974, 4897, 22215);
}
