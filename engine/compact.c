/* Compaction, and the thread that runs it and writes the log's blocks. */
#include <stdlib.h>

#include "engine/store.h"

/* Point the index at the copies of one shard's records, where it still has the originals. What is
 * left in copies is the loser of each pair. */
static void repoint(embtier_table *table, uint32_t shard, const struct log_record *originals,
                    struct log_record *copies, const uint64_t *hashes, uint32_t *chosen,
                    size_t count)
{
    enum { AHEAD = 8 };
    struct key_index *index = &table->log.index;
    size_t chosen_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        chosen[chosen_count] = i;
        chosen_count += shard_of(hashes[i], table->store->shard_count) == shard;
    }
    if (chosen_count == 0) return;
    pthread_rwlock_wrlock(&table->store->shards[shard].lock);
    for (size_t c = 0; c < chosen_count; c++) {
        uint32_t i = chosen[c];
        if (c + AHEAD < chosen_count) key_index_prefetch(index, hashes[chosen[c + AHEAD]]);
        if (key_index_get(index, hashes[i]) == originals[i].address) {
            copies[i].address = key_index_put(index, hashes[i], copies[i].address);
            persist_reseal(&table->parts[shard], hashes[i]);
        }
    }
    pthread_rwlock_unlock(&table->store->shards[shard].lock);
}

/* Rows that were written together tend to be read together, and a read takes a whole page. */
static int by_step(const void *left, const void *right)
{
    const struct log_record *a = left, *b = right;
    int order = compare_u64(&a->head.timestamp, &b->head.timestamp);
    return order ? order : compare_u64(&a->address, &b->address);
}

static embtier_status move_records(embtier_table *table, struct scratch *scratch,
                                   struct log_record *records, size_t count)
{
    enum { APPEND_ROWS = 128 }; /* A lookup that misses waits for the log's lock behind these. */
    embtier_store *store = table->store;
    struct log_record *copies = scratch_take(scratch, count * sizeof *copies);
    uint64_t *hashes = scratch_take(scratch, count * sizeof *hashes);
    uint32_t *chosen = scratch_take(scratch, count * sizeof *chosen);
    if (scratch_failed(scratch)) return fail_memory();
    size_t kept = 0;
    qsort(records, count, sizeof *records, by_step);
    for (size_t i = 0; i < count; i++) {
        if (records[i].lost) continue;
        copies[kept] = records[kept] = records[i];
        copies[kept].address = 0;
        hashes[kept++] = table_hash(table, records[i].head.key);
    }

    embtier_status status = EMBTIER_OK;
    pthread_mutex_lock(&store->move_lock);
    for (size_t done = 0; done < kept && status == EMBTIER_OK; done += APPEND_ROWS)
        status =
            log_append(&table->log, STREAM_MOVED, copies + done, least(kept - done, APPEND_ROWS));
    for (uint32_t s = 0; s < store->shard_count && status == EMBTIER_OK; s++)
        repoint(table, s, records, copies, hashes, chosen, kept);
    log_discard(store->log, copies, kept);
    store->compacted = true;
    pthread_mutex_unlock(&store->move_lock);
    if (status == EMBTIER_OK) store->counters.compacted_rows += kept;
    return status;
}

static embtier_status move_some(void *context, struct scratch *scratch, struct log_record *records,
                                size_t count)
{
    embtier_table *table = context;
    if (table->store->stopping) return EMBTIER_NOT_FOUND;
    embtier_status status = table_enter(table);
    if (status != EMBTIER_OK) return status;
    status = move_records(table, scratch, records, count);
    table_leave(table);
    return status == EMBTIER_OK ? log_flush(table->log.log) : status;
}

static embtier_status compact_segment(embtier_store *store, struct segment *segment,
                                      struct failure *damage)
{
    struct view view = {.table = segment->table};
    struct failure lost = {0};
    embtier_status status = view_add_live(&view, segment);
    if (status == EMBTIER_OK)
        status = view_read_all(&view, &store->scratch, move_some, segment->table->owner, &lost);
    view_free(&view);
    if (status == EMBTIER_NOT_FOUND) return EMBTIER_OK; /* The table or the store went away. */
    if (status != EMBTIER_OK) return status;
    if (lost.status != EMBTIER_OK) failure_keep(damage, failure_raise(&lost));
    /* What is still live here is damaged, or belongs to a write under way. */
    if (!log_mark_stuck(segment)) store->counters.compacted_segments++;
    return EMBTIER_OK;
}

/* Compact the emptiest segments until the log is within percent, or has reclaimed its goal.
 * EMBTIER_FULL if the disk would have less than reserve_bytes left: a victim's space returns only
 * at the next commit. */
static embtier_status compact_to(embtier_store *store, uint32_t percent, uint64_t goal,
                                 uint64_t reserve_bytes, struct failure *damage)
{
    embtier_status status = log_check_writable(store->log);
    /* Writers beside this make garbage without end, so it takes at most the segments there are now.
     */
    for (uint64_t left = log_totals(store->log).segments;
         left > 0 && store->log->reclaimed_bytes < goal && status == EMBTIER_OK && !store->stopping;
         left--) {
        uint64_t live_bytes = 0;
        pthread_mutex_lock(&store->compact_lock);
        struct segment *segment = log_pick_victim(store->log, percent, &live_bytes);
        if (segment) {
            int64_t free_bytes = fs->free_bytes(store->directory.text);
            uint64_t needed_bytes = 2 * live_bytes + reserve_bytes;
            if (free_bytes >= 0 && (uint64_t)free_bytes < needed_bytes)
                status = fail(EMBTIER_FULL,
                              "compacting '%s' needs %s of disk, but %s is free; free some space",
                              store->directory.text, size_text(needed_bytes).text,
                              size_text((uint64_t)free_bytes).text);
            else
                status = compact_segment(store, segment, damage);
            log_release_segment(segment);
        }
        pthread_mutex_unlock(&store->compact_lock);
        if (!segment) break;
        log_sweep(store->log);
    }
    return status;
}

/* A failure to write shows in the next call. Any other leaves the garbage for another time. */
static void work(embtier_store *store)
{
    struct failure damage = {0};
    log_flush(store->log);
    log_sweep(store->log);
    /* Leave room for the next commit, which may have to write the whole cache. */
    compact_to(store, BACKGROUND_PERCENT, UINT64_MAX,
               least(store->options.dram_bytes + store->options.pmem_bytes,
                     log_totals(store->log).live_bytes),
               &damage);
}

static void *background_main(void *argument)
{
    embtier_store *store = argument;
    while (log_take_work(store->log, true)) work(store);
    return NULL;
}

embtier_status background_start(embtier_store *store)
{
    if (!store->options.background) return EMBTIER_OK;
    embtier_status status = thread_start(&store->background, background_main, store);
    store->background_runs = status == EMBTIER_OK;
    return status;
}

void background_stop(embtier_store *store)
{
    if (!store->background_runs) return;
    store->stopping = true;
    log_stop(store->log);
    pthread_join(store->background, NULL);
    store->background_runs = false;
    store->stopping = false;
}

void background_catch_up(embtier_store *store)
{
    if (store->log && !store->background_runs && log_take_work(store->log, false)) work(store);
}

void compact_for_commit(embtier_store *store)
{
    struct failure damage = {0};
    /* Waste that writers make meanwhile is left for the next commit. */
    compact_to(store, COMMIT_PERCENT, log_reclaim_goal(store->log, COMMIT_PERCENT), MIB, &damage);
}

embtier_status store_compact(embtier_store *store)
{
    embtier_status status = store_check_writable(store);
    if (status != EMBTIER_OK) return status;
    struct commit_request request = {.only_if_changed = true};
    struct failure damage = {0};
    pthread_mutex_lock(&store->commit_lock);
    status = commit_locked(store, &request);
    if (store->log) log_forget_stuck(store->log);
    /* On a nearly full disk, each commit frees the room for the next round. */
    for (bool again = store->log != NULL; again && status == EMBTIER_OK;) {
        log_seal(store->log, true);
        log_tidy(store->log, &store->manifest, false);
        struct failure round = {0};
        uint64_t bytes_before = log_totals(store->log).disk_bytes;
        status = compact_to(store, THOROUGH_PERCENT, UINT64_MAX, 0, &damage);
        if (status == EMBTIER_FULL) failure_keep(&round, EMBTIER_IO);
        if (status == EMBTIER_OK || status == EMBTIER_FULL) status = commit_locked(store, &request);
        again = round.status != EMBTIER_OK && log_totals(store->log).disk_bytes < bytes_before;
        if (status == EMBTIER_OK && !again) status = failure_raise(&round);
    }
    pthread_mutex_unlock(&store->commit_lock);
    return status == EMBTIER_OK ? failure_raise(&damage) : status;
}
