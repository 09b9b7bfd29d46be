/* The stages that applies and upserts share.
 *
 * A write does all that can fail while nothing is visible: it checks the gradients, pins the cached
 * rows, reads the others, and finds each a slot or a record in the log. Then it publishes, which
 * cannot fail. So a failed call changes nothing, in any table, however much larger than the cache
 * it is. */
#ifndef ENGINE_ACCESS_WRITE_H
#define ENGINE_ACCESS_WRITE_H

#include "engine/access/batch.h"

/* A group's misses: the first slot_count go to the cache, and the rest spill to the log. */
struct miss_plan {
    uint32_t slot_count;
    uint32_t reserved_end; /* Spills before this one have their place in the key index. */
    bool prepared;         /* The records' addresses are no longer those of the old rows. */
};

/* The context of a batch, at the start of what its kind adds. */
struct write {
    /* Give the misses' records their new rows and heads. */
    embtier_status (*fill_misses)(const struct stripe_batch *stripe);
    /* With the stripe held exclusive: change the hits in place, and call write_hit for each. */
    void (*change_hits)(const struct stripe_batch *stripe);
    bool used; /* The rows count as used, so they may displace others under any policy. */
    /* No key was located. All count as misses and spill, and publishing finds which were new. */
    bool bulk_load;
    _Atomic uint64_t new_keys;
    /* With an entry for each key; a group's stretch starts at its offset. */
    uint32_t *slots;
    bool *reserved;
    struct miss_plan plans[MAX_STRIPES];
};

/* Add the batch of a write, of which the fields before new_keys are set and the rest are zero. */
embtier_status write_add(struct batch *batch, struct write *write, embtier_table *table,
                         const int64_t *keys, size_t count);

/* With the stripe locked, after stripe_batch_locate: keep the hits where they are until the write
 * ends. */
static inline void write_pin(const struct stripe_batch *stripe)
{
    cache_pin(stripe->cache, stripe->hit_slots, stripe->hit_count);
}

/* For a loop over the hits to call with each: it becomes dirty and loses its pin. */
static inline struct row_head *write_hit(const struct stripe_batch *stripe,
                                         struct table_cache *cache, uint32_t hit)
{
    if (hit % PREFETCH_KEYS == 0) {
        const void *heads[PREFETCH_KEYS];
        size_t count = min_u64(stripe->hit_count - hit, PREFETCH_KEYS);
        for (size_t i = 0; i < count; i++) heads[i] = cache_head(cache, stripe->hit_slots[hit + i]);
        prefetch_each(heads, count);
    }
    struct row_head *head = cache_head(cache, stripe->hit_slots[hit]);
    cache_set_dirty(cache, stripe->hit_slots[hit], true);
    head->pinned = false;
    return head;
}

/* Given the status so far, publish every batch of the round, or undo them all. */
embtier_status write_finish(struct batch *batch, embtier_status status);

#endif
