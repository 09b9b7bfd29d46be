/* An arena's page allocator: finding free runs of pages, and making one by moving what is in it. */
#include <stdlib.h>

#include "tiers/dram/internal.h"

embtier_status arena_init(struct arena *arena, const struct cache_geometry *geometry,
                          struct arena_memory memory)
{
    uint32_t page_count = geometry->dram_pages + geometry->pmem_pages;
    *arena = (struct arena){.geometry = *geometry,
                            .memory = memory,
                            .page_count = page_count,
                            .free_pages = page_count};
    arena->pages = calloc(page_count + 1, sizeof *arena->pages);
    return arena->pages ? EMBTIER_OK : fail_memory();
}

void arena_free(struct arena *arena)
{
    free(arena->pages);
}

/* Returns the first page at or after from where a run may start (K4), or NO_PAGE. */
static uint32_t next_run_start(const struct arena *arena, uint32_t from, uint32_t pages)
{
    uint32_t dram_pages = arena->geometry.dram_pages;
    uint64_t start = round_up(from, pages);
    if (start + pages > dram_pages)
        start = dram_pages + round_up(max_u64(from, dram_pages) - dram_pages, pages);
    return start + pages <= arena->page_count ? (uint32_t)start : NO_PAGE;
}

uint32_t arena_find_free_run(struct arena *arena, uint32_t from, uint32_t pages)
{
    if (arena->free_pages < pages) return NO_PAGE;
    while (arena->pages[arena->first_free].use != PAGE_FREE) arena->first_free++;
    for (uint32_t start = (uint32_t)max_u64(from, arena->first_free);
         (start = next_run_start(arena, start, pages)) != NO_PAGE; start += pages) {
        uint32_t length = 0;
        while (length < pages && arena->pages[start + length].use == PAGE_FREE) length++;
        if (length == pages) return start;
    }
    return NO_PAGE;
}

bool arena_has_dram(struct arena *arena, uint32_t pages)
{
    return arena_find_free_run(arena, 0, pages) < arena->geometry.dram_pages;
}

static void set_page(struct arena *arena, uint32_t page, struct table_cache *owner,
                     enum page_use use)
{
    uint32_t dram_pages = arena->geometry.dram_pages;
    if (page < dram_pages)
        arena->dram_index_pages += (use == PAGE_INDEX) - (arena->pages[page].use == PAGE_INDEX);
    else if (arena->memory.tags)
        arena->memory.tags[page - dram_pages] = use == PAGE_SLAB ? owner->tag : 0;
    arena->pages[page] = (struct page){.owner = owner, .use = (uint8_t)use};
}

void arena_occupy(struct arena *arena, uint32_t page, struct table_cache *owner, enum page_use use)
{
    assert(page < arena->page_count && arena->pages[page].use == PAGE_FREE);
    set_page(arena, page, owner, use);
    arena->free_pages--;
}

bool arena_wants_index_in_dram(const struct arena *arena)
{
    return arena->dram_index_pages < arena->geometry.dram_pages / 2;
}

uint32_t arena_alloc_index_page(struct arena *arena, struct table_cache *owner)
{
    uint32_t page = arena_find_free_run(
        arena, arena_wants_index_in_dram(arena) ? 0 : arena->geometry.dram_pages, 1);
    if (page == NO_PAGE) page = arena_find_free_run(arena, 0, 1);
    arena_occupy(arena, page, owner, PAGE_INDEX);
    return page;
}

void arena_release_page(struct arena *arena, uint32_t page)
{
    assert(page < arena->page_count && arena->pages[page].use != PAGE_FREE);
    set_page(arena, page, NULL, page < arena->first_usable ? PAGE_FENCED : PAGE_FREE);
    if (page < arena->first_usable) return;
    arena->free_pages++;
    arena->first_free = (uint32_t)min_u64(arena->first_free, page);
}

/* Takes the free pages of a range out of use. */
static void fence(struct arena *arena, uint32_t start, uint32_t end)
{
    for (uint32_t page = start; page < end; page++)
        if (arena->pages[page].use == PAGE_FREE) arena_occupy(arena, page, NULL, PAGE_FENCED);
}

void arena_retire_dram(struct arena *arena)
{
    arena->first_usable = arena->geometry.dram_pages;
    fence(arena, 0, arena->first_usable);
}

/* An index page or a one-page slab can move to any free page, but a wider slab needs a free run of
 * its own. So one page of a wide slab costs more than a whole run of the other kinds. */
uint32_t arena_emptiest_run(const struct arena *arena, uint32_t pages)
{
    uint32_t best = NO_PAGE, best_cost = UINT32_MAX;
    for (uint32_t start = arena->first_usable;
         (start = next_run_start(arena, start, pages)) != NO_PAGE; start += pages) {
        uint32_t cost = 0;
        for (const struct page *page = &arena->pages[start]; page < &arena->pages[start + pages];
             page++)
            if (page->use != PAGE_FREE)
                cost += page->use == PAGE_INDEX || page->owner->shape.pages == 1 ? 1 : pages + 1;
        if (cost < best_cost) {
            best = start;
            best_cost = cost;
        }
    }
    return best;
}

bool arena_clear_run(struct arena *arena, uint32_t start, uint32_t pages, uint32_t *blocker_out)
{
    *blocker_out = NO_PAGE;
    if (start == NO_PAGE) return false;
    uint32_t end = start + pages;
    bool cleared = true;
    for (uint32_t page = start; page < end && cleared; page++) {
        /* Fence the pages freed so far, so that nothing moves to another page of the same run. */
        fence(arena, start, end);
        struct table_cache *owner = arena->pages[page].owner;
        if (!owner) continue;
        uint32_t slab = page;
        while (arena->pages[slab].use == PAGE_SLAB_TAIL) slab--;
        if (arena->pages[page].use == PAGE_INDEX) {
            cleared = arena->free_pages > 0;
            if (cleared) index_move_page(owner, page);
        } else if (cache_has_pins(owner, slab)) {
            cleared = false;
        } else {
            cleared = cache_vacate(owner, slab) || cache_move_slab(owner, slab);
            if (!cleared) *blocker_out = slab;
        }
    }
    for (uint32_t page = start; page < end; page++)
        if (arena->pages[page].use == PAGE_FENCED) arena_release_page(arena, page);
    return cleared;
}
