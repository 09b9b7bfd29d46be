/* The front stage: a write-back cache on the GPU, which every lookup and apply passes through.
 *
 *   G1  The host tiers have every key that the GPU has. So they alone answer for which keys exist,
 *       and a row that leaves the GPU never needs new room.
 *   G2  A row on the GPU is the newest. If it is clean, the host has the same content.
 *   G3  A dirty row leaves the GPU only after the host has taken it.
 *   G4  The GPU is used only by one who has entered as a write does, or holds the whole of
 *       writes or of the catalog_lock. Its work is over when the call returns.
 *
 * Each of these does nothing in a store with no GPU, but for the first four. */
#ifndef ENGINE_GPU_GPU_STAGE_H
#define ENGINE_GPU_GPU_STAGE_H

#include "tiers/gpu/gpu.h"

struct feature;

struct gpu_stage {
    pthread_mutex_t lock; /* It stands for every table's write_lock. */
    struct gpu gpu;
    _Atomic uint64_t rows, hits, admissions, demotions, ns;
};

struct gpu_stage_table {
    struct gpu_cache cache;
    uint64_t rows;
    uint64_t traffic; /* Keys of late, by which tables share the budget. */
    uint64_t missed;  /* Since its share was last reviewed. */
    struct gpu_clock clock;
    bool has_dirty_rows;
};

/* With no out in its features, a lookup only brings their rows in, as a prefetch. */
embtier_status gpu_stage_lookup(embtier_store *store, const struct feature *features, size_t count,
                                bool prefetches);
embtier_status gpu_stage_prefetch(embtier_store *store, const struct feature *features,
                                  size_t count);
embtier_status gpu_stage_apply(embtier_store *store, const struct feature *features, size_t count);
embtier_status gpu_stage_gradient_norm(embtier_store *store, const struct feature *features,
                                       size_t count, double *norm_out);

/* Give the host the dirty rows of one table, or with NULL of all. They stay cached. */
embtier_status gpu_stage_flush(embtier_store *store, embtier_table *table);
/* Do that for these keys, which are on the host, and drop them. */
embtier_status gpu_stage_evict(embtier_table *table, const int64_t *keys, size_t count);
/* Drop all of a table's rows, dirty or not. */
void gpu_stage_clear(embtier_table *table);
/* And free its cache. */
void gpu_stage_free(embtier_table *table, bool keeps_budget);

/* Give the cached keys that were used more than once, up to GPU_STAGE_LIST_KEYS at a time. */
enum { GPU_STAGE_LIST_KEYS = 4096 };
typedef void gpu_stage_lister(void *context, const embtier_table *table, const int64_t *keys,
                              size_t count);
embtier_status gpu_stage_list(const embtier_table *table, gpu_stage_lister *take, void *context);

/* The budget that holds the table's max_batch, and the batch that a budget holds. */
uint64_t gpu_stage_bytes_for_batch(uint32_t row_bytes, uint64_t max_batch);
uint64_t gpu_stage_min_bytes(const embtier_table *table);
uint64_t gpu_stage_batch_that_fits(const embtier_table *table, uint64_t bytes);

#endif
