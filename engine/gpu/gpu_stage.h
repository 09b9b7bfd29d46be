/* The GPU stage: a write-back cache on the GPU, in front of the host's tiers. In a store that has
 * one, every lookup and apply passes through it.
 *
 *   G1  The host tiers have every key that the GPU has. So they alone know which keys exist, and a
 *       row that leaves the GPU never needs new room.
 *   G2  A row on the GPU is the newest. If it is clean, the host has the same content.
 *   G3  A dirty row leaves the GPU only after the host has taken it.
 *   G4  Only one thread uses the GPU at a time: it holds the locks of store_lock_tables, or holds
 *       WRITE_BARRIER or CATALOG_LOCK exclusively. Its kernels may still be queued when its call
 *       returns, and tiers/gpu/gpu.h says why that is safe. */
#ifndef ENGINE_GPU_GPU_STAGE_H
#define ENGINE_GPU_GPU_STAGE_H

#include "engine/core/table.h"

/* ---- Calls on rows. The store must have a GPU. ---- */

/* With prefetches, the features have no output, and their rows are only brought in. */
embtier_status gpu_stage_lookup(embtier_store *store, const struct feature *features, size_t count,
                                bool prefetches);
/* With background threads, it only queues a copy of the keys, and needs no more than CATALOG_LOCK.
 */
embtier_status gpu_stage_prefetch(embtier_store *store, const struct feature *features,
                                  size_t count);
embtier_status gpu_stage_apply(embtier_store *store, const struct feature *features, size_t count);
/* Sets the norm of all the features' gradients and, unless that is NULL, one for each table. */
embtier_status gpu_stage_gradient_norm(embtier_store *store, const struct feature *features,
                                       size_t count, double *norm_out, double *table_norms_out);
/* The prefetcher's callback: moves rows that it has read into DRAM on to the GPU. Unlike the
 * others, it takes its own locks. */
void gpu_stage_finish_prefetch(embtier_store *store, const struct feature *features, size_t count);
/* Frees the prefetches' buffers. The prefetcher must have stopped. */
void gpu_stage_free_prefetches(embtier_store *store);

/* ---- Keeping the GPU coherent with the host. With no GPU, these do nothing. ---- */

/* Writes back the dirty rows of one table, or with NULL of all. They stay cached. */
embtier_status gpu_stage_flush(embtier_store *store, embtier_table *table);
/* Writes back the rows of these keys, an array on the host, and drops them from the GPU. */
embtier_status gpu_stage_evict(embtier_table *table, const int64_t *keys, size_t count);
/* Drops all of a table's rows from the GPU, dirty or not. */
void gpu_stage_clear(embtier_table *table);
/* Drops all of a table's rows, and gives its cache's memory back to the budget. */
void gpu_stage_free(embtier_table *table);

/* Lists the cached keys that were used more than once, up to GPU_STAGE_LIST_KEYS at a time. */
enum { GPU_STAGE_LIST_KEYS = 4096 };
typedef void gpu_stage_lister(void *context, const embtier_table *table, const int64_t *keys,
                              size_t count);
embtier_status gpu_stage_list(const embtier_table *table, gpu_stage_lister *take, void *context);

/* ---- Sizes. They need no lock. ---- */

/* Returns the budget that holds a batch of max_batch rows. */
uint64_t gpu_stage_bytes_for_batch(uint32_t row_bytes, uint64_t max_batch);
/* Returns the budget that the table needs for its own max_batch. */
uint64_t gpu_stage_min_bytes(const embtier_table *table);
/* Returns the largest batch of the table's rows that fits a budget. */
uint64_t gpu_stage_batch_that_fits(const embtier_table *table, uint64_t bytes);

/* One table's claim on the budget. */
struct gpu_share {
    /* The caller of gpu_plan_shares sets these. */
    uint64_t set_bytes, min_bytes, rows;
    bool under_review;
    /* It also sets these two, and the call updates them. traffic counts keys that were looked up.
     */
    uint64_t traffic;
    uint32_t sets;

    double weight;                /* Its traffic in bytes, or 0 once its share is fixed. */
    uint64_t wanted_bytes, bytes; /* What all its rows need, and what it gets. */
    uint64_t next_bytes;          /* What it is to have after this review. */
};

/* A review is due each time that a table's misses reach a quarter of its cache. */
static inline bool gpu_review_is_due(uint64_t missed, uint32_t sets)
{
    return missed >= (uint64_t)sets * GPU_WAYS / 4;
}

/* Divides the budget anew. Returns whether the caches are to be resized. */
bool gpu_plan_shares(struct gpu_share *shares, size_t count, uint64_t budget_bytes);

#endif
