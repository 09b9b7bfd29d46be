/* The stages that calls share: sort keys by shard, find the distinct ones, locate them in the
 * tiers, and read the missing rows all at once.
 *
 * A round is one pass of a call through those stages. It has a batch for each table, and a batch
 * has a group for each shard. */
#ifndef ENGINE_ACCESS_BATCH_H
#define ENGINE_ACCESS_BATCH_H

#include "engine/core/store.h"

/* An item is a distinct key, numbered in order of first appearance. */
struct group {
    _Alignas(LINE_BYTES) struct batch *batch;
    uint32_t shard;
    uint32_t offset; /* Of this group's stretch of any array with an entry for each key. */
    uint32_t key_count, item_count, hit_count, miss_count;
    uint64_t *hashes;    /* Of each item. */
    uint32_t *positions; /* Where in the call item i appears: from starts[i] to starts[i + 1]. */
    uint32_t *starts;
    uint32_t *hit_items, *hit_slots;
    uint32_t *miss_items;
    struct log_record *records; /* Of each miss, with address 0 if the key is absent. */
    uint32_t *work;
    uint64_t insertions; /* The part's, when it was located: if no more, the misses are still not
                            cached. */
};

struct batch {
    struct round *round;
    embtier_table *table;
    void *context;       /* The caller's. */
    const int64_t *keys; /* The batch is keys[positions[i]], or with NULL positions keys[i]. */
    const uint32_t *positions;
    size_t count;
    struct touch touch;
    struct group *groups;
};

struct round {
    embtier_store *store;
    struct scratch *scratch;
    pthread_mutex_t scratch_lock;
    struct pool *pool; /* NULL if the round is too small to share. */
    struct batch *batches;
    size_t batch_count;
    bool reads; /* The misses' records are claimed as they are located, until round_release. */
};

/* Start a round of up to that many batches. It takes over scratch, and needs round_end even if this
 * or a later stage fails. */
embtier_status round_begin(struct round *round, embtier_store *store, struct scratch *scratch,
                           size_t batches, size_t key_count, bool reads);
void round_end(struct round *round);
/* Let go of the misses' records early, as one must before changing their addresses. */
void round_release(struct round *round);

/* Scratch, for tasks that run side by side. */
void *round_take(struct round *round, size_t bytes);

/* Add a batch of which table, keys, count and touch are set. */
embtier_status round_add(struct round *round, struct batch batch);

/* These two take the batches from the one numbered first. Tasks get only groups that have keys. */
void round_sort(struct round *round, size_t first);
typedef embtier_status group_task(struct group *group);
embtier_status round_run(struct round *round, size_t first, group_task *task);

size_t round_misses(const struct round *round);

/* Give every miss a row of scratch, and read those that the log has, with one wait for all. Unless
 * rows_read_out is NULL, the stats count the reads, and the cache makes room for them meanwhile. */
embtier_status round_fetch(struct round *round, uint64_t *rows_read_out);

void group_find_items(struct group *group);

/* With the shard locked: sort the items into hits and misses. */
void group_locate(struct group *group);

/* Cache the count misses that were read. That is for speed alone, so it cannot fail. */
void group_admit(const struct group *group, size_t count, bool reloads);

/* Write the initial row of each miss that is absent. */
void group_initialize(const struct group *group);

static inline struct part *group_part(const struct group *group)
{
    return &group->batch->table->parts[group->shard];
}

static inline pthread_rwlock_t *group_lock(const struct group *group)
{
    return &group->batch->table->store->shards[group->shard].lock;
}

/* Loops prefetch this many items in a tight run, then work on them: see prefetch_each. */
enum { PREFETCH_ITEMS = 512 };

/* For a loop over the misses to call with each: it prefetches their places in the cache's index,
 * the log's, or both, whichever is not NULL. */
static inline void group_prefetch_misses(const struct group *group, const struct part *part,
                                         const struct key_index *index, uint32_t miss)
{
    if (miss % PREFETCH_ITEMS != 0) return;
    size_t end = least(miss + PREFETCH_ITEMS, group->miss_count);
    for (size_t i = miss; part && i < end; i++) {
        part_prefetch(part, group->hashes[group->miss_items[i]]);
        ghost_prefetch(part->cache, group->hashes[group->miss_items[i]]);
    }
    for (size_t i = miss; index && i < end; i++)
        key_index_prefetch(index, group->hashes[group->miss_items[i]]);
}

#endif
