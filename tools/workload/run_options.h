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
    const char *column_list;               /* The text of --columns, or NULL. */
    struct cli_texts table_paths;          /* The values of --tables. */
    uint64_t key_count, batch_count, seed; /* key_count is that of all tables together. */
    double exponent;
    uint64_t batch_ids;
    struct run_table *tables; /* Without --tables there is one, which the flags describe. */
    size_t table_count;
    uint32_t dim; /* The dim that all tables have, or 0 if they differ. */
    bool trains, has_pmem_flag;
    bool reads_spool;           /* The trace is the spool of a plan, on standard input. */
    int pmem_kind;              /* An embtier_pmem_kind, or RUN_KMEM. */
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

/* The tables as the library's planning calls take them. */
struct planned_tables {
    embtier_table_options *each;
    const embtier_table_options **options;
    uint64_t *rows; /* Those of the run's tables, which the caller may change. */
};
struct planned_tables run_plan_tables(const struct run_options *options);
void run_free_planned(struct planned_tables *planned);

#endif
