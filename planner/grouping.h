/* Tells whether a column is sorted: its numbers only rise or only fall; or its ids repeat in a row,
 * and once left never return, which holds for text and for any order of sorting. */
#ifndef EMBTIER_BENCH_PLAN_GROUPING_H
#define EMBTIER_BENCH_PLAN_GROUPING_H

#include <stdbool.h>
#include <stdint.h>

enum { WATCHED_IDS = 512 };

/* Zero is empty. */
struct grouping {
    uint64_t ids, repeats, rises;
    int64_t last;
    /* Each place keeps the largest hash that it has met, so a watched id is watched for long. */
    uint64_t watched[WATCHED_IDS];
    uint64_t watches, returns;
};

void grouping_add(struct grouping *grouping, int64_t key);
bool grouping_is_sorted(const struct grouping *grouping);

#endif
