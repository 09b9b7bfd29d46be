/* How much of the log is dead, and which segment to compact next. */
#include <math.h>

#include "tiers/ssd/log.h"

/* A segment fuller than this is left alone: its copy, with new padding, might be no smaller. */
#define WORTH_COMPACTING 0.75

static bool holds_rows(const struct segment *segment)
{
    return segment && segment->live_count > 0 && segment->record_count > 0;
}

static double useful_bytes(const struct segment *segment)
{
    return (double)segment->payload_bytes * segment->live_count / segment->record_count;
}

static uint64_t full_bytes(const struct log_table *table)
{
    return least(table_segment_bytes(table), (uint64_t)MAX_SEGMENT_RECORDS * table->record_bytes);
}

/* A tiny segment counts as mostly empty, so that those left by many opens get merged. */
static double charged_bytes(const struct segment *segment)
{
    return (double)most(footer_block_end(segment->last_footer), full_bytes(segment->table) / 8);
}

static bool is_sparse(const struct segment *segment)
{
    return segment->sealed && useful_bytes(segment) < WORTH_COMPACTING * charged_bytes(segment);
}

static bool gains_from_compaction(const struct segment *segment, bool thorough)
{
    if (!segment->sealed || segment->stuck_at == segment->live_count) return false;
    if (segment->live_count < segment->record_count) return thorough || is_sparse(segment);
    /* With no dead record, it must shed the padding of many commits, or merge with another. */
    const struct log_table *table = segment->table;
    uint64_t least_bytes = round_up(segment->payload_bytes, BLOCK_ALIGNMENT);
    bool padded =
        (double)least_bytes < WORTH_COMPACTING * (double)footer_block_end(segment->last_footer);
    return is_sparse(segment) &&
           (padded || table->sparse_segments > 1 || table->streams[STREAM_MOVED].segment);
}

static uint64_t excess_bytes(struct log *log, uint32_t percent)
{
    double total = 0, needed = 0;
    uint64_t slack = 0;
    for (size_t slot = 0; slot < log->slot_count; slot++)
        if (log->slots[slot]) log->slots[slot]->table->sparse_segments = 0;
    for (size_t slot = 0; slot < log->slot_count; slot++) {
        const struct segment *segment = log->slots[slot];
        if (!holds_rows(segment)) continue;
        needed += useful_bytes(segment);
        total += segment->sealed ? charged_bytes(segment) : useful_bytes(segment);
        slack = most(slack, full_bytes(segment->table));
        segment->table->sparse_segments += is_sparse(segment);
    }
    return (uint64_t)fmax(total - needed * percent / 100 - (double)slack, 0);
}

uint64_t log_reclaim_goal(struct log *log, uint32_t percent)
{
    pthread_mutex_lock(&log->lock);
    /* Twice, since the copies have padding of their own. */
    uint64_t goal = log->reclaimed_bytes + 2 * excess_bytes(log, percent);
    pthread_mutex_unlock(&log->lock);
    return goal;
}

struct segment *log_pick_victim(struct log *log, uint32_t percent, uint64_t *live_bytes_out)
{
    struct segment *victim = NULL;
    pthread_mutex_lock(&log->lock);
    bool within = excess_bytes(log, percent) == 0 && percent > 100;
    for (size_t slot = 0; slot < log->slot_count && !within; slot++) {
        struct segment *segment = log->slots[slot];
        if (holds_rows(segment) && gains_from_compaction(segment, percent == 100) &&
            (!victim || useful_bytes(segment) / charged_bytes(segment) <
                            useful_bytes(victim) / charged_bytes(victim)))
            victim = segment;
    }
    if (victim) {
        victim->references++;
        log->reclaimed_bytes += (uint64_t)fmax(charged_bytes(victim) - useful_bytes(victim), 0);
        *live_bytes_out = (uint64_t)victim->live_count * victim->table->record_bytes;
    }
    pthread_mutex_unlock(&log->lock);
    return victim;
}

bool log_mark_stuck(struct segment *segment)
{
    pthread_mutex_lock(&segment->table->log->lock);
    uint32_t left = segment->stuck_at = segment->live_count;
    pthread_mutex_unlock(&segment->table->log->lock);
    return left > 0;
}

void log_forget_stuck(struct log *log)
{
    pthread_mutex_lock(&log->lock);
    for (size_t slot = 0; slot < log->slot_count; slot++)
        if (log->slots[slot]) log->slots[slot]->stuck_at = 0;
    pthread_mutex_unlock(&log->lock);
}
