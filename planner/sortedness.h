/* Tells whether a column is sorted: its numbers only rise or only fall; or its ids repeat in a row,
 * and once left never return, which holds for text and for any order of sorting. */
#ifndef EMBTIER_PLANNER_SORTEDNESS_H
#define EMBTIER_PLANNER_SORTEDNESS_H

#include <stdbool.h>
#include <stdint.h>

enum { WATCHED_IDS = 512 };

/* Zero is empty. */
struct sortedness {
    uint64_t ids, repeats, rises;
    int64_t last;
    /* Each place keeps the largest hash that it has met, so a watched id is watched for long. */
    uint64_t watched[WATCHED_IDS];
    uint64_t watches, returns;
};

void sortedness_add(struct sortedness *sortedness, int64_t key);
bool sortedness_holds(const struct sortedness *sortedness);

#endif
