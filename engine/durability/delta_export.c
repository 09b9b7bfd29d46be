/* Writing a delta: the difference between two stored commits, found from their bitmaps and footers.
 *
 * A record that is live in both, in the same place, did not change. Any other live record is new
 * content or compaction's copy, which its commit stamp tells apart. A record that died, and whose
 * key has no such successor, was removed.
 *
 * If the base has a bridge, the delta must also apply at that earlier commit, whose bitmaps are
 * gone. So the stamps of all live records are looked at. */
#include <inttypes.h>

#include "engine/durability/delta.h"
#include "tiers/ssd/commit_reader.h"

struct table_delta {
    struct stream *stream;
    uint64_t base_commit, end_commit, hash_seed;
    struct record_set born, dead;
    struct key_index gone; /* The keys of dead records, until a successor turns up. */
};

static uint64_t hash_of(const struct table_delta *delta, int64_t key)
{
    return mix((uint64_t)key ^ delta->hash_seed);
}

static embtier_status note_dead(void *context, struct segment *segment, const struct footer *footer,
                                struct footer_place place)
{
    (void)place;
    struct table_delta *delta = context;
    embtier_status status = EMBTIER_OK;
    for (uint32_t i = 0; i < footer->record_count && status == EMBTIER_OK; i++) {
        uint64_t address = log_address(segment, footer->first_record + i);
        if (record_set_has(&delta->dead, address))
            status = key_index_add(&delta->gone, hash_of(delta, footer->keys[i]), &address);
    }
    return status;
}

static embtier_status note_born(void *context, struct segment *segment, const struct footer *footer,
                                struct footer_place place)
{
    (void)place;
    struct table_delta *delta = context;
    for (uint32_t i = 0; i < footer->record_count; i++) {
        uint64_t address = log_address(segment, footer->first_record + i);
        if (!record_set_has(&delta->born, address)) continue;
        record_set_remove(&delta->dead,
                          key_index_get(&delta->gone, hash_of(delta, footer->keys[i])));
        if (record_commit(footer->commits[i], delta->end_commit) <= delta->base_commit)
            record_set_remove(&delta->born, address);
    }
    return EMBTIER_OK;
}

static embtier_status put_rows(void *context, struct scratch *scratch, struct ssd_record *records,
                               size_t count)
{
    (void)scratch;
    const struct table_delta *delta = context;
    const struct ssd_table *table = delta->born.table;
    struct stream *stream = delta->stream;
    stream_put32(stream, (uint32_t)count);
    for (size_t i = 0; i < count; i++) stream_put64(stream, (uint64_t)records[i].head.key);
    for (size_t i = 0; i < count; i++) stream_put64(stream, records[i].head.timestamp);
    for (size_t i = 0; i < count; i++) stream_put32(stream, records[i].head.count);
    for (size_t i = 0; i < count; i++) stream_put(stream, records[i].weights, table->weight_bytes);
    for (size_t i = 0; i < count; i++)
        stream_put(stream, records[i].state, table->row_bytes - table->weight_bytes);
    return stream->status;
}

static embtier_status put_removed(void *context, struct segment *segment,
                                  const struct footer *footer, struct footer_place place)
{
    (void)place;
    const struct table_delta *delta = context;
    uint32_t count = 0;
    for (uint32_t i = 0; i < footer->record_count; i++)
        count += record_set_has(&delta->dead, log_address(segment, footer->first_record + i));
    if (count) stream_put32(delta->stream, count);
    for (uint32_t i = 0; i < footer->record_count; i++)
        if (record_set_has(&delta->dead, log_address(segment, footer->first_record + i)))
            stream_put64(delta->stream, (uint64_t)footer->keys[i]);
    return delta->stream->status;
}

static embtier_status add_difference(struct record_set *set, const struct manifest_table *table,
                                     const struct manifest_table *other)
{
    embtier_status status = EMBTIER_OK;
    for (size_t s = 0; table && s < table->segment_count && status == EMBTIER_OK; s++)
        status = record_set_add_stored(set, &table->segments[s],
                                       manifest_find_segment(other, table->segments[s].id));
    return status;
}

/* The table as the base has it; or NULL if it is new, or must be sent whole. */
static const struct manifest_table *table_before(const struct manifest *base,
                                                 const struct manifest_table *table)
{
    const struct manifest_table *before = manifest_find_table(base, table->definition.id);
    return before && !before->whole ? before : NULL;
}

static embtier_status put_table(embtier_store *store, struct stream *stream,
                                struct commit_reader *base, struct commit_reader *end, size_t t)
{
    const struct manifest_table *table = &end->manifest.tables[t];
    const struct manifest_table *before = table_before(&base->manifest, table);
    struct bridge bridge = base->manifest.bridge;
    uint64_t base_commit = bridge.state_id ? bridge.commit : base->manifest.number;
    struct table_delta delta = {.stream = stream,
                                .base_commit = before ? base_commit : 0,
                                .end_commit = end->manifest.number,
                                .hash_seed = fs->random(),
                                .born.table = &end->tables[t],
                                .dead.table =
                                    before ? &base->tables[before - base->manifest.tables] : NULL};
    embtier_status status = add_difference(&delta.born, table, bridge.state_id ? NULL : before);
    if (status == EMBTIER_OK) status = add_difference(&delta.dead, before, table);
    if (status == EMBTIER_OK)
        status = record_set_walk(&delta.dead, &store->scratch, note_dead, &delta);
    if (status == EMBTIER_OK)
        status = record_set_walk(&delta.born, &store->scratch, note_born, &delta);
    key_index_clear(&delta.gone);
    if (status == EMBTIER_OK)
        status = record_set_read_all(&delta.born, &store->scratch, put_rows, &delta, NULL);
    if (stream_keep(stream, status)) stream_put32(stream, 0);
    if (stream->status == EMBTIER_OK &&
        stream_keep(stream, record_set_walk(&delta.dead, &store->scratch, put_removed, &delta)))
        stream_put32(stream, 0);
    record_set_free(&delta.born);
    record_set_free(&delta.dead);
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

static embtier_status check_ancestor(embtier_store *store, const struct manifest *base,
                                     const char *since)
{
    pthread_mutex_lock(&store->state_lock);
    bool descends = manifest_descends_from(&store->manifest, base);
    pthread_mutex_unlock(&store->state_lock);
    if (descends) return EMBTIER_OK;
    return fail(EMBTIER_MISMATCH,
                "'%s', at commit %" PRIu64
                ", is not an earlier state of '%s'; name a snapshot of this store "
                "that has not been written to",
                since, base->number, store->directory.text);
}

embtier_status store_export_delta(embtier_store *store, const char *file, const char *since_path)
{
    struct path target, since;
    struct commit_reader base = {0}, end = {0};
    uint64_t number = 0;
    embtier_status status = store_check_stored(store, "a delta");
    if (status == EMBTIER_OK) status = path_absolute(file, &target);
    if (status == EMBTIER_OK) status = path_absolute(since_path, &since);
    if (status == EMBTIER_OK) status = commit_reader_open_newest(&base, since.text, store->io);
    if (status == EMBTIER_OK) status = check_ancestor(store, &base.manifest, since.text);
    uint64_t epoch = ++store->export_epoch;
    if (status == EMBTIER_OK) status = store_pin_commit(store, false, &end.lock, &number);
    if (status == EMBTIER_OK)
        status = commit_reader_open(&end, store->directory.text, number, store->io);
    if (status == EMBTIER_OK) status = directory_make_parents(target.text);
    if (status == EMBTIER_OK) status = write_delta(store, target.text, &base, &end);
    if (status == EMBTIER_OK) {
        pthread_mutex_lock(&store->state_lock);
        store->last_export.end = (struct bridge){number, end.manifest.state_id};
        store->last_export.epoch = epoch;
        pthread_mutex_unlock(&store->state_lock);
    }
    commit_reader_close(&base);
    commit_reader_close(&end);
    return status;
}
