/* Choosing the number of stripes, the page size and the ghost entries for a store's budgets. */
#include "tiers/dram/geometry.h"

#include "base/memory.h"
#include "tiers/dram/types.h"

/* Ghost entries take a 48th of their tier, and a slab takes at most a 24th of a stripe. */
enum { GHOST_SHARE = 48, SLAB_SHARE = 24 };

struct cache_geometry geometry_make(const embtier_store_options *options)
{
    uint64_t dram = options->dram_bytes, pmem = options->pmem_bytes, larger = max_u64(dram, pmem);
    struct cache_geometry geometry = {
        .buffer_bytes = options->path ? clamp(dram / 64, 64 * KIB, 8 * MIB) : 0,
        .persistent = pmem && options->path && options->pmem_kind == EMBTIER_PMEM_LIBPMEM};
    /* Memory is divided only into stripes of 4 MiB or more, over which a batch's keys spread
     * evenly. More than 16 stripes help only with many threads, or to shorten the pause while one
     * stripe's index grows. */
    uint64_t enough = max_u64(16, max_u64(geometry.persistent ? 0 : 2 * (uint64_t)options->threads,
                                          larger / (512 * MIB)));
    geometry.stripe_bits = log2_of(min_u64(larger / (4 * MIB), min_u64(enough, MAX_STRIPES)));
    uint64_t dram_share = dram ? (dram - geometry.buffer_bytes) >> geometry.stripe_bits : 0;
    /* PMEM's first page is its header. */
    uint64_t pmem_share = pmem ? (pmem / PAGE_BYTES - 1) >> geometry.stripe_bits : 0;
    geometry.pmem_stripe_bytes = pmem_share *= PAGE_BYTES;
    uint64_t page = (dram > pmem ? dram_share : pmem_share) / 2048;
    /* A DRAM much smaller than the PMEM must still have pages for many tables. Pages shrink for
     * that by at most a factor of 4, so that their descriptors stay few. */
    if (dram) page = clamp(dram_share / 128, page / 4, page);
    geometry.page_shift = log2_of(clamp(page, PAGE_BYTES, MIB));

    if (options->path && dram <= pmem)
        geometry.pmem_ghosts = (uint32_t)(pmem_share / GHOST_SHARE / sizeof(uint64_t));
    else if (options->path && policy_of(options->policy)->remembers)
        geometry.dram_ghosts = (uint32_t)(dram_share / GHOST_SHARE / sizeof(uint64_t));
    uint64_t page_bytes = UINT64_C(1) << geometry.page_shift;
    geometry.dram_pages = (uint32_t)((dram_share - geometry.dram_ghosts * sizeof(uint64_t)) /
                                     (page_bytes + sizeof(struct page)));
    geometry.pmem_pages = (uint32_t)((pmem_share - geometry.pmem_ghosts * sizeof(uint64_t)) /
                                     (page_bytes + sizeof(uint64_t)));
    geometry.widest_slab = (dram > pmem ? geometry.dram_pages : geometry.pmem_pages) / SLAB_SHARE;
    return geometry;
}
