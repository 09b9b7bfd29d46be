/* The side_ops of embtier itself, built on the public header alone. */
#include "ours.h"

#include "tools/common/cli.h"

#include <stdlib.h>
#include <unistd.h>

struct ours {
    embtier_store_options options;
    embtier_store *store;
    embtier_table *table;
};

static const char *message(embtier_status status)
{
    return status == EMBTIER_OK ? NULL : embtier_last_error();
}

embtier_store *ours_store(void *self)
{
    return ((struct ours *)self)->store;
}

embtier_table *ours_table(void *self)
{
    return ((struct ours *)self)->table;
}

embtier_stats ours_stats(void *self)
{
    embtier_stats stats = {0};
    if (self) embtier_get_stats(ours_store(self), &stats, sizeof stats);
    return stats;
}

static const char *ours_open(const struct side_options *options, void **self_out)
{
    struct ours *ours = *self_out = calloc(1, sizeof *ours);
    if (!ours) return "out of memory";
    embtier_store_options_init(&ours->options, sizeof ours->options);
    ours->options.path = options->dir;
    ours->options.threads = options->threads;

    embtier_optimizer adagrad;
    embtier_optimizer_init(&adagrad, sizeof adagrad, EMBTIER_ADAGRAD);
    adagrad.lr = SIDE_LR;
    adagrad.eps = SIDE_EPS;
    embtier_table_options table;
    embtier_table_options_init(&table, sizeof table);
    table.dim = options->dim;
    if (options->work == SIDE_TRAIN) table.optimizer = &adagrad;
    if (options->batch <= options->cache_rows / 2) table.max_batch = options->batch;

    if (embtier_dram_for_rows(&ours->options, &table, options->cache_rows,
                              &ours->options.dram_bytes) ||
        embtier_open(&ours->options, &ours->store) ||
        embtier_table_create(ours->store, "rows", &table, &ours->table))
        return embtier_last_error();
    if (options->dir && !ours_stats(ours).direct_io)
        return "this file system has no direct I/O; name a directory on an SSD with --dir";
    return NULL;
}

static const char *ours_put(void *self, const struct side_batch *batch, const float *rows)
{
    struct ours *ours = self;
    return message(embtier_upsert(ours->table, batch->keys, batch->count, rows, NULL));
}

static const char *ours_flush(void *self)
{
    return message(embtier_commit(ours_store(self), NULL, 0, NULL));
}

const char *ours_close_store(void *self)
{
    struct ours *ours = self;
    embtier_status status = embtier_close(ours->store);
    ours->store = NULL;
    return message(status);
}

static const char *ours_reopen(void *self, uint32_t threads)
{
    struct ours *ours = self;
    const char *error = ours_close_store(self);
    if (error) return error;
    ours->options.threads = threads;
    embtier_status status = embtier_open(&ours->options, &ours->store);
    if (status == EMBTIER_OK) status = embtier_table_open(ours->store, "rows", &ours->table);
    return message(status);
}

static const char *ours_lookup(void *self, const struct side_batch *batch, float *rows_out)
{
    struct ours *ours = self;
    return message(embtier_lookup(ours->table, batch->keys, batch->count, rows_out, NULL));
}

static const char *ours_train(void *self, const struct side_batch *batch, const float *gradients,
                              float *rows_out)
{
    struct ours *ours = self;
    const char *error = ours_lookup(self, batch, rows_out);
    if (error) return error;
    return message(embtier_apply(ours->table, batch->keys, batch->count, gradients, NULL));
}

static uint64_t work_done(void *self)
{
    embtier_stats stats = ours_stats(self);
    return stats.ssd_bytes_read + stats.ssd_bytes_written + stats.compacted_rows +
           stats.compacted_segments;
}

/* The API has no call that waits for the background thread, so poll its counters until they stop
 * changing. */
static const char *ours_wait_idle(void *self, double *idle_s_out)
{
    const double quiet_s = 0.1;
    double changed_s = cli_seconds();
    for (uint64_t seen = work_done(self); (*idle_s_out = cli_seconds() - changed_s) < quiet_s;) {
        usleep(1000);
        uint64_t done = work_done(self);
        if (done != seen) changed_s = cli_seconds();
        seen = done;
    }
    return NULL;
}

static void ours_count(void *self, struct side_counters *counters_out)
{
    embtier_stats stats = ours_stats(self);
    embtier_tier_stats ssd = {0}; /* A memory-only store leaves this zero. */
    embtier_get_tier_stats(ours_store(self), EMBTIER_TIER_SSD, &ssd, sizeof ssd);
    *counters_out = (struct side_counters){
        .ram_bytes = stats.dram_budget_bytes + stats.ssd_index_bytes,
        .disk_bytes = ssd.bytes,
        .reads = stats.ssd_reads,
        .rows_read = stats.ssd_rows_read,
        .bytes_read = stats.ssd_bytes_read,
        .compactions = stats.compacted_segments,
    };
}

static void ours_close(void *self)
{
    embtier_abandon(ours_store(self));
    free(self);
}

const struct side_ops ours_ops = {.open = ours_open,
                                  .put = ours_put,
                                  .flush = ours_flush,
                                  .reopen = ours_reopen,
                                  .lookup = ours_lookup,
                                  .train = ours_train,
                                  .wait_idle = ours_wait_idle,
                                  .count = ours_count,
                                  .close = ours_close};
