/* The stages that applies and upserts share. They need the tables locked by store_lock_writing.
 *
 * A write first does all that can fail, while none of it is visible: it checks the gradients, pins
 * the cached rows, reads the others, and finds each of those a slot or a record in the log. Then it
 * publishes, which cannot fail. So a failed call changes nothing in any table, even if the call is
 * far larger than the cache. */
#ifndef ENGINE_ACCESS_WRITE_H
#define ENGINE_ACCESS_WRITE_H

#include "engine/access/batch.h"

/* Where one stripe's misses go: the first slot_count to the cache, and the rest to the log. */
struct miss_plan {
    uint32_t slot_count;
    uint32_t reserved_end; /* The keys that spill before this miss have their reservations. */
    bool prepared;         /* The records' addresses are no longer those of the old rows. */
};

/* The context of a write's table_batch. struct apply and struct upsert each begin with one. */
struct write {
    /* Called with no stripe held. Fills the misses' records with their new rows and heads. */
    embtier_status (*fill_misses)(const struct stripe_batch *stripe);
    /* Called with the stripe held exclusively. Changes the hits in place, and calls write_hit or
     * write_mark for each. */
    void (*change_hits)(const struct stripe_batch *stripe);
    bool used; /* The rows count as used, so they may displace others under any policy. */
    /* The keys were not located. All are treated as misses and spill to the log, and publishing
     * finds out which were new. */
    bool bulk_load;
    _Atomic uint64_t new_keys;
    uint32_t
        *slots; /* The slot that was allocated for each miss, from its stripe_batch's offset on. */
    bool has_base; /* The table has one, so the key index may lack a key that is not new. */
    struct miss_plan plans[MAX_STRIPES];
};

/* Adds a table's keys to the batch. The caller sets the fields of write before new_keys, and zeroes
 * the rest. */
embtier_status write_add(struct batch *batch, struct write *write, embtier_table *table,
                         const int64_t *keys, size_t count);

/* Needs the same hold of the stripe as stripe_batch_locate. Keeps the hits in their slots until the
 * write ends. */
static inline void write_pin(const struct stripe_batch *stripe)
{
    cache_pin(stripe->cache, stripe->hit_slots, stripe->hit_count);
}

/* Needs the stripe exclusively. Marks a hit dirty, and unpins it. */
static inline void write_mark(struct table_cache *cache, uint32_t slot, struct row_head *head)
{
    if (!head->dirty) cache_set_dirty(cache, slot, true);
    head->pinned = false;
}

/* Does write_mark, and returns the head. Call it for each hit in order, since it prefetches the
 * heads that follow. */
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
    write_mark(cache, stripe->hit_slots[hit], head);
    return head;
}

/* If status is EMBTIER_OK, prepares and publishes the write on every table of the batch. If it is
 * not, or preparing fails, undoes them all. No stripe may be held. */
embtier_status write_finish(struct batch *batch, embtier_status status);

#endif
