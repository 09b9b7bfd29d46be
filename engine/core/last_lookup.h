/* Where a training step's lookup found its rows, so that the step's apply need not probe the index
 * for them again. It changes speed, never a result.
 *
 * An apply invites the table's next lookup to leave notes, so a table that is only read pays
 * nothing. The apply trusts a note only if it has the hash of the key at that position, and no row
 * has left a slot in that stripe since the lookup began.
 *
 * Its state hands it from one call to the next, and no call waits for it. All calls need
 * CATALOG_LOCK, and those for an apply need the table locked for writing. */
#ifndef ENGINE_CORE_LAST_LOOKUP_H
#define ENGINE_CORE_LAST_LOOKUP_H

#include "engine/placement/placement.h"

/* The hash and the slot of the key at each position. A miss has NO_SLOT. */
struct notes {
    uint64_t *hashes;
    uint32_t *slots;
};

/* A zeroed struct invites no lookup. */
struct last_lookup {
    /* One of the constants in last_lookup.c, or the token of the lookup that is writing. */
    _Atomic uintptr_t state;
    struct notes notes;
    size_t count, capacity;
    uint64_t departures[MAX_STRIPES]; /* Each arena's, as the lookup began. */
    uint32_t pause;                   /* The applies that will pass before the next invitation. */
};

/* Returns the arrays that a lookup of count keys must fill, or NULLs if it is not invited. token is
 * an address that no other running call uses. */
struct notes last_lookup_begin(struct last_lookup *last, const struct placement *placement,
                               size_t count, const void *token);
/* Publishes the notes if they are complete. It does nothing unless that token began them. */
void last_lookup_end(struct last_lookup *last, const void *token, bool complete);

/* Returns the notes for an apply of count keys, at least one, whose last has that hash. Returns
 * NULL if there are none, or they are for other keys. They are valid until last_lookup_invite. */
const struct last_lookup *last_lookup_for(struct last_lookup *last, size_t count,
                                          uint64_t last_hash);
/* Ends an apply of count keys. If memory is short, the next lookup just leaves no notes. */
void last_lookup_invite(struct last_lookup *last, size_t count);

void last_lookup_free(struct last_lookup *last);

#endif
