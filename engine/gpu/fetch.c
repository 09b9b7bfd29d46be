/* Reading the GPU's misses from the host tiers, whole, into pinned memory. */
#include <string.h>

#include "engine/access/batch.h"
#include "engine/gpu/call.h"

struct fetch {
    const struct front_part *part;
    bool counts_hits;
    struct lookup_tally *counts;
};

/* The keys are distinct, so each item has one position. Gives the hits that the row makes. */
static uint32_t put(const struct group *group, uint32_t item, const struct log_record *record,
                    enum gpu_state state)
{
    const struct fetch *fetch = group->batch->context;
    const struct front_part *part = fetch->part;
    const embtier_table *table = part->table;
    size_t i = group->positions[group->starts[item]];
    part->fetched.heads[i] = (struct gpu_head){.key = record->head.key, .state = state};
    if (state != GPU_ABSENT) {
        char *row = part->fetched.rows + i * part->cache.row_bytes;
        part->fetched.heads[i].timestamp = record->head.timestamp;
        part->fetched.heads[i].extreme = table_row_is_extreme(table, record);
        part->fetched.heads[i].count = record->head.count;
        memcpy(row, record->weights, table->weight_bytes);
        memcpy(row + table->weight_bytes, record->slots, table->slot_bytes);
    }
    return fetch->counts_hits ? part->repeats[i] : 0;
}

static embtier_status put_cached(struct group *group)
{
    enum { AHEAD = 16 };
    const struct fetch *fetch = group->batch->context;
    const struct part *part = group_part(group);
    uint64_t served[2] = {0};
    group_find_items(group);
    pthread_rwlock_rdlock(group_lock(group));
    group_locate(group);
    for (uint32_t hit = 0; hit < group->hit_count; hit++) {
        if (hit + AHEAD < group->hit_count)
            prefetch_bytes(part_row(part, group->hit_slots[hit + AHEAD]), part->row_bytes);
        struct log_record record = part_record(part, group->hit_slots[hit]);
        served[slot_in_pmem(part, group->hit_slots[hit])] +=
            put(group, group->hit_items[hit], &record, GPU_CLEAN);
    }
    pthread_rwlock_unlock(group_lock(group));
    fetch->counts->cache_hits += served[false] + served[true];
    fetch->counts->pmem_hits += served[true];
    return EMBTIER_OK;
}

static embtier_status put_read(struct group *group)
{
    const struct fetch *fetch = group->batch->context;
    uint64_t served[2] = {0}, rows_read = 0;
    for (uint32_t miss = 0; miss < group->miss_count; miss++) {
        const struct log_record *record = &group->records[miss];
        bool present = record->address != 0;
        served[present] +=
            put(group, group->miss_items[miss], record, present ? GPU_CLEAN : GPU_ABSENT);
        rows_read += present;
    }
    fetch->counts->absent += served[false];
    fetch->counts->ssd_hits += served[true];
    fetch->counts->misses += fetch->counts_hits ? group->miss_count : rows_read;
    if (rows_read) group_admit(group, rows_read, false);
    return EMBTIER_OK;
}

static embtier_status add_part(struct round *round, struct front_call *call,
                               const struct front_part *part)
{
    struct fetch *fetch = scratch_take(round->scratch, sizeof *fetch);
    if (!fetch) return fail_memory();
    size_t count = part->tally.distinct;
    *fetch = (struct fetch){part, call->purpose == FOR_LOOKUP, &call->counts};
    if (call->purpose == FOR_LOOKUP) prefetch_await(part->table, part->missed_keys, NULL, count);
    return round_add(round,
                     (struct batch){.table = part->table,
                                    .context = fetch,
                                    .keys = part->missed_keys,
                                    .count = count,
                                    .touch = room_begin_call(part->table, count, CALL_LOOKUP)});
}

embtier_status call_fetch(struct front_call *call)
{
    embtier_store *store = call->store;
    size_t key_count = 0;
    FOR_PARTS (part, call) key_count += part->tally.distinct;
    struct round round;
    embtier_status status = round_begin(&round, store, scratch_borrow(&store->scratch),
                                        call->part_count, key_count, true);
    FOR_PARTS (part, call)
        if (status == EMBTIER_OK && part->tally.distinct) status = add_part(&round, call, part);
    uint64_t rows_read = 0;
    if (status == EMBTIER_OK) {
        round_sort(&round, 0);
        round_run(&round, 0, put_cached);
        status = round_fetch(&round, &rows_read);
    }
    if (status == EMBTIER_OK) round_run(&round, 0, put_read);
    round_end(&round);
    if (call->purpose == FOR_PREFETCH) call->counts.prefetched_rows += rows_read;
    FOR_PARTS (part, call) table_promote(part->table);
    return status;
}
