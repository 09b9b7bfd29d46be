/* Ghost entries: the use counts of evicted rows, so that a row which keeps returning builds up
 * enough uses to stay.
 *
 * A bucket is one word that holds a queue of five entries, with the newest in the low bits. Each
 * entry is an 8-bit fingerprint of the hash, above 4 bits of uses. */
#include <string.h>

#include "tiers/dram/internal.h"

enum { ENTRY_BITS = 12, USE_BITS = 4, MAX_GHOST_USES = 15 };
#define BUCKET_MASK ((UINT64_C(1) << 5 * ENTRY_BITS) - 1)

static uint64_t fingerprint_of(uint64_t hash)
{
    return hash >> 32 & 0xFF;
}

void ghosts_clear(struct arena *arena)
{
    if (arena->ghost_buckets)
        memset(arena->memory.ghosts, 0, arena->ghost_buckets * sizeof(uint64_t));
}

void ghost_add(struct arena *arena, uint64_t hash, uint32_t uses)
{
    /* The buckets are first touched here, so a store that never evicts does not pay for them. */
    if (arena->ghost_buckets == 0) {
        arena->ghost_buckets = arena->geometry.dram_ghosts + arena->geometry.pmem_ghosts;
        ghosts_clear(arena);
    }
    if (uses == 0) return;
    uint64_t *bucket = ghost_bucket(arena, hash);
    *bucket = (*bucket << ENTRY_BITS & BUCKET_MASK) | fingerprint_of(hash) << USE_BITS |
              min_u64(uses, MAX_GHOST_USES);
}

uint32_t ghost_remove(struct arena *arena, uint64_t hash)
{
    if (arena->ghost_buckets == 0) return 0;
    uint64_t *bucket = ghost_bucket(arena, hash);
    for (unsigned shift = 0; shift + ENTRY_BITS <= 64; shift += ENTRY_BITS) {
        uint32_t entry = *bucket >> shift & ((1U << ENTRY_BITS) - 1);
        if (entry >> USE_BITS != fingerprint_of(hash)) continue;
        uint64_t newer = (UINT64_C(1) << shift) - 1;
        *bucket = (*bucket & newer) | (*bucket >> ENTRY_BITS & ~newer);
        return entry & MAX_GHOST_USES;
    }
    return 0;
}

void ghosts_age(struct arena *arena)
{
    const uint64_t uses = UINT64_C(0x00F00F00F00F00F), kept = uses & uses >> 1;
    for (uint32_t i = 0; i < arena->ghost_buckets; i++) {
        uint64_t *bucket = &arena->memory.ghosts[i];
        *bucket = (*bucket & ~uses) | (*bucket >> 1 & kept);
    }
}
