/* The stages that the GPU's lookups and applies share. All tables of a call pass each stage
 * together, so that the call waits for the device a few times in all, and for the SSD once.
 *
 * Every function here needs the locks of G4. tiers/gpu/jobs.h defines "position" and "place". */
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
    const struct feature *source; /* The feature as the caller passed it. */
    struct gpu_bags bags;
    const float *gradients;
    uint64_t gradient_stride;
    uint32_t first_position; /* The position of its first key among its table's keys. */
};

/* One table's share of a call. Positions run through its features' keys, one feature after
 * another. */
struct gpu_table_batch {
    embtier_table *table;
    struct gpu_feature *features;
    size_t feature_count;
    uint32_t key_count;
    struct gpu_cache cache; /* The table's cache, with this call's scratch area. */
    struct gpu_use use;     /* What the call does to the scores of its rows. */
    /* These four arrays are on the device. keys_by_position is set only for the misses, and
     * distinct has each missed key once. */
    uint32_t *places;
    int64_t *keys_by_position, *distinct;
    struct gpu_tally *device_tally;
    struct gpu_tally tally; /* As of the last gpu_call_read_tallies. */
    /* These three are on the host, with an entry for each distinct miss. */
    const int64_t *missed_keys;
    const uint32_t *repeats; /* How many positions have that key. */
    struct gpu_rows fetched;
    struct runs_job runs; /* An apply's gradients, sorted by place and summed. */
};

/* The purposes up to FOR_PREFETCH are those that update scores and cache their misses. */
enum gpu_purpose { FOR_LOOKUP, FOR_PREFETCH, FOR_APPLY, FOR_NORM };

struct gpu_call {
    embtier_store *store;
    struct gpu *gpu;
    struct scratch *scratch;
    enum gpu_purpose purpose;
    struct gpu_table_batch *tables;
    size_t table_count;
    int64_t start_ns, host_ns; /* host_ns is spent in the host's tiers, and is not the GPU's. */
    /* The stats get these only if the call succeeds. */
    struct counters counts;
    uint64_t gpu_hits;
};

#define FOR_TABLES(table_batch, call)                                                              \
    for (struct gpu_table_batch * (table_batch) = (call)->tables;                                  \
         (table_batch) < (call)->tables + (call)->table_count; (table_batch)++)

/* Uploads and checks the features' arrays, probes the cache for each key's place, and downloads the
 * distinct misses. Returns whether all went well. Either way, the call needs gpu_call_end. */
bool gpu_call_begin(struct gpu_call *call, embtier_store *store, const struct feature *features,
                    size_t count, enum gpu_purpose purpose);
/* Waits for the device, and returns the call's first failure. */
embtier_status gpu_call_end(struct gpu_call *call);
/* Waits for the device, and downloads each table's tally. Returns false if the call has failed. */
bool gpu_call_read_tallies(struct gpu_call *call);

static inline uint32_t cache_slots(const struct gpu_cache *cache)
{
    return cache->sets * GPU_WAYS;
}

/* ---- fetch.c ---- */

/* Fills each table's fetched rows from the host's tiers. It takes the stripe locks. */
embtier_status gpu_call_fetch(struct gpu_call *call);

/* ---- evict.c and share.c. Call these between gpu_begin and gpu_end. ---- */

/* Writes back to the host the dirty rows at count places, an array on the device, or with NULL
 * places all dirty rows. If they are leaving the GPU, they may displace other rows in DRAM. A
 * failure of the host's tiers is returned, but does not fail the GPU's call. */
embtier_status gpu_write_back(embtier_table *table, const uint32_t *places, uint32_t count,
                              bool leaving);
/* Grows the table's cache if it is due a larger share of the budget, and shrinks others to pay for
 * that. */
void gpu_review_share(embtier_table *table);
/* Resets the row counts of a table whose cache has been emptied. */
void gpu_forget_rows(embtier_table *table);

#endif
