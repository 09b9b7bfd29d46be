/* Evicting one cache's coldest rows. */
#include "engine/placement/internal.h"

bool evict_rows(struct eviction *eviction, struct table_cache *cache, size_t wanted)
{
    if (!eviction->allowed || eviction->status != EMBTIER_OK) return false;
    struct placement *placement = cache_table(cache)->placement;
    struct victim_rules rules = victim_rules_for(cache);
    /* Each search for a clean row among so many dirty ones could sweep the whole cache. */
    if (rules.clean_only && cache->dirty_rows > cache->rows / 2) return false;

    uint32_t slots[WRITE_BACK_ROWS];
    size_t count = cache_pick_victims(cache, &rules, slots, min_u64(wanted, WRITE_BACK_ROWS));
    if (placement->write_back) eviction->status = placement->write_back(cache, slots, count);
    if (eviction->status != EMBTIER_OK) {
        for (size_t i = 0; i < count; i++) cache_head(cache, slots[i])->pinned = false;
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        assert(!cache_head(cache, slots[i])->dirty && "S2");
        cache_evict(cache, slots[i], rules.policy);
    }
    *placement->evictions += count;
    cache_work(cache)->evictions += (uint32_t)count;
    placement_age_if_due(cache);
    return count > 0;
}

bool release_slab(struct eviction *eviction, struct table_cache *cache)
{
    uint32_t slabs = cache->slab_count;
    while (cache->slab_count == slabs && cache->free_slots < cache->shape.rows)
        if (!evict_rows(eviction, cache, cache->shape.rows - cache->free_slots)) return false;
    for (uint32_t page = cache->open_slab; cache->slab_count == slabs && page != NO_PAGE;)
        if (!cache_vacate(cache, page)) page = cache->arena->pages[page].next;
    return cache->slab_count < slabs;
}
