/* The ids of a run, generated or spooled from a trace. Each call gives false after saying why. */
#ifndef EMBTIER_WORKLOAD_WORKLOAD_H
#define EMBTIER_WORKLOAD_WORKLOAD_H

#include "tools/workload/trace/trace.h"
#include "zipf.h"

#include <embtier.h>
#include <stdio.h>

struct workload {
    uint64_t id_count;
    FILE *spool; /* A trace's keys. If NULL, they are drawn from zipf. */
    struct zipf zipf;
};

/* A nameless file in directory, or NULL. */
FILE *workload_open_spool(const char *directory);
/* The keys go to such a spool. Close the workload even if this fails. */
bool workload_read_trace(struct workload *workload, const struct trace_options *options,
                         const char *directory);
void workload_close(struct workload *workload);
/* Say that a spool cannot be written, by errno. */
bool workload_fail_spool(void);

/* Store a row for each id of the trace, or for each key that Zipf can draw. */
bool workload_store_rows(struct workload *workload, embtier_table *table, uint32_t dim);

bool workload_next(struct workload *workload, int64_t *keys_out, size_t count);

/* Small random weights or gradients. Zeros would let a disk that compresses look faster. */
void workload_fill_floats(float *values_out, size_t count);

#endif
