/* The DRAM tier's memory: every shard's units, then every shard's ghosts. */
#include "tiers/dram/dram.h"

#include "base/memory.h"

static size_t unit_bytes(const struct plan *plan, uint32_t shards)
{
    return (size_t)shards * plan->dram_units << plan->unit_shift;
}

embtier_status dram_map(struct dram *dram, const struct plan *plan)
{
    uint32_t shards = 1U << plan->shard_bits;
    dram->bytes = unit_bytes(plan, shards) + sizeof(uint64_t) * shards * plan->dram_ghosts;
    dram->huge = pages_can_be_huge();
    if (dram->bytes == 0 || (dram->memory = pages_map(dram->bytes))) return EMBTIER_OK;
    return fail(EMBTIER_NO_MEMORY, "the system refuses %s of memory; lower dram",
                size_text(dram->bytes).text);
}

void dram_unmap(struct dram *dram)
{
    pages_unmap(dram->memory, dram->bytes);
}

void dram_share(const struct dram *dram, const struct plan *plan, uint32_t shard,
                struct cache_memory *memory)
{
    if (plan->dram_units) memory->dram = dram->memory + unit_bytes(plan, shard);
    if (plan->dram_ghosts)
        memory->ghosts = (uint64_t *)(dram->memory + unit_bytes(plan, 1U << plan->shard_bits)) +
                         (size_t)shard * plan->dram_ghosts;
}
