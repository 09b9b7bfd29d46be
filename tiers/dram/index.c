/* A part's index: cache-line buckets with linear probing, on pages taken from the cache's units.
 *
 * Keys that come in the index's own order, as those of a hot set do, crowd into one stretch of it,
 * and each probe would then walk that whole stretch. So an index that finds itself crowded is
 * rebuilt with another multiplier, under which that order is as good as random. */
#include <stdlib.h>
#include <string.h>

#include "tiers/dram/cache.h"

enum { BUCKETS_AT_ONCE = PAGE_BYTES / sizeof(struct bucket) }; /* No unit is smaller. */

/* An index is crowded if an insertion passes this many full buckets. At the highest load, random
 * hashes do that less than once in 10^10 insertions. */
enum { CROWDED_BUCKETS = 256 };

static _Alignas(LINE_BYTES) struct bucket empty_bucket = {
    .slots = {NO_SLOT, NO_SLOT, NO_SLOT, NO_SLOT}};
static uint8_t *const empty_page = (uint8_t *)&empty_bucket;
const struct part empty_part = {.pages = &empty_page};

static uint32_t pages_for(uint64_t rows, uint32_t unit_shift, uint32_t load)
{
    uint64_t page_entries = (UINT64_C(1) << unit_shift) / sizeof(struct bucket) * LANES;
    return (uint32_t)least(divide_up(rows * 100, page_entries * load), UINT32_MAX);
}

uint64_t units_needed(struct slab_shape shape, uint32_t unit_shift, uint64_t rows, uint32_t load)
{
    uint64_t slabs = divide_up(rows, shape.rows);
    return slabs * shape.units + pages_for(slabs * shape.rows, unit_shift, load);
}

uint64_t units_hold(struct slab_shape shape, uint32_t unit_shift, uint32_t units, uint32_t load)
{
    uint64_t low = 0, high = units / shape.units;
    while (low < high) {
        uint64_t slabs = (low + high + 1) / 2;
        if (units_needed(shape, unit_shift, slabs * shape.rows, load) <= units)
            low = slabs;
        else
            high = slabs - 1;
    }
    return low * shape.rows;
}

/* While units are plentiful the index doubles and stays under half full, which keeps probes to one
 * line. It never grows past what the part would need if it took every free unit. */
uint32_t index_wanted_pages(const struct part *part)
{
    uint64_t slots = (uint64_t)(part->slab_count + 1) * part->shape.rows;
    uint32_t pages = part->page_count, shift = part->unit_shift;
    if (pages_for(slots, shift, LOAD_ROOMY) <= pages) return pages;

    uint32_t units = part->cache->free_units + pages + part->slab_count * part->shape.units;
    uint32_t ceiling =
        pages_for(units_hold(part->shape, shift, units, LOAD_FULL), shift, LOAD_FULL);
    uint32_t roomy = (uint32_t)least(2 * (uint64_t)pages, ceiling);
    if (pages_for(slots, shift, LOAD_LIMIT) > pages)
        return (uint32_t)most(roomy, pages_for(slots, shift, (LOAD_FULL + LOAD_LIMIT) / 2));
    bool affordable = roomy + part->shape.units <= pages + part->cache->free_units;
    return affordable && roomy > pages + pages / 8 ? roomy : pages;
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

/* Add an entry, and give whether the index is crowded. */
static inline bool place(struct part *part, uint64_t hash, uint32_t slot, uint32_t score)
{
    uint32_t number = part_home(part, hash), passed = 0;
    for (; part_bucket(part, number)->slots[LANES - 1] != NO_SLOT; passed++)
        number = part_next(part, number);
    struct bucket *bucket = part_bucket(part, number);
    lane_set(bucket, lanes_in_use(bucket), hash, slot, score);
    return passed > CROWDED_BUCKETS;
}

static uint32_t distance(const struct part *part, uint32_t from, uint32_t to)
{
    return to >= from ? to - from : to + part->bucket_count - from;
}

/* An entry whose probe passes the bucket numbered hole, if there is one. */
static struct entry find_overflow(const struct part *part, uint32_t hole)
{
    for (uint32_t number = part_next(part, hole);; number = part_next(part, number)) {
        struct bucket *bucket = part_bucket(part, number);
        for (unsigned lane = 0; lane < LANES; lane++) {
            if (bucket->slots[lane] == NO_SLOT) return (struct entry){.slot = NO_SLOT};
            uint32_t home = part_home(part, bucket->hashes[lane]);
            if (distance(part, home, number) >= distance(part, hole, number))
                return (struct entry){bucket, number, lane, bucket->slots[lane]};
        }
    }
}

void index_erase(struct part *part, struct entry entry)
{
    while (entry.slot != NO_SLOT) {
        struct bucket *bucket = entry.bucket;
        unsigned last = lanes_in_use(bucket) - 1;
        lane_copy(bucket, entry.lane, bucket, last);
        bucket->slots[last] = NO_SLOT;
        if (last < LANES - 1) return;
        /* K3: a probe would now stop here, so pull back an entry that had passed. */
        entry = find_overflow(part, entry.number);
        if (entry.slot != NO_SLOT) lane_copy(bucket, last, entry.bucket, entry.lane);
    }
}

void index_save_scores(struct part *part)
{
    for (uint32_t first = 0; first < part->bucket_count; first += BUCKETS_AT_ONCE) {
        const struct bucket *buckets = part_bucket(part, first);
        for (const struct bucket *bucket = buckets; bucket < buckets + BUCKETS_AT_ONCE; bucket++)
            for (unsigned lane = 0; lane < LANES; lane++)
                prefetch(part_head(part, bucket->slots[lane] == NO_SLOT ? 0 : bucket->slots[lane]));
        for (const struct bucket *bucket = buckets; bucket < buckets + BUCKETS_AT_ONCE; bucket++)
            for (unsigned lane = 0; lane < LANES && bucket->slots[lane] != NO_SLOT; lane++)
                part_head(part, bucket->slots[lane])->spare =
                    atomic_load_explicit(&bucket->scores[lane], memory_order_relaxed);
    }
}

static bool insert_slab(struct part *part, uint32_t unit, bool may_give_up)
{
    uint32_t first = unit << 16, end = first + part->cache->units[unit].fresh;
    for (uint32_t slot = first; slot < end; slot++) prefetch(part_head(part, slot));
    for (uint32_t slot = first; slot < end; slot++)
        part_prefetch(part, part_head(part, slot)->hash);
    for (uint32_t slot = first; slot < end; slot++) {
        const struct row_head *head = part_head(part, slot);
        if (head->indexed && place(part, head->hash, slot, head->spare) && may_give_up)
            return false;
    }
    return true;
}

/* The row heads say all that the index does, so it is rebuilt in place, with no second copy. Gives
 * false if it gave up, since the index was crowded. */
static bool rebuild(struct part *part, bool may_give_up)
{
    const struct cache *cache = part->cache;
    for (uint32_t i = 0; i < part->page_count; i++)
        memset(part->pages[i], 0xFF, (size_t)1 << part->unit_shift);
    part->hand = part->promotion_hand = 0;
    for (uint32_t unit = 0; unit < cache->unit_count && part->page_count > 0; unit++)
        if (cache->units[unit].owner == part && cache->units[unit].use == UNIT_SLAB &&
            !insert_slab(part, unit, may_give_up))
            return false;
    return true;
}

/* The scores must be in the heads. */
static void reorder(struct part *part)
{
    part->multiplier = mix(part->multiplier + part->insertions) | 1;
    rebuild(part, false);
}

void index_insert(struct part *part, uint64_t hash, uint32_t slot, uint32_t score)
{
    if (!place(part, hash, slot, score)) return;
    index_save_scores(part);
    reorder(part);
}

static uint32_t unit_of(const struct part *part, const uint8_t *page)
{
    uintptr_t unit = ((uintptr_t)page - part->origins[0]) >> part->unit_shift;
    if (unit >= part->dram_units) unit = ((uintptr_t)page - part->origins[1]) >> part->unit_shift;
    return (uint32_t)unit;
}

static uint8_t *take_page(struct part *part)
{
    return part_slot(part, cache_take_unit(part->cache, part) << 16);
}

embtier_status index_resize(struct part *part, uint32_t pages)
{
    struct cache *cache = part->cache;
    size_t page_bytes = (size_t)1 << part->unit_shift;
    if (pages > part->page_count) {
        uint8_t **grown = realloc(part->own_pages, pages * sizeof *grown);
        if (!grown) return fail_memory();
        part->pages = part->own_pages = grown;
    }
    if (pages > 0) index_save_scores(part);
    while (part->page_count > pages)
        cache_release_unit(cache, unit_of(part, part->pages[--part->page_count]));
    while (part->page_count < pages) part->own_pages[part->page_count++] = take_page(part);

    if (pages == 0) part->pages = empty_part.pages;
    part->page_mask = pages ? (uint32_t)(page_bytes - sizeof(struct bucket)) : 0;
    part->bucket_count = (uint32_t)(pages * (page_bytes / sizeof(struct bucket)));
    if (!rebuild(part, true)) reorder(part);
    return EMBTIER_OK;
}

bool index_build(struct part *part)
{
    uint32_t pages =
        pages_for((uint64_t)part->slab_count * part->shape.rows, part->unit_shift, LOAD_LIMIT);
    return pages == 0 ||
           (pages <= part->cache->free_units && index_resize(part, pages) == EMBTIER_OK);
}

uint32_t index_page_to_promote(const struct part *part)
{
    for (uint32_t i = 0; i < part->page_count && cache_wants_index_in_dram(part->cache); i++)
        if (unit_of(part, part->pages[i]) >= part->dram_units) return unit_of(part, part->pages[i]);
    return NO_UNIT;
}

/* A unit must be free. */
void index_move_page(struct part *part, uint32_t from_unit)
{
    uint8_t **page = part->own_pages;
    while (*page != part_slot(part, from_unit << 16)) page++;
    *page = memcpy(take_page(part), *page, (size_t)1 << part->unit_shift);
    cache_release_unit(part->cache, from_unit);
}

bool index_trim(struct part *part)
{
    uint64_t slots = (uint64_t)part->slab_count * part->shape.rows;
    uint32_t pages = pages_for(slots, part->unit_shift, LOAD_FULL);
    /* The margin keeps a part that trades slabs from rebuilding its index each time. */
    uint32_t tolerated = pages_for(slots + part->shape.rows, part->unit_shift, LOAD_FULL - 10);
    return part->page_count > tolerated && index_resize(part, pages) == EMBTIER_OK;
}
