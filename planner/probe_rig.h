/* A table for the probe to time calls on. A call that gives false has said why. */
#ifndef EMBTIER_PLANNER_PROBE_RIG_H
#define EMBTIER_PLANNER_PROBE_RIG_H

#include <embtier.h>

struct rig {
    embtier_store_options options;
    uint32_t dim;
    embtier_optimizer_kind optimizer;
    uint64_t rows;
    double seconds; /* For each timing. */
    /* From rig_open: */
    embtier_store *store;
    embtier_table *table;
    double load_s, load_cpu_s, loaded_bytes;
};

/* Means for one batch. */
struct timing {
    double seconds, system_seconds, ssd_seconds;
    double distinct_ids, misses, waits, requests, bytes_read;
};

/* Store the rows. A store with a directory is then reopened, cold. Close the rig even if this
 * fails; that removes its directory. */
bool rig_open(struct rig *rig);
void rig_close(struct rig *rig);

/* Lookups, or applies, of ids that are drawn evenly from the first key_count keys. */
bool rig_time(struct rig *rig, uint64_t key_count, size_t batch_ids, bool applies,
              struct timing *timing_out);

#endif
