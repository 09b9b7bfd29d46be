/* A set of one table's records, held against compaction and read in the order they lie in. */
#include "tiers/ssd/record_set.h"

#include <stdlib.h>
#include <string.h>

#include "base/interrupt.h"

/* Needs the log's lock. */
static embtier_status add(struct view *view, struct segment *segment, const uint64_t *bits,
                          size_t words)
{
    while (view->slot_count <= segment->slot)
        if (!ARRAY_ADD(view->slots, view->slot_count)) return fail_memory();
    uint64_t *copy = malloc(words * sizeof *copy);
    if (!copy) return fail_memory();
    memcpy(copy, bits, words * sizeof *copy);
    view->slots[segment->slot] = (struct view_segment){segment, copy, words};
    segment->references++;
    return EMBTIER_OK;
}

embtier_status view_add_live(struct view *view, struct segment *segment)
{
    struct log *log = view->table->log;
    embtier_status status = EMBTIER_OK;
    pthread_mutex_lock(&log->lock);
    for (size_t slot = 0; slot < log->slot_count && status == EMBTIER_OK; slot++) {
        struct segment *found = log->slots[slot];
        if (found && found->live_count &&
            (segment ? found == segment : found->table == view->table))
            status = add(view, found, found->live, bitmap_words(found->record_limit));
    }
    pthread_mutex_unlock(&log->lock);
    return status;
}

embtier_status view_add_lost(struct view *view)
{
    struct log *log = view->table->log;
    embtier_status status = EMBTIER_OK;
    pthread_mutex_lock(&log->lock);
    for (size_t slot = 0; slot < log->slot_count && status == EMBTIER_OK; slot++) {
        struct segment *found = log->slots[slot];
        if (found && found->lost && found->table == view->table)
            status = add(view, found, found->lost, bitmap_words(found->record_limit));
    }
    pthread_mutex_unlock(&log->lock);
    return status;
}

embtier_status view_add_stored(struct view *view, const struct manifest_segment *stored,
                               const struct manifest_segment *except)
{
    size_t shared = except ? least(except->live_words, stored->live_words) : 0;
    uint64_t any = 0;
    for (size_t word = 0; word < stored->live_words; word++)
        any |= stored->live[word] & ~(word < shared ? except->live[word] : 0);
    if (!any) return EMBTIER_OK;
    pthread_mutex_lock(&view->table->log->lock);
    embtier_status status = add(view, stored->held, stored->live, stored->live_words);
    pthread_mutex_unlock(&view->table->log->lock);
    for (size_t word = 0; status == EMBTIER_OK && word < shared; word++)
        view->slots[stored->held->slot].bits[word] &= ~except->live[word];
    return status;
}

bool view_has(const struct view *view, uint64_t address)
{
    size_t slot = address >> RECORD_BITS, record = address_record(address);
    return slot < view->slot_count && record / 64 < view->slots[slot].words &&
           bit_get(view->slots[slot].bits, record);
}

void view_remove(struct view *view, uint64_t address)
{
    if (view_has(view, address))
        bit_clear(view->slots[address >> RECORD_BITS].bits, address_record(address));
}

/* The next address, or 0 at the end. */
static uint64_t advance(struct view *view)
{
    for (size_t slot; (slot = view->position >> RECORD_BITS) < view->slot_count;) {
        const struct view_segment *held = &view->slots[slot];
        size_t record = bit_next(held->bits, held->words, address_record(view->position));
        if (record < held->words * 64) {
            view->position = log_address(held->segment, record) + 1;
            return view->position - 1;
        }
        view->position = (uint64_t)(slot + 1) << RECORD_BITS;
    }
    return 0;
}

embtier_status view_read(struct view *view, struct scratch *scratch, size_t limit,
                         struct log_record **records_out, size_t *count_out)
{
    *count_out = 0;
    limit = least(limit, clamp(MIB / view->table->record_bytes, 1, 8192));
    struct log_record *records = scratch_take(scratch, limit * sizeof *records);
    struct log_record **wanted = scratch_take(scratch, limit * sizeof(void *));
    if (!wanted || !log_lend_rows(view->table, scratch, records, limit)) return fail_memory();
    size_t count = 0;
    for (; count < limit && (records[count].address = advance(view)) != 0; count++)
        wanted[count] = &records[count];
    *records_out = records;
    *count_out = count;
    return log_fetch(view->table->log, scratch, wanted, count, (struct io_chores){0}, NULL);
}

/* Neighbours share a read, so one bad sector fails records that lie outside it. */
embtier_status view_read_lost_again(const struct view *view, struct scratch *scratch,
                                    struct log_record *records, size_t count,
                                    struct failure *on_loss)
{
    for (struct log_record *record = records; record < records + count; record++) {
        if (!record->lost || (record->lost == LOST_MISSING && on_loss->status)) continue;
        embtier_status status =
            log_fetch(view->table->log, scratch, &record, 1, (struct io_chores){0}, NULL);
        if (status == EMBTIER_NO_MEMORY || record->lost == LOST_UNREAD) return status;
        failure_keep(on_loss, status);
    }
    return EMBTIER_OK;
}

embtier_status view_read_all(struct view *view, struct scratch_pool *pool, view_visit *visit,
                             void *context, struct failure *on_loss)
{
    embtier_status status = EMBTIER_OK;
    for (size_t count = 1; count > 0 && status == EMBTIER_OK;) {
        struct scratch *scratch = scratch_borrow(pool);
        struct log_record *records = NULL;
        status = interrupt_poll();
        if (status == EMBTIER_OK) status = view_read(view, scratch, SIZE_MAX, &records, &count);
        if (on_loss && (status == EMBTIER_CORRUPT || status == EMBTIER_IO))
            status = view_read_lost_again(view, scratch, records, count, on_loss);
        if (status == EMBTIER_OK && count > 0) status = visit(context, scratch, records, count);
        scratch_return(pool, scratch);
    }
    return status;
}

struct coverage {
    const struct view *view;
    footer_visit *visit;
    void *context;
    uint64_t records_left; /* Of the view's in this segment, that no footer has named so far. */
};

static embtier_status count_and_visit(void *context, struct segment *segment,
                                      const struct footer *footer, struct footer_place place)
{
    struct coverage *coverage = context;
    for (uint32_t i = 0; i < footer->record_count; i++)
        coverage->records_left -=
            view_has(coverage->view, log_address(segment, footer->first_record + i));
    return coverage->visit(coverage->context, segment, footer, place);
}

embtier_status view_walk(const struct view *view, struct scratch_pool *pool, footer_visit *visit,
                         void *context)
{
    embtier_status status = EMBTIER_OK;
    for (size_t slot = 0; slot < view->slot_count && status == EMBTIER_OK; slot++) {
        const struct view_segment *held = &view->slots[slot];
        if (!held->segment) continue;
        struct coverage coverage = {view, visit, context, bit_count(held->bits, held->words)};
        struct failure damage = {0};
        status = log_walk(held->segment, held->segment->last_footer, (struct footer_place){0}, pool,
                          count_and_visit, &coverage, &damage);
        if (status == EMBTIER_OK && coverage.records_left) status = failure_raise(&damage);
    }
    return status;
}

void view_revive(const struct view *view)
{
    pthread_mutex_lock(&view->table->log->lock);
    for (size_t slot = 0; slot < view->slot_count; slot++) {
        const struct view_segment *held = &view->slots[slot];
        for (size_t record = 0;
             (record = bit_next(held->bits, held->words, record)) < held->words * 64; record++)
            if (!bit_get(held->segment->live, record))
                segment_set_live(held->segment, (uint32_t)record);
    }
    pthread_mutex_unlock(&view->table->log->lock);
}

void view_free(struct view *view)
{
    for (size_t slot = 0; slot < view->slot_count; slot++) {
        if (view->slots[slot].segment) log_release_segment(view->slots[slot].segment);
        free(view->slots[slot].bits);
    }
    free(view->slots);
    *view = (struct view){.table = view->table};
}
