/* Removing keys. It writes nothing, and reads only to learn which of the keys a base has (B1). */
#include "engine/access/access.h"
#include "engine/access/batch.h"

enum { REMOVE_KEYS = 512 };

/* Removes those of the hashes that lie in stripe s, and returns how many were present. It takes the
 * stripe's lock. */
static size_t remove_in_stripe(embtier_table *table, uint32_t s, const uint64_t *hashes,
                               size_t count)
{
    struct table_cache *cache = &table->caches[s];
    uint64_t chosen[REMOVE_KEYS];
    struct ssd_record records[REMOVE_KEYS];
    size_t chosen_count = 0, removed = 0;
    for (size_t i = 0; i < count; i++) {
        chosen[chosen_count] = hashes[i];
        chosen_count += stripe_of(hashes[i], table->store->stripe_count) == s;
    }
    if (chosen_count == 0) return 0;
    stripe_lock_exclusive(table->store, s);
    for (size_t i = 0; i < chosen_count; i++) {
        cache_prefetch(cache, chosen[i]);
        records[i] = (struct ssd_record){.head.key = table_key(table, chosen[i])};
    }
    for (size_t i = 0; ssd_has_base(table->ssd) && i < chosen_count; i++) {
        uint32_t slot = cache_find(cache, chosen[i]).slot;
        records[i].is_new = slot != NO_SLOT && cache_head(cache, slot)->is_new;
    }
    ssd_unlink(table->ssd, records, chosen_count);
    for (size_t i = 0; i < chosen_count; i++)
        removed += cache_forget(cache, chosen[i]) || records[i].address;
    ssd_discard(table->ssd, records, chosen_count);
    stripe_unlock(table->store, s);
    return removed;
}

/* If the table has a base, the keys must be distinct and present. */
static size_t remove_keys(embtier_table *table, const int64_t *keys, size_t count)
{
    size_t removed = 0;
    for (size_t done = 0; done < count && removed < table->rows; done += REMOVE_KEYS) {
        uint64_t hashes[REMOVE_KEYS];
        size_t pass_count = min_u64(count - done, REMOVE_KEYS);
        for (size_t i = 0; i < pass_count; i++) hashes[i] = table_hash(table, keys[done + i]);
        for (uint32_t s = 0; s < table->store->stripe_count; s++)
            removed += remove_in_stripe(table, s, hashes, pass_count);
    }
    table->rows -= removed;
    if (removed) {
        table_mark_changed(table);
        table_mark_removal(table);
    }
    return removed;
}

size_t table_remove_logged(embtier_table *table, const int64_t *keys, size_t count)
{
    assert(!ssd_has_base(table->ssd) && "B1");
    return remove_keys(table, keys, count);
}

/* Removes the keys that batch_find found. present has room for all the batch's keys. */
static size_t remove_found(const struct batch *batch, int64_t *present)
{
    embtier_table *table = batch->tables->table;
    size_t removed = 0;
    for (uint32_t s = 0; s < table->store->stripe_count; s++) {
        const struct stripe_batch *stripe = &batch->tables->stripes[s];
        size_t found = 0;
        for (uint32_t hit = 0; hit < stripe->hit_count; hit++)
            present[found++] = table_key(table, stripe->hashes[stripe->hit_uniques[hit]]);
        for (uint32_t miss = 0; miss < stripe->miss_count; miss++)
            if (stripe->records[miss].address) present[found++] = stripe->records[miss].head.key;
        removed += remove_keys(table, present, found);
    }
    return removed;
}

/* Only the search of a base can fail. Each level of the recursion searches before it descends, and
 * removes after, so all searches precede all removals. */
embtier_status store_remove(const struct feature *features, size_t count, size_t *removed_out)
{
    *removed_out = 0;
    if (count == 0) return EMBTIER_OK;
    embtier_table *table = features->table;
    bool searches = features->count && ssd_has_base(table->ssd);
    struct batch batch;
    int64_t *present = NULL;
    embtier_status status = EMBTIER_OK;
    if (searches) {
        status = batch_find(&batch, table, features->keys, features->count, FOR_REMOVAL);
        present = scratch_alloc(batch.scratch, features->count * sizeof *present);
        if (status == EMBTIER_OK && !present) status = fail_memory();
    }
    if (status == EMBTIER_OK) status = store_remove(features + 1, count - 1, removed_out);
    if (status == EMBTIER_OK)
        *removed_out += present ? remove_found(&batch, present)
                                : remove_keys(table, features->keys, features->count);
    if (searches) batch_end(&batch);
    /* A removed key also loses its progress towards admit_after. */
    if (table->counts && status == EMBTIER_OK)
        remove_keys(table->counts, features->keys, features->count);
    return status;
}

embtier_status table_remove(embtier_table *table, const int64_t *keys, size_t count,
                            size_t *removed_out)
{
    return store_remove(&(struct feature){.table = table, .keys = keys, .count = count}, 1,
                        removed_out);
}
