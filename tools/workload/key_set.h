/* A set of keys with a fixed capacity. */
#ifndef EMBTIER_WORKLOAD_KEY_SET_H
#define EMBTIER_WORKLOAD_KEY_SET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Iterating over the used slots yields the keys in an order unrelated to their insertion. */
struct key_set {
    size_t count;
    size_t slot_count;
    int64_t *keys;
    bool *is_used;
};

/* Returns false if memory runs out. Free the set either way. */
bool key_set_init(struct key_set *set, size_t capacity);
void key_set_free(struct key_set *set);
void key_set_clear(struct key_set *set);

/* Returns whether the key is new. The caller must not exceed the capacity. */
bool key_set_add(struct key_set *set, int64_t key);

#endif
