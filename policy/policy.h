/* Policies. One ranks the rows that the cache samples, to evict the lowest and to keep the highest
 * in DRAM. It never affects a result. */
#ifndef POLICY_POLICY_H
#define POLICY_POLICY_H

#include <embtier.h>

#ifndef POLICY_INLINE
#define POLICY_INLINE static inline
#endif

enum { POLICY_MAX_IDLE = (1 << 24) - 1 };

/* What is known of a row. A tick is a fixed number of keys given to calls. */
struct usage {
    uint32_t uses;
    uint32_t idle_ticks, idle_steps; /* Since its last use, and since its last write. */
    uint32_t cacheful_ticks;         /* In which calls name as many keys as the cache holds. */
};

struct policy {
    const char *name;
    /* Ranks compare across tables, and are below UINT64_MAX. */
    uint64_t (*rank)(struct usage usage);
    /* If not 0, all counts of uses are halved once in so many cachefuls. */
    uint32_t half_life;
    /* Whether an evicted row's uses are kept for a while, and count when it returns. */
    bool remembers;
    /* idle_steps costs a cache miss for each row, so it is 0 unless this is set. */
    bool reads_steps;
    /* Whether an upserted row displaces another. If not, it goes straight to the log. */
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
