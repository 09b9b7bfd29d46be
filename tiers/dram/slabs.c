/* The slabs of rows that a part cuts from its cache's units. */
#include <stdlib.h>
#include <string.h>

#include "tiers/dram/cache.h"

enum { NO_PLACE = UINT16_MAX };

/* The fewest units that waste at most a 32nd, while a slab stays a small share of the shard. */
struct slab_shape slab_shape(uint32_t row_bytes, const struct plan *plan)
{
    uint32_t unit_shift = plan->unit_shift;
    /* Half a line has room for the seal, too. */
    struct slab_shape shape = {.head_bytes = row_bytes % LINE_BYTES && !plan->sealed
                                                 ? sizeof(struct row_head)
                                                 : LINE_BYTES / 2};
    shape.slot_bytes = (uint32_t)round_up(row_bytes, sizeof(uint64_t)) + shape.head_bytes;
    uint64_t slot_bytes = shape.slot_bytes, best_share = 0;
    for (uint64_t units = divide_up(slot_bytes, UINT64_C(1) << unit_shift);; units++) {
        uint64_t bytes = units << unit_shift,
                 share = bytes / slot_bytes * slot_bytes * 1024 / bytes;
        if (share > best_share) {
            best_share = share;
            shape.units = (uint32_t)units;
            shape.rows = (uint32_t)(bytes / slot_bytes);
        }
        if (share >= 1024 - 32 || units >= plan->widest_slab) break;
    }
    while (shape.rows > UINT64_C(64) << shape.span_shift) shape.span_shift++;
    return shape;
}

void part_init(struct part *part, struct cache *cache, uint32_t row_bytes, void *owner,
               uint64_t tag)
{
    const struct plan *plan = &cache->plan;
    *part = (struct part){
        .pages = empty_part.pages,
        .multiplier = 1,
        .origins = {(uintptr_t)cache->memory.dram,
                    (uintptr_t)cache->memory.pmem - ((size_t)plan->dram_units << plan->unit_shift)},
        .unit_shift = plan->unit_shift,
        .dram_units = plan->dram_units,
        .shape = slab_shape(row_bytes, plan),
        .cache = cache,
        .owner = owner,
        .tag = tag,
        .row_bytes = row_bytes,
        .open_slab = NO_UNIT};
}

void part_clear(struct part *part)
{
    struct cache *cache = part->cache;
    for (uint32_t unit = 0; unit < cache->unit_count && part->slab_count > 0; unit++)
        if (cache->units[unit].owner == part) cache_release_unit(cache, unit);
    cache->dirty_rows -= part->dirty_rows;
    cache->rows -= part->rows;
    free(part->own_pages);
    part_init(part, cache, part->row_bytes, part->owner, part->tag);
}

static void open_slab(struct part *part, uint32_t unit)
{
    struct unit *units = part->cache->units;
    units[unit].previous = NO_UNIT;
    units[unit].next = part->open_slab;
    if (part->open_slab != NO_UNIT) units[part->open_slab].previous = (uint16_t)unit;
    part->open_slab = (uint16_t)unit;
}

static void close_slab(struct part *part, uint32_t unit)
{
    struct unit *units = part->cache->units, *slab = &units[unit];
    *(slab->previous == NO_UNIT ? &part->open_slab : &units[slab->previous].next) = slab->next;
    if (slab->next != NO_UNIT) units[slab->next].previous = slab->previous;
}

static void occupy_slab(struct part *part, uint32_t unit)
{
    for (uint32_t i = 0; i < part->shape.units; i++)
        cache_occupy(part->cache, unit + i, part, i == 0 ? UNIT_SLAB : UNIT_SLAB_TAIL);
    part->cache->units[unit].free_place = NO_PLACE;
    part->slab_count++;
    part->dram_slabs += unit < part->dram_units;
}

static bool add_slab(struct part *part)
{
    uint32_t unit = cache_free_run(part->cache, 0, part->shape.units);
    if (unit == NO_UNIT) return false;
    occupy_slab(part, unit);
    open_slab(part, unit);
    part->free_slots += part->shape.rows;
    return true;
}

/* The slab is closed, and holds no row that is still needed. */
static void release_slab(struct part *part, uint32_t unit)
{
    part->free_slots -= part->shape.rows - part->cache->units[unit].used;
    for (uint32_t i = 0; i < part->shape.units; i++) cache_release_unit(part->cache, unit + i);
    part->dram_slabs -= unit < part->dram_units;
    if (--part->slab_count == 0) index_resize(part, 0);
}

uint32_t part_growth_units(const struct part *part)
{
    return part->shape.units + index_wanted_pages(part) - part->page_count;
}

embtier_status part_grow(struct part *part)
{
    if (part->cache->free_units < part->shape.units) return EMBTIER_FULL;
    uint32_t pages = index_wanted_pages(part);
    if (part->cache->free_units < part->shape.units + pages - part->page_count || !add_slab(part))
        return EMBTIER_FULL;
    embtier_status status = pages == part->page_count ? EMBTIER_OK : index_resize(part, pages);
    if (status != EMBTIER_OK) part_vacate(part, part->open_slab);
    return status;
}

struct filling cache_filling(const struct plan *plan, uint32_t row_bytes, uint64_t rows)
{
    uint32_t units = plan->dram_units + plan->pmem_units;
    struct cache cache = {.plan = *plan, .free_units = units};
    struct part part;
    part_init(&part, &cache, row_bytes, NULL, 0);
    for (; (uint64_t)part.slab_count * part.shape.rows < rows; part.slab_count++) {
        uint32_t growth = part_growth_units(&part);
        if (growth > cache.free_units) break;
        cache.free_units -= growth;
        part.page_count += growth - part.shape.units;
    }
    uint64_t dram_units = plan->dram_units - least(part.page_count, plan->dram_units / 2);
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a slab has at least one unit. */
    uint64_t dram_slabs = dram_units / part.shape.units;
    return (struct filling){(uint64_t)part.slab_count * part.shape.rows,
                            least(dram_slabs, part.slab_count) * part.shape.rows,
                            units - cache.free_units};
}

uint32_t part_take(struct part *part)
{
    uint32_t unit = part->open_slab;
    struct unit *slab = &part->cache->units[unit];
    bool reused = slab->free_place != NO_PLACE;
    uint32_t slot = unit << 16 | (reused ? slab->free_place : slab->fresh++);
    struct row_head *head = part_head(part, slot);
    if (reused) slab->free_place = (uint16_t)head->spare;
    *head = (struct row_head){.pinned = true};
    part->free_slots--;
    if (++slab->used == part->shape.rows) close_slab(part, unit);
    return slot;
}

void part_give_back(struct part *part, uint32_t slot)
{
    uint32_t unit = slot >> 16;
    struct unit *slab = &part->cache->units[unit];
    *part_head(part, slot) = (struct row_head){.spare = slab->free_place};
    slab->free_place = (uint16_t)slot;
    part->free_slots++;
    if (slab->used-- == part->shape.rows) open_slab(part, unit);
    if (slab->used == 0) {
        close_slab(part, unit);
        release_slab(part, unit);
    }
}

static void index_row(struct part *part, uint32_t slot, uint32_t score)
{
    index_insert(part, part_head(part, slot)->hash, slot, score);
    part->insertions++;
    part->rows++;
    part->cache->rows++;
}

void part_insert(struct part *part, uint32_t slot, uint64_t hash, struct touch touch)
{
    *part_head(part, slot) = (struct row_head){.hash = hash, .indexed = true};
    uint32_t uses = (uint32_t)least(touch.uses + ghost_take(part->cache, hash), MAX_USES);
    index_row(part, slot, score_make(touch.tick, uses));
}

void part_erase(struct part *part, uint32_t slot)
{
    part_set_dirty(part, slot, false);
    index_erase(part, part_find(part, part_head(part, slot)->hash));
    part->rows--;
    part->cache->rows--;
    part_give_back(part, slot);
}

void part_evict(struct part *part, uint32_t slot, const struct policy *policy)
{
    struct cache *cache = part->cache;
    uint64_t hash = part_head(part, slot)->hash;
    struct entry entry = part_find(part, hash);
    if (policy->remembers && entry.bucket)
        ghost_add(cache, hash, entry.bucket->scores[entry.lane] & MAX_USES);
    ++*(slot_in_pmem(part, slot) ? &cache->pmem_evictions : &cache->dram_evictions);
    part_erase(part, slot);
}

uint32_t part_next_row(const struct part *part, uint32_t slot)
{
    for (uint32_t unit = slot >> 16; unit < part->cache->unit_count && part->rows > 0;
         slot = ++unit << 16) {
        const struct unit *slab = &part->cache->units[unit];
        for (; slab->owner == part && (slot & 0xFFFF) < slab->fresh; slot++)
            if (part_head(part, slot)->indexed) return slot;
    }
    return NO_SLOT;
}

/* ---- Moving rows ---- */

/* The row now at that slot came from another, where it was counted as clean. */
static void settle_row(struct part *part, uint32_t slot, uint32_t from, bool dirty)
{
    part_set_dirty(part, slot, dirty);
    struct entry entry = part_find(part, part_head(part, slot)->hash);
    if (entry.bucket) entry.bucket->slots[entry.lane] = slot;
    part->cache->promotions += slot_in_pmem(part, from) > slot_in_pmem(part, slot);
    part->cache->demotions += slot_in_pmem(part, from) < slot_in_pmem(part, slot);
}

static bool lift_row(struct part *part, uint32_t slot)
{
    bool dirty = part_head(part, slot)->dirty;
    part_set_dirty(part, slot, false);
    return dirty;
}

static void copy_row(struct part *part, uint32_t from)
{
    uint32_t to = part_take(part);
    bool dirty = lift_row(part, from);
    memcpy(part_head(part, to), part_head(part, from), part->shape.head_bytes);
    memcpy(part_row(part, to), part_row(part, from), part->row_bytes);
    settle_row(part, to, from, dirty);
}

void part_move(struct part *part, uint32_t slot)
{
    copy_row(part, slot);
    part_give_back(part, slot);
}

static void swap_bytes(void *left, void *right, size_t bytes)
{
    uint8_t held[512];
    for (size_t at = 0; at < bytes; at += sizeof held) {
        size_t piece = least(bytes - at, sizeof held);
        memcpy(held, (uint8_t *)left + at, piece);
        memcpy((uint8_t *)left + at, (uint8_t *)right + at, piece);
        memcpy((uint8_t *)right + at, held, piece);
    }
}

void part_swap(struct part *part, uint32_t slot, uint32_t other)
{
    bool dirty = lift_row(part, slot), other_dirty = lift_row(part, other);
    swap_bytes(part_head(part, slot), part_head(part, other), part->shape.head_bytes);
    swap_bytes(part_row(part, slot), part_row(part, other), part->row_bytes);
    settle_row(part, other, slot, dirty);
    settle_row(part, slot, other, other_dirty);
}

bool part_has_pins(struct part *part, uint32_t unit)
{
    part_mark_pins(part);
    for (uint32_t place = 0; place < part->cache->units[unit].fresh; place++)
        if (part_head(part, unit << 16 | place)->pinned) return true;
    return false;
}

bool part_vacate(struct part *part, uint32_t unit)
{
    const struct unit *slab = &part->cache->units[unit];
    if (part->free_slots < part->shape.rows || part_has_pins(part, unit)) return false;
    if (slab->used < part->shape.rows) close_slab(part, unit);
    for (uint32_t place = 0; place < slab->fresh; place++)
        if (part_head(part, unit << 16 | place)->indexed) copy_row(part, unit << 16 | place);
    release_slab(part, unit);
    return true;
}

bool part_move_slab(struct part *part, uint32_t unit)
{
    return !part_has_pins(part, unit) && add_slab(part) && part_vacate(part, unit);
}

uint32_t part_some_slab(const struct part *part, bool in_pmem, uint64_t salt)
{
    const struct cache *cache = part->cache;
    uint32_t count = in_pmem ? cache->plan.pmem_units : cache->plan.dram_units;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t unit = (in_pmem ? part->dram_units : 0) + (uint32_t)((salt % count + i) % count);
        if (cache->units[unit].owner == part && cache->units[unit].use == UNIT_SLAB) return unit;
    }
    return NO_UNIT;
}

/* ---- What an earlier open left ---- */

void part_claim_slab(struct part *part, uint32_t unit)
{
    if (cache_free_run(part->cache, unit, part->shape.units) != unit) return;
    occupy_slab(part, unit);
    part->cache->units[unit].used = (uint16_t)part->shape.rows;
}

void part_index_claims(struct part *part)
{
    for (uint64_t salt = 0; !index_build(part); salt++)
        release_slab(part, part_some_slab(part, true, mix(salt)));
}

void part_restore(struct part *part, uint32_t slot, bool believed)
{
    struct row_head *head = part_head(part, slot);
    part->cache->units[slot >> 16].fresh++;
    /* A row that was moving when the process died may be there twice. */
    if (!believed || part_find(part, head->hash).slot != NO_SLOT) {
        part_give_back(part, slot);
        return;
    }
    if (head->dirty || head->pinned) head->dirty = head->pinned = false;
    index_row(part, slot, score_make(0, (uint32_t)most(head->spare & MAX_USES, 1)));
}

/* ---- Dirty rows ---- */

size_t cache_dirty_rows(struct cache *cache, uint32_t unit, uint32_t *slots_out, size_t capacity)
{
    struct unit *slab = &cache->units[unit];
    size_t count = 0;
    for (uint64_t spans = slab->dirty_spans; spans; spans &= spans - 1) {
        uint32_t span = (uint32_t)__builtin_ctzll(spans), shift = slab->owner->shape.span_shift;
        size_t count_before = count;
        for (uint32_t place = span << shift; place < least((span + 1) << shift, slab->fresh);
             place++) {
            if (!part_head(slab->owner, unit << 16 | place)->dirty) continue;
            if (count == capacity) return count;
            slots_out[count++] = unit << 16 | place;
        }
        /* A span's bit goes only once it is seen clean, since the caller's write may fail. */
        if (count == count_before) bit_clear(&slab->dirty_spans, span);
    }
    return count;
}
