/* Compaction: copying a segment's live records to the end of the log, so that its file can be
 * deleted. */
#include "engine/durability/compact.h"

#include <stdlib.h>

#include "engine/core/locks.h"
#include "engine/durability/commit.h"
#include "engine/durability/files.h"
#include "engine/durability/lost_rows.h"
#include "engine/durability/pack.h"
#include "engine/writeback/pmem_restore.h"

/* Points the key index at the copies that belong to one stripe, except for keys that were
 * overwritten or removed meanwhile. Afterwards each of those copies has the address to discard: the
 * original's if it was linked, and otherwise its own. chosen is scratch for count indexes. Needs
 * MOVE_LOCK, and takes the stripe exclusively. */
static void link_copies(embtier_table *table, uint32_t stripe, const struct ssd_record *originals,
                        struct ssd_record *copies, const uint64_t *hashes, uint32_t *chosen,
                        size_t count)
{
    enum { AHEAD = 8 };

    size_t chosen_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        chosen[chosen_count] = i;
        chosen_count += stripe_of(hashes[i], table->store->stripe_count) == stripe;
    }
    if (chosen_count == 0) return;
    stripe_lock_exclusive(table->store, stripe);
    for (size_t c = 0; c < chosen_count; c++) {
        uint32_t i = chosen[c];
        int64_t key = copies[i].head.key;
        if (c + AHEAD < chosen_count) ssd_prefetch(table->ssd, &copies[chosen[c + AHEAD]], 1);
        if (ssd_address(table->ssd, key) != originals[i].address) continue;
        /* A dense segment's key is new to the key index. With no memory for it, its row stays. */
        bool reserves = !ssd_logged_address(table->ssd, key);
        if (reserves && ssd_reserve_key(table->ssd, key) != EMBTIER_OK) continue;
        ssd_link(table->ssd, &copies[i], 1);
        if (reserves) ssd_unreserve_key(table->ssd, key);
        pmem_checksum_moved_row(table, key);
    }
    stripe_unlock(table->store, stripe);
}

/* Rows that were written at the same step tend to be read together, so compaction puts them on the
 * same disk pages. */
static int compare_by_timestamp(const void *left, const void *right)
{
    const struct ssd_record *a = left, *b = right;
    int order = compare_u64(&a->head.timestamp, &b->head.timestamp);
    return order ? order : compare_u64(&a->address, &b->address);
}

/* Appends copies of the records that could be read, and links them. Needs CATALOG_LOCK shared. It
 * takes MOVE_LOCK, so that no commit captures both a record and its copy as live (C2). */
static embtier_status move_records(embtier_table *table, struct scratch *scratch,
                                   struct ssd_record *records, size_t count)
{
    /* The most rows under one hold of LOG_LOCK, which a lookup that misses must wait for. */
    enum { APPEND_ROWS = 128 };
    embtier_store *store = table->store;
    struct ssd_record *copies = scratch_alloc(scratch, count * sizeof *copies);
    uint64_t *hashes = scratch_alloc(scratch, count * sizeof *hashes);
    uint32_t *chosen = scratch_alloc(scratch, count * sizeof *chosen);
    if (scratch_failed(scratch)) return fail_memory();
    size_t kept = 0;
    qsort(records, count, sizeof *records, compare_by_timestamp);
    for (size_t i = 0; i < count; i++) {
        if (records[i].lost && records[i].lost != LOST_MARKED) continue;
        copies[kept] = records[kept] = records[i];
        copies[kept].address = 0;
        hashes[kept++] = table_hash(table, records[i].head.key);
    }

    embtier_status status = EMBTIER_OK;
    mutex_lock(&store->move_lock);
    for (size_t done = 0; done < kept && status == EMBTIER_OK; done += APPEND_ROWS)
        status =
            ssd_append(table->ssd, STREAM_MOVED, copies + done, min_u64(kept - done, APPEND_ROWS));

    for (uint32_t s = 0; s < store->stripe_count && status == EMBTIER_OK; s++)
        link_copies(table, s, records, copies, hashes, chosen, kept);
    ssd_discard(table->ssd, copies, kept);
    store->durability->compacted = true;
    mutex_unlock(&store->move_lock);
    if (status == EMBTIER_OK) store->counters.compacted_rows += kept;
    return status;
}

/* The compaction of one segment. */
struct move {
    embtier_table *table;
    bool in_memory, only_reads;
    /* NULL until a record cannot be read. From then on, it has a bit for each record that fails its
     * checksum. */
    uint64_t *damaged;
};

/* Moves a batch of the victim's records, and notes those that could not be read. Returns
 * EMBTIER_NOT_FOUND if the table was dropped or the store is closing. */
static embtier_status move_batch(void *context, struct ssd_record *records, size_t count)
{
    struct move *move = context;
    embtier_table *table = move->table;
    if (table->store->durability->stopping) return EMBTIER_NOT_FOUND;
    for (size_t i = 0; i < count; i++) {
        if (!records[i].lost || records[i].lost == LOST_MARKED) continue;
        if (!move->damaged) move->damaged = calloc(MAX_SEGMENT_RECORDS / 64, sizeof *move->damaged);
        if (!move->damaged) return fail_memory();
        if (records[i].lost == LOST_DAMAGED || records[i].lost == LOST_NAMED)
            bit_set(move->damaged, address_record(records[i].address));
    }
    if (move->only_reads) return EMBTIER_OK;
    embtier_status status = table_lock_reading(table);
    if (status != EMBTIER_OK) return status;
    struct scratch *scratch = scratch_borrow(&table->store->scratch);
    status = move_records(table, scratch, records, count);
    scratch_return(&table->store->scratch, scratch);
    table_unlock_reading(table);
    return status == EMBTIER_OK && !move->in_memory ? log_flush(table->store->log) : status;
}

/* Moves all live records out of a pinned segment. Those of a hashed one go to a new hashed one, and
 * all others to the log. With in_memory, the copies are not flushed. If rows were lost, the cause
 * is kept in damage. Needs COMPACT_LOCK. */
static embtier_status compact_segment(embtier_store *store, struct segment *segment, bool in_memory,
                                      struct failure *damage)
{
    assert_held(COMPACT_LOCK);
    struct move move = {.table = segment_owner(segment), .in_memory = in_memory};
    struct record_set set = {.table = move.table->ssd};
    struct failure loss = {0};
    uint64_t unread = 0, marked = 0;
    const struct packed *packed = segment_packing(segment);
    bool hashed = move.only_reads = packed->kind == SEGMENT_HASHED;
    embtier_status status =
        hashed ? pack_rewrite(move.table, packed->first, packed->last) : EMBTIER_OK;
    /* A hashed segment cannot be rewritten until its lost records have left it. */
    if (!hashed || status == EMBTIER_CORRUPT) {
        status = record_set_add_live(&set, segment);
        if (status == EMBTIER_OK)
            status = record_set_read_all(&set, &store->scratch, move_batch, &move, &loss);
        record_set_free(&set);
        if (status == EMBTIER_OK && move.damaged)
            status = lost_rows_replace(move.table, segment, move.damaged, &marked, &unread);
        /* The range is empty for a dense segment, which then only leaves the base. */
        if (status == EMBTIER_OK && packed->kind)
            status =
                pack_rewrite(move.table, hashed ? packed->first : 1, hashed ? packed->last : 0);
        if (status == EMBTIER_CORRUPT) failure_keep(&loss, status);
        if (status == EMBTIER_CORRUPT) status = EMBTIER_OK;
        unread += packed->kind && move.damaged && segment_has_live(segment);
    }
    free(move.damaged);
    if (status == EMBTIER_NOT_FOUND) return EMBTIER_OK; /* The table or the store went away. */
    if (status != EMBTIER_OK) return status;
    if (marked || unread) failure_keep(damage, failure_raise(&loss));

    /* A record that is still live here is unreadable for now, or belongs to a write under way. */
    if (!log_mark_stuck(segment, unread > 0)) store->counters.compacted_segments++;
    return EMBTIER_OK;
}

/* Compacts one victim after another. Returns EMBTIER_FULL if the disk lacks room for a copy, since
 * a victim's space returns only at the next commit. A damaged row does not end the round; the first
 * such cause is kept in damage. */
static embtier_status compact_round(embtier_store *store, struct compaction round,
                                    struct failure *damage)
{
    const char *directory = store->directory.text;
    bool in_memory = round.victims == VICTIMS_IN_MEMORY;
    embtier_status status = log_check_writable(store->log);
    /* Concurrent writes can make garbage forever, so a round compacts at most as many segments as
     * the log has now. */
    for (uint64_t left = log_totals(store->log).segments;
         left > 0 && status == EMBTIER_OK && !store->durability->stopping; left--) {
        /* Freeing files may not end the log's pause, so bound the copies that pile up in memory. */
        if (in_memory && log_totals(store->log).queued_bytes > 32 * MIB) break;
        uint64_t free_bytes = in_memory ? UINT64_MAX : file_free_bytes(directory), lacked = 0;
        mutex_lock(&store->compact_lock);
        uint64_t taken = round.margin_bytes + log_totals(store->log).unwritten_bytes;
        /* A record that moves while it is being packed stays in the log. */
        bool yields = round.percent == BACKGROUND_PERCENT && store->durability->pauses;
        struct segment *segment =
            yields ? NULL
                   : log_pick_victim(store->log, &round, free_bytes - min_u64(free_bytes, taken),
                                     &lacked);
        if (segment) {
            status = compact_segment(store, segment, in_memory, damage);
            log_unpin_segment(segment);
        }
        mutex_unlock(&store->compact_lock);
        if (!segment && lacked)
            status = fail(EMBTIER_FULL,
                          "compacting '%s' needs %s of disk, but %s is free; free some space",
                          directory, size_text(lacked + taken).text, size_text(free_bytes).text);
        if (!segment) break;
        log_sweep(store->log);
        /* Retry the paused writes, in the space that was just freed. */
        if (in_memory) log_flush(store->log);
    }
    return status;
}

embtier_status compact_automatically(embtier_store *store, struct compaction round)
{
    struct failure damage = {0};
    embtier_status status = lost_rows_rescue(store);
    if (status == EMBTIER_OK) status = compact_round(store, round, &damage);
    /* Damage is only counted here. store_check_health gets it from the log for as long as it
     * lasts. */
    store->counters.background_failures += damage.status != EMBTIER_OK;
    health_note(store, TASK_LOG,
                status == EMBTIER_FULL || status == EMBTIER_INTERRUPTED ? EMBTIER_OK : status);
    return status;
}

void compact_for_commit(embtier_store *store)
{
    /* Waste that writers make meanwhile is left for the next commit. */
    compact_automatically(store,
                          (struct compaction){.percent = COMMIT_PERCENT,
                                              .goal = log_reclaim_goal(store->log, COMMIT_PERCENT),
                                              .margin_bytes = MIB});
}

void compact_pause_background(embtier_store *store)
{
    mutex_lock(&store->compact_lock);
    store->durability->pauses++;
    mutex_unlock(&store->compact_lock);
}

void compact_resume_background(embtier_store *store)
{
    mutex_lock(&store->compact_lock);
    store->durability->pauses--;
    mutex_unlock(&store->compact_lock);
    log_wake(store->log);
}

embtier_status store_compact(embtier_store *store)
{
    const struct commit_request request = {.only_if_changed = true};
    const struct compaction round = {.victims = VICTIMS_THOROUGH};
    struct failure damage = {0}, no_space = {0};
    mutex_lock(&store->commit_lock);
    embtier_status status = commit_locked(store, &request);
    if (status == EMBTIER_OK && store->log) {
        /* If the background met the damage first, this round would skip it and report none. */
        compact_pause_background(store);
        log_forget_stuck(store->log);
        log_seal(store->log, true);
        files_delete_obsolete(store);
        status = compact_round(store, round, &damage);
        compact_resume_background(store);
    }
    /* The disk lacks room for a copy. Free what the reserve allows, and try once more. */
    if (status == EMBTIER_FULL) {
        status = full_disk_commit(store, &request, VICTIMS_THOROUGH);
        if (status == EMBTIER_OK) status = compact_round(store, round, &damage);
    }
    /* Commit even a partial compaction, which frees its victims, before reporting any failure. */
    if (status == EMBTIER_FULL) failure_keep(&no_space, EMBTIER_IO);
    if (status == EMBTIER_OK || status == EMBTIER_FULL) status = commit_locked(store, &request);
    mutex_unlock(&store->commit_lock);
    if (status == EMBTIER_OK) status = failure_raise(&no_space);
    return status == EMBTIER_OK ? failure_raise(&damage) : status;
}
