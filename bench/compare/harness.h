/* A match: embtier and a peer doing the same work, and the steps that a case is made of.
 * The first failure is reported and sticks. Later steps do nothing, so a case checks only once. */
#ifndef EMBTIER_BENCH_COMPARE_HARNESS_H
#define EMBTIER_BENCH_COMPARE_HARNESS_H

#include "work.h"

#include <limits.h>

struct side {
    const char *name;
    const struct side_ops *ops; /* NULL if the side takes no part: its steps do nothing. */
    void *self;
    float *rows; /* What its last batch gave. */
    char dir[PATH_MAX];
};

struct harness {
    const char *name;
    const char *scratch;         /* Where the sides keep files. NULL keeps them in memory. */
    struct side_options options; /* A case may change them before it opens a side. */
    struct work work;
    struct side ours, peer;
    bool trained; /* Rows are no longer as they were loaded. */
    bool failed;
};

/* A match of embtier alone, with all rows in memory or, given scratch, a tenth of them. */
void harness_init(struct harness *harness, const char *name, struct work_shape shape,
                  enum side_work work, const char *scratch);
void harness_free(struct harness *harness);

/* The cache_rows at which none goes to the SSD. */
uint64_t harness_cache_rows_for_all(struct work_shape shape);

/* Record the message of a side's call, or NULL. Gives whether all is still well. */
bool harness_ok(struct harness *harness, const struct side *side, const char *error);

void harness_progress(const struct harness *harness, const char *stage, uint64_t done,
                      uint64_t total);

void harness_open(struct harness *harness, struct side *side, uint32_t threads);
void harness_reopen(struct harness *harness, struct side *side, uint32_t threads);
void harness_flush(struct harness *harness, struct side *side);
void harness_close(struct side *side); /* Removes its files too. */
struct side_counters harness_count(const struct harness *harness, const struct side *side);

/* Wait for a side's background work. Gives the time at which it ended, by cli_seconds. */
double harness_wait_idle(struct harness *harness, struct side *side);

/* Put every row, and flush. Gives the seconds that took. */
double harness_load(struct harness *harness, struct side *side);

void harness_draw(struct harness *harness, size_t id_count, double exponent);

/* Put freshly drawn ids, with the rows that they were loaded with. */
void harness_overwrite(struct harness *harness, struct side *side, size_t id_count,
                       double exponent);

/* Run the drawn ids through a side: lookups, or with gradients, training steps. Gives the seconds.
 * Zero gradients make a side do all the work of a step and leave its rows as they are. */
double harness_run(struct harness *harness, struct side *side, const float *gradients);

/* Fail unless the sides gave the same bits for their last batch, and the loaded ones if untrained.
 */
void harness_check(struct harness *harness, size_t batch_index);

/* Run the first batches of the drawn ids through both sides, checking each. */
void harness_run_checked(struct harness *harness, size_t batch_count, const float *gradients);

/* Give both sides the workload until embtier's cache has filled and turned over, changing no row.
 */
void harness_warm(struct harness *harness);

/* Overwrite rows at random until the side has been compacting for a while. */
void harness_overwrite_until_compacting(struct harness *harness, struct side *side);

/* Try each of the peer's settings, and leave it on the fastest. Gives that one's description. */
const char *harness_tune(struct harness *harness, size_t batch_count);

#endif
