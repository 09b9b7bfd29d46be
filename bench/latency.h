/* Percentiles of any number of durations, to half a percent, in constant memory. */
#ifndef EMBTIER_BENCH_LATENCY_H
#define EMBTIER_BENCH_LATENCY_H

#include <stdint.h>

enum { LATENCY_BUCKETS = 3072 }; /* From 1 ns to five hours. */

struct latency {
    uint64_t count;
    double total_s;
    uint64_t buckets[LATENCY_BUCKETS];
};

void latency_add(struct latency *latency, double seconds);

/* Returns the smallest duration that is at least this percent of all the samples. */
double latency_percentile_ms(const struct latency *latency, double percent);

#endif
