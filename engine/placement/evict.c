/* Making room in a shard's cache: evicting rows to the log, and trading slabs between tables. */
#include <string.h>

#include "engine/core/store.h"

enum {
    /* A table that has gone quiet loses its claim after about four cachefuls of other keys. */
    SPARE_TICKS = 16384,
    DONORS_PER_BID = 8
};

uint32_t room_clock_shift(const embtier_store_options *options)
{
    return log2_of((options->dram_bytes + options->pmem_bytes) / MIB);
}

/* The next batch is often prefetched before the last is looked up, so two are spared. */
static void spare_prefetched(embtier_table *table, size_t key_count, uint64_t tick)
{
    uint64_t waiting = least(table->early_keys, key_count);
    table->early_ticks[0] = waiting ? table->early_ticks[1] : tick;
    table->early_ticks[1] = tick;
    table->early_keys = waiting + key_count;
}

struct touch room_begin_call(embtier_table *table, size_t key_count, enum call_kind kind)
{
    embtier_store *store = table->store;
    if (!store->spills && !(store->plan.dram_units && store->plan.pmem_units))
        return (struct touch){NO_TICK, 0};
    if (kind == CALL_RELOAD) return (struct touch){store->clock >> store->clock_shift, 0};
    uint64_t tick = (atomic_fetch_add(&store->clock, key_count) + key_count) >> store->clock_shift;
    if (kind == CALL_PREFETCH) spare_prefetched(table, key_count, tick);
    if (kind != CALL_LOOKUP) return (struct touch){tick, kind == CALL_WRITE && !table->spared_keys};
    uint64_t early = table->early_keys;
    if (early) table->early_keys = early - least(early, key_count);
    /* One step may look a table up several times. Past a step's worth of keys, no apply is coming.
     */
    uint64_t step_keys = table->max_batch
                             ? table->max_batch
                             : (store->options.dram_bytes + store->options.pmem_bytes) / 8 /
                                   (table->log.record_bytes * store->table_count);
    uint64_t spared = atomic_load_explicit(&table->spared_keys, memory_order_relaxed);
    if (spared == 0 || spared + key_count > step_keys) {
        atomic_store_explicit(&table->spared_tick, tick, memory_order_relaxed);
        spared = 0;
    }
    atomic_store_explicit(&table->spared_keys, spared + key_count, memory_order_relaxed);
    return (struct touch){tick, 1};
}

/* The rows of all shards, judged by one. */
static uint64_t cacheful(const embtier_store *store, const struct cache *cache)
{
    return most(cache->rows, 1) * store->shard_count;
}

struct victim_rules room_rules(const struct part *part)
{
    const embtier_table *table = part->owner;
    const embtier_store *store = table->store;
    uint64_t spared_tick = least(table->spared_keys ? table->spared_tick : NO_TICK,
                                 table->early_keys ? table->early_ticks[0] : NO_TICK);
    uint64_t tick = store->clock >> store->clock_shift;
    bool spares =
        spared_tick <= tick &&
        tick - spared_tick < SPARE_TICKS + (2 * store->max_batch_total >> store->clock_shift);
    return (struct victim_rules){
        .policy = store->policy,
        .tick = tick,
        .step = table->step,
        .spare_ticks = spares ? tick - spared_tick + 1 : 0,
        .cacheful_ticks = (uint32_t)most(cacheful(store, part->cache) >> store->clock_shift, 1),
        .clean_only = table->pruning || (store->log && (store->log->paused ||
                                                        store->log->failure.status != EMBTIER_OK))};
}

struct log_record part_record(const struct part *part, uint32_t slot)
{
    const embtier_table *table = part->owner;
    const struct row_head *head = part_head(part, slot);
    uint8_t *row = part_row(part, slot);
    return (struct log_record){
        .head = {table_key(table, head->hash), head->timestamp, head->count, 0},
        .weights = row,
        .slots = row + table->weight_bytes};
}

void part_write(struct part *part, uint32_t slot, const struct log_record *record)
{
    const embtier_table *table = part->owner;
    uint8_t *row = part_row(part, slot);
    memcpy(row, record->weights, table->weight_bytes);
    memcpy(row + table->weight_bytes, record->slots, table->slot_bytes);
    part_head(part, slot)->count = record->head.count;
    part_head(part, slot)->timestamp = record->head.timestamp & MAX_TIMESTAMP;
    if (table_row_is_extreme(table, record)) part->had_extreme_row = true;
}

bool part_forget(struct part *part, uint64_t hash)
{
    uint32_t slot = part_find(part, hash).slot;
    if (slot != NO_SLOT) part_erase(part, slot);
    return slot != NO_SLOT;
}

/* One request for room. A failure to evict ends it, and is its status. */
struct request {
    embtier_store *store;
    uint32_t shard;
    struct part *part;
    bool may_evict;
    embtier_status status;
};

void room_age_if_due(embtier_store *store, uint32_t shard)
{
    struct cache *cache = &store->shards[shard].cache;
    uint64_t period = store->policy->half_life * cacheful(store, cache), now = store->clock;
    if (period == 0 || now - cache->aged_at < period) return;
    cache->aged_at = now;
    for (size_t t = 0; t < store->table_count; t++) part_age(&store->tables[t]->parts[shard]);
    ghosts_age(cache);
}

/* Gives whether any row left. */
static bool evict(struct request *request, struct part *part, size_t wanted)
{
    if (!request->may_evict || request->status != EMBTIER_OK) return false;
    uint32_t slots[WRITE_BACK_ROWS];
    struct victim_rules rules = room_rules(part);
    /* Each search for a clean row among so many dirty ones could sweep the whole part. */
    if (rules.clean_only && part->dirty_rows > part->rows / 2) return false;
    size_t count = part_pick(part, &rules, slots, least(wanted, WRITE_BACK_ROWS));
    request->status = part_write_back(part, slots, count);
    for (size_t i = 0; i < count; i++) {
        if (request->status == EMBTIER_OK)
            part_evict(part, slots[i], rules.policy);
        else
            part_head(part, slots[i])->pinned = false;
    }
    if (request->status != EMBTIER_OK) return false;
    request->store->counters.evictions += count;
    part->turnover += (uint32_t)count;
    room_age_if_due(request->store, request->shard);
    return count > 0;
}

/* Evict a slab's worth of a part's coldest rows, and close the gaps with the rest. */
static bool shed_slab(struct request *request, struct part *part)
{
    uint32_t slabs = part->slab_count;
    while (part->slab_count == slabs && part->free_slots < part->shape.rows)
        if (!evict(request, part, part->shape.rows - part->free_slots)) return false;
    for (uint32_t unit = part->open_slab; part->slab_count == slabs && unit != NO_UNIT;)
        if (!part_vacate(part, unit)) unit = part->cache->units[unit].next;
    return part->slab_count < slabs;
}

/* Free some units: memory that holds no row if there is any, else a slab of the coldest other
 * table. Unless the part is desperate, that table's rows must be colder than its own. */
static bool free_units(struct request *request, bool desperate)
{
    embtier_store *store = request->store;
    struct shard *shard = &store->shards[request->shard];
    struct part *donor = NULL;
    uint64_t donor_rank = UINT64_MAX;
    if (index_trim(request->part)) return true;
    if (request->may_evict && !desperate && store->table_count > 1) {
        struct victim_rules rules = room_rules(request->part);
        donor_rank = part_rank_of_coldest(request->part, &rules, 1);
    }
    for (size_t i = 0;
         i < (desperate ? store->table_count : least(store->table_count, DONORS_PER_BID)); i++) {
        struct part *part =
            &store->tables[shard->next_donor++ % store->table_count]->parts[request->shard];
        if (part == request->part || part->slab_count == 0) continue;
        if (index_trim(part) || (part->free_slots >= part->shape.rows && shed_slab(request, part)))
            return true;
        if (!request->may_evict || part->free_slots >= part->shape.rows) continue;
        struct victim_rules rules = room_rules(part);
        uint64_t rank = part_rank_of_coldest(part, &rules, part->shape.rows - part->free_slots);
        if (rank < donor_rank) {
            donor = part;
            donor_rank = rank;
        }
    }
    if (donor && shed_slab(request, donor)) return true;
    /* A sample can miss the few rows that may leave. */
    for (size_t t = 0; desperate && request->may_evict && t < store->table_count; t++) {
        struct part *part = &store->tables[t]->parts[request->shard];
        if (part != request->part && part->slab_count > 0 && shed_slab(request, part)) return true;
    }
    return false;
}

static bool grow(struct request *request)
{
    if (request->status != EMBTIER_OK) return false;
    embtier_status status = part_grow(request->part);
    if (status != EMBTIER_FULL) request->status = status;
    return status == EMBTIER_OK;
}

/* Take units from other tables until the part can add a slab. */
static bool bid(struct request *request, bool desperate)
{
    struct part *part = request->part;
    uint32_t slabs = part->slab_count;
    part->turnover = 0;
    while (!grow(request)) {
        uint32_t blocker = NO_UNIT;
        if (request->status != EMBTIER_OK) return false;
        if (part->cache->free_units < part_growth_units(part)) {
            if (!free_units(request, desperate)) return false;
        } else if (cache_clear_run(part->cache, cache_emptiest_run(part->cache, part->shape.units),
                                   part->shape.units, &blocker)) {
            /* Clearing the run may have cost the part a slab of its own. */
            return grow(request) && part->slab_count > slabs;
        } else if (blocker == NO_UNIT || part->cache->units[blocker].owner == part) {
            return false;
        } else if (!shed_slab(request, part->cache->units[blocker].owner)) {
            /* The blocker's rows must stay, so it needs more free units to move into. */
            if (!desperate || !free_units(request, true)) return false;
        }
    }
    return true;
}

embtier_status room_make(embtier_table *table, uint32_t shard, size_t wanted, bool may_evict,
                         size_t *slots_out)
{
    struct part *part = &table->parts[shard];
    struct request request = {table->store, shard, part, may_evict && table->store->spills,
                              EMBTIER_OK};
    while (part->free_slots < wanted && request.status == EMBTIER_OK) {
        if (grow(&request)) continue;
        /* Bidding once for each slab's worth of evictions lets memory follow traffic at little
         * cost. */
        if (part->turnover >= part->shape.rows && bid(&request, false)) continue;
        if (evict(&request, part, least(wanted - part->free_slots, part->shape.rows))) continue;
        if (!bid(&request, true)) break;
    }
    *slots_out = least(part->free_slots, wanted);
    return request.status;
}

bool room_clear_dram(struct part *part, uint32_t shard, uint32_t slab, uint32_t units)
{
    embtier_store *store = ((embtier_table *)part->owner)->store;
    struct cache *cache = part->cache;
    struct request request = {store, shard, part, store->spills, EMBTIER_OK};
    uint32_t start = (uint32_t)least(slab / units, cache->plan.dram_units / units - 1) * units;
    for (uint32_t tries = 0; tries <= units && !cache_has_dram(cache, units); tries++) {
        uint32_t blocker = NO_UNIT;
        if (cache_clear_run(cache, start, units, &blocker)) break;
        /* With no blocker, a slab is pinned or a page of index has nowhere to go. */
        if (blocker == NO_UNIT && (cache->free_units >= units || part->slab_count == 0)) break;
        if (!shed_slab(&request, blocker == NO_UNIT ? part : cache->units[blocker].owner)) break;
    }
    return cache_has_dram(cache, units);
}
