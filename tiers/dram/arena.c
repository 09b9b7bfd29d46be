/* A cache's units: which are free, and clearing a run of them. */
#include <stdlib.h>

#include "tiers/dram/cache.h"

embtier_status cache_init(struct cache *cache, const struct plan *plan, struct cache_memory memory)
{
    uint32_t unit_count = plan->dram_units + plan->pmem_units;
    *cache = (struct cache){
        .plan = *plan, .memory = memory, .unit_count = unit_count, .free_units = unit_count};
    cache->units = calloc(unit_count + 1, sizeof *cache->units);
    return cache->units ? EMBTIER_OK : fail_memory();
}

void cache_free(struct cache *cache)
{
    free(cache->units);
}

/* K4: the first place from that unit on where a run may start, or NO_UNIT. */
static uint32_t cache_next_run(const struct cache *cache, uint32_t from, uint32_t units)
{
    uint32_t dram_units = cache->plan.dram_units;
    uint64_t start = round_up(from, units);
    if (start + units > dram_units)
        start = dram_units + round_up(most(from, dram_units) - dram_units, units);
    return start + units <= cache->unit_count ? (uint32_t)start : NO_UNIT;
}

uint32_t cache_free_run(struct cache *cache, uint32_t from, uint32_t units)
{
    if (cache->free_units < units) return NO_UNIT;
    while (cache->units[cache->first_free].use != UNIT_FREE) cache->first_free++;
    for (uint32_t start = (uint32_t)most(from, cache->first_free);
         (start = cache_next_run(cache, start, units)) != NO_UNIT; start += units) {
        uint32_t length = 0;
        while (length < units && cache->units[start + length].use == UNIT_FREE) length++;
        if (length == units) return start;
    }
    return NO_UNIT;
}

static void set_unit(struct cache *cache, uint32_t unit, struct part *owner, enum unit_use use)
{
    uint32_t dram_units = cache->plan.dram_units;
    if (unit < dram_units)
        cache->dram_index_units += (use == UNIT_INDEX) - (cache->units[unit].use == UNIT_INDEX);
    else if (cache->memory.tags)
        cache->memory.tags[unit - dram_units] = use == UNIT_SLAB ? owner->tag : 0;
    cache->units[unit] = (struct unit){.owner = owner, .use = (uint8_t)use};
}

void cache_occupy(struct cache *cache, uint32_t unit, struct part *owner, enum unit_use use)
{
    set_unit(cache, unit, owner, use);
    cache->free_units--;
}

bool cache_wants_index_in_dram(const struct cache *cache)
{
    return cache->dram_index_units < cache->plan.dram_units / 2;
}

uint32_t cache_take_unit(struct cache *cache, struct part *owner)
{
    uint32_t unit =
        cache_free_run(cache, cache_wants_index_in_dram(cache) ? 0 : cache->plan.dram_units, 1);
    if (unit == NO_UNIT) unit = cache_free_run(cache, 0, 1);
    cache_occupy(cache, unit, owner, UNIT_INDEX);
    return unit;
}

void cache_release_unit(struct cache *cache, uint32_t unit)
{
    set_unit(cache, unit, NULL, unit < cache->first_usable ? UNIT_FENCED : UNIT_FREE);
    if (unit < cache->first_usable) return;
    cache->free_units++;
    cache->first_free = (uint32_t)least(cache->first_free, unit);
}

static void fence(struct cache *cache, uint32_t start, uint32_t end)
{
    for (uint32_t unit = start; unit < end; unit++)
        if (cache->units[unit].use == UNIT_FREE) cache_occupy(cache, unit, NULL, UNIT_FENCED);
}

void cache_retire_dram(struct cache *cache)
{
    cache->first_usable = cache->plan.dram_units;
    fence(cache, 0, cache->first_usable);
}

/* Any free unit takes an index page or a narrow slab, but a wide slab needs a run of its own. So
 * one unit of it costs more than a whole run of the others. */
uint32_t cache_emptiest_run(const struct cache *cache, uint32_t units)
{
    uint32_t best = NO_UNIT, best_cost = UINT32_MAX;
    for (uint32_t start = cache->first_usable;
         (start = cache_next_run(cache, start, units)) != NO_UNIT; start += units) {
        uint32_t cost = 0;
        for (const struct unit *unit = &cache->units[start]; unit < &cache->units[start + units];
             unit++)
            if (unit->use != UNIT_FREE)
                cost += unit->use == UNIT_INDEX || unit->owner->shape.units == 1 ? 1 : units + 1;
        if (cost < best_cost) {
            best = start;
            best_cost = cost;
        }
    }
    return best;
}

bool cache_clear_run(struct cache *cache, uint32_t start, uint32_t units, uint32_t *blocker_out)
{
    *blocker_out = NO_UNIT;
    if (start == NO_UNIT) return false;
    uint32_t end = start + units;
    bool cleared = true;
    for (uint32_t unit = start; unit < end && cleared; unit++) {
        /* So that nothing moves from one end of the run to the other. */
        fence(cache, start, end);
        struct part *owner = cache->units[unit].owner;
        if (!owner) continue;
        uint32_t slab = unit;
        while (cache->units[slab].use == UNIT_SLAB_TAIL) slab--;
        if (cache->units[unit].use == UNIT_INDEX) {
            cleared = cache->free_units > 0;
            if (cleared) index_move_page(owner, unit);
        } else if (part_has_pins(owner, slab)) {
            cleared = false;
        } else {
            cleared = part_vacate(owner, slab) || part_move_slab(owner, slab);
            if (!cleared) *blocker_out = slab;
        }
    }
    for (uint32_t unit = start; unit < end; unit++)
        if (cache->units[unit].use == UNIT_FENCED) cache_release_unit(cache, unit);
    return cleared;
}
