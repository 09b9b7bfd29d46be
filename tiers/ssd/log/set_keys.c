/* Operations on a record set by key: finding and erasing its keys, and matching two sets. */
#include "base/fs.h"
#include "tiers/ssd/log/internal.h"

embtier_status record_set_find_keys(const struct record_set *set, uint32_t partition,
                                    struct found_key **keys_out, size_t *count_out)
{
    enum { AT_ONCE = 256 };
    assert_held(STRIPE_LOCK);
    uint64_t hashes[AT_ONCE], addresses[AT_ONCE], cursor = 0;
    for (size_t count; (count = key_index_list(&set->table->index, partition, &cursor, hashes,
                                               addresses, AT_ONCE));) {
        for (size_t i = 0; i < count; i++) {
            if (!record_set_has(set, addresses[i])) continue;
            struct found_key *found = ARRAY_ADD(*keys_out, *count_out);
            if (!found) return fail_memory();
            *found =
                (struct found_key){hash_to_key(hashes[i], set->table->hash_seed), addresses[i]};
        }
    }
    return EMBTIER_OK;
}

struct erasure {
    const struct record_set *set;
    void (*erased)(void *context, int64_t key);
    void *context;
};

static bool erase_if_in_set(void *context, uint64_t hash, uint64_t address)
{
    const struct erasure *erasure = context;
    struct ssd_table *table = erasure->set->table;
    if (!record_set_has(erasure->set, address)) return false;
    if (erasure->erased) erasure->erased(erasure->context, hash_to_key(hash, table->hash_seed));
    ssd_discard(table, &(struct ssd_record){.address = address}, 1);
    return true;
}

void record_set_erase_keys(const struct record_set *set, uint32_t partition,
                           void (*erased)(void *context, int64_t key), void *context)
{
    assert_held_exclusively(STRIPE_LOCK);
    key_index_filter(&set->table->index, partition, erase_if_in_set,
                     &(struct erasure){set, erased, context});
}

struct reduction {
    struct record_set *born, *dead;
    uint64_t base_commit, end_commit;
    uint64_t first_hash, last_hash; /* The keys of this pass. */
    struct key_index dead_keys;     /* Maps the key of each dead record to its address. */
};

static embtier_status note_dead(void *context, struct ssd_record *records, size_t count)
{
    struct reduction *reduction = context;
    embtier_status status = EMBTIER_OK;
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++) {
        uint64_t hash = hash_of(reduction->born->table, records[i].head.key);
        /* Mixed again, the hashes of one pass fill the whole index, in no order. */
        if (hash >= reduction->first_hash && hash <= reduction->last_hash)
            status = key_index_add(&reduction->dead_keys, mix(hash), &records[i].address);
    }
    return status;
}

static embtier_status match_born(void *context, struct ssd_record *records, size_t count)
{
    const struct reduction *reduction = context;
    for (const struct ssd_record *record = records; record < records + count; record++) {
        uint64_t hash = hash_of(reduction->born->table, record->head.key);
        if (hash < reduction->first_hash || hash > reduction->last_hash) continue;
        record_set_remove(reduction->dead, key_index_get(&reduction->dead_keys, mix(hash)));
        if (!record->lost &&
            record_commit(record->head.commit, reduction->end_commit) <= reduction->base_commit)
            record_set_remove(reduction->born, record->address);
    }
    return EMBTIER_OK;
}

embtier_status record_sets_reduce(struct record_set *born, struct record_set *dead,
                                  uint64_t base_commit, uint64_t end_commit, uint64_t most_keys,
                                  struct scratch_pool *pool)
{
    struct ssd_counts counts = record_set_count(dead);
    uint64_t passes = (counts.logged + counts.packed) / most_keys + 1, width = UINT64_MAX / passes;
    embtier_status status = EMBTIER_OK;
    for (uint64_t pass = 0; pass < passes && status == EMBTIER_OK; pass++) {
        uint64_t first = pass * width, last = pass + 1 < passes ? first + width - 1 : UINT64_MAX;
        struct reduction reduction = {born,       dead,  base_commit,
                                      end_commit, first, .last_hash = last};
        status = record_set_read_heads_near(dead, first, last, pool, note_dead, &reduction);
        if (status == EMBTIER_OK)
            status = record_set_read_heads_near(born, first, last, pool, match_born, &reduction);
        key_index_clear(&reduction.dead_keys);
    }
    return status;
}
