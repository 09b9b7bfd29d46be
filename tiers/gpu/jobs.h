/* The data in device memory, and each kernel's arguments, called its job. Both C and CUDA compile
 * this header.
 *
 * A table's cache is set-associative, with GPU_WAYS slots in a set. A slot has a one-byte tag, a
 * head and a row. A set is its tags, then its heads, then its rows, so a probe reads all the tags
 * in one memory sector. Tag 0 marks an empty slot, so no key value is reserved.
 *
 * A job covers one table or one feature, and a launch runs any number of jobs of one kernel.
 *
 * A position is an index into a table's keys in a call. The call maps each position to a place,
 * which says where its row is. A place below the number of slots is a slot. Any other is that
 * number plus the key's index among the call's distinct misses, whose rows lie in a scratch area.
 */
#ifndef TIERS_GPU_JOBS_H
#define TIERS_GPU_JOBS_H

#include "ops/ops.h"

/* A pointer that only a kernel may follow. */
#ifndef ON_GPU
#define ON_GPU(type) type *
#endif

enum {
    GPU_WAYS = 32,
    GPU_BLOCK = 256,       /* Threads in a block. */
    GPU_THREAD_GROUP = 16, /* Threads in a thread group, which shares one row. */
    GPU_TILE_COLUMNS = 16, /* Columns of a long run that one block sums. */
    GPU_LONG_RUN = 64,     /* A key that a call repeats more often is summed by whole blocks. */
    GPU_CACHEFUL_TICKS = 1 << 16,
    GPU_MAX_SETS = 1 << 24
};

#define PLACE_PADDING 0xFFFFFFFFU /* The padding key's place. It also stands for no slot. */
#define PLACE_MISSED 0xFFFFFFFEU  /* A miss that has not been numbered yet. */
#define PLACE_REPEAT 0x80000000U  /* A flag on the position of another miss of the same key. */

/* The last state is that of an absent key in the scratch area, whose first step would overflow. */
enum gpu_state { GPU_ABSENT, GPU_CLEAN, GPU_DIRTY, GPU_OVERFLOWS };

struct gpu_head {
    int64_t key;
    uint64_t timestamp : 56;
    uint64_t extreme : 8; /* The row has been extreme since it came to the GPU (O3). */
    uint32_t count, state;
    uint32_t tick, uses; /* The row's score: when it was last used, and how often. */
};

enum { GPU_SET_INDEX_BYTES = GPU_WAYS * (1 + sizeof(struct gpu_head)) };

struct gpu_rows {
    ON_GPU(struct gpu_head) heads;
    ON_GPU(char) rows;
};

struct gpu_cache {
    ON_GPU(char) memory;
    struct gpu_rows scratch;
    uint64_t seed;
    uint32_t sets;
    uint32_t row_bytes; /* Rounded up to 16. */
};

/* The counts and error flags that kernels report to the host, for one table. */
struct gpu_tally {
    uint32_t missed, padded; /* Positions that missed, and that hold the padding key. */
    uint32_t distinct, listed, long_runs; /* Distinct misses, dirty slots listed, and long runs. */
    uint32_t filled, evicted;             /* Empty slots that got a row, and rows that left. */
    uint32_t bad_offsets, bad_weights, bad_sums, overflows;
    uint32_t extremes; /* Not 0 if a cached row of the call, or a sum, may be extreme. */
    int64_t bad_key;   /* A key that set bad_sums or overflows. */
};

struct gpu_bags {
    ON_GPU(const int64_t) offsets; /* NULL if each key stands alone. */
    ON_GPU(const float) weights;
    uint32_t count, key_count;
    embtier_combiner combiner;
};

/* How one call updates and ranks the scores in a cache. */
struct gpu_use {
    uint32_t tick;
    uint32_t uses;            /* The uses that it adds to each row. */
    uint32_t half_life_ticks; /* 0 if uses never decay. */
    uint32_t protected_ticks; /* Rows idle for no longer than this are evicted last. */
};

/* One job's share of a launch. Each job starts at a block of its own. */
struct gpu_span {
    uint64_t items, first_block;
};

/* The argument of every launch. */
struct gpu_grid {
    ON_GPU(const char) jobs;
    ON_GPU(const struct gpu_span) spans;
    uint32_t job_count;
};

/* ---- The index ---- */

struct probe_job {
    struct gpu_cache cache;
    struct gpu_use use;
    bool scores, has_padding_key;
    int64_t padding_key;
    ON_GPU(const int64_t) keys;
    ON_GPU(const int32_t) int32_keys; /* Used if keys is NULL. */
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
    ON_GPU(int64_t) distinct_out; /* In pinned host memory. */
    ON_GPU(uint32_t) repeats_out; /* How many positions have each distinct key. May be NULL. */
    ON_GPU(struct gpu_tally) tally;
};

/* Finds a slot for each row of the scratch area, and moves the row there. */
struct admit_job {
    struct gpu_cache cache;
    struct gpu_use use;
    embtier_policy policy;
    uint64_t step;
    ON_GPU(uint32_t) slots;
    ON_GPU(struct gpu_tally) tally;
};

/* Works on count slots: those listed in places or, if that is NULL, those from first on. */
struct slots_job {
    struct gpu_cache cache;
    ON_GPU(const uint32_t) places;
    uint32_t first, count;
    ON_GPU(uint32_t) dirty_out;
    struct gpu_rows rows_out;
    ON_GPU(struct gpu_tally) tally;
};

/* Moves the rows of some sets, which were copied aside, into a cache of another size. */
struct rehash_job {
    struct gpu_cache from, to;
    ON_GPU(uint32_t) kept; /* Counts the rows that got a slot. */
};

/* ---- Lookups ---- */

struct initialize_job {
    struct gpu_cache cache;
    struct row_format format;
    embtier_initializer initializer;
    uint64_t seed;
    uint32_t state_floats; /* 0 in a lookup, which needs no optimizer state. */
    float first_state;     /* The first part of a new row's state. The other parts are 0. */
};

/* The lookup of one feature. Unless noted, each array has an entry for each position. */
struct read_job {
    struct gpu_cache cache;
    struct row_format format;
    struct gpu_bags bags;
    bool absent_as_zeros;
    float max_norm;
    uint32_t lane_bits; /* 1 << lane_bits threads share an output row. */
    uint64_t stride;    /* The row stride of out or gradients, in 4-byte words. */
    ON_GPU(const char) zero_row;
    ON_GPU(const uint32_t) places;
    ON_GPU(const void *) rows;
    ON_GPU(float) norm_factors;    /* NULL with no max_norm. */
    ON_GPU(float) divisors;        /* One for each bag. */
    ON_GPU(const float) gradients; /* One for each bag. */
    ON_GPU(float) out;
    ON_GPU(uint8_t) found_out;
    ON_GPU(struct gpu_tally) tally;
};

/* ---- Applies ---- */

/* One position's gradient: the floats at row, times factor. */
struct gpu_term {
    const float *row;
    float factor;
};

/* Points each of a feature's positions at its gradient, and gives it a key for the sort. Each table
 * has its own range of those keys: first_key plus a place, with padding_place for the padding. */
struct list_job {
    struct gpu_bags bags;
    uint32_t first_position, first_key, padding_place;
    uint64_t stride;
    ON_GPU(const float) gradients;
    ON_GPU(const uint32_t) places;
    ON_GPU(uint32_t) keys_out;
    ON_GPU(uint32_t) positions_out;
    ON_GPU(const void *) rows_out;
    ON_GPU(float) factors_out; /* May be NULL. */
    ON_GPU(const struct gpu_tally) tally;
};

/* A table's positions, sorted by place, so that each key's positions form one run. */
struct runs_job {
    struct gpu_cache cache;
    uint32_t dim, count, first_key, padding_place;
    uint32_t lane_bits;   /* 1 << lane_bits threads share a short run. */
    uint32_t long_blocks; /* The blocks that share the long runs. */
    float scale;
    bool wide;               /* Every gradient is a whole number of aligned quads. */
    ON_GPU(uint32_t) places; /* The sort's keys, until order_terms makes places of them. */
    ON_GPU(const uint32_t) positions;
    /* Gradients. Like factors and squares_out, indexed by unsorted position. */
    ON_GPU(const void *const) rows;
    ON_GPU(const float) factors;
    ON_GPU(struct gpu_term) terms; /* The same gradients, in sorted order. */
    ON_GPU(const int64_t) missed_keys;
    ON_GPU(const float *) sums; /* The summed gradient at a run's start, and NULL elsewhere. */
    /* Room for the sums, each padded to whole quads. With factors, there is a row for each
     * position. Without, only a repeated key needs one, so there is a row for every two. */
    ON_GPU(float) spare;
    ON_GPU(uint32_t) long_runs;
    ON_GPU(double) squares_out;
    ON_GPU(struct gpu_tally) tally;
};

/* The rows that an optimizer's kernel steps. A trial covers all of them, but changes none: it only
 * looks for an overflow. */
enum gpu_pass { GPU_TRIAL, GPU_STEP_MISSES, GPU_STEP_HITS };

struct step_job {
    struct gpu_cache cache;
    struct step step;
    enum gpu_pass pass;
    bool wide;            /* The weights, the state and the sums are whole, aligned quads. */
    uint32_t state_parts; /* The parts of the state that have a float for each weight. */
    float factors[12];    /* Holds the optimizer's NAME_factors. */
    ON_GPU(const uint32_t) places;
    ON_GPU(const float *const) sums;
    ON_GPU(struct gpu_tally) tally;
};

/* Each kernel, its job, and how many threads share one item of work. The comment on each kernel in
 * kernels/ says what its items are. Kernels that are queued together run in this order, and the
 * optimizers' kernels after them. */
#define GPU_KERNELS(KERNEL)                                                                        \
    KERNEL(probe, probe_job, 1)                                                                    \
    KERNEL(check_offsets, read_job, 1)                                                             \
    KERNEL(dedup, dedup_job, 1)                                                                    \
    KERNEL(number_repeats, dedup_job, 1)                                                           \
    KERNEL(initialize, initialize_job, GPU_THREAD_GROUP)                                           \
    KERNEL(point, read_job, 1)                                                                     \
    KERNEL(find_norm_factors, read_job, GPU_THREAD_GROUP)                                          \
    KERNEL(find_divisors, read_job, 1)                                                             \
    KERNEL(gather, read_job, 1)                                                                    \
    KERNEL(pool, read_job, 1)                                                                      \
    KERNEL(find_dots, read_job, GPU_THREAD_GROUP)                                                  \
    KERNEL(finish_dots, read_job, 1)                                                               \
    KERNEL(list_gradients, list_job, 1)                                                            \
    KERNEL(list_factors, list_job, 1)                                                              \
    KERNEL(order_terms, runs_job, 1)                                                               \
    KERNEL(sum_runs, runs_job, 1)                                                                  \
    KERNEL(sum_long_runs, runs_job, GPU_BLOCK)                                                     \
    KERNEL(square_sums, runs_job, GPU_THREAD_GROUP)                                                \
    KERNEL(claim, admit_job, 1)                                                                    \
    KERNEL(list_dirty, slots_job, 1)                                                               \
    KERNEL(pack, slots_job, GPU_THREAD_GROUP)                                                      \
    KERNEL(mark_clean, slots_job, 1)                                                               \
    KERNEL(install, admit_job, GPU_THREAD_GROUP)                                                   \
    KERNEL(forget, slots_job, 1)                                                                   \
    KERNEL(rehash, rehash_job, GPU_THREAD_GROUP)

/* The kernels' numbers. An optimizer's is GPU_FIRST_OPTIMIZER plus its kind. */
enum gpu_kernel {
#define GPU_KERNEL_NUMBER(name, type, threads) GPU_KERNEL_##name,
    GPU_KERNELS(GPU_KERNEL_NUMBER)
#undef GPU_KERNEL_NUMBER
#define OPTIMIZER(kind, name, first_pass) GPU_KERNEL_##name##_step,
#include "ops/optimizers.def"
        GPU_KERNEL_COUNT,
    GPU_FIRST_OPTIMIZER = GPU_KERNEL_sgd_step
};

#endif
