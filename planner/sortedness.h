/* Detects a sorted trace column. Either its numbers only rise or only fall, or its ids come in runs
 * and never recur. The second test covers text ids and any sort order. */
#ifndef EMBTIER_PLANNER_SORTEDNESS_H
#define EMBTIER_PLANNER_SORTEDNESS_H

#include <stdbool.h>
#include <stdint.h>

enum { WATCHED_IDS = 512 };

/* A zeroed struct has seen no ids. */
struct sortedness {
    uint64_t ids, repeats, rises;
    int64_t last;
    /* Each bucket keeps the largest hash that it has seen, so an id tends to stay watched for
     * long. */
    uint64_t watched[WATCHED_IDS];
    uint64_t watches, returns;
};

void sortedness_add(struct sortedness *sortedness, int64_t key);
bool sortedness_holds(const struct sortedness *sortedness);

#endif
