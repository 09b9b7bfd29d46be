/* The policies. Their ranks are in headers, which the GPU compiles too. */
#include "policy/lfu.h"
#include "policy/lru.h"
#include "policy/timestamp.h"

/* An upserted row has no uses yet, so it is colder than any that it could displace. */
const struct policy policy_lfu = {
    .name = "lfu", .rank = lfu_rank, .half_life = 32, .remembers = true};

const struct policy policy_lru = {.name = "lru", .rank = lru_rank, .admits_upserts = true};

const struct policy policy_timestamp = {
    .name = "timestamp", .rank = timestamp_rank, .reads_steps = true, .admits_upserts = true};
