/* Keeping a table's hottest rows in DRAM. The index is ordered by random hashes, so any range of it
 * is a fair sample of both tiers. A hand sweeps the index, and in each window the highest-ranked
 * rows of PMEM swap slots with the lowest-ranked of DRAM. */
#include "tiers/dram/internal.h"

/* A window ends when it has seen BORDER_ROWS of each tier. */
enum { BORDER_ROWS = 32, MAX_WINDOW_ROWS = 2048 };

/* The rows of one tier that are closest to belonging in the other, closest first. */
struct border {
    uint32_t seen, count;
    uint64_t distances[BORDER_ROWS]; /* A DRAM row's rank, or the complement of a PMEM row's. */
    uint32_t slots[BORDER_ROWS];
};

struct window {
    struct border dram, pmem;
    uint32_t end;
};

static void border_add(struct border *border, uint64_t distance, uint32_t slot)
{
    border->seen++;
    if (border->count == BORDER_ROWS && distance >= border->distances[BORDER_ROWS - 1]) return;
    uint32_t at = border->count < BORDER_ROWS ? border->count++ : BORDER_ROWS - 1;
    for (; at > 0 && border->distances[at - 1] > distance; at--) {
        border->distances[at] = border->distances[at - 1];
        border->slots[at] = border->slots[at - 1];
    }
    border->distances[at] = distance;
    border->slots[at] = slot;
}

/* Scans from the bucket with that number until it has seen enough rows of each tier asked for. */
static struct window scan_window(const struct table_cache *cache, const struct victim_rules *rules,
                                 uint32_t number, bool dram, bool pmem)
{
    struct window window = {.end = number};
    bool with_steps = dram && pmem && rules->policy->reads_steps;
    for (uint32_t step = 0;
         step < cache->bucket_count && window.dram.seen + window.pmem.seen < MAX_WINDOW_ROWS &&
         ((dram && window.dram.seen < BORDER_ROWS) || (pmem && window.pmem.seen < BORDER_ROWS));
         step++) {
        const struct bucket *bucket = cache_bucket(cache, window.end);
        window.end = cache_next(cache, window.end);
        for (unsigned lane = 0; lane < LANES && bucket->slots[lane] != NO_SLOT; lane++) {
            uint64_t rank = lane_rank(cache, rules, bucket, lane, with_steps);
            if (slot_in_pmem(cache, bucket->slots[lane]))
                border_add(&window.pmem, ~rank, bucket->slots[lane]);
            else
                border_add(&window.dram, rank, bucket->slots[lane]);
        }
    }
    return window;
}

uint32_t cache_promote(struct table_cache *cache, const struct victim_rules *rules)
{
    if (cache->dram_slabs == 0 || cache->dram_slabs == cache->slab_count) return 4 * BORDER_ROWS;
    struct window window = scan_window(cache, rules, cache->promotion_hand, true, true);
    cache->promotion_hand = window.end;
    cache_mark_pins(cache);
    /* Without a margin, rows of about equal rank would go back and forth. */
    uint32_t margin = window.dram.count / 8, down = 0;
    for (uint32_t up = 0; up < window.pmem.count; up++) {
        uint32_t slot = window.pmem.slots[up];
        if (cache->open_slab < cache->arena->geometry.dram_pages) {
            if (!cache_head(cache, slot)->pinned) cache_move(cache, slot);
            continue;
        }
        if (down + margin >= window.dram.count ||
            ~window.pmem.distances[up] <= window.dram.distances[down + margin])
            break;
        uint32_t other = window.dram.slots[down++];
        if (!cache_head(cache, slot)->pinned && !cache_head(cache, other)->pinned)
            cache_swap(cache, slot, other);
    }
    return (uint32_t)max_u64(window.dram.seen + window.pmem.seen, BORDER_ROWS);
}

uint64_t cache_border_rank(const struct table_cache *cache, const struct victim_rules *rules,
                           bool in_pmem)
{
    uint32_t start = cache_home(cache, mix(rules->tick + cache->insertions));
    struct window window = scan_window(cache, rules, start, !in_pmem, in_pmem);
    const struct border *border = in_pmem ? &window.pmem : &window.dram;
    if (border->count == 0) return 0;
    uint64_t slab =
        (uint64_t)cache->shape.rows * (window.dram.seen + window.pmem.seen) / cache->rows;
    uint64_t distance = border->distances[min_u64(slab + border->count / 8, border->count - 1)];
    return in_pmem ? ~distance : distance;
}
