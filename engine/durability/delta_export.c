/* Writing a delta: the difference between two stored commits, found from their bitmaps and footers.
 *
 * A record that is live in both commits did not change. Any other live record is either new content
 * or compaction's copy; its commit field tells which. If a record died and its key has no newer
 * record, the key was removed.
 *
 * If the base has a bridge, the delta must also apply at that earlier commit, whose bitmaps are
 * gone. In that case the commit fields of all live records are examined. */
#include <inttypes.h>

#include "engine/durability/commit.h"
#include "engine/durability/delta.h"
#include "engine/durability/pack.h"
#include "tiers/ssd/commit_reader.h"

struct chunk_writer {
    struct stream *stream;
    struct row_layout layout;
};

static embtier_status put_rows(void *context, struct ssd_record *records, size_t count)
{
    const struct chunk_writer *writer = context;
    struct stream *stream = writer->stream;
    stream_put32(stream, (uint32_t)count);
    for (size_t i = 0; i < count; i++) stream_put64(stream, (uint64_t)records[i].head.key);
    for (size_t i = 0; i < count; i++) stream_put64(stream, records[i].head.timestamp);
    for (size_t i = 0; i < count; i++) stream_put32(stream, records[i].head.count);
    for (size_t i = 0; i < count; i++)
        stream_put(stream, records[i].weights, writer->layout.weight_bytes);
    for (size_t i = 0; i < count; i++)
        stream_put(stream, records[i].state, writer->layout.state_bytes);
    return stream->status;
}

static embtier_status put_removed(void *context, struct ssd_record *records, size_t count)
{
    struct stream *stream = context;
    stream_put32(stream, (uint32_t)count);
    for (size_t i = 0; i < count; i++) stream_put64(stream, (uint64_t)records[i].head.key);
    return stream->status;
}

/* Returns whether the table has the attached segments that it had before. A delta that held the
 * whole table has given it others. */
static bool keeps_attached(const struct manifest_table *table, const struct manifest_table *before)
{
    for (size_t s = 0; table->tensor && s < table->segment_count; s++)
        if (manifest_segment_is_attached(&table->segments[s]))
            return manifest_find_segment(before, table->segments[s].id) != NULL;
    return true;
}

/* Returns the base's version of a table, or NULL if the delta must hold all of its rows. */
static const struct manifest_table *table_before(const struct manifest *base,
                                                 const struct manifest_table *table)
{
    const struct manifest_table *before = manifest_find_table(base, table->definition.id);
    uint64_t since = base->bridge.state_id ? base->bridge.commit : base->number;
    return before && !before->whole && table->rolled_back <= since &&
                   before->hash_seed == table->hash_seed && keeps_attached(table, before)
               ? before
               : NULL;
}

/* Writes the changed rows, and then the removed keys, of the end commit's table t. */
static embtier_status put_table(embtier_store *store, struct stream *stream,
                                struct commit_reader *base, struct commit_reader *end, size_t t)
{
    const struct manifest_table *table = &end->manifest.tables[t];
    const struct manifest_table *before = table_before(&base->manifest, table);
    struct bridge bridge = base->manifest.bridge;
    uint64_t base_commit = bridge.state_id ? bridge.commit : base->manifest.number;
    struct record_set born = {.table = end->tables[t], .attached = ATTACHED_SKIPPED};
    struct record_set dead = {.table = before ? base->tables[before - base->manifest.tables]
                                              : end->tables[t]};
    struct scratch_pool *pool = &store->scratch;
    struct chunk_writer writer = {stream, definition_row_layout(&table->definition)};

    embtier_status status =
        record_set_add_difference(&born, table, bridge.state_id ? NULL : before);
    /* The whole of an attached table is its difference from its tensor. */
    if (status == EMBTIER_OK && !before)
        status = record_set_add_hidden(&dead, table);
    else if (status == EMBTIER_OK && table->last_removal > base_commit)
        status = record_set_add_difference(&dead, before, table);
    if (status == EMBTIER_OK && (before || table->tensor))
        status =
            record_sets_reduce(&born, &dead, before ? base_commit : 0, end->manifest.number,
                               overlay_limit(store, manifest_live_records(&end->manifest)), pool);
    if (!stream_keep(stream, status) ||
        !stream_keep(stream, record_set_read_all(&born, pool, put_rows, &writer, NULL)))
        goto done;
    stream_put32(stream, 0);
    if (stream->status == EMBTIER_OK &&
        stream_keep(stream, record_set_read_heads(&dead, pool, put_removed, stream)))
        stream_put32(stream, 0);
done:
    record_set_free(&born);
    record_set_free(&dead);
    return stream->status;
}

static embtier_status write_delta(embtier_store *store, const char *file,
                                  struct commit_reader *base, struct commit_reader *end)
{
    const struct manifest *manifest = &end->manifest;
    struct stream stream;
    stream_create(&stream, file, DELTA_MAGIC);
    stream_put64(&stream, base->manifest.state_id);
    stream_put64(&stream, manifest->state_id);
    stream_put64(&stream, base->manifest.bridge.state_id);
    stream_put_array(&stream, manifest->meta, manifest->meta_bytes, 1);
    stream_put32(&stream, (uint32_t)manifest->table_count);
    for (size_t t = 0; t < manifest->table_count; t++)
        manifest_put_table(&stream, &manifest->tables[t],
                           !table_before(&base->manifest, &manifest->tables[t]));
    for (size_t t = 0; t < manifest->table_count && stream.status == EMBTIER_OK; t++)
        put_table(store, &stream, base, end, t);
    return stream_close(&stream);
}

/* Checks that base is an earlier commit of this store. It takes STATE_LOCK. */
static embtier_status check_ancestor(embtier_store *store, const struct manifest *base,
                                     const char *since)
{
    mutex_lock(&store->state_lock);
    bool descends = manifest_descends_from(&store->manifest, base);
    mutex_unlock(&store->state_lock);
    if (descends) return EMBTIER_OK;
    return fail(EMBTIER_MISMATCH,
                "'%s', at commit %" PRIu64
                ", is not an earlier state of '%s'; name a snapshot of this store "
                "that has not been written to",
                since, base->number, store->directory.text);
}

/* Opens the snapshot that the delta starts from. */
static embtier_status open_base(embtier_store *store, const char *since_path,
                                struct path *since_out, struct commit_reader *base)
{
    embtier_status status = path_absolute(since_path, since_out);
    if (status == EMBTIER_OK) status = commit_reader_open_newest(base, since_out->text, store->io);
    return status == EMBTIER_OK ? check_ancestor(store, &base->manifest, since_out->text) : status;
}

embtier_status store_export_delta(embtier_store *store, const char *file, const char *since_path)
{
    struct path target, since;
    struct commit_reader base = {0}, end = {0};
    uint64_t number = 0;
    embtier_status status = path_absolute(file, &target);
    if (status == EMBTIER_OK) status = open_base(store, since_path, &since, &base);
    /* Start the new epoch before the commit, so that a removal which misses this delta is marked
     * with it. See set_bridge in snapshot.c. */
    uint64_t epoch = ++store->export_epoch;
    if (status != EMBTIER_OK) goto done;

    status = store_pin_commit(store, false, &end.lock, &number);
    if (status != EMBTIER_OK) goto done;
    status = commit_reader_open(&end, store->directory.text, number, store->io);
    if (status != EMBTIER_OK) goto done;

    status = directory_make_parents(target.text);
    if (status != EMBTIER_OK) goto done;
    status = write_delta(store, target.text, &base, &end);
    if (status != EMBTIER_OK) goto done;

    mutex_lock(&store->state_lock);
    store->durability->last_export.end = (struct bridge){number, end.manifest.state_id};
    store->durability->last_export.epoch = epoch;
    mutex_unlock(&store->state_lock);
done:
    commit_reader_close(&base);
    commit_reader_close(&end);
    return status;
}
