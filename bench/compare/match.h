/* A match: embtier and a peer doing the same work, and the steps that a case is made of.
 * The first failure is reported and sticks. Later steps do nothing, so a case checks only once. */
#ifndef EMBTIER_BENCH_COMPARE_MATCH_H
#define EMBTIER_BENCH_COMPARE_MATCH_H

#include "work.h"

#include <limits.h>

struct side {
    const char *name;
    const struct side_ops *ops; /* NULL if the side takes no part: its steps do nothing. */
    void *self;
    float *rows; /* What its last batch gave. */
    char dir[PATH_MAX];
};

struct match {
    const char *name;
    const char *scratch;         /* Where the sides keep files. NULL keeps them in memory. */
    struct side_options options; /* A case may change them before it opens a side. */
    struct work work;
    struct side ours, peer;
    bool trained; /* Rows are no longer as they were loaded. */
    bool failed;
};

/* A match of embtier alone, with all rows in memory or, given scratch, a tenth of them. */
void match_init(struct match *match, const char *name, struct work_shape shape, enum side_work work,
                const char *scratch);
void match_free(struct match *match);

/* The cache_rows at which none goes to the SSD. */
uint64_t match_room_for_all(struct work_shape shape);

/* Record the message of a side's call, or NULL. Gives whether all is still well. */
bool match_ok(struct match *match, const struct side *side, const char *error);

void match_progress(const struct match *match, const char *stage, uint64_t done, uint64_t total);

void match_open(struct match *match, struct side *side, uint32_t threads);
void match_reopen(struct match *match, struct side *side, uint32_t threads);
void match_flush(struct match *match, struct side *side);
void match_close(struct side *side); /* Removes its files too. */
struct side_counters match_count(const struct match *match, const struct side *side);

/* Wait for a side's background work. Gives the time at which it ended, by cli_seconds. */
double match_settle(struct match *match, struct side *side);

/* Put every row, and flush. Gives the seconds that took. */
double match_load(struct match *match, struct side *side);

void match_draw(struct match *match, size_t id_count, double exponent);

/* Put freshly drawn ids, with the rows that they were loaded with. */
void match_overwrite(struct match *match, struct side *side, size_t id_count, double exponent);

/* Run the drawn ids through a side: lookups, or with gradients, training steps. Gives the seconds.
 * Zero gradients make a side do all the work of a step and leave its rows as they are. */
double match_run(struct match *match, struct side *side, const float *gradients);

/* Fail unless the sides gave the same bits for their last batch, and the loaded ones if untrained.
 */
void match_check(struct match *match, size_t batch_index);

/* Run the first batches of the drawn ids through both sides, checking each. */
void match_audit(struct match *match, size_t batch_count, const float *gradients);

/* Give both sides the workload until embtier's cache has filled and turned over, changing no row.
 */
void match_warm(struct match *match);

/* Overwrite rows at random until the side has been compacting for a while. */
void match_age(struct match *match, struct side *side);

/* Try each of the peer's settings, and leave it on the fastest. Gives that one's description. */
const char *match_tune(struct match *match, size_t batch_count);

#endif
