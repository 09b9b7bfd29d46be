/* Moving rows between DRAM and PMEM. Hits in PMEM pay for the work, so it follows the harm that
 * misplaced rows do, and stops when the hot ones are all in DRAM. */
#include "base/interrupt.h"
#include "engine/core/store.h"

enum {
    ROWS_SWEPT_PER_HIT = 4,
    LEAST_HITS_PER_SHARD = 16,
    SHARED_HITS = 1024,
    ROWS_SWEPT_PER_BID = 1024,
    RIVALS_PER_BID = 8
};

static struct victim_rules rules_for(const struct part *part)
{
    struct victim_rules rules = room_rules(part);
    rules.spare_ticks = 0;
    rules.clean_only = false;
    return rules;
}

/* The table whose worst slab's worth in DRAM ranks lowest, if that is below rank. */
static struct part *find_rival(const embtier_store *store, uint32_t shard,
                               const struct part *bidder, uint64_t rank)
{
    struct part *weakest = NULL;
    for (size_t i = 0, asked = 0; i < store->table_count && asked < RIVALS_PER_BID; i++) {
        struct part *part =
            &store->tables[store->shards[shard].next_rival++ % store->table_count]->parts[shard];
        if (part == bidder || part->dram_slabs == 0) continue;
        asked++;
        struct victim_rules rules = rules_for(part);
        uint64_t its_rank = part_border_rank(part, &rules, false);
        if (its_rank >= rank) continue;
        weakest = part;
        rank = its_rank;
    }
    return weakest;
}

/* Win DRAM for one page of the part's index, which every probe reads, or else for one slab. Gives
 * whether it did. */
static bool bid(struct part *part, uint32_t shard, uint64_t salt)
{
    embtier_store *store = ((embtier_table *)part->owner)->store;
    struct cache *cache = part->cache;
    uint32_t page = index_page_to_promote(part);
    uint32_t units = page == NO_UNIT ? part->shape.units : 1;
    if ((page == NO_UNIT && part->dram_slabs == part->slab_count) || units > cache->plan.dram_units)
        return false;
    if (!cache_has_dram(cache, units)) {
        if (part->swept < most(ROWS_SWEPT_PER_BID, part->shape.rows)) return false;
        struct victim_rules rules = rules_for(part);
        struct part *rival =
            page == NO_UNIT ? find_rival(store, shard, part, part_border_rank(part, &rules, true))
                            : find_rival(store, shard, NULL, UINT64_MAX);
        if (!rival || !room_clear_dram(rival, shard, part_some_slab(rival, false, salt), units)) {
            part->swept = 0;
            return false;
        }
    }
    /* Making room may have evicted rows of this part, and rebuilt its index. */
    if (page == NO_UNIT) {
        uint32_t slab = part_some_slab(part, true, salt);
        return slab != NO_UNIT && part_move_slab(part, slab);
    }
    page = index_page_to_promote(part);
    if (page != NO_UNIT) index_move_page(part, page);
    return true;
}

struct promotion {
    embtier_table *table;
    uint64_t credit; /* For each shard, in rows swept or moved. */
};

static embtier_status promote_shard(void *context, size_t shard)
{
    const struct promotion *promotion = context;
    embtier_store *store = promotion->table->store;
    struct part *part = &promotion->table->parts[shard];
    pthread_rwlock_wrlock(&store->shards[shard].lock);
    room_age_if_due(store, (uint32_t)shard);
    part->credit += (int64_t)promotion->credit;
    if (part->credit > part->rows) part->credit = part->rows;
    while (part->credit > 0) {
        struct victim_rules rules = rules_for(part);
        uint32_t swept = part_promote(part, &rules);
        part->swept = (uint32_t)least((uint64_t)part->swept + swept, UINT32_MAX);
        part->credit -= swept;
        if (bid(part, (uint32_t)shard, mix(rules.tick + (uint64_t)part->credit)))
            part->credit -= part->shape.rows;
        /* Let lookups in. */
        pthread_rwlock_unlock(&store->shards[shard].lock);
        pthread_rwlock_wrlock(&store->shards[shard].lock);
    }
    pthread_rwlock_unlock(&store->shards[shard].lock);
    return EMBTIER_OK;
}

void table_promote(embtier_table *table)
{
    embtier_store *store = table->store;
    if (table->pmem_hits < (uint64_t)LEAST_HITS_PER_SHARD * store->shard_count ||
        store->plan.dram_units == 0)
        return;
    int64_t start_ns = now_ns();
    uint64_t hits = atomic_exchange(&table->pmem_hits, 0);
    struct promotion promotion = {table, hits * ROWS_SWEPT_PER_HIT / store->shard_count};
    pool_run(hits >= SHARED_HITS ? store->pool : NULL, store->shard_count, promote_shard,
             &promotion);
    store->counters.promotion_ns += (uint64_t)(now_ns() - start_ns);
    log_pace(store->log);
}
