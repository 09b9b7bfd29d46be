/* Finding the number of a given rank among more than memory holds, in a few passes over them.
 *
 * Each pass samples the numbers in a range, and the next takes the narrow part of it where the
 * sample puts the answer. A billion numbers take three passes. */
#ifndef BASE_SELECTION_H
#define BASE_SELECTION_H

#include "base/error.h"

struct selection {
    __uint128_t low, high; /* Once done, low is the answer. */
    __uint128_t *sample;
    uint64_t rank, capacity;
    uint64_t below, inside; /* In this pass. */
    bool done;
};

/* Look for the number that has rank others below it, among count distinct ones. It needs
 * selection_free even if it fails. */
embtier_status selection_begin(struct selection *selection, uint64_t rank, uint64_t count);
void selection_free(struct selection *selection);

/* Until done: add each number once, in any order, then end the pass. */
void selection_add(struct selection *selection, __uint128_t number);
void selection_end_pass(struct selection *selection);

#endif
