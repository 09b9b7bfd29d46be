/* Yields a run's ids, and fills the table with their rows.
 *
 * Rows lie in the log in the order of their writes, and adjacent rows share a read. Writing them by
 * rank or by first use would flatter the SSD, so both kinds of workload are shuffled first. */
#include "workload.h"

#include "key_set.h"
#include "tools/common/cli.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CHUNK_KEYS = 4096, CHUNK_FLOATS = 1 << 18, SHUFFLE_KEYS = 1 << 18 };

#define PROGRESS_LABEL "Storing rows"

static bool fail_reading(void)
{
    return REFUSE("cannot read the trace's keys back: %s", strerror(errno));
}

static bool rewind_spool(struct workload *workload)
{
    return fseek(workload->spool, 0, SEEK_SET) == 0 || fail_reading();
}

bool workload_fail_spool(void)
{
    return REFUSE("cannot write the trace's keys (8 B an id): %s; name another place with --dir",
                  strerror(errno));
}

static bool spool_key(void *context, const struct trace_id *id)
{
    struct workload *workload = context;
    workload->id_count++;
    return fwrite_unlocked(&id->key, sizeof id->key, 1, workload->spool) == 1 ||
           workload_fail_spool();
}

FILE *workload_open_spool(const char *directory)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/keys-XXXXXX", directory);
    int descriptor = mkstemp(path);
    if (descriptor >= 0) unlink(path);
    FILE *spool = descriptor >= 0 ? fdopen(descriptor, "w+") : NULL;
    if (!spool)
        cli_fail("cannot make a file in '%s': %s; name another place with --dir", directory,
                 strerror(errno));
    return spool;
}

bool workload_read_trace(struct workload *workload, const struct trace_options *options,
                         const char *directory)
{
    workload->spool = workload_open_spool(directory);
    return workload->spool && trace_read(options, spool_key, workload) &&
           (fflush(workload->spool) == 0 || workload_fail_spool()) && rewind_spool(workload);
}

void workload_close(struct workload *workload)
{
    if (workload->spool) fclose(workload->spool);
}

bool workload_next(struct workload *workload, int64_t *keys_out, size_t count)
{
    if (workload->spool)
        return fread(keys_out, sizeof *keys_out, count, workload->spool) == count || fail_reading();
    zipf_fill(&workload->zipf, keys_out, count);
    return true;
}

/* Gathers keys into upserts of a bounded size. */
struct loader {
    embtier_table *table;
    size_t count, capacity;
    int64_t keys[CHUNK_KEYS];
    float rows[CHUNK_FLOATS];
};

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

/* Stores every rank in a scattered order. A stride coprime to the count visits each rank once, and
 * one near the golden ratio spreads the hot ranks evenly. */
static bool store_ranks(struct loader *loader, uint64_t key_count)
{
    uint64_t stride = (uint64_t)((double)key_count * 0.6180339887);
    while (greatest_common_divisor(stride, key_count) != 1) stride++;
    for (uint64_t done = 0, rank = 0; done < key_count; done++) {
        if (!add_row(loader, zipf_key(rank))) return false;
        rank = (rank + stride) % key_count;
        if (done % CHUNK_KEYS == 0) cli_progress(PROGRESS_LABEL, done, key_count);
    }
    return flush_rows(loader);
}

static bool store_set(struct loader *loader, struct key_set *set)
{
    for (size_t slot = 0; slot < set->slot_count; slot++)
        if (set->is_used[slot] && !add_row(loader, set->keys[slot])) return false;
    key_set_clear(set);
    return flush_rows(loader);
}

/* Stores a trace's distinct keys. The table itself records which keys were seen, so this needs no
 * memory per key. */
static bool store_spooled(struct loader *loader, struct workload *workload, struct key_set *fresh)
{
    int64_t keys[CHUNK_KEYS];
    uint8_t found[CHUNK_KEYS];
    for (uint64_t done = 0; done < workload->id_count; done += CHUNK_KEYS) {
        uint64_t left = workload->id_count - done;
        size_t count = left < CHUNK_KEYS ? left : CHUNK_KEYS;
        if (fresh->count + count > SHUFFLE_KEYS && !store_set(loader, fresh)) return false;
        if (!workload_next(workload, keys, count) ||
            !cli_engine_ok(embtier_contains(loader->table, keys, count, found, NULL)))
            return false;
        for (size_t i = 0; i < count; i++)
            if (!found[i]) key_set_add(fresh, keys[i]);
        cli_progress(PROGRESS_LABEL, done, workload->id_count);
    }
    return store_set(loader, fresh) && rewind_spool(workload);
}

bool workload_store_rows(struct workload *workload, embtier_table *table, uint32_t dim)
{
    struct key_set fresh = {0};
    struct loader *loader = calloc(1, sizeof *loader);
    bool ok = loader && (!workload->spool || key_set_init(&fresh, SHUFFLE_KEYS));
    if (ok) {
        loader->table = table;
        loader->capacity = CHUNK_FLOATS / dim < CHUNK_KEYS ? CHUNK_FLOATS / dim : CHUNK_KEYS;
        workload_fill_floats(loader->rows, CHUNK_FLOATS);
        ok = workload->spool ? store_spooled(loader, workload, &fresh)
                             : store_ranks(loader, workload->zipf.key_count);
    } else {
        cli_fail("out of memory");
    }
    key_set_free(&fresh);
    free(loader);
    return ok;
}

void workload_fill_floats(float *values_out, size_t count)
{
    for (size_t i = 0; i < count; i++) values_out[i] = (float)zipf_key(i) * 0x1p-70F;
}
