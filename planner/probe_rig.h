/* A store and table on which the probe times calls. A function that returns false has printed the
 * reason. */
#ifndef EMBTIER_PLANNER_PROBE_RIG_H
#define EMBTIER_PLANNER_PROBE_RIG_H

#include <embtier.h>

struct rig {
    embtier_store_options options;
    uint32_t dim;
    embtier_optimizer_kind optimizer;
    uint64_t rows;
    double seconds; /* The duration of each timing. */
    /* rig_open fills in the remaining fields. */
    embtier_store *store;
    embtier_table *table;
    double load_s, load_cpu_s, loaded_bytes;
};

/* Each field is a mean per batch. */
struct timing {
    double seconds, system_seconds, ssd_seconds;
    double distinct_ids, misses, waits, requests, bytes_read;
};

/* Opens a store and writes the rows. A store with a directory is then reopened with cold caches.
 * Close the rig even if this fails; closing removes its directory. */
bool rig_open(struct rig *rig);
void rig_close(struct rig *rig);

/* Times lookups or applies of ids that are drawn uniformly from the first key_count keys. */
bool rig_time(struct rig *rig, uint64_t key_count, size_t batch_ids, bool applies,
              struct timing *timing_out);

#endif
