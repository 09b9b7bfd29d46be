/* The stages that the GPU's lookups and applies share. All tables of a call pass each stage
 * together, so a call's launches and waits do not grow with their number. If all its keys hit, it
 * waits once, for the tallies.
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
    /* These three are on the device. keys_by_position is set only for the misses. */
    uint32_t *places;
    int64_t *keys_by_position;
    struct gpu_tally *device_tally;
    struct gpu_tally tally; /* As of the last gpu_call_read_tallies. */
    /* These three are on the host, with an entry for each distinct miss. */
    const int64_t *missed_keys;
    const uint32_t *repeats; /* In a lookup, how many positions have that key. */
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
    size_t table_count, key_count;
    struct gpu_tally *tallies; /* The pinned memory that they are downloaded to. */
    /* All tables' fetched rows, in pinned memory and in the scratch area. Their heads come first.
     */
    char *fetched, *on_device;
    size_t fetched_bytes, head_bytes;
    int64_t start_ns, host_ns; /* host_ns is spent in the host's tiers, and is not the GPU's. */
    /* The stats get these only if the call succeeds. */
    struct counters counts;
    uint64_t gpu_hits;
};

#define FOR_TABLES(table_batch, call)                                                              \
    for (struct gpu_table_batch * (table_batch) = (call)->tables;                                  \
         (table_batch) < (call)->tables + (call)->table_count; (table_batch)++)

/* Uploads the features' arrays, and queues their checks and the probe for each key's place. Returns
 * whether all went well. Either way, the call needs gpu_call_end. */
bool gpu_call_begin(struct gpu_call *call, embtier_store *store, const struct feature *features,
                    size_t count, enum gpu_purpose purpose);
/* Returns the call's first failure. Its last kernels may still be queued. */
embtier_status gpu_call_end(struct gpu_call *call);
/* Waits for the device, and downloads each table's tally. Returns false if the call has failed, as
 * it does if a check has. It allocates nothing. */
bool gpu_call_read_tallies(struct gpu_call *call);
/* Queues the kernels that number each table's distinct misses, and list them in missed_keys. In an
 * apply or a norm this comes before the probe's tallies are known, and otherwise after. */
void gpu_call_dedup(struct gpu_call *call);
/* For a lookup or a prefetch: waits for the probe, and for the distinct misses if there are any. */
bool gpu_call_find_misses(struct gpu_call *call);

/* Returns the log2 of the threads that share a row: one for each quad, rounded up to a power of
 * two, and at most 128. */
static inline uint32_t lane_bits_for(uint32_t dim)
{
    return (uint32_t)min_u64(log2_of(2 * divide_up(dim, 4) - 1), 7);
}

static inline uint32_t cache_slots(const struct gpu_cache *cache)
{
    return cache->sets * GPU_WAYS;
}

/* ---- fetch.c ---- */

/* Reads the distinct misses from the host's tiers, uploads them to the scratch area, and queues the
 * initial values of the absent ones. Returns false if the call has failed. */
bool gpu_call_fetch(struct gpu_call *call);

/* ---- sums.c ---- */

/* Queues the summing of each distinct key's gradients, into each table's runs. */
void gpu_call_sum(struct gpu_call *call);

/* ---- evict.c and share.c ---- */

/* Moves the clean rows of the scratch area into slots. If the host cannot take the dirty victims,
 * they stay and nothing is admitted, but the call does not fail. */
void gpu_call_admit(struct gpu_call *call);
/* Call this before gpu_begin. Grows the caches of those tables that are due a larger share of the
 * budget, and shrinks others to pay for that. */
void gpu_review_shares(embtier_store *store, const struct feature *features, size_t count);

#endif
