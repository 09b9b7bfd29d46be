/* The workload of compare and costs: keys, rows and gradients, made ahead of any timing.
 * Rows are numbered in the order of loading, which has nothing to do with how hot they are. */
#ifndef EMBTIER_BENCH_COMPARE_WORK_H
#define EMBTIER_BENCH_COMPARE_WORK_H

#include "bench/peers/side.h"

struct work_shape {
    uint64_t keys, dim, batch;
    double zipf;
};

struct work {
    struct work_shape shape;
    uint64_t draws;
    size_t id_count, id_capacity; /* The ids that were last drawn or listed. */
    int64_t *keys;
    uint64_t *numbers;
    /* Each holds a batch of rows. */
    float *pattern, *gradients, *zeros, *staged, *out[2];
};

/* Gives false if memory is short. work_free is safe either way. */
bool work_init(struct work *work, struct work_shape shape);
void work_free(struct work *work);

/* A permutation of the numbers below count, so that hot rows are not neighbours in a log. */
uint64_t work_scatter(uint64_t rank, uint64_t count);

/* Draw ids that no earlier draw decides. An exponent of 0 is uniform. */
bool work_draw(struct work *work, size_t id_count, double exponent);

/* List every id once, in the order of loading. */
bool work_list(struct work *work);

size_t work_batch_count(const struct work *work);
struct side_batch work_batch(const struct work *work, size_t index);

/* A batch's rows as they were loaded, valid until the next call of either. The second is for the
 * batches of work_list, and is cheap enough to call while timing. */
const float *work_rows(struct work *work, const struct side_batch *batch);
const float *work_listed_rows(struct work *work, size_t index);

/* Sorts the values. A share of 0.5 gives the median. */
double quantile(double *values, size_t count, double share);

/* Set the bit of each name in a list such as "a,b", or exit with a usage error. NULL names all. */
unsigned pick_names(const char *flag, const char *list, const char *const *names);

#endif
