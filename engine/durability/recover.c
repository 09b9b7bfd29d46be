/* Moving a store to a stored commit: from nothing at an open, or from a reader's last commit.
 *
 * All reading and allocating comes first, while other calls go on at the old commit. Then, with
 * CATALOG_LOCK held exclusively, all tables change in one short step that cannot fail. COMMIT_LOCK
 * is held throughout. */
#include "engine/durability/recover.h"

#include <stdlib.h>

#include "engine/catalog/catalog.h"
#include "engine/core/locks.h"
#include "engine/durability/commit.h"
#include "engine/durability/lost_rows.h"
#include "engine/durability/pack.h"
#include "engine/durability/table_update.h"
#include "tiers/ssd/attached.h"

/* What changes in one table. */
struct table_change {
    struct table_update update;
    const struct manifest_table
        *before; /* The table in the last commit; NULL if it is new or replaced. */
    uint64_t last_commit, commit;
    /* The records that died, except those whose keys are known to have a newer one. */
    struct record_set dead;
};

/* Adds the records that are new in this commit to the table's update. See table_load.visit. */
static embtier_status index_records(void *context, struct ssd_record *records, size_t count)
{
    struct table_change *change = context;
    struct ssd_table *ssd = change->update.ssd;
    if (!change->update.overlay) return ssd_link_unseen(ssd, records, count);
    ssd_prefetch(ssd, records, count);
    for (struct ssd_record *record = records; record < records + count; record++) {
        bool same_row = record_commit(record->head.commit, change->commit) <= change->last_commit;
        uint64_t old = 0;
        embtier_status status = table_update_put(&change->update, record, same_row, &old);
        if (status != EMBTIER_OK) return status;
        record_set_remove(&change->dead, old);
        record->address = 0; /* Lookups use the old record until the update is published. */
    }
    return EMBTIER_OK;
}

static embtier_status remove_key(void *context, int64_t key, uint64_t address)
{
    struct table_change *change = context;
    record_set_remove(&change->dead, address);
    return table_update_remove(&change->update, key);
}

static embtier_status remove_records(void *context, struct ssd_record *records, size_t count)
{
    embtier_status status = EMBTIER_OK;
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++)
        if (!records[i].lost) status = remove_key(context, records[i].head.key, records[i].address);
    return status;
}

/* Returns the partitions in which a packed segment of one commit, that another lacks, has keys. */
static uint64_t repacked_partitions(const struct manifest_table *table,
                                    const struct manifest_table *other)
{
    enum { SHIFT = 64 - SSD_PARTITION_BITS };
    uint64_t partitions = 0;
    for (size_t s = 0; s < table->segment_count; s++) {
        const struct packed *packed = &table->segments[s].packed;
        if (!packed->kind || manifest_find_segment(other, table->segments[s].id)) continue;
        partitions |= packed->kind == SEGMENT_DENSE
                          ? UINT64_MAX
                          : UINT64_MAX << (packed->first >> SHIFT) &
                                UINT64_MAX >> (63 - (packed->last >> SHIFT));
    }
    return partitions;
}

/* Takes out of the dead records those whose keys lie in a changed partition of the key index. */
static embtier_status skip_changed_partitions(struct table_change *change)
{
    embtier_store *store = change->update.table->store;
    embtier_status status = EMBTIER_OK;
    for (uint32_t partition = 0; partition < SSD_PARTITIONS && status == EMBTIER_OK; partition++) {
        struct found_key *found = NULL;
        size_t count = 0;
        if (!bit_get(&change->update.changed_partitions, partition)) continue;
        stripe_lock_shared(store, stripe_of_partition(store, partition));
        status = record_set_find_keys(&change->dead, partition, &found, &count);
        stripe_unlock(store, stripe_of_partition(store, partition));
        for (size_t i = 0; i < count; i++) record_set_remove(&change->dead, found[i].address);
        free(found);
    }
    return status;
}

/* Removes the keys whose records died with no successor in the log.
 *
 * Where packed segments came or went, it is unknown which keys changed, so those partitions lose
 * their cached rows. Elsewhere it learns the keys by reading the dead records, which costs only as
 * much as changed. But a key may have been removed because its record is damaged, and then only a
 * pass over the key index can find it. */
static embtier_status find_removed(struct table_change *change, const struct manifest_table *stored)
{
    struct table_update *update = &change->update;
    update->changed_partitions =
        repacked_partitions(stored, change->before) | repacked_partitions(change->before, stored);
    /* If no key was removed, the keys of dead packed records are all in the overlay. */
    record_set_remove_packed(&change->dead,
                             stored->last_removal > change->last_commit ? stored : NULL);
    embtier_status status = skip_changed_partitions(change);
    struct ssd_counts dead = record_set_count(&change->dead);
    if (dead.logged + dead.packed > overlay_limit(update->table->store, update->table->rows))
        update->changed_partitions = UINT64_MAX;
    if (status != EMBTIER_OK || update->changed_partitions == UINT64_MAX) return status;

    struct failure loss = {0};
    status = record_set_read_all(&change->dead, &update->table->store->scratch, remove_records,
                                 change, &loss);
    if (status != EMBTIER_OK || loss.status == EMBTIER_OK) return status;
    if (dead.packed == 0) return table_find_keys(update->table, &change->dead, remove_key, change);
    update->changed_partitions = UINT64_MAX;
    return EMBTIER_OK;
}

/* Counts the records of the log that are live in one commit of a table, and not in another. */
static uint64_t count_born(const struct manifest_table *table, const struct manifest_table *before)
{
    uint64_t born = 0;
    for (const struct manifest_segment *segment = table->segments;
         segment && segment < table->segments + table->segment_count; segment++) {
        const struct manifest_segment *old = manifest_find_segment(before, segment->id);
        for (size_t word = 0; !segment->packed.kind && word < segment->live_words; word++)
            born += (uint64_t)__builtin_popcountll(
                segment->live[word] &
                ~(old && word < old->live_words ? manifest_live_word(old, word) : 0));
    }
    return born;
}

/* Builds one table's update, which is not yet visible to lookups. With elsewhere, the commit is in
 * another directory, so it shares no open file with the present one. */
static embtier_status prepare_table(embtier_store *store, struct table_change *change,
                                    struct manifest_table *stored, bool elsewhere)
{
    const struct manifest_table *before =
        manifest_find_table(&store->manifest, stored->definition.id);
    if (before && definition_check_same(&before->definition, &stored->definition) != EMBTIER_OK)
        return fail_damaged(store->directory.text, "its manifests disagree about a table");
    uint64_t born = before ? count_born(stored, before) : 0;
    /* The table is loaded anew, as at an open, if a rollback brought old records back, or if that
     * takes less memory than an overlay. */
    bool replaces =
        before &&
        (elsewhere || before->rolled_back != stored->rolled_back ||
         before->hash_seed != stored->hash_seed ||
         born > overlay_limit(store, table_with_id(store, stored->definition.id)->rows + born));
    before = change->before = replaces ? NULL : before;
    embtier_status status = table_update_begin(&change->update, store, stored, replaces);
    if (status != EMBTIER_OK) return status;
    change->update.rolled_back = stored->rolled_back;
    change->dead = (struct record_set){.table = change->update.ssd, .attached = ATTACHED_NAMED};
    if (change->update.is_new) change->update.table->last_removal = stored->last_removal;
    status = record_set_add_difference(&change->dead, before, stored);
    if (status == EMBTIER_OK && before)
        status = record_set_add_difference(overlay_dead(change->update.overlay), before, stored);
    if (status != EMBTIER_OK) return status;

    /* An open accepts a table even if some of its keys are lost. A refresh fails instead, and stays
     * at its present commit. */
    const struct table_load load = {.stored = stored,
                                    .before = before,
                                    .allows_unnamed = !store->opened,
                                    .visit = index_records,
                                    .context = change};
    status = log_load_table(change->update.ssd, &load, &store->scratch);
    return status == EMBTIER_OK && before ? find_removed(change, stored) : status;
}

/* Discards the records with lost keys whose segments the new commit no longer has, as after a
 * repair. */
static void forget_unnamed(const struct table_change *change, const struct manifest_table *stored)
{
    embtier_table *table = change->update.table;
    for (size_t s = 0; ssd_unnamed_records(table->ssd) && s < change->before->segment_count; s++) {
        uint64_t id = change->before->segments[s].id;
        if (!manifest_find_segment(stored, id)) log_discard_unnamed(table->store->log, id);
    }
}

/* Switches all tables to the new commit, and leaves the previous one in *next. It takes
 * CATALOG_LOCK exclusively. */
static void publish(embtier_store *store, struct table_change *changes, struct manifest *next,
                    bool elsewhere)
{
    for (size_t t = 0; t < next->table_count; t++) table_update_announce(&changes[t].update);
    rwlock_lock_exclusive(&store->catalog_lock);
    store->counters.reopens += elsewhere;
    store_drop_tables_except(store, next);
    for (size_t t = 0; t < next->table_count; t++) {
        if (changes[t].before) log_install_base(changes[t].update.ssd, &next->tables[t]);
        table_update_publish(&changes[t].update, next->tables[t].step);
        if (changes[t].before) forget_unnamed(&changes[t], &next->tables[t]);
    }
    store_swap_manifest(store, next);
    rwlock_unlock(&store->catalog_lock);
}

static embtier_status move_tables(embtier_store *store, struct manifest *next, uint64_t number,
                                  bool elsewhere)
{
    size_t count = next->table_count;
    struct table_change *changes = calloc(count + 1, sizeof *changes);
    if (!changes) return fail_memory();
    embtier_status status = EMBTIER_OK;
    for (size_t t = 0; t < count && status == EMBTIER_OK; t++) {
        changes[t].last_commit = store->manifest.number;
        changes[t].commit = number;
        status = prepare_table(store, &changes[t], &next->tables[t], elsewhere);
    }
    if (status == EMBTIER_OK) publish(store, changes, next, elsewhere);
    for (size_t t = 0; t < count; t++) {
        record_set_free(&changes[t].dead);
        if (changes[t].update.ssd) log_drop_loaded_base(changes[t].update.ssd);
        table_update_end(&changes[t].update);
    }
    free(changes);
    return status;
}

static embtier_status load_commit(embtier_store *store, uint64_t number, bool elsewhere)
{
    assert_held(COMMIT_LOCK);
    const char *directory = store->directory.text;
    const struct manifest *known = store->manifest.epochs && !elsewhere ? &store->manifest : NULL;
    struct manifest next = {0};
    embtier_status status = store->version_id
                                ? manifest_load_version(directory, store->version_id, &next)
                                : manifest_load(directory, number, known, &next);
    if (status == EMBTIER_OK && !store->version_id && !store->durability->repair_goes_back)
        status = directory_check_unmixed(directory, NULL, &next);
    if (status == EMBTIER_OK) status = move_tables(store, &next, number, elsewhere);
    log_unpin_manifest(&next);
    manifest_free(&next);
    /* A reader keeps the bitmaps, to compare the next commit with. The writer's log has its own. */
    if (!store->options.readonly) {
        store->durability->full_manifest_bytes = manifest_full_bytes(&store->manifest);
        log_unpin_manifest(&store->manifest);
        manifest_free_liveness(&store->manifest);
    }
    /* A changed file costs only its own table, and the store's health reports it. */
    for (size_t t = 0; t < store->table_count && status == EMBTIER_OK; t++)
        ssd_open_tensor(store->tables[t]->ssd, &store->scratch);
    log_sweep(store->log);
    return status;
}

embtier_status store_load(embtier_store *store, uint64_t number)
{
    return load_commit(store, number, false);
}

embtier_status store_refresh(embtier_store *store, bool reopens)
{
    const char *directory = store->directory.text;
    struct file_lock *locks = store->durability->file_locks;
    mutex_lock(&store->commit_lock);
    /* This keeps scans from opening while both the old and the new records are live. */
    rwlock_lock_exclusive(&store->write_barrier);
    struct file_lock *current = &locks[!locks[0].held], *newest = &locks[locks[0].held];
    uint64_t number = 0;
    embtier_status status = directory_pin_newest(directory, newest, &number);
    /* Compare files and not numbers: a store that replaced this one may be at the same number. */
    bool moves = status == EMBTIER_OK &&
                 !fs->is_at(current->fd, stored_path(directory, FILE_MANIFEST, number).text);
    /* A pinned manifest keeps its name (D2), so if it is gone the directory is another. */
    bool elsewhere =
        moves && reopens &&
        !fs->is_at(current->fd, stored_path(directory, FILE_MANIFEST, store->manifest.number).text);
    if (elsewhere && number == 0)
        status = fail(EMBTIER_NOT_FOUND, "'%s' is now another store, which has made no commit yet",
                      directory);
    else if (moves)
        status = load_commit(store, number, elsewhere);
    else if (status == EMBTIER_OK)
        status = directory_check_unmixed(directory, NULL, &store->manifest);
    file_lock_release(moves && status == EMBTIER_OK ? current : newest);
    rwlock_unlock(&store->write_barrier);
    mutex_unlock(&store->commit_lock);
    return status;
}
