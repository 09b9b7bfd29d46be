/* Moving a store to a stored commit: from nothing at open, or from a reader's last one.
 *
 * All reading and allocating comes first, beside the calls that go on at the old commit. Then, with
 * the gate shut, all tables change in one short step that cannot fail. */
#include <stdlib.h>

#include "engine/store.h"

/* What changes in one table. A new table is not visible yet, so its index is filled at once. */
struct change {
    embtier_table *table;
    const struct manifest_table *before; /* NULL for a new table. */
    const uint64_t *live;                /* Of the segment being read. */
    uint64_t last_commit;
    struct view dead; /* Records that died, less those whose keys have a newer one. */
    struct arrivals arrivals;
};

static void discard(embtier_table *table, uint64_t address)
{
    if (address) log_discard(table->log.log, &(struct log_record){.address = address}, 1);
}

static embtier_status index_now(embtier_table *table, uint64_t hash, uint64_t address)
{
    embtier_status status = key_index_add(&table->log.index, hash, &address);
    discard(table, address);
    return status;
}

static embtier_status index_later(struct change *change, uint64_t hash, uint64_t address,
                                  uint32_t commit)
{
    uint64_t old = 0;
    embtier_status status = arrivals_add(&change->arrivals, change->table, hash, address,
                                         commit <= change->last_commit, &old);
    if (status != EMBTIER_OK) discard(change->table, address);
    view_remove(&change->dead, old);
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

static embtier_status note_removed(struct change *change, int64_t key, uint64_t address)
{
    view_remove(&change->dead, address);
    return arrivals_remove(&change->arrivals, change->table, table_hash(change->table, key),
                           address);
}

static embtier_status removed_in_records(void *change, struct scratch *scratch,
                                         struct log_record *records, size_t count)
{
    (void)scratch;
    embtier_status status = EMBTIER_OK;
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++)
        if (!records[i].lost)
            status = note_removed(change, records[i].head.key, records[i].address);
    return status;
}

static embtier_status removed_in_footer(void *context, struct segment *segment,
                                        const struct footer *footer, struct footer_place place)
{
    (void)place;
    struct change *change = context;
    embtier_status status = EMBTIER_OK;
    for (uint32_t i = 0; i < footer->record_count && status == EMBTIER_OK; i++) {
        uint64_t address = log_address(segment, footer->first_record + i);
        if (view_has(&change->dead, address))
            status = note_removed(change, footer->keys[i], address);
    }
    return status;
}

/* Reading the records costs what changed. But a key may have been removed because its record is
 * damaged, and then only its segment's footers name it. */
static embtier_status find_removed(struct change *change, struct scratch_pool *pool)
{
    struct failure loss = {0};
    embtier_status status = view_read_all(&change->dead, pool, removed_in_records, change, &loss);
    if (status != EMBTIER_OK || loss.status == EMBTIER_OK) return status;
    return view_walk(&change->dead, pool, removed_in_footer, change);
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
        rows += bit_count(segment->live, segment->live_words);
    }
    return status == EMBTIER_OK ? key_index_expect(&change->table->log.index, rows) : status;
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
        status = view_add_stored(&change->dead, &before->segments[s],
                                 manifest_find_segment(stored, before->segments[s].id));
    for (size_t s = 0; s < stored->segment_count && status == EMBTIER_OK; s++) {
        const struct manifest_segment *segment = &stored->segments[s],
                                      *old = manifest_find_segment(before, segment->id);
        change->live = segment->live;
        status = log_walk(segment->held, segment->last_footer,
                          old ? old->last_footer : (struct footer_place){0}, &store->scratch,
                          take_block, change);
    }
    return status == EMBTIER_OK && before ? find_removed(change, &store->scratch) : status;
}

/* Needs the whole gate. */
static void publish(struct change *change, const struct manifest_table *stored)
{
    embtier_table *table = change->table;
    table->step = stored->step;
    if (change->before) {
        arrivals_enforce(&change->arrivals, table);
        return;
    }
    table->rows = table->log.live_count;
    table_list(table);
}

embtier_status store_load(embtier_store *store, uint64_t number)
{
    struct manifest next = {0};
    embtier_status status = manifest_load(store->directory.text, number,
                                          store->manifest.runs ? &store->manifest : NULL, &next);
    size_t count = status == EMBTIER_OK ? next.table_count : 0;
    struct change *changes = calloc(count + 1, sizeof *changes);
    if (!changes) {
        manifest_free(&next);
        return fail_memory();
    }
    for (size_t t = 0; t < count && status == EMBTIER_OK; t++)
        status = prepare(store, &changes[t], &next.tables[t]);
    for (size_t t = 0; t < count && status == EMBTIER_OK; t++)
        if (changes[t].before) arrivals_announce(&changes[t].arrivals, changes[t].table);

    pthread_rwlock_wrlock(&store->gate);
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
    pthread_rwlock_unlock(&store->gate);

    for (size_t t = 0; t < count; t++) {
        view_free(&changes[t].dead);
        if (changes[t].table) arrivals_finish(&changes[t].arrivals, changes[t].table);
    }
    free(changes);
    log_release_manifest(&next);
    manifest_free(&next);
    /* A reader compares the next commit with this one. The writer's log has all that it needs. */
    if (!store->options.readonly) {
        log_release_manifest(&store->manifest);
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
    pthread_rwlock_wrlock(&store->writes);
    size_t spare = store->locks[0].held;
    uint64_t number = 0;
    status = directory_pin_newest(store->directory.text, &store->locks[spare], &number);
    /* By the file, for another store in the same place may have a commit of the same number. */
    bool moves = status == EMBTIER_OK &&
                 !fs->is_at(store->locks[!spare].fd,
                            stored_path(store->directory.text, FILE_MANIFEST, number).text);
    if (moves) status = store_load(store, number);
    file_lock_release(&store->locks[moves && status == EMBTIER_OK ? !spare : spare]);
    pthread_rwlock_unlock(&store->writes);
    pthread_mutex_unlock(&store->commit_lock);
    return status;
}
