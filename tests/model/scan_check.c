/* Checking a scan against every version that its table went through. */
#include "scan_check.h"

#include "compare.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct version {
    struct model_table *table;
    struct version *older;
};

struct scan_check {
    embtier_scan *scan;
    struct version *versions;
    /* The first version, without the keys that the scan has returned. */
    struct model_table *unseen;
};

void scan_check_note(struct scan_check *check, const struct model_table *model)
{
    struct version *version = model_allocate(1, sizeof *version);
    *version = (struct version){model_table_clone(model), check->versions};
    check->versions = version;
}

embtier_status scan_check_open(const struct model_table *model, embtier_table *table,
                               struct scan_check **check_out)
{
    embtier_scan *scan;
    embtier_status status = embtier_scan_open(table, &scan);
    if (status != EMBTIER_OK) return status;
    struct scan_check *check = model_allocate(1, sizeof *check);
    check->scan = scan;
    check->unseen = model_table_clone(model);
    scan_check_note(check, model);
    *check_out = check;
    return EMBTIER_OK;
}

void scan_check_close(struct scan_check *check)
{
    if (!check) return;
    embtier_scan_close(check->scan);
    while (check->versions) {
        struct version *version = check->versions;
        check->versions = version->older;
        model_table_free(version->table);
        free(version);
    }
    model_table_free(check->unseen);
    free(check);
}

static bool present_throughout(const struct scan_check *check, int64_t key)
{
    for (const struct version *version = check->versions; version; version = version->older)
        if (!model_get(version->table, key)) return false;
    return true;
}

static const char *check_row(struct scan_check *check, int64_t key, const float *weights,
                             const float *slots, uint32_t count, uint64_t timestamp)
{
    const struct model_table *newest = check->versions->table;
    const char *name = newest->spec.name;
    size_t dim = newest->width;
    if (model_remove(check->unseen, &key, 1) == 0 && present_throughout(check, key))
        return model_differs("table '%s', key %" PRId64 ": scan gave it twice", name, key);

    for (const struct version *version = check->versions; version; version = version->older) {
        const struct model_row *row = model_get(version->table, key);
        if (row && row->count == count && row->timestamp == timestamp &&
            memcmp(row->values, weights, dim * sizeof *weights) == 0 &&
            memcmp(row->values + dim, slots, newest->slot_floats * sizeof *slots) == 0)
            return NULL;
    }
    const struct model_row *row = model_get(newest, key);
    if (!row) return model_differs("table '%s': scan gave absent key %" PRId64, name, key);
    return model_differs(
        "table '%s', key %" PRId64 ": scan gave {%.9g, ...}, count %" PRIu32 ", timestamp %" PRIu64
        " for {%.9g, ...}, count %" PRIu32 ", timestamp %" PRIu64,
        name, key, weights[0], count, timestamp, row->values[0], row->count, row->timestamp);
}

static const char *check_none_skipped(const struct scan_check *check)
{
    for (size_t i = 0; i < check->unseen->capacity; i++) {
        const struct model_row *row = check->unseen->rows[i];
        if (row && present_throughout(check, row->key))
            return model_differs("table '%s': scan skipped key %" PRId64, check->unseen->spec.name,
                                 row->key);
    }
    return NULL;
}

embtier_status scan_check_next(struct scan_check *check, size_t capacity, bool *ended_out,
                               const char **wrong_out)
{
    size_t dim = check->unseen->width;
    size_t slot_floats = check->unseen->slot_floats;
    int64_t *keys = model_allocate(capacity, sizeof *keys);
    float *rows = model_allocate(capacity * dim, sizeof *rows);
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.slots = model_allocate(capacity * slot_floats, sizeof *options.slots);
    options.counts = model_allocate(capacity, sizeof *options.counts);
    options.timestamps = model_allocate(capacity, sizeof *options.timestamps);

    size_t count = 0;
    embtier_status status = embtier_scan_next(check->scan, capacity, keys, rows, &count, &options);
    *ended_out = status == EMBTIER_OK && count == 0;
    *wrong_out = *ended_out ? check_none_skipped(check) : NULL;
    for (size_t i = 0; status == EMBTIER_OK && i < count && !*wrong_out; i++)
        *wrong_out = check_row(check, keys[i], rows + i * dim, options.slots + i * slot_floats,
                               options.counts[i], options.timestamps[i]);
    free(keys);
    free(rows);
    free(options.slots);
    free(options.counts);
    free(options.timestamps);
    return status;
}
