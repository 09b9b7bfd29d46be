/* A small index of the keys that a refresh or a delta changes, in front of a table's key index. */
#include "tiers/ssd/index_overlay.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "tiers/ssd/log/internal.h"

/* The entry of a removed key. No segment has index 0, so this is no record's address. */
#define REMOVED_ADDRESS 1

struct index_overlay {
    struct ssd_table *table;
    struct key_index changed; /* Keys that get another row, or are removed. */
    struct key_index moved;   /* Keys whose rows compaction has only moved. */
    struct record_set dead;
    bool active;
};

struct index_overlay *overlay_create(struct ssd_table *table)
{
    struct index_overlay *overlay = calloc(1, sizeof *overlay);
    if (!overlay) return NULL;
    overlay->table = overlay->dead.table = table;
    table->doomed = &overlay->dead;
    return overlay;
}

struct record_set *overlay_dead(struct index_overlay *overlay)
{
    return &overlay->dead;
}

void overlay_free(struct index_overlay *overlay)
{
    overlay->table->doomed = NULL;
    record_set_free(&overlay->dead);
    key_index_clear(&overlay->changed);
    key_index_clear(&overlay->moved);
    free(overlay);
}

static bool overlay_has(const struct index_overlay *overlay, uint64_t hash)
{
    return key_index_get(&overlay->changed, hash) || key_index_get(&overlay->moved, hash);
}

embtier_status overlay_add(struct index_overlay *overlay, const struct ssd_record *record,
                           uint64_t old_address, bool same_row)
{
    const struct ssd_table *table = overlay->table;
    assert(!table->overlay && "an announced overlay is read by other threads");
    uint64_t hash = hash_of(table, record->head.key), address = record->address;
    if (overlay_has(overlay, hash))
        return fail_damaged(table->log->directory.text, "a commit has two rows of one key");
    return key_index_add(old_address && same_row ? &overlay->moved : &overlay->changed, hash,
                         &address);
}

embtier_status overlay_remove(struct index_overlay *overlay, int64_t key)
{
    uint64_t hash = hash_of(overlay->table, key);
    if (overlay_has(overlay, hash)) return EMBTIER_OK;
    return key_index_add(&overlay->changed, hash, &(uint64_t){REMOVED_ADDRESS});
}

uint64_t overlay_address(const struct index_overlay *overlay, uint64_t hash,
                         const struct record_set **dead_out)
{
    uint64_t logged = key_index_get(&overlay->table->index, hash);
    if (!overlay->active) return logged;
    *dead_out = &overlay->dead;
    uint64_t address = key_index_get(&overlay->changed, hash);
    if (!address) address = key_index_get(&overlay->moved, hash);
    if (!address) return record_set_has(&overlay->dead, logged) ? 0 : logged;
    return address == REMOVED_ADDRESS ? 0 : address;
}

bool ssd_is_about_to_change(const struct ssd_table *table, int64_t key)
{
    const struct index_overlay *overlay = table->overlay;
    return overlay && !overlay->active && key_index_get(&overlay->changed, hash_of(table, key));
}

void overlay_announce(struct index_overlay *overlay)
{
    overlay->table->overlay = overlay;
}

void overlay_activate(struct index_overlay *overlay)
{
    assert_held_exclusively(CATALOG_LOCK);
    assert(overlay->table->overlay == overlay && "A2");
    overlay->active = true;
}

bool overlay_withdraw(struct index_overlay *overlay)
{
    return atomic_exchange(&overlay->table->overlay, NULL) != NULL;
}

size_t overlay_list(const struct index_overlay *overlay, enum overlay_entries entries,
                    uint32_t partition, uint64_t *cursor, struct ssd_record *records_out,
                    size_t capacity)
{
    enum { AT_ONCE = 256 };
    uint64_t hashes[AT_ONCE], addresses[AT_ONCE];
    size_t count = key_index_list(entries == OVERLAY_CHANGED ? &overlay->changed : &overlay->moved,
                                  partition, cursor, hashes, addresses, min_u64(capacity, AT_ONCE));
    for (size_t i = 0; i < count; i++)
        records_out[i] =
            (struct ssd_record){.head.key = hash_to_key(hashes[i], overlay->table->hash_seed),
                                .address = addresses[i] == REMOVED_ADDRESS ? 0 : addresses[i]};
    return count;
}

bool overlay_settle(struct index_overlay *overlay, struct ssd_record *records, size_t count)
{
    assert_held_exclusively(STRIPE_LOCK);
    struct key_index *index = &overlay->table->index;
    ssd_prefetch(overlay->table, records, count);
    for (struct ssd_record *record = records; record < records + count; record++) {
        uint64_t hash = hash_of(overlay->table, record->head.key);
        uint64_t old = !overlay->active  ? key_index_get(index, hash)
                       : record->address ? key_index_put(index, hash, record->address)
                                         : key_index_erase(index, hash);
        /* A key that the index lacked was reserved when it got a record in the overlay. */
        if (!old && record->address) key_index_unreserve(index, hash);
        if (overlay->active) record->address = old;
    }
    ssd_discard(overlay->table, records, count);
    return overlay->active;
}
