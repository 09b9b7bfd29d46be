/* Evict the least recently used row. */
#ifndef POLICY_LRU_H
#define POLICY_LRU_H

#include "policy/policy.h"

POLICY_INLINE uint64_t lru_rank(struct usage usage)
{
    return POLICY_MAX_IDLE - usage.idle_ticks;
}

#endif
