/* Applying a delta. One parser reads the file twice: first to validate all of it, and then to stage
 * its rows.
 *
 * Staged rows are in the log, but the key index does not point at them. The log is committed with
 * those rows live and the ones that they replace dead. Only then do the tables change, as in a
 * reader's refresh. So a failure at any point can be rolled back. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/interrupt.h"
#include "engine/catalog/catalog.h"
#include "engine/catalog/sizing.h"
#include "engine/core/locks.h"
#include "engine/durability/commit.h"
#include "engine/durability/compact.h"
#include "engine/durability/delta.h"
#include "engine/durability/files.h"
#include "engine/durability/lost_rows.h"
#include "engine/durability/table_update.h"

struct delta {

    embtier_store *store;
    struct stream stream;
    struct manifest head; /* The delta's header: a manifest with no segments. */
    uint64_t base_state, bridge_state;
    /* One of each for every table of the head. NULL during the validating pass. */
    struct table_update *updates;
    struct record_set *before; /* The records that were live, to revive after a failure. */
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

/* Adds appended records to the update. Afterwards each has the address to discard: its key's
 * previous one or, from a failure on, its own. */
static embtier_status index_rows(struct table_update *update, struct ssd_record *records,
                                 size_t count)
{
    if (update->is_new) return ssd_link_unseen(update->table->ssd, records, count);
    for (size_t i = 0; i < count; i++) {
        uint64_t old = 0;
        embtier_status status = table_update_put(update, &records[i], false, &old);
        if (status != EMBTIER_OK) return status;
        records[i].address = old;
    }
    return EMBTIER_OK;
}

static embtier_status stage_rows(struct table_update *update, struct ssd_record *records,
                                 size_t count)
{
    embtier_table *table = update->table;
    embtier_status status = ssd_append(table->ssd, STREAM_FRESH, records, count);
    if (status != EMBTIER_OK) return status;
    status = index_rows(update, records, count);
    ssd_discard(table->ssd, records, count);
    return status == EMBTIER_OK ? log_throttle(table->store->log) : status;
}

/* Stages the removal of a key. It has no effect on a key that the delta also sets, whose old record
 * is already dead. */
static embtier_status stage_removal(void *context, int64_t key, uint64_t address)
{
    struct table_update *update = context;
    if (!address) return EMBTIER_OK;

    ssd_discard(update->table->ssd, &(struct ssd_record){.address = address}, 1);
    return table_update_remove(update, key, address);
}

/* ---- Parsing. With a NULL update, the rows and keys are only validated. ---- */

/* Reads one chunk of rows. Returns false at the end of the table's rows, or on a failure. */
static bool get_rows(struct stream *stream, struct scratch *scratch,
                     const struct table_definition *definition, struct table_update *update)
{
    size_t count = stream_get32(stream), row_bytes = definition_row_layout(definition).row_bytes;
    bool bounded =
        count <= DELTA_CHUNK_KEYS && (count == 1 || count * row_bytes <= DELTA_CHUNK_BYTES);
    if (!stream_require(stream, bounded, "a chunk is too long") || count == 0) return false;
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
           stream_keep(stream, update ? stage_rows(update, records, count) : interrupt_poll());
}

/* Reads one chunk of removed keys. Returns false at the end of them, or on a failure. */
static bool get_removed(struct stream *stream, struct table_update *update)
{
    size_t count = 0;
    int64_t *keys = stream_get_array(stream, DELTA_CHUNK_KEYS, sizeof *keys, &count);
    for (size_t i = 0; update && !update->is_new && i < count && stream->status == EMBTIER_OK;
         i++) {
        uint64_t address = ssd_address(update->table->ssd, keys[i]);
        stream_keep(stream, stage_removal(update, keys[i], address));
    }
    free(keys);
    return count > 0 && stream->status == EMBTIER_OK;
}

static void get_body(struct delta *delta)
{
    struct stream *stream = &delta->stream;
    struct scratch_pool *pool = &delta->store->scratch;
    for (size_t t = 0; t < delta->head.table_count && stream->status == EMBTIER_OK; t++) {
        const struct manifest_table *stored = &delta->head.tables[t];
        struct table_update *update = delta->updates ? &delta->updates[t] : NULL;
        for (bool more = true; more;) {
            struct scratch *scratch = scratch_borrow(pool);
            more = get_rows(stream, scratch, &stored->definition, update);
            scratch_return(pool, scratch);
        }
        while (get_removed(stream, update)) continue;
        /* The delta has all of this table's rows, so remove every key that it did not set. */
        if (update && stored->whole && !update->is_new && stream->status == EMBTIER_OK)
            stream_keep(stream,
                        table_find_keys(update->table, &delta->before[t], stage_removal, update));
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
        const struct table_definition *definition = &delta->head.tables[t].definition;
        struct table_update *update = &delta->updates[t];
        status = table_update_begin(update, store, definition, false);
        tables[t] = update->table;
        if (status != EMBTIER_OK || update->is_new) continue;
        delta->before[t].table = update->table->ssd;
        status = kept++ == t ? record_set_add_live(&delta->before[t], NULL)
                             : fail_damaged(delta->stream.path.text, "its tables are out of order");
    }
    if (status == EMBTIER_OK)
        status = sizing_check_batches(store, (struct table_span){tables, kept},
                                      (struct table_span){tables + kept, count - kept});
    free(tables);
    return status;
}

/* Finishes a table's update or, if it was not published, rolls it back. */
static void end_table(struct table_update *update, struct record_set *before)
{
    if (!update->published && before->table) record_set_revive(before);
    table_update_end(update);
    record_set_free(before);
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
    for (size_t t = 0; t < head->table_count; t++) end_table(&delta->updates[t], &delta->before[t]);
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
    delta->before = calloc(delta->head.table_count + 1, sizeof *delta->before);
    if (!delta->updates || !delta->before) return fail_memory();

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
    free(delta.before);
    manifest_free(&delta.head);
    stream_close(&delta.stream);
    return status;
}
