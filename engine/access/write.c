/* The stages that applies and upserts share. */
#include "engine/access/write.h"

#include <inttypes.h>

#include "base/interrupt.h"

enum { SPILL_ROWS = 256 };

embtier_status write_add(struct round *round, struct write *write, embtier_table *table,
                         const int64_t *keys, size_t count)
{
    write->slots = scratch_take(round->scratch, count * sizeof *write->slots);
    write->reserved = scratch_take(round->scratch, count * sizeof *write->reserved);
    return round_add(round, (struct batch){.table = table,
                                           .context = write,
                                           .keys = keys,
                                           .count = count,
                                           .touch = room_begin_call(table, count, CALL_WRITE)});
}

static embtier_status fail_full(const embtier_table *table)
{
    const embtier_store_options *options = &table->store->options;
    const char *budget = options->pmem_bytes ? "dram + pmem" : "dram";
    return fail(EMBTIER_FULL,
                "table '%s': %s = %s is full at %" PRIu64
                " rows of %u B, and a store with no path cannot spill, "
                "so no row changed; raise %s, or give the store a path",
                table->definition.name, budget,
                size_text(options->dram_bytes + options->pmem_bytes).text, (uint64_t)table->rows,
                table->log.row_bytes, budget);
}

/* Needs the shard exclusive. */
static embtier_status place(const struct group *group)
{
    struct write *write = group->batch->context;
    embtier_table *table = group->batch->table;
    struct placement *placement = &write->placements[group->shard];
    size_t room = 0;
    embtier_status status = room_make(table, group->shard, write->blind ? 0 : group->miss_count,
                                      write->used || table->store->policy->admits_upserts, &room);
    if (status != EMBTIER_OK) return status;
    if (room < group->miss_count && !table->store->log) return fail_full(table);
    for (; placement->slot_count < room; placement->slot_count++)
        write->slots[group->offset + placement->slot_count] = part_take(group_part(group));
    /* A key that the index has keeps its entry: only this call could remove it. */
    for (placement->reserved_end = placement->slot_count;
         placement->reserved_end < group->miss_count; placement->reserved_end++) {
        if (!write->reserved[group->offset + placement->reserved_end]) continue;
        status = key_index_reserve(&table->log.index,
                                   group->hashes[group->miss_items[placement->reserved_end]]);
        if (status != EMBTIER_OK) break;
    }
    return status;
}

static embtier_status prepare(struct group *group)
{
    struct write *write = group->batch->context;
    embtier_table *table = group->batch->table;
    if (group->miss_count == 0) return EMBTIER_OK;
    embtier_status status = write->fill_misses(group);
    if (status != EMBTIER_OK) return status;
    uint64_t new_keys = 0;
    for (uint32_t miss = 0; miss < group->miss_count; miss++) {
        new_keys += write->reserved[group->offset + miss] = group->records[miss].address == 0;
        group->records[miss].address = 0;
    }
    write->placements[group->shard].prepared = true;
    if (!write->blind) write->new_keys += new_keys;

    pthread_rwlock_wrlock(group_lock(group));
    status = place(group);
    pthread_rwlock_unlock(group_lock(group));
    if (status == EMBTIER_OK) status = log_pace(table->log.log);
    for (size_t miss = write->placements[group->shard].slot_count;
         miss < group->miss_count && status == EMBTIER_OK; miss += SPILL_ROWS) {
        status = log_append(&table->log, STREAM_FRESH, group->records + miss,
                            least(group->miss_count - miss, SPILL_ROWS));
        if (status == EMBTIER_OK) status = log_pace(table->log.log);
    }
    return status;
}

static void unreserve(const struct group *group)
{
    const struct write *write = group->batch->context;
    const struct placement *placement = &write->placements[group->shard];
    for (uint32_t miss = placement->slot_count; miss < placement->reserved_end; miss++)
        if (write->reserved[group->offset + miss])
            key_index_unreserve(&group->batch->table->log.index,
                                group->hashes[group->miss_items[miss]]);
}

/* After a blind write's records have displaced the old: drop the cached rows that they replace, and
 * count the keys that had none anywhere. By S1, a row with no record is dirty. */
static uint32_t forget_replaced(const struct group *group)
{
    struct part *part = group_part(group);
    uint32_t new_keys = 0;
    for (uint32_t miss = 0; miss < group->miss_count; miss++) {
        bool stored = group->records[miss].address != 0;
        bool cached = (stored || part->dirty_rows) && part_forget(part, group->hashes[miss]);
        new_keys += !stored && !cached;
    }
    return new_keys;
}

static void publish_misses(const struct group *group)
{
    struct write *write = group->batch->context;
    embtier_table *table = group->batch->table;
    struct part *part = group_part(group);
    uint32_t slot_count = write->placements[group->shard].slot_count;
    /* A lookup may have cached an old row since the survey. */
    bool overtaken = !write->blind && part->insertions != group->insertions;
    for (uint32_t miss = 0; overtaken && miss < group->miss_count; miss++)
        part_forget(part, group->hashes[group->miss_items[miss]]);
    for (uint32_t miss = 0; miss < group->miss_count; miss++) {
        struct log_record *record = &group->records[miss];
        uint64_t hash = group->hashes[group->miss_items[miss]];
        group_prefetch_misses(group, miss < slot_count ? part : NULL,
                              miss + PREFETCH_ITEMS > slot_count ? &table->log.index : NULL, miss);
        if (miss < slot_count) {
            uint32_t slot = write->slots[group->offset + miss];
            part_insert(part, slot, hash, (struct touch){group->batch->touch.tick, write->used});
            part->cache->admissions += write->used && !write->reserved[group->offset + miss];
            part_write(part, slot, record);
            part_set_dirty(part, slot, true);
        } else {
            record->address = key_index_put(&table->log.index, hash, record->address);
        }
    }
    if (write->blind) write->new_keys += forget_replaced(group);
    unreserve(group);
    log_discard(table->log.log, group->records + slot_count, group->miss_count - slot_count);
}

static embtier_status publish(struct group *group)
{
    const struct write *write = group->batch->context;
    pthread_rwlock_wrlock(group_lock(group));
    part_pin(group_part(group), NULL, 0);
    write->change_hits(group);
    publish_misses(group);
    pthread_rwlock_unlock(group_lock(group));
    return EMBTIER_OK;
}

static embtier_status undo(struct group *group)
{
    const struct write *write = group->batch->context;
    const struct placement *placement = &write->placements[group->shard];
    struct part *part = group_part(group);
    pthread_rwlock_wrlock(group_lock(group));
    part_pin(part, NULL, 0);
    for (uint32_t hit = 0; hit < group->hit_count; hit++)
        part_head(part, group->hit_slots[hit])->pinned = false;
    for (uint32_t miss = 0; miss < placement->slot_count; miss++)
        part_give_back(part, write->slots[group->offset + miss]);
    unreserve(group);
    pthread_rwlock_unlock(group_lock(group));
    if (placement->prepared)
        log_discard(group->batch->table->log.log, group->records, group->miss_count);
    return EMBTIER_OK;
}

static void count_keys(const struct batch *batch)
{
    const struct write *write = batch->context;
    bool loads = 16 * write->new_keys >= 15 * batch->count;
    for (uint32_t s = 0; s < batch->round->store->shard_count; s++)
        loads &= write->placements[s].slot_count == 0;
    batch->table->rows += write->new_keys;
    batch->table->loaded_keys = loads ? batch->table->loaded_keys + write->new_keys : 0;
}

embtier_status write_finish(struct round *round, embtier_status status)
{
    if (status == EMBTIER_OK && round_misses(round) > 0) status = round_run(round, 0, prepare);
    int64_t start_ns = now_ns();
    round_run(round, 0, status == EMBTIER_OK ? publish : undo);
    round->store->counters.cache_ns += (uint64_t)(now_ns() - start_ns);
    for (size_t b = 0; b < round->batch_count && status == EMBTIER_OK; b++)
        count_keys(&round->batches[b]);
    return status;
}
