/* How a store's budgets are cut into the log's buffers and each shard's cache. */
#include "tiers/dram/cache.h"

enum { GHOST_SHARE = 48, SLAB_SHARE = 24 };

struct plan plan_make(const embtier_store_options *options)
{
    uint64_t dram = options->dram_bytes, pmem = options->pmem_bytes, larger = most(dram, pmem);
    struct plan plan = {.buffer_bytes = options->path ? clamp(dram / 64, 64 * KIB, 8 * MIB) : 0,
                        .sealed =
                            pmem && options->path && options->pmem_kind == EMBTIER_PMEM_LIBPMEM};
    /* A shard of 4 MiB takes its share of a batch evenly. Past 16 shards, more only pay for many
     * threads, or to keep short the pause while one's index grows. */
    uint64_t enough =
        most(16, most(plan.sealed ? 0 : 2 * (uint64_t)options->threads, larger / (512 * MIB)));
    plan.shard_bits = log2_of(least(larger / (4 * MIB), least(enough, MAX_SHARDS)));
    uint64_t dram_share = dram ? (dram - plan.buffer_bytes) >> plan.shard_bits : 0;
    /* PMEM's first page is its header. */
    uint64_t pmem_share = pmem ? (pmem / PAGE_BYTES - 1) >> plan.shard_bits : 0;
    plan.pmem_shard_bytes = pmem_share *= PAGE_BYTES;
    uint64_t unit = (dram > pmem ? dram_share : pmem_share) / 2048;
    /* A small DRAM still needs units for many tables, as far as their descriptors stay few. */
    if (dram) unit = clamp(dram_share / 128, unit / 4, unit);
    plan.unit_shift = log2_of(clamp(unit, PAGE_BYTES, MIB));

    if (options->path && dram <= pmem)
        plan.pmem_ghosts = (uint32_t)(pmem_share / GHOST_SHARE / sizeof(uint64_t));
    else if (options->path && policy_of(options->policy)->remembers)
        plan.dram_ghosts = (uint32_t)(dram_share / GHOST_SHARE / sizeof(uint64_t));
    uint64_t unit_bytes = UINT64_C(1) << plan.unit_shift;
    plan.dram_units = (uint32_t)((dram_share - plan.dram_ghosts * sizeof(uint64_t)) /
                                 (unit_bytes + sizeof(struct unit)));
    plan.pmem_units = (uint32_t)((pmem_share - plan.pmem_ghosts * sizeof(uint64_t)) /
                                 (unit_bytes + sizeof(uint64_t)));
    plan.widest_slab = (dram > pmem ? plan.dram_units : plan.pmem_units) / SLAB_SHARE;
    return plan;
}
