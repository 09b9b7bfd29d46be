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
    const char *name; /* The name of the running case. */
    json_t *figures;
};

/* Reports a measurement and its upper limit. A limit of 0 means that there is none. */
void costs_figure(struct costs *costs, const char *name, double value, double limit);

/* Sets up a harness for embtier alone, with a store on disk that is not yet open. */
void costs_begin(const struct costs *costs, struct harness *harness, uint64_t keys);

/* Checks that the store still has the right rows, and frees the harness. Returns whether there was
 * no failure. */
bool costs_end(struct harness *harness);

/* Each case returns whether it ran to completion. */
bool costs_overwrite_zipf(struct costs *costs);
bool costs_overwrite_uniform(struct costs *costs);
bool costs_scale(struct costs *costs);
bool costs_memory(struct costs *costs);
bool costs_latency(struct costs *costs);
bool costs_warm(struct costs *costs);
bool costs_pooled(struct costs *costs);
bool costs_prefetch(struct costs *costs);
bool costs_serving(struct costs *costs);

#endif
