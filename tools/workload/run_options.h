/* The options of a benchmark run, and the flags that set them. tierbench run executes such a run,
 * and tierbench plan predicts one. */
#ifndef EMBTIER_WORKLOAD_RUN_OPTIONS_H
#define EMBTIER_WORKLOAD_RUN_OPTIONS_H

#include "tools/common/cli.h"
#include "tools/workload/trace/columns.h"
#include "tools/workload/trace/trace.h"

enum { RUN_KMEM = 2 };

/* Names in the order of their enums, and then NULL. */
extern const char *const run_pmem_kinds[];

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

/* Fill zeroed options from the shared flags, and read those of usage too. has_dram must be set by
 * then. These three exit on a usage error, and the first after --help. */
void run_parse_flags(struct run_options *options, const struct cli_usage *usage,
                     const bool *has_dram, int argc, char **argv);
void run_check_tiers(uint64_t gpu_bytes, uint64_t dram_bytes, uint64_t pmem_bytes);
void run_check_pmem(const struct run_options *options, bool has_pmem);

/* The workload's table, which points at optimizer_out. */
embtier_table_options run_table_options(const struct run_options *options,
                                        embtier_optimizer *optimizer_out);

#endif
