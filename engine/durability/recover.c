/* Moving a store to a stored commit: from nothing at open, or from a reader's last one.
 *
 * All reading and allocating comes first, beside the calls that go on at the old commit. Then, with
 * the catalog_lock shut, all tables change in one short step that cannot fail. */
#include <stdlib.h>

#include "engine/core/store.h"

/* What changes in one table. A new table is not visible yet, so its index is filled at once. */
struct change {
    embtier_table *table;
    const struct manifest_table *before; /* NULL for a new table. */
    const uint64_t *live;                /* Of the segment being read. */
    uint64_t last_commit, commit;
    struct record_set dead; /* Records that died, less those whose keys have a newer one. */
    struct arrivals arrivals;
};

static void discard(embtier_table *table, uint64_t address)
{
    if (address) log_discard(table->log.log, &(struct ssd_record){.address = address}, 1);
}

static embtier_status index_now(embtier_table *table, uint64_t hash, uint64_t address)
{
    embtier_status status = key_index_add(&table->log.index, hash, &address);
    discard(table, address);
    return status;
}

static embtier_status index_later(struct change *change, uint64_t hash, uint64_t address,
                                  uint32_t stamp)
{
    uint64_t old = 0;
    embtier_status status =
        arrivals_add(&change->arrivals, change->table, hash, address,
                     record_commit(stamp, change->commit) <= change->last_commit, &old);
    if (status != EMBTIER_OK) discard(change->table, address);
    record_set_remove(&change->dead, old);
    return status;
}

static embtier_status take_block(void *context, struct segment *segment,
                                 const struct footer *footer, struct footer_place place)
{
    enum { AHEAD = 16 };
    struct change *change = context;
    embtier_table *table = change->table;
    embtier_status status = EMBTIER_OK;
    log_adopt_block(segment, footer, place, change->live);
    for (uint32_t i = 0; i < footer->record_count; i++) {
        if (i + AHEAD < footer->record_count)
            key_index_prefetch(&table->log.index, table_hash(table, footer->keys[i + AHEAD]));
        if (!bit_get(change->live, footer->first_record + i)) continue;
        uint64_t hash = table_hash(table, footer->keys[i]),
                 address = log_address(segment, footer->first_record + i);
        if (status != EMBTIER_OK)
            discard(table, address);
        else
            status = change->before ? index_later(change, hash, address, footer->commits[i])
                                    : index_now(table, hash, address);
    }
    return status;
}

static embtier_status note_removed(void *context, uint64_t hash, uint64_t address)
{
    struct change *change = context;
    record_set_remove(&change->dead, address);
    table_mark_removal(change->table);
    return arrivals_remove(&change->arrivals, change->table, hash, address);
}

static embtier_status removed_in_records(void *context, struct scratch *scratch,
                                         struct ssd_record *records, size_t count)
{
    (void)scratch;
    struct change *change = context;
    embtier_status status = EMBTIER_OK;
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++)
        if (!records[i].lost)
            status = note_removed(change, table_hash(change->table, records[i].head.key),
                                  records[i].address);
    return status;
}

/* Reading the records costs what changed. But a key may have been removed because its record is
 * damaged, and then only the key index names it. */
static embtier_status find_removed(struct change *change, struct scratch_pool *pool)
{
    struct failure loss = {0};
    embtier_status status =
        record_set_read_all(&change->dead, pool, removed_in_records, change, &loss);
    if (status != EMBTIER_OK || loss.status == EMBTIER_OK) return status;
    return table_find_keys(change->table, &change->dead, note_removed, change);
}

static embtier_status adopt_segments(struct change *change, struct manifest_table *stored)
{
    embtier_status status = EMBTIER_OK;
    uint64_t rows = 0;
    for (size_t s = 0; s < stored->segment_count && status == EMBTIER_OK; s++) {
        struct manifest_segment *segment = &stored->segments[s];
        const struct manifest_segment *before = manifest_find_segment(change->before, segment->id);
        status = log_adopt(&change->table->log, segment, before);
        if (status != EMBTIER_OK || change->before) continue;
        /* The files vouch for the count that sizes the index. */
        status = segment_check_length(segment->held);
        if (status == EMBTIER_OK) rows += bit_count(segment->live, segment->live_words);
        if (status == EMBTIER_CORRUPT) status = EMBTIER_OK; /* The walk finds what is left. */
    }
    return status == EMBTIER_OK ? key_index_expect(&change->table->log.index, rows) : status;
}

/* An open takes a table as it is, even with rows whose keys are lost. A refresh would rather stay
 * at a commit that it has whole. */
static embtier_status take_segment(embtier_store *store, struct change *change,
                                   const struct manifest_segment *segment)
{
    const struct manifest_segment *old = manifest_find_segment(change->before, segment->id);
    struct footer_place stop = old ? old->last_footer : (struct footer_place){0};
    struct failure damage = {0};
    change->live = segment->live;
    embtier_status status = log_walk(segment->held, segment->last_footer, stop, &store->scratch,
                                     take_block, change, &damage);
    if (status != EMBTIER_OK || damage.status == EMBTIER_OK) return status;
    status =
        log_adopt_unnamed(segment, stop.offset / change->table->log.record_bytes, !store->opened);
    return status == EMBTIER_CORRUPT ? failure_raise(&damage) : status;
}

/* Unnamed records go with their segment, as after a repair. */
static void forget_unnamed(struct change *change, const struct manifest_table *stored)
{
    embtier_table *table = change->table;
    for (size_t s = 0; table->log.unnamed_count && s < change->before->segment_count; s++) {
        uint64_t id = change->before->segments[s].id;
        if (!manifest_find_segment(stored, id))
            table->rows -= log_discard_unnamed(table->log.log, id);
    }
}

static embtier_status prepare(embtier_store *store, struct change *change,
                              struct manifest_table *stored)
{
    const struct manifest_table *before = change->before =
        manifest_find_table(&store->manifest, stored->definition.id);
    change->last_commit = store->manifest.number;
    embtier_status status = EMBTIER_OK;
    if (!before)
        status = table_make_stored(store, &stored->definition, &change->table);
    else if (definition_check_same(&before->definition, &stored->definition) != EMBTIER_OK)
        status = fail_damaged(store->directory.text, "its manifests disagree about a table");
    else
        change->table = table_with_id(store, stored->definition.id);
    if (status != EMBTIER_OK) return status;
    change->dead.table = &change->table->log;

    status = adopt_segments(change, stored);
    for (size_t s = 0; before && s < before->segment_count && status == EMBTIER_OK; s++)
        status = record_set_add_stored(&change->dead, &before->segments[s],
                                       manifest_find_segment(stored, before->segments[s].id));
    for (size_t s = 0; s < stored->segment_count && status == EMBTIER_OK; s++)
        status = take_segment(store, change, &stored->segments[s]);
    return status == EMBTIER_OK && before ? find_removed(change, &store->scratch) : status;
}

/* Needs the whole catalog_lock. */
static void publish(struct change *change, const struct manifest_table *stored)
{
    embtier_table *table = change->table;
    table->step = stored->step;
    if (change->before) {
        arrivals_enforce(&change->arrivals, table);
        forget_unnamed(change, stored);
        return;
    }
    table->rows = table->log.live_count;
    table_list(table);
}

embtier_status store_load(embtier_store *store, uint64_t number)
{
    struct manifest next = {0};
    embtier_status status = manifest_load(store->directory.text, number,
                                          store->manifest.epochs ? &store->manifest : NULL, &next);
    if (status == EMBTIER_OK && !store->going_back)
        status = directory_check_unmixed(store->directory.text, NULL, &next);
    size_t count = status == EMBTIER_OK ? next.table_count : 0;
    struct change *changes = calloc(count + 1, sizeof *changes);
    if (!changes) {
        manifest_free(&next);
        return fail_memory();
    }
    for (size_t t = 0; t < count && status == EMBTIER_OK; t++) {
        changes[t].commit = number;
        status = prepare(store, &changes[t], &next.tables[t]);
    }
    for (size_t t = 0; t < count && status == EMBTIER_OK; t++)
        if (changes[t].before) arrivals_announce(&changes[t].arrivals, changes[t].table);

    pthread_rwlock_wrlock(&store->catalog_lock);
    for (size_t t = store->table_count; t-- > 0 && status == EMBTIER_OK;)
        if (!manifest_find_table(&next, store->tables[t]->definition.id))
            table_drop(store->tables[t]);
    for (size_t t = 0; t < count; t++) {
        if (status == EMBTIER_OK)
            publish(&changes[t], &next.tables[t]);
        else if (changes[t].table && !changes[t].before)
            table_drop(changes[t].table);
    }
    if (status == EMBTIER_OK) store_swap_manifest(store, &next);
    pthread_rwlock_unlock(&store->catalog_lock);

    for (size_t t = 0; t < count; t++) {
        record_set_free(&changes[t].dead);
        if (changes[t].table) arrivals_finish(&changes[t].arrivals, changes[t].table);
    }
    free(changes);
    log_unpin_manifest(&next);
    manifest_free(&next);
    /* A reader compares the next commit with this one. The writer's log has all that it needs. */
    if (!store->options.readonly) {
        store->whole_manifest_bytes = manifest_whole_weight(&store->manifest);
        log_unpin_manifest(&store->manifest);
        manifest_free_liveness(&store->manifest);
    }
    log_sweep(store->log);
    return status;
}

embtier_status store_refresh(embtier_store *store)
{
    embtier_status status = store_check_process(store);
    if (status != EMBTIER_OK || !store->options.readonly) return status;
    pthread_mutex_lock(&store->commit_lock);
    /* Keeps scans from opening while both the old and the new records are live. */
    pthread_rwlock_wrlock(&store->write_barrier);
    size_t spare = store->locks[0].held;
    uint64_t number = 0;
    status = directory_pin_newest(store->directory.text, &store->locks[spare], &number);
    /* By the file, for another store in the same place may have a commit of the same number. */
    bool moves = status == EMBTIER_OK &&
                 !fs->is_at(store->locks[!spare].fd,
                            stored_path(store->directory.text, FILE_MANIFEST, number).text);
    if (moves)
        status = store_load(store, number);
    else if (status == EMBTIER_OK)
        status = directory_check_unmixed(store->directory.text, NULL, &store->manifest);
    file_lock_release(&store->locks[moves && status == EMBTIER_OK ? !spare : spare]);
    pthread_rwlock_unlock(&store->write_barrier);
    pthread_mutex_unlock(&store->commit_lock);
    return status;
}
