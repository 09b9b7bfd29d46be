/* Choosing rows to evict, by sampling. A hand sweeps the index, which holds the scores, and the row
 * that the policy ranks lowest in each window is the victim. So a hit maintains no list or heap. */
#include <stdlib.h>

#include "tiers/dram/internal.h"

enum { WINDOW_ROWS = 32, SAMPLE_ROWS = 64 };

static const struct bucket *advance_hand(struct table_cache *cache)
{
    const struct bucket *bucket = cache_bucket(cache, cache->hand);
    enum { AHEAD = 16 };
    prefetch(bucket + AHEAD);
    cache->hand = cache_next(cache, cache->hand);
    return bucket;
}

/* Returns the next victim, or NO_SLOT after a whole lap without one. Without skip_pinned it may
 * return a pinned row: only a row's head shows the pin, and reading each head is a CPU cache
 * miss. */
static uint32_t pick_one(struct table_cache *cache, const struct victim_rules *rules,
                         bool skip_pinned)
{
    uint32_t best = NO_SLOT, seen = 0;
    uint64_t best_rank = PROTECTED;
    for (uint32_t step = 0; step < cache->bucket_count; step++) {
        const struct bucket *bucket = advance_hand(cache);
        for (unsigned lane = 0; lane < LANES && bucket->slots[lane] != NO_SLOT; lane++) {
            uint64_t rank = lane_rank(cache, rules, bucket, lane, rules->policy->reads_steps);
            seen++;
            if (rank < best_rank &&
                !(skip_pinned && cache_head(cache, bucket->slots[lane])->pinned)) {
                best = bucket->slots[lane];
                best_rank = rank;
            }
        }
        /* A window also ends after as many buckets, for a call that empties most of a cache. */
        if (max_u64(seen, step) >= WINDOW_ROWS && best != NO_SLOT) break;
    }
    return best;
}

size_t cache_pick_victims(struct table_cache *cache, const struct victim_rules *rules,
                          uint32_t *slots_out, size_t count)
{
    size_t found = 0, kept = 0;
    cache_mark_pins(cache);
    /* Pick without reading heads, and prefetch the victims'. Then replace the few that are
     * pinned. */
    for (; found < count && (slots_out[found] = pick_one(cache, rules, false)) != NO_SLOT; found++)
        prefetch(cache_head(cache, slots_out[found]));
    for (size_t i = 0; i < found; i++) {
        uint32_t slot = slots_out[i];
        if (cache_head(cache, slot)->pinned) slot = pick_one(cache, rules, true);
        if (slot == NO_SLOT) break;
        assert(cache->pinned_count == 0 && !cache_head(cache, slot)->pinned && "K2");
        cache_head(cache, slots_out[kept++] = slot)->pinned = true;
        ghost_prefetch(cache->arena, cache_head(cache, slot)->hash);
    }
    return kept;
}

uint64_t cache_rank_of_coldest(struct table_cache *cache, const struct victim_rules *rules,
                               uint32_t count)
{
    uint64_t ranks[SAMPLE_ROWS + LANES];
    size_t sampled = 0;
    uint32_t hand = cache->hand;
    /* The sample starts at a random bucket. The hand is put back, since it must pass every row. */
    cache->hand = cache_home(cache, mix(rules->tick + cache->rows));
    for (uint32_t step = 0; step < cache->bucket_count && sampled < SAMPLE_ROWS; step++) {
        const struct bucket *bucket = advance_hand(cache);
        for (unsigned lane = 0; lane < LANES && bucket->slots[lane] != NO_SLOT; lane++)
            ranks[sampled++] = lane_rank(cache, rules, bucket, lane, false);
    }
    cache->hand = hand;
    if (sampled == 0) return PROTECTED;
    qsort(ranks, sampled, sizeof *ranks, compare_u64);
    return ranks[min_u64((uint64_t)count * sampled / cache->rows + 1, sampled - 1)];
}
