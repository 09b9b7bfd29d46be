/* Evict the row whose next use seems furthest off, judged by how often it has been used. */
#ifndef POLICY_LFU_H
#define POLICY_LFU_H

#include <string.h>

#include "policy/policy.h"

/* A row's uses are assumed to have been spread over its idle time plus this many cachefuls. */
#define LFU_SPAN 30.0F
/* However many uses a row once had, the expected wait for its next is at least this share of its
 * idle time. So rows that are no longer hot leave in about ten cachefuls, long before their counts
 * have decayed. */
#define LFU_IDLE_SHARE 0.5F

/* Ranks a row by the expected wait for its next use. Rows with at most two uses are on probation:
 * they rank below all others, so a scan evicts only rows like its own. Among those with one or two
 * uses the newest leaves first: its ghost entry remembers it, and a loop longer than the cache
 * still gets hits. */
POLICY_INLINE uint64_t lfu_rank(struct usage usage)
{
    if (usage.uses == 0) return POLICY_MAX_IDLE - usage.idle_ticks;
    if (usage.uses <= 2) return (uint64_t)usage.uses << 24 | usage.idle_ticks;
    float idle = (float)usage.idle_ticks;
    float wait = (idle + LFU_SPAN * (float)usage.cacheful_ticks) / (float)usage.uses;
    if (wait < LFU_IDLE_SHARE * idle) wait = LFU_IDLE_SHARE * idle;
    uint32_t bits; /* Positive floats sort in the same order as their bits. */
    memcpy(&bits, &wait, sizeof bits);
    return UINT64_C(1) << 32 | ~bits;
}

#endif
