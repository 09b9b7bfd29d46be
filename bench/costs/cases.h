/* The measurements of tierbench costs. */
#ifndef EMBTIER_BENCH_COSTS_CASES_H
#define EMBTIER_BENCH_COSTS_CASES_H

#include "bench/compare/harness.h"

#include <jansson.h>

enum { COSTS_MAX_ROUNDS = 1000 };

struct costs {
    struct work_shape shape;
    uint64_t threads, rounds, passes, clients, rate;
    double seconds;
    const char *scratch;
    const char *name; /* The case under way, and its figures. */
    json_t *figures;
};

/* Report a figure, and the most that it should be. A limit of 0 means none. */
void costs_figure(struct costs *costs, const char *name, double value, double limit);

/* Begin a match of embtier alone on the SSD, with nothing open yet. */
void costs_begin(const struct costs *costs, struct harness *harness, uint64_t keys);

/* Check that the store still has the right rows, and free the match. Gives whether all went well.
 */
bool costs_end(struct harness *harness);

/* Each gives whether it ran to its end. */
bool costs_overwrite_zipf(struct costs *costs);
bool costs_overwrite_uniform(struct costs *costs);
bool costs_scale(struct costs *costs);
bool costs_memory(struct costs *costs);
bool costs_latency(struct costs *costs);
bool costs_pooled(struct costs *costs);
bool costs_prefetch(struct costs *costs);
bool costs_serving(struct costs *costs);

#endif
