/* Selecting the k-th smallest number by repeated reservoir sampling. */
#include "base/selection.h"

#include <stdlib.h>

#include "base/bits.h"

/* The margin is five standard deviations of a sampled rank. A range that misses the answer only
 * costs more passes. */
enum { SAMPLE_NUMBERS = 1 << 17, MARGIN = 900 };
#define HIGHEST (~(__uint128_t)0)

embtier_status selection_begin(struct selection *selection, uint64_t rank, uint64_t count)
{
    *selection = (struct selection){
        .high = HIGHEST, .rank = rank, .capacity = min_u64(count, SAMPLE_NUMBERS)};
    selection->sample = malloc(selection->capacity * sizeof *selection->sample);
    return selection->sample ? EMBTIER_OK : fail_memory();
}

void selection_free(struct selection *selection)
{
    free(selection->sample);
}

void selection_add(struct selection *selection, __uint128_t number)
{
    selection->below += number < selection->low;
    if (number < selection->low || number > selection->high) return;
    uint64_t position = selection->inside++;
    if (position >= selection->capacity)
        position = (uint64_t)((__uint128_t)mix(position) * (position + 1) >> 64);
    if (position < selection->capacity) selection->sample[position] = number;
}

static int compare(const void *left, const void *right)
{
    __uint128_t a = *(const __uint128_t *)left, b = *(const __uint128_t *)right;
    return (a > b) - (a < b);
}

/* Narrows the range around the answer, or finishes if the sample holds every number in the
 * range. */
static void narrow(struct selection *selection, uint64_t rank_inside)
{
    uint64_t sampled = min_u64(selection->inside, selection->capacity);
    uint64_t position = (uint64_t)((__uint128_t)rank_inside * sampled / selection->inside);
    qsort(selection->sample, sampled, sizeof *selection->sample, compare);
    selection->done = sampled == selection->inside;
    if (selection->done || position > MARGIN)
        selection->low = selection->sample[selection->done ? position : position - MARGIN];
    if (position + MARGIN < sampled) selection->high = selection->sample[position + MARGIN];
}

void selection_end_pass(struct selection *selection)
{
    if (selection->rank < selection->below) {
        selection->high = selection->low - 1;
        selection->low = 0;
    } else if (selection->rank - selection->below < selection->inside) {
        narrow(selection, selection->rank - selection->below);
    } else {
        /* The answer is above the range. If no number is, the rank exceeds them all: the answer is
         * HIGHEST. */
        selection->done = selection->high == HIGHEST;
        selection->low = selection->done ? HIGHEST : selection->high + 1;
        selection->high = HIGHEST;
    }
    selection->below = selection->inside = 0;
}
