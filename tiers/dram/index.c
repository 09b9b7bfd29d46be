/* A table's hash index: cache-line buckets with linear probing, on pages from the arena.
 *
 * Keys that arrive in the index's own order, as those of a saved hot set do, crowd into one range
 * of buckets, and each probe would then walk that whole range. So a crowded index is rehashed with
 * another multiplier, under which that order is as good as random. */
#include <stdlib.h>
#include <string.h>

#include "tiers/dram/internal.h"

/* An index page holds at least this many. */
enum { BUCKETS_AT_ONCE = PAGE_BYTES / sizeof(struct bucket) };

/* An index is crowded if an insertion passes this many full buckets. At the highest load, random
 * hashes do that less than once in 10^10 insertions. */
enum { CROWDED_BUCKETS = 256 };

static _Alignas(LINE_BYTES) struct bucket empty_bucket = {
    .slots = {NO_SLOT, NO_SLOT, NO_SLOT, NO_SLOT}};
static uint8_t *const empty_index_page = (uint8_t *)&empty_bucket;
const struct table_cache empty_cache = {.index_pages = &empty_index_page};

static uint32_t index_pages_for(uint64_t rows, uint32_t page_shift, uint32_t load)
{
    uint64_t page_entries = (UINT64_C(1) << page_shift) / sizeof(struct bucket) * LANES;
    return (uint32_t)min_u64(divide_up(rows * 100, page_entries * load), UINT32_MAX);
}

uint64_t pages_needed(struct slab_shape shape, uint32_t page_shift, uint64_t rows, uint32_t load)
{
    uint64_t slabs = divide_up(rows, shape.rows);
    return slabs * shape.pages + index_pages_for(slabs * shape.rows, page_shift, load);
}

uint64_t pages_hold(struct slab_shape shape, uint32_t page_shift, uint32_t pages, uint32_t load)
{
    uint64_t low = 0, high = pages / shape.pages;
    while (low < high) {
        uint64_t slabs = (low + high + 1) / 2;
        if (pages_needed(shape, page_shift, slabs * shape.rows, load) <= pages)
            low = slabs;
        else
            high = slabs - 1;
    }
    return low * shape.rows;
}

/* While pages are plentiful the index doubles and stays under half full, which keeps most probes to
 * one cache line. It never grows past what the table would need if it took every free page. */
uint32_t index_wanted_pages(const struct table_cache *cache)
{
    uint64_t slots = (uint64_t)(cache->slab_count + 1) * cache->shape.rows;
    uint32_t index_pages = cache->index_page_count, shift = cache->page_shift;
    if (index_pages_for(slots, shift, LOAD_ROOMY) <= index_pages) return index_pages;

    uint32_t pages =
        cache->arena->free_pages + index_pages + cache->slab_count * cache->shape.pages;
    uint32_t ceiling =
        index_pages_for(pages_hold(cache->shape, shift, pages, LOAD_FULL), shift, LOAD_FULL);
    uint32_t expected = index_pages_for(cache->expected_rows, shift, LOAD_ROOMY - 2);
    uint32_t roomy = (uint32_t)min_u64(max_u64(2 * (uint64_t)index_pages, expected), ceiling);
    if (index_pages_for(slots, shift, LOAD_LIMIT) > index_pages)
        return (uint32_t)max_u64(roomy,
                                 index_pages_for(slots, shift, (LOAD_FULL + LOAD_LIMIT) / 2));
    bool affordable = roomy + cache->shape.pages <= index_pages + cache->arena->free_pages;
    return affordable && roomy > index_pages + index_pages / 8 ? roomy : index_pages;
}

static unsigned lanes_in_use(const struct bucket *bucket)
{
    unsigned count = 0;
    for (unsigned lane = 0; lane < LANES; lane++) count += bucket->slots[lane] != NO_SLOT;
    return count;
}

static void lane_set(struct bucket *bucket, unsigned lane, uint64_t hash, uint32_t slot,
                     uint32_t score)
{
    bucket->hashes[lane] = hash;
    bucket->slots[lane] = slot;
    atomic_store_explicit(&bucket->scores[lane], score, memory_order_relaxed);
}

static void lane_copy(struct bucket *to, unsigned to_lane, const struct bucket *from, unsigned lane)
{
    lane_set(to, to_lane, from->hashes[lane], from->slots[lane], from->scores[lane]);
}

/* Adds an entry, and returns whether the index is crowded. */
static inline bool add_entry(struct table_cache *cache, uint64_t hash, uint32_t slot,
                             uint32_t score)
{
    uint32_t number = cache_home(cache, hash), passed = 0;
    for (; cache_bucket(cache, number)->slots[LANES - 1] != NO_SLOT; passed++)
        number = cache_next(cache, number);
    struct bucket *bucket = cache_bucket(cache, number);
    assert(bucket->slots[lanes_in_use(bucket)] == NO_SLOT && "K3");
    lane_set(bucket, lanes_in_use(bucket), hash, slot, score);
    return passed > CROWDED_BUCKETS;
}

static uint32_t distance(const struct table_cache *cache, uint32_t from, uint32_t to)
{
    return to >= from ? to - from : to + cache->bucket_count - from;
}

/* Returns an entry whose probe passes the bucket numbered hole. Its slot is NO_SLOT if there is
 * none. */
static struct entry find_overflow(const struct table_cache *cache, uint32_t hole)
{
    for (uint32_t number = cache_next(cache, hole);; number = cache_next(cache, number)) {
        struct bucket *bucket = cache_bucket(cache, number);
        for (unsigned lane = 0; lane < LANES; lane++) {
            if (bucket->slots[lane] == NO_SLOT) return (struct entry){.slot = NO_SLOT};
            uint32_t home = cache_home(cache, bucket->hashes[lane]);
            if (distance(cache, home, number) >= distance(cache, hole, number))
                return (struct entry){bucket, number, lane, bucket->slots[lane]};
        }
    }
}

void index_erase(struct table_cache *cache, struct entry entry)
{
    while (entry.slot != NO_SLOT) {
        struct bucket *bucket = entry.bucket;
        unsigned last = lanes_in_use(bucket) - 1;
        lane_copy(bucket, entry.lane, bucket, last);
        bucket->slots[last] = NO_SLOT;
        if (last < LANES - 1) return;
        /* K3: probes would now stop at this bucket, so move back an entry that overflowed past
         * it. */
        entry = find_overflow(cache, entry.number);
        if (entry.slot != NO_SLOT) lane_copy(bucket, last, entry.bucket, entry.lane);
    }
}

void index_save_scores(struct table_cache *cache)
{
    for (uint32_t first = 0; first < cache->bucket_count; first += BUCKETS_AT_ONCE) {
        const struct bucket *buckets = cache_bucket(cache, first);
        for (const struct bucket *bucket = buckets; bucket < buckets + BUCKETS_AT_ONCE; bucket++)
            for (unsigned lane = 0; lane < LANES; lane++)
                prefetch(
                    cache_head(cache, bucket->slots[lane] == NO_SLOT ? 0 : bucket->slots[lane]));
        for (const struct bucket *bucket = buckets; bucket < buckets + BUCKETS_AT_ONCE; bucket++)
            for (unsigned lane = 0; lane < LANES && bucket->slots[lane] != NO_SLOT; lane++)
                cache_head(cache, bucket->slots[lane])->saved_score =
                    atomic_load_explicit(&bucket->scores[lane], memory_order_relaxed);
    }
}

/* Adds a slab's rows to the index. With may_give_up, it returns false once the index is crowded. */
static bool index_slab(struct table_cache *cache, uint32_t page, bool may_give_up)
{
    uint32_t first = page << 16, end = first + cache->arena->pages[page].fresh;
    for (uint32_t slot = first; slot < end; slot++) prefetch(cache_head(cache, slot));
    for (uint32_t slot = first; slot < end; slot++)
        cache_prefetch(cache, cache_head(cache, slot)->hash);
    for (uint32_t slot = first; slot < end; slot++) {
        const struct row_head *head = cache_head(cache, slot);
        if (head->indexed && add_entry(cache, head->hash, slot, head->saved_score) && may_give_up)
            return false;
    }
    return true;
}

/* Rebuilds the index in place from the rows' heads, which must hold the scores, so no second copy
 * is needed. With may_give_up, it returns false once the index is crowded. */
static bool rebuild(struct table_cache *cache, bool may_give_up)
{
    const struct arena *arena = cache->arena;
    for (uint32_t i = 0; i < cache->index_page_count; i++)
        memset(cache->index_pages[i], 0xFF, (size_t)1 << cache->page_shift);
    cache->hand = cache->promotion_hand = 0;
    for (uint32_t page = 0; page < arena->page_count && cache->index_page_count > 0; page++)
        if (arena->pages[page].owner == cache && arena->pages[page].use == PAGE_SLAB &&
            !index_slab(cache, page, may_give_up))
            return false;
    return true;
}

/* Rebuilds the index with a new multiplier. The rows' heads must hold the scores. */
static void rehash(struct table_cache *cache)
{
    cache->multiplier = mix(cache->multiplier + cache->insertions) | 1;
    rebuild(cache, false);
}

void index_insert(struct table_cache *cache, uint64_t hash, uint32_t slot, uint32_t score)
{
    if (!add_entry(cache, hash, slot, score)) return;
    index_save_scores(cache);
    rehash(cache);
}

static uint32_t page_of(const struct table_cache *cache, const uint8_t *index_page)
{
    uintptr_t page = ((uintptr_t)index_page - cache->origins[0]) >> cache->page_shift;
    if (page >= cache->dram_pages)
        page = ((uintptr_t)index_page - cache->origins[1]) >> cache->page_shift;
    return (uint32_t)page;
}

static uint8_t *alloc_index_page(struct table_cache *cache)
{
    return cache_slot(cache, arena_alloc_index_page(cache->arena, cache) << 16);
}

embtier_status index_resize(struct table_cache *cache, uint32_t index_pages)
{
    struct arena *arena = cache->arena;
    size_t page_bytes = (size_t)1 << cache->page_shift;
    if (index_pages > cache->index_page_count) {
        uint8_t **grown = realloc(cache->own_index_pages, index_pages * sizeof *grown);
        if (!grown) return fail_memory();
        cache->index_pages = cache->own_index_pages = grown;
    }
    if (index_pages > 0) index_save_scores(cache);
    while (cache->index_page_count > index_pages)
        arena_release_page(arena, page_of(cache, cache->index_pages[--cache->index_page_count]));
    while (cache->index_page_count < index_pages)
        cache->own_index_pages[cache->index_page_count++] = alloc_index_page(cache);

    if (index_pages == 0) cache->index_pages = empty_cache.index_pages;
    cache->bucket_offset_mask = index_pages ? (uint32_t)(page_bytes - sizeof(struct bucket)) : 0;
    cache->bucket_count = (uint32_t)(index_pages * (page_bytes / sizeof(struct bucket)));
    assert(index_covers_slabs(cache) && "K1");
    if (!rebuild(cache, true)) rehash(cache);
    return EMBTIER_OK;
}

bool index_build(struct table_cache *cache)
{
    uint32_t index_pages = index_pages_for((uint64_t)cache->slab_count * cache->shape.rows,
                                           cache->page_shift, LOAD_LIMIT);
    return index_pages == 0 || (index_pages <= cache->arena->free_pages &&
                                index_resize(cache, index_pages) == EMBTIER_OK);
}

uint32_t index_page_to_promote(const struct table_cache *cache)
{
    for (uint32_t i = 0; i < cache->index_page_count && arena_wants_index_in_dram(cache->arena);
         i++)
        if (page_of(cache, cache->index_pages[i]) >= cache->dram_pages)
            return page_of(cache, cache->index_pages[i]);
    return NO_PAGE;
}

void index_move_page(struct table_cache *cache, uint32_t from_page)
{
    uint8_t **index_page = cache->own_index_pages;
    while (*index_page != cache_slot(cache, from_page << 16)) index_page++;
    *index_page = memcpy(alloc_index_page(cache), *index_page, (size_t)1 << cache->page_shift);
    arena_release_page(cache->arena, from_page);
}

bool index_trim(struct table_cache *cache)
{
    uint64_t slots = (uint64_t)cache->slab_count * cache->shape.rows;
    uint32_t index_pages = index_pages_for(slots, cache->page_shift, LOAD_FULL);
    /* The margin keeps a table that trades slabs from rebuilding its index at each trade. */
    uint32_t tolerated =
        index_pages_for(slots + cache->shape.rows, cache->page_shift, LOAD_FULL - 10);
    return cache->index_page_count > tolerated && index_resize(cache, index_pages) == EMBTIER_OK;
}
