/* tierbench run: times one workload on one memory budget. */
#ifndef EMBTIER_BENCH_RUN_RUN_H
#define EMBTIER_BENCH_RUN_RUN_H

#include "bench/latency.h"
#include "tools/workload/run_options.h"

#include <embtier.h>

struct run_result {
    uint64_t ids;
    uint64_t batch_distinct_ids; /* Each batch's distinct ids, summed. */
    bool batch_fits;
    bool store_is_kept;
    double load_s, open_s, wall_s, commit_s;
    struct latency batches;
    embtier_stats stats;         /* The counters start at the reopen. */
    embtier_tier_stats tiers[4]; /* Fastest first. */
    size_t tier_count;
};

int run_main(int argc, char **argv);

int run_report(const struct run_options *options, const struct run_result *result);

#endif
