/* Evict the least recently used row. */
#include "policy/policy.h"

static uint64_t rank(struct usage usage)
{
    return POLICY_MAX_IDLE - usage.idle_ticks;
}

const struct policy policy_lru = {.name = "lru", .rank = rank, .admits_upserts = true};
