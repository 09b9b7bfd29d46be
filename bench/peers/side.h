/* What tierbench compare asks of each side: embtier, or a rival's adapter in a module of its own.
 * A call returns NULL, or a message that is valid until the next call. */
#ifndef EMBTIER_BENCH_PEERS_SIDE_H
#define EMBTIER_BENCH_PEERS_SIDE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Adagrad's settings, on every side. */
#define SIDE_LR 0.05F
#define SIDE_EPS 1e-10F

enum side_work { SIDE_LOOKUP, SIDE_TRAIN, SIDE_LOAD, SIDE_PACKED_LOOKUP };

struct side_options {
    enum side_work work;
    uint64_t keys;
    uint32_t dim;
    uint32_t batch; /* No call has more keys. */
    uint32_t threads;
    uint32_t clients;    /* Of a server. */
    const char *dir;     /* The side's own directory, or NULL to keep all in memory. */
    uint64_t cache_rows; /* embtier's cache. */
    uint64_t ram_bytes;  /* A rival's caches, buffers and indexes together. */
};

struct side_batch {
    const int64_t *keys;
    const uint64_t *numbers; /* Each key's row number, which only the gather may use. */
    size_t count;
};

struct side_counters {
    uint64_t ram_bytes;
    uint64_t disk_bytes;
    uint64_t reads; /* Requests to the disk for lookups and applies. */
    uint64_t rows_read;
    uint64_t bytes_read;
    uint64_t compactions; /* Those that dropped dead rows from the bulk of the data. */
};

/* Any entry but open, put, lookup and close may be NULL. */
struct side_ops {
    /* Sets self_out even if it fails, unless there is nothing to close. */
    const char *(*open)(const struct side_options *options, void **self_out);
    const char *(*put)(void *self, const struct side_batch *batch, const float *rows);
    /* Make all that was put durable. */
    const char *(*flush)(void *self);
    /* Take the shape that serves lookups and training best, on so many threads. Caches start cold,
     * but a rival keeps its own through a later call. */
    const char *(*reopen)(void *self, uint32_t threads);
    const char *(*lookup)(void *self, const struct side_batch *batch, float *rows_out);
    /* A lookup, then one step of Adagrad. */
    const char *(*train)(void *self, const struct side_batch *batch, const float *gradients,
                         float *rows_out);
    /* Wait for background work to end. idle_s_out gets how long ago it did. */
    const char *(*wait_idle)(void *self, double *idle_s_out);
    /* Switch to a numbered setting and describe it, or return NULL past the last. */
    const char *(*choose)(void *self, unsigned setting);
    void (*count)(void *self, struct side_counters *counters_out);
    void (*close)(void *self);
};

/* The one symbol that a module exports. */
extern const struct side_ops tierbench_peer;

#ifdef __cplusplus
}
#endif
#endif
