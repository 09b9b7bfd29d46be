/* The interface that tierbench compare drives. A side is embtier, or a peer: another store, whose
 * adapter is a loadable module. Each call returns NULL, or an error message that is valid until the
 * next call. */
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

enum side_work { SIDE_LOOKUP, SIDE_TRAIN, SIDE_LOAD, SIDE_PACKED_LOOKUP, SIDE_TEXT_LOOKUP };

struct side_options {
    enum side_work work;
    uint64_t keys;
    uint32_t dim;
    uint32_t batch; /* The maximum number of keys in a call. */
    uint32_t threads;
    uint32_t clients;    /* Connections, if the side is a server. */
    const char *dir;     /* The side's own directory, or NULL to keep all in memory. */
    uint64_t cache_rows; /* The rows that embtier's cache must hold. */
    uint64_t ram_bytes;  /* A peer's total budget for caches, buffers and indexes. */
};

struct side_batch {
    const int64_t *keys;
    const uint64_t *numbers; /* Each key's row number, which only the gather and mmap may use. */
    size_t count;
};

struct side_counters {
    uint64_t ram_bytes;
    uint64_t disk_bytes;
    uint64_t reads; /* Requests to the disk for lookups and applies. */
    uint64_t rows_read;
    uint64_t bytes_read;
    uint64_t compactions; /* Counts only compactions that reached the bulk of the data. */
};

/* Only open, put, lookup and close are required. The other entries may be NULL. */
struct side_ops {
    /* Sets self_out even if it fails, unless there is nothing to close. */
    const char *(*open)(const struct side_options *options, void **self_out);
    const char *(*put)(void *self, const struct side_batch *batch, const float *rows);
    /* Makes all earlier puts durable. */
    const char *(*flush)(void *self);
    /* Switches from loading to the configuration that is best for lookups and training on that many
     * threads. Caches start cold, except that a peer keeps its cache on later calls. */
    const char *(*reopen)(void *self, uint32_t threads);
    const char *(*lookup)(void *self, const struct side_batch *batch, float *rows_out);
    /* Runs a lookup, and then one step of Adagrad. */
    const char *(*train)(void *self, const struct side_batch *batch, const float *gradients,
                         float *rows_out);
    /* Waits for background work to end. idle_s_out receives how long ago it ended. */
    const char *(*wait_idle)(void *self, double *idle_s_out);
    /* Empties a cache that has no budget. It is called before each turn, and is not timed. */
    const char *(*drop_cache)(void *self);
    /* Switches to a numbered setting and returns its description, or NULL past the last setting. */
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
