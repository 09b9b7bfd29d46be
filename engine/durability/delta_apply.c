/* Applying a delta. One parser reads the file twice: first to validate all of it, and then to stage
 * its rows.
 *
 * Staged rows are in the log, but the key index does not point at them. The log is committed with
 * those rows live and the ones that they replace dead. Only then do the tables change, as in a
 * reader's refresh. So a failure at any point can be rolled back.
 *
 * A table with more changes than an overlay may hold is built anew instead, as packed segments. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/interrupt.h"
#include "engine/access/batch.h"
#include "engine/catalog/catalog.h"
#include "engine/catalog/sizing.h"
#include "engine/core/locks.h"
#include "engine/durability/commit.h"
#include "engine/durability/compact.h"
#include "engine/durability/delta.h"
#include "engine/durability/files.h"
#include "engine/durability/pack.h"
#include "engine/durability/table_update.h"
#include "tiers/ssd/attached.h"
#include "tiers/ssd/packer.h"

struct delta {

    embtier_store *store;
    struct stream stream;
    struct manifest head; /* The delta's header: a manifest with no segments. */
    uint64_t base_state, bridge_state;
    uint64_t changes[EMBTIER_MAX_TABLES]; /* Each table's rows and removed keys. */
    struct table_update
        *updates; /* One for every table of the head. NULL during the validating pass. */
};

/* Where one table's changes go. With a NULL update, they are only validated. */
struct staging {
    struct table_update *update;
    struct packer *packer; /* NULL if they go to the log. */
    uint64_t changes;
};

static void get_head(struct delta *delta)
{
    struct stream *stream = &delta->stream;
    struct manifest *head = &delta->head;
    delta->base_state = stream_get64(stream);
    head->state_id = stream_get64(stream);
    delta->bridge_state = stream->version >= 2 ? stream_get64(stream) : 0;
    head->meta = stream_get_array(stream, EMBTIER_MAX_META_BYTES, 1, &head->meta_bytes);
    size_t count = stream_get32(stream);
    stream_require(stream, count <= EMBTIER_MAX_TABLES, "it lists too many tables");
    for (size_t t = 0; t < count && stream->status == EMBTIER_OK; t++)
        manifest_get_table(stream, head);
}

/* ---- Staging. It needs COMMIT_LOCK, WRITE_BARRIER exclusively, and COMPACT_LOCK. ---- */

static embtier_status doom_record(struct table_update *update, int64_t key, uint64_t address,
                                  bool removes)
{
    embtier_status status = record_set_add(overlay_dead(update->overlay), address);
    return status == EMBTIER_OK && removes ? table_update_remove(update, key) : status;
}

/* Adds the present records of these keys to the overlay's dead ones. With removes, it also stages
 * the removal of those keys that the delta does not set. */
static embtier_status doom_records(struct table_update *update, const int64_t *keys, size_t count,
                                   bool removes)
{
    embtier_table *table = update->table;
    struct batch batch;
    embtier_status status =
        batch_find(&batch, table, keys, count, removes ? FOR_REMOVAL : FOR_UPSERT);
    for (uint32_t s = 0; s < table->store->stripe_count && status == EMBTIER_OK; s++) {
        const struct stripe_batch *stripe = &batch.tables->stripes[s];
        for (uint32_t hit = 0; hit < stripe->hit_count && status == EMBTIER_OK; hit++) {
            int64_t key = table_key(table, stripe->hashes[stripe->hit_uniques[hit]]);
            status = doom_record(update, key, ssd_address(table->ssd, key), removes);
        }
        for (const struct ssd_record *record = stripe->records;
             record < stripe->records + stripe->miss_count && status == EMBTIER_OK; record++)
            if (record->address)
                status = doom_record(update, record->head.key, record->address, removes);
    }
    batch_end(&batch);
    return status;
}

/* An attached table that is new or replaced starts with all rows of its tensor. */
static bool starts_from_tensor(const struct table_update *update)
{
    return !update->overlay && update->table->definition.tensor_id;
}

/* Adds appended records to the update. Afterwards each has an address to discard, or 0. */
static embtier_status index_rows(struct table_update *update, struct ssd_record *records,
                                 size_t count)
{
    for (size_t i = 0; starts_from_tensor(update) && i < count; i++)
        ssd_hide_attached(update->ssd, records[i].head.key);
    if (!update->overlay) return ssd_link_unseen(update->ssd, records, count);
    for (size_t i = 0; i < count; i++) {
        embtier_status status = table_update_put(update, &records[i], false, &(uint64_t){0});
        if (status != EMBTIER_OK) return status;
        records[i].address = 0;
    }
    return EMBTIER_OK;
}

static embtier_status stage_rows(const struct staging *staging, const int64_t *keys,
                                 struct ssd_record *records, size_t count)
{
    struct table_update *update = staging->update;
    struct log *log = update->table->store->log;
    for (size_t i = 0; i < count; i++) records[i].head.commit = log_commit_field(log);
    if (staging->packer) return packer_add(staging->packer, records, count);
    embtier_status status = update->overlay ? doom_records(update, keys, count, false) : EMBTIER_OK;
    if (status == EMBTIER_OK) status = ssd_append(update->ssd, STREAM_FRESH, records, count);
    if (status != EMBTIER_OK) return status;
    status = index_rows(update, records, count);
    ssd_discard(update->ssd, records, count);
    return status == EMBTIER_OK ? log_throttle(log) : status;
}

static embtier_status stage_removals(const struct staging *staging, const int64_t *keys,
                                     size_t count)
{
    if (staging->update->overlay) return doom_records(staging->update, keys, count, true);
    for (size_t i = 0; starts_from_tensor(staging->update) && i < count; i++)
        ssd_hide_attached(staging->update->ssd, keys[i]);
    embtier_status status = EMBTIER_OK;
    for (size_t i = 0; staging->packer && i < count && status == EMBTIER_OK; i++)
        status = packer_remove(staging->packer, keys[i]);
    return status;
}

static bool is_rebuilt(const struct delta *delta, size_t t)
{
    const struct table_definition *definition = &delta->head.tables[t].definition;
    const embtier_table *table = table_with_id(delta->store, definition->id);
    uint64_t rows = max_u64(delta->changes[t], table ? table->rows : 0);
    return delta->changes[t] > overlay_limit(delta->store, rows) && !definition->tensor_id &&
           !definition_is_counts(definition);
}

static embtier_status keep_records(void *packer, struct ssd_record *records, size_t count)
{
    return packer_add(packer, records, count);
}

/* Starts the packer of a table that is built anew, with the rows that the table has so far. */
static embtier_status start_packer(struct staging *staging, bool keeps_rows)
{
    embtier_table *table = staging->update->table;
    struct scratch_pool *pool = &table->store->scratch;
    staging->packer =
        packer_create(&(struct packer_options){staging->update->ssd, pool, SEGMENT_HASHED, 0,
                                               UINT64_MAX, .has_heads = true, .has_state = true});
    if (!staging->packer) return fail_memory();
    struct record_set set = {.table = table->ssd};
    embtier_status status = keeps_rows ? record_set_add_live(&set, NULL) : EMBTIER_OK;
    if (status == EMBTIER_OK)
        status = record_set_read_all(&set, pool, keep_records, staging->packer, NULL);
    record_set_free(&set);
    return status;
}

/* ---- Parsing ---- */

/* Reads one chunk of rows. Returns false at the end of the table's rows, or on a failure. */
static bool get_rows(struct stream *stream, struct scratch *scratch,
                     const struct table_definition *definition, struct staging *staging)
{
    size_t count = stream_get32(stream), row_bytes = definition_row_layout(definition).row_bytes;
    bool bounded =
        count <= DELTA_CHUNK_KEYS && (count == 1 || count * row_bytes <= DELTA_CHUNK_BYTES);
    if (!stream_require(stream, bounded, "a chunk is too long") || count == 0) return false;
    staging->changes += count;
    size_t bytes = count * (sizeof(int64_t) + sizeof(uint64_t) + sizeof(uint32_t) + row_bytes);
    int64_t *keys = scratch_alloc(scratch, bytes);
    struct ssd_record *records = scratch_alloc(scratch, count * sizeof *records);
    if (!records) return stream_keep(stream, fail_memory());
    stream_get(stream, keys, bytes);
    uint64_t *timestamps = (uint64_t *)(keys + count);
    uint32_t *counts = (uint32_t *)(timestamps + count);
    size_t weight_bytes = row_format(definition->row_type, definition->dim).stored_bytes;
    uint8_t *weights = (uint8_t *)(counts + count), *state = weights + count * weight_bytes;
    for (size_t i = 0; i < count; i++) {
        stream_require(stream, timestamps[i] <= MAX_TIMESTAMP, "a timestamp is out of range");
        records[i] = (struct ssd_record){.head = {keys[i], timestamps[i], counts[i], 0},
                                         .weights = weights + i * weight_bytes,
                                         .state = state + i * (row_bytes - weight_bytes)};
    }
    return stream->status == EMBTIER_OK &&
           stream_keep(stream, staging->update ? stage_rows(staging, keys, records, count)
                                               : interrupt_poll());
}

/* Reads one chunk of removed keys. Returns false at the end of them, or on a failure. */
static bool get_removed(struct stream *stream, struct staging *staging)
{
    size_t count = 0;
    int64_t *keys = stream_get_array(stream, DELTA_CHUNK_KEYS, sizeof *keys, &count);
    staging->changes += count;
    if (staging->update && count > 0 && stream->status == EMBTIER_OK)
        stream_keep(stream, stage_removals(staging, keys, count));
    free(keys);
    return count > 0 && stream->status == EMBTIER_OK;
}

static void get_body(struct delta *delta)
{
    struct stream *stream = &delta->stream;
    struct scratch_pool *pool = &delta->store->scratch;
    for (size_t t = 0; t < delta->head.table_count && stream->status == EMBTIER_OK; t++) {
        const struct manifest_table *stored = &delta->head.tables[t];
        struct staging staging = {.update = delta->updates ? &delta->updates[t] : NULL};
        if (staging.update && is_rebuilt(delta, t) &&
            !stream_keep(stream, start_packer(&staging, !stored->whole))) {
            packer_free(staging.packer);
            break;
        }
        for (bool more = true; more;) {
            struct scratch *scratch = scratch_borrow(pool);
            more = get_rows(stream, scratch, &stored->definition, &staging);
            scratch_return(pool, scratch);
        }
        while (get_removed(stream, &staging)) continue;
        if (staging.packer && stream->status == EMBTIER_OK)
            stream_keep(stream, packer_finish(staging.packer, NULL, NULL));
        packer_free(staging.packer);
        if (!staging.update) delta->changes[t] = staging.changes;
    }
    stream_expect_end(stream);
}

/* ---- The tables ---- */

/* Checks that the store is in the state that the delta starts from. Needs COMMIT_LOCK. */
static embtier_status check_base(const struct delta *delta)
{
    const embtier_store *store = delta->store;
    const struct manifest *head = &delta->head;
    uint64_t state = store->manifest.state_id;
    const char *cause = NULL;
    if (store->changed)
        cause = "the store has changed since its last commit";
    else if (state != delta->base_state && state != delta->bridge_state)
        cause = state == head->state_id ? "it is applied already"
                                        : "it is out of order, or from another store";
    for (size_t t = 0; t < head->table_count && !cause; t++) {
        const embtier_table *table = table_with_id(store, head->tables[t].definition.id);
        if (table && table_check_named(table) != EMBTIER_OK) return EMBTIER_CORRUPT;
        if (table &&
            definition_check_same(&table->definition, &head->tables[t].definition) != EMBTIER_OK)
            cause = "it disagrees about a table";
    }
    if (!cause) return EMBTIER_OK;
    return fail(
        EMBTIER_MISMATCH,
        "the delta '%s' does not start where this store stands: %s (its base is state %016" PRIx64
        ", the store's is %016" PRIx64
        "); apply deltas in order to an unchanged copy of their first snapshot",
        delta->stream.path.text, cause, delta->base_state, state);
}

/* Finds each of the delta's tables, or creates it unlisted, and checks that the store's budget fits
 * them all. The head lists tables oldest first, so existing ones must precede new ones. */
static embtier_status begin_tables(struct delta *delta)
{
    embtier_store *store = delta->store;
    embtier_table **tables = calloc(delta->head.table_count + 1, sizeof(embtier_table *));
    if (!tables) return fail_memory();
    size_t count = delta->head.table_count, kept = 0;
    embtier_status status = EMBTIER_OK;
    for (size_t t = 0; t < count && status == EMBTIER_OK; t++) {
        const struct manifest_table *head = &delta->head.tables[t];
        struct table_update *update = &delta->updates[t];
        status = table_update_begin(update, store, head, head->whole || is_rebuilt(delta, t));
        if (status == EMBTIER_OK && starts_from_tensor(update))
            status = ssd_attach(update->ssd, head->tensor, &store->scratch);
        tables[t] = update->table;
        if (status != EMBTIER_OK || update->is_new) continue;
        if (update->replaces) table_mark_removal(update->table);
        if (kept++ != t)
            status = fail_damaged(delta->stream.path.text, "its tables are out of order");
    }
    if (status == EMBTIER_OK)
        status = sizing_check_batches(store, (struct table_span){tables, kept},
                                      (struct table_span){tables + kept, count - kept});
    free(tables);
    return status;
}

/* Needs COMMIT_LOCK, and WRITE_BARRIER exclusively. */
static embtier_status stage_and_commit(struct delta *delta)
{
    embtier_store *store = delta->store;
    const struct manifest *head = &delta->head;
    struct failure failure = {0};
    mutex_lock(&store->compact_lock);
    if (stream_keep(&delta->stream, begin_tables(delta))) get_body(delta);
    const struct commit_request request = {.meta = head->meta ? head->meta : (const void *)"",
                                           .meta_bytes = head->meta_bytes,
                                           .barrier_held = true,
                                           .staged = &(struct staged_tables){head, delta->updates}};
    failure_keep(&failure, delta->stream.status == EMBTIER_OK ? commit_once(store, &request)
                                                              : delta->stream.status);
    for (size_t t = 0; t < head->table_count; t++) table_update_end(&delta->updates[t]);
    mutex_unlock(&store->compact_lock);

    if (failure.status == EMBTIER_OK) {
        /* Only now can the replaced rows be compacted, and their files deleted. */
        compact_for_commit(store);
        commit_locked(store,
                      &(struct commit_request){.only_if_changed = true, .barrier_held = true});
        files_delete_obsolete(store);
    } else {
        /* The staged records are dead, so sealing their segments frees them. */
        log_seal(store->log, true);
        log_resume(store->log);
        log_sweep(store->log);
    }
    return failure_raise(&failure);
}

static embtier_status check_then_apply(struct delta *delta)
{
    embtier_store *store = delta->store;
    struct stream *stream = &delta->stream;
    get_head(delta);
    /* Check the base early, so that a delta which does not apply is refused cheaply. It is checked
     * again below, with writes held off. */
    mutex_lock(&store->commit_lock);
    if (stream->status == EMBTIER_OK) stream_keep(stream, check_base(delta));
    mutex_unlock(&store->commit_lock);
    /* The first pass validates the file, and changes nothing. */
    get_body(delta);
    manifest_free(&delta->head);
    stream_rewind(stream, DELTA_MAGIC);
    get_head(delta);
    if (stream->status != EMBTIER_OK) return stream->status;
    delta->updates = calloc(delta->head.table_count + 1, sizeof *delta->updates);

    if (!delta->updates) return fail_memory();

    mutex_lock(&store->commit_lock);
    rwlock_lock_exclusive(&store->write_barrier);
    embtier_status status = log_resume(store->log);
    if (status == EMBTIER_OK) status = log_check_writable(store->log);
    if (status == EMBTIER_OK) status = check_base(delta);
    if (status == EMBTIER_OK) status = stage_and_commit(delta);
    rwlock_unlock(&store->write_barrier);
    mutex_unlock(&store->commit_lock);
    return status;
}

embtier_status store_apply_delta(embtier_store *store, const char *file)
{
    struct path path;
    embtier_status status = path_absolute(file, &path);
    if (status != EMBTIER_OK) return status;
    struct delta delta = {.store = store};
    stream_open(&delta.stream, path.text, DELTA_MAGIC);
    status = check_then_apply(&delta);
    free(delta.updates);

    manifest_free(&delta.head);
    stream_close(&delta.stream);
    if (status == EMBTIER_OK && !store->durability->background_running)
        pack_large_tables(store, false);
    return status;
}
