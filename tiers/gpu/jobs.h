/* What lies in device memory, and the arguments of each kernel. Both C and CUDA read this.
 *
 * A table's cache is sets of GPU_WAYS slots. A slot has a tag of one byte, so that a probe reads
 * one sector for a whole set, then a head and a row. Tag 0 marks an empty slot, so no key is
 * special.
 *
 * A call gives each of its keys a place: a slot; or, for a row that is not cached, the slots' count
 * plus its number among the call's distinct misses, whose rows lie in a scratch area. */
#ifndef TIERS_GPU_JOBS_H
#define TIERS_GPU_JOBS_H

#include "ops/ops.h"

/* A pointer that only a kernel may follow. */
#ifndef ON_GPU
#define ON_GPU(type) type *
#endif

enum {
    GPU_WAYS = 32,
    GPU_BLOCK = 256,    /* Threads. */
    GPU_TEAM = 16,      /* Threads that share a row. */
    GPU_SUM_SPAN = 128, /* Columns that a team sums. */
    GPU_LONG_RUN = 64,  /* A key that a call repeats more often is summed by whole blocks. */
    GPU_CACHEFUL_TICKS = 1 << 16,
    GPU_MAX_SETS = 1 << 24
};

#define PLACE_PADDING 0xFFFFFFFFU /* Also where there is no slot. */
#define PLACE_MISSED 0xFFFFFFFEU
#define PLACE_REPEAT 0x80000000U /* Beside the position of another miss of the same key. */

enum gpu_state { GPU_ABSENT, GPU_CLEAN, GPU_DIRTY };

struct gpu_head {
    int64_t key;
    uint64_t timestamp : 56;
    uint64_t extreme : 8; /* The row has been extreme since it came to the GPU (O3). */
    uint32_t count, state;
    uint32_t tick, uses; /* Its score: when it was last used, and how often. */
};

struct gpu_rows {
    ON_GPU(struct gpu_head) heads;
    ON_GPU(char) rows;
};

struct gpu_cache {
    ON_GPU(uint8_t) tags;
    struct gpu_rows slots, scratch;
    uint64_t seed;
    uint32_t sets;
    uint32_t row_bytes; /* Rounded up to 16. */
};

/* What kernels tell the host about one table. */
struct gpu_tally {
    uint32_t missed, padded; /* Positions. */
    uint32_t distinct, listed, long_runs;
    uint32_t filled, evicted;
    uint32_t bad_offsets, bad_weights, bad_sums, overflows;
    uint32_t extremes; /* Not 0 if a cached row of the call, or a sum, may be extreme. */
    int64_t bad_key;
};

struct gpu_bags {
    ON_GPU(const int64_t) offsets; /* NULL if each key stands alone. */
    ON_GPU(const float) weights;
    uint32_t count, key_count;
    embtier_combiner combiner;
};

/* One use of a cache. */
struct gpu_use {
    uint32_t tick;
    uint32_t uses;            /* That it adds to each row. */
    uint32_t half_life_ticks; /* Or 0. */
    uint32_t protected_ticks; /* Rows idle for no longer than this leave last. */
};

/* ---- The index ---- */

struct probe_job {
    struct gpu_cache cache;
    struct gpu_use use;
    bool scores, has_padding_key;
    int64_t padding_key;
    ON_GPU(const int64_t) keys;
    ON_GPU(const int32_t) int32_keys; /* If keys is NULL. */
    ON_GPU(const float) weights;      /* If not NULL, checked to be finite. */
    ON_GPU(int64_t) missed_keys_out;  /* Written only where a key is missed. */
    ON_GPU(uint32_t) places_out;
    ON_GPU(struct gpu_tally) tally;
};

struct dedup_job {
    uint64_t seed;
    uint32_t first_place, bucket_count;
    ON_GPU(uint32_t) buckets; /* All PLACE_PADDING at first. */
    ON_GPU(const int64_t) keys;
    ON_GPU(uint32_t) places;
    ON_GPU(int64_t) distinct_out;
    ON_GPU(uint32_t) repeats_out; /* How many positions have each. */
    ON_GPU(struct gpu_tally) tally;
};

/* Finding the rows of the scratch area a slot each, and moving them there. */
struct admit_job {
    struct gpu_cache cache;
    struct gpu_use use;
    embtier_policy policy;
    uint64_t step;
    ON_GPU(uint32_t) slots;
    ON_GPU(struct gpu_tally) tally;
};

/* Work on count slots: those at places, or with NULL places those from first on. */
struct slots_job {
    struct gpu_cache cache;
    ON_GPU(const uint32_t) places;
    uint32_t first, count;
    ON_GPU(uint32_t) dirty_out;
    struct gpu_rows rows_out;
    ON_GPU(struct gpu_tally) tally;
};

/* ---- Lookups ---- */

struct initialize_job {
    struct gpu_cache cache;
    struct row_format format;
    embtier_initializer initializer;
    uint64_t seed;
};

/* One feature. The arrays without a comment have an entry for each key. */
struct read_job {
    struct gpu_cache cache;
    struct row_format format;
    struct gpu_bags bags;
    bool absent_as_zeros;
    float max_norm;
    uint32_t lane_bits; /* Two to this power threads share an output row. */
    uint64_t stride;    /* Of out or gradients, in 4-byte words. */
    ON_GPU(const char) zero_row;
    ON_GPU(const uint32_t) places;
    ON_GPU(const void *) rows;
    ON_GPU(float) norm_factors;    /* NULL with no max_norm. */
    ON_GPU(float) divisors;        /* Of each bag. */
    ON_GPU(const float) gradients; /* Of each bag. */
    ON_GPU(float) out;
    ON_GPU(uint8_t) found_out;
    ON_GPU(struct gpu_tally) tally;
};

/* ---- Applies ---- */

/* Pointing each of a feature's positions at its gradient. */
struct list_job {
    struct gpu_bags bags;
    uint32_t first_position;
    uint64_t stride;
    ON_GPU(const float) gradients;
    ON_GPU(const uint32_t) places;
    ON_GPU(uint32_t) positions_out;
    ON_GPU(const void *) rows_out;
    ON_GPU(float) factors_out; /* May be NULL. */
};

/* A table's positions, sorted by place. A key's run of them starts at its first. */
struct runs_job {
    struct gpu_cache cache;
    struct step step;
    bool trial; /* An update then changes no row, and only looks for one that would overflow. */
    uint32_t count;
    ON_GPU(const uint32_t) places;
    ON_GPU(const uint32_t) positions;
    ON_GPU(const void *const) rows; /* By position, as are factors and squares_out. */
    ON_GPU(const float) factors;
    ON_GPU(const int64_t) missed_keys;
    ON_GPU(const float *) sums; /* At a run's start, and NULL elsewhere. */
    ON_GPU(float) spare;        /* A row for each position. */
    ON_GPU(float) missed_sums;  /* A row for each distinct miss. */
    ON_GPU(uint32_t) long_runs;
    ON_GPU(double) squares_out;
    ON_GPU(struct gpu_tally) tally;
};

/* Each kernel, its job, and how many threads share an item. kernels/ says what an item is. */
#define GPU_KERNELS(KERNEL)                                                                        \
    KERNEL(probe, probe_job, 1)                                                                    \
    KERNEL(dedup, dedup_job, 1)                                                                    \
    KERNEL(number_repeats, dedup_job, 1)                                                           \
    KERNEL(claim, admit_job, 1)                                                                    \
    KERNEL(install, admit_job, GPU_TEAM)                                                           \
    KERNEL(list_dirty, slots_job, 1)                                                               \
    KERNEL(pack, slots_job, GPU_TEAM)                                                              \
    KERNEL(mark_clean, slots_job, 1)                                                               \
    KERNEL(forget, slots_job, 1)                                                                   \
    KERNEL(check_offsets, read_job, 1)                                                             \
    KERNEL(initialize, initialize_job, 1)                                                          \
    KERNEL(point, read_job, 1)                                                                     \
    KERNEL(find_norm_factors, read_job, GPU_TEAM)                                                  \
    KERNEL(find_divisors, read_job, 1)                                                             \
    KERNEL(gather, read_job, 1)                                                                    \
    KERNEL(gather_quads, read_job, 1)                                                              \
    KERNEL(pool, read_job, 1)                                                                      \
    KERNEL(find_dots, read_job, GPU_TEAM)                                                          \
    KERNEL(finish_dots, read_job, 1)                                                               \
    KERNEL(list_gradients, list_job, 1)                                                            \
    KERNEL(list_factors, list_job, 1)                                                              \
    KERNEL(sum_runs, runs_job, GPU_TEAM)                                                           \
    KERNEL(sum_long_runs, runs_job, GPU_BLOCK)                                                     \
    KERNEL(square_sums, runs_job, GPU_TEAM)

#endif
