/* Making room in one table's cache: by growing it, by taking pages from colder tables in the same
 * stripe, or by evicting its own rows. */
#include "engine/placement/internal.h"

enum { DONORS_PER_REBALANCE = 8 };

/* Frees some pages for the taker: memory that holds no row if there is any, or else a slab of the
 * coldest other table. Without force, that table's rows must be colder than the taker's own. */
static bool free_pages(struct eviction *eviction, struct table_cache *taker, bool force)
{
    const struct placement *placement = cache_table(taker)->placement;
    uint32_t s = cache_stripe(taker);
    size_t tables = placement->table_count;
    struct table_cache *donor = NULL;
    uint64_t donor_rank = UINT64_MAX;
    if (index_trim(taker)) return true;
    if (eviction->allowed && !force && tables > 1) {
        struct victim_rules rules = victim_rules_for(taker);
        donor_rank = cache_rank_of_coldest(taker, &rules, 1);
    }
    for (size_t i = 0; i < (force ? tables : min_u64(tables, DONORS_PER_REBALANCE)); i++) {
        struct table_cache *cache =
            &placement->tables[placement->stripes[s].next_donor++ % tables]->caches[s];
        if (cache == taker || cache->slab_count == 0) continue;
        uint64_t awaited = force ? 0 : min_u64(cache_work(cache)->awaited, cache->free_slots);
        uint64_t spare = cache->free_slots - awaited;
        if (index_trim(cache) || (spare >= cache->shape.rows && release_slab(eviction, cache)))
            return true;
        if (!eviction->allowed || spare >= cache->shape.rows) continue;
        struct victim_rules rules = victim_rules_for(cache);
        uint64_t rank = cache_rank_of_coldest(cache, &rules, cache->shape.rows - (uint32_t)spare);
        if (rank < donor_rank) {
            donor = cache;
            donor_rank = rank;
        }
    }
    if (donor && release_slab(eviction, donor)) return true;
    /* The ranks come from a sample, which can miss the few rows that may leave. */
    for (size_t t = 0; force && eviction->allowed && t < tables; t++) {
        struct table_cache *cache = &placement->tables[t]->caches[s];
        if (cache != taker && cache->slab_count > 0 && release_slab(eviction, cache)) return true;
    }
    return false;
}

/* Adds a slab from the free pages. Returns whether it did. */
static bool grow(struct eviction *eviction, struct table_cache *cache)
{
    if (eviction->status != EMBTIER_OK) return false;
    embtier_status status = cache_grow(cache);
    if (status != EMBTIER_FULL) eviction->status = status;
    return status == EMBTIER_OK;
}

/* Takes pages from other tables until the cache can add a slab. Returns whether it did. */
static bool rebalance(struct eviction *eviction, struct table_cache *cache, bool force)
{
    struct arena *arena = cache->arena;
    uint32_t slabs = cache->slab_count, pages = cache->shape.pages;
    cache_work(cache)->evictions = 0;
    while (!grow(eviction, cache)) {
        uint32_t blocker = NO_PAGE;
        if (eviction->status != EMBTIER_OK) return false;
        if (arena->free_pages < cache_growth_pages(cache)) {
            if (!free_pages(eviction, cache, force)) return false;
        } else if (arena_clear_run(arena, arena_emptiest_run(arena, pages), pages, &blocker)) {
            /* The free pages were scattered. Joining them may have cost the cache a slab. */
            return grow(eviction, cache) && cache->slab_count > slabs;
        } else if (blocker == NO_PAGE || arena->pages[blocker].owner == cache) {
            return false;
        } else if (!release_slab(eviction, arena->pages[blocker].owner)) {
            /* The blocker's rows must stay, so it needs more free pages to move into. */
            if (!force || !free_pages(eviction, cache, true)) return false;
        }
    }
    return true;
}

embtier_status cache_reserve(struct table_cache *cache, size_t wanted, bool may_evict,
                             size_t *slots_out)
{
    assert_held_exclusively(STRIPE_LOCK);
    struct eviction eviction = {may_evict && cache_table(cache)->placement->spills, EMBTIER_OK};
    while (cache->free_slots < wanted && eviction.status == EMBTIER_OK) {
        if (grow(&eviction, cache)) continue;
        /* Asking once for each slab's worth of evictions lets memory follow traffic cheaply. */
        if (cache_work(cache)->evictions >= cache->shape.rows && rebalance(&eviction, cache, false))
            continue;
        if (evict_rows(&eviction, cache, min_u64(wanted - cache->free_slots, cache->shape.rows)))
            continue;
        if (!rebalance(&eviction, cache, true)) break;
    }
    cache_work(cache)->awaited = 0;
    *slots_out = min_u64(cache->free_slots, wanted);
    return eviction.status;
}

void cache_reserve_ahead(struct table_cache *cache, size_t wanted)
{
    size_t slots;
    cache_reserve(cache, wanted, true, &slots);
    cache_work(cache)->awaited = (uint32_t)slots;
}

bool placement_clear_dram(struct table_cache *donor, uint32_t slab, uint32_t pages)
{
    struct arena *arena = donor->arena;
    struct eviction eviction = {cache_table(donor)->placement->spills, EMBTIER_OK};
    uint32_t start =
        (uint32_t)min_u64(slab / pages, arena->geometry.dram_pages / pages - 1) * pages;
    for (uint32_t tries = 0; tries <= pages && !arena_has_dram(arena, pages); tries++) {
        uint32_t blocker = NO_PAGE;
        if (arena_clear_run(arena, start, pages, &blocker)) break;
        /* With no blocker, a slab is pinned or a page of index has nowhere to go. */
        if (blocker == NO_PAGE && (arena->free_pages >= pages || donor->slab_count == 0)) break;
        if (!release_slab(&eviction, blocker == NO_PAGE ? donor : arena->pages[blocker].owner))
            break;
    }
    return arena_has_dram(arena, pages);
}
