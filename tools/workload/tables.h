/* The tables of a run or a plan. */
#ifndef EMBTIER_WORKLOAD_TABLES_H
#define EMBTIER_WORKLOAD_TABLES_H

#include "tools/common/description.h"

struct run_table {
    const char *name;
    struct description description;
    uint64_t rows; /* 0 means as many as the trace names. */
};

/* Returns the fields that run and plan both report for a table. */
json_t *run_table_json(const struct run_table *table, uint64_t ids, uint64_t distinct_ids,
                       uint64_t rows);

#endif
