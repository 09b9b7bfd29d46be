/* The timed part of tierbench run. A batch is one lookup of all its tables, and in training one
 * apply. */
#include "run.h"

#include "tools/workload/key_set.h"

#include <stdlib.h>
#include <sys/param.h>

enum { ROW_ALIGNMENT = 64 };

struct batch {
    int64_t *keys;
    size_t *counts; /* For each table, how many of the keys it has. */
    /* Each table has a part of both arrays, with room for its largest batch. */
    float *rows, *gradients;
    size_t *offsets;
    struct key_set distinct;
    embtier_feature *lookups, *applies;
    size_t lookup_count, apply_count;
};

static bool batch_init(struct batch *batch, const struct run_options *options, size_t capacity)
{
    size_t floats = 0, count = options->table_count;
    *batch = (struct batch){.counts = cli_allocate(count, sizeof *batch->counts),
                            .offsets = cli_allocate(count, sizeof *batch->offsets),
                            .lookups = cli_allocate(count, sizeof *batch->lookups),
                            .applies = cli_allocate(count, sizeof *batch->applies)};
    for (size_t t = 0; t < count; t++) {
        const struct run_table *table = &options->tables[t];
        size_t bytes = MIN(table->description.max_batch, capacity) * run_table_call_bytes(table);
        batch->offsets[t] = floats;
        floats += roundup(bytes + 1, ROW_ALIGNMENT) / sizeof(float);
    }
    batch->keys = malloc(capacity * sizeof *batch->keys);
    batch->rows = malloc(floats * sizeof(float));
    batch->gradients = options->trains ? malloc(floats * sizeof(float)) : NULL;
    if (!key_set_init(&batch->distinct, capacity) || !batch->keys || !batch->rows ||
        (options->trains && !batch->gradients))
        return REFUSE("out of memory for a batch; lower --batch");
    /* Filling rows too keeps its page faults out of the first batch's time. */
    workload_fill_floats(batch->rows, floats);
    if (batch->gradients) workload_fill_floats(batch->gradients, floats);
    return true;
}

static void batch_free(struct batch *batch)
{
    key_set_free(&batch->distinct);
    free(batch->keys);
    free(batch->counts);
    free(batch->rows);
    free(batch->gradients);
    free(batch->offsets);
    free(batch->lookups);
    free(batch->applies);
}

/* Makes the features of the batch's keys, and counts each table's ids. */
static void list_features(struct batch *batch, const struct run_options *options,
                          struct run_result *result)
{
    const int64_t *keys = batch->keys;
    key_set_clear(&batch->distinct);
    batch->lookup_count = batch->apply_count = 0;
    for (size_t t = 0; t < options->table_count; keys += batch->counts[t++]) {
        if (batch->counts[t] == 0) continue;
        result->tables[t].ids += batch->counts[t];
        for (size_t i = 0; i < batch->counts[t]; i++)
            result->tables[t].batch_distinct_ids +=
                key_set_add(&batch->distinct, workload_mix(keys[i], t));
        embtier_feature feature = {sizeof feature, result->handles[t], keys, batch->counts[t],
                                   .rows_out = batch->rows + batch->offsets[t]};
        batch->lookups[batch->lookup_count++] = feature;
        if (!options->trains || !run_table_is_trainable(&options->tables[t])) continue;
        feature.rows_out = NULL;
        feature.gradients = batch->gradients + batch->offsets[t];
        batch->applies[batch->apply_count++] = feature;
    }
    result->batch_distinct_ids += batch->distinct.count;
}

int run_time_batches(struct workload *workload, embtier_store *store, struct run_result *result)
{
    const struct run_options *options = workload->options;
    size_t capacity = MIN(options->batch_ids, workload->id_count);
    struct batch batch;
    bool ok = batch_init(&batch, options, capacity);
    while (ok && result->ids < workload->id_count) {
        size_t count = MIN(capacity, workload->id_count - result->ids);
        ok = workload_next(workload, count, batch.keys, batch.counts);
        if (!ok) break;
        list_features(&batch, options, result);

        double start_s = cli_seconds();
        ok = cli_engine_ok(embtier_lookup_many(store, batch.lookups, batch.lookup_count)) &&
             (batch.apply_count == 0 ||
              cli_engine_ok(embtier_apply_many(store, batch.applies, batch.apply_count)));
        latency_add(&result->batches, cli_seconds() - start_s);

        result->ids += count;
        cli_progress("Running", result->ids, workload->id_count);
    }
    batch_free(&batch);
    return ok ? CLI_OK : CLI_FAILED;
}
