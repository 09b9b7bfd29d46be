/* Selecting the k-th smallest of more numbers than fit in memory, in a few passes over them. A
 * selection owns a bounded sample, and serves one thread.
 *
 * Each pass samples the numbers within a range, and the next pass narrows that range to where the
 * sample puts the answer. A billion numbers take three passes. */
#ifndef BASE_SELECTION_H
#define BASE_SELECTION_H

#include "base/error.h"

struct selection {
    __uint128_t low, high; /* The inclusive range of this pass. Once done, low is the answer. */
    __uint128_t *sample;
    uint64_t rank, capacity;
    uint64_t below, inside; /* The numbers that this pass has seen below the range, and in it. */
    bool done;
};

/* Starts a search for the number that has rank others below it, among count distinct numbers. Call
 * selection_free even if this fails. */
embtier_status selection_begin(struct selection *selection, uint64_t rank, uint64_t count);
void selection_free(struct selection *selection);

/* Until selection->done, add every number once, in any order, and then end the pass. */
void selection_add(struct selection *selection, __uint128_t number);
void selection_end_pass(struct selection *selection);

#endif
