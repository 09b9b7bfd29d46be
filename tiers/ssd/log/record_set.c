/* A set of one table's records, whose segments it pins, and which is read in the order of the
 * disk. */
#include "tiers/ssd/record_set.h"

#include <stdlib.h>
#include <string.h>

#include "base/interrupt.h"
#include "tiers/ssd/log/internal.h"

/* Pins a segment that the set lacks, and adds the records that have a bit in bits, which may be
 * NULL. Needs LOG_LOCK. */
static embtier_status add_segment(struct record_set *set, struct segment *segment,
                                  const uint64_t *bits, size_t words)
{
    while (set->segment_count <= segment->index)
        if (!ARRAY_ADD(set->segments, set->segment_count)) return fail_memory();
    uint64_t *copy = calloc(words, sizeof *copy);
    if (!copy) return fail_memory();
    if (bits) memcpy(copy, bits, words * sizeof *copy);
    set->segments[segment->index] = (struct set_segment){segment, copy, words};
    segment->pins++;
    return EMBTIER_OK;
}

static bool skips(const struct record_set *set, const struct segment *segment)
{
    return segment && segment->attached && set->attached == ATTACHED_SKIPPED;
}

embtier_status record_set_add_live(struct record_set *set, struct segment *segment)
{
    struct log *log = set->table->log;
    embtier_status status = EMBTIER_OK;
    mutex_lock(&log->lock);
    for (size_t index = 0; index < log->segment_count && status == EMBTIER_OK; index++) {
        struct segment *found = log->segments[index];
        if (!found || !found->live_count || skips(set, found) ||
            (segment ? found != segment : found->table != set->table))
            continue;
        size_t words = bitmap_words(found->record_limit);
        status = add_segment(set, found, found->live, words);
        for (size_t word = 0; status == EMBTIER_OK && found->flipped && word < words; word++)
            set->segments[index].bits[word] = segment_live_word(found, word);
    }
    mutex_unlock(&log->lock);
    return status;
}

/* Needs LOG_LOCK. */
static embtier_status add_address(struct record_set *set, uint64_t address)
{
    struct segment *segment = segment_at(set->table->log, address);
    if (address_record(address) >= segment->record_limit)
        return fail_damaged(segment_path(segment).text, "it cannot find a key");
    if (segment->index >= set->segment_count || !set->segments[segment->index].segment) {
        embtier_status status =
            add_segment(set, segment, NULL, bitmap_words(segment->record_limit));
        if (status != EMBTIER_OK) return status;
    }
    bit_set(set->segments[segment->index].bits, address_record(address));
    return EMBTIER_OK;
}

embtier_status record_set_add(struct record_set *set, uint64_t address)
{
    mutex_lock(&set->table->log->lock);
    embtier_status status = add_address(set, address);
    mutex_unlock(&set->table->log->lock);
    return status;
}

embtier_status record_set_add_partition(struct record_set *set, uint32_t partition)
{
    enum { AT_ONCE = 256 };
    assert_held(STRIPE_LOCK);
    uint64_t hashes[AT_ONCE], addresses[AT_ONCE], cursor = 0;
    embtier_status status = EMBTIER_OK;
    for (size_t count;
         status == EMBTIER_OK && (count = key_index_list(&set->table->index, partition, &cursor,
                                                         hashes, addresses, AT_ONCE));) {
        mutex_lock(&set->table->log->lock);
        for (size_t i = 0; i < count && status == EMBTIER_OK; i++)
            status = add_address(set, addresses[i]);
        mutex_unlock(&set->table->log->lock);
    }
    return status;
}

embtier_status record_set_add_lost(struct record_set *set, struct segment *segment)
{
    struct log *log = set->table->log;
    embtier_status status = EMBTIER_OK;
    mutex_lock(&log->lock);
    for (size_t index = 0; index < log->segment_count && status == EMBTIER_OK; index++) {
        struct segment *found = log->segments[index];
        if (found && found->lost && (segment ? found == segment : found->table == set->table))
            status = add_segment(set, found, found->lost, bitmap_words(found->record_limit));
    }
    mutex_unlock(&log->lock);
    return status;
}

embtier_status record_set_add_stored(struct record_set *set, const struct manifest_segment *stored,
                                     const struct manifest_segment *except)
{
    size_t words = stored->live_words, shared = except ? min_u64(except->live_words, words) : 0;
    if (skips(set, stored->pinned)) return EMBTIER_OK;
    uint64_t any = 0;
    for (size_t word = 0; word < words && !any && !(except && !except->live); word++)
        any = manifest_live_word(stored, word) & ~(word < shared ? except->live[word] : 0);
    if (!any) return EMBTIER_OK;
    mutex_lock(&set->table->log->lock);
    embtier_status status = add_segment(set, stored->pinned, NULL, words);
    mutex_unlock(&set->table->log->lock);
    for (size_t word = 0; status == EMBTIER_OK && word < words; word++)
        set->segments[stored->pinned->index].bits[word] =
            manifest_live_word(stored, word) & ~(word < shared ? except->live[word] : 0);
    return status;
}

embtier_status record_set_add_difference(struct record_set *set,
                                         const struct manifest_table *stored,
                                         const struct manifest_table *except)
{
    embtier_status status = EMBTIER_OK;
    for (size_t s = 0; stored && s < stored->segment_count && status == EMBTIER_OK; s++)
        status = record_set_add_stored(set, &stored->segments[s],
                                       manifest_find_segment(except, stored->segments[s].id));
    return status;
}

embtier_status record_set_add_hidden(struct record_set *set, const struct manifest_table *stored)
{
    embtier_status status = EMBTIER_OK;
    for (size_t s = 0; s < stored->segment_count && status == EMBTIER_OK; s++) {
        struct manifest_segment all_live = stored->segments[s];
        all_live.live = NULL;
        if (manifest_segment_is_attached(&all_live))
            status = record_set_add_stored(set, &all_live, &stored->segments[s]);
    }
    return status;
}

bool record_set_has(const struct record_set *set, uint64_t address)
{
    size_t index = address >> RECORD_BITS, record = address_record(address);
    return index < set->segment_count && record / 64 < set->segments[index].words &&
           bit_get(set->segments[index].bits, record);
}

void record_set_remove(struct record_set *set, uint64_t address)
{
    if (record_set_has(set, address))
        bit_clear(set->segments[address >> RECORD_BITS].bits, address_record(address));
}

static uint64_t count_kind(const struct record_set *set, enum segment_kind kind)
{
    uint64_t count = 0;
    for (size_t index = 0; index < set->segment_count; index++) {
        const struct set_segment *member = &set->segments[index];
        if (member->segment && member->segment->packed.kind == kind)
            count += bit_count(member->bits, member->words);
    }
    return count;
}

uint64_t record_set_count_dense(const struct record_set *set)
{
    return count_kind(set, SEGMENT_DENSE);
}

struct ssd_counts record_set_count(const struct record_set *set)
{
    return (struct ssd_counts){count_kind(set, SEGMENT_LOG),
                               count_kind(set, SEGMENT_HASHED) + count_kind(set, SEGMENT_DENSE)};
}

void record_set_remove_packed(struct record_set *set, const struct manifest_table *kept)
{
    for (struct set_segment *member = set->segments;
         member && member < set->segments + set->segment_count; member++)
        if (member->segment && member->segment->packed.kind &&
            !manifest_find_segment(kept, member->segment->id))
            member->words = 0;
}

void record_set_discard(const struct record_set *set)
{
    for (const struct set_segment *member = set->segments;
         member && member < set->segments + set->segment_count; member++) {
        if (!member->segment) continue;
        mutex_lock(&set->table->log->lock);
        for (size_t record = 0;
             (record = bit_next(member->bits, member->words, record)) < member->words * 64;
             record++)
            segment_set_dead(member->segment, (uint32_t)record);
        log_signal_work(set->table->log);
        mutex_unlock(&set->table->log->lock);
    }
}

/* Advances the position past the next record, and returns its address, or 0 at the end. */
static uint64_t next_address(struct record_set *set)
{
    for (size_t index; (index = set->position >> RECORD_BITS) < set->segment_count;) {
        const struct set_segment *member = &set->segments[index];
        size_t words = skips(set, member->segment) ? 0 : member->words;
        size_t record = bit_next(member->bits, words, address_record(set->position));
        if (record < words * 64) {
            set->position = log_address(member->segment, record) + 1;
            return set->position - 1;
        }
        set->position = (uint64_t)(index + 1) << RECORD_BITS;
    }
    return 0;
}

embtier_status record_set_read(struct record_set *set, struct scratch *scratch, size_t limit,
                               struct ssd_record **records_out, size_t *count_out)
{
    *count_out = 0;
    limit = min_u64(limit, clamp(MIB / set->table->layout.record_bytes, 1, 8192));
    struct ssd_record *records = scratch_alloc(scratch, limit * sizeof *records);
    struct ssd_record **wanted = scratch_alloc(scratch, limit * sizeof(void *));
    if (!wanted || !ssd_alloc_rows(set->table, scratch, records, limit)) return fail_memory();
    size_t count = 0;
    for (; count < limit && (records[count].address = next_address(set)) != 0; count++) {
        records[count].unconfirmed = records[count].is_new = records[count].as_stored = false;
        if (set->attached == ATTACHED_NAMED &&
            set->segments[records[count].address >> RECORD_BITS].segment->attached)
            records[count].weights = records[count].state = NULL;
        wanted[count] = &records[count];
    }
    *records_out = records;
    *count_out = count;
    return ssd_read(set->table->log, scratch, wanted, count, (struct io_caller){0}, NULL);
}

/* Neighbours share a read, so one bad sector fails records that lie outside it. */
embtier_status record_set_read_lost_again(const struct record_set *set, struct scratch *scratch,
                                          struct ssd_record *records, size_t count,
                                          struct failure *on_loss)
{
    for (struct ssd_record *record = records; record < records + count; record++) {
        if (!record->lost || (record->lost == LOST_MISSING && on_loss->status)) continue;
        embtier_status status =
            ssd_read(set->table->log, scratch, &record, 1, (struct io_caller){0}, NULL);
        if (status == EMBTIER_NO_MEMORY || record->lost == LOST_UNREAD) return status;
        failure_keep(on_loss, status);
    }
    return EMBTIER_OK;
}

embtier_status record_set_read_all(struct record_set *set, struct scratch_pool *pool,
                                   record_visit *visit, void *context, struct failure *on_loss)
{
    embtier_status status = EMBTIER_OK;
    for (size_t count = 1; count > 0 && status == EMBTIER_OK;) {
        struct scratch *scratch = scratch_borrow(pool);
        struct ssd_record *records = NULL;
        status = interrupt_poll();
        if (status == EMBTIER_OK)
            status = record_set_read(set, scratch, SIZE_MAX, &records, &count);
        if (on_loss && (status == EMBTIER_CORRUPT || status == EMBTIER_IO))
            status = record_set_read_lost_again(set, scratch, records, count, on_loss);
        if (status == EMBTIER_OK && count > 0) status = visit(context, records, count);
        scratch_return(pool, scratch);
    }
    return status;
}

struct head_walk {
    const struct set_segment *member;
    record_visit *visit;
    void *context;
    bool needs_keys;
    struct failure damage;
    uint64_t unnamed; /* The set's records in this segment that no footer has named so far. */
};

static embtier_status visit_heads(void *context, struct segment *segment,
                                  const struct footer *footer, struct footer_place place)
{
    (void)place;
    struct head_walk *walk = context;
    struct ssd_record records[FOOTER_HEADS];
    embtier_status status = EMBTIER_OK;
    uint32_t next = 0;
    for (size_t count; status == EMBTIER_OK &&
                       (count = footer_list_heads(segment, footer, walk->member->bits,
                                                  walk->member->words, &next, records));) {
        walk->unnamed -= count;
        status = walk->visit(walk->context, records, count);
    }
    return status;
}

/* Visits the records of one of the set's segments. Attached ones are only named. */
static embtier_status read_member(const struct record_set *set, size_t index,
                                  struct scratch_pool *pool, record_visit *visit, void *context,
                                  struct failure *on_loss)
{
    struct record_set view = {set->table, set->segments, index + 1, (uint64_t)index << RECORD_BITS,
                              ATTACHED_NAMED};
    return record_set_read_all(&view, pool, visit, context, on_loss);
}

embtier_status record_set_read_packed(const struct record_set *set, struct scratch_pool *pool,
                                      record_visit *visit, void *context, struct failure *on_loss)
{
    embtier_status status = EMBTIER_OK;
    for (size_t index = 0; index < set->segment_count && status == EMBTIER_OK; index++)
        if (set->segments[index].segment && set->segments[index].segment->packed.kind)
            status = read_member(set, index, pool, visit, context, on_loss);
    return status;
}

/* A packed head has no second copy. So that pruning goes on, and does not hide the loss, a damaged
 * one counts as the newest and the most used. */
static embtier_status visit_packed_heads(void *context, struct ssd_record *records, size_t count)
{
    struct head_walk *walk = context;
    for (struct ssd_record *record = records; record < records + count; record++) {
        if (!record->lost) continue;
        bool named = record->lost == LOST_NAMED;
        if (!named && (walk->needs_keys || record->lost != LOST_DAMAGED))
            return failure_raise(&walk->damage);
        record->head = (struct record_head){
            named ? record->head.key : (int64_t)mix(record->address), RECORD_LOST, UINT32_MAX, 0};
    }
    return walk->visit(walk->context, records, count);
}

static embtier_status walk_heads(const struct record_set *set, uint64_t first_hash,
                                 uint64_t last_hash, struct scratch_pool *pool,
                                 struct head_walk *walk)
{
    embtier_status status = EMBTIER_OK;
    for (size_t index = 0; index < set->segment_count && status == EMBTIER_OK; index++) {
        const struct set_segment *member = walk->member = &set->segments[index];
        if (!member->segment) continue;
        const struct packed *packed = &member->segment->packed;
        if (packed->kind == SEGMENT_HASHED &&
            (packed->origin > last_hash || packed->last < first_hash))
            continue;
        walk->damage.status = EMBTIER_OK;
        if (packed->kind) {
            status = read_member(set, index, pool, visit_packed_heads, walk, &walk->damage);
            continue;
        }
        walk->unnamed = bit_count(member->bits, member->words);
        status =
            segment_walk_footers(member->segment, member->segment->last_footer,
                                 (struct footer_place){0}, pool, visit_heads, walk, &walk->damage);
        if (status == EMBTIER_OK && walk->unnamed) status = failure_raise(&walk->damage);
    }
    return status;
}

embtier_status record_set_read_heads_near(const struct record_set *set, uint64_t first_hash,
                                          uint64_t last_hash, struct scratch_pool *pool,
                                          record_visit *visit, void *context)
{
    return walk_heads(set, first_hash, last_hash, pool,
                      &(struct head_walk){.visit = visit, .context = context, .needs_keys = true});
}

embtier_status record_set_read_heads(const struct record_set *set, struct scratch_pool *pool,
                                     record_visit *visit, void *context)
{
    return record_set_read_heads_near(set, 0, UINT64_MAX, pool, visit, context);
}

embtier_status record_set_read_ranks(const struct record_set *set, struct scratch_pool *pool,
                                     record_visit *visit, void *context)
{
    return walk_heads(set, 0, UINT64_MAX, pool,
                      &(struct head_walk){.visit = visit, .context = context});
}

void record_set_free(struct record_set *set)
{
    for (size_t index = 0; index < set->segment_count; index++) {
        if (set->segments[index].segment) log_unpin_segment(set->segments[index].segment);
        free(set->segments[index].bits);
    }
    free(set->segments);
    *set = (struct record_set){.table = set->table};
}
