/* Removing keys. It reads nothing, writes nothing and allocates nothing, so it cannot fail. */
#include "engine/access/access.h"
#include "engine/core/locks.h"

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
        records[i].head.key = table_key(table, chosen[i]);
    }
    ssd_unlink(table->ssd, records, chosen_count);
    for (size_t i = 0; i < chosen_count; i++)
        removed += cache_forget(cache, chosen[i]) || records[i].address;
    ssd_discard(table->ssd, records, chosen_count);
    stripe_unlock(table->store, s);
    return removed;
}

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

size_t table_remove(embtier_table *table, const int64_t *keys, size_t count)
{
    /* A removed key also loses its progress towards admit_after. */
    if (table->counts) remove_keys(table->counts, keys, count);
    return remove_keys(table, keys, count);
}
