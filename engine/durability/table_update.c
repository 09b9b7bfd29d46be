/* The records that a reader's next commit brings to one table. They are put in force at once,
 * however many they are, and enter the key index afterwards, beside the lookups.
 *
 *   A1  From the announcement until they are in force, no changed key is cached.
 *   A2  While they are in force, they stand in front of the key index.
 *
 * Only the refreshing thread changes a reader's key index, so it reads that with no lock. */
#include "engine/core/store.h"

enum { AT_ONCE = 256 };

/* In slot 0, so it is no record's. */
#define REMOVED_ADDRESS 1

static pthread_rwlock_t *lock_of_key_table(embtier_store *store, uint32_t number)
{
    return stripe_lock_of(store, (uint64_t)number << (64 - KEY_TABLE_BITS));
}

static bool has(const struct arrivals *arrivals, uint64_t hash)
{
    return key_index_get(&arrivals->changed, hash) || key_index_get(&arrivals->moved, hash);
}

embtier_status arrivals_add(struct arrivals *arrivals, embtier_table *table, uint64_t hash,
                            uint64_t address, bool same_row, uint64_t *old_out)
{
    struct key_index *index = &table->log.index;
    uint64_t old = *old_out = key_index_get(index, hash);
    struct key_index *list = old && same_row ? &arrivals->moved : &arrivals->changed;
    embtier_status status = has(arrivals, hash) ? fail_damaged(table->store->directory.text,
                                                               "a commit has two rows of one key")
                                                : key_index_reserve(list, hash);
    if (status != EMBTIER_OK) return status;
    if (!old) {
        pthread_rwlock_wrlock(stripe_lock_of(table->store, hash));
        status = key_index_reserve(index, hash);
        pthread_rwlock_unlock(stripe_lock_of(table->store, hash));
    }
    if (status == EMBTIER_OK) key_index_put(list, hash, address);
    key_index_unreserve(list, hash);
    arrivals->added_rows += !old && status == EMBTIER_OK;
    return status;
}

embtier_status arrivals_remove(struct arrivals *arrivals, embtier_table *table, uint64_t hash,
                               uint64_t address)
{
    if (key_index_get(&table->log.index, hash) != address || has(arrivals, hash)) return EMBTIER_OK;
    arrivals->added_rows--;
    return key_index_add(&arrivals->changed, hash, &(uint64_t){REMOVED_ADDRESS});
}

uint64_t arrivals_address(const struct arrivals *arrivals, const embtier_table *table,
                          uint64_t hash)
{
    uint64_t address = arrivals->active ? key_index_get(&arrivals->changed, hash) : 0;
    if (!address) return key_index_get(&table->log.index, hash);
    return address == REMOVED_ADDRESS ? 0 : address;
}

/* A visit gets some entries of one stripe, and holds that exclusive. */
typedef void visit_some(embtier_table *table, const uint64_t *hashes, const uint64_t *addresses,
                        size_t count);

static void visit_all(const struct key_index *list, embtier_table *table, visit_some *visit)
{
    uint64_t hashes[AT_ONCE], addresses[AT_ONCE];
    for (uint32_t number = 0; number < KEY_TABLES; number++) {
        uint64_t place = 0;
        for (size_t count;
             (count = key_index_list(list, number, &place, hashes, addresses, AT_ONCE));) {
            pthread_rwlock_wrlock(lock_of_key_table(table->store, number));
            visit(table, hashes, addresses, count);
            pthread_rwlock_unlock(lock_of_key_table(table->store, number));
        }
    }
}

static void forget(embtier_table *table, const uint64_t *hashes, const uint64_t *addresses,
                   size_t count)
{
    (void)addresses;
    struct table_cache *cache = cache_of(table, *hashes);
    for (size_t i = 0; i < count; i++) cache_prefetch(cache, hashes[i]);
    for (size_t i = 0; i < count; i++) cache_forget(cache, hashes[i]);
}

void arrivals_announce(struct arrivals *arrivals, embtier_table *table)
{
    table->arrivals = arrivals;
    visit_all(&arrivals->changed, table, forget);
}

void arrivals_enforce(struct arrivals *arrivals, embtier_table *table)
{
    arrivals->active = true;
    table->rows += (uint64_t)arrivals->added_rows;
    uint64_t hashes[AT_ONCE], addresses[AT_ONCE];
    int64_t keys[AT_ONCE];
    for (uint32_t number = 0; number < KEY_TABLES; number++) {
        uint64_t place = 0;
        for (size_t count; table->gpu_stage.rows > 0 &&
                           (count = key_index_list(&arrivals->changed, number, &place, hashes,
                                                   addresses, AT_ONCE));) {
            for (size_t i = 0; i < count; i++) keys[i] = table_key(table, hashes[i]);
            if (gpu_stage_evict(table, keys, count) != EMBTIER_OK) gpu_stage_clear(table);
        }
    }
}

static void merge(embtier_table *table, const uint64_t *hashes, const uint64_t *addresses,
                  size_t count)
{
    struct key_index *index = &table->log.index;
    struct ssd_record replaced[AT_ONCE];
    for (size_t i = 0; i < count; i++) key_index_prefetch(index, hashes[i]);
    for (size_t i = 0; i < count; i++) {
        replaced[i].address = addresses[i] == REMOVED_ADDRESS
                                  ? key_index_erase(index, hashes[i])
                                  : key_index_put(index, hashes[i], addresses[i]);
        if (!replaced[i].address) key_index_unreserve(index, hashes[i]);
        pmem_checksum_moved_row(cache_of(table, hashes[i]), hashes[i]);
    }
    log_discard(table->log.log, replaced, count);
}

static void undo(embtier_table *table, const uint64_t *hashes, const uint64_t *addresses,
                 size_t count)
{
    struct ssd_record unused[AT_ONCE];
    for (size_t i = 0; i < count; i++) {
        unused[i].address = addresses[i] == REMOVED_ADDRESS ? 0 : addresses[i];
        if (!key_index_get(&table->log.index, hashes[i]))
            key_index_unreserve(&table->log.index, hashes[i]);
    }
    log_discard(table->log.log, unused, count);
}

void arrivals_finish(struct arrivals *arrivals, embtier_table *table)
{
    visit_all(&arrivals->changed, table, arrivals->active ? merge : undo);
    visit_all(&arrivals->moved, table, arrivals->active ? merge : undo);
    /* Lookups follow the pointer only with a stripe held. */
    bool announced = atomic_exchange(&table->arrivals, NULL) != NULL;
    for (uint32_t s = 0; announced && s < table->store->stripe_count; s++) {
        pthread_rwlock_wrlock(&table->store->stripes[s].lock);
        pthread_rwlock_unlock(&table->store->stripes[s].lock);
    }
    key_index_clear(&arrivals->changed);
    key_index_clear(&arrivals->moved);
}
