/* Fills a run's tables with rows.
 *
 * Rows lie in the log in the order of their writes, and adjacent rows share a read. Writing them by
 * rank or by first use would flatter the SSD, so both kinds of workload are shuffled first. */
#include "key_set.h"
#include "workload.h"

#include <assert.h>
#include <stdlib.h>
#include <sys/param.h>

enum { CHUNK_KEYS = 4096, CHUNK_FLOATS = 1 << 18 };
/* The most keys that wait to be shuffled, for one table and for all. */
enum { SHUFFLE_KEYS = 1 << 18, ALL_SHUFFLE_KEYS = 1 << 22 };

/* The ranks from here on give the keys of rows that no id names. */
#define FIRST_UNUSED_RANK (UINT64_C(1) << 62)
#define PROGRESS_LABEL "Storing rows"

/* Gathers one table's keys at a time into upserts of a bounded size. */
struct loader {
    embtier_table *table;
    size_t count, capacity;
    int64_t keys[CHUNK_KEYS];
    _Alignas(double) float rows[CHUNK_FLOATS];
};

static struct loader *new_loader(void)
{
    struct loader *loader = cli_allocate(1, sizeof *loader);
    workload_fill_floats(loader->rows, CHUNK_FLOATS);
    return loader;
}

static bool begin_table(struct loader *loader, embtier_table *table)
{
    embtier_table_info info;
    if (!cli_engine_ok(embtier_get_table_info(table, &info, sizeof info))) return false;
    loader->table = table;
    loader->capacity =
        MIN(sizeof loader->rows / info.dim / row_type_info(info.row_type).value_bytes, CHUNK_KEYS);
    return true;
}

static bool flush_rows(struct loader *loader)
{
    size_t count = loader->count;
    loader->count = 0;
    return cli_engine_ok(embtier_upsert(loader->table, loader->keys, count, loader->rows, NULL));
}

static bool add_row(struct loader *loader, int64_t key)
{
    loader->keys[loader->count++] = key;
    return loader->count < loader->capacity || flush_rows(loader);
}

static uint64_t greatest_common_divisor(uint64_t a, uint64_t b)
{
    while (b != 0) {
        uint64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* Stores key_count ranks in a scattered order. A stride coprime to the count visits each rank once,
 * and one near the golden ratio spreads the hot ranks evenly. */
static bool store_ranks(struct loader *loader, embtier_table *table, uint64_t first_rank,
                        uint64_t key_count)
{
    uint64_t stride = (uint64_t)((double)key_count * 0.6180339887);
    while (greatest_common_divisor(stride, key_count) != 1) stride++;
    if (!begin_table(loader, table)) return false;
    for (uint64_t done = 0, rank = 0; done < key_count; done++) {
        if (!add_row(loader, zipf_key(first_rank + rank))) return false;
        rank = (rank + stride) % key_count;
        if (done % CHUNK_KEYS == 0) cli_progress(PROGRESS_LABEL, done, key_count);
    }
    return flush_rows(loader);
}

static bool store_set(struct loader *loader, embtier_table *table, struct key_set *set,
                      uint64_t *stored_rows)
{
    if (!begin_table(loader, table)) return false;
    for (size_t slot = 0; slot < set->slot_count; slot++)
        if (set->is_used[slot] && !add_row(loader, set->keys[slot])) return false;
    *stored_rows += set->count;
    key_set_clear(set);
    return flush_rows(loader);
}

/* Stores a trace's distinct keys, which wait in each table's set of fresh ones. The table itself
 * records which keys were seen, so this needs no memory per key. */
static bool store_spooled(struct loader *loader, struct workload *workload,
                          embtier_table *const *tables, uint64_t *stored_rows)
{
    size_t table_count = workload->options->table_count;
    assert(table_count > 0);
    size_t capacity = MAX(MIN(SHUFFLE_KEYS, ALL_SHUFFLE_KEYS / table_count), CHUNK_KEYS);
    size_t *counts = cli_allocate(table_count, sizeof *counts);
    struct key_set *fresh = cli_allocate(table_count, sizeof *fresh);
    bool ok = true;
    for (size_t t = 0; t < table_count && ok; t++)
        ok = key_set_init(&fresh[t], capacity) || REFUSE("out of memory");
    for (uint64_t done = 0; done < workload->id_count && ok; done += CHUNK_KEYS) {
        int64_t keys[CHUNK_KEYS];
        uint8_t found[CHUNK_KEYS];
        ok = workload_next(workload, MIN(workload->id_count - done, CHUNK_KEYS), keys, counts);
        for (size_t t = 0, first = 0; t < table_count && ok; first += counts[t++]) {
            if (counts[t] == 0) continue;
            if (fresh[t].count + counts[t] > capacity)
                ok = store_set(loader, tables[t], &fresh[t], &stored_rows[t]);
            ok = ok &&
                 cli_engine_ok(embtier_contains(tables[t], keys + first, counts[t], found, NULL));
            for (size_t i = 0; i < counts[t] && ok; i++)
                if (!found[i]) key_set_add(&fresh[t], keys[first + i]);
        }
        cli_progress(PROGRESS_LABEL, done, workload->id_count);
    }
    for (size_t t = 0; t < table_count; t++) {
        ok = ok && store_set(loader, tables[t], &fresh[t], &stored_rows[t]);
        key_set_free(&fresh[t]);
    }
    free(fresh);
    free(counts);
    return ok && workload_rewind(workload);
}

bool workload_store_rows(struct workload *workload, embtier_table *const *tables,
                         uint64_t *distinct_ids_out)
{
    const struct run_options *options = workload->options;
    struct loader *loader = new_loader();
    for (size_t t = 0; t < options->table_count; t++)
        distinct_ids_out[t] = workload->spool ? 0 : options->tables[t].rows;
    bool ok = !workload->spool || store_spooled(loader, workload, tables, distinct_ids_out);
    for (size_t t = 0; t < options->table_count && ok; t++) {
        uint64_t rows = options->tables[t].rows;
        if (!workload->spool)
            ok = store_ranks(loader, tables[t], 0, rows);
        else if (rows > distinct_ids_out[t])
            ok = store_ranks(loader, tables[t], FIRST_UNUSED_RANK, rows - distinct_ids_out[t]);
    }
    free(loader);
    return ok;
}

bool workload_store_ranks(embtier_table *table, uint64_t key_count)
{
    struct loader *loader = new_loader();
    bool ok = store_ranks(loader, table, 0, key_count);
    free(loader);
    return ok;
}

void workload_fill_floats(float *values_out, size_t count)
{
    for (size_t i = 0; i < count; i++) values_out[i] = (float)zipf_key(i) * 0x1p-70F;
}
