/* Evict the row whose next use seems furthest off, judged by how often it has been used. */
#ifndef POLICY_LFU_H
#define POLICY_LFU_H

#include <string.h>

#include "policy/policy.h"

/* In cachefuls: the time that a count is taken to span, beside the time since the last use. */
#define LFU_SPAN 30.0F
/* However many uses a row once had, its next is taken to be this share of its idle time away. So a
 * hot set that has moved on leaves in about ten cachefuls, long before its counts have decayed. */
#define LFU_IDLE_SHARE 0.5F

/* Rows that were used once or twice rank below all others, so a scan displaces only its like. Of
 * those the newest leaves first: the cache remembers it, and a loop longer than the cache still
 * hits. */
POLICY_INLINE uint64_t lfu_rank(struct usage usage)
{
    if (usage.uses == 0) return POLICY_MAX_IDLE - usage.idle_ticks;
    if (usage.uses <= 2) return (uint64_t)usage.uses << 24 | usage.idle_ticks;
    float idle = (float)usage.idle_ticks;
    float wait = (idle + LFU_SPAN * (float)usage.cacheful_ticks) / (float)usage.uses;
    if (wait < LFU_IDLE_SHARE * idle) wait = LFU_IDLE_SHARE * idle;
    uint32_t bits; /* Positive floats are in the order of their bits. */
    memcpy(&bits, &wait, sizeof bits);
    return UINT64_C(1) << 32 | ~bits;
}

#endif
