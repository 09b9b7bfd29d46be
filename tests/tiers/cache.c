/* The host cache on its own, against a plain array of rows for each table. Three tables share one
 * small arena: one has narrow rows, one has rows of whole cache lines, and one needs slabs of
 * several pages. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "tests/model/rng.h"
#include "tiers/dram/cache.h"

enum { NARROW, ALIGNED, WIDE, TABLES };
enum { DRAM_PAGES = 50, PMEM_PAGES = 100, GHOSTS = 4096, KEYS = 12000, SEED = 23 };

static const uint32_t ROW_BYTES[TABLES] = {20, 256, 2900};

/* The oracle. A row's bytes follow from its version, which is 0 while the key is not cached. */
struct row {
    uint64_t hash;
    uint32_t version, tick, uses;
    bool dirty;
};

static struct row rows[TABLES][KEYS];
static struct table_cache caches[TABLES];
static struct arena arena;
static struct rng rng = {SEED};

static _Alignas(PAGE_BYTES) uint8_t dram[DRAM_PAGES * PAGE_BYTES], pmem[PMEM_PAGES * PAGE_BYTES];
static uint64_t tags[PMEM_PAGES], ghosts[GHOSTS];

static void open_arena(bool persistent)
{
    struct cache_geometry geometry = {.page_shift = log2_of(PAGE_BYTES),
                                      .dram_pages = DRAM_PAGES,
                                      .pmem_pages = PMEM_PAGES,
                                      .widest_slab = 4,
                                      .pmem_ghosts = GHOSTS,
                                      .persistent = persistent};
    struct arena_memory memory = {dram, pmem, persistent ? tags : NULL, ghosts};
    cr_assert_eq(arena_init(&arena, &geometry, memory), EMBTIER_OK);
    for (size_t t = 0; t < TABLES; t++) cache_init(&caches[t], &arena, ROW_BYTES[t], NULL, t + 1);
}

static void close_arena(void)
{
    for (size_t t = 0; t < TABLES; t++) free(caches[t].own_index_pages);
    arena_free(&arena);
}

static void set_up(void)
{
    for (size_t t = 0; t < TABLES; t++)
        for (size_t k = 0; k < KEYS; k++) rows[t][k].hash = rng_next(&rng);
    open_arena(false);
}

TestSuite(cache, .init = set_up, .fini = close_arena, .timeout = 60);

/* ---- Changing the cache and the oracle together ---- */

static uint8_t byte_of(const struct row *row, size_t at)
{
    return (uint8_t)((row->hash >> at % 57) + row->version + at);
}

static uint32_t slot_of(size_t table, size_t key)
{
    return cache_find(&caches[table], rows[table][key].hash).slot;
}

/* The test keeps a row's key in the count of its head. */
static size_t key_in(size_t table, uint32_t slot)
{
    return cache_head(&caches[table], slot)->count;
}

static void write_row(size_t table, size_t key, bool dirty)
{
    struct row *row = &rows[table][key];
    uint32_t slot = slot_of(table, key);
    row->version++;
    row->dirty = dirty;
    uint8_t *bytes = cache_row(&caches[table], slot);
    for (size_t at = 0; at < ROW_BYTES[table]; at++) bytes[at] = byte_of(row, at);
    cache_head(&caches[table], slot)->count = (uint32_t)key;
    cache_set_dirty(&caches[table], slot, dirty);
}

/* Caches an absent key, with one use at that tick. Returns false if the cache cannot grow. */
static bool insert(size_t table, size_t key, uint32_t tick)
{
    struct table_cache *cache = &caches[table];
    if (cache->free_slots == 0 && cache_grow(cache) != EMBTIER_OK) return false;
    struct row *row = &rows[table][key];
    row->tick = tick;
    row->uses = 1;
    cache_insert(cache, cache_alloc_slot(cache), row->hash, (struct touch){tick, 1});
    write_row(table, key, rng_one_in(&rng, 3));
    return true;
}

/* Inserts up to count keys from 0 on, each at the tick after its number. Returns how many fit. */
static size_t fill(size_t table, size_t count)
{
    size_t key = 0;
    while (key < count && insert(table, key, (uint32_t)key + 1)) key++;
    return key;
}

static void touch(size_t table, size_t key, uint32_t tick)
{
    struct row *row = &rows[table][key];
    struct entry entry = cache_find(&caches[table], row->hash);
    _Atomic uint32_t sink;
    score_touch(&entry.bucket->scores[entry.lane], (struct touch){tick, 1}, &sink);
    row->uses += row->tick != tick && row->uses < 255;
    row->tick = tick;
}

static void erase(size_t table, size_t key)
{
    cache_erase(&caches[table], slot_of(table, key));
    rows[table][key].version = 0;
}

static struct victim_rules lru_at(uint32_t tick)
{
    return (struct victim_rules){policy_of(EMBTIER_POLICY_LRU), .tick = tick, .cacheful_ticks = 1};
}

/* ---- Comparing them ---- */

static void check_row(size_t table, size_t key)
{
    const struct table_cache *cache = &caches[table];
    const struct row *row = &rows[table][key];
    struct entry entry = cache_find(cache, row->hash);
    cr_assert_eq(entry.slot != NO_SLOT, row->version != 0, "table %zu, key %zu", table, key);
    if (entry.slot == NO_SLOT) return;
    const uint8_t *bytes = cache_row(cache, entry.slot);
    bool same = key_in(table, entry.slot) == key;
    for (size_t at = 0; at < ROW_BYTES[table]; at++) same &= bytes[at] == byte_of(row, at);
    cr_assert(same, "table %zu, key %zu has other contents", table, key);
    cr_assert_eq(cache_head(cache, entry.slot)->dirty, row->dirty);
    cr_assert_eq(entry.bucket->scores[entry.lane], row->tick << 8 | row->uses);

    bool in_pmem = slot_in_pmem(cache, entry.slot);
    uintptr_t offset = (uintptr_t)bytes - (uintptr_t)(in_pmem ? pmem : dram);
    cr_assert_leq(offset, (in_pmem ? sizeof pmem : sizeof dram) - ROW_BYTES[table], "K4");
    if (table == ALIGNED) cr_assert_eq(offset % LINE_BYTES, 0);
}

/* Checks every key of every table, and that no row, slot or page is lost from the counts. */
static void check_arena(void)
{
    size_t all_rows = 0, all_dirty = 0, pages = 0;
    for (size_t t = 0; t < TABLES; t++) {
        const struct table_cache *cache = &caches[t];
        size_t cached = 0, dirty = 0, walked = 0;
        for (size_t k = 0; k < KEYS; k++) {
            check_row(t, k);
            cached += rows[t][k].version != 0;
            dirty += rows[t][k].version && rows[t][k].dirty;
        }
        for (uint32_t slot = 0; (slot = cache_next_row(cache, slot)) != NO_SLOT; slot++, walked++)
            cr_assert_eq(slot_of(t, key_in(t, slot)), slot);
        cr_assert(cache->rows == cached && walked == cached && cache->dirty_rows == dirty);
        cr_assert_eq(cached + cache->free_slots, cache->slab_count * cache->shape.rows);
        all_rows += cached;
        all_dirty += dirty;
        pages += cache->slab_count * cache->shape.pages + cache->index_page_count;
    }
    cr_assert(arena.rows == all_rows && arena.dirty_rows == all_dirty);
    if (arena.first_usable == 0) cr_assert_eq(pages + arena.free_pages, DRAM_PAGES + PMEM_PAGES);
}

/* ---- The index and the slabs ---- */

Test(cache, rows_and_scores_survive_random_changes_and_resizing)
{
    static const uint64_t percent_inserts[] = {95, 50, 3, 80};
    for (size_t phase = 0; phase < sizeof percent_inserts / sizeof *percent_inserts; phase++) {
        for (uint32_t i = 0; i < 3 * KEYS; i++) {
            size_t key = rng_below(&rng, KEYS);
            bool wanted = rng_below(&rng, 100) < percent_inserts[phase];
            if (!rows[NARROW][key].version) {
                if (wanted) insert(NARROW, key, i / 5000);
            } else if (wanted) {
                touch(NARROW, key, i / 5000);
                write_row(NARROW, key, rng_one_in(&rng, 2));
            } else {
                erase(NARROW, key);
            }
        }
        check_arena();
        struct table_cache *cache = &caches[NARROW];
        while (cache->open_slab != NO_PAGE && cache_vacate(cache, cache->open_slab)) continue;
        bool trimmed = index_trim(cache);
        cr_assert(trimmed || percent_inserts[phase] > 10);
        check_arena();
    }
}

Test(cache, a_table_fills_the_arena_as_predicted_and_returns_every_page)
{
    cr_assert_gt(caches[WIDE].shape.pages, 1);
    for (size_t t = 0; t < TABLES; t++) {
        size_t count = fill(t, KEYS);
        check_arena();
        cr_assert_eq(cache_grow(&caches[t]), EMBTIER_FULL);
        /* The prediction leaves out the slabs that alignment costs in each tier (K4). */
        uint64_t predicted = cache_filling(&arena.geometry, ROW_BYTES[t], KEYS).rows;
        cr_assert(count <= predicted &&
                      count + (t == WIDE ? 2 * caches[t].shape.rows : 0) >= predicted,
                  "table %zu holds %zu rows, not %lu", t, count, predicted);
        for (size_t k = 0; k < count; k++) erase(t, k);
        cr_assert_eq(arena.free_pages, DRAM_PAGES + PMEM_PAGES);
    }
}

Test(cache, clearing_one_table_leaves_the_others)
{
    cr_assert(fill(NARROW, 1500) + fill(ALIGNED, 400) + fill(WIDE, 40) == 1940);
    cache_clear(&caches[ALIGNED]);
    for (size_t k = 0; k < KEYS; k++) rows[ALIGNED][k].version = 0;
    check_arena();
}

Test(cache, hashes_that_share_a_home_are_spread_out)
{
    enum { COUNT = 3000 };
    const struct table_cache *cache = &caches[NARROW];
    /* With a new index's multiplier, these all have the first bucket of the first page. */
    for (size_t k = 0; k < COUNT; k++) rows[NARROW][k].hash = k;
    cr_assert_eq(fill(NARROW, COUNT), COUNT);
    check_arena();
    size_t passed = 0;
    for (size_t k = 0; k < COUNT; k++)
        passed += (cache_find(cache, k).number + cache->bucket_count - cache_home(cache, k)) %
                  cache->bucket_count;
    cr_assert_leq(passed, 2 * COUNT);
}

Test(cache, every_dirty_row_is_listed_until_it_is_cleaned)
{
    enum { CAPACITY = 5 };
    cr_assert(fill(NARROW, 1500) + fill(WIDE, 40) == 1540);
    for (uint32_t page = 0; page < arena.page_count; page++) {
        uint32_t slots[CAPACITY];
        /* The first listing is dropped, as after a failed write. */
        arena_dirty_rows(&arena, page, slots, CAPACITY);
        for (size_t count; (count = arena_dirty_rows(&arena, page, slots, CAPACITY));) {
            size_t table = (size_t)(arena.pages[page].owner - caches);
            for (size_t i = 0; i < count; i++) {
                cr_assert(rows[table][key_in(table, slots[i])].dirty);
                write_row(table, key_in(table, slots[i]), false);
            }
        }
    }
    cr_assert_eq(arena.dirty_rows, 0);
    check_arena();
}

/* ---- Victims, pins and ghosts ---- */

Test(cache, victims_are_among_the_coldest_rows)
{
    enum { COUNT = 4000, VICTIMS = 100 };
    cr_assert_eq(fill(NARROW, COUNT), COUNT);
    struct victim_rules rules = lru_at(COUNT);
    uint32_t slots[VICTIMS];
    cr_assert_eq(cache_pick_victims(&caches[NARROW], &rules, slots, VICTIMS), VICTIMS);
    size_t key_sum = 0;
    for (size_t i = 0; i < VICTIMS; i++) {
        size_t key = key_in(NARROW, slots[i]);
        key_sum += key;
        cache_evict(&caches[NARROW], slots[i], rules.policy);
        rows[NARROW][key].version = 0;
    }
    /* Low keys are old. The oldest of a window of 32 lies, on average, a 33rd of the way up. */
    cr_assert_leq(key_sum / VICTIMS, COUNT / 20);
    cr_assert_eq(arena.dram_evictions + arena.pmem_evictions, VICTIMS);
    check_arena();
}

Test(cache, exactly_the_rows_that_are_not_pinned_recent_or_dirty_can_be_victims)
{
    enum { COUNT = 600, RECENT = 50, PINNED = COUNT / 4 };
    cr_assert_eq(fill(ALIGNED, COUNT), COUNT);
    uint32_t pins[PINNED], slots[COUNT];
    for (size_t i = 0; i < PINNED; i++) pins[i] = slot_of(ALIGNED, 4 * i);
    cache_pin(&caches[ALIGNED], pins, PINNED);
    struct victim_rules rules = lru_at(COUNT);
    rules.protected_ticks = RECENT;
    rules.clean_only = true;
    size_t count = cache_pick_victims(&caches[ALIGNED], &rules, slots, COUNT);

    size_t picks[COUNT] = {0};
    for (size_t i = 0; i < count; i++) picks[key_in(ALIGNED, slots[i])]++;
    for (size_t k = 0; k < COUNT; k++)
        cr_assert_eq(picks[k], k % 4 != 0 && k < COUNT - RECENT && !rows[ALIGNED][k].dirty,
                     "key %zu", k);
}

Test(cache, a_pinned_row_is_never_moved)
{
    enum { COUNT = 1400 };
    struct table_cache *cache = &caches[ALIGNED];
    cr_assert_eq(fill(ALIGNED, COUNT), COUNT);
    /* The oldest row is in DRAM and the newest in PMEM, so promotion would move both. */
    uint32_t pins[] = {slot_of(ALIGNED, 0), slot_of(ALIGNED, COUNT - 1)}, blocker;
    cr_assert(!slot_in_pmem(cache, pins[0]) && slot_in_pmem(cache, pins[1]));
    cr_assert_eq(cache_grow(cache), EMBTIER_OK);
    cache_pin(cache, pins, 2);
    struct victim_rules rules = lru_at(COUNT);
    for (int i = 0; i < 200; i++) cache_promote(cache, &rules);
    cr_assert_gt(arena.promotions, 0);
    for (size_t i = 0; i < 2; i++) {
        uint32_t page = pins[i] >> 16;
        cr_assert_not(cache_vacate(cache, page));
        cr_assert_not(cache_move_slab(cache, page));
        cr_assert_not(arena_clear_run(&arena, page, cache->shape.pages, &blocker));
    }
    cr_assert(slot_of(ALIGNED, 0) == pins[0] && slot_of(ALIGNED, COUNT - 1) == pins[1]);
    check_arena();

    cache_pin(cache, NULL, 0);
    cache_head(cache, pins[0])->pinned = false;
    cr_assert(cache_move_slab(cache, pins[0] >> 16));
    check_arena();
}

Test(cache, an_evicted_row_returns_with_its_uses_which_age_like_any_others)
{
    enum { COUNT = 12 };
    struct table_cache *cache = &caches[NARROW];
    cr_assert_eq(fill(NARROW, 2 * COUNT), 2 * COUNT);
    for (size_t k = 0; k < 2 * COUNT; k++)
        for (uint32_t use = 0; use < k % COUNT; use++) touch(NARROW, k, 100 + use);
    for (size_t k = 0; k < COUNT; k++)
        cache_evict(cache, slot_of(NARROW, k), policy_of(EMBTIER_POLICY_LFU));
    cache_age(cache);
    ghosts_age(&arena);
    for (size_t k = 0; k < 2 * COUNT; k++) {
        uint32_t halved = rows[NARROW][k].uses / 2;
        if (k < COUNT) cr_assert(insert(NARROW, k, 200));
        rows[NARROW][k].uses = halved + (k < COUNT);
    }
    check_arena();
}

Test(cache, idle_hot_rows_show_a_moved_hot_set_only_while_other_rows_are_reused)
{
    enum { HOT = 40, USES = 64, CACHEFUL = 100, LATER = 4 * CACHEFUL };
    struct table_cache *cache = &caches[NARROW];
    cr_assert_eq(fill(NARROW, 2 * HOT), 2 * HOT);
    for (size_t k = 0; k < HOT; k++)
        for (uint32_t use = 0; use < USES; use++) touch(NARROW, k, 100 + use);
    struct victim_rules rules = {.tick = 100 + USES, .cacheful_ticks = CACHEFUL};
    cr_assert_not(cache_hot_rows_are_overdue(cache, &rules), "the hot rows are in use");
    rules.tick += LATER;
    cr_assert_not(cache_hot_rows_are_overdue(cache, &rules), "no row is reused, as in a scan");
    for (size_t k = HOT; k < 2 * HOT; k++) touch(NARROW, k, (uint32_t)rules.tick);
    cr_assert(cache_hot_rows_are_overdue(cache, &rules));

    cache_forget_uses(cache);
    for (size_t k = 0; k < 2 * HOT; k++) rows[NARROW][k].uses = 1;
    check_arena();
}

/* ---- Moves between tiers and between tables ---- */

static size_t count_in_dram(size_t table, size_t first_key, size_t end_key)
{
    size_t count = 0;
    for (size_t k = first_key; k < end_key; k++)
        count += !slot_in_pmem(&caches[table], slot_of(table, k));
    return count;
}

Test(cache, promotion_brings_the_hottest_rows_to_dram)
{
    enum { HOT = 150 };
    size_t count = fill(ALIGNED, KEYS);
    cr_assert_eq(count_in_dram(ALIGNED, count - HOT, count), 0);
    erase(ALIGNED, 0); /* A free slot of DRAM is filled by a move, and the others by swaps. */
    struct victim_rules rules = lru_at((uint32_t)count);
    for (int i = 0; i < 200; i++) cache_promote(&caches[ALIGNED], &rules);
    cr_assert_eq(count_in_dram(ALIGNED, count - HOT, count), HOT);
    cr_assert_eq(arena.promotions, arena.demotions + 1);
    check_arena();
}

/* Frees pages at the expense of a random other table, as the engine does. */
static void take_pages_for(size_t taker, uint32_t tick)
{
    size_t donor = (taker + 1 + rng_below(&rng, TABLES - 1)) % TABLES;
    struct table_cache *cache = &caches[donor];
    struct victim_rules rules = lru_at(tick);
    uint32_t slabs = cache->slab_count, slot, blocker;
    while (cache->slab_count == slabs && cache->free_slots < cache->shape.rows &&
           cache_pick_victims(cache, &rules, &slot, 1))
        erase(donor, key_in(donor, slot));
    if (cache->open_slab != NO_PAGE) cache_vacate(cache, cache->open_slab);
    index_trim(cache);
    uint32_t pages = caches[taker].shape.pages;
    if (arena.free_pages >= cache_growth_pages(&caches[taker]))
        arena_clear_run(&arena, arena_emptiest_run(&arena, pages), pages, &blocker);
}

Test(cache, tables_of_different_widths_trade_one_arena)
{
    uint32_t tick = 0;
    for (size_t turn = 0; turn < 4 * TABLES; turn++) {
        size_t taker = turn % TABLES;
        struct table_cache *cache = &caches[taker];
        /* Each table in turn wins two thirds of the pages, which the others leave scattered. */
        for (int tries = 0; cache->slab_count * cache->shape.pages < 100; tries++) {
            cr_assert_lt(tries, 4 * KEYS, "turn %zu: the table cannot grow", turn);
            size_t key = rng_below(&rng, KEYS);
            if (!rows[taker][key].version && !insert(taker, key, (uint32_t)rng_below(&rng, ++tick)))
                take_pages_for(taker, tick);
        }
        check_arena();
    }
}

Test(cache, rows_moved_to_persistent_pmem_are_restored_unless_invalid)
{
    close_arena();
    open_arena(true);
    cr_assert(fill(NARROW, 1500) + fill(ALIGNED, 300) + fill(WIDE, 30) == 1830);
    arena_retire_dram(&arena);
    for (uint32_t page = 0; page < DRAM_PAGES; page++)
        if (arena.pages[page].use == PAGE_SLAB)
            cr_assert(cache_move_slab(arena.pages[page].owner, page));
    for (size_t t = 0; t < TABLES; t++) index_save_scores(&caches[t]);
    check_arena();

    close_arena();
    memset(dram, 0, sizeof dram);
    open_arena(true);
    for (uint32_t i = 0; i < PMEM_PAGES; i++)
        if (tags[i]) cache_claim_slab(&caches[tags[i] - 1], DRAM_PAGES + i);
    for (size_t t = 0; t < TABLES; t++) cache_index_claims(&caches[t]);
    for (uint32_t page = DRAM_PAGES; page < arena.page_count; page++) {
        if (arena.pages[page].use != PAGE_SLAB) continue;
        struct table_cache *cache = arena.pages[page].owner;
        for (uint32_t slot = page << 16; (slot & 0xFFFF) < cache->shape.rows; slot++) {
            const struct row_head *head = cache_head(cache, slot);
            cache_restore(cache, slot, head->indexed && head->count % 7 != 0);
        }
    }
    /* Restored rows are clean, and keep their uses but not their ticks. */
    for (size_t t = 0; t < TABLES; t++) {
        for (size_t k = 0; k < KEYS; k++) {
            struct row *row = &rows[t][k];
            *row = (struct row){row->hash, k % 7 ? row->version : 0, .uses = row->uses};
        }
    }
    check_arena();
}
