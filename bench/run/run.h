/* tierbench run: times one workload on one memory budget. */
#ifndef EMBTIER_BENCH_RUN_RUN_H
#define EMBTIER_BENCH_RUN_RUN_H

#include "bench/latency.h"
#include "tools/workload/workload.h"

#include <embtier.h>

struct table_result {
    uint64_t ids, batch_distinct_ids;
    embtier_table_stats stats;
};

struct run_result {
    /* These have an entry for each table. */
    embtier_table **handles;
    uint64_t *distinct_ids;
    struct table_result *tables;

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

/* Times the workload's calls on the tables of result->handles. */
int run_time_batches(struct workload *workload, embtier_store *store, struct run_result *result);

int run_report(const struct run_options *options, const struct run_result *result);

#endif
