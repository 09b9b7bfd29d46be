/* The engine as api/c sees it: one entry for each public call. embtier.h has their contracts.
 *
 * The arguments have been checked already: structs are of this version, required pointers are not
 * NULL, and a table is the table itself, from engine_hold_table, and not the caller's handle. Each
 * entry checks the store's own state, and takes the locks that it needs. */
#ifndef ENGINE_ENGINE_H
#define ENGINE_ENGINE_H

#include "base/memory.h"
#include "engine/core/feature.h"
#include "tiers/ssd/format/attachment.h"
#include "tiers/ssd/format/definition.h"

/* ---- Stores (open.c, calls.c, stats.c) ---- */

embtier_store_options engine_default_options(void);
embtier_status engine_open(const embtier_store_options *options, embtier_store **store_out);
embtier_status engine_close(embtier_store *store);
void engine_abandon(embtier_store *store);

/* A NULL meta keeps that of the last commit. */
embtier_status engine_commit(embtier_store *store, const void *meta, size_t meta_bytes,
                             uint64_t *number_out);
embtier_status engine_get_meta(embtier_store *store, void *meta_out, size_t capacity,
                               size_t *meta_bytes_out);
embtier_status engine_compact(embtier_store *store);
embtier_status engine_pack(embtier_store *store);
embtier_status engine_refresh(embtier_store *store, bool reopens);
embtier_status engine_snapshot(embtier_store *store, const char *path);
embtier_status engine_export_delta(embtier_store *store, const char *file, const char *since_path);
embtier_status engine_apply_delta(embtier_store *store, const char *file);
embtier_status engine_tag(embtier_store *store, const char *name,
                          const embtier_tag_options *options);
embtier_status engine_keep_version(embtier_store *store, const char *name);
embtier_status engine_untag(embtier_store *store, const char *name);
embtier_status engine_list_versions(embtier_store *store,
                                    void (*on_version)(void *context,
                                                       const embtier_version_info *version),
                                    void *context);
embtier_status engine_rollback(embtier_store *store, const char *name, const char *const *tables,
                               size_t table_count);
/* Publishing and its check are in offline/publish.c. */
embtier_status engine_publish(embtier_store *store, const char *build_path,
                              const embtier_publish_options *options);
embtier_status engine_check_replacement(const embtier_table_info *present,
                                        const embtier_table_info *next, uint64_t nonfinite_rows,
                                        int64_t nonfinite_key);
embtier_status engine_check_health(embtier_store *store);
embtier_status engine_stats(embtier_store *store, embtier_stats *stats_out);
embtier_status engine_tier_stats(embtier_store *store, embtier_tier tier,
                                 embtier_tier_stats *stats_out);

/* ---- Tables (calls.c, stats.c). Each table_out gets a handle. ---- */

/* source is NULL, or the table to start from. */
embtier_status engine_create_table(embtier_store *store, struct table_definition *definition,
                                   bool exist_ok, embtier_table *source, embtier_table **table_out);
/* Makes a table of the attachment's rows. The definition has the attachment's dim, and float32
 * rows. This checks the attachment against its files, and keeps no pointer into it. With exist_ok,
 * it returns a table that has the same options and tensor, and points it at these files. */
embtier_status engine_attach(embtier_store *store, struct table_definition *definition,
                             const struct attachment *attachment, bool exist_ok,
                             embtier_table **table_out);
embtier_status engine_check_unattached(embtier_store *store, const char *path);
embtier_status engine_open_table(embtier_store *store, const char *name, embtier_table **table_out);
embtier_status engine_list_tables(embtier_store *store, embtier_table **tables_out, size_t capacity,
                                  size_t *count_out);
embtier_status engine_drop_table(embtier_store *store, const char *name);
embtier_status engine_table_info(embtier_table *table, embtier_table_info *info_out);
embtier_status engine_table_stats(embtier_table *table, embtier_table_stats *stats_out);

/* ---- Rows (rows.c) ---- */

/* The type of a function that takes features, which must be sorted by engine_table_serial: the
 * order in which their tables were made. The lines after it declare functions of this type. */
typedef embtier_status engine_feature_call(embtier_store *store, const struct feature *features,
                                           size_t count);
engine_feature_call engine_lookup, engine_prefetch, engine_apply;
/* Returns WOULD_WAIT rather than wait for the SSD, the GPU or a lock. */
engine_feature_call engine_try_lookup;
embtier_status engine_gradient_norm(embtier_store *store, const struct feature *features,
                                    size_t count, double *norm_out);
/* Sets a norm for each of the features' tables, in their order. */
embtier_status engine_table_norms(embtier_store *store, const struct feature *features,
                                  size_t count, double *norms_out);

/* These take arrays on the host. */
embtier_status engine_contains(embtier_table *table, const int64_t *keys, size_t count,
                               uint8_t *found_out);
embtier_status engine_insert(embtier_table *table, const int64_t *keys, size_t count,
                             const void *rows, const embtier_call_options *options,
                             size_t *inserted_out);
/* An upsert and a removal take at most one feature for each table. */
engine_feature_call engine_upsert;
embtier_status engine_remove(embtier_store *store, const struct feature *features, size_t count,
                             size_t *removed_out);
embtier_status engine_get_texts(embtier_table *table, const int64_t *keys, size_t count,
                                char *texts_out, size_t capacity, int64_t *offsets_out,
                                size_t *unnamed_out);
embtier_status engine_load(embtier_table *table, const embtier_load_options *options);
embtier_table *engine_loader_handle(const embtier_loader *loader);
/* status is that of the argument checks. If it is a failure, so is the whole load. */
embtier_status engine_loader_add(embtier_loader *loader, const int64_t *keys, size_t count,
                                 const void *rows, const embtier_call_options *options,
                                 embtier_status status);
embtier_status engine_set_step(embtier_table *table, uint64_t step);

embtier_status engine_restrict(embtier_table *table, uint64_t rows, embtier_ranking by,
                               uint64_t *removed_out);
embtier_status engine_expire(embtier_table *table, uint64_t older_than, uint64_t *removed_out);
embtier_status engine_remove_small(embtier_table *table, double min_norm, uint64_t *removed_out);

embtier_status engine_scan_open(embtier_table *table, embtier_scan **scan_out);
embtier_status engine_scan_next(embtier_scan *scan, size_t capacity, int64_t *keys_out,
                                void *rows_out, size_t *count_out,
                                const embtier_call_options *options);
embtier_status engine_scan_next_texts(embtier_scan *scan, size_t capacity, int64_t *keys_out,
                                      void *rows_out, const char **texts_out,
                                      const int64_t **offsets_out, size_t *count_out,
                                      const embtier_call_options *options);
void engine_scan_close(embtier_scan *scan);

/* ---- Stores that are named by their paths (calls.c, offline/) ---- */

embtier_status engine_restore(const char *snapshot_path, const char *path);
embtier_status engine_verify(const char *path, const embtier_verify_options *options);
embtier_status engine_repair(const char *path, const embtier_repair_options *options);
embtier_status engine_reshard(const char *const *source_paths, size_t source_count,
                              const char *const *target_paths, uint32_t target_count,
                              const embtier_reshard_options *options);
void engine_shard_keys(const int64_t *keys, size_t count, uint32_t shard_count,
                       uint32_t *shards_out);

/* ---- Stores that do not exist (calls.c, simulation/) ---- */

struct planned_store {
    embtier_store_options options;
    struct table_definition *definitions;
    const uint64_t *rows;
    size_t table_count;
};

embtier_status engine_dram_for_rows(const embtier_store_options *options,
                                    const struct table_definition *definition, uint64_t rows,
                                    uint64_t *dram_bytes_out);
embtier_status engine_sizing(const struct planned_store *store, embtier_sizing *sizing_out);
embtier_status engine_simulation_open(const struct planned_store *store, uint64_t one_in,
                                      embtier_simulation **simulation_out);
size_t engine_simulation_tables(const embtier_simulation *simulation);
/* Gives each table's counts in counts_out, an array that belongs to the simulation. */
embtier_status engine_simulate(embtier_simulation *simulation, bool applies, const int64_t *keys,
                               const size_t *key_counts, const size_t *call_keys,
                               const embtier_simulated **counts_out);
void engine_simulation_close(embtier_simulation *simulation);

/* ---- What the argument checks need to know (calls.c) ---- */

/* Turns a caller's handle into its table, which stays in memory until the release. Returns
 * EMBTIER_INVALID for NULL, EMBTIER_FORKED, or EMBTIER_NOT_FOUND if the table was dropped. */
embtier_status engine_hold_table(embtier_table *handle, embtier_table **table_out);
void engine_release_table(const embtier_table *table);
/* It works even for the handle of a dropped table. */
embtier_store *engine_store_of_handle(const embtier_table *handle);
const struct table_definition *engine_definition(const embtier_table *table);
uint64_t engine_table_serial(const embtier_table *table);

embtier_status engine_check_process(const embtier_store *store);
struct scratch_pool *engine_scratch(embtier_store *store);
/* Returns NULL if the store has no GPU tier. */
const struct gpu *engine_gpu(const embtier_store *store);

#endif
