/* The stages that the front's calls share. All tables pass each together, so that a call waits for
 * the device a few times in all, and for the SSD once. */
#ifndef ENGINE_GPU_CALL_H
#define ENGINE_GPU_CALL_H

#include "engine/access/access.h"
#include "engine/core/locks.h"
#include "engine/gpu/gpu_stage.h"

#define assert_may_use_gpu()                                                                       \
    assert((lock_is_held(TABLE_WRITE_LOCK, LOCK_MODE_EXCLUSIVE) ||                                 \
            lock_is_held(WRITE_BARRIER, LOCK_MODE_EXCLUSIVE) ||                                    \
            lock_is_held(CATALOG_LOCK, LOCK_MODE_EXCLUSIVE)) &&                                    \
           "G4")

/* A feature, with its arrays on the device. */
struct gpu_feature {
    const struct feature *source;
    struct gpu_bags bags;
    const float *gradients;
    uint64_t gradient_stride;
    uint32_t first_position;
};

/* One table's part of a call. Its features' keys are numbered one after another. */
struct gpu_table_batch {
    embtier_table *table;
    struct gpu_feature *features;
    size_t feature_count;
    uint32_t key_count;
    struct gpu_cache cache; /* With this call's scratch area. */
    struct gpu_use use;
    uint32_t *places; /* On the device, as are the next three. */
    int64_t *keys_by_position, *distinct;
    struct gpu_tally *device_tally;
    struct gpu_tally tally; /* As of the last gpu_call_read_tallies. */
    /* Of the distinct misses, on the host: */
    const int64_t *missed_keys;
    const uint32_t *repeats;
    struct gpu_rows fetched;
    struct runs_job runs;
};

enum gpu_purpose { FOR_LOOKUP, FOR_PREFETCH, FOR_APPLY, FOR_NORM };

struct gpu_call {
    embtier_store *store;
    struct gpu *gpu;
    struct scratch *scratch;
    enum gpu_purpose purpose;
    struct gpu_table_batch *tables;
    size_t table_count;
    int64_t start_ns, host_ns;
    /* The stats get these only if the call succeeds. */
    struct lookup_tally counts;
    uint64_t gpu_hits;
};

#define FOR_TABLES(table_batch, call)                                                              \
    for (struct gpu_table_batch * (table_batch) = (call)->tables;                                  \
         (table_batch) < (call)->tables + (call)->table_count; (table_batch)++)

/* Check the features' arrays, give each key its place, and bring the distinct misses to the host.
 * Gives whether the call is still good. Either way it needs gpu_call_end. */
bool gpu_call_begin(struct gpu_call *call, embtier_store *store, const struct feature *features,
                    size_t count, enum gpu_purpose purpose);
embtier_status gpu_call_end(struct gpu_call *call);
/* Wait for the device, and read each part's tally. */
bool gpu_call_read_tallies(struct gpu_call *call);

static inline uint32_t cache_slots(const struct gpu_cache *cache)
{
    return cache->sets * GPU_WAYS;
}

/* ---- fetch.c ---- */

/* Fill each part's fetched rows from the host tiers. */
embtier_status gpu_call_fetch(struct gpu_call *call);

/* ---- evict.c and share.c: between gpu_begin and gpu_end ---- */

/* Give the host the dirty rows among count places on the device, or with NULL among all. Rows that
 * are leaving take the place of others in DRAM. It returns the host's failure, and does not keep
 * it. */
embtier_status gpu_write_back(embtier_table *table, const uint32_t *places, uint32_t count,
                              bool leaving);
/* Resize the table's cache, and others', if it is due a larger share. */
void gpu_review_share(embtier_table *table);
/* Note that the table's cache is empty now. */
void gpu_forget_rows(embtier_table *table);

#endif
