/* Reading and writing rows in the host's tiers: the cache, and the log behind it. A store with a
 * GPU comes here for what the GPU lacks.
 *
 * A write that fails changes nothing. A write needs its tables locked by store_lock_writing, and a
 * read by store_lock_reading. No stripe may be held. */
#ifndef ENGINE_ACCESS_ACCESS_H
#define ENGINE_ACCESS_ACCESS_H

#include "engine/core/table.h"

/* ---- Reads (lookup.c, contains.c, gradients.c, reload.c) ---- */

/* With CALL_PREFETCH, it only brings the rows into the cache. */
embtier_status store_lookup(embtier_store *store, const struct feature *features, size_t count,
                            enum call_kind kind);
/* Returns WOULD_WAIT if a row would have to be read from the SSD. */
embtier_status store_try_lookup(embtier_store *store, const struct feature *features, size_t count);
embtier_status table_contains(embtier_table *table, const int64_t *keys, size_t count,
                              uint8_t *found_out);
embtier_status store_gradient_norm(embtier_store *store, const struct feature *features,
                                   size_t count, double *norm_out);
/* Caches the keys' rows with that use count, in memory that holds no row. If it fails, they are
 * just not cached. */
void table_reload(embtier_table *table, const int64_t *keys, size_t count, uint32_t uses);
/* Says that about that many rows will be reloaded, so that the cache's index grows only once. */
void table_expect_cached(embtier_table *table, uint64_t rows);

/* A lookup counts into a tally of its own, and adds that to the store's only once it has succeeded.
 */
void counters_add(struct counters *counters, const struct counters *tally);

/* ---- Writes (apply.c, upsert.c, remove.c) ---- */

/* Takes one optimizer step on each of the features' tables. */
embtier_status store_apply(embtier_store *store, const struct feature *features, size_t count);

/* The rows of distinct keys, as the GPU has stepped them. A head's state is GPU_OVERFLOWS if the
 * step must be refused should its key get a row. */
struct stepped_rows {
    embtier_table *table;
    const int64_t *keys;
    size_t count;
    struct gpu_rows rows;
};

/* Takes one step on each table, as store_apply does, but copies the rows and computes none. The
 * head of each row that it stores gets its count and timestamp, and becomes GPU_CLEAN. */
embtier_status store_apply_stepped(embtier_store *store, const struct stepped_rows *stepped,
                                   size_t tables);
/* An upsert or a removal takes at most one feature for each table. A failure changes no table. */
embtier_status store_upsert(embtier_store *store, const struct feature *features, size_t count);
embtier_status store_remove(const struct feature *features, size_t count, size_t *removed_out);
embtier_status table_upsert(embtier_table *table, const int64_t *keys, size_t count,
                            const void *rows, const embtier_call_options *options);
embtier_status table_insert(embtier_table *table, const int64_t *keys, size_t count,
                            const void *rows, const embtier_call_options *options,
                            size_t *inserted_out);
/* Checks an upsert's timestamps, and points *rows at its rows in the table's own type, converted in
 * scratch if need be. Fails if a value does not fit. It needs no lock. */
embtier_status table_encode_rows(const embtier_table *table, const int64_t *keys, size_t count,
                                 const void **rows, const embtier_call_options *options,
                                 struct scratch *scratch);
/* Upserts rows that come back from the GPU. If used, they displace other rows under any policy. */
embtier_status table_put_records(embtier_table *table, const int64_t *keys,
                                 const struct ssd_record *records, size_t count, bool used);
/* removed_out gets how many of the keys were present. */
embtier_status table_remove(embtier_table *table, const int64_t *keys, size_t count,
                            size_t *removed_out);
/* For a table with no base, as a table of counts is. It cannot fail, and returns that number. */
size_t table_remove_logged(embtier_table *table, const int64_t *keys, size_t count);

#endif
