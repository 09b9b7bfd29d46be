/* Applying a delta. One parser reads the file twice: to check all of it, then to change the rows.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/interrupt.h"
#include "engine/delta.h"

/* The head of a delta has what a manifest does, less the segments. */
static void get_head(struct stream *stream, uint64_t *base_state_out, struct manifest *head)
{
    *base_state_out = stream_get64(stream);
    head->state_id = stream_get64(stream);
    head->meta = stream_get_array(stream, EMBTIER_MAX_META_BYTES, 1, &head->meta_bytes);
    size_t count = stream_get32(stream);
    stream_require(stream, count <= EMBTIER_MAX_TABLES, "it lists too many tables");
    for (size_t t = 0; t < count && stream->status == EMBTIER_OK; t++)
        manifest_get_table(stream, head);
}

/* Gives false at the end of the table's rows. With a NULL table they are only checked. */
static bool get_rows(struct stream *stream, struct scratch *scratch,
                     const struct table_definition *definition, embtier_table *table)
{
    size_t count = stream_get32(stream), row_bytes = definition_row_bytes(definition);
    bool bounded =
        count <= DELTA_CHUNK_KEYS && (count == 1 || count * row_bytes <= DELTA_CHUNK_BYTES);
    if (!stream_require(stream, bounded, "a chunk is too long") || count == 0) return false;
    size_t bytes = count * (sizeof(int64_t) + sizeof(uint64_t) + sizeof(uint32_t) + row_bytes);
    int64_t *keys = scratch_take(scratch, bytes);
    if (!keys) return stream_keep(stream, fail_memory());
    stream_get(stream, keys, bytes);
    embtier_call_options options = {.timestamps = (uint64_t *)(keys + count), .stored_rows = true};
    options.counts = (uint32_t *)(options.timestamps + count);
    uint8_t *weights = (uint8_t *)(options.counts + count);
    options.slots =
        (float *)(weights + count * row_format(definition->row_type, definition->dim).stored_bytes);
    for (size_t i = 0; i < count; i++)
        stream_require(stream, options.timestamps[i] <= MAX_TIMESTAMP,
                       "a timestamp is out of range");
    return stream->status == EMBTIER_OK &&
           stream_keep(stream, table ? table_upsert(table, keys, count, weights, &options)
                                     : interrupt_poll());
}

static bool get_removed(struct stream *stream, embtier_table *table)
{
    size_t count = 0;
    int64_t *keys = stream_get_array(stream, DELTA_CHUNK_KEYS, sizeof *keys, &count);
    if (count && table) table_remove(table, keys, count);
    free(keys);
    return count > 0 && stream->status == EMBTIER_OK;
}

static void get_body(struct stream *stream, embtier_store *store, const struct manifest *head,
                     bool apply)
{
    for (size_t t = 0; t < head->table_count && stream->status == EMBTIER_OK; t++) {
        const struct table_definition *definition = &head->tables[t].definition;
        embtier_table *table = apply ? table_with_id(store, definition->id) : NULL;
        for (bool more = true; more;) {
            struct scratch *scratch = scratch_borrow(&store->scratch);
            more = get_rows(stream, scratch, definition, table);
            scratch_return(&store->scratch, scratch);
        }
        while (get_removed(stream, table)) continue;
        if (table) table->step = head->tables[t].step;
    }
    stream_expect_end(stream);
}

static embtier_status check_base(const embtier_store *store, const struct manifest *head,
                                 uint64_t base_state, const char *file)
{
    const char *cause = NULL;
    if (store->changed)
        cause = "the store has changed since its last commit";
    else if (store->manifest.state_id != base_state)
        cause = store->manifest.state_id == head->state_id
                    ? "it is applied already"
                    : "it is out of order, or from another store";
    for (size_t t = 0; t < head->table_count && !cause; t++) {
        const embtier_table *table = table_with_id(store, head->tables[t].definition.id);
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
        file, cause, base_state, store->manifest.state_id);
}

/* Make the tables that the delta adds, unlisted, if the store would open again with them. room has
 * twice as many places as the delta has tables. */
static embtier_status make_tables(embtier_store *store, const struct manifest *head,
                                  embtier_table **room, struct table_span *added_out)
{
    embtier_table **kept = room, **added = room + head->table_count;
    size_t kept_count = 0, added_count = 0;
    embtier_status status = EMBTIER_OK;
    for (size_t t = 0; t < head->table_count && status == EMBTIER_OK; t++) {
        const struct table_definition *definition = &head->tables[t].definition;
        embtier_table *table = table_with_id(store, definition->id);
        if (table)
            kept[kept_count++] = table;
        else
            status = table_make_stored(store, definition, &added[added_count++]);
    }
    *added_out = (struct table_span){added, added_count};
    if (status != EMBTIER_OK) return status;
    return sizing_check_batches(store, (struct table_span){kept, kept_count}, *added_out);
}

/* A delta may be larger than memory, so there is no way back from half of one but to reopen. */
static embtier_status apply_checked(embtier_store *store, struct stream *stream,
                                    const struct manifest *head, struct table_span added)
{
    pthread_rwlock_wrlock(&store->gate);
    for (size_t t = store->table_count; t-- > 0;)
        if (!manifest_find_table(head, store->tables[t]->definition.id))
            table_drop(store->tables[t]);
    /* None is dirty, since the store has not changed. */
    for (size_t t = 0; t < store->table_count; t++) front_clear(store->tables[t]);
    for (size_t t = 0; t < added.count; t++) table_list(added.tables[t]);
    get_body(stream, store, head, true);
    pthread_rwlock_unlock(&store->gate);
    struct commit_request request = {.meta = head->meta ? head->meta : (const void *)"",
                                     .meta_bytes = head->meta_bytes,
                                     .writes_held = true,
                                     .state_id = &head->state_id};
    return log_refuse_writes(
        store->log, stream->status == EMBTIER_OK ? commit_locked(store, &request) : stream->status);
}

static embtier_status check_then_apply(embtier_store *store, struct stream *stream,
                                       struct manifest *head)
{
    uint64_t base_state = 0;
    get_head(stream, &base_state, head);
    /* So that trying a delta which does not fit costs little. */
    pthread_mutex_lock(&store->commit_lock);
    if (stream->status == EMBTIER_OK)
        stream_keep(stream, check_base(store, head, base_state, stream->path.text));
    pthread_mutex_unlock(&store->commit_lock);
    get_body(stream, store, head, false);
    manifest_free(head);
    stream_rewind(stream, DELTA_MAGIC);
    get_head(stream, &base_state, head);
    if (stream->status != EMBTIER_OK) return stream->status;
    embtier_table **room = calloc(2 * head->table_count + 1, sizeof *room);
    if (!room) return fail_memory();

    struct table_span added = {0};
    pthread_mutex_lock(&store->commit_lock);
    pthread_rwlock_wrlock(&store->writes);
    embtier_status status = log_check_writable(store->log);
    if (status == EMBTIER_OK) status = check_base(store, head, base_state, stream->path.text);
    if (status == EMBTIER_OK) status = make_tables(store, head, room, &added);
    if (status == EMBTIER_OK) status = apply_checked(store, stream, head, added);
    pthread_rwlock_unlock(&store->writes);
    pthread_mutex_unlock(&store->commit_lock);
    free(room);
    return status;
}

embtier_status store_apply_delta(embtier_store *store, const char *file)
{
    struct path path;
    embtier_status status = store_check_stored(store, "a delta");
    if (status == EMBTIER_OK) status = store_check_writable(store);
    if (status == EMBTIER_OK) status = path_absolute(file, &path);
    if (status != EMBTIER_OK) return status;
    struct stream stream;
    struct manifest head = {0};
    stream_open(&stream, path.text, DELTA_MAGIC);
    status = check_then_apply(store, &stream, &head);
    manifest_free(&head);
    stream_close(&stream);
    return status;
}
