/* Handing a table's notes from an apply to a lookup, and back. */
#include "engine/core/last_lookup.h"

#include <stdlib.h>

/* While the notes are UNUSED or WRITTEN, only the table's writer touches them. */
enum { UNUSED, INVITED, WRITTEN };

enum {
    MIN_KEYS = 16,      /* Fewer keys save less than the notes cost. */
    MAX_KEYS = 1 << 18, /* Bounds the memory that a table keeps between calls. */
    PAUSE_APPLIES = 4   /* Spares most of the cost where the applies do not repeat the lookups. */
};

static bool change_state(struct last_lookup *last, uintptr_t from, uintptr_t to)
{
    /* The load keeps lookups that are not invited from writing to a line that all of them read. */
    return last->state == from && atomic_compare_exchange_strong(&last->state, &from, to);
}

struct notes last_lookup_begin(struct last_lookup *last, const struct placement *placement,
                               size_t count, const void *token)
{
    if (!change_state(last, INVITED, (uintptr_t)token)) return (struct notes){0};
    if (count > last->capacity) {
        last->state = UNUSED;
        return (struct notes){0};
    }
    last->count = count;
    for (uint32_t s = 0; s < placement->stripe_count; s++)
        last->departures[s] = placement->stripes[s].arena.departures;
    return last->notes;
}

void last_lookup_end(struct last_lookup *last, const void *token, bool complete)
{
    change_state(last, (uintptr_t)token, complete ? WRITTEN : INVITED);
}

const struct last_lookup *last_lookup_for(struct last_lookup *last, size_t count,
                                          uint64_t last_hash)
{
    if (last->state != WRITTEN) return NULL;
    if (last->count == count && last->notes.hashes[count - 1] == last_hash) return last;
    last->pause = PAUSE_APPLIES;
    return NULL;
}

void last_lookup_invite(struct last_lookup *last, size_t count)
{
    change_state(last, INVITED, UNUSED);
    uintptr_t state = last->state;
    if (state != UNUSED && state != WRITTEN) return;
    if (count > last->capacity && count <= MAX_KEYS) {
        size_t capacity = count + count / 4; /* Batches of bags differ in size. */
        last_lookup_free(last);
        last->notes.hashes = malloc(capacity * (sizeof(uint64_t) + sizeof(uint32_t)));
        last->notes.slots = last->notes.hashes ? (uint32_t *)(last->notes.hashes + capacity) : NULL;
        last->capacity = last->notes.hashes ? capacity : 0;
    }
    last->pause -= last->pause > 0;
    last->state =
        last->pause == 0 && count >= MIN_KEYS && count <= last->capacity ? INVITED : UNUSED;
}

void last_lookup_free(struct last_lookup *last)
{
    free(last->notes.hashes);
}
