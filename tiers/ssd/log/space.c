/* Space accounting: how much of the log is dead, and which segment to compact next. The static
 * functions need LOG_LOCK. */
#include <math.h>

#include "tiers/ssd/log/internal.h"

/* A segment fuller than this is left alone: its copy, with new padding, might be no smaller. */
#define WORTH_COMPACTING 0.75

static bool holds_rows(const struct segment *segment)
{
    return segment && segment->live_count > 0 && segment->record_count > 0;
}

/* Estimates the bytes of the segment's live records, with their share of its footers. */
static double useful_bytes(const struct segment *segment)
{
    return (double)segment->payload_bytes * segment->live_count / segment->record_count;
}

/* Estimates the bytes that those records take once compaction has moved them. */
static double moved_bytes(const struct segment *segment)
{
    if (segment->packed.kind != SEGMENT_DENSE) return useful_bytes(segment);
    enum { FOOTER_SHARE_BYTES = 12 };
    return (double)segment->live_count * (segment->table->layout.record_bytes + FOOTER_SHARE_BYTES);
}

static uint64_t full_segment_bytes(const struct ssd_table *table)
{
    return min_u64(table_segment_bytes(table),
                   (uint64_t)MAX_SEGMENT_RECORDS * table->layout.record_bytes);
}

/* Returns the size that a segment counts as. A tiny one counts as an eighth of a full one, so that
 * it looks sparse, and those left by many opens get merged. */
static double charged_bytes(const struct segment *segment)
{
    if (segment->packed.kind) return segment->payload_bytes;
    return (double)max_u64(footer_block_end(segment->last_footer),
                           full_segment_bytes(segment->table) / 8);
}

static bool is_sparse(const struct segment *segment)
{
    return segment->sealed && useful_bytes(segment) < WORTH_COMPACTING * charged_bytes(segment);
}

/* Unlike is_sparse, this does not count the merging of tiny segments as a gain. */
static bool frees_disk(const struct segment *segment)
{
    return !segment->in_version && moved_bytes(segment) < WORTH_COMPACTING * segment->payload_bytes;
}

static bool gains_from_compaction(const struct segment *segment, bool thorough)
{
    /* A dense segment's survivors go to the log, where they cost more. */
    if (segment->packed.kind == SEGMENT_DENSE) return is_sparse(segment);
    if (segment->live_count < segment->record_count) return thorough || is_sparse(segment);
    if (segment->packed.kind) return false;
    /* With no dead record, it must shed the padding of many commits, or merge with another. */
    const struct ssd_table *table = segment->table;
    uint64_t min_bytes = round_up(segment->payload_bytes, BLOCK_ALIGNMENT);
    bool padded =
        (double)min_bytes < WORTH_COMPACTING * (double)footer_block_end(segment->last_footer);
    return is_sparse(segment) &&
           (padded || table->sparse_segments > 1 || table->streams[STREAM_MOVED].segment);
}

/* Estimates the dead bytes in the sealed blocks of an open segment. The records of its open block
 * are left out of the live count, since they may have replaced all the others. */
static double open_waste_bytes(const struct segment *segment)
{
    const struct block *block = segment->blocks;
    bool is_open = block && block->offset == footer_block_end(segment->last_footer);
    uint32_t live = segment->live_count -
                    (uint32_t)min_u64(segment->live_count, is_open ? block->record_count : 0);
    return (double)footer_block_end(segment->last_footer) -
           (double)segment->payload_bytes * live / (double)max_u64(segment->record_count, 1);
}

/* Compaction leaves open segments alone, which costs little with a few tables. With many, each
 * would fill a whole segment with dead records, so the wasteful ones are ended early. */
static void seal_wasteful_segments(struct log *log)
{
    double waste = 0;
    uint64_t allowed = 0;
    for (size_t index = 0; index < log->segment_count; index++) {
        const struct segment *segment = log->segments[index];
        if (!segment || segment->sealed) continue;
        waste += open_waste_bytes(segment);
        allowed = max_u64(allowed, full_segment_bytes(segment->table));
    }
    for (size_t index = 0; index < log->segment_count && waste > (double)allowed; index++) {
        struct segment *segment = log->segments[index];
        if (segment && !segment->sealed &&
            open_waste_bytes(segment) - BLOCK_ALIGNMENT >
                (1 - WORTH_COMPACTING) * (double)footer_block_end(segment->last_footer))
            segment_seal(segment, true);
    }
}

/* Returns how far the log is above percent of its useful bytes, after an allowance of one full
 * segment. It also recounts each table's sparse_segments. */
static uint64_t excess_bytes(struct log *log, uint32_t percent)
{
    double total = 0, needed = 0;
    uint64_t slack = 0;
    for (size_t index = 0; index < log->segment_count; index++)
        if (log->segments[index]) log->segments[index]->table->sparse_segments = 0;
    for (size_t index = 0; index < log->segment_count; index++) {
        const struct segment *segment = log->segments[index];
        if (!holds_rows(segment)) continue;
        needed += useful_bytes(segment);
        total += segment->sealed ? charged_bytes(segment) : useful_bytes(segment);
        slack = max_u64(slack, full_segment_bytes(segment->table));
        segment->table->sparse_segments += is_sparse(segment) && !segment->packed.kind;
    }
    return (uint64_t)fmax(total - needed * percent / 100 - (double)slack, 0);
}

uint64_t log_reclaim_goal(struct log *log, uint32_t percent)
{
    mutex_lock(&log->lock);
    seal_wasteful_segments(log);
    /* Aim for twice the excess, since the copies have padding of their own. */
    uint64_t goal = log->reclaimed_bytes + 2 * excess_bytes(log, percent);
    mutex_unlock(&log->lock);
    return goal;
}

/* A segment with unnamed records cannot be emptied until a repair discards those. */
static bool may_compact(const struct segment *segment)
{
    return holds_rows(segment) && segment->sealed &&
           segment->stuck_live_count != segment->live_count && segment->unnamed_count == 0;
}

/* Returns whether the segment's copy is small enough to hold in memory, and smaller than the space
 * that it frees with no commit. */
static bool gains_in_memory(const struct segment *segment)
{
    uint64_t freed_bytes = footer_block_end(segment->last_footer) -
                           (segment->in_manifest ? segment->written_bytes : 0);
    return !segment->packed.kind && frees_disk(segment) &&
           useful_bytes(segment) < (double)min_u64(freed_bytes, 48 * MIB);
}

/* The victim is the candidate of least fullness, so damaged segments go first. */
static double fullness(const struct segment *segment)
{
    return segment->damaged ? 0 : useful_bytes(segment) / charged_bytes(segment);
}

/* Estimates the disk space for a copy of the live records, with footers and padding of its own. */
static uint64_t copy_bytes(const struct segment *segment)
{
    return (uint64_t)(1.05 * moved_bytes(segment)) + (uint64_t)2 * BLOCK_ALIGNMENT;
}

/* Only the base's pin keeps such a segment. Compacting it writes nothing, and takes it out. */
static bool is_empty_in_base(const struct segment *segment)
{
    return segment->in_base && segment->live_count == 0 && !segment->attached;
}

static bool is_candidate(const struct segment *segment, enum victim_kind victims, bool within_bound)
{
    if (!segment || segment->table->hidden) return false;
    if (is_empty_in_base(segment)) return true;
    if (!may_compact(segment)) return false;
    if (victims == VICTIMS_IN_MEMORY) return gains_in_memory(segment);
    if (segment->damaged) return true;
    if (victims == VICTIMS_FOR_ROOM) return frees_disk(segment);
    if (victims == VICTIMS_THOROUGH) return gains_from_compaction(segment, true);
    return !within_bound && gains_from_compaction(segment, false);
}

struct segment *log_pick_victim(struct log *log, const struct compaction *round,
                                uint64_t room_bytes, uint64_t *lacked_out)
{
    struct segment *victim = NULL;
    *lacked_out = 0;
    mutex_lock(&log->lock);
    bool within = excess_bytes(log, round->percent) == 0 || log->reclaimed_bytes >= round->goal;
    for (size_t index = 0; index < log->segment_count; index++) {
        struct segment *segment = log->segments[index];
        if (!is_candidate(segment, round->victims, within)) continue;
        if (copy_bytes(segment) > room_bytes && !is_empty_in_base(segment))
            *lacked_out = min_u64(*lacked_out ? *lacked_out : UINT64_MAX, copy_bytes(segment));
        else if (!victim || fullness(segment) < fullness(victim))
            victim = segment;
    }
    if (victim) {
        victim->pins++;
        log->reclaimed_bytes += (uint64_t)fmax(charged_bytes(victim) - useful_bytes(victim), 0);
    }
    mutex_unlock(&log->lock);
    return victim;
}

uint64_t log_released_bytes(struct log *log)
{
    mutex_lock(&log->lock);
    uint64_t bytes = log->released_bytes;
    mutex_unlock(&log->lock);
    return bytes;
}

uint64_t log_reclaimable_bytes(struct log *log, uint64_t room_bytes)
{
    uint64_t bytes = 0;
    mutex_lock(&log->lock);
    for (size_t index = 0; index < log->segment_count; index++) {
        const struct segment *segment = log->segments[index];
        if (!segment || !segment->record_count || !frees_disk(segment) ||
            copy_bytes(segment) > room_bytes)
            continue;
        uint64_t size = footer_block_end(segment->last_footer);
        bytes += size - min_u64(size, copy_bytes(segment));
    }
    mutex_unlock(&log->lock);
    return bytes;
}

bool log_mark_stuck(struct segment *segment, bool unreadable)
{
    if (unreadable) log_note_damaged(segment->table->log, segment->id);
    mutex_lock(&segment->table->log->lock);
    uint32_t left = segment->stuck_live_count = segment->live_count;
    mutex_unlock(&segment->table->log->lock);
    return left > 0;
}

void log_forget_stuck(struct log *log)
{
    mutex_lock(&log->lock);
    for (size_t index = 0; index < log->segment_count; index++)
        if (log->segments[index]) log->segments[index]->stuck_live_count = 0;
    mutex_unlock(&log->lock);
}
