/* A set of keys with a fixed capacity. */
#ifndef EMBTIER_WORKLOAD_KEY_SET_H
#define EMBTIER_WORKLOAD_KEY_SET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Walking the used slots gives the keys in an order unrelated to that of their arrival. */
struct key_set {
    size_t count;
    size_t slot_count;
    int64_t *keys;
    bool *is_used;
};

/* Gives false if memory is short. Free the set either way. */
bool key_set_init(struct key_set *set, size_t capacity);
void key_set_free(struct key_set *set);
void key_set_clear(struct key_set *set);

/* Gives whether the key is new. The caller keeps count within the capacity. */
bool key_set_add(struct key_set *set, int64_t key);

#endif
