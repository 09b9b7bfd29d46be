/* The engine's entries for rows. Each takes its call's locks, and chooses between the GPU stage and
 * the host's tiers. A call that runs only on the host first makes the GPU's cache agree with it. */

#include "engine/access/access.h"
#include "engine/access/prefetch.h"
#include "engine/access/texts.h"
#include "engine/bulk/bounds.h"
#include "engine/bulk/load.h"
#include "engine/bulk/prune.h"
#include "engine/bulk/scan.h"
#include "engine/core/locks.h"
#include "engine/durability/background.h"
#include "engine/engine.h"
#include "engine/gpu/gpu_stage.h"

/* ---- Lookups, prefetches and applies: on the GPU, if there is one ---- */

static embtier_status check_one_stream(const struct feature *features, size_t count)
{
    const struct feature *first = NULL;
    for (const struct feature *feature = features; feature < features + count; feature++) {
        if (!feature_is_on_gpu(feature)) continue;
        if (first && first->options.stream != feature->options.stream)
            return fail(EMBTIER_INVALID,
                        "the features name different streams, but a call runs on one");
        first = feature;
    }
    return EMBTIER_OK;
}

/* Reads on the host run side by side. The GPU takes one call at a time (G4). */
static embtier_status begin_read(embtier_store *store, const struct feature *features, size_t count)
{
    if (!store->gpu_stage) return store_lock_reading(store, features, count);
    embtier_status status = check_one_stream(features, count);
    return status == EMBTIER_OK ? store_lock_tables(store, features, count) : status;
}

static void end_read(embtier_store *store, const struct feature *features, size_t count)
{
    if (store->gpu_stage)
        store_unlock_tables(store, features, count);
    else
        store_unlock_reading(store);
}

static embtier_status lookup(embtier_store *store, const struct feature *features, size_t count)
{
    embtier_status status = begin_read(store, features, count);
    if (status != EMBTIER_OK) return status;
    status = store->gpu_stage ? gpu_stage_lookup(store, features, count, false)
                              : store_lookup(store, features, count, CALL_LOOKUP);
    end_read(store, features, count);
    return status;
}

static embtier_status try_lookup(embtier_store *store, const struct feature *features, size_t count)
{
    /* A writer's promotion from PMEM may evict dirty rows, and then waits for the log. */
    if (store->gpu_stage || (store->pmem.memory && !store->options.readonly)) return WOULD_WAIT;
    embtier_status status = store_try_lock_reading(store, features, count);
    if (status != EMBTIER_OK) return status;
    status = store_try_lookup(store, features, count);
    store_unlock_reading(store);
    return status;
}

/* A lookup on the host that does not pool rounds its rows by itself. */
static bool needs_rounding(const embtier_store *store, const struct feature *feature)
{
    return feature->options.out_type == EMBTIER_BFLOAT16 && !feature->gradients &&
           (feature->offsets || store->gpu_stage);
}

static size_t output_rows(const struct feature *feature)
{
    return feature->offsets ? feature->bag_count : feature->count;
}

/* Runs a lookup. The rows of a feature that needs rounding to bfloat16 go to scratch first. */
static embtier_status look_up_and_round(embtier_store *store, const struct feature *features,
                                        size_t count, engine_feature_call *run)
{
    bool rounds = false;
    for (size_t f = 0; f < count; f++) rounds |= needs_rounding(store, &features[f]);
    if (!rounds) return run(store, features, count);
    embtier_status status = store_check_process(store);
    if (status != EMBTIER_OK) return status;
    struct scratch *scratch = scratch_borrow(&store->scratch);
    struct feature *wide = scratch_alloc(scratch, count * sizeof *wide);
    for (size_t f = 0; wide && f < count; f++) {
        wide[f] = features[f];
        if (!needs_rounding(store, &features[f])) continue;
        wide[f].options.out_type = EMBTIER_FLOAT32;
        size_t dim = wide[f].options.row_stride = wide[f].table->format.dim;
        wide[f].out = scratch_alloc(scratch, output_rows(&wide[f]) * dim * sizeof(float));
    }
    status = !wide || scratch_failed(scratch) ? fail_memory() : run(store, wide, count);
    for (size_t f = 0; f < count && status == EMBTIER_OK; f++)
        if (needs_rounding(store, &features[f]))
            store->kernels->to_bfloat16(wide[f].out, output_rows(&wide[f]),
                                        wide[f].table->format.dim, features[f].options.row_stride,
                                        features[f].out);
    scratch_return(&store->scratch, scratch);
    return status;
}

embtier_status engine_lookup(embtier_store *store, const struct feature *features, size_t count)
{
    return look_up_and_round(store, features, count, lookup);
}

embtier_status engine_try_lookup(embtier_store *store, const struct feature *features, size_t count)
{
    return look_up_and_round(store, features, count, try_lookup);
}

embtier_status engine_prefetch(embtier_store *store, const struct feature *features, size_t count)
{
    /* A prefetch that leaves its work to another thread need not wait for its turn on the GPU. */
    bool deferred = store->options.background;
    embtier_status status = check_one_stream(features, count);
    if (status == EMBTIER_OK)
        status = (deferred ? store_lock_reading : begin_read)(store, features, count);
    if (status != EMBTIER_OK) return status;
    status = store->gpu_stage ? gpu_stage_prefetch(store, features, count)
                              : store_prefetch(store, features, count);
    if (deferred)
        store_unlock_reading(store);
    else
        end_read(store, features, count);
    return status;
}

embtier_status engine_gradient_norm(embtier_store *store, const struct feature *features,
                                    size_t count, double *norm_out)
{
    embtier_status status = begin_read(store, features, count);
    if (status != EMBTIER_OK) return status;
    status = store->gpu_stage ? gpu_stage_gradient_norm(store, features, count, norm_out, NULL)
                              : store_gradient_norm(store, features, count, norm_out);
    end_read(store, features, count);
    return status;
}

embtier_status engine_table_norms(embtier_store *store, const struct feature *features,
                                  size_t count, double *norms_out)
{
    embtier_status status = begin_read(store, features, count);
    if (status != EMBTIER_OK) return status;
    if (store->gpu_stage)
        status = gpu_stage_gradient_norm(store, features, count, &(double){0}, norms_out);
    for (size_t f = 0, of_table; !store->gpu_stage && f < count && status == EMBTIER_OK;
         f += of_table) {
        of_table = features_of_table(features + f, features + count, &(size_t){0});
        status = store_gradient_norm(store, features + f, of_table, norms_out++);
    }
    end_read(store, features, count);
    return status;
}

static embtier_status end_writes(embtier_store *store, const struct feature *features, size_t count,
                                 embtier_status status)
{
    store_unlock_tables(store, features, count);
    for (size_t f = 0; f < count; f++) background_catch_up(features[f].table, status);
    return status;
}

embtier_status engine_apply(embtier_store *store, const struct feature *features, size_t count)
{
    embtier_status status = check_one_stream(features, count);
    if (status == EMBTIER_OK) status = store_lock_writing(store, features, count);
    if (status != EMBTIER_OK) return status;
    for (size_t f = 0, of_table; f < count && status == EMBTIER_OK; f += of_table) {
        of_table = features_of_table(features + f, features + count, &(size_t){0});
        status = bounds_retry(features[f].table);
        if (status == EMBTIER_OK) status = texts_store_features(features + f, of_table);
    }
    if (status == EMBTIER_OK)
        status = store->gpu_stage ? gpu_stage_apply(store, features, count)
                                  : store_apply(store, features, count);
    /* The features of one table are adjacent. */
    for (size_t f = 0; f < count && status == EMBTIER_OK; f++)
        if (f == 0 || features[f].table != features[f - 1].table)
            bounds_enforce(features[f].table, true);
    return end_writes(store, features, count, status);
}

/* ---- Whole rows: always on the host, which has every key (G1) ---- */

embtier_status engine_contains(embtier_table *table, const int64_t *keys, size_t count,
                               uint8_t *found_out)
{
    embtier_status status = table_lock_reading(table);
    if (status != EMBTIER_OK) return status;
    status = table_contains(table, keys, count, found_out);
    table_unlock_reading(table);
    return status;
}

/* Needs the table locked for writing. Does what comes before an upsert or an insert. */
static embtier_status prepare_write(embtier_table *table, const embtier_call_options *options)
{
    embtier_status status = bounds_retry(table);
    if (status != EMBTIER_OK || !options->text_count) return status;
    return texts_store_features(&(struct feature){.table = table, .options = *options}, 1);
}

static embtier_status end_write(embtier_table *table, embtier_status status)
{
    table_unlock_writing(table);
    return background_catch_up(table, status);
}

embtier_status engine_upsert(embtier_store *store, const struct feature *features, size_t count)
{
    embtier_status status = store_lock_writing(store, features, count);
    if (status != EMBTIER_OK) return status;
    for (const struct feature *f = features; f < features + count && status == EMBTIER_OK; f++) {
        status = prepare_write(f->table, &f->options);
        if (status == EMBTIER_OK) status = gpu_stage_evict(f->table, f->keys, f->count);
    }
    if (status == EMBTIER_OK) status = store_upsert(store, features, count);
    for (size_t f = 0; f < count && status == EMBTIER_OK; f++)
        bounds_enforce(features[f].table, false);
    return end_writes(store, features, count, status);
}

/* An insert changes only absent keys, which the GPU cannot have. */
embtier_status engine_insert(embtier_table *table, const int64_t *keys, size_t count,
                             const void *rows, const embtier_call_options *options,
                             size_t *inserted_out)
{
    embtier_status status = table_lock_writing(table);
    if (status != EMBTIER_OK) return status;
    status = prepare_write(table, options);
    if (status == EMBTIER_OK)
        status = table_insert(table, keys, count, rows, options, inserted_out);
    if (status == EMBTIER_OK) bounds_enforce(table, false);
    return end_write(table, status);
}

embtier_status engine_remove(embtier_store *store, const struct feature *features, size_t count,
                             size_t *removed_out)
{
    embtier_status status = store_lock_writing(store, features, count);
    if (status != EMBTIER_OK) return status;
    for (const struct feature *f = features; f < features + count && status == EMBTIER_OK; f++)
        status = gpu_stage_evict(f->table, f->keys, f->count);
    if (status == EMBTIER_OK)
        status = store_remove(features, count, removed_out ? removed_out : &(size_t){0});
    for (const struct feature *f = features; f < features + count && status == EMBTIER_OK; f++)
        texts_remove(f->table, f->keys, f->count);
    return end_writes(store, features, count, status);
}

embtier_status engine_get_texts(embtier_table *table, const int64_t *keys, size_t count,
                                char *texts_out, size_t capacity, int64_t *offsets_out,
                                size_t *unnamed_out)
{
    struct scratch *scratch = scratch_borrow(&table->store->scratch);
    struct text *texts;
    embtier_status status = texts_read(table, keys, count, scratch, &texts);
    *unnamed_out = 0;
    if (status == EMBTIER_OK)
        *unnamed_out = texts_lay_out(texts, keys, count, texts_out, capacity, offsets_out);
    scratch_return(&table->store->scratch, scratch);
    return status;
}

embtier_status engine_load(embtier_table *table, const embtier_load_options *options)
{
    if (table->definition.tensor_id)
        return fail(EMBTIER_INVALID,
                    "table '%s' is attached to a file, and a load would replace all its rows; "
                    "upsert them, or load another table",
                    table->definition.name);
    embtier_status status = store_check_stored(table->store, "a load");
    if (status == EMBTIER_OK) status = store_check_writable(table->store);
    if (status == EMBTIER_OK) status = table_load(table, options);
    if (status != EMBTIER_OK || table_lock_writing(table) != EMBTIER_OK) return status;
    bounds_enforce(table, false);
    return end_write(table, EMBTIER_OK);
}

embtier_table *engine_loader_handle(const embtier_loader *loader)
{
    return loader_handle(loader);
}

embtier_status engine_loader_add(embtier_loader *loader, const int64_t *keys, size_t count,
                                 const void *rows, const embtier_call_options *options,
                                 embtier_status status)
{
    return loader_keep(loader, status == EMBTIER_OK ? loader_add(loader, keys, count, rows, options)
                                                    : status);
}

embtier_status engine_set_step(embtier_table *table, uint64_t step)
{
    embtier_status status = table_lock_writing(table);
    if (status != EMBTIER_OK) return status;
    table_set_step(table, step);
    return end_write(table, EMBTIER_OK);
}

/* ---- Pruning and scans ---- */

/* Pruning judges the host's rows, so the GPU's dirty rows go there first. */
static embtier_status begin_pruning(embtier_table *table, uint64_t *rows_before_out)
{
    embtier_status status = table_lock_writing(table);
    if (status != EMBTIER_OK) return status;
    status = gpu_stage_flush(table->store, table);
    *rows_before_out = table->rows;
    return status == EMBTIER_OK ? status : end_write(table, status);
}

/* Pruning does not say which keys it removed, so the GPU must drop them all. */
static embtier_status end_pruning(embtier_table *table, uint64_t rows_before, uint64_t *removed_out,
                                  embtier_status status)
{
    if (removed_out) *removed_out = rows_before - table->rows;
    if (table->rows != rows_before) gpu_stage_clear(table);
    if (status == EMBTIER_OK && (table->rows != rows_before || table->counts))
        texts_remove_unused(table);
    return end_write(table, status);
}

embtier_status engine_restrict(embtier_table *table, uint64_t rows, embtier_ranking by,
                               uint64_t *removed_out)
{
    uint64_t before = 0;
    embtier_status status = begin_pruning(table, &before);
    if (status != EMBTIER_OK) return status;
    return end_pruning(table, before, removed_out, table_restrict(table, rows, by));
}

embtier_status engine_expire(embtier_table *table, uint64_t older_than, uint64_t *removed_out)
{
    uint64_t before = 0;
    embtier_status status = begin_pruning(table, &before);
    if (status != EMBTIER_OK) return status;
    return end_pruning(table, before, removed_out, table_expire(table, older_than));
}

embtier_status engine_remove_small(embtier_table *table, double min_norm, uint64_t *removed_out)
{
    uint64_t before = 0;
    embtier_status status = begin_pruning(table, &before);
    if (status != EMBTIER_OK) return status;
    if (row_type_is_plain(table->format.type))
        return end_write(table,
                         fail(EMBTIER_INVALID,
                              "table '%s': rows of %s are plain values, with no norm; scan and "
                              "remove them instead",
                              table->definition.name, row_type_name(table->format.type)));
    return end_pruning(table, before, removed_out, table_remove_small(table, min_norm));
}

embtier_status engine_scan_open(embtier_table *table, embtier_scan **scan_out)
{
    return scan_open(table, scan_out);
}

embtier_status engine_scan_next(embtier_scan *scan, size_t capacity, int64_t *keys_out,
                                void *rows_out, size_t *count_out,
                                const embtier_call_options *options)
{
    return scan_next(scan, capacity, keys_out, rows_out, count_out, options);
}

embtier_status engine_scan_next_texts(embtier_scan *scan, size_t capacity, int64_t *keys_out,
                                      void *rows_out, const char **texts_out,
                                      const int64_t **offsets_out, size_t *count_out,
                                      const embtier_call_options *options)
{
    struct scanned_texts texts = {0};
    embtier_status status =
        scan_next_texts(scan, capacity, keys_out, rows_out, &texts, count_out, options);
    *texts_out = texts.bytes;
    *offsets_out = texts.offsets;
    return status;
}

void engine_scan_close(embtier_scan *scan)
{
    scan_close(scan);
}
