/* Reading records and verifying their checksums. A read sorts its records by address, merges
 * neighbours into page-aligned requests, and submits those together. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tiers/ssd/log/internal.h"

/* An entry of fetch.order has a record's address in its high bits, and the record's index in the
 * call in its low INDEX_BITS. DIGIT_BITS is the width of one pass of the radix sort. */
enum { INDEX_BITS = 26, DIGIT_BITS = 10 };

#define READ_BUFFER_BYTES (4 * MIB)

/* The records that one I/O request covers. */
struct span {
    struct segment *segment;
    uint32_t first, end; /* Positions in fetch.order. */
};

struct fetch {
    struct log *log;
    struct ssd_record *const *records;
    uint64_t *order;
    size_t count;
    struct io_request *requests;
    struct span *spans;
    struct io_caller caller;
    /* The attached records that need their rows, in the order of their addresses, and their tables.
     */
    struct ssd_record **attached;
    struct ssd_table **attached_tables;
    size_t attached_count;
    enum read_purpose purpose;
    struct failure failure;
};

/* Sorts order, with other as scratch, and returns whichever of the two holds the result. */
static uint64_t *sort_by_address(uint64_t *order, uint64_t *other, size_t count)
{
    if (count < 64) {
        qsort(order, count, sizeof *order, compare_u64);
        return order;
    }
    uint64_t varied = 0;
    for (size_t i = 0; i < count; i++) varied |= order[i] ^ order[0];
    for (unsigned shift = INDEX_BITS; shift < 64 && varied >> shift; shift += DIGIT_BITS) {
        uint32_t starts[(1 << DIGIT_BITS) + 1] = {0};
        for (size_t i = 0; i < count; i++) starts[(order[i] >> shift) % (1 << DIGIT_BITS) + 1]++;
        for (size_t digit = 0; digit < 1 << DIGIT_BITS; digit++) starts[digit + 1] += starts[digit];
        for (size_t i = 0; i < count; i++)
            other[starts[(order[i] >> shift) % (1 << DIGIT_BITS)]++] = order[i];
        uint64_t *sorted = other;
        other = order;
        order = sorted;
    }
    return order;
}

static struct ssd_record *record_at(const struct fetch *fetch, size_t position)
{
    return fetch->records[fetch->order[position] % (1 << INDEX_BITS)];
}

static uint32_t number_at(const struct fetch *fetch, size_t position)
{
    return address_record(fetch->order[position] >> INDEX_BITS);
}

static struct extent extent_of(const struct segment *segment, uint32_t record)
{
    if (segment->packed.kind) return packed_extent(&segment->packed, &segment->layout, record);
    uint32_t bytes = segment->table->layout.record_bytes;
    return (struct extent){(uint64_t)record * bytes, bytes, 0};
}

/* Returns whether a damaged group passes its checksum once its record has this key. */
static bool is_sound_with_key(const struct segment *segment, struct extent extent,
                              const uint8_t *group, int64_t key)
{
    size_t after = extent.record_offset + sizeof key, end = extent.bytes - sizeof(uint32_t);
    uint32_t checksum = crc32c(crc32c(0, group, extent.record_offset), &key, sizeof key);
    checksum = crc32c(checksum, group + after, end - after) ^
               salted_crc(segment->id, extent.offset, group, 0);
    return memcmp(group + end, &checksum, sizeof checksum) == 0;
}

/* Copies out a packed record, unless it was unconfirmed and is another key's. That one stays
 * unconfirmed. If the group is damaged, the key in it is still believed if the index leads from
 * that key to this very record. That can be chance, so only a write takes it as proof of absence.
 */
static void copy_packed_out(const struct segment *segment, struct ssd_record *record,
                            struct extent extent, const uint8_t *group, bool sound,
                            enum read_purpose purpose)
{
    const uint8_t *data = group + extent.record_offset;
    const struct packed_layout *layout = &segment->layout;
    const struct ssd_table *table = segment->table;
    uint32_t number = address_record(record->address);
    struct record_head head = packed_decode_head(&segment->packed, layout, number, data);
    bool named =
        sound || !layout->key_bytes || segment_find(segment, hash_of(table, head.key)) == number;
    record->lost = LOST_NOT;
    if (named && record->unconfirmed && head.key != record->head.key) {
        if (sound || purpose != FOR_READING) return;
        named = false;
    }
    /* Replacing another key's record would hide its loss. */
    if (!named && purpose == FOR_UPSERT &&
        !is_sound_with_key(segment, extent, group, record->head.key))
        return;
    record->unconfirmed = false;
    if (named) record->head = head;
    if (!sound) {
        record->lost = named ? LOST_NAMED : LOST_DAMAGED;
        return;
    }
    const uint8_t *state = data + layout->record_bytes - layout->state_bytes;
    if (record->weights)
        memcpy(record->weights, state - layout->weight_bytes, layout->weight_bytes);
    if (record->state)
        memcpy(record->state, layout->state_bytes ? state : table->fresh_state,
               table->layout.state_bytes);
}

/* Copies a record's stored bytes into *record and the row that it points at. If compaction has
 * marked the record with RECORD_LOST, it sets record->lost and returns EMBTIER_CORRUPT. */
static embtier_status copy_record_out(const struct segment *segment, struct ssd_record *record,
                                      const uint8_t *data)
{
    const struct ssd_table *table = segment->table;
    const uint8_t *row = data + sizeof record->head;
    memcpy(&record->head, data, sizeof record->head);
    if (record->weights) memcpy(record->weights, row, table->layout.weight_bytes);
    if (record->state)
        memcpy(record->state, row + table->layout.weight_bytes, table->layout.state_bytes);
    record->lost = record->head.timestamp & RECORD_LOST ? LOST_MARKED : LOST_NOT;
    if (!record->lost) return EMBTIER_OK;
    return fail(EMBTIER_CORRUPT, "compaction found a row damaged, and marked it as lost in '%s'",
                segment_path(segment).text);
}

static void mark_span(const struct fetch *fetch, const struct span *span, enum loss_cause cause)
{
    for (size_t position = span->first; position < span->end; position++)
        record_at(fetch, position)->lost = cause;
}

/* Requests end roughly in order. So this prefetches the pointer to a later record, the struct of a
 * nearer one, and the row of one that is nearer still. */
static void prefetch_after(const struct fetch *fetch, size_t position)
{
    enum { AHEAD = 4 };
    if (position + 3 * AHEAD >= fetch->count) return;
    prefetch(&fetch->records[fetch->order[position + 3 * AHEAD] % (1 << INDEX_BITS)]);
    prefetch(record_at(fetch, position + 2 * AHEAD));
    const void *row = record_at(fetch, position + AHEAD)->weights;
    if (row) prefetch_bytes(row, 4 * LINE_BYTES);
}

/* Verifies and copies out the records of one completed request. result is the bytes read, or
 * -errno. */
static embtier_status read_completed(void *context, size_t index, const void *data, int64_t result)
{
    const struct fetch *fetch = context;
    const struct span *span = &fetch->spans[index];
    const struct segment *segment = span->segment;
    if (is_media_error(result)) mark_span(fetch, span, LOST_MEDIA);
    if (result < 0) return fail_io(result, "read", segment_path(segment).text);
    embtier_status status = EMBTIER_OK;
    uint64_t verified = UINT64_MAX; /* Packed neighbours may share a checksum. */
    for (size_t position = span->first; position < span->end; position++) {
        struct ssd_record *record = record_at(fetch, position);
        prefetch_after(fetch, position);
        struct extent extent = extent_of(segment, number_at(fetch, position));
        uint64_t start = extent.offset - fetch->requests[index].offset;
        const uint8_t *bytes = (const uint8_t *)data + start;
        if (position + 4 < span->end)
            prefetch_bytes(bytes + 4 * (size_t)extent.bytes, extent.bytes);
        bool complete = start + extent.bytes <= (uint64_t)result;
        bool sound = complete && (extent.offset == verified ||
                                  record_is_sound(segment->id, extent.offset, bytes, extent.bytes));
        if (sound) verified = extent.offset;
        if (complete && segment->packed.kind)
            copy_packed_out(segment, record, extent, bytes, sound, fetch->purpose);
        else if (sound)
            copy_record_out(segment, record, bytes);
        else
            record->lost = complete ? LOST_DAMAGED : LOST_MISSING;
        if (record->lost && !sound)
            error_set("the row at byte %" PRIu64 " of '%s' %s",
                      extent.offset + extent.record_offset, segment_path(segment).text,
                      complete ? "fails its checksum" : "is cut short");
        if (record->lost) status = EMBTIER_CORRUPT;
        /* Tell the log of a loss, or that a record which it thought lost is readable again. */
        if (record->lost || segment->has_lost)
            log_note_lost(fetch->log, record->address, record->lost || !sound);
    }
    return status;
}

/* Sets an attached record's head, and lists it for read_attached if its row is wanted. */
static void plan_attached(struct fetch *fetch, const struct segment *segment, uint32_t position)
{
    struct ssd_record *record = record_at(fetch, position);
    record->head =
        (struct record_head){.key = dense_key(segment->packed.origin + number_at(fetch, position))};
    if (!record->weights) {
        record->lost = LOST_NOT;
        return;
    }
    fetch->attached_tables[fetch->attached_count] = segment->table;
    fetch->attached[fetch->attached_count++] = record;
}

/* Reads the attached records, with a wait for each table. Returns the number of requests. */
static uint64_t read_attached(struct fetch *fetch, struct scratch *scratch)
{
    struct tensor_io io = {fetch->log->io, scratch, .caller = fetch->caller};
    for (size_t first = 0, end = 0; first < fetch->attached_count; first = end) {
        struct ssd_table *table = fetch->attached_tables[first];
        while (end < fetch->attached_count && fetch->attached_tables[end] == table) end++;
        failure_keep(&fetch->failure,
                     attached_read(table, &io, fetch->attached + first, end - first));
    }
    if (io.bytes) fetch->log->bytes_read += io.bytes;
    return io.requests;
}

/* Copies out the records whose blocks are not yet written, builds requests for the others, and
 * returns the number of requests. A request covers whole pages. Direct I/O may allow single
 * sectors, but some disks read those more slowly. It takes LOG_LOCK. */
static size_t plan_reads(struct fetch *fetch, size_t count)
{
    struct log *log = fetch->log;
    size_t requests = 0;
    uint64_t mask = BLOCK_ALIGNMENT - 1;
    mutex_lock(&log->lock);
    for (uint32_t position = 0; position < count; position++) {
        struct segment *segment =
            log->segments[fetch->order[position] >> (INDEX_BITS + RECORD_BITS)];
        assert(segment && segment->pins > 0 && "L1: a record is pinned while it is read");
        if (segment->attached) {
            plan_attached(fetch, segment, position);
            continue;
        }
        if (segment->packed.kind && number_at(fetch, position) == UNKNOWN_RECORD) {
            record_at(fetch, position)->lost = LOST_MISSING;
            failure_keep(&fetch->failure,
                         fail_damaged(segment_path(segment).text,
                                      "neither its index nor its records can be searched"));
            continue;
        }
        struct extent extent = extent_of(segment, number_at(fetch, position));
        uint64_t offset = extent.offset;
        if (offset >= segment->written_bytes) {
            const struct block *block = segment->blocks;
            while (block->offset > offset) block = block->next_in_segment;
            failure_keep(&fetch->failure, copy_record_out(segment, record_at(fetch, position),
                                                          block->data + (offset - block->offset)));
            continue;
        }
        uint64_t start = offset & ~mask, end = (offset + extent.bytes + mask) & ~mask;
        const struct io_request *last = requests ? &fetch->requests[requests - 1] : NULL;
        if (!last || fetch->spans[requests - 1].segment != segment ||
            start > last->offset + last->bytes || end - last->offset > SSD_MAX_READ_BYTES) {
            fetch->requests[requests] = (struct io_request){.offset = start};
            fetch->spans[requests++] = (struct span){segment, position, position};
        }
        fetch->requests[requests - 1].bytes =
            (uint32_t)(end - fetch->requests[requests - 1].offset);
        fetch->spans[requests - 1].end = position + 1;
    }
    mutex_unlock(&log->lock);
    return requests;
}

/* Returns the buffer space that a request needs. The I/O layer lends its own to small requests. */
static size_t buffer_bytes_of(const struct io_request *request)
{
    return request->bytes > IO_LENT_BYTES ? round_up(request->bytes, BLOCK_ALIGNMENT) : 0;
}

static bool starts_segment(const struct fetch *fetch, size_t index)
{
    return index == 0 || fetch->spans[index].segment != fetch->spans[index - 1].segment;
}

/* Reads as many requests as the file descriptors and the buffer allow, which is nearly always all,
 * and waits for them. Returns how many it has dealt with, including those that failed. */
static size_t perform_reads(struct fetch *fetch, size_t count, uint8_t *buffer)
{
    struct log *log = fetch->log;
    struct failure *failure = &fetch->failure;
    size_t taken = 0, used_bytes = 0, bytes = 0;
    for (; taken < count; taken++) {
        struct io_request *request = &fetch->requests[taken];
        size_t buffer_bytes = buffer_bytes_of(request);
        if (used_bytes + buffer_bytes > READ_BUFFER_BYTES) break;
        embtier_status status = starts_segment(fetch, taken)
                                    ? segment_acquire_fd(fetch->spans[taken].segment, taken == 0)
                                    : EMBTIER_OK;
        if (status != EMBTIER_OK && taken > 0) break;
        /* Not even the first file opens, so fail all of that segment's requests. */
        if (status != EMBTIER_OK) {
            failure_keep(failure, status);
            bool missing = status == EMBTIER_CORRUPT;
            do mark_span(fetch, &fetch->spans[taken], missing ? LOST_MISSING : LOST_UNREAD);
            while (++taken < count && !starts_segment(fetch, taken));
            return taken;
        }
        request->fd = fetch->spans[taken].segment->fd;
        request->data = buffer_bytes ? buffer + used_bytes : NULL;
        used_bytes += buffer_bytes;
        bytes += request->bytes;
    }
    failure_keep(failure,
                 io_read(log->io, fetch->requests, taken, read_completed, fetch, fetch->caller));
    log->bytes_read += bytes;
    for (size_t i = 0; i < taken; i++)
        if (starts_segment(fetch, i)) segment_release_fd(fetch->spans[i].segment);
    return taken;
}

/* Reads at most 2^INDEX_BITS records. */
static embtier_status read_records(struct log *log, struct scratch *scratch,
                                   struct ssd_record *const *records, size_t count,
                                   struct io_caller caller, enum read_purpose purpose,
                                   uint64_t *reads_out)
{
    uint64_t *order = scratch_alloc(scratch, 2 * count * sizeof *order);
    struct fetch fetch = {.log = log,
                          .records = records,
                          .count = count,
                          .requests = scratch_alloc(scratch, count * sizeof *fetch.requests),
                          .spans = scratch_alloc(scratch, count * sizeof *fetch.spans),
                          .caller = caller,
                          .attached = scratch_alloc(scratch, count * sizeof(void *)),
                          .attached_tables = scratch_alloc(scratch, count * sizeof(void *)),
                          .purpose = purpose};
    if (scratch_failed(scratch)) return fail_memory();
    for (size_t i = 0; i < count; i++) {
        records[i]->lost = LOST_UNREAD;
        order[i] = records[i]->address << INDEX_BITS | i;
    }
    fetch.order = sort_by_address(order, order + count, count);
    size_t left = plan_reads(&fetch, count), buffer_bytes = 0;
    uint64_t attached_reads = read_attached(&fetch, scratch);
    if (reads_out) *reads_out += left + attached_reads;
    for (size_t i = 0; i < left; i++) buffer_bytes += buffer_bytes_of(&fetch.requests[i]);
    uint8_t *buffer = scratch_alloc(scratch, min_u64(buffer_bytes, READ_BUFFER_BYTES));
    if (!buffer) return fail_memory();

    while (left > 0) {
        size_t taken = perform_reads(&fetch, left, buffer);
        fetch.requests += taken;
        fetch.spans += taken;
        left -= taken;
    }
    for (size_t i = 0; i < count; i++) {
        if (!records[i]->unconfirmed || records[i]->lost) continue;
        mutex_lock(&log->lock);
        struct segment *segment = segment_at(log, records[i]->address);
        mutex_unlock(&log->lock);
        log_unpin_segment(segment);
        records[i]->address = 0;
        records[i]->unconfirmed = false;
    }
    return failure_raise(&fetch.failure);
}

static embtier_status read_all(struct log *log, struct scratch *scratch,
                               struct ssd_record *const *records, size_t count,
                               struct io_caller caller, enum read_purpose purpose,
                               uint64_t *reads_out)
{
    assert_not_held(STRIPE_LOCK);
    embtier_status status = EMBTIER_OK;
    for (size_t done = 0; done < count && status == EMBTIER_OK; done += 1 << INDEX_BITS)
        status = read_records(log, scratch, records + done, min_u64(count - done, 1 << INDEX_BITS),
                              caller, purpose, reads_out);
    return status;
}

embtier_status ssd_read(struct log *log, struct scratch *scratch, struct ssd_record *const *records,
                        size_t count, struct io_caller caller, uint64_t *reads_out)
{
    return read_all(log, scratch, records, count, caller, FOR_READING, reads_out);
}

embtier_status ssd_confirm(struct log *log, struct scratch *scratch,
                           struct ssd_record *const *records, size_t count,
                           enum read_purpose purpose)
{
    embtier_status status =
        read_all(log, scratch, records, count, (struct io_caller){0}, purpose, NULL);
    if (status != EMBTIER_CORRUPT) return status;
    status = EMBTIER_OK;
    for (size_t i = 0; i < count; i++) {
        if (records[i]->lost == LOST_NAMED ||
            (records[i]->lost == LOST_DAMAGED && purpose != FOR_READING))
            records[i]->lost = LOST_NOT;
        if (records[i]->lost) status = EMBTIER_CORRUPT;
    }
    return status;
}

bool ssd_alloc_rows(const struct ssd_table *table, struct scratch *scratch,
                    struct ssd_record *records, size_t count)
{
    uint8_t *row = scratch_alloc(scratch, count * table->layout.row_bytes);
    if (!row) return false;
    for (size_t i = 0; i < count; i++, row += table->layout.row_bytes) {
        records[i].weights = row;
        records[i].state = row + table->layout.weight_bytes;
    }
    return true;
}
