/* The stages that lookups and writes share: sort the keys by stripe, dedup them, locate each in the
 * cache or the log, read the missing rows all at once, and admit those to the cache.
 *
 * A batch is one pass of a call through those stages. It has a table_batch for each table, and that
 * has a stripe_batch for each stripe. Threads share the work by stripe_batch.
 *
 * The caller holds CATALOG_LOCK from batch_begin to batch_end. */
#ifndef ENGINE_ACCESS_BATCH_H
#define ENGINE_ACCESS_BATCH_H

#include "engine/core/locks.h"

/* One table's keys in one stripe. A "unique" is a distinct key, numbered in order of first
 * appearance. A "position" is an index into table_batch.keys, which in a lookup has the keys of one
 * pass. A hit is a unique that is cached, and a miss is any other. */
struct stripe_batch {
    _Alignas(LINE_BYTES) struct table_batch *table_batch;
    embtier_table *table;
    struct table_cache *cache;
    uint32_t index;  /* Which stripe this is. */
    uint32_t offset; /* Where its share begins, in any array with an entry for each of the table's
                        keys. */
    uint32_t key_count, unique_count, hit_count, miss_count;

    uint64_t *hashes; /* After the sort, of each key. After the dedup, of each unique. */
    /* Unique i appears at positions[starts[i]] up to positions[starts[i + 1] - 1]. */
    uint32_t *positions, *starts;
    /* Locating fills the first of each pair. Until then, the memory serves as the second. */
    union {
        uint32_t *hit_uniques, *sorted_positions;
    };
    union {
        uint32_t *hit_slots, *unique_of_key;
    };
    union {
        uint32_t *miss_uniques, *repeat_of_key;
    };
    struct ssd_record *records; /* One for each miss, with address 0 if its key is absent. */
    union {
        uint64_t *unsorted_hashes; /* During the sort. */
        uint32_t *dedup_table;     /* During the dedup: four entries for each key. */
    };
    /* The cache's count of insertions when the keys were located. While that is unchanged, no other
     * call has cached a miss. */
    uint64_t insertions;
    uint64_t index_changes; /* What ssd_index_changes said then, if the misses are to be read. */
};

struct table_batch {
    struct batch *batch;
    embtier_table *table;
    void *context;       /* For the caller's tasks. */
    const int64_t *keys; /* Key i is keys[positions[i]], or with NULL positions keys[i]. */
    const uint32_t *positions;
    size_t count;
    struct touch touch;                    /* What locating does to the scores of the hits. */
    const struct last_lookup *last_lookup; /* Where the keys may still be, or NULL. */
    struct stripe_batch *stripes;
};

struct batch {
    embtier_store *store;
    struct scratch *scratch;
    pthread_mutex_t scratch_lock;
    struct pool *pool;      /* NULL if the batch is too small to share among threads. */
    struct pool *read_pool; /* A read costs far more than a hit, so fewer are worth sharing. */
    struct table_batch *tables;
    size_t table_count, tables_read;
    bool reads; /* The misses' records are pinned as they are located, until batch_unpin. */
};

/* Starts a batch of up to that many tables. reads says that the misses will be read from the SSD.
 * Call batch_end even if this or a later stage fails: it returns scratch to the store's pool. */
embtier_status batch_begin(struct batch *batch, embtier_store *store, struct scratch *scratch,
                           size_t tables, size_t key_count, bool reads);
void batch_end(struct batch *batch);
/* Unpins the misses' records before the end. A write must, before it changes their addresses. */
void batch_unpin(struct batch *batch);

/* Allocates from the batch's scratch. Tasks that run side by side may call it. */
void *batch_alloc(struct batch *batch, size_t bytes);

/* Adds a table's keys. The caller sets every field of table_batch except batch and stripes. */
embtier_status batch_add_table(struct batch *batch, struct table_batch table_batch);

/* Sorts by stripe the keys of each table from the one numbered first. */
void batch_sort(struct batch *batch, size_t first);
/* Runs a task on each stripe_batch of those tables that has keys. Returns the first failure. */
typedef embtier_status stripe_task(struct stripe_batch *stripe);
embtier_status batch_run(struct batch *batch, size_t first, stripe_task *task);

/* Finds the uniques and their positions. It needs no lock. */
void stripe_batch_dedup(struct stripe_batch *stripe);
/* Needs the stripe shared. Splits the uniques into hits and misses, and finds the records of the
 * misses. */
void stripe_batch_locate(struct stripe_batch *stripe);
/* Needs the stripe shared. Does only the second part, for the misses that are listed. */
void stripe_batch_locate_misses(struct stripe_batch *stripe);

size_t batch_misses(const struct batch *batch);
/* For the tables that were added since the last call: gives every miss a row of scratch, and reads
 * those that have a record, with one wait for all. Unless rows_read_out is NULL, the stats count
 * the reads, and the caches make room for the rows during the wait. No stripe may be held. */
embtier_status batch_read_misses(struct batch *batch, uint64_t *rows_read_out);

/* For a batch that needs no old rows, but reads: finds out whether each unconfirmed record is its
 * key's (B1), and then unpins the batch. No stripe may be held. */
embtier_status batch_confirm_misses(struct batch *batch, enum read_purpose purpose);
/* Begins a batch of one table's keys, and finds out which are present: the hits, and the misses
 * with an address. It changes no score. The batch needs batch_end even if this fails. */
embtier_status batch_find(struct batch *batch, embtier_table *table, const int64_t *keys,
                          size_t count, enum read_purpose purpose);
/* Fills the row of each absent miss with its initial value. It needs no lock. */
void stripe_batch_initialize(const struct stripe_batch *stripe);
/* Caches the misses that were read, of which there are count; this has nothing to do with a table's
 * admit_after. It takes the stripe's lock. Making room may evict dirty rows, so even a lookup may
 * write to the log here. No result depends on it, so it cannot fail. With reloads, which is for the
 * reload of a hot set, it evicts nothing. */
void stripe_batch_admit(const struct stripe_batch *stripe, size_t count, bool reloads);

static inline void stripe_batch_lock_shared(const struct stripe_batch *stripe)
{
    stripe_lock_shared(stripe->table->store, stripe->index);
}

static inline void stripe_batch_lock_exclusive(const struct stripe_batch *stripe)
{
    stripe_lock_exclusive(stripe->table->store, stripe->index);
}

static inline void stripe_batch_unlock(const struct stripe_batch *stripe)
{
    stripe_unlock(stripe->table->store, stripe->index);
}

/* Loops prefetch for this many keys in a tight run, and then work on them: see prefetch_each. */
enum { PREFETCH_KEYS = 512 };
/* A thread's least share of a lookup. */
enum { MIN_CHUNK_KEYS = 512 };

/* A loop that inserts misses into the cache calls this with each. */
static inline void stripe_batch_prefetch_misses(const struct stripe_batch *stripe, uint32_t miss)
{
    if (miss % PREFETCH_KEYS != 0) return;
    size_t end = min_u64(miss + PREFETCH_KEYS, stripe->miss_count);
    for (size_t i = miss; i < end; i++) {
        cache_prefetch(stripe->cache, stripe->hashes[stripe->miss_uniques[i]]);
        ghost_prefetch(stripe->cache->arena, stripe->hashes[stripe->miss_uniques[i]]);
    }
}

#endif
