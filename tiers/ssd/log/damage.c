/* What the log knows of its damage: records that are lost, and segments to rewrite. */
#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "tiers/ssd/log/internal.h"

/* Without memory for the bitmap, the loss goes uncounted until the next read that meets it. */
void segment_note_lost(struct segment *segment, uint32_t record, bool lost)
{
    if (lost && !segment->lost)
        segment->lost = calloc(bitmap_words(segment->record_limit), sizeof *segment->lost);
    if (!segment->lost) return;
    segment->has_lost = true;
    if (lost && !bit_get(segment->lost, record)) {
        bit_set(segment->lost, record);
        segment->table->log->has_new_loss = true;
        log_signal_work(segment->table->log);
    } else if (!lost && segment->unnamed_count == 0) {
        bit_clear(segment->lost, record);
    }
}

bool log_swap_new_loss(struct log *log, bool flag)
{
    return atomic_exchange(&log->has_new_loss, flag);
}

void log_note_lost(struct log *log, uint64_t address, bool lost)
{
    mutex_lock(&log->lock);
    segment_note_lost(log->segments[address >> RECORD_BITS], address_record(address), lost);
    mutex_unlock(&log->lock);
}

/* Needs LOG_LOCK. */
static struct segment *segment_with_id(const struct log *log, uint64_t id)
{
    /* After a rollback, a table that was replaced may still have the same file, with nothing live.
     */
    struct segment *found = NULL;
    for (size_t index = 0; index < log->segment_count && !(found && found->live_count); index++)
        if (log->segments[index] && log->segments[index]->id == id) found = log->segments[index];
    return found;
}

/* Seals a segment and makes it compaction's next choice. Needs LOG_LOCK. */
static void set_damaged(struct segment *segment)
{
    if (segment->damaged) return;
    segment->damaged = true;
    segment->stuck_live_count = 0;
    log_signal_work(segment->table->log);
    segment_seal(segment, true);
}

void log_note_damaged(struct log *log, uint64_t id)
{
    mutex_lock(&log->lock);
    struct segment *segment = segment_with_id(log, id);
    if (segment) set_damaged(segment);
    mutex_unlock(&log->lock);
}

/* A segment that was created after the listing began is not in it, so each absence is confirmed by
 * opening the file. LOG_LOCK is released for that (L3). */
void log_note_missing(struct log *log, const struct listing *listing)
{
    for (size_t index = 0;; index++) {
        mutex_lock(&log->lock);
        while (index < log->segment_count &&
               (!log->segments[index] || log->segments[index]->written_bytes == 0 ||
                listing_has(listing, FILE_SEGMENT, log->segments[index]->id)))
            index++;
        bool more = index < log->segment_count;
        uint64_t id = more ? log->segments[index]->id : 0;
        mutex_unlock(&log->lock);
        if (!more) return;
        if (file_try_open(stored_path(log->directory.text, FILE_SEGMENT, id).text) == -ENOENT)
            log_note_damaged(log, id);
    }
}

embtier_status log_adopt_unnamed(const struct manifest_segment *stored, uint32_t first,
                                 bool allowed)
{
    struct segment *segment = stored->pinned;
    embtier_status status = EMBTIER_OK;
    mutex_lock(&segment->table->log->lock);
    for (size_t record = first;
         status == EMBTIER_OK &&
         (record = bit_next(stored->live, stored->live_words, record)) < stored->live_words * 64;
         record++) {
        if (bit_get(segment->live, record)) continue;
        if (allowed) segment_note_lost(segment, (uint32_t)record, true);
        status = !allowed ? EMBTIER_CORRUPT : segment->lost ? EMBTIER_OK : fail_memory();
        if (status != EMBTIER_OK) break;
        segment_set_live(segment, (uint32_t)record);
        segment->unnamed_count++;
        segment->table->unnamed_count++;
    }
    mutex_unlock(&segment->table->log->lock);
    return status;
}

struct discarding {
    struct ssd_table *table;
    uint64_t count;
};

static embtier_status discard_lost(void *context, struct ssd_record *records, size_t count)
{
    struct discarding *discarding = context;
    for (size_t i = 0; i < count; i++) {
        if (!records[i].lost) continue;
        ssd_discard(discarding->table, &records[i], 1);
        discarding->count++;
    }
    return EMBTIER_OK;
}

embtier_status log_discard_unreadable(struct ssd_table *table, uint64_t id,
                                      struct scratch_pool *pool, uint64_t *count_out)
{
    mutex_lock(&table->log->lock);
    struct segment *segment = segment_with_id(table->log, id);
    mutex_unlock(&table->log->lock);
    struct record_set set = {.table = table};
    struct discarding discarding = {table, 0};
    embtier_status status = segment ? record_set_add_live(&set, segment) : EMBTIER_OK;
    if (status == EMBTIER_OK)
        status =
            record_set_read_packed(&set, pool, discard_lost, &discarding, &(struct failure){0});
    record_set_free(&set);
    *count_out += discarding.count;
    return status;
}

uint32_t log_discard_unnamed(struct log *log, uint64_t id)
{
    mutex_lock(&log->lock);
    struct segment *segment = segment_with_id(log, id);
    uint32_t count = segment ? segment->unnamed_count : 0;
    if (count) {
        size_t words = bitmap_words(segment->record_limit);
        segment->table->unnamed_count -= count;
        segment->unnamed_count = 0;
        for (size_t record = 0; (record = bit_next(segment->lost, words, record)) < words * 64;
             record++)
            segment_set_dead(segment, (uint32_t)record);
    }
    mutex_unlock(&log->lock);
    return count;
}
