/* Choosing the rows that leave. A hand sweeps the index, which holds the scores, and the policy's
 * lowest rank in each window of rows is the victim. So a hit maintains no list or heap. */
#include <stdlib.h>

#include "tiers/dram/cache.h"

enum { WINDOW_ROWS = 32, SAMPLE_ROWS = 64 };

static const struct bucket *advance(struct part *part)
{
    const struct bucket *bucket = part_bucket(part, part->hand);
    part->hand = part_next(part, part->hand);
    return bucket;
}

/* The next victim, or NO_SLOT after a whole lap without one. Unless it is careful, it may give a
 * pinned row: only the head says so, and each head is a cache miss. */
static uint32_t pick_one(struct part *part, const struct victim_rules *rules, bool careful)
{
    uint32_t best = NO_SLOT, seen = 0;
    uint64_t best_rank = SPARED;
    for (uint32_t step = 0; step < part->bucket_count; step++) {
        const struct bucket *bucket = advance(part);
        for (unsigned lane = 0; lane < LANES && bucket->slots[lane] != NO_SLOT; lane++) {
            uint64_t rank = lane_rank(part, rules, bucket, lane, rules->policy->reads_steps);
            seen++;
            if (rank < best_rank && !(careful && part_head(part, bucket->slots[lane])->pinned)) {
                best = bucket->slots[lane];
                best_rank = rank;
            }
        }
        if (seen >= WINDOW_ROWS && best != NO_SLOT) break;
    }
    return best;
}

size_t part_pick(struct part *part, const struct victim_rules *rules, uint32_t *slots_out,
                 size_t count)
{
    size_t found = 0, kept = 0;
    part_mark_pins(part);
    for (; found < count && (slots_out[found] = pick_one(part, rules, false)) != NO_SLOT; found++)
        prefetch(part_head(part, slots_out[found]));
    for (size_t i = 0; i < found; i++) {
        uint32_t slot = slots_out[i];
        if (part_head(part, slot)->pinned) slot = pick_one(part, rules, true);
        if (slot == NO_SLOT) break;
        part_head(part, slots_out[kept++] = slot)->pinned = true;
        ghost_prefetch(part->cache, part_head(part, slot)->hash);
    }
    return kept;
}

uint64_t part_rank_of_coldest(struct part *part, const struct victim_rules *rules, uint32_t count)
{
    uint64_t ranks[SAMPLE_ROWS + LANES];
    size_t sampled = 0;
    uint32_t hand = part->hand;
    /* Bids look at a moving place, but leave the hand where it was: it must pass every row. */
    part->hand = part_home(part, mix(rules->tick + part->rows));
    for (uint32_t step = 0; step < part->bucket_count && sampled < SAMPLE_ROWS; step++) {
        const struct bucket *bucket = advance(part);
        for (unsigned lane = 0; lane < LANES && bucket->slots[lane] != NO_SLOT; lane++)
            ranks[sampled++] = lane_rank(part, rules, bucket, lane, false);
    }
    part->hand = hand;
    if (sampled == 0) return SPARED;
    qsort(ranks, sampled, sizeof *ranks, compare_u64);
    return ranks[least((uint64_t)count * sampled / part->rows + 1, sampled - 1)];
}

void part_age(struct part *part)
{
    for (uint32_t number = 0; number < part->bucket_count; number++) {
        struct bucket *bucket = part_bucket(part, number);
        for (unsigned lane = 0; lane < LANES; lane++) {
            uint32_t score = atomic_load_explicit(&bucket->scores[lane], memory_order_relaxed);
            atomic_store_explicit(&bucket->scores[lane],
                                  score_make(score >> 8, (score & MAX_USES) / 2),
                                  memory_order_relaxed);
        }
    }
}
