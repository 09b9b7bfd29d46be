/* The workload of compare and costs: keys, rows and gradients, made ahead of any timing.
 * Rows are numbered in the order of loading, which has nothing to do with how hot they are. */
#ifndef EMBTIER_BENCH_COMPARE_WORK_H
#define EMBTIER_BENCH_COMPARE_WORK_H

#include "bench/peers/side.h"

struct work_shape {
    uint64_t keys, dim, batch;
    double zipf;
    bool dense; /* A row's key is its number. */
};

struct work {
    struct work_shape shape;
    uint64_t draws;
    size_t id_count, id_capacity; /* The ids that were last drawn or listed. */
    int64_t *keys;
    uint64_t *numbers;
    /* Each of these buffers holds one batch of rows. */
    float *pattern, *gradients, *zeros, *staged, *out[2];
};

/* Returns false if memory runs out. Call work_free either way. */
bool work_init(struct work *work, struct work_shape shape);
void work_free(struct work *work);

/* Permutes the numbers below count, so that hot rows are not adjacent in a log. */
uint64_t work_scatter(uint64_t rank, uint64_t count);

/* Draws Zipf ids with a new seed, so that they are independent of earlier draws. An exponent of 0
 * is uniform. */
bool work_draw(struct work *work, size_t id_count, double exponent);

/* Lists every id once, in load order. */
bool work_list(struct work *work);

size_t work_batch_count(const struct work *work);
struct side_batch work_batch(const struct work *work, size_t index);

/* Both functions return a batch's rows as they were loaded, valid until the next call of either.
 * work_listed_rows serves only the batches of work_list, and is cheap enough to call while
 * timing. */
const float *work_rows(struct work *work, const struct side_batch *batch);
const float *work_listed_rows(struct work *work, size_t index);

/* Sorts the values in place and returns a quantile. A share of 0.5 is the median. */
double quantile(double *values, size_t count, double share);

/* Parses a list such as "a,b" into a mask with bit i set for names[i]. A NULL list selects all.
 * Exits on a usage error. */
unsigned pick_names(const char *flag, const char *list, const char *const *names);

#endif
