/* The DRAM tier's memory. */
#ifndef TIERS_DRAM_DRAM_H
#define TIERS_DRAM_DRAM_H

#include "base/error.h"
#include "tiers/dram/geometry.h"

/* Zero is unmapped. */
struct dram {
    uint8_t *memory;
    size_t bytes;
    bool huge;
};

embtier_status dram_map(struct dram *dram, const struct cache_geometry *geometry);
void dram_unmap(struct dram *dram);
/* Fill in what DRAM gives to a stripe's cache. */
void dram_share(const struct dram *dram, const struct cache_geometry *geometry, uint32_t stripe,
                struct arena_memory *memory);

#endif
