/* How a row's score on the GPU ages and ranks. Both the kernels and the simulation compile this. */
#ifndef TIERS_GPU_SCORES_H
#define TIERS_GPU_SCORES_H

#include "policy/policies.def"
#include "tiers/gpu/jobs.h"

/* Returns a row's decayed uses. They are halved lazily, when read: once for each half-life that has
 * begun since the row's tick. */
POLICY_INLINE uint32_t gpu_aged(uint32_t uses, uint32_t tick, struct gpu_use use)
{
    if (use.half_life_ticks == 0) return uses;
    uint32_t halvings = (tick % use.half_life_ticks + (use.tick - tick)) / use.half_life_ticks;
    return halvings < 32 ? uses >> halvings : 0;
}

POLICY_INLINE uint32_t at_most_max_idle(uint64_t idle)
{
    return idle < POLICY_MAX_IDLE ? (uint32_t)idle : (uint32_t)POLICY_MAX_IDLE;
}

/* Returns a slot's rank. The lowest is evicted first, and an empty slot has 0. */
POLICY_INLINE uint64_t gpu_rank(const struct gpu_head *head, struct gpu_use use,
                                embtier_policy policy, uint64_t step)
{
    if (head->state == GPU_ABSENT) return 0;
    uint32_t idle = use.tick - head->tick;
    /* The GPU keeps no ghost entries, so 3 more uses lift every row above LFU's probation. */
    struct usage of = {gpu_aged(head->uses, head->tick, use) + 3, at_most_max_idle(idle),
                       at_most_max_idle(step - head->timestamp), GPU_CACHEFUL_TICKS};
    uint64_t rank = 0;
#define POLICY(value, name, ...)                                                                   \
    if (policy == (value)) rank = name##_rank(of);
#include "policy/policies.def"
    return (uint64_t)(idle <= use.protected_ticks) << 62 | (rank + 1);
}

#endif
