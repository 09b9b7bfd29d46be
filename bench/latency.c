/* A histogram whose buckets each span one percent. */
#include "latency.h"

#include <math.h>
#include <stddef.h>

#define BUCKET_RATIO 1.01

void latency_add(struct latency *latency, double seconds)
{
    double bucket = log(fmax(seconds * 1e9, 1)) / log(BUCKET_RATIO);
    latency->buckets[(size_t)fmin(bucket, LATENCY_BUCKETS - 1)]++;
    latency->count++;
    latency->total_s += seconds;
}

double latency_percentile_ms(const struct latency *latency, double percent)
{
    size_t bucket = 0;
    for (uint64_t seen = latency->buckets[0];
         (double)seen * 100 < (double)latency->count * percent;)
        seen += latency->buckets[++bucket];
    return pow(BUCKET_RATIO, (double)bucket + 0.5) * 1e-6;
}
