/* A table's slabs: allocating slots, inserting and erasing rows, and moving rows between slots. */
#include <stdlib.h>
#include <string.h>

#include "tiers/dram/internal.h"

enum { NO_POSITION = UINT16_MAX };

/* A slab has the fewest pages that waste at most a 32nd of their bytes. If no slab up to
 * widest_slab does that, it has the size that wastes least. */
struct slab_shape slab_shape(uint32_t row_bytes, const struct cache_geometry *geometry)
{
    uint32_t page_shift = geometry->page_shift;
    /* A head is padded to half a cache line to keep rows aligned, or to make room for a
     * checksum. */
    struct slab_shape shape = {.head_bytes = row_bytes % LINE_BYTES && !geometry->persistent
                                                 ? sizeof(struct row_head)
                                                 : LINE_BYTES / 2};
    shape.slot_bytes = (uint32_t)round_up(row_bytes, sizeof(uint64_t)) + shape.head_bytes;
    uint64_t slot_bytes = shape.slot_bytes, best_share = 0;
    for (uint64_t pages = divide_up(slot_bytes, UINT64_C(1) << page_shift);; pages++) {
        uint64_t bytes = pages << page_shift,
                 share = bytes / slot_bytes * slot_bytes * 1024 / bytes;
        if (share > best_share) {
            best_share = share;
            shape.pages = (uint32_t)pages;
            shape.rows = (uint32_t)(bytes / slot_bytes);
        }
        if (share >= 1024 - 32 || pages >= geometry->widest_slab) break;
    }
    while (shape.rows > UINT64_C(64) << shape.span_shift) shape.span_shift++;
    return shape;
}

void cache_init(struct table_cache *cache, struct arena *arena, uint32_t row_bytes, void *owner,
                uint64_t tag)
{
    const struct cache_geometry *geometry = &arena->geometry;
    *cache = (struct table_cache){
        .index_pages = empty_cache.index_pages,
        .multiplier = 1,
        .origins = {(uintptr_t)arena->memory.dram,
                    (uintptr_t)arena->memory.pmem -
                        ((size_t)geometry->dram_pages << geometry->page_shift)},
        .page_shift = geometry->page_shift,
        .dram_pages = geometry->dram_pages,
        .shape = slab_shape(row_bytes, geometry),
        .arena = arena,
        .owner = owner,
        .tag = tag,
        .row_bytes = row_bytes,
        .open_slab = NO_PAGE};
}

/* The exclusive lock makes an atomic addition needless. */
static void count_departure(struct arena *arena)
{
    atomic_store_explicit(&arena->departures, arena->departures + 1, memory_order_relaxed);
}

void cache_clear(struct table_cache *cache)
{
    struct arena *arena = cache->arena;
    count_departure(arena);
    for (uint32_t page = 0; page < arena->page_count && cache->slab_count > 0; page++)
        if (arena->pages[page].owner == cache) arena_release_page(arena, page);
    arena->dirty_rows -= cache->dirty_rows;
    arena->rows -= cache->rows;
    free(cache->own_index_pages);
    cache_init(cache, arena, cache->row_bytes, cache->owner, cache->tag);
}

/* A slab is open while it has a free slot. Allocation takes from the slab opened last. */
static void open_slab(struct table_cache *cache, uint32_t page)
{
    struct page *pages = cache->arena->pages;
    pages[page].previous = NO_PAGE;
    pages[page].next = cache->open_slab;
    if (cache->open_slab != NO_PAGE) pages[cache->open_slab].previous = (uint16_t)page;
    cache->open_slab = (uint16_t)page;
}

static void close_slab(struct table_cache *cache, uint32_t page)
{
    struct page *pages = cache->arena->pages, *slab = &pages[page];
    *(slab->previous == NO_PAGE ? &cache->open_slab : &pages[slab->previous].next) = slab->next;
    if (slab->next != NO_PAGE) pages[slab->next].previous = slab->previous;
}

static void occupy_slab(struct table_cache *cache, uint32_t page)
{
    assert((page >= cache->dram_pages || page + cache->shape.pages <= cache->dram_pages) && "K4");
    assert((page < cache->dram_pages ? page : page - cache->dram_pages) % cache->shape.pages == 0 &&
           "K4");
    for (uint32_t i = 0; i < cache->shape.pages; i++)
        arena_occupy(cache->arena, page + i, cache, i == 0 ? PAGE_SLAB : PAGE_SLAB_TAIL);
    cache->arena->pages[page].free_list = NO_POSITION;
    cache->slab_count++;
    cache->dram_slabs += page < cache->dram_pages;
}

static bool add_slab(struct table_cache *cache)
{
    uint32_t page = arena_find_free_run(cache->arena, 0, cache->shape.pages);
    if (page == NO_PAGE) return false;
    occupy_slab(cache, page);
    open_slab(cache, page);
    cache->free_slots += cache->shape.rows;
    return true;
}

/* Returns a slab's pages to the arena. The slab must be closed, and hold no row that is still
 * needed. */
static void release_slab(struct table_cache *cache, uint32_t page)
{
    cache->free_slots -= cache->shape.rows - cache->arena->pages[page].used;
    for (uint32_t i = 0; i < cache->shape.pages; i++) arena_release_page(cache->arena, page + i);
    cache->dram_slabs -= page < cache->dram_pages;
    if (--cache->slab_count == 0) index_resize(cache, 0);
}

uint32_t cache_growth_pages(const struct table_cache *cache)
{
    return cache->shape.pages + index_wanted_pages(cache) - cache->index_page_count;
}

embtier_status cache_grow(struct table_cache *cache)
{
    if (cache->arena->free_pages < cache->shape.pages) return EMBTIER_FULL;
    uint32_t index_pages = index_wanted_pages(cache);
    if (cache->arena->free_pages < cache->shape.pages + index_pages - cache->index_page_count ||
        !add_slab(cache))
        return EMBTIER_FULL;
    embtier_status status =
        index_pages == cache->index_page_count ? EMBTIER_OK : index_resize(cache, index_pages);
    if (status != EMBTIER_OK) cache_vacate(cache, cache->open_slab);
    assert(index_covers_slabs(cache) && "K1");
    return status;
}

struct filling cache_filling(const struct cache_geometry *geometry, uint32_t row_bytes,
                             uint64_t rows)
{
    uint32_t pages = geometry->dram_pages + geometry->pmem_pages;
    struct arena arena = {.geometry = *geometry, .free_pages = pages};
    struct table_cache cache;
    cache_init(&cache, &arena, row_bytes, NULL, 0);
    for (; (uint64_t)cache.slab_count * cache.shape.rows < rows; cache.slab_count++) {
        uint32_t growth = cache_growth_pages(&cache);
        if (growth > arena.free_pages) break;
        arena.free_pages -= growth;
        cache.index_page_count += growth - cache.shape.pages;
    }
    uint64_t dram_pages =
        geometry->dram_pages - min_u64(cache.index_page_count, geometry->dram_pages / 2);
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a slab has at least one page. */
    uint64_t dram_slabs = dram_pages / cache.shape.pages;
    return (struct filling){(uint64_t)cache.slab_count * cache.shape.rows,
                            min_u64(dram_slabs, cache.slab_count) * cache.shape.rows,
                            pages - arena.free_pages};
}

/* Returns the slot that is allocated next. Some slab must be open. */
static uint32_t next_slot(const struct table_cache *cache)
{
    const struct page *slab = &cache->arena->pages[cache->open_slab];
    return (uint32_t)cache->open_slab << 16 |
           (slab->free_list != NO_POSITION ? slab->free_list : slab->fresh);
}

uint32_t cache_alloc_slot(struct table_cache *cache)
{
    assert(cache->free_slots > 0 && cache->open_slab != NO_PAGE);
    uint32_t slot = next_slot(cache), page = slot >> 16;
    struct page *slab = &cache->arena->pages[page];
    struct row_head *head = cache_head(cache, slot);
    if (slab->free_list != NO_POSITION)
        slab->free_list = (uint16_t)head->next_free;
    else
        slab->fresh++;
    *head = (struct row_head){.pinned = true};
    cache->free_slots--;
    if (++slab->used == cache->shape.rows) close_slab(cache, page);
    /* Slots are taken in runs, so the next one can arrive while the caller fills this one. */
    if (cache->open_slab != NO_PAGE)
        prefetch_bytes(cache_slot(cache, next_slot(cache)), cache->shape.slot_bytes);
    return slot;
}

void cache_free_slot(struct table_cache *cache, uint32_t slot)
{
    uint32_t page = slot >> 16;
    struct page *slab = &cache->arena->pages[page];
    *cache_head(cache, slot) = (struct row_head){.next_free = slab->free_list};
    slab->free_list = (uint16_t)slot;
    cache->free_slots++;
    if (slab->used-- == cache->shape.rows) open_slab(cache, page);
    if (slab->used == 0) {
        close_slab(cache, page);
        release_slab(cache, page);
    }
}

static void index_row(struct table_cache *cache, uint32_t slot, uint32_t score)
{
    assert(index_covers_slabs(cache) && "K1");
    assert(cache_find(cache, cache_head(cache, slot)->hash).slot == NO_SLOT);
    index_insert(cache, cache_head(cache, slot)->hash, slot, score);
    cache->insertions++;
    cache->rows++;
    cache->arena->rows++;
}

void cache_insert(struct table_cache *cache, uint32_t slot, uint64_t hash, struct touch touch)
{
    *cache_head(cache, slot) = (struct row_head){.hash = hash, .indexed = true};
    uint32_t uses = (uint32_t)min_u64(touch.uses + ghost_remove(cache->arena, hash), MAX_USES);
    index_row(cache, slot, score_make(touch.tick, uses));
}

void cache_erase(struct table_cache *cache, uint32_t slot)
{
    cache_set_dirty(cache, slot, false);
    struct entry entry = cache_find(cache, cache_head(cache, slot)->hash);
    assert(entry.slot == slot && "K3");
    index_erase(cache, entry);
    count_departure(cache->arena);
    cache->rows--;
    cache->arena->rows--;
    cache_free_slot(cache, slot);
}

void cache_evict(struct table_cache *cache, uint32_t slot, const struct policy *policy)
{
    struct arena *arena = cache->arena;
    uint64_t hash = cache_head(cache, slot)->hash;
    struct entry entry = cache_find(cache, hash);
    if (policy->remembers && entry.bucket)
        ghost_add(arena, hash, entry.bucket->scores[entry.lane] & MAX_USES);
    ++*(slot_in_pmem(cache, slot) ? &arena->pmem_evictions : &arena->dram_evictions);
    cache_erase(cache, slot);
}

uint32_t cache_next_row(const struct table_cache *cache, uint32_t slot)
{
    for (uint32_t page = slot >> 16; page < cache->arena->page_count && cache->rows > 0;
         slot = ++page << 16) {
        const struct page *slab = &cache->arena->pages[page];
        for (; slab->owner == cache && (slot & 0xFFFF) < slab->fresh; slot++)
            if (cache_head(cache, slot)->indexed) return slot;
    }
    return NO_SLOT;
}

/* ---- Moving rows ---- */

/* Completes a move that detach_row began: points the index at the row's new slot, and restores its
 * dirty bit. */
static void attach_row(struct table_cache *cache, uint32_t slot, uint32_t from, bool dirty)
{
    cache_set_dirty(cache, slot, dirty);
    struct entry entry = cache_find(cache, cache_head(cache, slot)->hash);
    assert(entry.slot == from && "K3");
    if (entry.bucket) entry.bucket->slots[entry.lane] = slot;
    cache->arena->promotions += slot_in_pmem(cache, from) > slot_in_pmem(cache, slot);
    cache->arena->demotions += slot_in_pmem(cache, from) < slot_in_pmem(cache, slot);
}

/* Begins a move: takes the row out of its slab's dirty counts, and returns whether it was dirty. */
static bool detach_row(struct table_cache *cache, uint32_t slot)
{
    assert(cache->pinned_count == 0 && !cache_head(cache, slot)->pinned && "K2");
    bool dirty = cache_head(cache, slot)->dirty;
    cache_set_dirty(cache, slot, false);
    count_departure(cache->arena);
    return dirty;
}

/* Moves a row to a newly allocated slot, and leaves the old slot for the caller to free. */
static void copy_row(struct table_cache *cache, uint32_t from)
{
    uint32_t to = cache_alloc_slot(cache);
    bool dirty = detach_row(cache, from);
    memcpy(cache_head(cache, to), cache_head(cache, from), cache->shape.head_bytes);
    memcpy(cache_row(cache, to), cache_row(cache, from), cache->row_bytes);
    attach_row(cache, to, from, dirty);
}

void cache_move(struct table_cache *cache, uint32_t slot)
{
    copy_row(cache, slot);
    cache_free_slot(cache, slot);
}

static void swap_bytes(void *left, void *right, size_t bytes)
{
    uint8_t held[512];
    for (size_t at = 0; at < bytes; at += sizeof held) {
        size_t piece = min_u64(bytes - at, sizeof held);
        memcpy(held, (uint8_t *)left + at, piece);
        memcpy((uint8_t *)left + at, (uint8_t *)right + at, piece);
        memcpy((uint8_t *)right + at, held, piece);
    }
}

void cache_swap(struct table_cache *cache, uint32_t slot, uint32_t other)
{
    bool dirty = detach_row(cache, slot), other_dirty = detach_row(cache, other);
    swap_bytes(cache_head(cache, slot), cache_head(cache, other), cache->shape.head_bytes);
    swap_bytes(cache_row(cache, slot), cache_row(cache, other), cache->row_bytes);
    attach_row(cache, other, slot, dirty);
    attach_row(cache, slot, other, other_dirty);
}

bool cache_has_pins(struct table_cache *cache, uint32_t page)
{
    cache_mark_pins(cache);
    for (uint32_t position = 0; position < cache->arena->pages[page].fresh; position++)
        if (cache_head(cache, page << 16 | position)->pinned) return true;
    return false;
}

bool cache_vacate(struct table_cache *cache, uint32_t page)
{
    const struct page *slab = &cache->arena->pages[page];
    if (cache->free_slots < cache->shape.rows || cache_has_pins(cache, page)) return false;
    if (slab->used < cache->shape.rows) close_slab(cache, page);
    for (uint32_t position = 0; position < slab->fresh; position++)
        if (cache_head(cache, page << 16 | position)->indexed)
            copy_row(cache, page << 16 | position);
    release_slab(cache, page);
    return true;
}

bool cache_move_slab(struct table_cache *cache, uint32_t page)
{
    return !cache_has_pins(cache, page) && add_slab(cache) && cache_vacate(cache, page);
}

uint32_t cache_some_slab(const struct table_cache *cache, bool in_pmem, uint64_t salt)
{
    const struct arena *arena = cache->arena;
    uint32_t count = in_pmem ? arena->geometry.pmem_pages : arena->geometry.dram_pages;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t page = (in_pmem ? cache->dram_pages : 0) + (uint32_t)((salt % count + i) % count);
        if (arena->pages[page].owner == cache && arena->pages[page].use == PAGE_SLAB) return page;
    }
    return NO_PAGE;
}

/* ---- Restoring persistent PMEM ---- */

void cache_claim_slab(struct table_cache *cache, uint32_t page)
{
    if (arena_find_free_run(cache->arena, page, cache->shape.pages) != page) return;
    occupy_slab(cache, page);
    cache->arena->pages[page].used = (uint16_t)cache->shape.rows;
}

void cache_index_claims(struct table_cache *cache)
{
    for (uint64_t salt = 0; !index_build(cache); salt++)
        release_slab(cache, cache_some_slab(cache, true, mix(salt)));
}

void cache_restore(struct table_cache *cache, uint32_t slot, bool valid)
{
    struct row_head *head = cache_head(cache, slot);
    assert((slot & 0xFFFF) == cache->arena->pages[slot >> 16].fresh);
    cache->arena->pages[slot >> 16].fresh++;
    /* A row that was moving when the process died may be there twice. */
    if (!valid || cache_find(cache, head->hash).slot != NO_SLOT) {
        cache_free_slot(cache, slot);
        return;
    }
    if (head->dirty || head->pinned) head->dirty = head->pinned = false;
    index_row(cache, slot, score_make(0, (uint32_t)max_u64(head->saved_score & MAX_USES, 1)));
}

/* ---- Dirty rows ---- */

size_t arena_dirty_rows(struct arena *arena, uint32_t page, uint32_t *slots_out, size_t capacity)
{
    struct page *slab = &arena->pages[page];
    size_t count = 0;
    for (uint64_t spans = slab->dirty_spans; spans; spans &= spans - 1) {
        uint32_t span = (uint32_t)__builtin_ctzll(spans), shift = slab->owner->shape.span_shift;
        size_t count_before = count;
        for (uint32_t position = span << shift;
             position < min_u64((span + 1) << shift, slab->fresh); position++) {
            if (!cache_head(slab->owner, page << 16 | position)->dirty) continue;
            if (count == capacity) return count;
            slots_out[count++] = page << 16 | position;
        }
        /* A span's bit is cleared only once it is seen clean, since the caller's write may fail. */
        if (count == count_before) bit_clear(&slab->dirty_spans, span);
    }
    return count;
}
