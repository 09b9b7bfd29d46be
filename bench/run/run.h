/* tierbench run: times one workload on one memory budget. */
#ifndef EMBTIER_BENCH_RUN_H
#define EMBTIER_BENCH_RUN_H

#include "cli.h"
#include "latency.h"
#include "trace/columns.h"
#include "trace/trace.h"

#include <embtier.h>

enum { RUN_KMEM = 2 };

/* Names in the order of their enums, and then NULL. */
extern const char *const run_io_paths[], *const run_pmem_kinds[];

struct run_options {
    struct trace_options trace; /* With no path, the ids are generated. */
    struct columns columns;
    const char *column_list; /* As it was given, or NULL. */
    uint64_t key_count, batch_count, seed;
    double exponent;
    uint64_t batch_ids;
    uint32_t dim;
    bool trains, has_pmem_flag;
    int pmem_kind; /* An embtier_pmem_kind, or RUN_KMEM. */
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

/* Fill zeroed options from the shared flags, and read those of usage too. has_dram must be set by
 * then. These three exit on a usage error, and the first after --help. */
void run_parse_flags(struct run_options *options, const struct cli_usage *usage,
                     const bool *has_dram, int argc, char **argv);
void run_check_tiers(uint64_t gpu_bytes, uint64_t dram_bytes, uint64_t pmem_bytes);
void run_check_pmem(const struct run_options *options, bool has_pmem);

/* The workload's table, which points at optimizer_out. */
embtier_table_options run_table_options(const struct run_options *options,
                                        embtier_optimizer *optimizer_out);

int run_report(const struct run_options *options, const struct run_result *result);

#endif
