/* Moving one table to another commit in a single step, beside running lookups. */
#include "engine/durability/table_update.h"

#include <stdlib.h>

#include "engine/catalog/catalog.h"
#include "engine/core/locks.h"
#include "engine/gpu/gpu_stage.h"
#include "engine/writeback/pmem_restore.h"
#include "tiers/ssd/attached.h"
#include "tiers/ssd/index_overlay.h"

/* The most entries that are handled under one hold of a stripe. */
enum { ENTRIES_PER_LOCK = 256 };

embtier_status table_update_begin(struct table_update *update, embtier_store *store,
                                  const struct manifest_table *head, bool replaces)
{
    update->table = table_with_id(store, head->definition.id);
    update->is_new = !update->table;
    embtier_status status =
        update->is_new ? table_make_stored(store, head, &update->table) : EMBTIER_OK;
    if (status != EMBTIER_OK) return status;
    embtier_table *table = update->table;
    update->ssd = table->ssd;
    update->rolled_back = table->rolled_back;
    if (update->is_new) return EMBTIER_OK;
    if (!replaces && head->hash_seed != table->hash_seed)
        return fail_damaged(store->directory.text, "two descriptions of a table disagree");
    if (!replaces) {
        update->overlay = overlay_create(table->ssd);
        return update->overlay ? EMBTIER_OK : fail_memory();
    }
    /* The table owns the new records from now on, among its old ones. Publishing swaps.
     */
    struct old_ssd *old = update->replaced = malloc(sizeof *old);
    if (!old) return fail_memory();
    update->ssd = ssd_table_create(store->log, &table->definition, head->hash_seed, table);
    *old = (struct old_ssd){update->ssd, table->old_ssds};
    table->old_ssds = old;
    update->replaces = true;
    if (!update->ssd) return fail_memory();
    /* An attached tensor may have moved since head was stored: see ssd_offer_tensor. */
    struct tensor_map *map = ssd_hold_tensor(table->ssd);
    ssd_set_tensor(update->ssd, map);
    tensor_map_release(map);
    return EMBTIER_OK;
}

embtier_status table_update_put(struct table_update *update, const struct ssd_record *record,
                                bool same_row, uint64_t *old_out)
{
    embtier_table *table = update->table;
    int64_t key = record->head.key;
    *old_out = ssd_logged_address(table->ssd, key);
    if (*old_out) return overlay_add(update->overlay, record, *old_out, same_row);

    /* A new key needs its room in the key index now, since the merge must not fail. */
    uint32_t s = stripe_of_key(table, key);
    stripe_lock_exclusive(table->store, s);
    embtier_status status = ssd_reserve_key(table->ssd, key);
    stripe_unlock(table->store, s);
    if (status != EMBTIER_OK) return status;
    status = overlay_add(update->overlay, record, 0, same_row);
    if (status == EMBTIER_OK) return status;
    stripe_lock_exclusive(table->store, s);
    ssd_unreserve_key(table->ssd, key);
    stripe_unlock(table->store, s);
    return status;
}

embtier_status table_update_remove(struct table_update *update, int64_t key)
{
    table_mark_removal(update->table);
    return overlay_remove(update->overlay, key);
}

/* Receives a batch of the overlay's entries, all of which lie in stripe s. */
typedef void entry_visit(const struct table_update *update, uint32_t s, struct ssd_record *records,
                         size_t count);

static void visit_entries(const struct table_update *update, enum overlay_entries entries,
                          entry_visit *visit)
{
    struct ssd_record records[ENTRIES_PER_LOCK];
    for (uint32_t partition = 0; partition < SSD_PARTITIONS; partition++) {
        uint64_t cursor = 0;
        for (size_t count; (count = overlay_list(update->overlay, entries, partition, &cursor,
                                                 records, ENTRIES_PER_LOCK));)
            visit(update, stripe_of_partition(update->table->store, partition), records, count);
    }
}

static void forget_on_host(const struct table_update *update, uint32_t s,
                           struct ssd_record *records, size_t count)
{
    embtier_table *table = update->table;
    struct table_cache *cache = &table->caches[s];
    stripe_lock_exclusive(table->store, s);
    for (size_t i = 0; i < count; i++)
        cache_prefetch(cache, table_hash(table, records[i].head.key));
    for (size_t i = 0; i < count; i++) cache_forget(cache, table_hash(table, records[i].head.key));
    stripe_unlock(table->store, s);
}

void table_update_announce(struct table_update *update)
{
    if (!update->overlay) return;
    overlay_announce(update->overlay);
    visit_entries(update, OVERLAY_CHANGED, forget_on_host);
}

/* Drops the keys from the GPU's cache. Publishing cannot fail, so if the eviction does, the table's
 * entire GPU cache is cleared. */
static void forget_on_gpu(const struct table_update *update, uint32_t s, struct ssd_record *records,
                          size_t count)
{
    (void)s;
    embtier_table *table = update->table;
    int64_t keys[ENTRIES_PER_LOCK];
    for (size_t i = 0; i < count; i++) keys[i] = records[i].head.key;
    if (table->gpu_stage.rows > 0 && gpu_stage_evict(table, keys, count) != EMBTIER_OK)
        gpu_stage_clear(table);
}

#ifndef NDEBUG
static void assert_not_cached(const struct table_update *update, uint32_t s,
                              struct ssd_record *records, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t hash = table_hash(update->table, records[i].head.key);
        assert(cache_find(&update->table->caches[s], hash).slot == NO_SLOT && "A1");
    }
}
#endif

void table_update_publish(struct table_update *update, uint64_t step)
{
    embtier_table *table = update->table;
    update->published = true;
    table->step = step;
    table->rolled_back = update->rolled_back;
    if (update->is_new) table_list(table);
    uint64_t cleared = update->replaces ? UINT64_MAX : update->changed_partitions;
    if (cleared) gpu_stage_clear(table);
    for (uint32_t partition = 0; partition < SSD_PARTITIONS; partition++)
        if (bit_get(&cleared, partition))
            cache_clear(&table->caches[stripe_of_partition(table->store, partition)]);
    if (update->replaces) {
        ssd_evict_base(table->ssd);
        update->replaced->ssd = table->ssd;
        table->ssd = update->ssd;
        table->hash_seed = ssd_hash_seed(table->ssd);
        table->loaded_keys = 0;
        table->pruning_failed = false;
    }
    table->rows = ssd_live_records(table->ssd);
    /* A cache that stays may have dirty rows. */
    bool is_unwritten = table->rows == ssd_attached_records(table->ssd);
    if (!is_unwritten || !update->overlay) table_cache_as_stored(table, is_unwritten);
    if (!update->overlay) return;
#ifndef NDEBUG
    visit_entries(update, OVERLAY_CHANGED, assert_not_cached);
#endif
    struct ssd_counts dead = record_set_count(overlay_dead(update->overlay));
    table->rows -= dead.logged + dead.packed;
    overlay_activate(update->overlay);
    if (table->gpu_stage.rows > 0) visit_entries(update, OVERLAY_CHANGED, forget_on_gpu);
}

/* Merges entries into the key index or, if the update was not published, discards their records. */
static void settle(const struct table_update *update, uint32_t s, struct ssd_record *records,
                   size_t count)
{
    embtier_table *table = update->table;
    stripe_lock_exclusive(table->store, s);
    bool merged = overlay_settle(update->overlay, records, count);
    for (size_t i = 0; merged && i < count; i++)
        pmem_checksum_moved_row(table, records[i].head.key);
    stripe_unlock(table->store, s);
}

/* Call once the overlay's entries are merged. Erases the other keys of dead records from the key
 * index. */
static void discard_dead(const struct table_update *update)
{
    embtier_store *store = update->table->store;
    const struct record_set *dead = overlay_dead(update->overlay);
    for (uint32_t partition = 0; partition < SSD_PARTITIONS; partition++) {
        if (!bit_get(&update->changed_partitions, partition)) continue;
        stripe_lock_exclusive(store, stripe_of_partition(store, partition));
        record_set_erase_keys(dead, partition, NULL, NULL);
        stripe_unlock(store, stripe_of_partition(store, partition));
    }
    record_set_discard(dead);
}

void table_update_end(struct table_update *update)
{
    if (!update->table) return;
    embtier_store *store = update->table->store;
    if (update->is_new && !update->published) {
        rwlock_lock_exclusive(&store->catalog_lock);
        table_drop(update->table);
        rwlock_unlock(&store->catalog_lock);
    }
    if (update->replaces) ssd_table_drop(update->replaced->ssd);
    if (!update->overlay) return;
    visit_entries(update, OVERLAY_CHANGED, settle);
    visit_entries(update, OVERLAY_MOVED, settle);
    if (update->published) discard_dead(update);
    /* A lookup reads the overlay only while it holds a stripe. */
    if (overlay_withdraw(update->overlay)) stripes_wait_for_holders(store);
    overlay_free(update->overlay);
}
