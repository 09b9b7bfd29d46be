/* Evict the least recently written row, and among those the least recently used. */
#ifndef POLICY_TIMESTAMP_H
#define POLICY_TIMESTAMP_H

#include "policy/policy.h"

POLICY_INLINE uint64_t timestamp_rank(struct usage usage)
{
    return (uint64_t)(POLICY_MAX_IDLE - usage.idle_steps) << 24 |
           (POLICY_MAX_IDLE - usage.idle_ticks);
}

#endif
