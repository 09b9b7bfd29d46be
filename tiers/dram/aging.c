/* Making old uses count for less: slowly as time passes, and at once when the hot set moves. */
#include "tiers/dram/internal.h"

/* Between halvings, a row's uses cover 32 to 64 cachefuls. So by the time that its uses times its
 * idle cachefuls reach OVERDUE, a row has missed at least two uses. While popularity is steady, at
 * most one hot row in seven is that late. */
enum { SAMPLE_ROWS = 1024, HOT_USES = 32, MIN_HOT_ROWS = 16, OVERDUE = 128 };

bool cache_hot_rows_are_overdue(const struct table_cache *cache, const struct victim_rules *rules)
{
    uint32_t sampled = 0, hot = 0, overdue = 0, reused = 0, number = cache->hand;
    for (uint32_t step = 0; step < cache->bucket_count && sampled < SAMPLE_ROWS; step++) {
        const struct bucket *bucket = cache_bucket(cache, number);
        number = cache_next(cache, number);
        for (unsigned lane = 0; lane < LANES && bucket->slots[lane] != NO_SLOT; lane++, sampled++) {
            struct usage usage = lane_usage(rules, bucket, lane);
            reused += usage.uses > 1 && usage.idle_ticks < usage.cacheful_ticks;
            if (usage.uses < HOT_USES) continue;
            hot++;
            overdue += usage.uses * usage.idle_ticks > (uint64_t)OVERDUE * usage.cacheful_ticks;
        }
    }
    /* A scan also leaves the hot rows idle, but it uses no row twice. */
    return hot >= MIN_HOT_ROWS && 2 * overdue >= hot && reused >= overdue;
}

/* Shifts every row's uses right, and caps them. */
static inline void lower_uses(struct table_cache *cache, unsigned shift, uint32_t most)
{
    for (uint32_t number = 0; number < cache->bucket_count; number++) {
        struct bucket *bucket = cache_bucket(cache, number);
        for (unsigned lane = 0; lane < LANES; lane++) {
            uint32_t score = atomic_load_explicit(&bucket->scores[lane], memory_order_relaxed);
            uint32_t uses = (uint32_t)min_u64((score & MAX_USES) >> shift, most);
            atomic_store_explicit(&bucket->scores[lane], score_make(score >> 8, uses),
                                  memory_order_relaxed);
        }
    }
}

void cache_age(struct table_cache *cache)
{
    lower_uses(cache, 1, MAX_USES);
}

void cache_forget_uses(struct table_cache *cache)
{
    lower_uses(cache, 0, 1);
    /* The tables share the ghost entries, which do not say whose they are. */
    if (cache->rows > cache->arena->rows / 2) ghosts_clear(cache->arena);
}
