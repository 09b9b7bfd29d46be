/* The host cache's DRAM mapping. It holds every stripe's pages, then every stripe's ghost
 * entries. */
#include "tiers/dram/dram.h"

#include "base/memory.h"

static size_t page_bytes(const struct cache_geometry *geometry, uint32_t stripes)
{
    return (size_t)stripes * geometry->dram_pages << geometry->page_shift;
}

embtier_status dram_map(struct dram *dram, const struct cache_geometry *geometry)
{
    uint32_t stripes = 1U << geometry->stripe_bits;
    dram->bytes =
        page_bytes(geometry, stripes) + sizeof(uint64_t) * stripes * geometry->dram_ghosts;
    dram->huge = pages_can_be_huge();
    if (dram->bytes == 0 || (dram->memory = pages_map(dram->bytes))) return EMBTIER_OK;
    return fail(EMBTIER_NO_MEMORY, "the system refuses %s of memory; lower dram",
                size_text(dram->bytes).text);
}

void dram_unmap(struct dram *dram)
{
    pages_unmap(dram->memory, dram->bytes);
}

void dram_share(const struct dram *dram, const struct cache_geometry *geometry, uint32_t stripe,
                struct arena_memory *memory)
{
    if (geometry->dram_pages) memory->dram = dram->memory + page_bytes(geometry, stripe);
    if (geometry->dram_ghosts)
        memory->ghosts =
            (uint64_t *)(dram->memory + page_bytes(geometry, 1U << geometry->stripe_bits)) +
            (size_t)stripe * geometry->dram_ghosts;
}
