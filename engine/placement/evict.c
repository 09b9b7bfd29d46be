/* Making room in a stripe's cache: evicting rows to the log, and trading slabs between tables. */
#include <string.h>

#include "engine/core/store.h"

enum {
    /* A table that has gone quiet loses its claim after about four cachefuls of other keys. */
    PROTECTED_TICKS = 16384,
    DONORS_PER_REBALANCE = 8
};

uint32_t placement_clock_shift(const embtier_store_options *options)
{
    return log2_of((options->dram_bytes + options->pmem_bytes) / MIB);
}

/* The next batch is often prefetched before the last is looked up, so two are spared. */
static void protect_prefetched(embtier_table *table, size_t key_count, uint64_t tick)
{
    uint64_t waiting = min_u64(table->prefetched_keys, key_count);
    table->prefetch_ticks[0] = waiting ? table->prefetch_ticks[1] : tick;
    table->prefetch_ticks[1] = tick;
    table->prefetched_keys = waiting + key_count;
}

struct touch placement_begin_call(embtier_table *table, size_t key_count, enum call_kind kind)
{
    embtier_store *store = table->store;
    if (!store->spills && !(store->geometry.dram_pages && store->geometry.pmem_pages))
        return (struct touch){NO_TICK, 0};
    if (kind == CALL_RELOAD) return (struct touch){store->clock >> store->clock_shift, 0};
    uint64_t tick = (atomic_fetch_add(&store->clock, key_count) + key_count) >> store->clock_shift;
    if (kind == CALL_PREFETCH) protect_prefetched(table, key_count, tick);
    if (kind != CALL_LOOKUP)
        return (struct touch){tick, kind == CALL_WRITE && !table->protected_keys};
    uint64_t prefetched = table->prefetched_keys;
    if (prefetched) table->prefetched_keys = prefetched - min_u64(prefetched, key_count);
    /* One step may look a table up several times. Past a step's worth of keys, no apply is coming.
     */
    uint64_t step_keys = table->max_batch
                             ? table->max_batch
                             : (store->options.dram_bytes + store->options.pmem_bytes) / 8 /
                                   (table->log.record_bytes * store->table_count);
    uint64_t protected_keys = atomic_load_explicit(&table->protected_keys, memory_order_relaxed);
    if (protected_keys == 0 || protected_keys + key_count > step_keys) {
        atomic_store_explicit(&table->protected_tick, tick, memory_order_relaxed);
        protected_keys = 0;
    }
    atomic_store_explicit(&table->protected_keys, protected_keys + key_count, memory_order_relaxed);
    return (struct touch){tick, 1};
}

/* The rows of all stripes, judged by one. */
static uint64_t cacheful(const embtier_store *store, const struct arena *arena)
{
    return max_u64(arena->rows, 1) * store->stripe_count;
}

struct victim_rules victim_rules_for(const struct table_cache *cache)
{
    const embtier_table *table = cache->owner;
    const embtier_store *store = table->store;
    uint64_t protected_tick = min_u64(table->protected_keys ? table->protected_tick : NO_TICK,
                                      table->prefetched_keys ? table->prefetch_ticks[0] : NO_TICK);
    uint64_t tick = store->clock >> store->clock_shift;
    bool protects = protected_tick <= tick &&
                    tick - protected_tick <
                        PROTECTED_TICKS + (2 * store->max_batch_total >> store->clock_shift);
    return (struct victim_rules){
        .policy = store->policy,
        .tick = tick,
        .step = table->step,
        .protected_ticks = protects ? tick - protected_tick + 1 : 0,
        .cacheful_ticks = (uint32_t)max_u64(cacheful(store, cache->arena) >> store->clock_shift, 1),
        .clean_only = table->pruning || (store->log && (store->log->paused ||
                                                        store->log->failure.status != EMBTIER_OK))};
}

struct ssd_record cached_record(const struct table_cache *cache, uint32_t slot)
{
    const embtier_table *table = cache->owner;
    const struct row_head *head = cache_head(cache, slot);
    uint8_t *row = cache_row(cache, slot);
    return (struct ssd_record){
        .head = {table_key(table, head->hash), head->timestamp, head->count, 0},
        .weights = row,
        .state = row + table->weight_bytes};
}

void cache_write(struct table_cache *cache, uint32_t slot, const struct ssd_record *record)
{
    const embtier_table *table = cache->owner;
    uint8_t *row = cache_row(cache, slot);
    memcpy(row, record->weights, table->weight_bytes);
    memcpy(row + table->weight_bytes, record->state, table->state_bytes);
    cache_head(cache, slot)->count = record->head.count;
    cache_head(cache, slot)->timestamp = record->head.timestamp & MAX_TIMESTAMP;
    if (table_row_is_extreme(table, record)) cache->had_extreme_row = true;
}

bool cache_forget(struct table_cache *cache, uint64_t hash)
{
    uint32_t slot = cache_find(cache, hash).slot;
    if (slot != NO_SLOT) cache_erase(cache, slot);
    return slot != NO_SLOT;
}

/* One request for room. A failure to evict ends it, and is its status. */
struct request {
    embtier_store *store;
    uint32_t stripe;
    struct table_cache *cache;
    bool may_evict;
    embtier_status status;
};

void placement_age_if_due(embtier_store *store, uint32_t stripe)
{
    struct arena *arena = &store->stripes[stripe].arena;
    uint64_t period = store->policy->half_life * cacheful(store, arena), now = store->clock;
    if (period == 0 || now - arena->aged_at < period) return;
    arena->aged_at = now;
    for (size_t t = 0; t < store->table_count; t++) cache_age(&store->tables[t]->caches[stripe]);
    ghosts_age(arena);
}

/* Gives whether any row left. */
static bool evict(struct request *request, struct table_cache *cache, size_t wanted)
{
    if (!request->may_evict || request->status != EMBTIER_OK) return false;
    uint32_t slots[WRITE_BACK_ROWS];
    struct victim_rules rules = victim_rules_for(cache);
    /* Each search for a clean row among so many dirty ones could sweep the whole part. */
    if (rules.clean_only && cache->dirty_rows > cache->rows / 2) return false;
    size_t count = cache_pick_victims(cache, &rules, slots, min_u64(wanted, WRITE_BACK_ROWS));
    request->status = cache_write_back(cache, slots, count);
    for (size_t i = 0; i < count; i++) {
        if (request->status == EMBTIER_OK)
            cache_evict(cache, slots[i], rules.policy);
        else
            cache_head(cache, slots[i])->pinned = false;
    }
    if (request->status != EMBTIER_OK) return false;
    request->store->counters.evictions += count;
    cache->turnover += (uint32_t)count;
    placement_age_if_due(request->store, request->stripe);
    return count > 0;
}

/* Evict a slab's worth of a part's coldest rows, and close the gaps with the rest. */
static bool release_slab(struct request *request, struct table_cache *cache)
{
    uint32_t slabs = cache->slab_count;
    while (cache->slab_count == slabs && cache->free_slots < cache->shape.rows)
        if (!evict(request, cache, cache->shape.rows - cache->free_slots)) return false;
    for (uint32_t page = cache->open_slab; cache->slab_count == slabs && page != NO_PAGE;)
        if (!cache_vacate(cache, page)) page = cache->arena->pages[page].next;
    return cache->slab_count < slabs;
}

/* Free some pages: memory that holds no row if there is any, else a slab of the coldest other
 * table. Unless the part is desperate, that table's rows must be colder than its own. */
static bool free_pages(struct request *request, bool force)
{
    embtier_store *store = request->store;
    struct stripe *stripe = &store->stripes[request->stripe];
    struct table_cache *donor = NULL;
    uint64_t donor_rank = UINT64_MAX;
    if (index_trim(request->cache)) return true;
    if (request->may_evict && !force && store->table_count > 1) {
        struct victim_rules rules = victim_rules_for(request->cache);
        donor_rank = cache_rank_of_coldest(request->cache, &rules, 1);
    }
    for (size_t i = 0;
         i < (force ? store->table_count : min_u64(store->table_count, DONORS_PER_REBALANCE));
         i++) {
        struct table_cache *cache =
            &store->tables[stripe->next_donor++ % store->table_count]->caches[request->stripe];
        if (cache == request->cache || cache->slab_count == 0) continue;
        if (index_trim(cache) ||
            (cache->free_slots >= cache->shape.rows && release_slab(request, cache)))
            return true;
        if (!request->may_evict || cache->free_slots >= cache->shape.rows) continue;
        struct victim_rules rules = victim_rules_for(cache);
        uint64_t rank = cache_rank_of_coldest(cache, &rules, cache->shape.rows - cache->free_slots);
        if (rank < donor_rank) {
            donor = cache;
            donor_rank = rank;
        }
    }
    if (donor && release_slab(request, donor)) return true;
    /* A sample can miss the few rows that may leave. */
    for (size_t t = 0; force && request->may_evict && t < store->table_count; t++) {
        struct table_cache *cache = &store->tables[t]->caches[request->stripe];
        if (cache != request->cache && cache->slab_count > 0 && release_slab(request, cache))
            return true;
    }
    return false;
}

static bool grow(struct request *request)
{
    if (request->status != EMBTIER_OK) return false;
    embtier_status status = cache_grow(request->cache);
    if (status != EMBTIER_FULL) request->status = status;
    return status == EMBTIER_OK;
}

/* Take pages from other tables until the part can add a slab. */
static bool rebalance(struct request *request, bool force)
{
    struct table_cache *cache = request->cache;
    uint32_t slabs = cache->slab_count;
    cache->turnover = 0;
    while (!grow(request)) {
        uint32_t blocker = NO_PAGE;
        if (request->status != EMBTIER_OK) return false;
        if (cache->arena->free_pages < cache_growth_pages(cache)) {
            if (!free_pages(request, force)) return false;
        } else if (arena_clear_run(cache->arena,
                                   arena_emptiest_run(cache->arena, cache->shape.pages),
                                   cache->shape.pages, &blocker)) {
            /* Clearing the run may have cost the part a slab of its own. */
            return grow(request) && cache->slab_count > slabs;
        } else if (blocker == NO_PAGE || cache->arena->pages[blocker].owner == cache) {
            return false;
        } else if (!release_slab(request, cache->arena->pages[blocker].owner)) {
            /* The blocker's rows must stay, so it needs more free pages to move into. */
            if (!force || !free_pages(request, true)) return false;
        }
    }
    return true;
}

embtier_status cache_reserve(embtier_table *table, uint32_t stripe, size_t wanted, bool may_evict,
                             size_t *slots_out)
{
    struct table_cache *cache = &table->caches[stripe];
    struct request request = {table->store, stripe, cache, may_evict && table->store->spills,
                              EMBTIER_OK};
    while (cache->free_slots < wanted && request.status == EMBTIER_OK) {
        if (grow(&request)) continue;
        /* Bidding once for each slab's worth of evictions lets memory follow traffic at little
         * cost. */
        if (cache->turnover >= cache->shape.rows && rebalance(&request, false)) continue;
        if (evict(&request, cache, min_u64(wanted - cache->free_slots, cache->shape.rows)))
            continue;
        if (!rebalance(&request, true)) break;
    }
    *slots_out = min_u64(cache->free_slots, wanted);
    return request.status;
}

bool placement_clear_dram(struct table_cache *cache, uint32_t stripe, uint32_t slab, uint32_t pages)
{
    embtier_store *store = ((embtier_table *)cache->owner)->store;
    struct arena *arena = cache->arena;
    struct request request = {store, stripe, cache, store->spills, EMBTIER_OK};
    uint32_t start =
        (uint32_t)min_u64(slab / pages, arena->geometry.dram_pages / pages - 1) * pages;
    for (uint32_t tries = 0; tries <= pages && !arena_has_dram(arena, pages); tries++) {
        uint32_t blocker = NO_PAGE;
        if (arena_clear_run(arena, start, pages, &blocker)) break;
        /* With no blocker, a slab is pinned or a page of index has nowhere to go. */
        if (blocker == NO_PAGE && (arena->free_pages >= pages || cache->slab_count == 0)) break;
        if (!release_slab(&request, blocker == NO_PAGE ? cache : arena->pages[blocker].owner))
            break;
    }
    return arena_has_dram(arena, pages);
}
