/* The options of a benchmark run, and the flags that set them. tierbench run executes such a run,
 * and tierbench plan predicts one. */
#ifndef EMBTIER_WORKLOAD_RUN_OPTIONS_H
#define EMBTIER_WORKLOAD_RUN_OPTIONS_H

#include "tables.h"
#include "tools/common/cli.h"
#include "tools/workload/trace/columns.h"
#include "tools/workload/trace/trace.h"

enum { RUN_KMEM = 2 };

/* The values of --pmem-kind: those of embtier_pmem_kind, then RUN_KMEM, then NULL. */
extern const char *const run_pmem_kinds[];

struct run_options {
    struct trace_options trace; /* With no path, the ids are generated. */
    struct columns columns;
    const char *column_list; /* The text of --columns, or NULL. */
    uint64_t key_count, batch_count, seed;
    double exponent;
    uint64_t batch_ids;
    struct run_table *tables; /* Without --tables there is one, which the flags describe. */
    size_t table_count;
    uint32_t dim; /* The dim that all tables have, or 0 if they differ. */
    bool trains, has_pmem_flag;
    int pmem_kind; /* An embtier_pmem_kind, or RUN_KMEM. */
    embtier_optimizer_kind optimizer;
    const char *optimizer_name; /* That of all tables, or NULL if they differ. */
    embtier_store_options store;
    const char *directory; /* NULL if --dir was not given. */
};

/* run_parse_flags fills zeroed options from the shared flags, and also parses those of usage, which
 * must set *has_dram. It exits after --help. All three functions exit on a usage error. */
void run_parse_flags(struct run_options *options, const struct cli_usage *usage,
                     const bool *has_dram, int argc, char **argv);
void run_check_tiers(uint64_t gpu_bytes, uint64_t dram_bytes, uint64_t pmem_bytes);
void run_check_pmem(const struct run_options *options, bool has_pmem);

/* Returns the options of the workload's table, which point at optimizer_out. */
embtier_table_options run_table_options(const struct run_options *options,
                                        embtier_optimizer *optimizer_out);

#endif
