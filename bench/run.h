/* tierbench run: times one workload on one memory budget. */
#ifndef EMBTIER_BENCH_RUN_H
#define EMBTIER_BENCH_RUN_H

#include "latency.h"
#include "trace/columns.h"
#include "trace/trace.h"

#include <embtier.h>

struct run_options {
    struct trace_options trace; /* With no path, the ids are generated. */
    struct columns columns;
    uint64_t key_count, batch_count, seed;
    double exponent;
    uint64_t batch_ids;
    uint32_t dim;
    bool trains, uses_kmem;
    embtier_optimizer_kind optimizer;
    const char *optimizer_name;
    embtier_store_options store;
    const char *directory; /* NULL if --dir was not given. */
};

struct run_result {
    uint64_t ids;
    uint64_t batch_distinct_ids; /* Each batch's distinct ids, summed. */
    bool batch_fits;
    bool store_is_kept;
    double load_s, open_s, wall_s, commit_s;
    struct latency batches;
    embtier_stats stats;         /* These count from the reopen. */
    embtier_tier_stats tiers[4]; /* Fastest first. */
    size_t tier_count;
};

int run_main(int argc, char **argv);

/* Fill zeroed options. Exits after --help, and on a usage error. */
void run_parse_flags(struct run_options *options, int argc, char **argv);

int run_report(const struct run_options *options, const struct run_result *result);

#endif
