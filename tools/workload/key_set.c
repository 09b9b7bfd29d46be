/* Linear probing in a table that is at most half full. */
#include "key_set.h"

#include "zipf.h"

#include <stdlib.h>
#include <string.h>

bool key_set_init(struct key_set *set, size_t capacity)
{
    *set = (struct key_set){.slot_count = 2};
    while (set->slot_count < 2 * capacity) set->slot_count *= 2;
    set->keys = malloc(set->slot_count * sizeof *set->keys);
    set->is_used = calloc(set->slot_count, sizeof *set->is_used);
    return set->keys && set->is_used;
}

void key_set_free(struct key_set *set)
{
    free(set->keys);
    free(set->is_used);
}

void key_set_clear(struct key_set *set)
{
    memset(set->is_used, 0, set->slot_count * sizeof *set->is_used);
    set->count = 0;
}

bool key_set_add(struct key_set *set, int64_t key)
{
    size_t mask = set->slot_count - 1, slot = (size_t)zipf_key((uint64_t)key) & mask;
    for (; set->is_used[slot]; slot = (slot + 1) & mask)
        if (set->keys[slot] == key) return false;
    set->is_used[slot] = true;
    set->keys[slot] = key;
    set->count++;
    return true;
}
