/* Evict the least recently written row, and among those the least recently used. */
#include "policy/policy.h"

static uint64_t rank(struct usage usage)
{
    return (uint64_t)(POLICY_MAX_IDLE - usage.idle_steps) << 24 |
           (POLICY_MAX_IDLE - usage.idle_ticks);
}

const struct policy policy_timestamp = {
    .name = "timestamp", .rank = rank, .reads_steps = true, .admits_upserts = true};
