/* The DRAM that lies under the host cache: one mapping, divided among the stripes. These calls run
 * while a store opens or closes, and need no lock. */
#ifndef TIERS_DRAM_DRAM_H
#define TIERS_DRAM_DRAM_H

#include "base/error.h"
#include "tiers/dram/geometry.h"

/* A zeroed struct has no mapping. */
struct dram {
    uint8_t *memory;
    size_t bytes;
    bool huge; /* Whether the system offers transparent huge pages. */
};

embtier_status dram_map(struct dram *dram, const struct cache_geometry *geometry);
void dram_unmap(struct dram *dram);
/* Points memory at one stripe's DRAM pages, and at its ghost entries if DRAM holds them. */
void dram_share(const struct dram *dram, const struct cache_geometry *geometry, uint32_t stripe,
                struct arena_memory *memory);

#endif
