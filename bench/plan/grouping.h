/* Tells whether a column is sorted: its ids repeat in a row, and once left they never return. That
 * holds for any order of sorting, of numbers or of text, so no two ids need comparing. */
#ifndef EMBTIER_BENCH_PLAN_GROUPING_H
#define EMBTIER_BENCH_PLAN_GROUPING_H

#include <stdbool.h>
#include <stdint.h>

enum { WATCHED_IDS = 512 };

/* Zero is empty. */
struct grouping {
    uint64_t ids, repeats;
    int64_t last;
    /* Each place keeps the largest hash that it has met, so a watched id is watched for long. */
    uint64_t watched[WATCHED_IDS];
    uint64_t watches, returns;
};

void grouping_add(struct grouping *grouping, int64_t key);
bool grouping_is_sorted(const struct grouping *grouping);

#endif
