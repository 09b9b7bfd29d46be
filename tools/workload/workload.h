/* A workload owns the ids of a run, which are drawn from a Zipf distribution or spooled from a
 * trace. A function that returns false has printed the reason. */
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

/* Returns an unlinked temporary file in directory, or NULL after printing the reason. */
FILE *workload_open_spool(const char *directory);
/* Spools a trace's keys to a temporary file in directory. Close the workload even if this fails. */
bool workload_read_trace(struct workload *workload, const struct trace_options *options,
                         const char *directory);
void workload_close(struct workload *workload);
/* Reports from errno that a spool cannot be written. Returns false. */
bool workload_fail_spool(void);

/* Stores a row for each id of the trace, or for each key that the distribution can draw. */
bool workload_store_rows(struct workload *workload, embtier_table *table, uint32_t dim);

bool workload_next(struct workload *workload, int64_t *keys_out, size_t count);

/* Fills in small random weights or gradients. Zeros would make a disk that compresses look
 * faster. */
void workload_fill_floats(float *values_out, size_t count);

#endif
