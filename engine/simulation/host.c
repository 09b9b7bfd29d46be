/* A model of DRAM and PMEM: the real cache and placement code, with rows of 8 bytes that nobody
 * reads.
 *
 * It has one stripe, with about as many pages as a real one, so a slab is the same share of it and
 * tables trade memory by the same steps. A page stands for several real ones, or for part of one. A
 * slab has as many pages as a real slab, and touches only as much of them as its short rows need.
 */
#include "engine/simulation/simulation.h"

#include <math.h>
#include <sys/mman.h>

enum { ROW_BYTES = 8, MIN_PAGE_SHIFT = 12, MAX_SLAB_ROWS = 1 << 15, AHEAD = 16 };
/* A small cache has fewer pages than a real stripe, but enough that the last page of each table is
 * a small part of it. */
enum { MAX_PAGES = 4096, MIN_PAGES = 256, MIN_PAGES_PER_TABLE = 32 };

/* How the simulated stripe compares with a real one. */
struct scale {
    struct cache_geometry real;
    double dram_stripes, pmem_stripes; /* The real stripes that each tier stands for. */
    int page_doublings;                /* A page stands for two to this power of real ones. */
};

static uint32_t row_bytes_of(const struct planned_store *store, size_t table)
{
    return definition_row_layout(&store->definitions[table]).row_bytes;
}

static double real_pages(const struct scale *scale)
{
    return scale->dram_stripes * scale->real.dram_pages +
           scale->pmem_stripes * scale->real.pmem_pages;
}

static struct scale choose_scale(const embtier_simulation *simulation,
                                 const struct planned_store *store)
{
    struct scale scale = {.real = geometry_make(&store->options)};
    const struct cache_geometry *real = &scale.real;
    double most_pages = 0, slab_rows = 1;
    for (size_t t = 0; t < store->table_count; t++) {
        struct slab_shape shape = slab_shape(row_bytes_of(store, t), real);
        most_pages += (double)pages_needed(shape, real->page_shift, simulation->tables[t].max_rows,
                                           LOAD_FULL);
        slab_rows = fmax(slab_rows, shape.rows);
    }
    /* A tier is no larger than it needs to be to hold the sample with ease. */
    double stripes = ldexp(1, (int)real->stripe_bits) / (double)simulation->one_in;
    scale.dram_stripes = fmin(stripes, most_pages / fmax(real->dram_pages, 1));
    most_pages -= scale.dram_stripes * real->dram_pages;
    scale.pmem_stripes = fmin(stripes, fmax(most_pages, 0) / fmax(real->pmem_pages, 1));

    double pages = fmax(real_pages(&scale), 0x1p-8);
    double fewest =
        fmin(MIN_PAGES + MIN_PAGES_PER_TABLE * (double)store->table_count, MAX_PAGES / 2.0);
    double stripe_pages = fmin(real->dram_pages + real->pmem_pages, MAX_PAGES / 2.0);
    scale.page_doublings = ilogb(pages / stripe_pages);
    if (scale.page_doublings < 0)
        scale.page_doublings = ilogb(fmin(pages / fmin(fewest, stripe_pages), 1));
    scale.page_doublings = ilogb(fmin(ldexp(1, scale.page_doublings), MAX_SLAB_ROWS / slab_rows));
    return scale;
}

static struct slab_shape shape_at(const struct scale *scale, uint32_t row_bytes)
{
    struct slab_shape real = slab_shape(row_bytes, &scale->real);
    struct slab_shape shape =
        slab_shape(ROW_BYTES, &(struct cache_geometry){.page_shift = MIN_PAGE_SHIFT});
    double rows = ldexp(real.rows, scale->page_doublings);
    shape.rows = (uint32_t)fmax(round(rows), 1);
    shape.pages = (uint32_t)round(real.pages / fmin(rows, 1));
    while (shape.rows > UINT64_C(64) << shape.span_shift) shape.span_shift++;
    return shape;
}

static struct cache_geometry geometry_at(const struct scale *scale,
                                         const struct planned_store *store)
{
    const struct cache_geometry *real = &scale->real;
    double share = real_pages(scale) / (real->dram_pages + real->pmem_pages), pages = 0;
    struct cache_geometry geometry = {
        .page_shift = (uint32_t)fmax((int)real->page_shift + scale->page_doublings, MIN_PAGE_SHIFT),
        .dram_ghosts = (uint32_t)fmax(share * (real->dram_ghosts + real->pmem_ghosts), 1)};
    /* Slabs were rounded to whole rows. The number of pages makes up for that, on average. */
    for (size_t t = 0; t < store->table_count; t++) {
        uint32_t row_bytes = row_bytes_of(store, t);
        double rows = share * (double)pages_hold(slab_shape(row_bytes, real), real->page_shift,
                                                 real->dram_pages + real->pmem_pages, LOAD_FULL);
        pages += (double)pages_needed(shape_at(scale, row_bytes), geometry.page_shift,
                                      (uint64_t)round(rows), LOAD_FULL);
    }
    pages = scale->page_doublings >= 0 ? ldexp(real_pages(scale), -scale->page_doublings)
                                       : pages / (double)store->table_count;
    pages = fmin(fmax(round(pages), 1), NO_PAGE - 1);
    geometry.dram_pages =
        (uint32_t)round(pages * scale->dram_stripes * real->dram_pages / real_pages(scale));
    geometry.pmem_pages = (uint32_t)pages - geometry.dram_pages;
    return geometry;
}

/* Counts each evicted row as written, for the table that it belongs to. */
static embtier_status count_victims(struct table_cache *cache, const uint32_t *slots, size_t count)
{
    (void)slots;
    struct simulated_table *table =
        (struct simulated_table *)((char *)cache - offsetof(struct simulated_table, cache));
    if (table->changed) table->counts->rows_written += count;
    return EMBTIER_OK;
}

embtier_status host_simulation_open(embtier_simulation *simulation,
                                    const struct planned_store *store, bool batches_fit)
{
    const embtier_store_options *options = &store->options;
    struct scale scale = choose_scale(simulation, store);
    struct cache_geometry geometry = geometry_at(&scale, store);
    size_t dram_bytes = (size_t)geometry.dram_pages << geometry.page_shift,
           page_bytes = dram_bytes + ((size_t)geometry.pmem_pages << geometry.page_shift);
    simulation->memory_bytes = page_bytes + geometry.dram_ghosts * sizeof(uint64_t);
    uint8_t *memory = simulation->memory = pages_map(simulation->memory_bytes);
    if (!memory) return fail_memory();
    madvise(memory, page_bytes, MADV_NOHUGEPAGE); /* Most of a wide slab is never touched. */

    struct placement *placement = &simulation->placement;
    *placement = (struct placement){.policy = policy_of(options->policy),
                                    .budget_bytes = (options->dram_bytes + options->pmem_bytes) /
                                                    simulation->one_in,
                                    .spills = true,
                                    .write_back = count_victims,
                                    .evictions = &simulation->evictions};
    embtier_status status = placement_init(placement, &geometry);
    if (status == EMBTIER_OK)
        status = arena_init(&placement->stripes->arena, &geometry,
                            (struct arena_memory){.dram = memory,
                                                  .pmem = memory + dram_bytes,
                                                  .ghosts = (uint64_t *)(memory + page_bytes)});
    for (size_t t = 0; t < store->table_count && status == EMBTIER_OK; t++) {
        struct simulated_table *table = &simulation->tables[t];
        const struct table_definition *definition = &store->definitions[t];
        table->placement = (struct table_placement){
            .placement = placement,
            .caches = &table->cache,
            .step = &table->step,
            .max_batch = batches_fit ? divide_up(definition->max_batch, simulation->one_in) : 0,
            .record_bytes = definition_row_layout(definition).record_bytes};
        table_placement_init(&table->placement, ROW_BYTES, 0);
        placement_add_table(&table->placement);
        table->cache.shape = shape_at(&scale, row_bytes_of(store, t));
    }
    return status;
}

void host_simulation_close(embtier_simulation *simulation)
{
    for (size_t t = 0; t < simulation->table_count; t++)
        table_placement_free(&simulation->tables[t].placement);
    placement_free(&simulation->placement);
    pages_unmap(simulation->memory, simulation->memory_bytes);
}

/* Updates the scores of the cached rows, and leaves the misses in keys. */
static void find_hits(struct simulated_table *table, struct simulated_keys *keys,
                      enum call_kind kind, embtier_simulated *counts)
{
    const struct table_cache *cache = &table->cache;
    bool sets_timestamps = kind == CALL_WRITE && table->placement.placement->policy->reads_steps;
    uint64_t *hashes = keys->hashes;
    size_t misses = 0, pmem_hits = 0;
    _Atomic uint32_t sink;
    table->touch = placement_begin_call(&table->placement, keys->clock_keys, kind);
    for (size_t i = 0; i < keys->count; i++) {
        if (i + AHEAD < keys->count) cache_prefetch(cache, hashes[i + AHEAD]);
        struct entry entry = cache_find(cache, hashes[i]);
        if (entry.slot == NO_SLOT) {
            hashes[misses++] = hashes[i];
            continue;
        }
        score_touch(&entry.bucket->scores[entry.lane], table->touch, &sink);
        pmem_hits += slot_in_pmem(cache, entry.slot);
        if (sets_timestamps)
            cache_head(cache, entry.slot)->timestamp = (table->step + 1) & MAX_TIMESTAMP;
    }
    table->placement.pmem_hits += pmem_hits;
    counts->dram_hits += keys->count - misses - pmem_hits;
    counts->pmem_hits += pmem_hits;
    counts->misses += misses;
    keys->count = misses;
}

/* Needs the stripe exclusively. Frees slots for the misses, as cache_reserve does. */
static embtier_status reserve(struct simulated_table *table, size_t misses, bool writes,
                              size_t *slots_out)
{
    struct table_placement *placement = &table->placement;
    /* A real write pins its hits. Here, protecting them while slots are freed has that effect. */
    if (writes && !placement->protected_keys) placement->protected_tick = table->touch.tick;
    uint64_t protected_keys = atomic_fetch_add(&placement->protected_keys, 1);
    embtier_status status = cache_reserve(&table->cache, misses, true, slots_out);
    placement->protected_keys = protected_keys;
    return status;
}

/* Needs the stripe exclusively. Caches as many of the misses as there is room for. A write sends
 * the others to the log. */
static embtier_status admit(struct simulated_table *table, const struct simulated_keys *misses,
                            bool writes)
{
    struct table_cache *cache = &table->cache;
    struct touch touch = table->touch;
    const uint64_t *hashes = misses->hashes;
    size_t free_slots = 0;
    embtier_status status = reserve(table, misses->count, writes, &free_slots);
    if (writes) touch.uses = 1;
    for (size_t i = 0; i < free_slots; i++) {
        if (i + AHEAD < free_slots) ghost_prefetch(cache->arena, hashes[i + AHEAD]);
        if (cache_find(cache, hashes[i]).slot != NO_SLOT) continue;
        uint32_t slot = cache_alloc_slot(cache);
        cache_insert(cache, slot, hashes[i], touch);
        if (writes) cache_head(cache, slot)->timestamp = (table->step + 1) & MAX_TIMESTAMP;
    }
    if (writes) table->counts->rows_written += misses->count - free_slots;
    return status;
}

/* As in a store, all tables find their hits, and then each caches its misses. */
static embtier_status simulate(embtier_simulation *simulation, enum call_kind kind, bool puts)
{
    struct simulated_table *tables = simulation->tables, *end = tables + simulation->table_count;
    const struct arena *arena = &simulation->placement.stripes->arena;
    embtier_status status = EMBTIER_OK;
    for (struct simulated_table *table = tables; table < end; table++) {
        struct simulated_keys *keys = puts ? &table->evicted : &table->keys;
        if (keys->count == 0 && keys->clock_keys == 0) continue;
        find_hits(table, keys, kind, puts ? &(embtier_simulated){0} : table->counts);
        table->changed |= kind == CALL_WRITE;
    }
    rwlock_lock_exclusive(&simulation->placement.stripes->lock);
    for (struct simulated_table *table = tables; table < end && status == EMBTIER_OK; table++) {
        const struct simulated_keys *misses = puts ? &table->evicted : &table->keys;
        if (misses->count) status = admit(table, misses, kind == CALL_WRITE);
    }
    rwlock_unlock(&simulation->placement.stripes->lock);
    for (struct simulated_table *table = tables; table < end; table++) {
        uint64_t promotions = arena->promotions;
        placement_promote(&table->placement);
        table->counts->promotions += arena->promotions - promotions;
    }
    return status;
}

embtier_status host_simulate(embtier_simulation *simulation, enum call_kind kind)
{
    return simulate(simulation, kind, false);
}

embtier_status host_simulate_puts(embtier_simulation *simulation)
{
    return simulate(simulation, CALL_WRITE, true);
}
