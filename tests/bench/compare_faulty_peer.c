/* A peer that never learns from its gradients and, if FLIP_A_BIT is set, gets one bit wrong. */
#include "bench/peers/side.h"

#include <stdlib.h>
#include <string.h>

static size_t dim;

static const char *open_rows(const struct side_options *options, void **self_out)
{
    dim = options->dim;
    *self_out = calloc(options->keys * dim, sizeof(float));
    return *self_out ? NULL : "out of memory";
}

static const char *put(void *self, const struct side_batch *batch, const float *rows)
{
    for (size_t i = 0; i < batch->count; i++)
        memcpy((float *)self + batch->numbers[i] * dim, rows + i * dim, dim * sizeof(float));
    return NULL;
}

static const char *lookup(void *self, const struct side_batch *batch, float *rows_out)
{
    for (size_t i = 0; i < batch->count; i++)
        memcpy(rows_out + i * dim, (float *)self + batch->numbers[i] * dim, dim * sizeof(float));
    if (getenv("FLIP_A_BIT")) *(unsigned char *)&rows_out[batch->count * dim - 1] ^= 1;
    return NULL;
}

static const char *train(void *self, const struct side_batch *batch, const float *gradients,
                         float *rows_out)
{
    (void)gradients;
    return lookup(self, batch, rows_out);
}

const struct side_ops tierbench_peer = {
    .open = open_rows, .put = put, .lookup = lookup, .train = train, .close = free};
