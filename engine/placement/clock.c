/* The clock by which rows age, and the protection of rows that a training step is about to use. */
#include "engine/placement/internal.h"

/* A table that has gone quiet loses its protection after about four cachefuls of other keys. */
enum { PROTECTED_TICKS = 16384 };

/* The next batch is often prefetched before the last is looked up, so the last two are protected.
 */
static void protect_prefetched(struct table_placement *table, size_t key_count, uint64_t tick)
{
    uint64_t waiting = min_u64(table->prefetched_keys, key_count);
    table->prefetch_ticks[0] = waiting ? table->prefetch_ticks[1] : tick;
    table->prefetch_ticks[1] = tick;
    table->prefetched_keys = waiting + key_count;
}

/* One step may look a table up several times. Once the lookups since the last apply have more keys
 * than a step would, no apply is coming, and the protection starts anew. */
static void protect_looked_up(struct table_placement *table, size_t key_count, uint64_t tick)
{
    const struct placement *placement = table->placement;
    uint64_t prefetched = table->prefetched_keys;
    if (prefetched) table->prefetched_keys = prefetched - min_u64(prefetched, key_count);
    uint64_t step_keys = table->max_batch ? table->max_batch
                                          : placement->budget_bytes / 8 /
                                                (table->record_bytes * placement->table_count);
    uint64_t protected_keys = atomic_load_explicit(&table->protected_keys, memory_order_relaxed);
    if (protected_keys == 0 || protected_keys + key_count > step_keys) {
        atomic_store_explicit(&table->protected_tick, tick, memory_order_relaxed);
        protected_keys = 0;
    }
    atomic_store_explicit(&table->protected_keys, protected_keys + key_count, memory_order_relaxed);
}

struct touch placement_begin_call(struct table_placement *table, size_t key_count,
                                  enum call_kind kind)
{
    struct placement *placement = table->placement;
    if (!placement->spills && !placement->promotes) return (struct touch){NO_TICK, 0};
    uint64_t tick =
        (atomic_fetch_add(&placement->clock, key_count) + key_count) >> placement->clock_shift;
    if (kind == CALL_PREFETCH) protect_prefetched(table, key_count, tick);
    if (kind == CALL_LOOKUP) protect_looked_up(table, key_count, tick);
    /* A training step counts as one use: its lookup's, or if it had none, its write's. */
    return (struct touch){tick,
                          kind == CALL_LOOKUP || (kind == CALL_WRITE && !table->protected_keys)};
}

/* Estimates the rows of all stripes from those of one. */
static uint64_t cacheful(const struct placement *placement, const struct arena *arena)
{
    return max_u64(arena->rows, 1) * placement->stripe_count;
}

struct victim_rules victim_rules_for(const struct table_cache *cache)
{
    const struct table_placement *table = cache_table(cache);
    const struct placement *placement = table->placement;
    uint32_t shift = placement->clock_shift;
    uint64_t protected_tick = min_u64(table->protected_keys ? table->protected_tick : NO_TICK,
                                      table->prefetched_keys ? table->prefetch_ticks[0] : NO_TICK);
    uint64_t tick = placement->clock >> shift;
    bool protects =
        protected_tick <= tick &&
        tick - protected_tick < PROTECTED_TICKS + (2 * placement->max_batch_total >> shift);
    return (struct victim_rules){
        .policy = placement->policy,
        .tick = tick,
        .step = *table->step,
        .protected_ticks = protects ? tick - protected_tick + 1 : 0,
        .cacheful_ticks = (uint32_t)max_u64(cacheful(placement, cache->arena) >> shift, 1),
        .clean_only = placement->can_write_back && !placement->can_write_back(table)};
}

/* Looks twice in a cacheful for a moved hot set. It takes two looks in a row to show one, because
 * the hot rows are also overdue for a moment after a scan or a pause. */
static void forget_if_moved(struct table_cache *cache)
{
    const struct placement *placement = cache_table(cache)->placement;
    struct stripe_work *work = cache_work(cache);
    uint64_t now = placement->clock;
    if (now - work->looked_at < cacheful(placement, cache->arena) / 2) return;
    struct victim_rules rules = victim_rules_for(cache);
    bool overdue = cache_hot_rows_are_overdue(cache, &rules);
    if (overdue && work->was_overdue) cache_forget_uses(cache);
    work->looked_at = now;
    work->was_overdue = overdue;
}

void placement_age_if_due(struct table_cache *cache)
{
    struct placement *placement = cache_table(cache)->placement;
    struct arena *arena = cache->arena;
    uint32_t stripe = cache_stripe(cache);
    if (placement->policy->half_life == 0) return;
    forget_if_moved(cache);
    uint64_t period = placement->policy->half_life * cacheful(placement, arena);
    uint64_t now = placement->clock;
    if (now - arena->aged_at < period) return;
    arena->aged_at = now;
    for (size_t t = 0; t < placement->table_count; t++)
        cache_age(&placement->tables[t]->caches[stripe]);
    ghosts_age(arena);
}
