/* A placement's stripes, and its list of tables. */
#include "engine/placement/placement.h"

#include <stdlib.h>

embtier_status placement_init(struct placement *placement, const struct cache_geometry *geometry)
{
    placement->promotes = geometry->dram_pages && geometry->pmem_pages;
    placement->clock_shift = log2_of(placement->budget_bytes / MIB);
    placement->stripes = calloc((size_t)1 << geometry->stripe_bits, sizeof *placement->stripes);
    placement->tables = calloc(EMBTIER_MAX_TABLES, sizeof(struct table_placement *));
    if (!placement->stripes || !placement->tables) return fail_memory();
    placement->stripe_count = 1U << geometry->stripe_bits;
    for (uint32_t s = 0; s < placement->stripe_count; s++)
        rwlock_init(&placement->stripes[s].lock, STRIPE_LOCK);
    return EMBTIER_OK;
}

void placement_free(struct placement *placement)
{
    for (uint32_t s = 0; s < placement->stripe_count; s++) arena_free(&placement->stripes[s].arena);
    free(placement->stripes);
    free(placement->tables);
}

void table_placement_init(struct table_placement *table, uint32_t row_bytes, uint64_t tag)
{
    for (uint32_t s = 0; s < table->placement->stripe_count; s++)
        cache_init(&table->caches[s], &table->placement->stripes[s].arena, row_bytes, table, tag);
}

void table_placement_free(struct table_placement *table)
{
    for (uint32_t s = 0; table->placement && s < table->placement->stripe_count; s++)
        free(table->caches[s].own_index_pages);
}

void placement_add_table(struct table_placement *table)
{
    struct placement *placement = table->placement;
    placement->tables[placement->table_count++] = table;
    placement->max_batch_total += table->max_batch;
}

void placement_remove_table(struct table_placement *table)
{
    struct placement *placement = table->placement;
    size_t kept = 0;
    for (size_t t = 0; t < placement->table_count; t++)
        if (placement->tables[t] != table) placement->tables[kept++] = placement->tables[t];
    if (kept < placement->table_count) placement->max_batch_total -= table->max_batch;
    placement->table_count = kept;
    for (uint32_t s = 0; s < placement->stripe_count; s++) cache_clear(&table->caches[s]);
}
