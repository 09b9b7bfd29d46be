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
struct placement {
    uint32_t slot_count;
    uint32_t reserved_end; /* Spills before this one have their place in the key index. */
    bool prepared;         /* The records' addresses are no longer those of the old rows. */
};

/* The context of a batch, at the start of what its kind adds. */
struct write {
    /* Give the misses' records their new rows and heads. */
    embtier_status (*fill_misses)(const struct group *group);
    /* With the shard held exclusive: change the hits in place, and call write_hit for each. */
    void (*change_hits)(const struct group *group);
    bool used; /* The rows count as used, so they may displace others under any policy. */
    /* No key was located. All count as misses and spill, and publishing finds which were new. */
    bool blind;
    _Atomic uint64_t new_keys;
    /* With an entry for each key; a group's stretch starts at its offset. */
    uint32_t *slots;
    bool *reserved;
    struct placement placements[MAX_SHARDS];
};

/* Add the batch of a write, of which the fields before new_keys are set and the rest are zero. */
embtier_status write_add(struct round *round, struct write *write, embtier_table *table,
                         const int64_t *keys, size_t count);

/* With the shard locked, after group_locate: keep the hits where they are until the write ends. */
static inline void write_pin(const struct group *group)
{
    part_pin(group_part(group), group->hit_slots, group->hit_count);
}

/* For a loop over the hits to call with each: it becomes dirty and loses its pin. */
static inline struct row_head *write_hit(const struct group *group, struct part *part, uint32_t hit)
{
    if (hit % PREFETCH_ITEMS == 0) {
        const void *heads[PREFETCH_ITEMS];
        size_t count = least(group->hit_count - hit, PREFETCH_ITEMS);
        for (size_t i = 0; i < count; i++) heads[i] = part_head(part, group->hit_slots[hit + i]);
        prefetch_each(heads, count);
    }
    struct row_head *head = part_head(part, group->hit_slots[hit]);
    part_set_dirty(part, group->hit_slots[hit], true);
    head->pinned = false;
    return head;
}

/* Given the status so far, publish every batch of the round, or undo them all. */
embtier_status write_finish(struct round *round, embtier_status status);

#endif
