/* The stages that calls share: sort keys by stripe, find the distinct ones, locate them in the
 * tiers, and read the missing rows all at once.
 *
 * A round is one pass of a call through those stages. It has a batch for each table, and a batch
 * has a group for each stripe. */
#ifndef ENGINE_ACCESS_BATCH_H
#define ENGINE_ACCESS_BATCH_H

#include "engine/core/store.h"

/* An item is a distinct key, numbered in order of first appearance. */
struct stripe_batch {
    _Alignas(LINE_BYTES) struct table_batch *table_batch;
    uint32_t stripe;
    uint32_t offset; /* Of this group's stretch of any array with an entry for each key. */
    uint32_t key_count, unique_count, hit_count, miss_count;
    uint64_t *hashes;    /* Of each item. */
    uint32_t *positions; /* Where in the call item i appears: from starts[i] to starts[i + 1]. */
    uint32_t *starts;
    uint32_t *hit_uniques, *hit_slots;
    uint32_t *miss_uniques;
    struct ssd_record *records; /* Of each miss, with address 0 if the key is absent. */
    uint32_t *work;
    uint64_t insertions; /* The part's, when it was located: if no more, the misses are still not
                            cached. */
};

struct table_batch {
    struct batch *batch;
    embtier_table *table;
    void *context;       /* The caller's. */
    const int64_t *keys; /* The batch is keys[positions[i]], or with NULL positions keys[i]. */
    const uint32_t *positions;
    size_t count;
    struct touch touch;
    struct stripe_batch *stripes;
};

struct batch {
    embtier_store *store;
    struct scratch *scratch;
    pthread_mutex_t scratch_lock;
    struct pool *pool; /* NULL if the round is too small to share. */
    struct table_batch *tables;
    size_t table_count;
    bool reads; /* The misses' records are claimed as they are located, until batch_unpin. */
};

/* Start a round of up to that many batches. It takes over scratch, and needs batch_end even if this
 * or a later stage fails. */
embtier_status batch_begin(struct batch *batch, embtier_store *store, struct scratch *scratch,
                           size_t tables, size_t key_count, bool reads);
void batch_end(struct batch *batch);
/* Let go of the misses' records early, as one must before changing their addresses. */
void batch_unpin(struct batch *batch);

/* Scratch, for tasks that run side by side. */
void *batch_alloc(struct batch *batch, size_t bytes);

/* Add a batch of which table, keys, count and touch are set. */
embtier_status batch_add_table(struct batch *batch, struct table_batch table_batch);

/* These two take the tables from the one numbered first. Tasks get only stripes that have keys. */
void batch_sort(struct batch *batch, size_t first);
typedef embtier_status stripe_task(struct stripe_batch *stripe_batch);
embtier_status batch_run(struct batch *batch, size_t first, stripe_task *task);

size_t batch_misses(const struct batch *batch);

/* Give every miss a row of scratch, and read those that the log has, with one wait for all. Unless
 * rows_read_out is NULL, the stats count the reads, and the cache makes room for them meanwhile. */
embtier_status batch_read_misses(struct batch *batch, uint64_t *rows_read_out);

void stripe_batch_dedup(struct stripe_batch *stripe_batch);

/* With the stripe locked: sort the items into hits and misses. */
void stripe_batch_locate(struct stripe_batch *stripe_batch);

/* Cache the count misses that were read. That is for speed alone, so it cannot fail. */
void stripe_batch_admit(const struct stripe_batch *stripe_batch, size_t count, bool reloads);

/* Write the initial row of each miss that is absent. */
void stripe_batch_initialize(const struct stripe_batch *stripe_batch);

static inline struct table_cache *stripe_batch_cache(const struct stripe_batch *stripe_batch)
{
    return &stripe_batch->table_batch->table->caches[stripe_batch->stripe];
}

static inline pthread_rwlock_t *stripe_batch_lock(const struct stripe_batch *stripe_batch)
{
    return &stripe_batch->table_batch->table->store->stripes[stripe_batch->stripe].lock;
}

/* Loops prefetch this many items in a tight run, then work on them: see prefetch_each. */
enum { PREFETCH_KEYS = 512 };

/* For a loop over the misses to call with each: it prefetches their places in the cache's index,
 * the log's, or both, whichever is not NULL. */
static inline void stripe_batch_prefetch_misses(const struct stripe_batch *stripe_batch,
                                                const struct table_cache *cache,
                                                const struct key_index *index, uint32_t miss)
{
    if (miss % PREFETCH_KEYS != 0) return;
    size_t end = min_u64(miss + PREFETCH_KEYS, stripe_batch->miss_count);
    for (size_t i = miss; cache && i < end; i++) {
        cache_prefetch(cache, stripe_batch->hashes[stripe_batch->miss_uniques[i]]);
        ghost_prefetch(cache->arena, stripe_batch->hashes[stripe_batch->miss_uniques[i]]);
    }
    for (size_t i = miss; index && i < end; i++)
        key_index_prefetch(index, stripe_batch->hashes[stripe_batch->miss_uniques[i]]);
}

#endif
