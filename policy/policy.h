/* Eviction policies. A policy ranks the rows that a cache samples: the lowest rank is evicted, and
 * the highest is kept in DRAM. It affects speed, never a result. Policies hold no state and take no
 * locks; the caches keep each row's usage. policies.def lists them. */
#ifndef POLICY_POLICY_H
#define POLICY_POLICY_H

#include <embtier.h>

#ifndef POLICY_INLINE
#define POLICY_INLINE static inline
#endif

enum { POLICY_MAX_IDLE = (1 << 24) - 1 };

/* What a cache knows about a row. Time is counted in keys given to calls: a "tick" is a fixed
 * number of them, and a "cacheful" is as many as the cache has rows. */
struct usage {
    uint32_t uses;
    uint32_t idle_ticks, idle_steps; /* Ticks since its last use; steps since its last write. */
    uint32_t cacheful_ticks;         /* The length of a cacheful, in ticks. */
};

struct policy {
    const char *name;
    /* Returns a row's rank. Ranks compare across tables. They must be below 2^62 - 1, because the
     * GPU's cache adds 1 and uses the bits above. */
    uint64_t (*rank)(struct usage usage);
    /* Every row's uses are halved once in this many cachefuls, and the host cache forgets a
     * table's when its hot set moves. 0 means that neither happens. */
    uint32_t half_life;
    /* Whether the cache keeps an evicted row's uses in a ghost entry, to restore if it returns. */
    bool remembers;
    /* Whether rank reads idle_steps. That costs a CPU cache miss for each row, so the host cache
     * otherwise leaves it 0. */
    bool reads_steps;
    /* Whether an upserted row may evict another. If not, a full cache sends it to the log. */
    bool admits_upserts;
};

/* Indexed by embtier_policy, and generated from policies.def. */
extern const struct policy policies[];

/* The value must have been checked. */
static inline const struct policy *policy_of(embtier_policy policy)
{
    return &policies[policy];
}

#endif
