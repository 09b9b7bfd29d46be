/* The benchmark harness. It owns two sides, embtier and an optional peer, and gives them the same
 * work. The first failure is reported and makes all later steps do nothing, so a case needs to
 * check only once. */
#ifndef EMBTIER_BENCH_COMPARE_HARNESS_H
#define EMBTIER_BENCH_COMPARE_HARNESS_H

#include "work.h"

#include <limits.h>

struct side {
    const char *name;
    const struct side_ops *ops; /* NULL if the side is unused; its steps then do nothing. */
    void *self;
    float *rows; /* The rows that the side's last batch returned. */
    char dir[PATH_MAX];
};

struct harness {
    const char *name;
    const char *scratch;         /* The sides' parent directory, or NULL to stay in memory. */
    struct side_options options; /* A case may change these before it opens a side. */
    struct work work;
    struct side ours, peer;
    bool trained; /* The rows no longer have their loaded values. */
    bool failed;
};

/* Sets up a harness with embtier as its only side. The cache holds all rows if scratch is NULL, and
 * otherwise a tenth of them. */
void harness_init(struct harness *harness, const char *name, struct work_shape shape,
                  enum side_work work, const char *scratch);
void harness_free(struct harness *harness);

/* Returns a cache_rows large enough that no row is evicted to the SSD. */
uint64_t harness_cache_rows_for_all(struct work_shape shape);

/* Records the result of a side's call: an error message, or NULL for success. Returns whether the
 * harness has had no failure. */
bool harness_ok(struct harness *harness, const struct side *side, const char *error);

void harness_progress(const struct harness *harness, const char *stage, uint64_t done,
                      uint64_t total);

void harness_open(struct harness *harness, struct side *side, uint32_t threads);
void harness_reopen(struct harness *harness, struct side *side, uint32_t threads);
void harness_flush(struct harness *harness, struct side *side);
void harness_close(struct side *side); /* Also removes the side's files. */
struct side_counters harness_count(const struct harness *harness, const struct side *side);

/* Waits for a side's background work. Returns the cli_seconds time at which that work ended. */
double harness_wait_idle(struct harness *harness, struct side *side);

/* Writes every row and flushes. Returns the seconds taken. */
double harness_load(struct harness *harness, struct side *side);

void harness_draw(struct harness *harness, size_t id_count, double exponent);

/* Draws new ids and rewrites their rows with the values that they were loaded with. */
void harness_overwrite(struct harness *harness, struct side *side, size_t id_count,
                       double exponent);

/* Runs the drawn ids through a side, as lookups or, given gradients, as training steps. Returns the
 * seconds taken. Zero gradients cost a full step but leave the rows unchanged. */
double harness_run(struct harness *harness, struct side *side, const float *gradients);

/* Fails unless both sides returned identical rows for their last batch. Before any training, the
 * rows must also equal the loaded ones. */
void harness_check(struct harness *harness, size_t batch_index);

/* Runs the first batches of the drawn ids through both sides, and checks each batch. */
void harness_run_checked(struct harness *harness, size_t batch_count, const float *gradients);

/* Runs the workload on both sides, changing no row, until embtier's cache has filled and turned
 * over. */
void harness_warm(struct harness *harness);

/* Overwrites random rows until the side's compaction has reached a steady state. */
void harness_overwrite_until_compacting(struct harness *harness, struct side *side);

/* Tries each of the peer's settings and keeps the fastest. Returns that setting's description. */
const char *harness_tune(struct harness *harness, size_t batch_count);

#endif
